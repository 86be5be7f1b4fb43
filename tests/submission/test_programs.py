"""The benchmarks whose answers are run, from the YAML file to the tree."""

import json
from pathlib import Path

import pytest

import sut
from accuracy import read_accuracy_txt
from sut.progress import Watcher
from tests import tiny
from tests.programs import MBXP, fenced, mbxp_answer, write_problems

pytestmark = pytest.mark.slow

SUM = "input()\nprint(sum(map(int, input().split())))"
# A row's kind, its reference, the answer that it will get, and its id.
ROWS = {
    "mixtral-8x7b": [
        ("OpenOrca", "the cat sat", "the cat sat", "1"),
        ("GSM8K", "12", "The answer is 12", "2"),
        *(("MBXP", tests, mbxp_answer(name), f"{name}_add") for name, (_, tests) in MBXP.items()),
        *(("MBXP", MBXP[name][1], mbxp_answer(name, False), f"{name}_add") for name in ("php", "python")),
    ],
    "deepseek-r1": [
        ("gpqa", "A", "Answer: A", ""),
        ("math500", "2\\sqrt{2}", "\\boxed{\\sqrt{8}}", ""),
        ("livecodebench", "abc1_a", fenced(SUM) + fenced("print(0)"), ""),
        ("livecodebench", "3001", fenced("def scale(numbers, k): return 0"), ""),
    ],
    "gpt-oss-120b": [
        ("aime25", "7", "\\boxed{7}", ""),
        ("livecodebench_v6", "abc1_a", fenced("print(0)") + fenced(SUM), ""),
        ("livecodebench_v6", "3001", fenced("def scale(numbers, k): return 0"), ""),
    ],
}


@pytest.fixture
def submission(definition, smol, tmp_path):
    def write(name):
        smol.tokenizer.save_pretrained(model := tmp_path / "model")
        (model / "config.json").write_text(json.dumps(smol.settings | {"max_position_embeddings": 40_000}))
        reference = "gt_output" if name == "mixtral-8x7b" else "ground_truth"
        rows = [
            {"tok_input": smol.tokenizer.encode(answer), reference: wanted, "dataset": kind, "id": row_id}
            for kind, wanted, answer, row_id in ROWS[name]
        ]
        (tmp_path / "made-up.json").write_text(json.dumps(rows))
        (tests := tmp_path / "tests").mkdir()
        write_problems(tests)
        keys = {"model": "model", "dataset": "made-up.json", "livecodebench": "tests", "round": "v6.0"}
        return definition(benchmark=name, hardware={"device": "tests.suts:ReplaysAnyDecoding"}, **keys)

    return write


def failures_in(out):
    (answers,) = out.glob("runs/*-accuracy-*/answers.jsonl")
    return [why for line in answers.read_text().splitlines() if (why := json.loads(line)["why"])]


@pytest.mark.parametrize(
    ("name", "metric", "score", "why"),
    [
        ("mixtral-8x7b", "mbxp", 75, "no sum"),
        ("deepseek-r1", "exact_match", 75, "test 1 of 2: it returned 0, and not [2, 4]"),
        ("gpt-oss-120b", "exact_match", 57.895, "test 1 of 2: it returned 0, and not [2, 4]"),
    ],
)
def test_a_rehearsal_needs_no_official_scorer(submission, tmp_path, name, metric, score, why):
    outcome = sut.submit(submission(name), tmp_path / "out", rehearsal=True)
    assert (outcome.status, outcome.reasons) == ("done", [])
    assert read_accuracy_txt(Path(outcome.results[0]["folder"], "accuracy/accuracy.txt"))[metric] == score
    assert why in failures_in(tmp_path / "out")[0]


def test_an_interruption_while_scoring_costs_no_run(submission, tmp_path):
    class Interrupts(Watcher):
        def progress(self, stage, done=0, total=None, detail=""):
            if stage == "Scoring":
                raise KeyboardInterrupt

    path, out = submission("deepseek-r1"), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        sut.submit(path, out, rehearsal=True, watcher=Interrupts())
    (log,) = out.glob("runs/*-accuracy-*/mlperf_log_accuracy.json")
    written, result = log.stat().st_mtime_ns, sut.RunResult.load(log.parent)
    assert (result.status, result.scores) == ("invalid", None)
    assert "Scoring did not finish" in result.reasons[-1]
    assert sut.submit(path, out, rehearsal=True).results[0]["scores"]["exact_match"] == 75
    assert (log.stat().st_mtime_ns, len(failures_in(out))) == (written, 1)


def test_a_run_says_at_its_start_what_scoring_lacks(submission, tmp_path, monkeypatch):
    submission("deepseek-r1")
    inputs = {
        "model": tmp_path / "model",
        "dataset": tmp_path / "made-up.json",
        "livecodebench": tmp_path / "tests",
    }
    options = sut.RunOptions(
        benchmark="deepseek-r1", accuracy=True, device="tests.suts:Replay", out=tmp_path / "out", **inputs
    )
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        found, result = sut.check(options), sut.run(options, notices := tiny.Notices())
    assert (found.exit_code, found.can_be_valid, result.status) == (1, False, "invalid")
    assert any(each.startswith(found.obstacles[0]) for each in notices.messages)
    assert "sudo apt install bubblewrap" in result.unscored["exact_match"]
    assert sut.score(result.out).scores["exact_match"] == 75
