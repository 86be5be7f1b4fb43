"""Metrics that cannot be scored here, other scorers' output, and how a verdict is printed."""

import pytest

from accuracy import Bound, Scheme, missed_bounds, read_accuracy_txt, score_log
from accuracy.graders import GRADERS
from qsl import InputError
from sut import RunResult
from sut.cli.score import score_summary
from sut.report.rows import score_rows
from sut.report.terminal import score_row
from tests.conftest import SHARED_DATA

MIXED = Scheme({"gpqa": "choice_of_4", "math500": "math", "GSM8K": "gsm8k"}, counts=())


def test_a_metric_with_an_unscored_part_has_no_figure_and_never_passes(write_log, tokenizer, monkeypatch):
    monkeypatch.setenv("PATH", "")
    log, kinds = (
        write_log(["Answer: A", "Answer: B", "\\boxed{1}", "12"]),
        ["gpqa", "GPQA", "math500", "GSM8K"],
    )
    arguments = {"scheme": MIXED, "kinds": kinds, "bounds": {"gsm8k": Bound(50)}, "remedy": "Run theirs."}
    score = score_log(log, ["A", "A", "1", "12"], tokenizer, **arguments)
    assert (score.scores, score.passed) == ({"gpqa": 50.0, "gsm8k": 100.0}, False)
    assert list(score.unscored) == ["exact_match"]
    assert score.unscored["exact_match"].startswith("math500 rows need the sandbox bubblewrap")
    assert [answer.score for answer in score.answers] == [100, 0, None, 100]
    assert "'exact_match'" not in score.accuracy_txt()
    assert "NOT PASSED" in score_summary(score)
    assert "Run theirs." in score_summary(score)


def test_a_bounded_metric_without_rows_is_a_miss(write_log, tokenizer):
    arguments = {"scheme": MIXED, "kinds": ["gpqa"], "bounds": {"gsm8k": Bound(0)}}
    score = score_log(write_log(["Answer: A"]), ["A"], tokenizer, **arguments)
    assert score.failures == ["gsm8k is not scored: the log has no GSM8K rows"]
    assert missed_bounds({}, {"gsm8k": Bound(maximum=5)}) == ["gsm8k has a bound but no score"]


def test_a_row_of_an_unknown_kind_is_refused(write_log, tokenizer):
    with pytest.raises(InputError, match=r"Row 1 .* 'trivia'"):
        score_log(write_log(["A", "A"]), ["A", "A"], tokenizer, scheme=MIXED, kinds=["gpqa", "trivia"])


def test_a_model_may_have_more_tokens_than_its_tokenizer(write_log, tokenizer):
    log = write_log([[*tokenizer.encode("cat"), len(tokenizer)]])
    assert score_log(log, ["cat"], tokenizer, vocab_size=len(tokenizer) + 1).scores["rouge1"] == 100


@pytest.mark.parametrize("grader", [name for name, grader in GRADERS.items() if grader.grade])
def test_an_answer_that_runs_off_into_blanks_is_scored(grader):
    for grade in filter(None, (GRADERS[grader].grade, GRADERS[grader].official)):
        assert grade("Z", "The answer" + " \n" * 100_000 + "unknown") in (0, (0, 0, 0, 0))


def test_every_metric_is_printed_with_its_bounds_and_verdict():
    bounds = {
        "rouge1": {"minimum": 44.3867688, "maximum": None},
        "gen_len": {"minimum": 5, "maximum": 9},
        "mbxp": {"minimum": 59.5, "maximum": None},
    }
    result = RunResult(benchmark="", scenario="", mode="accuracy", device="", out="", started="")
    result.unscored = {"mbxp": "why"}
    assert list(map(score_row, score_rows(result))) == [("mbxp", "not scored: why")]
    result.scores, result.bounds = {"rouge1": 44.3868, "gen_len": 10, "gen_num": 2}, bounds
    result.approximate_scores = ["gen_len"]
    rows = map(score_row, score_rows(result))
    assert [(label, " ".join(text.split())) for label, text in rows] == [
        ("rouge1", "44.3868 met: at least 44.3867688"),
        ("gen_len", "10 (approximate) MISSED: 5 to 9"),
        ("gen_num", "2"),
        ("mbxp", "not scored NOT MET: at least 59.5"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{'cpp': 3}\n\nResults\n\n{'rouge1': '38.8', 'gen_num': 5}\nhash=1f",
            {"rouge1": 38.8, "gen_num": 5},
        ),
        ("{'rouge1': np.float64(1e-05), 'gen_len': np.int64(7)}", {"rouge1": 0.00001, "gen_len": 7}),
        ("\ufeff{'php': 1}\r\nResults\r\n\r\n{'num-samples': 4}\r\n", {"num-samples": 4}),
        ("FINAL SCORE: 83.13%\n\n'exact_match': 83.130\n", {"exact_match": 83.13}),
        ("{'rouge1': nan, 'rouge2': -1, 'rougeL': '3x'}", {}),
    ],
)
def test_reading_an_accuracy_txt(tmp_path, text, expected):
    (tmp_path / "accuracy.txt").write_bytes(text.encode())
    assert read_accuracy_txt(tmp_path / "accuracy.txt") == expected


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("v4.0-habana-llama2-70b-server", "llama2-70b-99.9"),
        ("v4.1-nvidia-mixtral-8x7b-server", "mixtral-8x7b"),
        ("v5.1-intel-llama3.1-8b-edge-singlestream", "llama3.1-8b-edge"),
    ],
)
def test_published_results_meet_our_bounds(folder, name):
    from sut.workloads.benchmark import load_benchmark

    path = SHARED_DATA / "published" / folder / "accuracy.txt"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    assert missed_bounds(read_accuracy_txt(path), load_benchmark(name).bounds) == []
