"""What MLPerf Endpoints forbids and can be known before a run, or from what a backend declares."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from accuracy import missed_bounds
from sut.harness.division import forbidden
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


def definition_violations(definition: CurveDefinition, config: ClientConfig) -> Iterator[str]:
    """Those that stop even a rehearsal."""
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
    for violation, remedy in forbidden(used, "RDI"):
        yield f"{violation} {remedy}."
    for violation, remedy in forbidden(used, definition.division, but_not_in="RDI"):
        yield f"{violation} {remedy}, or set `division: rdi`."
    if used.speculation and not definition.point.get("speculative_decoding"):
        yield f"It speculates with {used.speculation}. State `speculative_decoding:` under `point:`."


def context_violations(definition: CurveDefinition, model: ModelFiles, config: ClientConfig) -> Iterator[str]:
    serving, answer = definition.serving, config.longest_answer
    context = serving.max_model_len or model.context
    if context and context < (needed := config.context):
        remedy = "Raise `max_model_len` under `serving:`" if serving.max_model_len else "Use a longer model"
        shorter = (
            "" if config.is_official else ", or lower `model_params.max_new_tokens` in `client_settings:`"
        )
        yield f"The client's requests need a context of {needed:,}, and it is {context:,}. {remedy}{shorter}."
    if serving.max_new_tokens and serving.max_new_tokens < answer:
        yield f"The client asks for {answer:,} new tokens. Raise `max_new_tokens` under `serving:`."


def stand_ins(
    definition: CurveDefinition, benchmark: Benchmark, model: ModelFiles, config: ClientConfig
) -> Iterator[str]:
    """Where the model or the data is not the benchmark's."""
    if definition.division != "RDI" and (violation := benchmark.shape_violation(model)):
        yield violation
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
    prescribed = {"model_params": _NEUTRAL | config.prescribed["model_params"]}
    for key, _ in changed_keys(prescribed, definition.client_settings):
        yield f"`client_settings:` changes {key}, which the benchmark prescribes. Remove it."


def run_violations(definition: CurveDefinition, run: PointRun, gates: Benchmark | None) -> Iterator[str]:
    """`gates` has the bounds on accuracy, which the checker would apply only after the last run."""
    yield from _forbidden(definition, run.result.declarations)
    if gates:
        scores = run.report.scores
        bounds = {name: each for name, each in gates.bounds.items() if name in scores}
        for miss in missed_bounds(scores, bounds):
            yield f"At concurrency {run.concurrency}, {miss}. Use the official weights in a more exact dtype."
