"""The workload of `sut sweep`: any other, or conversations, or made-up prompts that begin alike."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from qsl import Columns, Dataset, InputError
from qsl.chats import Chat, read_conversations
from qsl.files import sha256_of
from qsl.wording import counted
from sut.model_files import ModelFiles
from sut.options.sweep import SweepOptions
from sut.workloads.benchmark import Benchmark
from sut.workloads.prompts import Chats, first_turns
from sut.workloads.synthetic import random_prompts, words
from sut.workloads.workload import RANDOM_ROWS, Workload, load_workload, model_of

MOST_CHATS = 1024  # tokenising all of ShareGPT would take minutes for each configuration


def load_traffic(benchmark: Benchmark, options: SweepOptions) -> Workload:
    model = model_of(benchmark, options)
    if options.shared_prefix:
        return load_workload(benchmark, options, model, _with_prefix(options, model))
    columns = benchmark.dataset.columns
    if options.dataset and replace(columns, reference=None) == Columns():
        chats, notes = read_conversations(options.dataset, trust_pickle=options.trust_pickle)
        if chats:
            return _conversations(chats, notes, options.dataset, benchmark, options, model)
    return load_workload(benchmark, options, model)


def _with_prefix(options: SweepOptions, model: ModelFiles) -> Dataset:
    if options.shared_prefix > (model.context or options.shared_prefix):
        raise InputError(f"--shared-prefix exceeds the model's context of {model.context:,}.")
    own = random_prompts(options, options.total_sample_count or RANDOM_ROWS, model)
    prefix = np.random.default_rng(1).choice(words(model), options.shared_prefix)
    prompts = [np.concatenate([prefix, own.prompt(row)]) for row in range(len(own))]
    return replace(Dataset.holding(own.path, prompts), notes=own.notes)


def _conversations(
    chats: list[Chat],
    notes: tuple[str, ...],
    path: Path,
    benchmark: Benchmark,
    options: SweepOptions,
    model: ModelFiles,
) -> Chats:
    if len(chats) > MOST_CHATS:
        notes += (f"{path}: {MOST_CHATS:,} of its {len(chats):,} conversations are used, drawn at random.",)
        chats = [chats[row] for row in np.random.default_rng(0).choice(len(chats), MOST_CHATS, replace=False)]
    openings = first_turns(chats, model, path)
    # One that is too long for the model is a part of most logs, and no reason to refuse the rest.
    answer = load_workload(benchmark, options, model, Dataset.holding(path, [[0]] * len(chats))).rules
    rows = np.flatnonzero(openings.lengths + answer.max_new_tokens <= (model.context or np.inf)).tolist()
    if rows and (left := len(chats) - len(rows)):
        notes += (f"{path}: {counted(left, 'conversation')} left out, too long for the model's context.",)
        chats, openings = (
            [chats[row] for row in rows],
            Dataset.holding(path, list(map(openings.prompt, rows))),
        )
    workload = load_workload(
        benchmark, options, model, replace(openings, sha256=sha256_of(path), notes=notes)
    )
    return Chats(**vars(workload), chats=chats[: len(workload.dataset)])
