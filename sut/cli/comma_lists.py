"""The flags of `sut bench` and `sut sweep` that take several values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qsl import InputError
from sut.cli import flags
from sut.options import Flag

LISTS = "Comma lists: every combination is timed"


def _is_number(flag: Flag) -> bool:
    return flag.type in (int, int | None)


def as_comma_list(flag: Flag) -> Flag:
    if not flag.sweeps:
        return flag
    default = None if flag.default is None else str(flag.default)
    metavar = f"{'N' if _is_number(flag) or flag.or_auto else flag.name.upper()},..."
    return replace(flag, type=str | None, default=default, metavar=metavar, panel=LISTS)


def take_lists(given: flags.Given, offered: Sequence[Flag]) -> dict[str, list[Any]]:
    lists = {
        flag.name: listed_values(flag, listed)
        for flag in offered
        if flag.sweeps and (listed := given.pop(flag.name)) is not None
    }
    if len(engines := lists.get("engine", [])) == 1:  # --engine-args and --launch depend on it
        given["engine"] = engines[0]
    return lists


def listed_values(flag: Flag, listed: str) -> list[Any]:
    items = listed.replace(",", " ").split() or [listed]
    if flag.or_auto:
        return list(map(flag.checked, items))
    try:
        return [int(item) for item in items] if _is_number(flag) else items
    except ValueError:
        raise InputError(f"{flag.spelling} takes whole numbers, not {listed!r}.") from None
