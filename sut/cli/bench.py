"""`sut bench` and `sut sweep`, the commands that take comma lists."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from typer import Exit, Option

import sut
from qsl import InputError
from sut.cli import flags
from sut.options import Flag

LISTS = "Comma lists: every combination is timed"
_BENCH_FLAGS = flags.offered(sut.BenchOptions, without=("dataset", "trust_pickle"))
_SWEEP_FLAGS = flags.offered(sut.SweepOptions, without=("samples",))
Concurrency = Annotated[
    str | None,
    Option(
        metavar="N,...",
        help="The requests in flight at each point. Default: 1, 2, 4 and so on, while that gains.",
        rich_help_panel="Sizing",
    ),
]


def _is_number(flag: Flag) -> bool:
    return flag.type in (int, int | None)


def _as_comma_list(flag: Flag) -> Flag:
    if not flag.sweeps:
        return flag
    default = None if flag.default is None else str(flag.default)
    metavar = f"{'N' if _is_number(flag) or flag.or_auto else flag.name.upper()},..."
    return replace(flag, type=str | None, default=default, metavar=metavar, panel=LISTS)


@flags.with_flags(list(map(_as_comma_list, _BENCH_FLAGS)))
def bench(given: flags.Given, json: flags.Json = False) -> None:
    """Time prefill and decode at a fixed shape, without LoadGen."""
    from sut.report.bench import bench_summary
    from sut.report.progress import ProgressDisplay

    lists = _take_lists(given, _BENCH_FLAGS)
    options = sut.BenchOptions(**given)
    with ProgressDisplay() as display:
        outcome = sut.bench(options, lists, display)
    print(outcome.to_json() if json else bench_summary(outcome))
    raise Exit(outcome.exit_code)


@flags.with_flags(list(map(_as_comma_list, _SWEEP_FLAGS)))
def sweep(
    given: flags.Given, concurrency: Concurrency = None, json: flags.Json = False, csv: flags.Csv = False
) -> None:
    """Measure throughput against latency, and name the best configuration within your limits."""
    from sut.report.progress import ProgressDisplay
    from sut.report.sweep import sweep_summary

    flags.require_one_format(json, csv)
    lists = _take_lists(given, _SWEEP_FLAGS)
    users = () if concurrency is None else _values(Flag("", name="concurrency", type=int), concurrency)
    options = sut.SweepOptions(**given, concurrency=users)
    with ProgressDisplay() as display:
        outcome = sut.sweep(options, lists, display)
    if csv:
        print(outcome.to_csv(), end="")
    else:
        print(outcome.to_json() if json else sweep_summary(outcome))
    raise Exit(outcome.exit_code)


def _take_lists(given: flags.Given, offered: Sequence[Flag]) -> dict[str, list[Any]]:
    lists = {
        flag.name: _values(flag, listed)
        for flag in offered
        if flag.sweeps and (listed := given.pop(flag.name)) is not None
    }
    if len(engines := lists.get("engine", [])) == 1:  # --engine-args and --launch depend on it
        given["engine"] = engines[0]
    return lists


def _values(flag: Flag, listed: str) -> list[Any]:
    items = listed.replace(",", " ").split() or [listed]
    if flag.or_auto:
        return list(map(flag.checked, items))
    try:
        return [int(item) for item in items] if _is_number(flag) else items
    except ValueError:
        raise InputError(f"{flag.spelling} takes whole numbers, not {listed!r}.") from None
