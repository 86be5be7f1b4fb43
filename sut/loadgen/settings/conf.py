"""Reading user.conf and audit.config, whose own parser passes over many mistakes in silence."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from qsl import InputError
from qsl.files import MAX_SETTINGS_BYTES, read_text
from sut.workloads.benchmark import spelling

MOST_ERRORS = 20
SCENARIOS = ("*", "Offline", "Server", "SingleStream", "MultiStream")
# Keys whose value may have a fraction. LoadGen reads the rest as integers, so that 6e5 would be 6.
REAL_KEYS = ("target_qps", "target_latency", "target_latency_percentile")
INTEGER_KEYS = (
    "accuracy_log_rng_seed",
    "accuracy_log_sampling_target",
    "accuracy_sample_count_override",
    "coalesce_queries",
    "infer_token_latencies",
    "max_async_queries",
    "max_duration",
    "max_query_count",
    "min_duration",
    "min_query_count",
    "mode",
    "performance_issue_same",
    "performance_issue_same_index",
    "performance_issue_unique",
    "performance_sample_count_override",
    "print_timestamps",
    "sample_concatenate_permutation",
    "samples_per_query",
    "token_latency_scaling_factor",
    "tpot_latency",
    "ttft_latency",
    "use_token_latencies",
)
# Keys that LoadGen looks up under these scenarios alone.
ONLY_IN = {
    "target_qps": ("Offline", "Server"),
    "target_latency": ("Server", "SingleStream", "MultiStream"),
    "ttft_latency": ("Server",),
    "tpot_latency": ("Server",),
    "max_async_queries": ("Server",),
    "coalesce_queries": ("Server",),
}
_LINE = re.compile(
    r"(\S+)\.([^.\s]+)\.([^.\s=]+)(=|[ \t]+=[ \t]+)((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)", re.ASCII
)
_VERIFIERS_KEY = re.compile(r"test(?!05)\d\d_")  # read by a compliance test's script. TEST05's are seeds
_WHOLE = re.compile(r"(0|[1-9]\d{0,19})(\.0*)?")  # a leading zero would make it octal


@dataclass(frozen=True)
class Line:
    model: str
    scenario: str
    key: str
    value: str
    number: int = 0
    spaced: bool = True  # LoadGen skips `key=value`

    @property
    def name(self) -> str:
        return f"{self.model}.{self.scenario}.{self.key}"

    def __str__(self) -> str:
        return f"{self.name}{' = ' if self.spaced else '='}{self.value}"


def conf_text(lines: Iterable[Line]) -> str:
    return "".join(f"{line}\n" for line in lines)


def is_whole(value: str) -> bool:
    """Whether LoadGen reads it as the integer that it appears to be."""
    return bool((whole := _WHOLE.fullmatch(value)) and int(whole[1]) < 2**64)


def read_conf(path: Path) -> list[Line]:
    """The file's settings. Lines that LoadGen would reject or misread are an error."""
    text = read_text(path, MAX_SETTINGS_BYTES)
    lines, errors = [], []
    for number, content in enumerate(map(str.strip, text.split("\n")), start=1):
        if not content or content.startswith("#"):
            continue
        match = _LINE.fullmatch(content)
        if not (match and match[1].isprintable()):  # an invisible character would make it another model's
            errors.append(
                f"line {number}: {content[:200]!r} is not `model.Scenario.key = number`. "
                "LoadGen needs spaces around the =, and takes no comment after the number."
            )
            continue
        model, scenario, key, sign, value = match.groups()
        lines.append(Line(model, scenario, key, value, number, spaced=sign != "="))
        if key in INTEGER_KEYS and not is_whole(value):
            errors.append(
                f"line {number}: LoadGen would misread {value[:200]}. Write a plain 64-bit integer."
            )
    if errors:
        raise InputError("\n".join(f"{path}, {problem}" for problem in errors[:MOST_ERRORS]))
    return lines


def lines_for(lines: list[Line], model: str, scenario: str) -> dict[str, list[Line]]:
    """For each key, the lines that cover this run. The first is the one that LoadGen takes."""
    found: dict[str, list[Line]] = {}
    for line in sorted(_last(lines).values(), key=lambda line: (line.scenario == "*", line.model == "*")):
        if line.model in ("*", model) and line.scenario in ("*", scenario) and not _mend(line, model)[0]:
            found.setdefault(line.key, []).append(line)
    return found


def _last(lines: list[Line]) -> dict[str, Line]:
    """Of the lines with one name, LoadGen keeps the last."""
    return {line.name: line for line in lines if line.spaced}


def ignored_lines(lines: list[Line], model: str, other_names: Iterable[str] = ()) -> Iterator[str]:
    """Lines that look meant for this model and that LoadGen never takes. An audit.config's model is *."""
    spellings = {spelling(name) for name in (model, *other_names)}
    last = _last(lines)
    for line in lines:
        name = f"{line.model}-interactive" if line.scenario.lower() == "interactive" else line.model
        if line.model != "*" and not spellings & {spelling(line.model), spelling(name)}:
            continue
        causes, meant = _mend(line, model)
        if causes:
            guess = f" Did you mean `{meant}`?" if meant else ""
            yield f"line {line.number} is ignored: {', and '.join(causes)}.{guess}"
        elif last[line.name].value != line.value:
            yield f"line {line.number} is ignored: line {last[line.name].number} sets the same key again."


def _mend(line: Line, model: str) -> tuple[list[str], Line | None]:
    """Why LoadGen passes over the line, and the line that it would read, if one suggests itself."""
    causes = [] if line.spaced else ["LoadGen needs spaces around the ="]
    name, scenario, key = line.model, _closest(line.scenario, SCENARIOS), line.key
    if name not in ("*", model):
        causes.append(
            "LoadGen takes only the lines of an audit.config whose model is *"
            if model == "*"
            else f"LoadGen calls this model {model}, not {name}"
        )
        name = model
    if scenario != line.scenario:
        causes.append(f"LoadGen knows no scenario {line.scenario}")
        if line.scenario.lower() == "interactive" and model != "*":
            name, scenario = f"{model.removesuffix('-interactive')}-interactive", "Server"
    if key not in REAL_KEYS + INTEGER_KEYS and not _VERIFIERS_KEY.match(key):
        causes.append(f"LoadGen reads no key {key} from this file")
        key = _closest(key, REAL_KEYS + INTEGER_KEYS)
    if scenario and scenario not in ("*", *ONLY_IN.get(key, SCENARIOS)):
        return [*causes, f"{key} counts only in {' and '.join(ONLY_IN[key])}"], None
    return causes, Line(name, scenario, key, line.value) if scenario and key else None


def _closest(word: str, known: tuple[str, ...]) -> str:
    spellings = {name.lower(): name for name in known}
    guesses = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.8)
    return spellings[guesses[0]] if guesses else ""
