"""What `sut submit` refuses before it makes a run."""

import json
import platform
import re
import shutil

import pytest
import safetensors.torch
import yaml

import sut
from sut.submission.definition import Hardware
from sut.submission.detection import agreed, detect
from sut.submission.inference import official, rules, system
from sut.submission.inference.definition import Definition
from sut.submission.questions import Questions
from sut.workloads.benchmark import load_benchmark

CLOSED = {"division": "closed", "scenarios": ["Offline", "Server"]}


@pytest.fixture
def refusal(definition, tmp_path):
    def refusal(rehearsal=True, **changes):
        with pytest.raises(sut.InputError) as refused:
            sut.submit(definition(**changes), tmp_path / "out", rehearsal=rehearsal)
        assert not list(tmp_path.glob("out/**/result.json"))
        return str(refused.value)

    return refusal


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"benchmark": "demo"}, "no official benchmark"),
        ({"benchmark": "gptj"}, "no benchmark of round v6.1"),
        ({"benchmark": "mixtral-8x7b"}, "Set `round: v6.0`"),
        ({"division": "closed"}, "needs Server or Interactive"),
        (CLOSED | {"techniques": {"pruned": True}}, "forbids pruning"),
        (CLOSED | {"techniques": {"speculation": "ngram"}}, "no speculation in Offline"),
        (CLOSED | {"benchmark": "gpt-oss-120b"}, "test07_dataset"),
        (CLOSED | {"hardware": {"draft": "ngram"}}, "no speculation in Offline, and this uses ngram"),
        (
            CLOSED | {"per_scenario": {"Server": {"techniques": {"retraining": "an epoch"}}}},
            "forbids retraining",
        ),
        ({"target_qps": {"server": 3}}, "not among the scenarios"),
        ({"per_scenario": {"server": {}}}, "per_scenario names Server"),
        ({"per_scenario": {"Offline": {"model": "other"}}}, "per_scenario.Offline.model: Extra inputs"),
        ({"per_scenario": {"Offline": {"hardware": {"draft": "ngram"}}}}, "--draft does not apply"),
        ({"submitter": "../up"}, "submitter"),
        ({"dataset": "absent.json"}, "absent.json, which is no file"),
        ({"scenario": "Offline"}, "scenario: Extra inputs"),
        ({"system": {"coolin": "air"}}, "Did you mean cooling"),
        ({"system": {"file_system": "ext4"}}, "Did you mean filesystem"),
        ({"system": {"division": "closed"}}, "has 'closed' as its division"),
        ({"system": {"is_network": "True"}}, "network division"),
        ({"system": {"status": "soon"}}, "status:  # available, preview or rdi"),
    ],
)
def test_even_a_rehearsal_is_refused(refusal, changes, message):
    assert message in refusal(**changes)


def test_unofficial_data_and_short_runs_need_a_rehearsal(refusal):
    message = refusal(rehearsal=False)
    assert all(part in message for part in ("24 rows", "min_duration_ms is not", "--rehearsal"))


def test_scores_that_will_be_judged_need_the_sentence_data(refusal, tmp_path, request):
    assert "punkt_tab" not in refusal(rehearsal=False)
    request.getfixturevalue("no_sentence_data")
    assert "nltk.downloader punkt_tab" in refusal(rehearsal=False)
    assert "nltk.downloader punkt_tab" in refusal(rehearsal=True, division="closed", scenarios=None)
    (tmp_path / "scorer.py").touch()
    assert "punkt_tab" not in refusal(rehearsal=False, scorer="scorer.py")


EAGLE = "nvidia/gpt-oss-120b-Eagle3-long-context"


@pytest.mark.parametrize(
    ("benchmark", "interactive", "fault"),
    [
        ("deepseek-r1", {"techniques": {"speculation": "mtp"}}, None),
        ("gpt-oss-120b", {"hardware": {"draft": EAGLE, "block_size": 4}}, None),
        ("gpt-oss-120b", {"hardware": {"draft": "."}, "techniques": {"speculation": EAGLE}}, None),
        ("gpt-oss-120b", {"hardware": {"draft": EAGLE, "block_size": 8}}, "Set `block_size: 4`"),
        ("deepseek-r1", {"hardware": {"draft": "mtp"}}, None),
        ("deepseek-r1", {"hardware": {"draft": "mtp", "draft_dtype": "int8"}}, "`draft_dtype: stored`"),
        ("deepseek-r1", {"hardware": {"draft": "mtp", "draft_policy": "alone"}}, "`draft_policy: fixed`"),
        ("deepseek-r1", {"hardware": {"draft": "ngram"}, "techniques": {"speculation": "mtp"}}, "uses ngram"),
        ("llama3.1-8b", {"techniques": {"speculation": "mtp"}}, "no speculation in Interactive"),
    ],
)
def test_closed_allows_the_listed_speculation_in_interactive(definition, benchmark, interactive, fault):
    path = definition(
        division="closed",
        scenarios=["Offline", "Interactive"],
        per_scenario={"Interactive": interactive},
        test07_dataset="rows.json",
    )
    faults = list(rules.definition_violations(Definition.read(path), load_benchmark(benchmark)))
    assert [fault in each for each in faults] == ([True] if fault else [])


def test_each_of_gpt_oss_files_is_its_own_and_is_read_before_any_run(refusal, definition):
    changes = CLOSED | {"benchmark": "gpt-oss-120b", "test07_dataset": "rows.json"}
    assert re.search("acc_eval_ref.parquet has not.*`accuracy_dataset:`", refusal(False, **changes))
    stated, benchmark = Definition.read(definition(**changes)), load_benchmark("gpt-oss-120b")
    benchmark.generation.max_new_tokens = 2
    (fault,) = rules.other_test07_data(stated, benchmark)
    assert "rows, and not 990" in fault


def test_a_scenario_overrides_only_the_keys_that_it_sets(definition, tmp_path):
    (tmp_path / "draft").mkdir()
    (tmp_path / "fp8.json").touch()
    own = {"draft": "draft", "dtype": "auto", "threads": None, "quant_config": "fp8.json"}
    path = definition(
        hardware={"dtype": "int8", "batch_size": 3, "threads": 2},
        techniques={"retraining": "an epoch", "speculation": "mtp"},
        per_scenario={"server": {"hardware": own, "techniques": {"speculation": "none"}}},
    )
    stated, names = Definition.read(path), ("dtype", "batch_size", "threads", "draft", "quant_config")
    offline, server = (
        [getattr(stated.options(scenario), name) for name in names] for scenario in ("Offline", "Server")
    )
    assert offline == ["int8", 3, 2, None, None]
    assert server == ["auto", 3, None, str(tmp_path / "draft"), tmp_path / "fp8.json"]
    techniques = stated.for_scenario("Server").techniques
    assert (techniques.retraining, bool(techniques.speculation)) == ("an epoch", False)
    assert stated.for_scenario("Offline").techniques.speculation == "mtp"


def test_all_that_cannot_be_known_is_asked_for_before_any_run(refusal, monkeypatch):
    monkeypatch.setattr(rules, "deviations", lambda *_: [])
    message = refusal(rehearsal=False, scenarios=["Offline", "Server"], per_scenario={"Server": {}})
    wanted = yaml.safe_load(message.partition("\n")[2])
    unknown = dict.fromkeys(["quantisation", "retraining", "weight_dtype"])
    assert wanted["techniques"] == wanted["per_scenario"]["Server"]["techniques"] == unknown
    assert "bandwidth" not in wanted
    assert "cooling" in wanted["system"]


def test_an_answer_that_closed_forbids_is_refused_before_any_run(definition, tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "deviations", lambda *_: [])
    with pytest.raises(sut.InputError, match="forbids retraining"):
        sut.submit(definition(**CLOSED), tmp_path / "out", ask=lambda question: "for an epoch")
    assert not list(tmp_path.glob("out/**/result.json"))


def test_a_published_description_can_be_pasted(definition, tmp_path):
    further = {
        "filesystem": "ext4",
        "network_speed_mbit": "100000",
        "host_processor_vcpu_count": "96",
        "host_processor_url": "a field that the checker does not know",
    }
    pasted = further | {"submitter": "example", "division": "Open", "is_network": False, "hw_notes": None}
    questions = Questions(tmp_path / "answers.json", None, rehearsal=True)
    described = system.describe_system(Definition.read(definition(system=pasted)), {}, questions)
    assert (
        further | {"submitter": "Example", "division": "open", "hw_notes": ""}
    ).items() <= described.items()
    assert not {"is_network", "disk_drives"} & set(described)
    # Nobody has told, and the checker needs numbers.
    assert described["accelerators_per_node"] == described["number_of_nodes"] == "-1"


def test_hardware_that_differs_between_scenarios_is_not_taken_for_known():
    known = agreed([detect("hpu", Hardware(replicas=count)) for count in (2, 4)])
    assert ("accelerators_per_node" in known, known["number_of_nodes"]) == (False, "1")
    assert agreed([detect("cpu", Hardware()), detect("endpoint", Hardware())]) == {}


def test_a_conf_line_that_would_be_ignored_is_refused(refusal, tmp_path):
    (tmp_path / "user.conf").write_text("llama3.1-8b.Offline.target_qps = 4")
    assert "`llama3_1-8b.Offline.target_qps = 4`" in refusal(user_conf="user.conf")


def test_what_scoring_lacks_is_asked_for_before_any_run(refusal, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    rows = [{"tok_input": [20], "gt_output": "x", "dataset": "MBXP", "id": "ruby_f"}]
    (tmp_path / "code.json").write_text(json.dumps(rows))
    model = shutil.copytree(tiny_llama, tmp_path / "long")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (model / "config.json").write_text(json.dumps(config))
    message = refusal(benchmark="mixtral-8x7b", round=6.0, dataset="code.json", model="long")
    assert "sudo apt install ruby" in message
    assert "Or set `scorer:` to your copy of language/mixtral-8x7b/" in message


def test_the_closed_division_refuses_a_model_of_another_shape(definition, tmp_path):
    for division, refused in (("closed", True), ("open", False)):
        with pytest.raises(sut.InputError, match="add --rehearsal") as refusal:
            sut.submit(definition(division=division, scenarios=None), tmp_path / "out")
        assert ("The model is not llama3.1-8b's" in str(refusal.value)) == refused


def test_pruned_weights_are_seen_in_a_dense_checkpoint(refusal, tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "pruned") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    for name, matrix in weights.items():
        if name.endswith("_proj.weight"):
            matrix[:, ::2] = 0
    safetensors.torch.save_file(weights, path)
    assert "forbids pruning" in refusal(**CLOSED, model="pruned", hardware={"device": "cpu"})


def test_only_what_the_machine_cannot_tell_is_asked_and_only_once(definition, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"PRETTY_NAME": "Some Linux 9"})
    files = {
        "sys/devices/system/cpu/cpu0/topology/physical_package_id": "0\n",
        "sys/block/nvme0n1/size": f"{2**31}\n",
        "sys/block/nvme0n1/device": "",
        "sys/block/loop0/size": "999999999\n",
        "sys/class/net/eth0/speed": "100000\n",
        "sys/class/net/eth0/device": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    known = detect("cpu", Hardware(), tmp_path) | {"system_type": "datacenter"}
    stated, answers = Definition.read(definition(system={"cooling": "air"})), tmp_path / "answers.json"

    def describe(ask):
        described = system.describe_system(stated, known, questions := Questions(answers, ask, False))
        questions.require_answers()
        return described

    with pytest.raises(sut.InputError) as refused:
        describe(None)
    asked = re.findall(r"^  (\w+):", str(refused.value), re.MULTILINE)
    assert asked == ["status", "host_memory_configuration", "host_networking_topology"]

    replies = iter(["soon", "preview", "", "2 x 16 GB", "switched"])
    described = describe(lambda question: next(replies))
    assert described == describe(None)
    names = "status host_storage_capacity host_storage_type host_networking accelerator_model_name"
    assert [described[name] for name in names.split()] == [
        "preview",
        "1,024 GB",
        "NVMe SSD",
        "100 Gb Ethernet",
        "N/A",
    ]
    assert described["operating_system"].startswith("Some Linux 9, ")


@pytest.mark.parametrize(("results", "code", "accepted"), [(1, 0, True), (0, 0, False), (1, 1, False)])
def test_the_checker_must_count_every_result(definition, tmp_path, results, code, accepted):
    (tmp_path / "open/Example/results/system/model/Offline").mkdir(parents=True)
    (tmp_path / "main.py").write_text(f"print('Results={results}, NoResults=0'); raise SystemExit({code})")
    checker, stated = official.find_checker(tmp_path), Definition.read(definition())
    assert (not official.checker_errors(checker, tmp_path, stated, tmp_path / "log", False)) == accepted


def test_what_the_machine_does_not_show_is_left_open(tmp_path):
    for name in ("sys/block/sda/device", "sys/class/net/wlan0/device", "sys/class/net/wlan0/wireless"):
        (tmp_path / name).mkdir(parents=True)
    known = detect("cpu", Hardware(), tmp_path)
    unknown = "host_processors_per_node", "host_processor_core_count", "host_storage_type", "system_name"
    assert (any(map(known.get, unknown)), known["host_networking"]) == (False, "Wi-Fi")


def test_a_system_elsewhere_is_not_described_as_this_machine():
    assert detect("endpoint", Hardware()) == detect("cpu", Hardware(ray_address="auto")) == {}
    assert detect("hpu", Hardware(replicas=2, tensor_parallel=4))["accelerators_per_node"] == "8"
