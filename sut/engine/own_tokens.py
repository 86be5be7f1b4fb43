"""Tokens that a model samples by itself, from a seed. Its activations on them are like those on real text."""

from itertools import product

import numpy as np

from sut.engine.cache import LayerGroup
from sut.engine.devices.cpu import Cpu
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
    uniforms, together = random.rand(LENGTH - 1, len(sequences)), min(_room(model), len(sequences))
    pages = np.arange(together * LENGTH // model.kernels.page_tokens).reshape(together, 1, -1)
    groups = [LayerGroup(pages.size), LayerGroup(together, recurrent=True)]
    step = ModelRunner(model, groups=groups, longest=LENGTH, step_tokens=together).forward_pass
    for first, start in product(range(0, len(sequences), together), range(LENGTH - 1)):
        batch = sequences[first : first + together]
        draws = [[SamplingParams(1, 0, 1, 1, uniform)] for uniform in uniforms[start, first:]]
        chunks = [
            Chunk(own[-1:], start, pages[at].tolist(), 1, False, draws[at], slots=StateSlots(at))
            for at, own in enumerate(batch)
        ]
        for own, token in zip(batch, step(chunks).tokens, strict=True):
            own.append(max(token, 0))  # logits that are not numbers are for the run itself to report
        watcher.progress("Sampling tokens for smoothing", sum(map(len, sequences)), count)
    return [token for own in sequences for token in own]


def _room(model: Model) -> int:
    """For how many sequences at once. The memory check promises only one, and a state can take 150 MB."""
    config, device = model.config, Cpu()
    page = sum(device.page_bytes(config.of_layer(layer), "float32") for layer in config.kv_layers)
    each = page * LENGTH // device.page_tokens + device.state_bytes(config, 0)
    return max(int(device.kv_share * device.free_bytes() / each), 1)
