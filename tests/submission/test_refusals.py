"""What `sut submit` refuses before it makes a run."""

import json
import platform
import re
import shutil

import pytest
import safetensors.torch

import sut
from sut.submission import official, system
from sut.submission.definition import Definition, Hardware
from sut.submission.detection import detect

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
        ({"target_qps": {"server": 3}}, "not among the scenarios"),
        ({"submitter": "../up"}, "submitter"),
        ({"dataset": "absent.json"}, "absent.json, which is no file"),
        ({"scenario": "Offline"}, "scenario: Extra inputs"),
        ({"system": {"coolin": "air"}}, "Did you mean cooling"),
        ({"system": {"status": "soon"}}, "status:  # available, preview or rdi"),
    ],
)
def test_even_a_rehearsal_is_refused(refusal, changes, message):
    assert message in refusal(**changes)


def test_unofficial_data_and_short_runs_need_a_rehearsal(refusal):
    message = refusal(rehearsal=False)
    assert all(part in message for part in ("24 rows", "min_duration_ms is not", "--rehearsal"))


def test_a_conf_line_that_would_be_ignored_is_refused(refusal, tmp_path):
    (tmp_path / "user.conf").write_text("llama3.1-8b.Offline.target_qps = 4")
    assert "`llama3_1-8b.Offline.target_qps = 4`" in refusal(user_conf="user.conf")


def test_answers_that_only_the_official_script_scores_need_it(refusal, tiny_llama, tmp_path):
    rows = [{"tok_input": [20], "gt_output": "x", "dataset": "MBXP"}]
    (tmp_path / "code.json").write_text(json.dumps(rows))
    model = shutil.copytree(tiny_llama, tmp_path / "long")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (model / "config.json").write_text(json.dumps(config))
    message = refusal(benchmark="mixtral-8x7b", round=6.0, dataset="code.json", model="long")
    assert "Set `scorer:` to your copy of language/mixtral-8x7b/" in message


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
    with pytest.raises(sut.InputError) as refused:
        system.describe_system(stated, known, answers, None, rehearsal=False)
    asked = re.findall(r"^  (\w+):", str(refused.value), re.MULTILINE)
    assert asked == ["status", "host_memory_configuration", "host_networking_topology"]

    replies = iter(["soon", "preview", "", "2 x 16 GB", "switched"])
    described = system.describe_system(stated, known, answers, lambda question: next(replies), False)
    assert described == system.describe_system(stated, known, answers, None, rehearsal=False)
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
    assert (not official.checker_faults(checker, tmp_path, stated, tmp_path / "log", False)) == accepted


def test_a_system_elsewhere_is_not_described_as_this_machine():
    assert detect("endpoint", Hardware()) == detect("cpu", Hardware(ray_address="auto")) == {}
    assert detect("hpu", Hardware(replicas=2, tensor_parallel=4))["accelerators_per_node"] == "8"
