"""What MLPerf Endpoints forbids and can be known before a run, or from what a backend declares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from accuracy import missed_bounds
from sut.harness.division import forbidden
from sut.model_files import ModelFiles
from sut.records.declarations import Declarations
from sut.records.storage import plain
from sut.redaction import redact_record
from sut.submission.endpoints.config import ClientConfig, Json, changed_keys, merged
from sut.submission.endpoints.definition import ClientDefinition, CurveDefinition
from sut.submission.endpoints.plan import SCORED_POINTS, ULTRA_LOW, official_seconds
from sut.submission.endpoints.points import PointRun
from sut.submission.endpoints.report import TOKENS_PER_TURN
from sut.workloads.benchmark import Benchmark

_NEUTRAL = {
    "top_k": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_new_tokens": 1,
    "skip_special_tokens": True,
}


def settings_violations(definition: ClientDefinition, config: ClientConfig) -> Iterator[str]:
    """Those that stop even a rehearsal, in either suite."""
    settings = definition.client_settings
    for key, value in changed_keys(config.fixed(0, 0, [], "", Path()), settings):
        if value is not None or key in (
            "model_params",
            "settings",
            "endpoint_config",
            "report_dir",
            "datasets",
        ):
            yield f"`client_settings:` changes {key}, which each point sets for itself. Remove it."
    for key in ("client_settings", "scorer_settings"):
        if redact_record(stated := plain(getattr(definition, key))) != stated:
            yield (
                f"`{key}:` holds a key or password, and the client's config is submitted. Set it in the "
                "environment: as SUT_API_KEY, or under a NAME that the setting gives as ${NAME}."
            )
    datasets = settings.get("datasets", [])
    if not (isinstance(datasets, list) and all(isinstance(each, dict) for each in datasets)):
        yield "`datasets` under `client_settings:` must be a list of the client's datasets."
    if (warm_up := _warm_up(definition)) and not warm_up.get("salt"):
        yield "The rules ban unsalted performance rows from a warm-up. Set its `salt: true`."


def _warm_up(definition: ClientDefinition) -> Json | None:
    settings = definition.client_settings.get("settings")
    warm_up = settings.get("warmup") if isinstance(settings, dict) else None
    return warm_up if isinstance(warm_up, dict) and warm_up.get("enabled") else None


def definition_violations(definition: CurveDefinition, benchmark: Benchmark) -> Iterator[str]:
    """Those that stop even a rehearsal of a curve."""
    if _warm_up(definition) and "warmup" not in definition.point:
        yield "The client warms up, so describe that under `point:`, as `warmup:`."
    if definition.division == "Standardized" and not (definition.power or definition.system_power):
        yield "The Standardized division needs the system's rated power. Give `power:` or `system_power:`."
    declared = definition.techniques.model_dump()
    declared["speculation"] = declared["speculation"] or definition.hardware.draft
    declared["kv_reuse"] = definition.serving.prefix_cache and not benchmark.kv_reuse
    declared["draft_lookup"] = definition.hardware.draft_policy == "joined"
    yield from technique_violations(definition, Declarations.of(declared))


def technique_violations(definition: CurveDefinition, used: Declarations) -> Iterator[str]:
    for violation, remedy in forbidden(used, "RDI"):
        yield f"{violation} {remedy}."
    for violation, remedy in forbidden(used, definition.division, but_not_in="RDI"):
        yield f"{violation} {remedy}, or set `division: rdi`."
    stated = definition.point.get("speculative_decoding")
    named = stated.get("model_id") if isinstance(stated, dict) else None
    draft = definition.hardware.draft or ""
    if named and draft != named and "/" in draft and not Path(draft).is_absolute():  # a folder may be a copy
        yield f"It drafts with {draft}, and `speculative_decoding:` states {named}. Use that drafter."
    if used.draft_lookup or (used.speculation == "ngram" and stated):
        yield "It drafts with ngram, which is no approved drafter. Use the head, with `draft_policy: alone`."
    if used.speculation and not stated:
        yield f"It speculates with {used.speculation}. State `speculative_decoding:` under `point:`."


def context_violations(
    definition: ClientDefinition, model: ModelFiles, config: ClientConfig
) -> Iterator[str]:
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
    yield from other_data(benchmark, config)


def other_data(benchmark: Benchmark, config: ClientConfig) -> Iterator[str]:
    # The client reads conversations as they were published, and their count would not show a cut or an edit.
    is_altered = (
        config.conversations and config.file and not benchmark.downloads["dataset"].matches(config.file)
    )
    if is_altered or not config.is_official:
        yield "The dataset is not the official one. " + (
            f"`sut fetch {benchmark.name}` gets that, and a file without `dataset:` uses it."
            if config.listing.needs_dataset
            else "Without `dataset:` and --rehearsal, the client fetches that."
        )


def short_runs(definition: CurveDefinition, config: ClientConfig) -> Iterator[str]:
    longest = official_seconds(ULTRA_LOW + 1, agentic=bool(config.conversations))
    if definition.min_duration is not None and definition.min_duration < longest:
        yield f"The rules ask for {longest:,} s at high concurrency. Remove the minimum duration."


def shortcuts(definition: ClientDefinition, config: ClientConfig) -> Iterator[str]:
    """Runs that are easier than the rules'."""
    stated, prescribed = definition.client_settings, config.prescribed
    sections = {"settings": prescribed.get("settings", {}), "datasets": prescribed["datasets"]}
    keys = [key for key, _ in changed_keys(sections, stated)]
    if isinstance(own := stated.get("model_params"), dict):  # an added key counts too, as a thinking flag
        usual = _NEUTRAL | prescribed["model_params"]
        asked = _NEUTRAL | merged(usual, own)
        free = {"tokenizer_name", *config.fixed(0, 0, [], "", Path())["model_params"]}
        keys += [f"model_params.{key}" for key in own if key not in free and usual.get(key) != asked.get(key)]
    for key in keys:
        yield f"`client_settings:` changes {key}, which the benchmark prescribes. Remove it."
    for dataset in config.listing.client["datasets"]:
        extras = dataset.get("accuracy_config", {}).get("extras", {})
        for key, _ in changed_keys(extras, definition.scorer_settings):
            if "_service_" not in key and key != "workers":  # which leave the tasks as they are
                yield f"`scorer_settings:` changes {key}, which the benchmark prescribes. Remove it."


def score_violations(runs: Sequence[PointRun], benchmark: Benchmark, config: ClientConfig) -> Iterator[str]:
    """Of the last of `runs`. The checker would apply the bounds only after the whole curve."""
    scores, averaged = runs[-1].report.scores, config.listing.averaged
    # Of the agentic metrics, only the length may be absent: an older client does not report it.
    needed = (
        benchmark.bounds.keys() - {TOKENS_PER_TURN} if config.conversations and runs[-1].report.scored else ()
    )
    bounds = {name: each for name, each in benchmark.bounds.items() if name in (*scores, *needed)}
    if len(scored := [run.report.scores for run in runs if run.report.scored]) == SCORED_POINTS:
        means = [name for name in averaged if all(name in each for each in scored)]
        scores |= {name: round(fmean(each[name] for each in scored), 10) for name in means}
    else:
        bounds = {name: each for name, each in bounds.items() if not (name in averaged and name in scores)}
    return iter(missed_bounds(scores, bounds))
