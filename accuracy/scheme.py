"""How a benchmark's answers are scored and printed. The defaults are those of the llama2-70b scorer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from accuracy.graders import GRADERS, OWN, ROUGE_METRICS, grader_named
from qsl.errors import InputError

LENGTH_METRICS = ("gen_len", "gen_num", "gen_tok_len", "tokens_per_sample")
COUNTS = (*LENGTH_METRICS, "num-samples")

Form = Literal["dict", "quoted", "lines"]


@dataclass(frozen=True)
class Scheme:
    # A row goes to the first grader whose key is part of its kind, in any letter case. "*" takes any row.
    graders: dict[str, str] = field(default_factory=lambda: {"*": "rouge"})
    counts: tuple[str, ...] = LENGTH_METRICS
    decimals: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(ROUGE_METRICS, 4) | {"tokens_per_sample": 1}
    )
    repeats: dict[str, int] = field(default_factory=dict)  # a row of such a kind weighs 1 / repeats
    duplicates: Literal["dropped", "counted", "scored"] = "dropped"  # a sample's entries after its first
    special_tokens: bool = False  # whether the decoded answers keep them
    as_official: bool = False  # graders read the reasoning too, and misread what the official scorers do
    form: Form = "dict"  # of accuracy.txt
    livecodebench_release: int = 6  # whose files come from the hub, if the user gives none

    def __post_init__(self) -> None:
        if not self.graders:
            raise ValueError("graders is empty")
        if unknown := [
            name for name in self.graders.values() if not (name in GRADERS or OWN.fullmatch(name))
        ]:
            raise ValueError(f"{unknown[0]} is not among {', '.join(GRADERS)}, nor a module:function")
        if unknown := [name for name in self.counts if name not in COUNTS]:
            raise ValueError(f"{unknown[0]} is not among {', '.join(COUNTS)}")
        if taken := [name for name in self.graded_metrics if name in COUNTS]:
            raise ValueError(f"{taken[0]} is a count, so a grader's function needs another name")
        if not 1 <= self.livecodebench_release <= 6:
            raise ValueError("livecodebench_release must be from 1 to 6")
        if any(count < 1 for count in self.repeats.values()):
            raise ValueError("repeats must be at least 1")

    @property
    def graded_metrics(self) -> tuple[str, ...]:
        graders = map(grader_named, self.graders.values())
        return tuple(dict.fromkeys(name for grader in graders for name in grader.metrics))

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.graded_metrics + self.counts

    @property
    def runs_programs(self) -> bool:
        return any(grader_named(name).runs for name in self.graders.values())

    @property
    def sentence_metrics(self) -> list[str]:
        """Those that depend on where sentences end."""
        graders = [grader for grader in map(grader_named, self.graders.values()) if grader.by_sentence]
        affected = {metric for grader in graders for metric in (*grader.sentence_metrics, "gen_len")}
        return [metric for metric in self.metrics if metric in affected]

    def keys_for(self, kinds: list[str] | None, rows: int) -> list[str]:
        """Each row's key in `graders`."""
        keys = []
        for row, kind in enumerate(kinds or [""] * rows):
            key = next((key for key in self.graders if key == "*" or key.lower() in kind.lower()), None)
            if key is None:
                raise InputError(
                    f"Row {row} of the dataset is of kind {kind!r}, and the benchmark scores only "
                    f"{', '.join(self.graders)}. Is it another benchmark's dataset?"
                )
            keys.append(key)
        return keys
