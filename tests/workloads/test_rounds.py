import re
import subprocess
import sys

import pytest
import yaml

import sut
from sut.loadgen.settings.effective import Settings
from sut.submission.inference import official
from sut.submission.inference.definition import Definition
from sut.workloads.benchmark import load_benchmark
from sut.workloads.rounds import bundled_rounds, load_round
from tests.submission.conftest import definition  # noqa: F401

SEEDS = {"qsl_rng_seed": 2**64 - 1, "sample_index_rng_seed": 2, "schedule_rng_seed": 3}


@pytest.fixture
def next_round(tmp_path):
    def write(**changes):
        content = {"name": "v7.0", "seeds": SEEDS, "benchmarks": ["llama3.1-8b"]} | changes
        (path := tmp_path / "next.yaml").write_text(yaml.safe_dump(content))
        return path

    return write


def test_loadgen_gets_the_seeds_of_a_users_round(next_round):
    options = sut.RunOptions(round=next_round())
    test = Settings(load_benchmark("llama3.1-8b"), options, sut.Watcher()).test
    assert {name: getattr(test, name) for name in SEEDS} == SEEDS


def test_every_bundled_round_names_bundled_benchmarks():
    for name, round in bundled_rounds().items():
        assert round.name == name
        assert all(each in load_benchmark(each).rounds[name] for each in round.benchmarks)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "v6.1"}, "that round has other seeds"),
        (load_round("v6.1").model_dump() | {"benchmarks": ["mixtral-8x7b"]}, "other seeds or benchmarks"),
        ({"seeds": SEEDS | {"schedule_rng_seed": 16159082839903944936}}, "has seeds of v6.1"),
        ({"seeds": SEEDS | {"qsl_rng_seed": 2**64}}, "qsl_rng_seed"),
        ({"seeds": {"qsl_rng_seed": 1}}, "schedule_rng_seed: Field required"),
    ],
)
def test_a_half_edited_round_is_refused(next_round, changes, message):
    with pytest.raises(sut.InputError, match=message):
        load_round(str(next_round(**changes)))


def test_an_unknown_round_names_the_known_ones():
    with pytest.raises(sut.InputError, match=r"v7.0 is neither a YAML file nor one of: v6.0, v6.1"):
        load_round(sut.RunOptions(round=7.0).round)


def test_a_submission_runs_in_a_users_round(definition, next_round, tmp_path):  # noqa: F811
    made = sut.submit(definition(round=next_round().name), tmp_path / "out", rehearsal=True)
    assert made.status == "done"
    (detail,) = (tmp_path / "out/open").glob("**/run_1/mlperf_log_detail.txt")
    assert f'"effective_qsl_rng_seed", "value": {2**64 - 1},' in detail.read_text()
    readme = (detail.parents[2] / "README.md").read_text()
    assert re.findall(r"--round (\S+)", readme) == ["v7.0"] * 2
    source = detail.parents[2] / re.search(r"pip install (\S+)", readme)[1]
    ask = "from sut.workloads.rounds import load_round; print(load_round('v7.0').model_dump_json())"
    known = subprocess.check_output([sys.executable, "-Bc", ask], cwd=source, text=True)
    assert known.strip() == load_round(str(next_round())).model_dump_json()
    with pytest.raises(sut.InputError, match=r"confirm the seeds of round v7\.0"):
        sut.submit(definition(round=next_round().name), tmp_path / "out")
    with pytest.raises(sut.InputError, match=r"no benchmark of round v7\.0"):
        sut.submit(definition(round=next_round(benchmarks=["gptj"]).name), tmp_path / "out", rehearsal=True)


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"v7.0": {"seeds": SEEDS, "models": ["llama3.1-8b"]}}, None),
        ({"v6.1": {}}, "does not know the round v7.0"),
        ({"v7.0": {"seeds": SEEDS | {"schedule_rng_seed": 4}, "models": ["llama3.1-8b"]}}, "seed 4 for v7.0"),
        ({"v7.0": {"seeds": SEEDS, "models": []}}, "no benchmark llama3.1-8b"),
    ],
)
def test_the_round_is_held_to_the_checkers_data(definition, next_round, tmp_path, known, message):  # noqa: F811
    (tmp_path / "constants.py").write_text(f"MODEL_CONFIG = {known}")
    stated = Definition.read(definition(round=next_round().name))
    found = list(official.round_violations(tmp_path / "main.py", stated, load_benchmark("llama3.1-8b")))
    assert [message in each for each in found] == ([True] if message else [])
