"""The workload of `sut serve`: no dataset, but the bounds of what clients may ask."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qsl import Dataset, InputError
from sut.options.serve import ServeOptions
from sut.workloads.benchmark import Benchmark
from sut.workloads.workload import Workload, load_workload, model_of

UNSTATED_CONTEXT = 4096  # for a model that names none
WARM_UP_PROMPT = 32  # tokens


@dataclass(frozen=True)
class Served(Workload):
    """The dataset only warms the SUT up. The rules are a request's defaults, with the most new tokens."""

    context: int = 0

    @property
    def prompt_lengths(self) -> np.ndarray:
        """Every length that leaves room for the longest answer."""
        return np.arange(1, self.context - self.rules.max_new_tokens + 1)


def load_served(benchmark: Benchmark, options: ServeOptions) -> Served:
    model = model_of(benchmark, options)
    context = options.max_model_len or model.context or UNSTATED_CONTEXT
    if context > (model.context or context):
        raise InputError(f"--max-model-len {context} exceeds the model's context of {model.context}.")
    if (answer := options.max_new_tokens or context // 2) >= context:
        raise InputError(f"--max-new-tokens {answer} leaves no room for a prompt in a context of {context}.")
    tokens = np.arange(min(WARM_UP_PROMPT, context - answer), dtype=np.int32) % model.vocab_size
    prompts = Dataset.holding(Path("requests"), [tokens])
    rules = load_workload(benchmark, replace(options, max_new_tokens=answer), model, prompts).rules
    # A beam search settles no token before its end, so it cannot be streamed.
    return Served(model, prompts, replace(rules, decoding=replace(rules.decoding, beams=1)), context=context)
