"""The workload of `sut bench`: prompts of a given length, cut from a text or drawn at random."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from qsl import Dataset, InputError
from qsl.files import read_text
from sut.model_files import ModelFiles
from sut.options import BenchOptions
from sut.request import StopRules
from sut.workloads.benchmark import Benchmark
from sut.workloads.synthetic import prompt_lengths, random_prompts
from sut.workloads.workload import Workload, eos_of, model_of

MOST_WINDOWS = 4096


def load_windows(benchmark: Benchmark, options: BenchOptions) -> Workload:
    model = model_of(benchmark, options)
    rows = options.samples or min(options.batch_size * (options.warmup + options.iterations), MOST_WINDOWS)
    rows = max(rows, options.batch_size)  # a batch holds no row twice
    if options.text:
        windows = _windows(options.text, model, prompt_lengths(options, rows))
    else:
        windows = random_prompts(options, rows, model)
    rules = StopRules(options.max_new_tokens)
    # Past EOS a model repeats itself, which flatters any draft.
    if options.draft and not (options.random_weights or options.output_tokens):
        windows.check(vocab_size=model.vocab_size, context=model.context, max_new_tokens=rules.max_new_tokens)
        return Workload(model, windows, replace(rules, eos=eos_of(model)))
    return Workload.synthetic(model, windows, rules, options)


def _windows(path: Path, model: ModelFiles, lengths: np.ndarray) -> Dataset:
    tokens = model.tokenizer(read_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < (longest := lengths.max()):
        raise InputError(f"{path} has {len(tokens):,} tokens, fewer than --input-tokens {longest}.")
    starts = np.linspace(0, len(tokens) - longest, len(lengths), dtype=int)
    return Dataset.holding(path, [tokens[at : at + size] for at, size in zip(starts, lengths, strict=True)])
