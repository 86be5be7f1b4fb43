"""What a submission says of its weights, its bandwidth and its code."""

import json
from pathlib import Path

import pytest

import sut
from sut.backends import find_sut
from sut.model_files import ModelFiles
from sut.progress import Watcher
from sut.records.measurements import Measurements
from sut.records.storage import json_text
from sut.submission import source
from sut.submission.inference import bandwidth, documents, rules
from sut.submission.inference.definition import Bandwidth, Definition
from sut.submission.inference.tree import Tree
from sut.submission.inference.weights import Weights
from sut.submission.questions import Questions
from sut.submission.upload import Upload
from sut.workloads.benchmark import bundled_benchmarks, load_benchmark
from tests import tiny

SERVER = {"device": "endpoint", "endpoint": "http://server.invalid"}
SERVED = {"engine": "vllm", "dtype": "unknown", "backend": {"servers": [{"model": "theirs"}]}}
OWN = {"device": "tests.suts:Replay"}
PREPARED = ["quantisation", "retraining"]


def compressed(kind, bits, activations, form):
    group = {"weights": {"type": kind, "num_bits": bits, "strategy": "channel"}}
    group["input_activations"] = {"num_bits": activations}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}}


W4A16 = compressed("int", 4, 16, "pack-quantized")
W8A8 = compressed("int", 8, 8, "int-quantized")
FP8 = compressed("float", 8, 8, "float-quantized")


MIXED = {"isa": "avx512", "trellis": True, "replicas": [{"backend": {}}, {"backend": {"trellis": False}}]}


def result_of(**facts):
    plain = {"benchmark": "llama3.1-8b", "scenario": "Offline", "mode": "performance", "device": "cpu"}
    facts["backend"] = {"isa": "portable"} | facts.get("backend", {})
    return sut.RunResult(**plain | {"out": "", "started": "", "engine": "native", "model": "m"} | facts)


@pytest.fixture
def describe(definition, tmp_path):
    """The measurements of a run with these facts, and the keys that were asked for."""

    def describe(
        run, hardware=None, stored=None, techniques=None, reply="GPTQ on C4", rehearsal=False, family="llama"
    ):
        def ask(question):
            asked.append(name := question.split()[0])
            return {"retraining": "no", "weight_dtype": "mxfp4"}.get(name, reply)

        asked, hardware = [], hardware or {"device": "cpu"}
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": family, "dtype": "bfloat16", "quantization_config": stored})
        )
        stated = Definition.read(definition(rows=1, hardware=hardware, techniques=techniques))
        questions = Questions(tmp_path / "answers.json", ask, rehearsal)
        sut_class = find_sut(hardware["device"])[1]
        weights = Weights.inquire(stated, "Offline", sut_class, ModelFiles(str(tmp_path)), questions)
        return weights.measurements(result_of(**run)), asked

    return describe


@pytest.mark.parametrize(
    ("run", "stored", "said", "unsaid"),
    [
        ({"dtype": "bfloat16"}, None, "run as they are stored, in bfloat16", "quantised"),
        ({"dtype": "float32"}, None, "converted from bfloat16 to float32", "as they are stored"),
        ({"dtype": "float16", "engine": "transformers"}, None, "from bfloat16 to float16", "KV cache"),
        ({"dtype": "int8"}, None, "quantised to int8: each row is rotated", "Pruned"),
        ({"dtype": "int8", "backend": {"smoothed": True}}, None, "512 tokens that the model", "Pruned"),
        ({"dtype": "int4"}, None, "quantised to int4", "smoothed"),
        ({"dtype": "int7"}, None, "last layer's MLP or experts are int8", "smoothed"),
        ({"dtype": "int8", "backend": {"pruned": True}}, None, "Pruned matrices are not rotated", "int4"),
        ({"dtype": "int4"}, None, "quantised to int4", "checkpoint"),
        ({"dtype": "int4", "backend": {"isa": "avx512", "trellis": True}}, None, "trellis-coded", "groups"),
        ({"dtype": "int4", "backend": MIXED}, None, "On other replicas, each row", "Pruned"),
        ({"dtype": "fp8"}, None, "rounded to FP8", "checkpoint"),
        (
            {"dtype": "float32", "backend": {"kv_dtype": "int8"}},
            None,
            "cache is held in int8, rotated",
            "FP8",
        ),
        ({"dtype": "int8", "backend": {"speculation": "a/b"}}, None, "own weights are held in int8", "FP8"),
        ({"dtype": "int7", "backend": {"speculation": "a/b"}}, None, "It is not smoothed", "FP8"),
        ({"dtype": "int4"}, W4A16, "keep the checkpoint's own 4-bit values", "quantised to int4"),
        ({"dtype": "int8"}, W8A8, "by their scales. At load the weights are quantised to int8", "keep"),
        ({"dtype": "bfloat16"}, FP8, "by their scales. They are then held in bfloat16", "as they are stored"),
        ({"dtype": "fp8"}, FP8, "keep its own values", "int8"),
        ({"dtype": "float16", "engine": "transformers"}, {"quant_method": "awq"}, "by awq", "converted"),
    ],
)
def test_our_engines_are_described_and_a_compressed_checkpoint_is_asked_about(
    describe, run, stored, said, unsaid
):
    measurements, asked = describe(run, stored=stored)
    text = measurements.weight_transformations
    assert said in text and unsaid not in text
    assert run["dtype"] in measurements.weight_data_types
    assert asked == (PREPARED if stored else [])
    assert text.endswith("The submitter states: GPTQ on C4") == bool(stored)


@pytest.mark.parametrize("dtype", ["int8", "int7", "int4", "float32"])
def test_a_drafts_rounding_is_described_as_a_models_is(describe, tiny_llama, dtype):
    def text(**options):
        loaded = tiny.load_sut(tiny_llama, sut.StopRules(3), **options)
        return describe({"dtype": loaded.dtype, "backend": loaded.describe()})[0].weight_transformations

    model, draft = text(dtype="float32", draft=str(tiny_llama), draft_dtype=dtype).split("The draft's own")
    assert "smoothed" not in model and ("are smoothed" in draft) == (dtype != "float32")
    assert dtype == "float32" or text(dtype=dtype).removesuffix(" Loading uses no calibration data.") in draft


@pytest.mark.parametrize(
    ("stated", "said"), [(None, "not stated, and the server"), ("no", "none, as stated"), ("mtp", "mtp")]
)
def test_unseen_speculation_is_never_taken_for_none(definition, stated, said):
    stating = Definition.read(definition(rows=1, techniques={"speculation": stated}))
    run = result_of(backend={"speculation_is_unseen": True})
    assert documents._speculation(stating, run).startswith(said)
    closed = stating.model_copy(update={"division": "closed"})
    violations = " ".join(rules.run_violations(closed, load_benchmark("llama3.1-8b"), run))
    assert ("does not show" in violations, "uses mtp" in violations) == (stated is None, stated == "mtp")


@pytest.mark.parametrize(
    ("dtype", "activations"), [("bfloat16", "not rounded"), ("int8", "8-bit"), ("int7", "8-bit")]
)
def test_experts_in_mxfp4_are_not_said_to_have_the_runs_precision(describe, dtype, activations):
    measurements, _ = describe({"dtype": dtype}, stored={"quant_method": "mxfp4"}, family="gpt_oss")
    assert measurements.weight_data_types == f"mxfp4 for the experts, and otherwise {dtype}"
    assert f"own MXFP4 values, and their activations are {activations}" in measurements.weight_transformations
    assert "experts are int8" not in measurements.weight_transformations
    assert "routers are held in float32" in measurements.weight_transformations


def test_a_gaudis_calibration_data_is_asked_for(describe):
    run = {"engine": "optimum-habana", "dtype": "fp8", "backend": {"quant_config": {"mode": "QUANTIZE"}}}
    measurements, asked = describe(run, {"device": "hpu", "quant_config": "rows.json"})
    assert asked == PREPARED
    assert (
        'with {"mode": "QUANTIZE"}. The submitter states: GPTQ on C4' in measurements.weight_transformations
    )


@pytest.mark.parametrize(("hardware", "run"), [(SERVER, SERVED), (OWN, {"engine": "x", "dtype": "unknown"})])
def test_nothing_is_claimed_of_a_server_or_an_own_sut_unless_stated(describe, hardware, run):
    rehearsed, asked = describe(run, hardware, rehearsal=True)
    assert (rehearsed.weight_data_types, rehearsed.retraining, asked) == ("not stated", "not stated", [])
    assert rehearsed.weight_transformations.endswith("on which calibration data, is not stated.")

    answered, asked = describe(run, hardware, reply="None")
    assert (answered.weight_data_types, answered.retraining) == ("mxfp4", "No")
    assert asked == [*PREPARED, "weight_dtype"]
    assert "The submitter states that nothing else was done" in answered.weight_transformations
    assert describe(run, hardware) == (answered, [])
    assert describe(run, hardware, stored=W8A8)[1] == asked  # the answers were of other weights
    stated = {"quantisation": "none", "retraining": "no", "weight_dtype": "mxfp4"}
    assert describe(run, hardware, stored=FP8, techniques=stated)[1] == []


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_an_own_sut_that_takes_an_engines_name_gets_none_of_its_description(describe, engine):
    text = describe({"engine": engine, "dtype": "int4", "device": "my:Card"}, OWN)[0].weight_transformations
    assert text == "The submitter's own SUT, my:Card, loads the weights. The submitter states: GPTQ on C4"


def test_retraining_that_a_sut_declares_is_reported(describe):
    measurements, _ = describe({"engine": "x", "dtype": "int8", "backend": {"retraining": True}}, OWN)
    assert measurements.retraining.startswith("Yes")
    assert measurements.weight_data_types == "mxfp4 (the run records int8)"


@pytest.fixture
def tree(definition, tmp_path):
    upload = Upload(tmp_path / "out", tmp_path, Watcher())
    return Tree(upload, Definition.read(definition(rows=1)), rehearsal=False)


def test_calibration_has_each_scenario_and_keeps_text_as_text(tree):
    for scenario, text in (("Offline", "int8"), ("Server", "<b>fp8</b>\n## [x](y)")):
        (folder := tree.folder / "results/box/model" / scenario).mkdir(parents=True)
        fields = dict.fromkeys(Measurements.__annotations__, "-") | {"weight_transformations": text}
        (folder / "measurements.json").write_text(json_text(Measurements(**fields)))
    tree.add_calibration()
    _, offline, server = (tree.folder / "documentation/calibration.md").read_text().split("\n## ")
    assert offline.startswith("box / model / Offline\n\nint8\n")
    assert server.startswith("box / model / Server\n\n\\<b>fp8\\</b> ## \\[x](y)\n")


def test_bandwidth_that_nobody_can_be_asked_for_is_marked_and_stops_nothing(definition, tmp_path):
    questions = Questions(tmp_path / "answers.json", None, rehearsal=False)
    stated = Definition.read(definition(bandwidth={"nics": "two"}))
    system = {"system_type": "datacenter"}
    found = bandwidth.inquire(stated, load_benchmark("llama3.1-8b"), "box", system, questions)
    questions.require_answers()
    assert found == Bandwidth(nics="two", data_path="not stated", evidence="not stated")
    assert "for `data_path`, `evidence`" in bandwidth.reminder(found)
    assert bandwidth.reminder(Bandwidth(nics="a", data_path="b", evidence="c")) is None


def test_bandwidth_follows_the_rules_formula_and_keeps_other_results(tree, tmp_path):
    stated, benchmark = (
        Bandwidth(nics="two", data_path="PCIe", evidence="iperf"),
        load_benchmark("llama3.1-8b"),
    )
    for system, rate in (("first", 1), ("second", 2), ("first", 12.5)):
        entry = {"key": "result_completed_samples_per_sec", "value": rate}
        (tmp_path / "mlperf_log_detail.txt").write_text(f":::MLLOG {json.dumps(entry)}")
        tree.folder.mkdir(parents=True, exist_ok=True)
        tree.add_bandwidth({Path(system, "model/Server"): bandwidth.section(stated, benchmark, tmp_path)})
    _, first, second = (tree.folder / "documentation/bandwidth.md").read_text().split("\n## ")
    assert "ingress: 12.5 samples/s x 2,048 tokens x 4 bytes = 102,400 bytes/s" in first
    assert "egress: 12.5 samples/s x 128 tokens x 4 bytes = 6,400 bytes/s" in first
    assert second.startswith("second / model / Server") and "= 16,384 bytes/s" in second


@pytest.mark.parametrize(
    ("system_type", "networking", "answers"),
    [
        (
            "datacenter",
            "100 Gb Ethernet",
            Bandwidth(nics="100 Gb Ethernet (count: 2)", data_path="A", evidence="A"),
        ),
        ("edge,datacenter", "Ethernet", Bandwidth(nics="A", data_path="A", evidence="A")),
        ("edge", "Ethernet", None),
    ],
)
def test_only_a_datacenter_is_asked_for_its_bandwidth(definition, tmp_path, system_type, networking, answers):
    system = {"system_type": system_type, "host_networking": networking, "host_network_card_count": "2"}
    stated, questions = Definition.read(definition(rows=1)), Questions(tmp_path / "a", lambda _: "A", False)
    assert bandwidth.inquire(stated, load_benchmark("llama3.1-8b"), "box", system, questions) == answers


def test_every_datacenter_benchmark_has_the_rules_prompt_length():
    current = [each for each in bundled_benchmarks() if each.rounds and each.system_type == "datacenter"]
    assert current and all(each.ingress_tokens for each in current)


def test_each_result_keeps_the_code_that_made_it(tree, tmp_path, monkeypatch):
    def add(system, code):
        (tmp_path / "card.py").write_text(code)
        modules = {"vendor": str(tmp_path / "__init__.py"), "vendor.card": str(tmp_path / "card.py")}
        place = tree.add_source("llama3.1-8b", source.Source.of([result_of(own_modules=modules)]))
        (folder := tree.folder / "results" / system / "model/Offline").mkdir(parents=True, exist_ok=True)
        (folder / "README.md").write_text(f"`{place}`")
        tree.drop_unused_source()

    monkeypatch.setattr(source, "PACKAGES", ("user_confs",))
    (tmp_path / "__init__.py").touch()
    (by_hand := tree.folder / "src/llama3.1-8b/by-hand").mkdir(parents=True)
    for system, code in (("first", "old"), ("second", "other"), ("first", "mended")):
        add(system, code)
    kept = list(tree.folder.glob("src/llama3.1-8b/llm-sut-*"))
    assert sorted((each / "own_sut/vendor/card.py").read_text() for each in kept) == ["mended", "other"]
    assert all(
        (kept[0] / name).exists() for name in ("setup.py", "pyproject.toml", "own_sut/vendor/__init__.py")
    )
    assert by_hand.exists()


@pytest.mark.parametrize(
    ("family", "kept"),
    [("llama", []), ("qwen3_5_moe", ["routers", "shared experts", "delta nets"]), ("gemma4", ["per-layer"])],
)
def test_all_that_stays_in_float32_is_named(describe, family, kept):
    said = describe({"dtype": "int4"}, family=family)[0].weight_transformations
    exact = [sentence for sentence in said.split(". ") if "held in float32" in sentence]
    assert all(name in sentence for name, sentence in zip(kept, exact, strict=True))
