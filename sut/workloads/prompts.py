"""The workload of `sut generate`: a dataset's rows, or texts and chats, under the user's decoding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qsl import Dataset, InputError, tokenise
from qsl.chats import Chat, read_chats, refuse_blank
from sut.model_files import ModelFiles
from sut.options import flags_of
from sut.options.generation import SAMPLING, GenerateOptions
from sut.request import Decoding, StopRules
from sut.workloads.benchmark import Benchmark
from sut.workloads.workload import Workload, load_workload, model_of

# An answer goes back into its chat as text, which can take more tokens than the model gave.
ANSWER_GROWTH = 2


@dataclass(frozen=True)
class Chats(Workload):
    """The dataset holds each chat's first turn."""

    chats: list[Chat] = field(default_factory=list)
    thinking: bool | None = None

    @property
    def turns(self) -> list[list[str]]:
        return [chat.turns for chat in self.chats]

    def prompt_after(self, row: int, answers: Sequence[str]) -> NDArray[np.int32]:
        chat = self.chats[row].replayed(answers)
        (tokens,) = tokenise([chat], self.model.tokenizer, chat_template=True, thinking=self.thinking)
        return np.array(tokens, dtype=np.int32)

    @cached_property
    def prompt_lengths(self) -> NDArray[np.int64]:
        """The most that each chat's last prompt may hold."""
        lengths, answer = self.dataset.lengths, self.rules.max_new_tokens
        for row, turns in enumerate(self.turns):
            if earlier := len(turns) - 1:
                lengths[row] = len(self.prompt_after(row, [""] * earlier)) + ANSWER_GROWTH * answer * earlier
        return lengths.clip(max=self.model.context - answer) if self.model.context else lengths


def load_prompts(benchmark: Benchmark, options: GenerateOptions) -> Workload:
    if options.has_text:
        model = model_of(benchmark, options)
        chats, notes = _read_chats(options)
        source = options.prompts_file or Path("the prompts")
        openings = first_turns(chats, model, source, options.raw, options.thinking, options.max_input_tokens)
        workload = load_workload(benchmark, options, model, replace(openings, notes=notes))
        workload = Chats(**vars(workload), chats=chats[: len(workload.dataset)], thinking=options.thinking)
    else:
        if options.max_input_tokens:
            data = benchmark.dataset.model_copy(update={"max_prompt_tokens": options.max_input_tokens})
            benchmark = benchmark.model_copy(update={"dataset": data})
        workload = load_workload(benchmark, options)

    def asked(rules: StopRules) -> StopRules:
        rules = replace(rules, decoding=_decoding(rules.decoding, options))
        return replace(rules, eos=frozenset(), stop_sequences=()) if options.ignore_eos else rules

    by_kind = {kind: asked(rules) for kind, rules in workload.rules_by_kind.items()}
    return replace(workload, rules=asked(workload.rules), rules_by_kind=by_kind, size_violation=None)


def _read_chats(options: GenerateOptions) -> tuple[list[Chat], tuple[str, ...]]:
    if options.prompts_file:
        chats, notes = read_chats(options.prompts_file, trust_pickle=options.trust_pickle)
    else:
        chats, notes = [Chat.of(prompt) for prompt in options.prompts], ()
        refuse_blank(chats, "The prompts")
    if not chats:
        raise InputError(f"{options.prompts_file or 'The prompts'} holds no prompt.")
    return chats, notes


def first_turns(
    chats: list[Chat],
    model: ModelFiles,
    source: Path,
    raw: bool = False,
    thinking: bool | None = None,
    most_tokens: int | None = None,
) -> Dataset:
    templated = model.has_chat_template and not raw
    if not templated and (thinking is not None or any(len(chat.messages) > 1 for chat in chats)):
        cause = "--raw leaves out" if raw else f"{model.name} lacks"
        raise InputError(
            f"Several turns, system messages and --thinking need a chat template, which {cause}."
        )
    openings = [chat.replayed([]) for chat in chats]
    prompts = tokenise(openings, model.tokenizer, chat_template=templated, thinking=thinking)
    return Dataset.holding(source, [prompt[:most_tokens] for prompt in prompts])


def _decoding(benchmarks: Decoding, options: GenerateOptions) -> Decoding:
    names = (flag.name for flag in flags_of(GenerateOptions) if flag.panel == SAMPLING)
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if given.keys() & {"top_k", "top_p"}:
        given.setdefault("temperature", benchmarks.temperature or 1)
    return replace(benchmarks, **given, beams=1 if given.keys() - {"seed"} else benchmarks.beams)
