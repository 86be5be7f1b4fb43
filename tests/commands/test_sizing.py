"""`sut sweep` under random arrivals, on conversations, with precisions' losses, and when it is stopped."""

import gc
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import sut
from qsl.chats import read_conversations
from sut.cli.sweep import sweep_summary
from sut.commands.fidelity import Fidelity, Precision
from sut.commands.sweep import precisions
from sut.commands.sweep.arrivals import ArrivalMeter
from sut.commands.sweep.estimates import Answered
from sut.commands.sweep.trial import Trial
from sut.harness.inputs import Inputs
from sut.harness.loads.traffic import Traffic
from sut.report.progress import ProgressDisplay
from tests import tiny
from tests.commands.test_sweep import command, sweep  # noqa: F401

TEMPLATE = "w9 {% for m in messages %}{{ 'w7' if m.role == 'user' else 'w8' }} {{ m.content }} {% endfor %}w8"
LOSSLESS = Precision("float32", "float32", "native", 1, (1, 1), 0, (0, 0), 2, 1, (1, 1))
LAYOUTS = {
    "MT-Bench": lambda turns: {"question_id": 1, "turns": turns},
    "OpenAI": lambda turns: {
        "messages": [
            {"role": role, "content": text}
            for turn in turns
            for role, text in (("user", turn), ("assistant", "w50"))
        ]
    },
    "ShareGPT": lambda turns: {
        "conversations": [
            {"from": who, "value": text} for turn in turns for who, text in (("human", turn), ("gpt", "w50"))
        ]
    },
}


@pytest.fixture(scope="module")
def chat_model(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompts_sent(count, **given):
    """By one user, to a backend that answers with token 100."""
    options, sent = sut.SweepOptions(max_new_tokens=2, **given), []

    class Query(SimpleNamespace):
        __hash__ = object.__hash__

    def submit(queries, on_done):
        sent.append(queries[0].prompt.tolist())
        on_done(*queries)

    dispatcher = SimpleNamespace(
        workload=Inputs.load(options, sut.Watcher()).workload,
        query=lambda row, at, prompt: Query(prompt=prompt, output=[100]),
        submit=submit,
    )
    traffic = Traffic(dispatcher, options, at_random=False)
    for _ in range(count):
        traffic.send(0, lambda query: None)
    return sent


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_conversation_goes_turn_after_turn_with_the_models_answers(layout, chat_model, tmp_path):
    chats = write(tmp_path / "chats.jsonl", [LAYOUTS[layout](["w20", "w21"])])
    first, second = [9, 7, 20, 8], [9, 7, 20, 8, 100, 7, 21, 8]
    assert prompts_sent(3, model=chat_model, dataset=chats) == [first, second, first]


def test_no_lap_shares_more_with_another_than_all_prompts_do(chat_model, tmp_path):
    chats = write(tmp_path / "chats.jsonl", [{"turns": [f"w{row} w30", "w21"]} for row in (20, 22)])
    sent = prompts_sent(40, model=chat_model, dataset=chats, prefix_cache=True)
    assert {tuple(prompt[:2]) for prompt in sent} == {(9, 7)}
    assert len({prompt[2] for prompt in sent}) == 10
    assert all(later[: len(first)] == first for first, later in zip(sent[::2], sent[1::2], strict=True))


def test_conversations_end_or_are_left_out_where_the_context_ends(chat_model, tmp_path):
    long = tiny.text([40] * 600)
    chats = write(tmp_path / "chats.jsonl", [{"turns": [long, "w21"]}, {"turns": ["w20", long]}])
    assert prompts_sent(2, model=chat_model, dataset=chats) == [[9, 7, 20, 8]] * 2


def test_a_few_broken_conversations_are_counted_and_many_are_refused(tmp_path):
    good, broken = LAYOUTS["ShareGPT"](["a", "b"]), [{"conversations": []}, LAYOUTS["ShareGPT"](["a", " "])]
    chats, notes = read_conversations(write(tmp_path / "few.jsonl", [*broken, *[good] * 18]))
    assert (len(chats), notes[0].startswith("2 conversations left out.")) == (18, True)
    with pytest.raises(sut.InputError, match="2 of 3 rows cannot be replayed"):
        read_conversations(write(tmp_path / "many.jsonl", [good, *broken]))


@pytest.mark.slow
@pytest.mark.parametrize(("traffic", "share"), [("prefix", 0.75), ("repeats", 0.02)])
def test_a_cache_gains_what_is_shared_and_nothing_from_repeats(traffic, share, tiny_llama, tmp_path):
    rows = write(
        tmp_path / "rows.jsonl", [{"tok_input": [row, 30] * size} for row, size in ((20, 45), (21, 50))]
    )
    flags = f"--dataset {rows}" if traffic == "repeats" else "--input-tokens 50 --shared-prefix 150"
    flags += " --device tests.simulated:Remembers --output-tokens 10 --concurrency 1 --min-duration 0.2"
    flags += " --prefix-cache off,on --max-duration 0.4"
    assert command("sweep", "--model", tiny_llama, *flags.split(), "--out", tmp_path / "out")[0] == 0
    found = sut.Sweep.load(tmp_path / "out")
    assert [point.cached_share for point in found.points] == [None, pytest.approx(share, abs=0.02)]
    assert [(each.against, each.configuration) for each in found.answer.gains] == [
        ("prefix cache off", "prefix cache on")
    ]
    assert "What each setting buys" in (tmp_path / "out/sweep.html").read_text()


@pytest.mark.parametrize(
    ("flags", "lists"),
    [
        ("--prefix-cache --json", {"prefix_cache": [True]}),
        ("--draft none,ngram --prefix-cache", {"prefix_cache": [True], "draft": [None, "ngram"]}),
        ("--prefix-cache off,on", {"prefix_cache": [False, True]}),
    ],
)
def test_the_cache_and_the_draft_are_lists(flags, lists, monkeypatch):
    def refuse(options, given, *_, **__):
        assert given == {"engine": ["auto"], "dtype": ["auto"]} | lists
        raise sut.InputError("far enough")

    monkeypatch.setattr(sut, "sweep", refuse)
    assert command("sweep", *flags.split())[0] == 2


@pytest.mark.slow
def test_machines_are_counted_under_random_arrivals(sweep):  # noqa: F811
    """One machine serves 133 requests a second in bfloat16 and 200 in int8."""
    found = sweep("Stepper", {"dtype": ["bf16", "int8"]}, ttft=1000, target_qps=300, price_per_hour=2)
    best = found.answer.point
    assert (
        found.answer.text == "300 requests/s within a p99 TTFT of 1,000 ms take 2 machines with dtype int8."
    )
    assert (best.rate, best.requests >= 459, found.exit_code) == (pytest.approx(154.5), True, 0)
    assert best.cost_per_million_tokens == pytest.approx(4e6 / (3600 * 300 * 10))
    assert [point.machines for point in found.points if not point.rate] == [None] * 8
    assert [bool(curve.arrivals) for curve in found.curves] == [False, True]
    assert json.loads(found.to_json()) == json.loads(Path(found.out, "sweep.json").read_text())
    assert command("compare", found.out, found.out)[0] == 0


@pytest.mark.slow
def test_no_machines_are_named_without_the_time_for_a_proof(sweep):  # noqa: F811
    found = sweep("Stepper", ttft=1000, target_qps=300, max_duration=0.6)
    assert (found.exit_code, {point.machines for point in found.points}) == (1, {None})
    assert sweep_summary(found).startswith("UNPROVEN: No number of machines is proven")
    assert "--max-duration" in found.answer.text


@pytest.mark.slow
def test_rates_give_points_and_an_overload_is_given_up(sweep):  # noqa: F811
    light, heavy = sweep("Stepper", rate=[1000, 50], ttft=1000, min_duration=2, max_duration=4).points
    assert (light.rate, light.missed, light.tpot_p50_ms) == (50, [], pytest.approx(4, rel=0.2))
    assert (heavy.missed, heavy.requests < 2000) == (["ttft"], True)
    assert heavy.tokens_per_second == pytest.approx(2000, rel=0.1)


def test_a_stopped_sweep_prints_and_stores_its_points(tiny_llama, tmp_path, monkeypatch):
    def inform(self, message):
        if message.startswith("Concurrency 2"):
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressDisplay, "inform", inform)
    flags = "--device tests.simulated:Stepper --input-tokens 8 --output-tokens 4 --concurrency 1,2,64"
    code, printed = command(
        "sweep", "--model", tiny_llama, *flags.split(), "--min-duration", 0.1, "--out", tmp_path
    )
    stored = sut.Sweep.load(tmp_path)
    assert (code, printed) == (130, sweep_summary(stored) + "\n")
    assert (printed.split()[0], [point.concurrency for point in stored.points]) == ("STOPPED:", [1, 2])


@pytest.mark.slow
def test_a_precision_that_loses_too_much_is_ruled_out(sweep, tiny_llama, tmp_path):  # noqa: F811
    rows = write(tmp_path / "rows.jsonl", [{"tok_input": prompt} for prompt in tiny.prompts(8, 40)])
    same = {"dataset": rows, "max_new_tokens": 16}
    given = same | {"input_tokens": None, "output_tokens": None, "concurrency": [2], "max_duration": 0.3}
    found = sweep("", {"dtype": ["fp32", "int4"]}, min_agreement=0.999, **given)
    (alone,) = sut.fidelity(sut.FidelityOptions(model=tiny_llama, **same), ["int4"]).precisions
    assert [loss.agreement for loss in found.losses] == [1, alone.agreement]
    assert [curve.configuration for curve in found.curves] == ["dtype float32"]
    assert "Ruled out by --min-agreement: dtype int4." in found.answer.notes


@pytest.mark.slow
def test_it_names_no_command_that_the_dataset_cannot_run(chat_model, tmp_path):
    chats = write(tmp_path / "chats.jsonl", [{"turns": ["w20", "w21"]}])
    flags = (
        "--device tests.simulated:Clocked --dtype bf16,int8 --concurrency 2 --max-duration 0.3 --ttft 5000"
    )
    given = ["--model", chat_model, "--dataset", chats, "--max-new-tokens", 4, "--out", tmp_path / "out"]
    answer = json.loads(command("sweep", *given, *flags.split(), "--json")[1])["answer"]
    assert (answer["candidate"]["configuration"], answer["tune_command"]) == ("dtype int8", None)
    assert answer["accuracy_commands"] == []


@pytest.mark.slow
def test_the_answer_tells_turns_from_chats(chat_model, tmp_path):
    chats = write(tmp_path / "chats.jsonl", [{"turns": ["w20"]}, {"turns": ["w20", "w21", "w22", "w23"]}])
    given = {"device": "tests.simulated:Stepper", "max_new_tokens": 4, "max_duration": 0.2, "target_qps": 5}
    found = sut.sweep(
        sut.SweepOptions(model=chat_model, dataset=chats, concurrency=[2], out=tmp_path / "out", **given)
    )
    note = "--target-qps counts turns, so 5 is 2 new chats a second. For 5 of those, give --target-qps 12.5."
    assert note in found.answer.notes
    assert found.service(found.points[0]) == "5 turns/s (2 new chats/s)"


@pytest.mark.parametrize("measured", [0, 1])
def test_a_sweep_stopped_among_the_losses_prints_those_it_has(
    measured, tiny_llama, tmp_path, monkeypatch, capfd
):
    def steps(*_):
        for count in range(measured + 1):
            yield Fidelity("", "", 8, "float32", precisions=[replace(LOSSLESS, agreement=0.8)] * count)
        raise KeyboardInterrupt

    monkeypatch.setattr(precisions, "fidelity_so_far", steps)
    monkeypatch.setattr(precisions, "check_precision", lambda *_: None)
    rows = write(tmp_path / "rows.jsonl", [{"tok_input": [20, 21]}])
    flags = f"--dataset {rows} --max-new-tokens 4 --dtype int8,fp32 --min-agreement 0.9 --out {tmp_path}/out"
    code, printed = command("sweep", "--model", tiny_llama, *flags.split())
    assert (code, (tmp_path / "out").exists()) == (130, bool(measured))
    if measured:
        assert printed.startswith("STOPPED: No speed was measured yet.")
        assert re.search(r"dtype int8 +80.0%", printed)
    else:
        assert "Stopped before anything was measured." in capfd.readouterr().err


def test_a_trial_keeps_no_object_for_each_answer():
    """Converting and collecting hours' worth of them would hold the GIL, and so make requests late."""

    def send(at, on_done):
        times = {
            "issued_at": at,
            "finished_at": at + 0.01,
            "latencies": lambda now=0: {"ttft": 0.005, "tpot": 0.005},
        }
        query = SimpleNamespace(
            prompt=[1] * 3, output=[2] * 2, cached_tokens=None, in_one_piece=False, **times
        )
        on_done(query)
        return [query]

    trial = Trial(5000, {"ttft": 100}, 0.2, 0.2, proving=False)
    meter = ArrivalMeter(SimpleNamespace(drain=lambda: None), SimpleNamespace(send=send), trial, 1)
    before = [each for each in gc.get_objects() if type(each) is Answered]  # other tests', held till the end
    found = meter.hold()
    assert sum(type(each) is Answered for each in gc.get_objects()) < len(before) + 100
    assert (found.requests >= 1000, found.ttft_p99_ms, found.mean_input_tokens) == (True, 5, 3)
    assert {repr(each.output_tokens) for each in meter.answers} == {"2"}


def test_a_lone_curve_is_named_for_the_precision_that_ran(sweep):  # noqa: F811
    found = sweep("Quantised", concurrency=[2], min_duration=0.1)
    stored = sut.Sweep.load(found.out)
    named = [*stored.curves, *stored.points, stored.answer.point or stored.answer.candidate]
    assert {each.configuration for each in named} == {"dtype int8"}


@pytest.mark.slow
def test_a_rates_few_seconds_count_no_machines(sweep):  # noqa: F811
    found = sweep("Quantised", rate=[500], ttft=5000, target_qps=400, min_duration=1.5, max_duration=3)
    (glimpse,) = (point for point in found.points if point.rate == 500)
    assert (glimpse.requests >= 750, glimpse.unproven, glimpse.machines) == (True, ["ttft"], None)


@pytest.mark.slow
def test_a_stopped_count_gives_the_range_that_it_last_showed(tiny_llama, tmp_path, monkeypatch):
    shown = []

    def inform(self, message):
        if found := re.match(r"So far: (\d+ to \d+ machines)", message):
            shown.append(found[1])
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressDisplay, "inform", inform)
    flags = "--device tests.simulated:Quantised --input-tokens 8 --output-tokens 10 --min-duration 0.2"
    flags += f" --concurrency 2 --ttft 5000 --target-qps 20000 --max-duration 8 --out {tmp_path}"
    code, printed = command("sweep", "--model", tiny_llama, *flags.split())
    assert (code, printed.split()[0]) == (130, "STOPPED:")
    assert f"take from {shown[0]}. Only the larger count is proven." in printed


def test_a_loss_that_failed_rules_nothing_out(tiny_llama, tmp_path, monkeypatch):
    found = Fidelity("", "", 8, "float32", precisions=[LOSSLESS], failures=["int8: out of memory"])
    monkeypatch.setattr(precisions, "fidelity_so_far", lambda *_: iter([found] * 3))
    monkeypatch.setattr(precisions, "check_precision", lambda *_: None)
    rows = write(tmp_path / "rows.jsonl", [{"tok_input": [20, 21]}])
    options = sut.SweepOptions(
        model=tiny_llama, dataset=rows, max_new_tokens=4, min_agreement=0.9, out=tmp_path / "out"
    )
    with pytest.raises(sut.InputError, match=r"--min-agreement needs .* int8: out of memory"):
        sut.sweep(options, {"dtype": ["fp32", "int8"]})
