"""Whether two answers to a MATH problem are equal, by PRM800K's rules. sympy evaluates the model's text."""

import math
import re
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from .channel import Channel, abridged
from .normal_forms import heavy_form, is_whole, light_form, without_separators

_BRACKETS = "()[]"
_FRACTION = re.compile(r"-?[0-9]+.?/0*[1-9][0-9]*.?$")
_HARD_POWER = re.compile(r"\^(?:[({]|[0-9]+\^|[0-9]{2})")


def equal(reference: str, answer: str) -> bool:
    if light_form(reference) == light_form(answer):
        return True
    wanted, given = heavy_form(reference), heavy_form(answer)
    if wanted == given or not (wanted and given):
        return wanted == given
    wanted_parts, given_parts = _elements(wanted), _elements(given)
    if len(wanted_parts) > 1 and (wanted[0], wanted[-1]) != (given[0], given[-1]):
        return False
    return len(wanted_parts) == len(given_parts) and all(map(_equal_elements, wanted_parts, given_parts))


def _elements(text: str) -> list[str]:
    text = without_separators(text)
    inner = text[1:-1]
    if inner and {text[0], text[-1]} <= set(_BRACKETS) and set(inner).isdisjoint(_BRACKETS):
        return [part.strip() for part in inner.split(",")]
    return [text]


def _equal_elements(wanted: str, given: str) -> bool:
    if _FRACTION.match(wanted) and _FRACTION.match(given):  # one that is not reduced is wrong
        return wanted == given
    difference = f"({wanted})-({given})"
    letters = set(filter(str.isalpha, difference.replace("sqrt", "").replace("frac", "")))
    if is_whole(wanted) != is_whole(given) or len(letters) > 2 or _HARD_POWER.search(difference):
        return False
    from sympy import simplify
    from sympy.parsing import sympy_parser as parser

    rules = (*parser.standard_transformations, parser.implicit_multiplication_application)
    with suppress(BaseException):
        # Each alone: in one text, an answer such as `1)==(2` would undo the subtraction.
        first, second = (
            parser.parse_expr(x.replace("^", "**"), transformations=rules) for x in (wanted, given)
        )
        parsed = first - second
        return bool(parsed == 0 or (not _is_far_from_zero(parsed) and simplify(parsed) == 0))
    return False


def _is_far_from_zero(difference: Any) -> bool:
    """At one point. It spares most wrong answers `simplify`, whose first call alone takes 0.3 s."""
    from sympy import Float, Rational

    with suppress(Exception):
        if difference.is_Number or not difference.has(Float):  # simplify may round those away
            point = {letter: Rational(ord(str(letter)[0]), 71) for letter in difference.free_symbols}
            return 1e-6 < abs(complex(difference.subs(point).evalf(strict=True))) < math.inf
    return False


def main() -> None:
    channel = Channel()
    if absent := [name for name in ("sympy", "mpmath") if not find_spec(name)]:
        channel.fail(f"{absent[0]} is not installed")
    channel.send()
    while True:
        reference, answer = channel.receive()
        with suppress(ValueError):  # a number that Python cannot convert equals nothing
            if reference and equal(reference, answer):
                channel.send()
                continue
        channel.send(failed=f"{abridged(answer)} is not {abridged(reference)}")
