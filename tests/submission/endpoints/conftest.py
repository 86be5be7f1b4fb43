import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

SEEDS = {"scheduler_rng_seed": 10487924139932647040, "sample_index_rng_seed": 586478644936801402}


@pytest.fixture
def environment(tmp_path):
    """Makes a Python environment that has this one's libraries and those in a folder."""

    def make(name, folder):
        (python := tmp_path / name / "bin/python").parent.mkdir(parents=True)
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        return python

    return make


@pytest.fixture
def curve(tiny_llama, environment, tmp_path):
    """Writes a submission's YAML file. None removes a key."""
    environment("client", shutil.copytree(Path(__file__).with_name("stand_in"), tmp_path / "clone/src"))
    rows = [{"prompt": "w20 " * length} for length in (2, 3, 4, 7)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def write(**changes):
        content = {
            "suite": "endpoints",
            "submitter": "Example",
            "division": "standardized",
            "benchmark": "llama3.1-8b",
            "model": str(tiny_llama),
            "dataset": "rows.jsonl",
            "hardware": {"device": "tests.serving.backends:Parrot"},
            "client": "client/bin/python",
            "max_concurrency": 64,
            "seeds": {"id": "A", **SEEDS, "model_seed": 9315206023656308754},
            "target_cohort": "2026-12-C0",
            "system": {"cooling": "air", "number_of_nodes": 1},
            "power": {"watts": 700, "source": "https://example.com/datasheet"},
        }
        path = tmp_path / "submission.yaml"
        path.write_text(
            yaml.safe_dump({key: each for key, each in (content | changes).items() if each is not None})
        )
        return path

    return write
