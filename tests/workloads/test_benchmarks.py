"""The official benchmarks: their definitions, and a run of each with a tiny model."""

import json
import runpy
from pathlib import Path

import pytest

import sut
from accuracy import read_accuracy_txt
from accuracy.log import read_entries
from qsl import InputError
from sut import RunOptions
from sut.cli import main
from sut.workloads.benchmark import bundled_benchmarks, load_benchmark
from sut.workloads.workload import load_workload
from tests import official, programs, tiny

PROMPTS = tiny.prompts(10, longest=30)
REFERENCES = {"niah_em": "12345678-1234-1234-1234-123456789012"}
REFERENCES |= dict.fromkeys(["GSM8K", "aime1983", "aime25"], "7")
REFERENCES |= dict.fromkeys(["gpqa", "gpqa_diamond", "mmlu_pro"], "A")
REFERENCES |= dict.fromkeys(["livecodebench", "livecodebench_v6"], "abc1_a")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("roomy"), "llama")


def dataset(folder, name, prompts=PROMPTS):
    kinds = (official.KINDS.get(name, ["prose"]) * len(prompts))[: len(prompts)]
    references = [REFERENCES.get(kind, tiny.text(row[:20])) for kind, row in zip(kinds, prompts, strict=True)]
    return official.write_dataset(folder, name, prompts, references, kinds)


def workload(model, folder, name, prompts=PROMPTS, **options):
    options = RunOptions(model=model, dataset=dataset(folder, name, prompts), **options)
    return load_workload(load_benchmark(name), options)


@pytest.mark.parametrize(
    ("name", "engine", "unscored"),
    [
        ("gptj", "transformers", []),
        ("llama2-70b", "native", []),
        ("llama3.1-8b", "native", []),
        ("llama3.1-8b-edge", "native", []),
        ("llama3.1-405b", "native", []),
        ("mixtral-8x7b", "native", ["mbxp"]),
        ("deepseek-r1", "native", []),
        ("gpt-oss-120b", "native", []),
    ],
)
@pytest.mark.slow
def test_an_accuracy_run_of_each(tmp_path, name, engine, unscored):
    family = next(family for family in tiny.OFFICIAL_CONFIGS if name.startswith(family))
    model = tiny.save_model(tmp_path / "model", family)
    benchmark, notices, out = load_benchmark(name), tiny.Notices(), tmp_path / "out"
    options = RunOptions(
        benchmark=name,
        model=model,
        dataset=dataset(tmp_path, name),
        accuracy=True,
        max_new_tokens=40,
        threads=1,
        out=out,
        livecodebench=programs.write_problems(tmp_path),
    )
    result = sut.run(options, notices)
    assert (result.status, result.submittable, result.engine, result.samples) == (
        "invalid",
        False,
        engine,
        10,
    )
    assert any("not the official size" in message for message in notices.messages)
    assert list(result.unscored) == unscored
    assert all(benchmark.official_scorer.script in why for why in result.unscored.values())
    assert set(result.bounds) == set(benchmark.bounds) <= {*result.scores, *unscored}
    assert read_accuracy_txt(out / "accuracy.txt") == result.scores == sut.score(out).scores

    loaded = load_workload(benchmark, options)
    prompts = [loaded.dataset.prompt(row).tolist() for row in range(10)]
    answers = [json.loads(line) for line in (out / "answers.jsonl").read_text().splitlines()]
    assert [answer["reference"] for answer in answers] == loaded.dataset.references
    assert [answer["prompt"] for answer in answers] == [tiny.text(prompt)[-500:] for prompt in prompts]
    assert any(answer["score"] is None for answer in answers) == bool(unscored)
    logged = {entry.qsl_idx: entry.data for entry in read_entries(out / "mlperf_log_accuracy.json")}
    outputs = [memoryview(logged[row]).cast("i").tolist() for row in range(3)]
    if name == "gpt-oss-120b":  # it samples, and our transformers engine makes the same draws
        assert outputs == tiny.answers(tiny.load_sut(model, loaded.rules, engine="transformers"), prompts[:3])
    else:
        search = {"num_beams": 4, "early_stopping": True} if name == "gptj" else {}
        assert outputs == tiny.oracle_answers(model, prompts[:3], loaded.rules, **search)


@pytest.mark.parametrize("name", ["mixtral-8x7b", "deepseek-r1", "gpt-oss-120b"])
@pytest.mark.slow
def test_a_server_run_of_each_mixture_of_experts(tmp_path, name):
    model = tiny.save_model(tmp_path / "model", name.rpartition("-")[0])
    options = {"scenario": "Server", "samples": 10, "target_qps": 50, "max_new_tokens": 40, "threads": 1}
    result = sut.run(
        RunOptions(
            benchmark=name,
            model=model,
            dataset=dataset(tmp_path, name),
            dtype="int8",
            out=tmp_path / "out",
            **options,
        )
    )
    assert (result.status, result.engine, result.dtype, result.samples) == ("trial", "native", "int8", 10)
    assert any(key.startswith("tpot") for key in result.latency_ms)


def test_gptj_is_timed_by_whole_answers(model, tmp_path):
    options = {"scenario": "Server", "samples": 3, "target_qps": 50, "max_new_tokens": 31, "threads": 1}
    result = sut.run(
        RunOptions(
            benchmark="gptj", model=model, dataset=dataset(tmp_path, "gptj"), out=tmp_path / "out", **options
        )
    )
    assert (result.status, result.samples) == ("trial", 3)
    assert result.latency_ms
    assert not [key for key in result.latency_ms if key.startswith(("ttft", "tpot"))]


def test_gptj_fills_its_template_and_keeps_the_first_1919_tokens(smol, tmp_path):
    loaded = workload(smol.name, tmp_path, "gptj", [[20], [21] * 1000])
    prompt = smol.tokenizer.decode(loaded.dataset.prompt(0))
    assert prompt.startswith("Below is an instruction")
    assert prompt.endswith("request.\n\n### Instruction:\nw12\n\n### Input:\nw20\n\n### Response:")
    assert loaded.dataset.lengths[1] == 1919
    assert loaded.dataset.prompt(1)[:30].tolist() == loaded.dataset.prompt(0)[:30].tolist()


def test_only_mixtrals_code_rows_stop_at_the_fence(model, tmp_path):
    loaded = workload(model, tmp_path, "mixtral-8x7b")
    assert [loaded.rules_for(row).ends([50, 13, 13940, 28832, 13]) for row in range(3)] == [
        False,
        False,
        True,
    ]


def test_a_run_stops_each_row_by_its_own_rules(model, tmp_path):
    definition = {
        "name": "mine",
        "dataset": {"kind": "dataset"},
        "generation": {"stop_sequences_by_kind": {"mbxp": [[31, 32]]}},
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(definition))
    rows = dataset(tmp_path, "mixtral-8x7b", [[30, 31, 32, 33]] * 3)
    options = {"device": "tests.suts:Echo", "accuracy": True, "out": tmp_path / "out"}
    result = sut.run(RunOptions(benchmark=str(tmp_path / "mine.yaml"), model=model, dataset=rows, **options))
    answers = Path(result.out, "answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["answer"] for line in answers] == ["w30 w31 w32 w33"] * 2 + ["w30 w31 w32"]


def test_gpt_oss_has_other_lengths_and_data_in_each_mode(model, tmp_path):
    speed, accuracy = (workload(model, tmp_path, "gpt-oss-120b", accuracy=mode) for mode in (False, True))
    assert (speed.rules.max_new_tokens, accuracy.rules.max_new_tokens) == (10240, 32768)
    assert speed.rules.decoding.method == accuracy.rules.decoding.method == "sampling"
    assert "performance dataset, 6,396" in speed.size_violation
    assert "accuracy dataset, 4,395" in accuracy.size_violation
    assert load_benchmark("gpt-oss-120b").size_violation(4395, accuracy=True) is None


def test_a_benchmark_may_ask_for_penalties_and_unused_ones_leave_its_fingerprint_alone(tmp_path):
    (path := tmp_path / "b.yaml").write_text(
        "name: b\ngeneration: {sampling: {top_k: 20, presence_penalty: 1.5}}"
    )
    generation = load_benchmark(str(path)).generation
    assert generation.decoding.needs == ["sampling", "a presence penalty"]
    stored = {"temperature": 1, "top_p": 1, "top_k": 20, "seed": 0, "presence_penalty": 1.5}
    assert generation.model_dump()["sampling"] == stored


def test_deepseek_takes_the_files_own_tokens(model, tmp_path):
    (tmp_path / "rows.json").write_text('[{"text_input": "w20", "tok_input": [3, 20], "dataset": "gpqa"}]')
    loaded = load_workload(
        load_benchmark("deepseek-r1"), RunOptions(model=model, dataset=tmp_path / "rows.json")
    )
    assert loaded.dataset.tokens.tolist() == [3, 20]


def test_a_row_that_nothing_scores_is_refused_before_the_run(model, tmp_path):
    (tmp_path / "rows.json").write_text('[{"tok_input": [30], "dataset": "trivia", "ground_truth": "A"}]')
    options = RunOptions(model=model, dataset=tmp_path / "rows.json", accuracy=True)
    with pytest.raises(InputError, match="kind 'trivia'"):
        load_workload(load_benchmark("gpt-oss-120b"), options)


@pytest.mark.parametrize(
    ("spelling", "checker_name", "rouge1"),
    [
        ("llama2-70b", "llama2-70b-99.9", 44.4312 * 0.999),
        ("Llama2-70b-99", "llama2-70b-99", 44.4312 * 0.99),
        ("gpt-j", "gptj-99", 42.9865 * 0.99),
        ("gptj-99.9", "gptj-99.9", 42.9865 * 0.999),
        ("llama3_1-8b", "llama3.1-8b", 38.7792 * 0.99),
    ],
)
def test_the_spelling_chooses_the_bounds(spelling, checker_name, rouge1):
    benchmark = load_benchmark(spelling)
    assert (benchmark.checker_name, benchmark.bounds["rouge1"].minimum) == (
        checker_name,
        pytest.approx(rouge1),
    )


def test_loadgens_interactive_name_does_not_pass_for_the_plain_one():
    with pytest.raises(InputError, match=r"llama3\.1-8b --scenario Interactive"):
        load_benchmark("llama3_1-8b-interactive")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("generation: {beams: 2}", "token_latencies: false"),
        ("generation: {beams: 2, sampling: {}}", "beams cannot go with"),
        ("generation: {stop_sequences_by_kind: {a: [[1]]}}", "dataset.kind"),
        ("scoring: {graders: {a: gsm8k}}", "dataset.kind"),
        ("scoring: {graders: {'*': bleu}}", "bleu is not among"),
        ("scoring: {grader: {}}", "scoring.grader"),
        ("accuracy_mode: {generation: {max_new_tokens: 1}}", "accuracy_mode.generation.max_new_tokens"),
        ("variants: {b: {gsm8k: {minimum: 1}}}", "gsm8k is not among"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(f"name: a\n{text}")
    with pytest.raises(InputError, match=message):
        load_benchmark(str(tmp_path / "mine.yaml"))


def test_the_command_lists_them_with_their_sources(capsys):
    def printed(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(["benchmarks", *arguments])
        return " ".join(capsys.readouterr().out.split())

    agentic = ("qwen3.6-27b", "qwen3_6-35b-a3b", "kimi-k3", "deepseek-v4_1-flash")
    assert set(json.loads(printed("--json"))) == {"demo", *official.NAMES, *agentic}
    listing = printed()
    for benchmark in bundled_benchmarks():
        assert f"{benchmark.name} Task" in listing
        published = benchmark.downloads.get("dataset")
        assert (published.url if published else benchmark.dataset.source) in listing
    assert "rouge1 at least 43.986888" in printed("llama2-70b-99")


@pytest.mark.parametrize("name", official.NAMES)
def test_loadgen_has_the_same_sizes_and_limits_built_in(name):
    import mlperf_loadgen

    benchmark = load_benchmark(name)
    for scenario in benchmark.latency or ["Server"]:
        test = mlperf_loadgen.TestSettings()
        suffix = "-interactive" if scenario == "Interactive" else ""
        test.FromConfig("", (benchmark.loadgen_name or name) + suffix, "Server", 0)
        assert test.performance_sample_count_override == benchmark.samples
        assert (test.accuracy_sample_count_override or benchmark.samples) == benchmark.accuracy_samples
        assert test.use_token_latencies == benchmark.token_latencies
        if limits := benchmark.latency.get(scenario):
            assert (test.ttft_latency, test.tpot_latency) == (limits.ttft_ms * 1e6, limits.tpot_ms * 1e6)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v5.0", "v6.0", "v6.1"])
def test_the_official_checker_has_the_same_names_and_numbers(version):
    constants = runpy.run_path(official.clone() / "tools/submission/submission_checker/constants.py")
    config = constants["MODEL_CONFIG"][version]
    families = ("gptj",) if version == "v5.0" else ("llama", "mixtral", "deepseek", "gpt")
    names = [name for name in config["models"] if name.startswith(families)]
    if version != "v5.0":
        ours = [name for benchmark in bundled_benchmarks() for name in benchmark.rounds.get(version, [])]
        assert sorted(ours) == sorted([*names, *{"qwen3.6-27b"}.intersection(config["models"])])
    for name in names:
        benchmark = load_benchmark(name)
        assert (benchmark.checker_name, benchmark.samples) == (name, config["performance-sample-count"][name])
        assert benchmark.accuracy_samples == config.get("accuracy-sample-count", {}).get(
            name, benchmark.samples
        )
        for end, table in (("minimum", "accuracy-target"), ("maximum", "accuracy-upper-limit")):
            # gpt-oss has a ceiling on a figure that its scorer never prints.
            listed = () if (name, end) == ("gpt-oss-120b", "maximum") else config[table].get(name, ())
            keys = [constants["ACC_PATTERN"][key].split("'")[1] for key in listed[::2]]
            bounds = {
                key: getattr(bound, end) for key, bound in benchmark.bounds.items() if getattr(bound, end)
            }
            assert bounds == pytest.approx(dict(zip(keys, listed[1::2], strict=True)), rel=1e-12)
        if version == "v5.0":
            continue
        needed = [[scenario] for scenario in config[f"required-scenarios-{benchmark.system_type}"][name]]
        needed += [one_of] if (one_of := config["optional-scenarios-datacenter"].get(name)) else []
        assert set(map(frozenset, benchmark.closed_scenarios)) == set(map(frozenset, needed))
        tests = [test for test in ("TEST06", "TEST07", "TEST09") if name in config[f"models_{test}"]]
        assert benchmark.compliance == tests
        for test, settings in benchmark.compliance_settings.items():
            audit = (official.clone() / "compliance" / test / name / "audit.config").read_text().splitlines()
            assert {f"*.*.{key} = {value}" for key, value in settings.items()} <= set(audit)
