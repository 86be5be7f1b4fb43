"""What a sweep's points say: the best configuration, its cost, and the commands that take it further."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qsl.wording import counted
from sut.commands.sweep.curve import AS_FAST, best_point, gain
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF, TOLERANCE
from sut.options import RunOptions, flags_of
from sut.options.sweep import SweepOptions
from sut.records.sweep import Point, Sizing, Sweep
from sut.wording import figure, in_full, rounded

LOOSE = 3  # times the measured p99, for a limit that `sut tune` needs and the user did not give
BY_PRECISION = ("float32", "auto", "bfloat16", "float16", "int8", "fp8", "int7", "int4")
_THE_SWEEPS_OWN = ("scenario", "ttft", "tpot", "target_qps", "min_duration", "out", "overwrite", "profile")


def priced(point: Point, options: SweepOptions) -> Point:
    price, rate = options.price_per_hour, options.target_qps
    return replace(
        point,
        cost_per_million_tokens=price * 1e6 / (3600 * point.tokens_per_second) if price else None,
        machines=math.ceil(rate / point.requests_per_second) if rate else None,
    )


def answer_of(sweep: Sweep, configurations: Mapping[str, SweepOptions]) -> Sizing:
    limits, measured = sweep.limits_ms, {point.configuration for point in sweep.points}
    notes = list(_notes_on_curves(sweep, configurations))
    if not sweep.points:
        return Sizing(text="No configuration ran to its end.", notes=notes)

    def named(point: Point) -> str:
        whose = f"{point.configuration} at " if len(configurations) > 1 else ""
        return f"{whose}concurrency {point.concurrency:,}"

    asked = " and ".join(f"a p99 {name.upper()} of {in_full(ms)} ms" for name, ms in limits.items())
    if not (fastest := best_point(sweep.points)):
        near = min(sweep.points, key=lambda point: max(point.p99_ms(name) / limits[name] for name in limits))
        has = " and ".join(f"a {name.upper()} of {figure(near.p99_ms(name))} ms" for name in near.missed)
        return Sizing(
            text=f"Nothing stays within {asked}. Nearest is {named(near)}, with {has}.", notes=notes
        )
    proven = best_point([point for point in sweep.points if point.proven])
    doubted = not proven or proven.tokens_per_second < AS_FAST * fastest.tokens_per_second
    best, within, sentences = proven or fastest, f" within {asked}" if limits else "", []
    options = configurations[best.configuration]
    if proven:
        among = "proven" if doubted else "measured" if len(measured) < len(configurations) else ""
        sentences.append(
            f"{f'Of those {among}, the' if among else 'The'} fastest{within} is {named(proven)}."
        )
    if doubted:
        claim = "It may be beaten by" if proven else f"Nothing is proven. The fastest{within} may be"
        sentences.append(f"{claim} {named(fastest)}, but {_doubt(fastest)}.")
    return Sizing(
        text=" ".join(sentences),
        point=proven,
        candidate=fastest if doubted else None,
        tune_command=_tune_command(options, best) if limits else None,
        accuracy_commands=_accuracy_commands(
            options, [configurations[label].dtype for label in measured], Path(sweep.out)
        ),
        notes=[*_notes_on_best(best, sweep), *notes],
    )


def _doubt(point: Point) -> str:
    if "tpot" in point.unproven and point.tpot_p99_ms is None:
        return (
            "its answers came in one piece, so it has no TPOT. Drop --tpot, and limit the whole with --ttft"
        )
    seconds = max(
        2 * point.seconds, 1.5 * bool(point.unproven) * FEWEST_FOR_A_PROOF / point.requests_per_second
    )
    cause = (
        f"{counted(point.requests, 'request')} cannot prove a p99"
        if point.unproven
        else "it never became steady"
    )
    return f"{cause}. To measure on, give --max-duration {math.ceil(seconds)}"


def _notes_on_best(best: Point, sweep: Sweep) -> Iterator[str]:
    curve = [point for point in sweep.points if point.configuration == best.configuration]
    if best == curve[-1] and (len(curve) == 1 or gain(curve[-2], best) >= TOLERANCE):
        yield "No higher concurrency was tried, and one may be faster."
    if sweep.limits_ms:
        yield "Random arrivals come in bursts, so expect a lower rate from `sut tune`, and more machines."


def _notes_on_curves(sweep: Sweep, configurations: Mapping[str, SweepOptions]) -> Iterator[str]:
    results = {curve.configuration: curve.result for curve in sweep.curves}
    if absent := [label for label in configurations if label not in results]:
        yield f"Not measured: {'; '.join(absent)}."
    whose: dict[str, list[str]] = {}
    for label, result in results.items():
        for note in (*result.reasons, *result.notes):
            whose.setdefault(note, []).append(label)
    for note, labels in whose.items():
        yield note if len(labels) == len(configurations) else f"{'; '.join(labels)}: {note}"


def _command(name: str, options: SweepOptions, **changes: Any) -> str:
    words = ["sut", name]
    for flag in flags_of(RunOptions):
        value = changes.get(flag.name, None if flag.name in _THE_SWEEPS_OWN else getattr(options, flag.name))
        if value != flag.default:
            words += flag.words(value)
    return shlex.join(words)


def _tune_command(options: SweepOptions, best: Point) -> str:
    loose = {name: max(rounded(LOOSE * best.p99_ms(name), 2), 1) for name in ("ttft", "tpot")}
    return _command("tune", options, scenario="Server", **loose | options.limits_ms)


def _accuracy_commands(options: SweepOptions, dtypes: Sequence[str], out: Path) -> list[str]:
    """They score the chosen precision against the finest that was swept, on the benchmark's dataset."""
    finest = min(dtypes, key=BY_PRECISION.index)
    if finest == options.dtype or options.random_weights:
        return []
    folders = {dtype: out / f"accuracy-{dtype}" for dtype in (finest, options.dtype)}
    runs = [
        _command(
            "run", options, accuracy=True, dtype=dtype, out=folder, input_tokens=None, output_tokens=None
        )
        for dtype, folder in folders.items()
    ]
    return [*runs, shlex.join(["sut", "compare", *map(str, folders.values())])]
