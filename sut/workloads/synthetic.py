"""Traffic by description: prompts and answers whose lengths are drawn, the same in every run."""

from __future__ import annotations

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from qsl import Dataset, InputError
from sut.model_files import ModelFiles
from sut.options import RunOptions
from sut.options.lengths import Lengths
from sut.wording import figure

MOST_DEVIATIONS = 3  # the longest row decides how much context and memory a run needs
MOST_PROMPT_TOKENS = 2**29  # 2 GiB
FEWEST_WORDS = 1000
GROUP = 16  # rows
# Multiples of the golden ratio, or of the root of 2, cover 0 to 1 evenly however few are taken. So each
# group of rows has about the mean that was asked for, and the two lengths are independent.
PROMPT_STEP, ANSWER_STEP = (5**0.5 - 1) / 2, 2**0.5 - 1
_WORD = re.compile(r"[Ġ▁][a-z]{2,}")  # either mark is a tokenizer's leading space


def description(options: RunOptions) -> str | None:
    """What marks a result whose traffic is synthetic."""
    if not (options.input_tokens or options.output_tokens):
        return None
    prompts = f"{Lengths.parse(options.input_tokens)} tokens in" if options.input_tokens else None
    answer = options.output_tokens or options.max_new_tokens
    answers = f"{Lengths.parse(answer)} out" if answer else "answers of the benchmark's greatest length"
    return f"{prompts or 'real prompts'}, {answers}"


def evenly_spread(count: int, step: float) -> NDArray[np.float64]:
    """Numbers from 0 to 1, even over every group of rows and in random order within it.

    In the even order itself long rows never come together, which takes a fifth off a queue's p99.
    """
    groups = -(-count // GROUP)
    order = np.random.default_rng(int(1e9 * step)).random((groups, GROUP)).argsort()
    places = order + GROUP * np.arange(groups)[:, None]
    return (0.5 + step * places.ravel()[:count]) % 1


def _draw(lengths: Lengths, rows: int, step: float, least: int) -> NDArray[np.int64]:
    if not lengths.deviation:
        return np.full(rows, lengths.mean)
    scores = np.linspace(-MOST_DEVIATIONS, MOST_DEVIATIONS, 601)
    drawn = np.interp(evenly_spread(rows, step), list(map(NormalDist().cdf, scores)), scores)
    return np.rint(lengths.mean + lengths.deviation * drawn).astype(np.int64).clip(min=least)


def _notes(flag: str, lengths: Lengths, drawn: NDArray[np.int64]) -> tuple[str, ...]:
    if lengths.mean > 2 * lengths.deviation or drawn.mean() < 1.02 * lengths.mean:
        return ()
    raised = f"No length can be below {drawn.min()}, so {flag} {lengths} gives a mean of"
    return (f"{raised} {figure(drawn.mean())}.",)


def prompt_lengths(options: RunOptions, rows: int) -> NDArray[np.int64]:
    assert options.input_tokens
    lengths = Lengths.parse(options.input_tokens)
    if rows * (lengths.mean + lengths.deviation) > MOST_PROMPT_TOKENS:
        raise InputError(
            f"{rows:,} prompts of {lengths} tokens are more than {MOST_PROMPT_TOKENS:,} tokens in all. "
            "Ask for fewer samples."
        )
    return _draw(lengths, rows, PROMPT_STEP, least=1)


def random_prompts(options: RunOptions, rows: int, model: ModelFiles) -> Dataset:
    assert options.input_tokens
    asked = Lengths.parse(options.input_tokens)
    if options.draft:
        raise InputError(
            "The gain from --draft depends on the text, so random prompts would give a false one. Use "
            "--dataset in place of --input-tokens, or in `sut bench` add --text."
        )
    if model.context and asked.mean > model.context:
        raise InputError(f"--input-tokens {asked} exceeds the model's context of {model.context}.")
    lengths = prompt_lengths(options, rows)
    ids = np.arange(model.vocab_size, dtype=np.int32) if options.random_weights else words(model)
    tokens = ids[np.random.default_rng(0).integers(len(ids), size=lengths.sum(), dtype=np.int32)]
    prompts = Dataset.holding(Path("random prompts"), np.split(tokens, lengths.cumsum()[:-1]))
    return replace(prompts, notes=_notes("--input-tokens", asked, lengths))


def words(model: ModelFiles) -> NDArray[np.int32]:
    """Ids of whole words. A server that takes only text finds as many tokens in them as were drawn."""
    from tokenizers import Tokenizer  # transformers would take seconds to import

    try:
        vocabulary = Tokenizer.from_file(str(model.folder / "tokenizer.json")).get_vocab(False)
    except Exception:  # it has no narrower type, and a run on ids needs no tokenizer
        vocabulary = {}
    size = model.vocab_size
    found = sorted(token for text, token in vocabulary.items() if token < size and _WORD.fullmatch(text))
    return np.array(found if len(found) >= FEWEST_WORDS else range(size), dtype=np.int32)


def with_answer_lengths(
    prompts: Dataset, answers: int | str, options: RunOptions, model: ModelFiles
) -> tuple[Dataset, NDArray[np.int64]]:
    """The length of each row's answer, and the prompts under a hash that covers those lengths."""
    if options.draft and not options.random_weights:
        raise InputError(
            "--output-tokens runs past an answer's end, where a model repeats itself, so --draft would show "
            "a false gain. Use --max-new-tokens."
        )
    asked = Lengths.parse(answers)
    # LoadGen logs an error for an answer of one token.
    lengths = _draw(asked, len(prompts), ANSWER_STEP, least=min(2, asked.mean))
    prompt, answer = prompts.lengths.max(), lengths.max()
    if model.context and prompt + answer > model.context:
        raise InputError(
            f"The traffic's longest prompt has {prompt:,} tokens and its longest answer {answer:,}, "
            f"which together exceed the model's context of {model.context:,}."
        )
    notes = prompts.notes + _notes("--output-tokens", asked, lengths)
    if options.output_tokens:
        prompts = replace(prompts, sha256=hashlib.sha256(f"{prompts.sha256} {asked}".encode()).hexdigest())
    return replace(prompts, notes=notes), lengths
