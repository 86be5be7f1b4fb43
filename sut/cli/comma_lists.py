"""The flags of `sut bench` and `sut sweep` that take several values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from qsl import InputError
from sut.cli import flags
from sut.options import Flag
from sut.options.flag import choose
from sut.options.run import NO_NETWORK

LISTS = "Comma lists: every combination is timed"


def _is_number(flag: Flag) -> bool:
    return flag.type in (int, int | None)


def as_comma_list(flag: Flag) -> Flag:
    if not flag.sweeps:
        return flag
    default = None if flag.default in (None, False) else str(flag.default)
    metavar = f"{'N' if _is_number(flag) or flag.or_auto else flag.name.upper()},..."
    metavar = "[off,on]" if flag.type is bool else metavar
    return replace(flag, type=str | None, default=default, metavar=metavar, panel=LISTS)


def with_switch_values(arguments: Sequence[str]) -> list[str]:
    """`sut sweep --prefix-cache` may stand alone, as in every command, but typer has no optional values."""
    if next((word for word in arguments if not word.startswith("-")), None) != "sweep":
        return list(arguments)
    return [
        f"{word}=on" if word.replace("_", "-") == "--prefix-cache" and following.startswith("-") else word
        for word, following in pairwise([*arguments, "-"])
    ]


def take_lists(given: flags.Given, offered: Sequence[Flag]) -> dict[str, list[Any]]:
    lists = {
        flag.name: listed_values(flag, listed)
        for flag in offered
        if flag.sweeps and (listed := given.pop(flag.name)) is not None
    }
    if len(engines := lists.get("engine", [])) == 1:  # --engine-args and --launch depend on it
        given["engine"] = engines[0]
    if "draft" in lists and {given["draft_dtype"], given["draft_policy"]} != {"auto"}:  # as these do on that
        given["draft"] = next((each for each in lists["draft"] if each not in NO_NETWORK), None)
    return lists


def listed_values(flag: Flag, listed: str) -> list[Any]:
    if flag.name == "draft":  # a path may have spaces
        return [
            None if item.lower() in ("none", "off") else item for item in map(str.strip, listed.split(","))
        ]
    items = listed.replace(",", " ").split() or [listed]
    if flag.or_auto:
        return list(map(flag.checked, items))
    if flag.type is bool:
        return [choose(flag.spelling.removeprefix("--"), item, ("off", "on")) == "on" for item in items]
    try:
        return list(map(float if flag.type is float else int if _is_number(flag) else str, items))
    except ValueError:
        kind = "numbers" if flag.type is float else "whole numbers"
        raise InputError(f"{flag.spelling} takes {kind}, not {listed!r}.") from None
