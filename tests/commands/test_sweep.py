"""`sut sweep`, on simulated servers and on points made by hand."""

import contextlib
import csv
import io
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sut
from sut.cli import main
from sut.cli.sweep import sweep_summary
from sut.commands.sweep.choice import best_point
from sut.commands.sweep.curve import chosen_concurrencies, points_to_prove
from sut.commands.sweep.estimates import Answered, Mark, Proof, Window, final_window
from sut.commands.sweep.recommendation import answer_of
from sut.records.sweep import Curve, Point, Sizing, Sweep
from sut.report.html import write_sweep_page
from tests.cli.test_flags import flag_table, spellings

# On the real clock. A pause of the machine makes a point unsteady, and it then needs time to outlast that.
UNTIL_STEADY = {"min_duration": 2, "max_duration": 60}


def command(*arguments):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code, printed.getvalue()


@pytest.fixture
def sweep(tiny_llama, tmp_path):
    def sweep(backend, lists=None, **options):
        usual = {"input_tokens": 8, "output_tokens": 10, "min_duration": 0.3, "out": tmp_path / "out"}
        device = "auto" if not backend else backend if ":" in backend else f"tests.simulated:{backend}"
        return sut.sweep(sut.SweepOptions(model=tiny_llama, device=device, **usual | options), lists)

    return sweep


@pytest.fixture(scope="module")
def sized(tiny_llama, tiny_dataset, tmp_path_factory):
    """Eight places. Beyond them a request queues, at 64 users for seven answers' time, 0.28 s or more."""
    out = tmp_path_factory.mktemp("sized") / "a <b> c"
    flags = f"--device tests.simulated:Clocked --dataset {tiny_dataset} --output-tokens 10"
    flags += " --dtype bf16,int8,int4"
    flags += " --concurrency 64,1,8 --min-duration 0.3 --ttft 250 --price-per-hour 3.6"
    code, printed = command("sweep", "--model", tiny_llama, *flags.split(), "--out", out, "--json")
    assert (code, json.loads(printed)) == (0, json.loads((out / "sweep.json").read_text()))
    return sut.Sweep.load(out)


def test_the_answer_is_the_fastest_within_the_limits_with_its_cost(sized):
    best = sized.answer.point
    assert sized.answer.text == (
        "Of those measured, the fastest within a p99 TTFT of 250 ms is dtype int8 at concurrency 8."
    )
    assert [(point.concurrency, point.missed) for point in sized.points] == [
        (1, []),
        (8, []),
        (64, ["ttft"]),
    ] * 2
    assert best.cost_per_million_tokens == pytest.approx(1000 / best.tokens_per_second)
    assert best.tokens_per_second_per_user == 1000 / best.tpot_p90_ms
    assert (best.steady, best.unproven, best.requests >= 459) == (True, [], True)
    assert "Not measured: dtype int4." in sized.answer.notes


def test_every_form_leads_with_the_answer(sized):
    out, text = Path(sized.out), sized.answer.text
    assert sweep_summary(sized).startswith(f"ANSWER: {text}")
    assert list(json.loads(sized.to_json()))[:2] == ["format", "answer"]
    first, *others = csv.DictReader((out / "sweep.csv").read_text().splitlines())
    assert (first["answer"], first["configuration"], first["concurrency"]) == ("True", "dtype int8", "8")
    assert float(first["tokens_per_second_low"]) <= float(first["tokens_per_second"])
    assert [row["answer"] for row in others] == ["False"] * 5
    page = (out / "sweep.html").read_text()
    assert re.search("<h1>(.*?)</h1>", page)[1] == text
    assert page.count("<circle") == 3 * 6
    assert "a &lt;b&gt; c" in page
    assert "a <b> c" not in page


def test_the_commands_that_it_names_are_accepted(sized, monkeypatch):
    given = []

    def refuse(options, _):
        given.append(options)
        raise sut.InputError("far enough")

    monkeypatch.setattr(sut, "tune", refuse)
    monkeypatch.setattr(sut, "run", refuse)
    *runs, comparison = sized.answer.accuracy_commands
    for line in (sized.answer.tune_command, *runs):
        command(*shlex.split(line)[1:])
    tune, old, new = given
    assert (tune.scenario, tune.dtype, tune.ttft, tune.target_qps) == ("Server", "int8", 250, None)
    assert (tune.dataset.name, tune.output_tokens, tune.device) == (
        "rows.json",
        10,
        "tests.simulated:Clocked",
    )
    assert tune.tpot > 2 * sized.answer.point.tpot_p99_ms
    assert (old.dtype, new.dtype, new.accuracy, new.output_tokens) == ("bfloat16", "int8", True, None)
    assert shlex.split(comparison) == ["sut", "compare", str(old.out), str(new.out)]


def test_no_two_curves_share_a_colour(sized, tmp_path):
    curves = [replace(sized.curves[0], configuration=f"batch size {size}") for size in range(30)]
    points = [replace(sized.points[0], configuration=curve.configuration) for curve in curves]
    write_sweep_page(replace(sized, curves=curves, points=points), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    keys = re.findall(r'class="key" style="([^"]+)"', page)
    assert len(set(keys)) == 30
    assert re.findall(r'<polyline [^>]*style="([^"]+)"', page)[:30] == keys


def test_a_backends_words_stay_text(sized, tmp_path):
    marked = replace(sized, answer=replace(sized.answer, notes=["<script>\x1b[2J"]))
    write_sweep_page(marked, tmp_path / "page.html")
    assert "<script>" not in (tmp_path / "page.html").read_text()
    assert "\x1b" not in sweep_summary(marked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "answers"), [("Clocked", "40+-12"), ("Clocked", 40), ("StaticBatches", 40)]
)
def test_a_known_capacity_is_found_within_5_percent(sweep, backend, answers):
    outcome = sweep(backend, output_tokens=answers, min_duration=2)
    assert [point.concurrency for point in outcome.points] == [1, 2, 4, 8, 16]
    for point in outcome.points:
        assert point.tokens_per_second == pytest.approx(min(point.concurrency, 8) / 0.004, rel=0.05)
        assert point.requests_per_second == pytest.approx(
            point.tokens_per_second / point.mean_output_tokens, rel=0.05
        )
        assert point.tpot_p50_ms == pytest.approx(4, rel=0.05)
    assert outcome.answer.point.concurrency == 8
    assert outcome.points[-1].ttft_p50_ms == pytest.approx(41 * 4, rel=0.15)  # one answer's wait, and a step


@pytest.mark.slow
def test_a_server_is_swept_through_http(sweep, tiny_llama, tmp_path):
    served = sut.ServeOptions(
        model=tiny_llama, device="tests.simulated:Stepper", port=0, out=tmp_path / "served"
    )
    with sut.serve(served) as server:
        given = {"endpoint": [server.url], "output_tokens": "80+-20", "batch_size": 16}
        outcome = sweep("", concurrency=[20], **given, **UNTIL_STEADY)
    assert outcome.points[0].tokens_per_second == pytest.approx(8 / 0.004, rel=0.05)
    assert outcome.points[0].tokens_per_second_per_user > 100  # so the answers were streamed
    assert any("at most 16 requests at once" in note for note in outcome.answer.notes)


@pytest.mark.slow
def test_each_number_of_replicas_has_a_curve(sweep):
    outcome = sweep("Stepper", {"replicas": [1, 2]}, concurrency=[32], output_tokens="80+-20", **UNTIL_STEADY)
    rates = {point.configuration: point.tokens_per_second for point in outcome.points}
    assert rates == pytest.approx({"replicas 1": 2000, "replicas 2": 4000}, rel=0.05)


def test_starved_requests_count_and_no_answer_exits_1(sweep):
    outcome = sweep("Starves", concurrency=[2], ttft=250)
    assert outcome.points[0].ttft_p99_ms > 300
    assert (outcome.exit_code, outcome.answer.point) == (1, None)
    assert sweep_summary(outcome).startswith("OVER THE LIMITS: Nothing stays within a p99 TTFT of 250 ms.")


@pytest.mark.parametrize(
    ("backend", "cause", "kept"),
    [
        ("RunsOutOfMemory", "the card is full", [2]),
        ("LosesOne", "silent", []),
        ("DeclaresReuse", "reused KV", []),
        ("DeclaresReuseLate", "reused KV", []),
    ],
)
def test_a_failed_point_has_no_figure_and_those_before_it_stand(sweep, backend, cause, kept):
    outcome = sweep(backend, concurrency=[2, 4], timeout=1)
    assert (outcome.exit_code, [point.concurrency for point in outcome.points]) == (3, kept)
    assert sut.Sweep.load(outcome.out).points == outcome.points
    assert sweep_summary(outcome).startswith("FAILED: No configuration ran to its end.")
    assert cause in sweep_summary(outcome)
    assert cause in Path(outcome.out, "sweep.html").read_text()


@pytest.mark.slow
def test_a_replica_that_declares_reuse_gives_no_figure(sweep):
    outcome = sweep("DeclaresReuse", concurrency=[2, 4], replicas=1)
    assert (outcome.points, "reused KV" in sweep_summary(outcome)) == ([], True)


def test_unstreamed_answers_are_pointed_out(sweep, tiny_dataset):
    given = {"input_tokens": None, "dataset": tiny_dataset, "concurrency": [1], "min_duration": 0.05}
    outcome = sweep("tests.suts:Echo", output_tokens=None, **given)
    assert outcome.points[0].tokens_per_second_per_user is None
    assert "in one piece" in " ".join(outcome.answer.notes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--concurrency 0", "from 1 to 65,536"),
        ("--concurrency 1,many", "--concurrency takes whole numbers"),
        ("--min-duration 5 --max-duration 2", "cannot be less"),
        ("--price-per-hour nan", "--price-per-hour must be"),
        ("--rate 0", "--rate must be from"),
        ("--rate 1,nan", "--rate must be from"),
        ("--rate fast", "--rate takes numbers"),
        ("--min-agreement 97", "at most 1"),
        ("--min-agreement 0.9 --random-weights", "needs `sut fidelity`"),
        ("--shared-prefix 9", "Add --input-tokens"),
        ("--prefix-cache maybe", "one of off, on"),
        ("--json --csv", "not both"),
        ("--launch true{port} --dtype bf16,int8", "sets its own precision"),
        ("--benchmark gptj", "no token latencies"),
        ("--dtype int8,int9", "--dtype must be one of"),
    ],
)
def test_a_mistake_is_refused_before_anything_loads(flags, message, tmp_path, capfd):
    assert command("sweep", *flags.split(), "--out", tmp_path / "out") == (2, "")
    assert message in capfd.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_manual_has_a_row_for_each_flag():
    assert spellings("sweep") - spellings("run") <= flag_table("sizing.md", "Flags") <= spellings("sweep")


def point(users, rate, missed=()):
    latencies = {f"{name}_p{rank}_ms": 1 for name in ("ttft", "tpot") for rank in (50, 90, 99)}
    sizes = {"seconds": 10, "requests": 100, "mean_input_tokens": 9, "mean_output_tokens": 10, "steady": True}
    rates = {"tokens_per_second": rate, "requests_per_second": rate / 10, "tokens_per_second_per_user": 1}
    return Point(concurrency=users, missed=list(missed), **latencies, **sizes, **rates)


@pytest.mark.parametrize(
    ("places", "misses", "tried", "best"),
    [
        (8, (), [1, 2, 4, 8, 16], 8),
        (10**6, (), [2**power for power in range(13)], 4096),
        (10**6, range(12, 99), [1, 2, 4, 8, 16, 32, 12, 10, 11], 11),
        (8, (2,), [1, 2, 4, 8, 16], 8),
        (8, range(99), [1, 2], None),
    ],
)
def test_the_concurrencies_that_a_sweep_chooses(places, misses, tried, best):
    points = []
    for users in chosen_concurrencies(points, sut.SweepOptions()):
        points.append(point(users, 100 * min(users, places), ["ttft"] * (users in misses)))
    assert [each.concurrency for each in points] == tried
    assert getattr(best_point(points), "concurrency", None) == best


def marks(rates):
    return [Mark(second, tokens, second) for second, tokens in enumerate(np.cumsum([0, *rates]).tolist())]


def test_a_load_is_held_until_it_is_steady():
    assert final_window(marks([100] * 4), 5, 20) is None
    assert final_window(marks([100] * 5), 5, 20).steady
    warming = [20, 40, 60, 80, *[100] * 6]
    assert final_window(marks(warming[:8]), 5, 20) is None
    assert final_window(marks(warming), 5, 20).tokens_per_second == 100
    fading = 100 * 0.97 ** np.arange(20)
    assert final_window(marks(fading[:19]), 5, 20) is None
    assert not final_window(marks(fading), 5, 20).steady


@pytest.mark.parametrize("blocks", [3, 7, 40])
def test_the_interval_of_throughput_holds_the_truth_95_times_in_100(blocks):
    windows = [Window(marks(rates)) for rates in np.random.default_rng(0).normal(100, 10, (1000, blocks))]
    held = np.mean([abs(window.tokens_per_second - 100) <= window.margin for window in windows])
    assert 0.93 < held < 0.97


def test_a_p99_without_the_requests_for_it_is_unproven(sweep):
    outcome = sweep("Stepper", concurrency=[1], ttft=5000, max_duration=0.4)
    assert (outcome.exit_code, outcome.answer.point, outcome.answer.candidate.unproven) == (1, None, ["ttft"])
    assert re.match(
        r"UNPROVEN: .* requests cannot prove a p99\. .* --max-duration \d+\.", sweep_summary(outcome)
    )
    assert re.search(r"\([\d.]+\) .* unproven", sweep_summary(outcome))


def test_a_tpot_that_was_not_observed_meets_no_limit(sweep, tiny_dataset):
    given = {"input_tokens": None, "output_tokens": None, "dataset": tiny_dataset, "min_duration": 0.05}
    outcome = sweep("tests.suts:Echo", concurrency=[1], tpot=100, **given)
    assert (outcome.exit_code, outcome.answer.point, outcome.points[0].tpot_p99_ms) == (1, None, None)
    assert "has no TPOT" in outcome.answer.text


@pytest.mark.parametrize(
    ("steady", "text", "best"),
    [
        ((), "Nothing is proven. The fastest may be concurrency 2, but it never became steady.", None),
        ((1,), "Of those proven, the fastest is concurrency 1. It may be beaten by concurrency 2, but", 1),
        ((2,), "The fastest is concurrency 2.", 2),
    ],
)
def test_a_point_that_never_became_steady_is_not_recommended(steady, text, best):
    result = sut.RunResult(
        benchmark="", scenario="", mode="sweep", device="", out="", started="", status="trial"
    )
    points = [replace(point(users, 100 * users), steady=users in steady) for users in (1, 2)]
    outcome = Sweep(answer=Sizing(text=""), points=points, curves=[Curve("", result)], out="")
    outcome.answer = answer_of(outcome, {"": sut.SweepOptions()})
    assert outcome.answer.text.startswith(text)
    assert (getattr(outcome.answer.point, "concurrency", None), outcome.exit_code) == (best, 0)


@pytest.mark.parametrize(
    ("later", "seconds", "tried"),
    [
        ({8: {"unproven": []}}, 600, [8]),
        ({8: {"missed": ["ttft"]}, 4: {"missed": ["ttft"]}, 2: {"unproven": []}}, 600, [8, 4, 2]),
        ({8: {}, 4: {}}, 600, [8, 4]),
        ({}, 50, []),  # 459 requests take 57 s
    ],
)
def test_a_sweep_measures_on_until_a_point_is_proven(later, seconds, tried):
    points, found = [replace(point(users, 10 * users), unproven=["ttft"]) for users in (1, 2, 4, 8)], []
    for best in points_to_prove(points, seconds):
        found.append(users := best.concurrency)
        points[:] = [replace(each, **later[users]) if each.concurrency == users else each for each in points]
    assert found == tried


@pytest.mark.parametrize(("late_share", "least", "most"), [(0.0101, 0, 0.05), (0.002, 0.95, 1)])
def test_a_p99_just_over_its_limit_is_seldom_proven(late_share, least, most):
    def is_proven(blocks):
        proof = Proof({"ttft": 0.5})
        for block in blocks:
            for late in block:
                proof.add(answers[late])
            if proof.is_refuted() or proof.is_settled():
                return not proof.is_refuted()
        return False

    answers = [Answered(0, 0, ttft, 0, 1, 1) for ttft in (0, 1)]
    sweeps = (np.random.default_rng(0).random((150, 16, 125)) < late_share).tolist()
    assert least <= np.mean(list(map(is_proven, sweeps))) <= most


def test_a_sweep_without_the_keys_of_a_proof_opens_whole(sized, tmp_path):
    stored = json.loads(sized.to_json())
    for each in (stored["answer"]["point"], *stored["points"]):
        del each["unproven"]
    del stored["answer"]["candidate"]
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    assert sut.Sweep.load(tmp_path).points == [replace(each, unproven=[]) for each in sized.points]
