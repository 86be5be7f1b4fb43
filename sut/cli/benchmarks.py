from __future__ import annotations

import shutil
import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from sut.cli import flags
from sut.records.storage import json_text
from sut.report.terminal import table
from sut.wording import bound_text

if TYPE_CHECKING:
    from sut.workloads.benchmark import Benchmark, Generation

_INDENT = 21  # where the table's second column starts

Rows = list[tuple[str, str]]


def benchmarks(
    name: Annotated[str | None, Argument(help="One benchmark, by name or file, to show in full.")] = None,
    json: flags.Json = False,
) -> None:
    """List the benchmarks, and where their models and data come from."""
    from sut.workloads.benchmark import bundled_benchmarks, load_benchmark

    chosen = [load_benchmark(name)] if name else bundled_benchmarks()
    if json:
        print(json_text({each.name: each.model_dump(mode="json") for each in chosen}))
        return
    for benchmark in chosen:
        rows = _overview(benchmark) + (_details(benchmark) if name else [])
        print(
            table(benchmark.name, [(label, _wrapped(text)) for label, text in rows if text]),
            end="\n\n",
        )
    if not name:
        print("For generation settings, limits and bounds: sut benchmarks NAME")


def _wrapped(text: str) -> str:
    width = max(shutil.get_terminal_size((110, 0)).columns - _INDENT, 30)
    return "\n".join(textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False))


def _modes(benchmark: Benchmark) -> dict[str, Benchmark]:
    """By the words that follow a label."""
    return {"": benchmark} | ({", accuracy": benchmark.for_mode(True)} if benchmark.accuracy_mode else {})


def _overview(benchmark: Benchmark) -> Rows:
    model = ": ".join(filter(None, [benchmark.model, "gated" * benchmark.gated, benchmark.model_source]))
    rows = [("Task", benchmark.description), ("Model", model), ("Revision", benchmark.revision or "")]
    for mode, settings in _modes(benchmark).items():
        data, count = settings.dataset, benchmark.accuracy_samples if mode else benchmark.samples
        url = settings.downloads["dataset"].url if "dataset" in settings.downloads else None
        source = str(data.path or url or data.source or ("made on first use" if data.builtin else ""))
        count, unit = (
            (benchmark.conversations, "conversations") if benchmark.conversations else (count, "rows")
        )
        rows.append((f"Data{mode}", f"{count:,} {unit}: {source}" if count else source))
    rounds = [
        name if names == [benchmark.name] else f"{name} ({', '.join(names)})"
        for name, names in benchmark.rounds.items()
    ]
    outside = (
        "none: it is for MLPerf Endpoints" if benchmark.conversations else "none: it cannot be submitted"
    )
    return [*rows, ("Rounds", ", ".join(rounds) or outside)]


def _details(benchmark: Benchmark) -> Rows:
    rows = [(f"Answers{mode}", _answers(each.generation)) for mode, each in _modes(benchmark).items()]
    for scenario, limits in benchmark.latency.items():
        rows.append((scenario, f"TTFT {limits.ttft_ms:g} ms, TPOT {limits.tpot_ms:g} ms"))
    rows.append(("Closed division", "; ".join(map(" or ".join, benchmark.closed_scenarios))))
    rows.append(("Compliance", ", ".join(benchmark.compliance)))
    rows.append(("Official scorer", benchmark.official_scorer.script if benchmark.official_scorer else ""))
    others = [variant for variant in benchmark.variants if variant != benchmark.checker_name]
    choice = f"; for others, ask for {' or '.join(others)}" if others else ""
    rows.append(("Bounds", f"those of {benchmark.checker_name}{choice}" if benchmark.bounds else "none"))
    return rows + [(metric, bound_text(bound)) for metric, bound in benchmark.bounds.items()]


def _answers(generation: Generation) -> str:
    decoding = generation.decoding
    method = {
        "greedy": "greedy",
        "beams": f"{decoding.beams} beams",
        "sampling": f"sampled at temperature {decoding.temperature:g}, top_p {decoding.top_p:g}",
    }[decoding.method]
    stops = [f"stop at {stop}" for stop in generation.stop_sequences]
    for kind, sequences in generation.stop_sequences_by_kind.items():
        stops += [f"{kind} rows stop at {stop}" for stop in sequences]
    return "; ".join([f"{generation.min_new_tokens} to {generation.max_new_tokens} tokens", method, *stops])
