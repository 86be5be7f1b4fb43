"""What MLPerf Endpoints forbids and can be known before a run, or from what a backend declares."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from accuracy import missed_bounds
from sut.model_files import ModelFiles
from sut.records.declarations import Declarations
from sut.records.storage import plain
from sut.redaction import redact_record
from sut.submission.endpoints.config import ClientConfig, changed_keys
from sut.submission.endpoints.definition import CurveDefinition
from sut.submission.endpoints.plan import LONG_SECONDS
from sut.submission.endpoints.points import PointRun
from sut.workloads.benchmark import Benchmark

_NEUTRAL = {
    "top_k": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_new_tokens": 1,
}


def faults_of_definition(definition: CurveDefinition, config: ClientConfig) -> Iterator[str]:
    """Faults that stop even a rehearsal."""
    settings = definition.client_settings
    for key, value in changed_keys(config.fixed(0, 0, [], "", Path()), settings):
        if value is not None or key in ("model_params", "settings", "endpoint_config", "report_dir"):
            yield f"`client_settings:` changes {key}, which each point sets for itself. Remove it."
    if redact_record(plain(settings)) != plain(settings):
        yield (
            "`client_settings:` holds a key or password, and the client's config is submitted. Set it in the "
            "environment: as SUT_API_KEY, or under a NAME that the setting gives as ${NAME}."
        )
    datasets = settings.get("datasets", [])
    if not (isinstance(datasets, list) and all(isinstance(each, dict) for each in datasets)):
        yield "`datasets` under `client_settings:` must be a list of the client's datasets."
    warm_up = settings["settings"].get("warmup") if isinstance(settings.get("settings"), dict) else None
    if isinstance(warm_up, dict) and warm_up.get("enabled"):
        if not warm_up.get("salt"):
            yield "The rules ban unsalted performance rows from a warm-up. Set its `salt: true`."
        if "warmup" not in definition.point:
            yield "The client warms up, so describe that under `point:`, as `warmup:`."
    if definition.division == "Standardized" and not (definition.power or definition.system_power):
        yield "The Standardized division needs the system's rated power. Give `power:` or `system_power:`."
    declared = definition.techniques.model_dump()
    declared["speculation"] = declared["speculation"] or definition.hardware.draft
    yield from _forbidden(definition, Declarations.of(declared))


def _forbidden(definition: CurveDefinition, used: Declarations) -> Iterator[str]:
    if used.unknown:
        yield "The SUT declares nothing, since its describe() failed."
    if used.kv_reuse:
        yield "The server reuses KV, and passes repeat their prompts. Turn its prefix cache off."
    if used.speculation and not definition.point.get("speculative_decoding"):
        yield f"It speculates with {used.speculation}. State `speculative_decoding:` under `point:`."
    if definition.division == "Standardized" and (used.pruned or used.retraining):
        yield "The Standardized division takes no pruned or retrained weights. Set `division: rdi`."


def stand_ins(
    definition: CurveDefinition, benchmark: Benchmark, model: ModelFiles, config: ClientConfig
) -> Iterator[str]:
    """Where the model or the data is not the benchmark's."""
    if definition.division != "RDI" and (fault := benchmark.shape_fault(model)):
        yield fault
    elif (found := model.settings.get("model_type")) != benchmark.model_shape.get("model_type"):
        yield f"The model is a {found}, so it is not derived from {benchmark.name}'s."
    if not config.is_official:
        yield "The dataset is not the official one. " + (
            f"Give `dataset:` its performance file, of {benchmark.samples:,} rows."
            if config.listing.needs_dataset
            else "Without `dataset:` and --rehearsal, the client fetches that."
        )


def shortcuts(definition: CurveDefinition, config: ClientConfig) -> Iterator[str]:
    """Runs that are shorter or easier than the rules'."""
    if definition.min_duration is not None and definition.min_duration < LONG_SECONDS:
        yield f"The rules ask for {LONG_SECONDS:,} s at high concurrency. Remove the minimum duration."
    for key, _ in changed_keys(
        {"model_params": _NEUTRAL | config.prescribed["model_params"]}, definition.client_settings
    ):
        yield f"`client_settings:` changes {key}, which the benchmark prescribes. Remove it."


def faults_of_run(definition: CurveDefinition, run: PointRun, gates: Benchmark | None) -> Iterator[str]:
    """`gates` has the bounds on accuracy, which the checker would apply only after the last run."""
    yield from _forbidden(definition, run.result.declarations)
    if gates:
        scores = run.report.scores
        for miss in missed_bounds(
            scores, {name: each for name, each in gates.bounds.items() if name in scores}
        ):
            yield f"At concurrency {run.concurrency}, {miss}. Use the official weights in a more exact dtype."
