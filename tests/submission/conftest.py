import os
from pathlib import Path

import pytest
import yaml

from tests.submission.made_up import write_dataset


@pytest.fixture
def definition(tiny_llama, tmp_path):
    """Writes a submission's YAML file. None removes a key."""

    def write(rows=24, **changes):
        content = {
            "submitter": "Example",
            "division": "open",
            "benchmark": "llama3.1-8b",
            "scenarios": ["Offline"],
            "model": str(tiny_llama),
            "dataset": write_dataset(tmp_path / "rows.json", rows).name,
            "hardware": {"device": "tests.suts:Replay"},
            "min_duration": 0,
        }
        path = tmp_path / "submission.yaml"
        path.write_text(
            yaml.safe_dump({key: value for key, value in (content | changes).items() if value is not None})
        )
        return path

    return write


@pytest.fixture
def official():
    if "MLPERF_INFERENCE" not in os.environ:
        pytest.skip("MLPERF_INFERENCE does not name a clone of mlcommons/inference")
    return Path(os.environ["MLPERF_INFERENCE"])


@pytest.fixture
def short_checker(official, tmp_path):
    """The official checker, with one change: it asks for no 600 s."""
    path = tmp_path / "short_checker.py"
    path.write_text(
        "import sys\n"
        f"sys.path.insert(0, {str(official.absolute() / 'tools/submission')!r})\n"
        "from submission_checker import constants\n"
        "constants.TEST_DURATION_MS = 0\n"
        "from submission_checker.main import main\n"
        "sys.exit(main())\n"
    )
    return path
