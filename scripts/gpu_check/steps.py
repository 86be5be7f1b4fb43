"""Single steps of the whole model, timed with each switch and with sampling, and profiled by kernel."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import profiler
from torch.autograd import DeviceType

from sut.engine.cache import LayerGroup
from sut.engine.kernels import Chunk, SamplingParams
from sut.engine.kernels.cuda.graphs import CudaPass
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS, Bucket
from sut.engine.kernels.cuda.switches import ALL_SWITCHES, NO_SWITCHES, Switches
from sut.engine.models import read_config
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.weights.checkpoint import RandomWeights
from sut.model_files import ModelFiles

from .devices import going_on, open_gpu
from .plan import CheckSettings, Findings

MOST_REPEATS, ENOUGH_SECONDS = 40, 1
KV_SHARE = 0.8  # of the memory that the weights leave
SHOWN_KERNELS = 8


class Variant(NamedTuple):
    switches: Switches = NO_SWITCHES
    draw: SamplingParams | None = None


PLAIN_DRAW = SamplingParams(temperature=1, top_k=0, top_p=1, penalty=1, uniform=0.5)
VARIANTS = {
    "greedy": Variant(),
    "late_scales": Variant(Switches(late_scales=True)),
    "transposed_values": Variant(Switches(transposed_values=True)),
    "both switches": Variant(ALL_SWITCHES),
    "sampling": Variant(draw=PLAIN_DRAW),
    "sampling with top-k and top-p": Variant(draw=PLAIN_DRAW._replace(top_k=50, top_p=0.95)),
    "greedy again": Variant(),  # shows how much of a difference is noise
}


def decoding_sequences(settings: CheckSettings) -> int:
    """Of a full step, in the middle of an Offline run."""
    share = settings.max_new_tokens / (settings.input_tokens + settings.max_new_tokens)
    return max(1, int(share * settings.step_tokens))


def time_variants(settings: CheckSettings, findings: Findings) -> None:
    device, config = open_gpu(settings, findings), read_config(ModelFiles(settings.model).settings)
    dtype = "fp8" if device.multiplies("fp8") else "bfloat16"
    model = Model(config, RandomWeights(), CudaKernels(device.gpu, dtype))  # no switch changes the weights
    longest = settings.input_tokens + settings.max_new_tokens
    each, prompts = -(-longest // PAGE_TOKENS), -(-settings.step_tokens // settings.input_tokens)
    room = min(KV_SHARE * device.free_bytes(), settings.kv_limit)
    fitting = int(room / (each * config.layers * device.page_bytes(config, dtype))) - prompts
    decodes = max(1, min(decoding_sequences(settings), fitting))
    cache = cache_spec(config, [LayerGroup(each * (decodes + prompts))], longest)
    findings.add(f"In {dtype}, a full step has {settings.step_tokens} rows, and {decodes} of them decode.")

    def measure(name: str, variant: Variant) -> None:
        gpu = open_gpu(settings, findings).gpu  # graphs last as long as this object
        kernels = CudaKernels(gpu, dtype, dtype, variant.draw is None, variant.switches)
        step = kernels.build(partial(model.forward, eos=[]), cache, max(settings.step_tokens, longest))
        steps = _steps(settings, config.vocab, decodes, each, variant.draw)
        filling = [Chunk(_tokens(config.vocab, longest), 0, [list(range(each))], 1, False)]
        step.capture({Bucket.of(chunks) for chunks in (filling, *steps.values())})
        # Zeros would take less power than real keys do. Copies of one sequence's are quick to make.
        list(step(filling).tokens)
        for tensor in (tensor for layer in step.attention.layers.values() for tensor in layer):
            if tensor is not None:
                sequences = tensor.view(decodes + prompts, -1)
                sequences[1:] = sequences[0]

        times = {case: _time(step, chunks) for case, chunks in steps.items()}
        shown = ", ".join(f"{case} {figures['ms']:.2f} ms" for case, figures in times.items())
        rate = 1e3 * decodes / times["full step"]["ms"]
        findings.add(f"{name}: {shown}. Full steps decode {rate:,.0f} tokens/s.", {name: times})
        profiles = {case: _profile(step, chunks) for case, chunks in steps.items()}
        findings.figures[f"{name}, by kernel"] = profiles
        top = profiles["full step"][: SHOWN_KERNELS if name == "greedy" else 3]
        findings.add(
            "  by kernel: " + ", ".join(f"{each['kernel'][:40]} {each['ms']:.2f} ms" for each in top)
        )

    for name, variant in VARIANTS.items():
        if variant.switches == variant.switches.applying_to(dtype, dtype):
            with going_on(findings, name):
                measure(name, variant)


def _tokens(vocab: int, count: int) -> list[int]:
    return random.Random(count).choices(range(vocab), k=count)


def _steps(
    settings: CheckSettings, vocab: int, decodes: int, each: int, draw: SamplingParams | None
) -> dict[str, list[Chunk]]:
    """Every sequence has `each` pages of its own."""
    length, draws = settings.input_tokens, [draw] if draw else []

    def chunk(sequence: int, tokens: list[int], start: int) -> Chunk:
        pages = list(range(sequence * each, (sequence + 1) * each))
        return Chunk(tokens, start, [pages], 1, False, sampling=draws)

    decoding = [
        chunk(sequence, [token], length + sequence % settings.max_new_tokens)
        for sequence, token in enumerate(_tokens(vocab, decodes))
    ]
    prefilling = [
        chunk(sequence, _tokens(vocab, min(length, settings.step_tokens - done)), 0)
        for sequence, done in enumerate(range(decodes, settings.step_tokens, length), decodes)
    ]
    return {"full step": decoding + prefilling, "its decodes": decoding, "one decode": decoding[:1]}


def _time(step: CudaPass, chunks: list[Chunk]) -> dict[str, float]:
    """As in the engine, each step is launched before the last one's tokens are read."""
    launches: list[float] = []
    ends: list[float] = []
    running = step(chunks).tokens
    while len(ends) < 2 or (len(ends) < MOST_REPEATS and ends[-1] - ends[0] < ENOUGH_SECONDS):
        start = time.perf_counter()
        following = step(chunks).tokens
        launches.append(time.perf_counter() - start)
        _require_tokens(running)
        ends.append(time.perf_counter())
        running = following
    _require_tokens(running)
    seconds = statistics.median(later - earlier for earlier, later in pairwise(ends))
    return {"ms": 1e3 * seconds, "launch_ms": 1e3 * statistics.median(launches), "steps": len(ends) - 1}


def _require_tokens(tokens: Iterable[int]) -> None:
    if min(tokens) < 0:
        raise FloatingPointError("the logits are not numbers, so the step's time would mean nothing")


def _profile(step: CudaPass, chunks: list[Chunk]) -> list[dict[str, Any]]:
    """The GPU's kernels in one step, the longest first."""
    with profiler.profile(activities=profiler.supported_activities()) as profile:
        list(step(chunks).tokens)
    kernels = [event for event in profile.key_averages() if event.device_type == DeviceType.CUDA]
    return [
        {"kernel": event.key, "calls": event.count, "ms": event.device_time_total / 1e3}
        for event in sorted(kernels, key=lambda event: -event.device_time_total)
    ]
