"""The model, the data and the stop rules of a run, with everything checked that can be known before it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from qsl import Dataset, InputError, load_dataset
from qsl.files import user_path
from sut.model_files import ModelFiles
from sut.options import RunOptions
from sut.request import StopRules
from sut.workloads.benchmark import Benchmark, TokenSequences
from sut.workloads.demo import demo_dataset
from sut.workloads.synthetic import random_prompts, with_answer_lengths

RANDOM_ROWS = 512


@dataclass(frozen=True)
class Workload:
    model: ModelFiles
    dataset: Dataset
    rules: StopRules  # those that hold for every row
    rules_by_kind: dict[str, StopRules] = field(default_factory=dict)
    size_violation: str | None = None  # says so if the dataset is not of the official size
    answer_lengths: np.ndarray | None = None  # of each row, in synthetic traffic

    @classmethod
    def synthetic(
        cls, model: ModelFiles, prompts: Dataset, rules: StopRules, options: RunOptions
    ) -> Workload:
        """Each answer has exactly its drawn length: no token ends it sooner."""
        answers = options.output_tokens or rules.max_new_tokens
        prompts, lengths = with_answer_lengths(prompts, answers, options, model)
        longest = int(lengths.max())
        prompts.check(vocab_size=model.vocab_size, context=model.context, max_new_tokens=longest)
        return cls(model, prompts, StopRules(longest, decoding=rules.decoding), answer_lengths=lengths)

    @property
    def prompt_lengths(self) -> np.ndarray:
        return self.dataset.lengths

    def rules_for(self, row: int) -> StopRules:
        if self.answer_lengths is not None:
            return StopRules(int(self.answer_lengths[row]), decoding=self.rules.decoding)
        kinds = self.dataset.kinds
        return self.rules_by_kind.get(kinds[row].lower(), self.rules) if kinds else self.rules


def find_model(
    benchmark: Benchmark, name: str | None, trust_remote_code: bool = False, revision: str | None = None
) -> ModelFiles:
    name = name or benchmark.model
    if name is None:
        raise InputError(
            f"The benchmark {benchmark.name} names no model. Give --model.{_hint(benchmark.model_source)}"
        )
    pinned = benchmark.revision if name == benchmark.model and not user_path(name).exists() else None
    return ModelFiles(name, revision or pinned, trust_remote_code)


def model_of(benchmark: Benchmark, options: RunOptions) -> ModelFiles:
    return find_model(benchmark, options.model, options.trust_remote_code, options.revision)


def eos_of(model: ModelFiles) -> frozenset[int]:
    return frozenset(token for token in model.eos if 0 <= token < model.vocab_size)


def find_dataset(benchmark: Benchmark, path: Path | None, model: ModelFiles) -> Path:
    if path := path or benchmark.dataset.path:
        return path
    benchmark.refuse_if_agentic()
    if benchmark.dataset.builtin:
        return demo_dataset(model)
    if "dataset" in benchmark.downloads:
        return benchmark.fetched("dataset")
    raise InputError(
        f"The benchmark {benchmark.name} names no dataset. Give --dataset.{_hint(benchmark.dataset.source)}"
    )


def _hint(source: str) -> str:
    return f" The official one is {source}." if source else ""


def load_workload(
    benchmark: Benchmark, options: RunOptions, model: ModelFiles | None = None, prompts: Dataset | None = None
) -> Workload:
    """`prompts` take the place of the benchmark's dataset."""
    benchmark = benchmark.for_mode(options.accuracy)
    model = model or model_of(benchmark, options)
    generation = benchmark.generation
    rules = StopRules(
        options.max_new_tokens or generation.max_new_tokens,
        generation.min_new_tokens,
        decoding=generation.decoding,
    )
    rules_by_kind = {}
    if rules.min_new_tokens > rules.max_new_tokens:
        raise InputError(f"{benchmark.name} needs {rules.min_new_tokens} new tokens, more than the maximum.")
    if not options.random_weights:
        rules = _stopping_at(generation.stop_sequences, replace(rules, eos=eos_of(model)))
        for kind, sequences in generation.stop_sequences_by_kind.items():
            rules_by_kind[kind.lower()] = _stopping_at(sequences, rules)

    if prompts:
        dataset = prompts
    elif options.input_tokens:
        rows = max(options.samples or 0, options.total_sample_count or 0) or RANDOM_ROWS
        dataset = random_prompts(options, rows, model)
    elif options.random_weights and not model.has_tokenizer:
        # A bare config has no tokenizer. That of the benchmark's model gives prompts of real lengths,
        # and with random weights the ids do not matter.
        dataset = _read(benchmark, options, find_model(benchmark, None, options.trust_remote_code))
        dataset = replace(dataset, tokens=dataset.tokens % np.int32(model.vocab_size))
    else:
        dataset = _read(benchmark, options, model)
    size_violation = None if prompts else benchmark.size_violation(len(dataset), options.accuracy)
    for count in (options.total_sample_count, options.samples):
        dataset = dataset.head(count) if count else dataset
    if options.input_tokens or options.output_tokens:
        return Workload.synthetic(model, dataset, rules, options)
    dataset.check(vocab_size=model.vocab_size, context=model.context, max_new_tokens=rules.max_new_tokens)
    if options.accuracy:  # a row that no grader takes should end the run before it starts
        benchmark.scoring.keys_for(dataset.kinds, len(dataset))
    return Workload(model, dataset, rules, rules_by_kind, size_violation)


def _stopping_at(sequences: TokenSequences, rules: StopRules) -> StopRules:
    return replace(rules, stop_sequences=(*rules.stop_sequences, *map(tuple, sequences)))


def _read(benchmark: Benchmark, options: RunOptions, model: ModelFiles) -> Dataset:
    data = benchmark.dataset
    # Random weights answer any ids alike, and the demo is made by this model's own tokenizer.
    checks_tokens = not options.random_weights and (options.dataset or data.path or not data.builtin)
    return load_dataset(
        find_dataset(benchmark, options.dataset, model),
        data.columns,
        tokenizer=lambda: model.tokenizer,
        chat_template=model.has_chat_template if data.chat_template is None else data.chat_template,
        max_prompt_tokens=data.max_prompt_tokens,
        trust_pickle=options.trust_pickle,
        tokenizer_file=model.folder / "tokenizer.json" if checks_tokens else None,
    )
