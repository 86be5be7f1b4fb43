"""Tokens that a model samples by itself, from a seed. Its activations on them are like those on real text."""

import numpy as np

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, SamplingParams, StateSlots
from sut.engine.models.decoder import Model
from sut.engine.runner import ModelRunner
from sut.progress import Watcher

LENGTH = 64  # of each sequence


def own_tokens(model: Model, count: int, watcher: Watcher) -> list[int]:
    """Short sequences, one after another. Each begins with BOS, without which some models babble."""
    random = np.random.RandomState(0)  # a stream that numpy never changes
    vocab, bos = model.config.vocab, model.config.bos
    sequences = [[random.randint(vocab) if bos is None else int(bos)] for _ in range(count // LENGTH)]
    pages = np.arange(count // model.kernels.page_tokens).reshape(len(sequences), 1, -1)
    groups = [LayerGroup(pages.size), LayerGroup(len(sequences), recurrent=True)]
    step = ModelRunner(model, groups=groups, longest=LENGTH, step_tokens=len(sequences)).forward_pass
    for start in range(LENGTH - 1):
        draws = [[SamplingParams(1, 0, 1, 1, uniform)] for uniform in random.rand(len(sequences))]
        chunks = [
            Chunk(own[-1:], start, pages[at].tolist(), 1, False, draws[at], slots=StateSlots(at))
            for at, own in enumerate(sequences)
        ]
        for own, token in zip(sequences, step(chunks).tokens, strict=True):
            own.append(max(token, 0))  # logits that are not numbers are for the run itself to report
        watcher.progress("Sampling tokens for smoothing", len(sequences) * (start + 2), count)
    return [token for own in sequences for token in own]
