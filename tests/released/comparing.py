import json
from pathlib import Path

import yaml

INTERFACE = yaml.safe_load(Path(__file__).with_name("interface.yaml").read_bytes())


def read_json(path):
    return json.loads(Path(path).read_bytes())


def without_additions(current, released):
    """`current` less the keys that `released` lacks, at any depth."""
    if isinstance(current, dict) and isinstance(released, dict) and released:
        return {key: without_additions(current[key], released[key]) for key in released if key in current}
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return list(map(without_additions, current, released))
    return current


def assert_holds(current, released):
    assert without_additions(current, released) == released
