"""The result folders and the prepared dataset that 82d8c5a wrote."""

import json
from dataclasses import asdict
from pathlib import Path

import pydantic
import pytest

import accuracy
import qsl
import sut
from sut.cli.bench import bench_summary
from sut.cli.tune import tune_summary
from tests.released.comparing import assert_holds, read_json, read_lines

FOLDERS = ["performance", "accuracy", "tune", "generate", "bench/block-size-1", "bench/block-size-4"]
SCORES = {
    "rouge1": 58.46,
    "rouge2": 48.864,
    "rougeL": 58.4615,
    "rougeLsum": 58.4615,
    "gen_num": 8,
    "gen_tok_len": 56,
    "tokens_per_sample": 7.0,
}

pytestmark = pytest.mark.usefixtures("stored")


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_field_of_a_result_comes_back(folder):
    written, result = read_json(f"runs/{folder}/result.json"), sut.RunResult.load(f"runs/{folder}")
    del written["format"]  # a later release may raise it as it reads
    assert_holds({name: getattr(result, name) for name in written}, written)
    assert_holds(json.loads(result.to_json()), written)
    assert result.exit_code == {"performance": 1, "accuracy": 1}.get(folder, 0)


@pytest.mark.parametrize("folder", ["performance", "accuracy", "tune"])
def test_a_results_options_can_be_given_again(folder):
    written = read_json(f"runs/{folder}/result.json")["options"]
    options = sut.RunOptions(**written)
    assert json.loads(json.dumps({name: getattr(options, name) for name in written}, default=str)) == written


@pytest.mark.parametrize("folder", ["performance", "tune"])
def test_loadgens_logs_give_the_figures_that_were_recorded(command, folder):
    written = read_json(f"runs/{folder}/result.json")
    code, printed, _ = command("explain", f"runs/{folder}", "--json")
    shared = ["scenario", "mode", "tokens_per_second", "samples_per_second", "latency_ms"]
    assert_holds(json.loads(printed), {key: written[key] for key in shared} | {"valid": folder == "tune"})
    assert code == (0 if folder == "tune" else 1)


def test_an_invalid_run_is_explained():
    told = sut.explain("runs/performance")
    (finding,) = told.findings
    assert (finding.check, finding.measured, finding.required) == ("early_stopping", 12, 459)
    assert (finding.changes, finding.guess) == ({"min_query_count": 459}, False)
    assert told.reasons == [finding.reason]
    assert (told.rerun.user_conf, told.rerun.samples) == (["demo.Server.min_query_count = 459"], 459)
    assert told.rerun.seconds == pytest.approx(22.95)
    assert told.limits_ms == {"ttft": 2000, "tpot": 100}


def test_an_accuracy_run_is_explained():
    told = sut.explain("runs/accuracy")
    assert (told.valid, told.mode, told.accuracy_log) == (False, "accuracy", "complete")
    assert told.reasons == read_json("runs/accuracy/result.json")["reasons"]


def test_an_accuracy_run_is_scored_from_its_folder_alone():
    scored = sut.score("runs/accuracy")
    assert scored.scores == accuracy.read_accuracy_txt("runs/accuracy/accuracy.txt") == SCORES
    assert (scored.token_dtype, scored.passed, list(scored.unscored)) == ("int32", False, ["mbxp"])
    assert scored.bounds == {"rouge1": accuracy.Bound(30), "tokens_per_sample": accuracy.Bound(2, 20)}
    written = read_lines("runs/accuracy/answers.jsonl")
    for answer in written:
        del answer["prompt"]  # only the report shows it
    assert_holds(sorted(map(asdict, scored.answers), key=lambda answer: answer["qsl_idx"]), written)


def test_the_score_command_prints_the_stored_figures(command):
    code, printed, _ = command("score", "runs/accuracy/mlperf_log_accuracy.json")
    # The lines above the figures depend on whether NLTK's data is installed.
    figures = Path("runs/accuracy/accuracy.txt").read_text().splitlines()[-3:]
    assert (code, printed.splitlines()[-3:]) == (1, figures)


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        (
            "performance",
            ["INVALID", "167.2", "0.615", "avx512-vnni", "Example processor", "0.431", "0 of 12"],
        ),
        ("accuracy", ["58.46", "48.864", "at least 30", "2 to 20", "mbxp", "92.3", "20.2"]),
        ("tune", ["2,796.4", "the TTFT limit of 250 ms", "abandoned", "387", "0.00472", "0 of 459"]),
        ("generate", ["11,109.8", "w20 w21 w22"]),
        ("bench/block-size-4", ["7,940.2", "ngram"]),
    ],
)
def test_the_report_shows_what_a_folder_holds(report, folder, shown):
    text = report(f"runs/{folder}")
    assert [each for each in shown if each not in text] == []


def test_the_report_shows_the_stored_answers(report):
    text = report("runs/accuracy")
    scored = [line for line in read_lines("runs/accuracy/answers.jsonl") if line["score"] is not None]
    assert len(scored) == 6
    assert [
        line[key] for line in scored for key in ("prompt", "answer", "reference") if line[key] not in text
    ] == []


def test_the_report_shows_every_probe(report):
    text = report("runs/tune")
    assert [rate for rate in ("319.9", "694.2", "471.3", "572", "519.2", "544.9") if rate not in text] == []


def test_stored_runs_can_be_compared(report):
    text = report("runs/performance", "runs/tune")
    assert "167.2" in text
    assert "2,796.4" in text


def test_every_field_of_a_tuning_comes_back():
    written = read_json("runs/tune/tune.json")
    tuning = sut.Tuning(**written)
    assert {name: getattr(tuning, name) for name in written} == written
    assert "519.2" in tune_summary(tuning, sut.RunResult.load("runs/tune"))
    Path("runs/tune/tune.json").unlink()
    tuning.save()
    assert_holds(read_json("runs/tune/tune.json"), written)


def test_the_tuned_user_conf_sets_the_rate_and_the_limits():
    options = sut.RunOptions(
        model="model",
        dataset="prepared.pkl",
        device="words_sut:FirstWords",
        scenario="Server",
        user_conf="runs/tune/user.conf",
    )
    found = sut.check(options)
    assert_holds(
        found.settings, {"target_qps": 519.2, "ttft_ms": 250, "tpot_ms": 100, "min_duration_ms": 500}
    )
    assert found.ignored_lines == []


def test_every_field_of_a_bench_comes_back():
    written = read_json("runs/bench/bench.json")
    bench = pydantic.TypeAdapter(sut.Bench).validate_python(written)  # 82d8c5a has no reader of its own
    assert_holds(json.loads(bench.to_json()), written)
    assert [timing.label for timing in bench.timings] == ["block size 1", "block size 4"]
    assert bench.timings[1].per_token_ms.median == pytest.approx(0.102, abs=0.001)
    assert "0.45x" in bench_summary(bench)


def test_every_field_of_a_generated_answer_comes_back():
    written = read_lines("runs/generate/generations.jsonl")
    answers = [sut.Answer(**line) for line in written]
    assert_holds(list(map(asdict, answers)), written)
    assert answers[1].text == "w100 w20 w99 w114 w31 w133"


def test_a_prepared_dataset_gives_every_row_without_being_trusted():
    rows, dataset = read_lines("rows.jsonl"), qsl.load_dataset("prepared.pkl")
    assert [dataset.prompt(row).tolist() for row in range(len(dataset))] == [row["ids"] for row in rows]
    assert dataset.references == qsl.load_references("prepared.pkl") == [row["wanted"] for row in rows]
    assert qsl.load_references("prepared.pkl", qsl.Columns(reference="input")) == [
        row["text"] for row in rows
    ]
    assert dataset.sha256 == read_json("runs/performance/result.json")["dataset"]["sha256"]
