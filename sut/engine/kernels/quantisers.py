"""What each precision leaves of a matrix's values, in plain PyTorch."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from sut.engine.kernels.formats import MOST_ROTATION, ROTATION, Packing

# int4's are those of its activations, each of which must add up with a weight within a byte.
MOST_STEPS = {"int8": 127, "int7": 63, "int4": 119}


def rotate(values: Tensor) -> Tensor:
    """An orthogonal Hadamard transform of each span of columns, padded with zeros. Its own inverse."""
    rest, spans = functional.pad(values, (0, -values.shape[-1] % ROTATION)), []
    while width := rest.shape[-1]:
        size = min(MOST_ROTATION, 1 << (width.bit_length() - 1))
        spans.append(rest[..., :size] @ _hadamard(size) / math.sqrt(size))
        rest = rest[..., size:]
    return torch.cat(spans, -1)


@cache
def _hadamard(size: int) -> Tensor:
    return (
        torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2))
        if size > 1
        else torch.ones(1, 1)
    )


def rounded(values: Tensor, dtype: str) -> Tensor:
    """What is left of each row once it is stored in `dtype`."""
    if dtype == "fp8":
        scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
        return (values / scale).to(torch.float8_e4m3fn).float() * scale
    if dtype not in MOST_STEPS:
        return values.to(getattr(torch, dtype)).float()
    return rotate(to_int8(rotate(values), MOST_STEPS[dtype]))[..., : values.shape[-1]]


def in_groups(values: Tensor, form: Packing, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `rounding` to each group of columns, where the format has them: rotated or not."""
    padded = rotate(values) if form.rotated else functional.pad(values, (0, -values.shape[-1] % ROTATION))
    result = rounding(padded.unflatten(-1, (-1, form.group))).flatten(-2)
    return (rotate(result) if form.rotated else result)[..., : values.shape[-1]]


def to_int8(values: Tensor, steps: int = 127) -> Tensor:
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / steps
    return (values / scale).round() * scale


def group_for_short_sums(values: Tensor) -> Tensor:
    """int8, with fewer steps where a strand's products with int4 weights could overflow 16 bits."""
    count, largest = values.shape[-1], values.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    strand = (values / largest).abs().unflatten(-1, (-1, 2, 2)).sum((-3, -1)).amax(-1, keepdim=True)
    scale = largest * (strand / (4095 - count // 4) * (count > 64)).clamp(min=1 / MOST_STEPS["int4"])
    return (values / scale).round() * scale


def strands(values: Tensor) -> Tensor:
    """Rotated rows as [block, word, strand, column]. short_sums.inl has the reasons and the lengths."""
    return rotate(values).unflatten(-1, (-1, 8, 2, 2))


def weights_in_strands(values: Tensor, dtype: str) -> Tensor:
    parts, row = strands(values), (-4, -3, -2, -1)
    longest = parts.norm(dim=(-3, -1), keepdim=True).amax(row, keepdim=True)
    least = longest / {"int8": 200, "int7": 124}[dtype]
    scale = torch.maximum(parts.abs().amax(row, keepdim=True) / MOST_STEPS[dtype], least).clamp(min=1e-30)
    return rotate(((parts / scale).round() * scale).flatten(-4))[..., : values.shape[-1]]


def inputs_in_strands(values: Tensor) -> Tensor:
    parts, strand = strands(values), (-3, -1)
    most_steps = 2**20 // (32 * parts.shape[-4]) * 0.999 * 160 / 4
    unit = parts.abs().amax((-4, -3, -2, -1), keepdim=True).clamp(min=1e-20) / most_steps
    parts = parts / unit
    pairs = torch.maximum(parts.abs(), parts.sum(-1, keepdim=True).abs()).amax(strand, keepdim=True)
    factors = (torch.maximum(parts.norm(dim=strand, keepdim=True) / 160, pairs / 126.9) + 0.501).round()
    return rotate(((parts / factors).round() * factors * unit).flatten(-4))[..., : values.shape[-1]]


def to_int4(values: Tensor) -> Tensor:
    """Steps from -8 to 7, with the largest magnitude at the lower end and the scale of least error."""
    largest = values.abs().amax(-1, keepdim=True)
    signed = largest.clamp(min=1e-30) * torch.where(values.amax(-1, keepdim=True) == largest, -1, 1)
    scales = torch.stack([signed * twentieths / 160 for twentieths in range(23, 13, -1)])
    tries = (values / scales).clamp(-8, 7).round() * scales
    best = (tries - values).square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    return tries.take_along_dim(best, 0)[0]


def to_trellis(values: Tensor) -> Tensor:
    """int4 as cpu/isa/x86/trellis.inl defines it. Every fourth column forms a chain, with states 2 c + c1."""
    upper = torch.tensor([1, 3, 5, 7, 9, 12, 14, 17, 19, 22, 25, 29, 33, 39, 47, 59])
    levels, state, rows = torch.cat([-upper.flip(0), upper]).view(8, 4), torch.arange(4), rotate(values)
    largest = rows.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    size = (rows / largest).square().mean(-1, keepdim=True).sqrt()
    eighths = (rows * (8 * (19 / size).clamp(max=80) / largest)).round().unflatten(-1, (-1, 4, 1))
    errors, steps = torch.tensor([0, *3 * [math.inf]]).double().expand(len(rows), 4, 4), []
    for four in eighths.unbind(1):
        nearest = levels[(four[..., None] > 4 * (levels[1:] + levels[:-1]).T).sum(-1), state]
        squares = (four - 8 * nearest).square()
        ways = [errors[..., state % 2 * 2 + c2] + squares[..., state ^ 2 * c2] for c2 in (0, 1)]
        errors, c2 = torch.stack(ways).min(0)
        steps.append((nearest.gather(-1, state ^ 2 * c2), state % 2 * 2 + c2))
    at, chosen = errors.argmin(-1, keepdim=True), []
    for level, before in reversed(steps):
        chosen.append(level.gather(-1, at)[..., 0])
        at = before.gather(-1, at)
    held = torch.cat(chosen[::-1], -1).float()
    scales = largest * size / held.square().mean(-1, keepdim=True).sqrt()
    return rotate(held * scales)[..., : values.shape[-1]]
