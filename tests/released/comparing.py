import json
from pathlib import Path

import yaml

from sut.submission.edge import EdgeDefinition
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.inference.definition import Definition
from sut.workloads.benchmark import Benchmark
from sut.yaml_files import read_yaml

INTERFACE = yaml.safe_load(Path(__file__).with_name("interface.yaml").read_bytes())


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def validated(path):
    """A benchmark's or a submission's file, without looking for the files that it names."""
    keys = yaml.safe_load(path.read_bytes())
    if "submitter" not in keys:
        return read_yaml(path, Benchmark, "benchmark")
    of_inference = EdgeDefinition if "client" in keys else Definition
    return read_yaml(
        path, CurveDefinition if keys.get("suite") == "endpoints" else of_inference, "submission"
    )


def without_additions(current, released):
    """`current` less the keys that `released` lacks, at any depth."""
    if isinstance(current, dict) and isinstance(released, dict) and released:
        return {key: without_additions(current[key], released[key]) for key in released if key in current}
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return list(map(without_additions, current, released))
    return current


def assert_holds(current, released):
    assert without_additions(current, released) == released
