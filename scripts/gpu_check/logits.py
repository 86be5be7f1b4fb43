"""The engine's logits against transformers' in float32, at the model's true widths but with few layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from sut.engine.cache import LayerGroup
from sut.engine.devices.cuda import Cuda
from sut.engine.devices.cuda_check import check
from sut.engine.kernels import Chunk, Operations
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS, Bucket
from sut.engine.kernels.cuda.switches import ALL_SWITCHES, NO_SWITCHES, Switches
from sut.engine.kernels.matrix import Matrix
from sut.engine.models import read_config
from sut.engine.models.config import ModelConfig
from sut.engine.models.decoder import Model, cache_spec
from sut.engine.weights.checkpoint import RandomWeights
from sut.model_files import ModelFiles

from .devices import going_on, open_gpu
from .plan import CheckSettings, Findings
from .steps import decoding_sequences

LAYERS = 2
PRECISIONS = {
    "bfloat16": ("bfloat16", NO_SWITCHES),
    "fp8": ("fp8", NO_SWITCHES),
    "fp8 with switches": ("fp8", ALL_SWITCHES),
}
# A row's error over its length. Unrelated logits are 1.4 apart.
LIMITS = {"bfloat16": 0.06, "fp8": 0.45}
FAR_LIMIT = 1e-3  # between the two ends of the pool, where the arithmetic is the same
FAR_VALUES = 2**32  # in one layer's cache, which no 32-bit offset reaches


class Piece(NamedTuple):
    """Tokens of a prompt. The logits of the last are compared."""

    prompt: int
    first: int
    end: int


class ScaledWeights(RandomWeights):
    """As large at any width as they are at 4,096, so that rounding and a wrong page always show alike."""

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], Tensor]:
        read, factor = super().reader(name, shape), (4096 / shape[-1]) ** 0.5 if len(shape) == 2 else 1
        return lambda first, end: factor * read(first, end)


def compare(settings: CheckSettings, findings: Findings) -> None:
    device, files, steps = open_gpu(settings, findings), ModelFiles(settings.model), _steps(settings)
    fewer: dict[str, Any] = {"num_hidden_layers": LAYERS}
    if kinds := files.settings.get("layer_types"):
        fewer["layer_types"] = kinds[:LAYERS]
    stated, weights = files.settings | fewer, ScaledWeights()
    config = read_config(stated)
    size = (steps["in a full step"][-1].prompt + 1, settings.input_tokens + 1)
    prompts = torch.randint(config.vocab, size, generator=torch.Generator().manual_seed(0))
    expected = _transformers_logits(stated, weights, prompts, steps, device.gpu.device)

    def compare_in(name: str, dtype: str, switches: Switches) -> None:
        device = open_gpu(settings, findings)  # graphs last as long as this object
        kernels = CudaKernels(device.gpu, dtype, dtype, greedy=False, switches=switches)
        with going_on(findings, f"{name}, the check at load"):
            errors = check(kernels, config)
            line = f"{name}, the check at load: at most {max(errors.values()):.2%} from the reference"
            findings.add(line, {f"{name}, the check at load": errors})
        with going_on(findings, name):
            pages = _pool_pages(device, config, dtype, settings, least=2 * _pages(prompts).numel())
            near, far = _our_logits(Model(config, weights, kernels), prompts, steps, pages)
            values = pages * _page_values(config)
            cases = {case: (_error(near[case], expected[case]), LIMITS[dtype]) for case in steps}
            cases[f"{values:,} values into the pool, against its start"] = (
                _error(torch.cat(list(far.values())), torch.cat(list(near.values()))),
                FAR_LIMIT,
            )
            for case, (error, limit) in cases.items():
                line = f"{name}, {case}: {error:.2%} apart, of {limit:.1%} allowed"
                findings.add(line, {f"{name}, {case}": error}, passed=error <= limit)

    for name, (dtype, switches) in PRECISIONS.items():
        if dtype != "fp8" or device.multiplies(dtype):
            compare_in(name, dtype, switches)


def _steps(settings: CheckSettings) -> dict[str, list[Piece]]:
    """The full step decodes at many places of the first prompt, which then each have an answer to match."""
    length = settings.input_tokens
    decodes = min(decoding_sequences(settings), length)
    full = [Piece(0, at, at + 1) for at in range(length + 1 - decodes, length + 1)]
    for prompt, done in enumerate(range(decodes, settings.step_tokens, length), 1):
        full.append(Piece(prompt, 0, min(length, settings.step_tokens - done)))
    return {
        "prefill alone": [Piece(0, 0, length)],
        "decode alone": [Piece(0, length, length + 1)],
        "in a full step": full,
    }


@torch.no_grad()
def _transformers_logits(
    stated: dict[str, Any],
    weights: ScaledWeights,
    prompts: Tensor,
    steps: dict[str, list[Piece]],
    device: torch.device,
) -> dict[str, Tensor]:
    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stated))
    model = model.float().eval()
    for name, parameter in model.named_parameters():
        read = weights.reader(name, tuple(parameter.shape))
        if parameter.ndim == 1:
            parameter.copy_(read(0, len(parameter)))
            continue
        for first, piece in Matrix(len(parameter), parameter.shape[1], read).pieces():
            parameter[first : first + len(piece)] = piece
    states = model.model(prompts.to(device), use_cache=False).last_hidden_state
    return {
        case: model.lm_head(torch.stack([states[piece.prompt, piece.end - 1] for piece in pieces])).cpu()
        for case, pieces in steps.items()
    }


def _pages(prompts: Tensor) -> Tensor:
    """Each prompt's block table. They interleave, as they do in a pool that has been in use."""
    each = -(-prompts.shape[1] // PAGE_TOKENS)
    return torch.arange(each * len(prompts)).view(each, len(prompts)).T


def _page_values(config: ModelConfig) -> int:
    return 2 * PAGE_TOKENS * config.kv_heads * config.head_dim


def _pool_pages(device: Cuda, config: ModelConfig, kv_dtype: str, settings: CheckSettings, least: int) -> int:
    room = min(device.free_bytes() / 2, settings.kv_limit) / (LAYERS * device.page_bytes(config, kv_dtype))
    return max(least, min(FAR_VALUES // _page_values(config) + least, int(room)))


def _our_logits(
    model: Model, prompts: Tensor, steps: dict[str, list[Piece]], pages: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """In the first pages of the pool, and in its last."""
    output: list[Any] = []

    def forward(ops: Operations) -> None:
        output[:] = [ops.linear(model.final_states(ops), model.lm_head, model.norm)]

    rows = max(sum(piece.end - piece.first for piece in pieces) for pieces in steps.values())
    assert isinstance(model.kernels, CudaKernels)
    step = model.kernels.build(forward, cache_spec(model.config, [LayerGroup(pages)], prompts.shape[1]), rows)
    near: dict[str, Tensor] = {}
    far: dict[str, Tensor] = {}
    for case, pieces in steps.items():
        step.graphs.clear()
        for found, tables in ((near, _pages(prompts)), (far, pages - 1 - _pages(prompts))):
            chunks = [
                Chunk(prompts[prompt, first:end].tolist(), first, [tables[prompt].tolist()], 1, False)
                for prompt, first, end in pieces
            ]
            if not step.graphs:
                step.capture([Bucket.of(chunks)])  # `output` now names the tensor that this graph writes
            list(step(chunks).tokens)
            found[case] = output[0].read()[: len(chunks)]
    return near, far


def _error(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
