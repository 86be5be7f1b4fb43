import pytest

import sut


@pytest.fixture
def run(tiny_llama, tiny_dataset, tmp_path):
    """A supervised run of the tiny model and dataset, into tmp_path/out."""

    def run(backend=None, **options):
        defaults = {
            "model": tiny_llama,
            "dataset": tiny_dataset,
            "max_new_tokens": 20,
            "out": tmp_path / "out",
        }
        device = {"device": f"tests.suts:{backend}"} if backend else {}
        return sut.run(sut.RunOptions(**defaults | device | options))

    return run
