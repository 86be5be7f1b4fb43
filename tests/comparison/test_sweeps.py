"""`sut compare` on the folders of `sut sweep` and `sut bench`."""

import csv
import io
from dataclasses import replace

import pytest

import sut
from sut.records.sweep import Curve, Sizing, Sweep
from tests.commands.test_sweep import point
from tests.comparison.test_comparing import command  # noqa: F401
from tests.report.conftest import folder  # noqa: F401


@pytest.fixture
def swept(folder):  # noqa: F811
    """Writes a sweep. Each curve is its tokens/s by concurrency, known to 10%, or None if it failed."""

    def swept(name, curves, length=10, **changes):
        result = sut.RunResult.load(out := folder(name, mode="sweep", status="trial", **changes))
        (out / "result.json").unlink()
        sweep = Sweep(answer=Sizing(text=""), out=str(out))
        for label, rates in curves.items():
            sweep.curves.append(Curve(label, replace(result, status="trial" if rates else "failed")))
            for users, rate in (rates or {}).items():
                intervals = {"tokens_per_second": (0.9 * rate, 1.1 * rate)}
                sweep.points.append(
                    replace(
                        point(users, rate),
                        configuration=label,
                        intervals=intervals,
                        mean_output_tokens=length,
                    )
                )
        sweep.save()
        return out

    return swept


def test_sweeps_are_compared_at_the_points_that_both_have(swept, command):  # noqa: F811
    old = swept("old", {"replicas 1": {1: 100, 8: 340}, "replicas 2": {8: 600}})
    new = swept("new", {"replicas 2": {8: 510, 16: 700}, "replicas 1": {1: 100, 8: 100}})
    found = sut.compare(old, new, max_slowdown=10)
    assert found.failures[1].endswith("8 fell by 15%, and 10% is allowed. Chance could explain that.")
    assert found.notes == ["Only new has replicas 2, concurrency 16."]
    # 510 against 600 is within the intervals.
    code, text, _ = command(old, new)
    assert (code, text.splitlines()[0]) == (
        0,
        "WORSE: new is slower at 1 and undecided at 2 of 3 points. "
        "new is 3.4 times slower than old at replicas 1, concurrency 8: 100 tokens/s against 340.",
    )
    rows = csv.DictReader(io.StringIO(command(old / "sweep.json", new, "--csv")[1]))
    assert [(row["where"], row["new"]) for row in rows if row["name"] == "tokens_per_second"] == [
        ("replicas 1, concurrency 1", "100.0"),
        ("replicas 1, concurrency 8", "100.0"),
        ("replicas 2, concurrency 8", "510.0"),
    ]


def test_a_configuration_that_has_begun_to_fail_passes_no_tolerance(swept):
    old = swept("old", {"batch size 1": {1: 100}, "batch size 2": {1: 100}})
    found = sut.compare(old, swept("new", {"batch size 1": None, "batch size 2": {1: 100}}), max_slowdown=50)
    assert (found.verdict, found.exit_code, found.failures) == ("worse", 1, ["batch size 1 failed in new."])
    found = sut.compare(old, swept("refused", {"batch size 2": {1: 100}}), max_slowdown=50)
    assert found.failures == ["batch size 1 ran in old, and refused has no figure for it."]


@pytest.mark.parametrize(
    ("curves", "changes", "message"),
    [
        ({"dtype int8": {2: 100}}, {}, "old has concurrency 1, and new has concurrency 2"),
        ({"dtype int8": None}, {}, "new failed"),
        ({}, {}, "new holds no measurement"),
        ({"dtype int8": {1: 100}}, {"options": {"input_tokens": "500+-150"}}, "input length"),
        ({"dtype int8": {1: 100}}, {"length": 3}, r"length of their answers \(10 against 3 tokens"),
    ],
)
def test_sweeps_of_different_work_are_refused(swept, curves, changes, message):
    with pytest.raises(sut.InputError, match=message):
        sut.compare(swept("old", {"dtype auto": {1: 100}}), swept("new", curves, **changes))


def test_a_bench_whose_draft_ended_its_answers_early_is_other_work(folder):  # noqa: F811
    """Prefill then takes more of the time, which would look like a slowdown."""
    old = folder("old", mode="bench", output_tokens=4 * 48)
    new = folder("new", mode="bench", output_tokens=4 * 8, options={"draft": "ngram"})
    with pytest.raises(sut.InputError, match=r"48 against 8 tokens.*a --max-new-tokens that every answer"):
        sut.compare(old, new)


def test_a_sweep_is_no_run(swept, folder):  # noqa: F811
    old = swept("old", {"dtype auto": {1: 100}})
    with pytest.raises(sut.InputError, match="sweep against performance"):
        sut.compare(old, folder("new"))


@pytest.mark.slow
def test_the_folders_that_the_commands_write(tiny_llama, tmp_path):
    usual = {"model": tiny_llama, "device": "tests.simulated:Stepper", "input_tokens": 8, "output_tokens": 10}
    options = sut.SweepOptions(**usual, concurrency=[1, 4], min_duration=0.3, out=tmp_path / "sweep")
    old, new = (curve.result.out for curve in sut.sweep(options, {"dtype": ["bf16", "int8"]}).curves)
    found = sut.compare(old, new)
    assert [(each.where, each.name) for each in found.differences] == [
        (f"concurrency {users}", name)
        for users in (1, 4)
        for name in ("tokens_per_second", "ttft_p90", "tpot_p90")
    ]
    assert found.setup_changes == {"precision": ("bfloat16", "int8")}
    assert sut.compare(options.out, options.out, max_slowdown=0).passed

    for iterations in (2, 3):
        sut.bench(sut.BenchOptions(**usual, iterations=iterations, out=tmp_path / str(iterations)))
    (timing,) = sut.Bench.load(tmp_path / "3").timings
    for path in (tmp_path / "3", timing.result.out):
        assert {each.name: each.new for each in sut.compare(tmp_path / "2", path).differences} == {
            "tokens_per_second": timing.result.tokens_per_second,
            "prefill_p50": timing.prefill_ms.median,
            "per_token_p50": timing.per_token_ms.median,
        }
