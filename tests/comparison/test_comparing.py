import csv
import io
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

import sut
from accuracy.log import LOG_NAME, log_text
from sut import InputError
from sut.cli import main
from sut.records.fingerprint import Fingerprint
from tests.conftest import SHARED_DATA
from tests.report.conftest import folder  # noqa: F401
from tests.report.test_page import MARKUP, page  # noqa: F401

OFFLINE = {"scenario": "Offline", "latency_ms": {}}
ACCURACY = OFFLINE | {"mode": "accuracy", "tokens_per_second": None}
SLOW_START = {"ttft_p50": 200, "ttft_p99": 800, "tpot_p50": 10, "tpot_p99": 10}


@pytest.fixture
def command(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["compare", *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def published():
    if not (SHARED_DATA / "published").exists():
        pytest.skip("the published logs are absent")
    return lambda pattern: next((SHARED_DATA / "published").glob(pattern))


def scored(folder, name, scores, texts=None, **changes):
    answers = [
        {"score": each, "answer": text} for each, text in zip(scores, texts or map(str, scores), strict=True)
    ]
    totals = {"rouge1": float(np.mean(scores)), "gen_len": sum(scores)}
    return folder(name, answers=answers, **ACCURACY | {"scores": totals} | changes)


def test_every_form_leads_with_the_same_conclusion(folder, command, page):
    old, new = (
        folder("old", tokens_per_second=340, **OFFLINE),
        folder("new", tokens_per_second=100, **OFFLINE),
    )
    conclusion = "new is 3.4 times slower than old: 100 tokens/s against 340."
    code, text, _ = command(old, new)
    assert (code, text.splitlines()[0]) == (0, f"WORSE: {conclusion}")
    assert f"2 runs compared WORSE {conclusion}" in page(old, new).text
    code, text, _ = command(old, new, "--json", "--max-slowdown", "5%")
    found = json.loads(text)
    assert (code, found["conclusion"], found["passed"]) == (1, conclusion, False)
    assert found["failures"] == ["Tokens/s fell by 70.59%, and 5% is allowed."]
    first, speed = csv.DictReader(io.StringIO(command(old, new, "--csv")[1]))
    assert (first["kind"], first["text"], float(speed["difference"])) == ("worse", conclusion, -240)


@pytest.mark.parametrize(
    ("changes", "tolerances", "verdict", "passed"),
    [
        ({}, {}, "similar", None),
        ({}, {"max_slowdown": 0}, "similar", True),
        ({"tokens_per_second": 1234.5 * 0.97}, {"max_slowdown": 2}, "similar", False),
        ({"tokens_per_second": 1234.5 * 0.9}, {"max_slowdown": 10}, "worse", True),
        ({"tokens_per_second": 1234.5 * 0.899}, {"max_slowdown": 10}, "worse", False),
        ({"tokens_per_second": 2000}, {"max_slowdown": 1}, "better", True),
        ({"latency_ms": SLOW_START}, {"max_slowdown": 50}, "worse", False),
        ({"latency_ms": SLOW_START}, {"max_slowdown": 1, "max_latency_rise": 100}, "worse", True),
        ({"latency_ms": SLOW_START, "tokens_per_second": 2000}, {}, "mixed", None),
        (
            {"latency_ms": SLOW_START, "requests": [{"issued_s": 0}, {"issued_s": 1}]},
            {},
            "inconclusive",
            None,
        ),
        ({"status": "invalid", "samples": 500}, {"max_slowdown": 50}, "inconclusive", False),
        ({"status": "invalid", "reasons": ["Too short."]}, {"max_slowdown": 50}, "worse", False),
    ],
)
def test_verdicts_and_tolerances(folder, changes, tolerances, verdict, passed):
    enough = {"requests": [{"issued_s": second} for second in range(400)]}
    found = sut.compare(folder("old", **enough), folder("new", **enough | changes), **tolerances)
    assert (found.verdict, found.passed) == (verdict, passed)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"benchmark": "other"}, r"benchmark \(demo against other\)"),
        ({"scenario": "Interactive"}, "scenario"),
        ({"mode": "accuracy"}, "mode"),
        ({"dataset": {"sha256": "b", "rows": 9}}, "dataset"),
        ({"dataset": {"sha256": "a", "rows": 8}}, r"rows \(9 against 8\)"),
        ({"options": {"max_new_tokens": 20}}, r"output length \(128 against 20\)"),
        ({"options": {"output_tokens": "128+-9"}}, "output length"),
        ({"options": {"input_tokens": 500}}, "input length"),
        ({"fingerprint": Fingerprint(settings={"beams": "4"})}, r"decoding \(beams 1 against beams 4\)"),
        ({"options": {"audit_conf": "audit.config"}}, "kind of test"),
        ({"settings": {"target_qps": 2}}, r"target QPS \(1 against 2\)"),
        ({"options": {"samples": 8}}, r"--samples \(all against 8\)"),
        ({"samples_per_second": 20}, r"tokens an answer \(123 against 61.7\)"),
        ({"random_weights": True}, "kind of weights"),
        ({"status": "failed", "reasons": ["It hung."]}, "new failed.*It hung"),
        ({"tokens_per_second": math.nan, "samples_per_second": None, "latency_ms": {}}, "no figure"),
    ],
)
def test_different_work_is_refused(folder, changes, named):
    same = {"dataset": {"sha256": "a", "rows": 9}, "samples_per_second": 10}
    same["fingerprint"] = Fingerprint(settings={"max_new_tokens": "128", "beams": "1"})
    with pytest.raises(InputError, match=named):
        sut.compare(folder("old", **same), folder("new", **same | changes))


def test_a_refusal_names_only_the_settings_that_differ(folder):
    shared = {"dataset.file_names": "[]"}
    old, new = Fingerprint(settings=shared), Fingerprint(settings=shared | {"dataset.text": "question"})
    with pytest.raises(InputError, match=r"columns \(the default against dataset.text question\)"):
        sut.compare(folder("old", fingerprint=old), folder("new", fingerprint=new))


def test_only_a_table_with_intervals_has_their_heading(folder, command):
    assert "Change  95% interval" in command(folder("a"), folder("b"))[1]
    assert "Change\n" in command(scored(folder, "c", [1, 2]), scored(folder, "d", [2, 4]))[1]


def test_an_answers_length_comes_from_the_totals(folder):
    """LoadGen's Server leaves one sample out of its rate, so the two rates would give 151."""
    short = {"output_tokens": 454, "tokens_per_second": 69.8, "samples_per_second": 0.461}
    with pytest.raises(InputError, match=r"tokens an answer \(114 against 50\)"):
        sut.compare(folder("old", **short), folder("new", **short | {"output_tokens": 200}))


def test_the_same_work_is_known_however_it_was_asked_for(folder):
    known = Fingerprint(settings={"max_new_tokens": "128"})
    old = folder("old", fingerprint=known, dtype="int8")
    spelt_out = folder("a", fingerprint=known, options={"max_new_tokens": 128}, dtype="int4")
    assert sut.compare(old, spelt_out).setup_changes == {"precision": ("int8", "int4")}
    assert sut.compare(old, folder("without a fingerprint")).differences[0].verdict == "similar"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-score-drop", 1], "would check nothing"),
        (["--max-slowdown", "nan"], "from 0 up"),
        (["--max-slowdown", "-1"], "from 0 up"),
        (["--max-slowdown", "1,5"], "no percentage"),
        (["--json", "--csv"], "not both"),
    ],
)
def test_a_tolerance_that_could_not_fail_is_refused(folder, command, flags, message):
    code, text, complaint = command(folder("old"), folder("new"), *flags)
    assert (code, text) == (2, "")
    assert message in complaint


def test_pairing_finds_a_small_loss_among_rows_of_very_different_scores(folder):
    before = [10, 90, 30, 70, 50, 20, 80, 40]
    after = [9, 88, 30, 67, 49, 19, 80, 35]
    old, new = scored(folder, "old", before), scored(folder, "new", after, scenario="Server")
    found = sut.compare(old, new, max_score_drop=3)
    (paired,) = found.answers.paired
    assert (paired.mean_difference, paired.better, paired.worse) == (-1.625, 0, 6)
    assert (paired.low, paired.high) == pytest.approx((-3.0337, -0.2163), abs=1e-3)  # t is 2.3646
    assert (found.verdict, found.answers.identical_share) == ("worse", 0.25)
    assert [each.qsl_idx for each in found.answers.most_changed[:3]] == [7, 3, 1]
    assert found.failures == ["rouge1 fell by 3.333%, and 3% is allowed."]
    with pytest.raises(InputError, match="different rows"):
        sut.compare(old, scored(folder, "fewer", before[:7]))


@pytest.mark.parametrize(("rose", "verdict"), [(4, "inconclusive"), (5, "inconclusive"), (6, "better")])
def test_right_or_wrong_answers_get_the_sign_test(folder, rose, verdict):
    old, new = (scored(folder, str(right), [100] * right + [0] * (32 - right)) for right in (16, 16 + rose))
    assert sut.compare(old, new).verdict == verdict


def test_scores_are_similar_only_with_the_rows_to_show_it(folder):
    def verdict(rows, reworded):
        scores = [100, 100, 100, 0] * (rows // 4)
        texts = [f"{score}{'.' * reworded}" for score in scores]
        old, new = f"old {rows} {reworded}", f"new {rows} {reworded}"
        return sut.compare(scored(folder, old, scores), scored(folder, new, scores, texts)).verdict

    assert [verdict(32, True), verdict(600, True), verdict(32, False)] == [
        "inconclusive",
        "similar",
        "similar",
    ]


@pytest.mark.parametrize(
    ("score", "count", "verdict"), [(53.125, 32, "inconclusive"), (53.125, 9000, "better")]
)
def test_scores_alone_are_judged_by_their_number_of_answers(tmp_path, score, count, verdict):
    for name, each in (("old", 50), ("new", score)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "accuracy.txt").write_text(str({"exact_match": each, "gen_num": count}))
    assert sut.compare(tmp_path / "old", tmp_path / "new").verdict == verdict


def test_a_tolerance_holds_the_figure_where_the_verdict_is_inconclusive(folder, command):
    batch = OFFLINE | {"requests": [{}] * 4}
    old, new = folder("old", tokens_per_second=100, **batch), folder("new", tokens_per_second=90, **batch)
    (code, within, _), (failed, beyond, _) = (command(old, new, "--max-slowdown", most) for most in (15, 5))
    assert (code, failed) == (0, 1)
    assert within.startswith("INCONCLUSIVE, within the tolerance: There is too little evidence on tokens/s")
    assert beyond.startswith("BEYOND THE TOLERANCE: There is too little evidence")


def test_longer_answers_are_no_speed(folder):
    old = folder("old", tokens_per_second=100, samples_per_second=1, **OFFLINE)
    longer = folder("longer", tokens_per_second=115, samples_per_second=1, **OFFLINE)
    faster = folder("faster", tokens_per_second=115, samples_per_second=1.15, **OFFLINE)
    assert [sut.compare(old, new).verdict for new in (longer, faster)] == ["inconclusive", "better"]


def test_generated_answers_that_differ_are_changed_whatever_the_speed(folder, page):
    def generated(name, token, rate, length=10, **facts):
        rates = {"tokens_per_second": rate, "samples_per_second": rate / length}
        out = folder(name, mode="generate", **rates, **OFFLINE, **facts)
        (out / LOG_NAME).write_text(log_text({0: bytes([token, 0, 0, 0])}))
        return out

    old, other = generated("old", 20, 100), generated("other", 21, 900)
    assert sut.compare(old, generated("same", 20, 900)).verdict == "better"
    cached = sut.compare(old, generated("cached", 20, 900, backend={"kv_reuse": True}))
    assert (cached.differences, cached.setup_changes["reuse of KV"]) == ([], (None, "yes"))
    assert (sut.compare(old, other).verdict, sut.compare(other, old, max_slowdown=5).passed) == (
        "changed",
        False,
    )
    assert "2 runs compared CHANGED" in page(old, other).text
    short = generated("short", 21, 900, length=2)
    assert sut.compare(old, short).verdict == "changed"
    with pytest.raises(InputError, match="would check nothing"):
        sut.compare(old, short, max_slowdown=5)


def test_tuned_runs_are_compared_by_their_rates_under_the_same_limits(folder):
    def tuned(name, rate, ttft_ms=350, **changes):
        settings = {"target_qps": rate or 1, "ttft_ms": ttft_ms, "tpot_ms": 100}
        facts = {"settings": settings, "samples": 500, "tokens_per_second": 10 * (rate or 1)}
        return folder(name, tuning={"format": 1, "target_qps": rate}, **facts | changes)

    old = tuned("old", 10)
    assert sut.compare(old, tuned("near", 10.5)).verdict == "inconclusive"
    found = sut.compare(old, tuned("faster", 20, latency_ms=SLOW_START), max_slowdown=5)
    assert (found.verdict, found.passed) == ("better", True)
    found = sut.compare(old, tuned("no rate", None, status="invalid"), max_slowdown=5)
    assert (found.verdict, found.failures) == ("worse", ["no rate is INVALID."])
    with pytest.raises(InputError, match="latency limits"):
        sut.compare(old, tuned("lenient", 20, ttft_ms=2000))


def test_a_score_that_is_gone_or_not_a_number_does_not_pass(folder):
    old, new = (folder(name, scores={"rouge1": 40, "mbxp": 60}, **ACCURACY) for name in ("old", "new"))
    stored = new / "result.json"
    stored.write_text(stored.read_text().replace('"mbxp": 60', '"mbxp": NaN'))
    assert sut.compare(old, new, max_score_drop=1).failures == ["new has no score for mbxp."]


def test_users_text_stays_text(folder, command, page):
    old, new = scored(folder, "old", [1, 2]), scored(folder, "=1+1", [1, 3], [MARKUP, "\x1b[2J"])
    assert "\x1b" not in command(old, new)[1]
    assert next(csv.DictReader(io.StringIO(command(old, new, "--csv")[1])))["text"].startswith("'=1+1 scores")
    shown = page(old, new)
    assert "The answers that changed most of 2" in shown.text
    assert not {"script", "img"} & set(shown.tags)


def test_a_real_run_is_paired_with_another_harnesss_log(run, tmp_path, tiny_llama, tiny_dataset):
    result = run("Echo", accuracy=True)
    entries = json.loads((tmp_path / "out" / LOG_NAME).read_text())
    tokens = {each["qsl_idx"]: np.frombuffer(bytes.fromhex(each["data"]), "<i4") for each in entries}
    same, other = tmp_path / "same", tmp_path / "other"
    for theirs, answers in ((same, tokens), (other, tokens | {3: tokens[4]})):
        theirs.mkdir()
        (theirs / LOG_NAME).write_text(
            log_text({row: ids.astype("<i8").tobytes() for row, ids in answers.items()})
        )
    (other / "result.json").write_text('{"accuracy": 1}')

    beside_ours = sut.compare(result.out, other).answers
    assert (beside_ours.identical, [each.qsl_idx for each in beside_ours.most_changed]) == (23, [3])
    assert beside_ours.paired[0].worse == 1
    by_flags = sut.compare(same, other, model=str(tiny_llama), dataset=tiny_dataset).answers
    assert by_flags == replace(beside_ours, most_changed=[replace(beside_ours.most_changed[0], prompt=None)])
    unscored = sut.compare(same, other / LOG_NAME)
    assert (unscored.verdict, unscored.answers.identical, unscored.answers.paired) == ("changed", 23, [])


def test_another_harnesss_log_is_read_with_the_revision_that_is_meant(
    run, tmp_path, tiny_llama, tiny_dataset, monkeypatch
):
    """The hub's newest revision of this model has other words."""
    result, hub = run("Echo", accuracy=True), tmp_path / "hub"
    for revision in ("c0ffee", "newest"):
        shutil.copytree(tiny_llama, hub / revision)
    (words := hub / "newest/tokenizer.json").write_text(words.read_text().replace('"w2', '"x2'))
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: hub / (revision or "newest")
    )
    result.model, result.revision = "org/model", "c0ffee"
    result.save()
    (theirs := tmp_path / "theirs").mkdir()
    shutil.copy(tmp_path / "out" / LOG_NAME, theirs)
    inputs = {"model": "org/model", "dataset": tiny_dataset}
    assert sut.compare(result.out, theirs, **inputs).answers.identical == 24
    for given in (inputs, {}):
        assert sut.compare(result.out, theirs, **given, revision="newest").answers.identical < 24
    found = sut.compare(theirs, theirs, **inputs, revision="c0ffee").differences
    scores = {each.name: each.new for each in found}
    assert scores["rouge1"] == result.scores["rouge1"]


def test_no_program_in_another_harnesss_log_is_run_unasked(folder, tmp_path):
    ours = scored(folder, "ours", [100], options={"benchmark": "mixtral-8x7b"}, dataset={"path": "rows.pkl"})
    for place in (ours, tmp_path):
        (place / LOG_NAME).write_text(log_text({0: bytes([20, 0, 0, 0])}))
    found = sut.compare(ours, tmp_path / LOG_NAME)
    assert (found.answers.compared_by, found.answers.identical) == ("tokens", 1)
    assert "runs the programs" in found.notes[0]


def test_published_logs_give_their_figures(published, tmp_path):
    old, new = published("*habana*"), tmp_path / "new"
    shutil.copytree(old, new, copy_function=shutil.copyfile)
    for name, figures in (
        ("mlperf_log_summary.txt", ("1621209252", "1921209252")),
        ("accuracy.txt", ("22.1595", "21.1")),
    ):
        (new / name).write_text((old / name).read_text().replace(*figures))
    found = sut.compare(old, new, max_slowdown=5, max_score_drop=1)
    assert found.failures == [
        "TTFT p99 rose by 18.5%, and 5% is allowed. Chance could explain that.",
        "rouge2 fell by 4.781%, and 1% is allowed. Chance could explain that.",
    ]
    assert found.differences[0].old == 6287.47
    assert {each.kind for each in sut.compare(old / "accuracy.txt", new / "accuracy.txt").differences} == {
        "score",
        "count",
    }


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("*habana*", "*server-invalid", "latency limits.*tokens an answer"),
        ("*redhat*", "*singlestream", "scenario"),
        ("*mixtral*", "*habana*/accuracy.txt", r"differ in answers \(15000 against 24576\)"),
        ("*accuracy10", "*redhat*", "mode"),
    ],
)
def test_published_logs_of_different_work_are_refused(published, old, new, named):
    with pytest.raises(InputError, match=named):
        sut.compare(published(old), published(new))
