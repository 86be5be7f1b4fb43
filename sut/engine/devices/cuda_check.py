"""Every operation against its reference, at a model's own widths, before any result is trusted to the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sut.engine.cache import LayerGroup
from sut.engine.kernels import AttentionSpec, Chunk, Kernels, Norm, Operations, SamplingParams
from sut.engine.kernels.cuda.attention import PROGRAMS_PER_PROCESSOR
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS, Bucket
from sut.engine.kernels.matrix import Matrix
from sut.engine.kernels.reference import ReferenceKernels
from sut.engine.models.config import ModelConfig
from sut.engine.models.decoder import cache_spec

# A row's error over its length. Several times what rounding gives, and far below what a wrong index does.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2, "fp8": 1e-1}
NARROW = 64  # the other side of each matrix, which keeps the reference quick
PROMPT = 2 * PAGE_TOKENS + 5
LONG_PAGES = 8  # enough for a kernel to reuse each buffer that it loads keys into
EOS = [3]
# Each setting in turn decides between a row's two best tokens, by a margin that rounding cannot cross.
DRAWS = [
    SamplingParams(temperature=0, top_k=0, top_p=1, penalty=3, uniform=0),
    SamplingParams(temperature=8, top_k=2, top_p=0.3, penalty=1, uniform=0.99),
    SamplingParams(temperature=8, top_k=2, top_p=0.99, penalty=1.3, uniform=0.01),
    SamplingParams(temperature=8, top_k=2, top_p=0.99, penalty=1.3, uniform=0.99),
]


class KernelMismatch(RuntimeError):
    pass


def check(kernels: CudaKernels, model: ModelConfig) -> dict[str, float]:
    """Returns each operation's largest error, or raises KernelMismatch."""
    reference = ReferenceKernels(kernels.dtype, kernels.kv_dtype)
    reference.page_tokens = PAGE_TOKENS
    steps = _steps(unsplit=PROGRAMS_PER_PROCESSOR * kernels.gpu.processors // model.kv_heads + 1)
    if not kernels.greedy:
        steps[-1] = [_drawing(chunk, index) for index, chunk in enumerate(steps[-1])]
    positions = max(chunk.start + len(chunk.tokens) for chunk in steps[-1])
    pages = sum(len(chunk.tables[0]) for chunk in steps[-1]) + 8
    cache = cache_spec(model, [LayerGroup(pages)], positions)
    rows = max(Bucket.of(chunks).rows for chunks in steps)
    found: dict[str, Any] = {}
    expected: dict[str, Any] = {}
    gpu_pass = kernels.build(_every_operation(kernels, model, found), cache, rows)
    reference_pass = reference.build(_every_operation(reference, model, expected), cache, rows)

    errors: dict[str, float] = {}
    tokens: list[int] = []
    for chunks in steps:
        gpu_pass.graphs.clear()
        gpu_pass.capture([Bucket.of(chunks)])  # `found` now names the tensors that this graph writes
        known = [c._replace(tokens=[t if t >= 0 else tokens[~t] for t in c.tokens]) for c in chunks]
        tokens, sampled = list(reference_pass(known).tokens), list(gpu_pass(chunks).tokens)
        for name, wanted in expected.items():
            sizes = wanted.norm(dim=1)
            error = (found[name].read()[: len(wanted)] - wanted).norm(dim=1) / sizes.clamp(min=sizes.mean())
            errors[name] = float(error.max().clamp(min=errors.get(name, 0.0)))
            if not errors[name] <= max(TOLERANCE[kernels.dtype], TOLERANCE[kernels.kv_dtype]):
                raise _mismatch(kernels, f"{name} differs from PyTorch's by {errors[name]:.2%}")
        if sampled != tokens:
            chooser = "sampling" if any(chunk.sampling for chunk in chunks) else "argmax"
            raise _mismatch(kernels, f"{chooser} picks other tokens than PyTorch's")
    return errors


def _mismatch(kernels: CudaKernels, fault: str) -> KernelMismatch:
    switches = f" and {', '.join(kernels.switches.names)}" if kernels.switches.names else ""
    return KernelMismatch(
        f"on the {kernels.gpu.name}, in {kernels.dtype} with a {kernels.kv_dtype} KV cache{switches}, "
        f"the native engine's {fault}. Use --engine transformers, or other versions of torch and Triton."
    )


def _steps(unsplit: int) -> list[list[Chunk]]:
    """Prefill across pages, a mixed step, decode from sampled tokens, and a crowd with long contexts."""
    prompt = [7 * position % NARROW for position in range(PROMPT)]
    long, short = [5, 0, 3], [4]
    grown = long + list(range(6, 7 + unsplit // PAGE_TOKENS))
    too_many_to_split = [
        Chunk([at % NARROW], PROMPT + 1 + at, [grown], True, at % 2 == 1) for at in range(unsplit)
    ]
    far, repeated = LONG_PAGES * PAGE_TOKENS, long[:2] * (LONG_PAGES // 2)  # full pages, so none is written
    return [
        [Chunk(prompt[:70], 0, [long], False, False), Chunk([9, 8, EOS[0]], 0, [short], True, True)],
        [Chunk([~0], 3, [short], True, False), Chunk(prompt[70:], 70, [long], True, False)],
        [Chunk([~1], PROMPT, [long], True, False), Chunk([~0], 4, [short], True, True)],
        [
            *too_many_to_split,
            Chunk([5], far, [[*repeated, 1]], True, False),
            Chunk(prompt[:20], far, [[*repeated, 2]], True, False),
        ],
    ]


def _drawing(chunk: Chunk, index: int) -> Chunk:
    return chunk if chunk.bans_eos else chunk._replace(sampling=[DRAWS[index // 2 % len(DRAWS)]])


def _every_operation(
    kernels: Kernels, model: ModelConfig, outputs: dict[str, Any]
) -> Callable[[Operations], None]:
    """A pass in which each operation has inputs of its own, so that a fault is blamed on the right one."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator)

    def matrix(values: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        return Matrix(len(values), values.shape[1], lambda first, end: values[first:end], bias)

    def weight(channels: int, width: int, bias: bool) -> Matrix:
        return matrix(random(channels, width) / width**0.5, random(channels) if bias else None)

    def norm(width: int) -> Norm:
        return Norm(1 + 0.1 * random(width), model.epsilon)

    def table(values: torch.Tensor) -> tuple[Any, torch.Tensor]:
        return kernels.pack_vocabulary(matrix(values), is_head=True), torch.zeros(values.shape[1])

    queries = model.heads * model.head_dim
    hidden, narrow, attended, qkv = (
        table(random(2 * NARROW, width)) for width in (model.hidden, NARROW, queries, model.qkv_width)
    )
    hidden_norm, narrow_norm = norm(model.hidden), norm(NARROW)
    head_norms = (norm(model.head_dim), norm(model.head_dim)) if model.head_norms else (None, None)
    out = kernels.pack(weight(model.hidden, queries, model.out_bias))
    projection = kernels.pack(weight(NARROW, model.hidden, model.qkv_bias))
    gate_up = kernels.pack_gated(*(weight(model.intermediate, NARROW, model.mlp_bias) for _ in range(2)))
    down = kernels.pack(weight(NARROW, model.intermediate, model.mlp_bias))
    # Each token's best and second-best channels are far ahead, so rounding cannot change the choice.
    head = torch.zeros(max(model.vocab, 3 * NARROW), NARROW)
    head[: 2 * NARROW] = torch.cat([torch.eye(NARROW), torch.eye(NARROW) / 2])
    # Tokens whose choice is never fed back make it all over the vocabulary.
    head[torch.linspace(len(head) - 1, 2 * NARROW, 20).long(), torch.arange(4, 24)] = 2
    choices = table(head)

    def forward(ops: Operations) -> None:
        outputs["embedding"] = ops.embed(*hidden)
        outputs["norm and matmul"] = ops.linear(ops.embed(*hidden), projection, hidden_norm)
        residual = outputs["residual"] = ops.embed(*hidden)
        ops.add_linear(residual, ops.embed(*attended), out)
        outputs["norm of the residual"] = ops.linear(residual, projection, hidden_norm)
        outputs["join"] = ops.join((residual, hidden_norm), (ops.embed(*narrow), None))
        outputs["gated matmul"] = ops.gated_linear(ops.embed(*narrow), gate_up, narrow_norm)
        outputs["MLP"] = ops.embed(*narrow)
        ops.add_linear(outputs["MLP"], outputs["gated matmul"], down)
        outputs["attention"] = ops.attention(ops.embed(*qkv), AttentionSpec(0, None, *head_norms))
        if any(model.windows):
            windowed = AttentionSpec(1, PAGE_TOKENS // 2, *head_norms)
            outputs["windowed attention"] = ops.attention(ops.embed(*qkv), windowed)
        ops.sample_linear(ops.sampled_rows(ops.embed(*choices)), choices[0], narrow_norm, EOS)

    return forward
