"""Notices an official dataset or model in a run that names no benchmark, as the reference's commands do."""

from __future__ import annotations

from pathlib import Path

from sut.model_files import ModelFiles
from sut.workloads.benchmark import Benchmark, bundled_benchmarks


def missing_benchmark(dataset: Path | None, rows: int | None, model: ModelFiles | None) -> str | None:
    """Says which flag is missing, if one seems to be. `rows` and `model` are None if they failed to load."""
    official = [each for each in bundled_benchmarks() if each.official and not each.conversations]
    by_data = [each.name for each in official if dataset and _is_its_dataset(each, dataset, rows)]
    by_model = [
        each.name for each in official if model and each.model_shape and not each.shape_violation(model)
    ]
    by_both = [name for name in by_data if name in by_model]
    if not (names := by_both or by_data or by_model):
        return None
    what = "dataset and model" if by_both else "dataset" if by_data else "model"
    flags = " or ".join(f"--benchmark {name}" for name in names)
    return (
        f"This looks like the official {what} of {' or '.join(names)}, but the run has the demo's answer "
        f"length, limits and duration. For the benchmark's own, add {flags}."
    )


def _is_its_dataset(benchmark: Benchmark, path: Path, rows: int | None) -> bool:
    # A renamed file is known by its size, unless that is a round number, which anyone's file may have.
    sized = rows is not None and rows % 1000 != 0 and rows in (benchmark.samples, benchmark.accuracy_samples)
    published = [each.path.name for key, each in benchmark.downloads.items() if key.endswith("dataset")]
    names = {name.removesuffix(".gz") for name in (*published, *benchmark.dataset.file_names)}
    return sized or path.name.removesuffix(".gz") in names
