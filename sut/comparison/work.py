"""Whether two runs did the same work, and which of their parts to compare."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from qsl import InputError
from sut.comparison.load import Run
from sut.wording import figure, in_full

Pairs = dict[str, tuple[Run, Run]]  # by where they were measured, which is empty for whole runs
SERVER = ("Server", "Interactive")
_MOST_LENGTH_RATIO = 1.1 / 0.9  # MLPerf lets each run's mean answer lie within 10% of the reference's
_DECODING = ("min_new_tokens", "stop_sequences", "stop_sequences_by_kind", "beams", "sampling")
_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "repetition_penalty")


class DifferentWork(InputError):
    """The two runs cannot be compared. The message says why."""


def require_same_work(old: Run, new: Run) -> None:
    for run in (old, new):
        if run.failed:
            reasons = " ".join(run.result.reasons)
            raise DifferentWork(f"{run.name} failed, so it has no figure. {reasons}".strip())
    before, after = _work(old), _work(new)
    facts = {}
    for name in before:
        known = (pair for pair in zip(before[name], after[name], strict=True) if all(pair))
        facts[name] = next(known, (None, None))
    # In another harness's logs the limits tell the benchmark, and a tuned rate follows them.
    if not (old.ours and new.ours) or both_tuned(old, new):
        facts["latency limits"] = _limits(old), _limits(new)
    # An answer owes nothing to how its query arrived. LoadGen's logs call Interactive Server too.
    scenarios = old.result.scenario, new.result.scenario
    if "accuracy" not in facts["mode"] and ((old.ours and new.ours) or set(scenarios) != set(SERVER)):
        facts["scenario"] = scenarios
    if old.result.mode == new.result.mode == "performance" and (lengths := unlike_lengths(old, new)):
        facts["tokens an answer"] = lengths
    if unlike := [f"{name} ({_contrast(a, b)})" for name, (a, b) in facts.items() if a and b and a != b]:
        raise DifferentWork(
            f"These runs differ in {', '.join(unlike)}, so their figures are not like for like."
        )
    loads = [_offered_load(run) for run in (old, new)]
    if all(loads) and abs(loads[1] / loads[0] - 1) > 0.01 and not both_tuned(old, new):
        raise DifferentWork(
            f"These runs differ in target QPS ({' against '.join(map(in_full, loads))}), which throughput "
            "and latency follow. Give both one --target-qps, or compare the folders of two `sut tune`."
        )


def _contrast(old: object, new: object) -> str:
    if isinstance(old, set) and isinstance(new, set):  # settings, of which the shared ones say nothing
        old, new = (", ".join(sorted(own)) or "the default" for own in (old - new, new - old))
    return f"{old} against {new}"


def _offered_load(run: Run) -> float:
    under_load = run.result.scenario in SERVER and run.result.mode == "performance"
    return (under_load and run.result.settings.get("target_qps")) or 0


def both_tuned(old: Run, new: Run) -> bool:
    """The load of such runs is what was measured."""
    return all(run.tuning and run.result.scenario in SERVER for run in (old, new))


def answer_length(run: Run) -> float | None:
    """The mean, in tokens."""
    result = run.result
    if run.points:
        lengths, requests = zip(
            *((each.mean_output_tokens, each.requests) for each in run.points), strict=True
        )
        return float(np.average(lengths, weights=requests))
    if result.output_tokens and result.samples:  # Server's samples/s leaves one out, which skews a short run
        return result.output_tokens / result.samples
    tokens, samples = result.tokens_per_second, result.samples_per_second
    return tokens / samples if tokens and samples else None


def unlike_lengths(old: Run, new: Run) -> tuple[str, str] | None:
    before, after = answer_length(old), answer_length(new)
    if before and after and max(before / after, after / before) > _MOST_LENGTH_RATIO:
        return figure(before), figure(after)
    return None


def _limits(run: Run) -> str | None:
    ttft, tpot = run.limit_ms("ttft"), run.limit_ms("tpot")
    return f"{in_full(ttft)} and {in_full(tpot)} ms" if ttft and tpot else None


def _work(run: Run) -> dict[str, tuple[object, ...]]:
    """For each fact, the ways in which it may be known, best first. The best that both runs have counts."""
    result, options, dataset = run.result, run.result.options, run.result.dataset
    settings = result.fingerprint.settings if result.fingerprint else {}
    asked, sha256 = options.get("output_tokens") or options.get("max_new_tokens"), dataset.get("sha256")
    length = asked or settings.get("max_new_tokens")
    decoding = {f"{name} {settings[name]}" for name in _DECODING if name in settings}
    sampling = [f"{name} {options[name]}" for name in _SAMPLING_FLAGS if options.get(name)]
    columns = {f"{name} {value}" for name, value in settings.items() if name.startswith("dataset.")}
    source, rows = f"SHA-256 {str(sha256)[:12]}" if sha256 else "none", dataset.get("rows")
    if result.mode == "bench":  # it makes as many rows as its batch size and iterations need
        source, rows = Path(options.get("text") or "random prompts").name, None
    only_ours = {
        "benchmark": (result.benchmark,),
        "dataset": (source,),
        "the dataset's columns": (columns,),
        "--samples": (result.mode == "performance" and (options.get("samples") or "all"),),
        "input length": (str(options.get("input_tokens") or "the dataset's"),),
        "output length": (length and str(length), str(asked or "the benchmark's")),
        "decoding": (decoding,),
        "sampling": (", ".join(sampling) or "the benchmark's",),
        "kind of weights": ("random" if result.random_weights else "real",),
    }
    return {
        "mode": (result.mode,),
        **{name: ways if run.ours else (None,) * len(ways) for name, ways in only_ours.items()},
        "rows": (rows,),
        "performance_sample_count": (dataset.get("performance_sample_count"),),
        "answers": (not run.ours and scored_answers(run),),
        "kind of test": ("compliance" if options.get("audit_conf") else "ordinary",),
    }


def scored_answers(run: Run) -> float:
    """0 if the number is unknown."""
    scores = run.result.scores or {}
    return scores.get("gen_num") or scores.get("num-samples") or (run.result.samples if run.ours else 0)


def setup_changes(pairs: Pairs) -> dict[str, tuple[str | None, str | None]]:
    setups = [(_setup(old), _setup(new)) for old, new in pairs.values() if old.ours and new.ours]
    return {
        name: (old.get(name), new.get(name))
        for old, new in setups
        for name in [*old, *new]
        if old.get(name) != new.get(name)
    }


def _setup(run: Run) -> dict[str, str]:
    result, options = run.result, run.result.options
    facts = {
        "model": result.model,
        "revision": result.revision and result.revision[:12],
        "engine": result.engine,
        "precision": result.dtype,
        "KV precision": result.backend.get("kv_dtype"),
        "reuse of KV": "yes" if result.declarations.kv_reuse else None,
        "device": result.device,
        "processor": result.hardware.get("processor"),
        "batch size": result.backend.get("batch_size"),
        "latency limits": _limits(run),
        **{name: options.get(name) for name in ("replicas", "threads", "tensor_parallel", "draft")},
        "draft precision": result.backend.get("draft_dtype"),
        "draft policy": result.backend.get("draft_dtype") and options.get("draft_policy"),
        "block size": result.backend.get("block_size"),
        **(own if isinstance(own := options.get("sut_option"), dict) else {}),
        **result.versions,
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def paired_parts(old: Run, new: Run) -> tuple[Pairs, list[str], dict[str, Run | None]]:
    """The pairs; notes on what only one run has; and each lost configuration, with its failure if any."""
    before, after = (run.configurations or {"": run} for run in (old, new))
    if len(before) == len(after) == 1:  # their labels may differ, as between two precisions
        before, after = {"": old}, {"": new}
    olds, news = _parts(before), _parts(after)
    if not (pairs := {where: (olds[where], news[where]) for where in olds if where in news}):
        raise DifferentWork(
            f"These runs have no point in common. {old.name} has {_listed(olds)}, and {new.name} has "
            f"{_listed(news)}. Give both the same lists, or name the folder of one configuration in each."
        )
    ran = {label: run for label, run in before.items() if not run.failed}
    lost = {label: after.get(label) for label in ran if label not in after or after[label].failed}
    for label, run in ran.items():
        if run.result.mode in ("sweep", "bench") and label not in lost:
            _require_like_lengths(run, after[label])
    notes = [
        f"Only {run.name} has {_listed(alone)}."
        for run, parts in ((old, olds), (new, news))
        if (alone := {where: part for where, part in parts.items() if where not in pairs})
    ]
    return pairs, notes, lost


def _require_like_lengths(old: Run, new: Run) -> None:
    if lengths := unlike_lengths(old, new):
        drafts = any(run.result.options.get("draft") for run in (old, new))  # which refuse --output-tokens
        remedy = "a --max-new-tokens that every answer reaches" if drafts else "one --output-tokens"
        raise DifferentWork(
            f"These runs differ in the length of their answers ({' against '.join(lengths)} tokens), "
            f"so their figures are not like for like. Give both {remedy}."
        )


def _parts(configurations: dict[str, Run]) -> dict[str, Run]:
    parts = {}
    for label, run in configurations.items():
        for point in sorted(run.points, key=attrgetter("order")):
            parts[f"{label}, {point.load}".removeprefix(", ")] = replace(run, points=[point])
        if not (run.failed or run.points):
            parts[label] = run
    return parts


def _listed(parts: dict[str, Run]) -> str:
    return "; ".join(parts) or "one configuration"
