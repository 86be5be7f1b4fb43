"""Where weights come from: safetensors files, or a random generator."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from qsl import InputError
from sut.engine.kernels.matrix import MXFP4_GROUP, PIECE_VALUES, QuantParams, StagedReader

# A weight's scale, as the libraries name it. Those of activations and of the KV cache change no weight.
WEIGHT_SCALE = re.compile(
    r"(weight_\w*scale\w*|_proj_scale\w*|scale_weight|pre_quant_scale|\.scales?|\.SCB)$"
)
_LAYER_MATRIX = re.compile(r"_proj|\.w[123]\.")  # the second is Mixtral's experts

Mxfp4Reader = Callable[[int, int], tuple[torch.Tensor, torch.Tensor]]


class Checkpoint(Protocol):
    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        """Reads float32 channels [first, end) of a tensor that must have this shape."""

    def expert_reader(
        self, name: str, shape: tuple[int, int, int], expert: int, transposed: bool
    ) -> Callable[[int, int], torch.Tensor]:
        """As `reader`, for one expert of [expert, channel, column], which may be stored transposed."""

    def mxfp4_reader(self, name: str, shape: tuple[int, int, int], expert: int) -> Mxfp4Reader:
        """The same for Matrix.read_mxfp4."""

    def quant_params(self, name: str, shape: tuple[int, ...]) -> QuantParams | None:
        return None

    def names(self) -> Collection[str]:
        """Of the tensors that are stored."""
        return ()


class Safetensors(Checkpoint):
    FLOATS = ("F64", "F32", "F16", "BF16")

    def __init__(self, files: Sequence[Path]) -> None:
        self._folder = files[0].parent
        self._tensors: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        self._asked: set[str] = set()
        for path in files:
            self._list(path)

    def _list(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    self._tensors[name] = path, tuple(tensor.get_shape()), tensor.get_dtype()
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from error

    def _slice(self, name: str, index: tuple[Any, ...]) -> torch.Tensor:
        # Mapped anew for each piece, or the whole file would come to count as this process's memory.
        with safe_open(self._tensors[name][0], "pt") as file:
            return file.get_slice(name)[index]

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        channels = self._slicer(name, shape, self.FLOATS)
        self._refuse_scale(name)
        return self._floats(name, channels)

    def expert_reader(
        self, name: str, shape: tuple[int, int, int], expert: int, transposed: bool
    ) -> Callable[[int, int], torch.Tensor]:
        count, channels, width = shape
        self._refuse_scale(name)
        if transposed:
            columns = self._slicer(name, (count, width, channels), self.FLOATS, expert, slice(None))
            return self._floats(name, lambda first, end: columns(first, end).T.contiguous())
        return self._floats(name, self._slicer(name, shape, self.FLOATS, expert))

    def mxfp4_reader(self, name: str, shape: tuple[int, int, int], expert: int) -> Mxfp4Reader:
        groups = (*shape[:2], shape[2] // MXFP4_GROUP)
        pairs = self._slicer(f"{name}_blocks", (*groups, MXFP4_GROUP // 2), ("U8",), expert)
        exponents = self._slicer(f"{name}_scales", groups, ("U8",), expert)
        return lambda first, end: (pairs(first, end).flatten(1), exponents(first, end))

    def names(self) -> Collection[str]:
        return self._tensors

    def unread(self) -> list[str]:
        return sorted(self._tensors.keys() - self._asked)

    def integers(self, name: str, count: int) -> list[int]:
        return self._slicer(name, (count,), ("I64", "I32"))(0, count).tolist()

    def require_scales(self) -> None:
        """For a library that would cast 8-bit values to floats, and take them for the weights."""
        scaled = {name.rpartition(".")[0] for name in self._tensors if WEIGHT_SCALE.search(name)}
        for name, (path, _, kind) in self._tensors.items():
            if kind.startswith(("F8_", "I8")) and name.endswith(".weight") and name[:-7] not in scaled:
                raise InputError(f"{name} in {path} is stored as {kind}, and has no scale.")

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name)[1]

    def _refuse_scale(self, name: str) -> None:
        for scale in (f"{name}_scale", f"{name}_scale_inv"):
            if scale in self._tensors:
                raise InputError(f"{self._folder} holds {scale}, which config.json does not account for.")

    def _find(self, name: str) -> tuple[Path, tuple[int, ...], str]:
        if name not in self._tensors:
            raise InputError(f"The checkpoint in {self._folder} lacks the weight {name}.")
        return self._tensors[name]

    def _whole(self, name: str) -> torch.Tensor:
        with safe_open(self._find(name)[0], "pt") as file:
            return file.get_tensor(name).clone()

    def _slicer(
        self, name: str, shape: tuple[int, ...] | None, types: tuple[str, ...], *outer: Any
    ) -> Callable[[int, int], torch.Tensor]:
        """Gives channels [first, end) as they are stored. `outer` indexes any dimensions before theirs."""
        path, stored, kind = self._find(name)
        if shape not in (None, stored):
            raise InputError(f"{name} in {path} has the shape {stored}, but config.json implies {shape}.")
        if kind not in types:
            raise InputError(f"{name} in {path} is stored as {kind}, which config.json does not account for.")
        self._asked.add(name)
        return lambda first, end: self._slice(name, (*outer, slice(first, end)))

    def _floats(self, name: str, stored: Callable[[int, int], torch.Tensor]) -> StagedReader:
        return StagedReader(stored, self._origin(name), self._find(name)[2] == "BF16")

    def _origin(self, name: str) -> str:
        return f"{name} in {self._folder}"


class TorchFiles(Safetensors):
    """pytorch_model.bin, as EAGLE's authors publish their heads. Opening it runs none of its code."""

    _TYPES = ("F32", "F16", "BF16", "I64"), (torch.float32, torch.float16, torch.bfloat16, torch.int64)

    def __init__(self, files: Sequence[Path]) -> None:
        self._mapped: dict[str, torch.Tensor] = {}
        super().__init__(files)

    def _list(self, path: Path) -> None:
        kinds = {dtype: kind for kind, dtype in zip(*self._TYPES, strict=True)}
        try:
            for name, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items():
                self._mapped[name] = tensor.detach()
                self._tensors[name] = path, tuple(tensor.shape), kinds.get(tensor.dtype, str(tensor.dtype))
        except Exception as error:  # unpickling has no error of its own
            raise InputError(f"{path} is damaged, or holds more than tensors by name.") from error

    def _slice(self, name: str, index: tuple[Any, ...]) -> torch.Tensor:
        return self._mapped[name][index]


class RandomWeights(Checkpoint):
    """Weights of any shape, the same on every run. Speed depends only on the zeros in the layers."""

    _EXPONENT = 120  # makes MXFP4 values about as large as the others
    _INT4_SCALE = 2**-7  # and this does so for 4-bit integers

    def __init__(self, sparsity: float = 0, two_of_four: bool = False, int4_group: int | None = None) -> None:
        """With `int4_group`, the layers are stored as 4-bit integers, as Compression describes them."""
        self._int4_group = int4_group
        # Drawing billions of numbers would take minutes, so pieces are windows on one pool.
        self._pool = torch.randn(4 * PIECE_VALUES, generator=torch.Generator().manual_seed(0)) * 0.02
        self._pruned, self._alignment = self._pool, 4 if two_of_four else 1
        if two_of_four:
            fours = self._pool.view(-1, 4)
            self._pruned = fours.scatter(1, fours.abs().argsort()[:, :2], 0).flatten()
        if sparsity > (0.5 if two_of_four else 0):
            self._pruned = self._pruned * (self._pool.abs() > self._pool.abs().quantile(min(sparsity, 1)))
        if int4_group is not None:
            self._pruned = (self._pruned / self._INT4_SCALE).round().clamp(-8, 7) * self._INT4_SCALE

    def quant_params(self, name: str, shape: tuple[int, ...]) -> QuantParams | None:
        if self._int4_group is None or not _LAYER_MATRIX.search(name):
            return None
        group = self._int4_group or shape[1]
        zeros = torch.zeros(shape[0], -(-shape[1] // group))
        return QuantParams("int4", group, zeros + self._INT4_SCALE, zeros)

    def reader(self, name: str, shape: tuple[int, ...]) -> Callable[[int, int], torch.Tensor]:
        def read(first: int, end: int) -> torch.Tensor:
            if len(shape) == 1:
                return torch.full((end - first,), 0.0 if name.endswith("bias") else 1.0)
            count = (end - first) * math.prod(shape[1:])
            pool = self._pruned if _LAYER_MATRIX.search(name) else self._pool
            return self._window(pool, f"{name} {first}", count).view(-1, *shape[1:])

        return read

    def expert_reader(
        self, name: str, shape: tuple[int, int, int], expert: int, transposed: bool
    ) -> Callable[[int, int], torch.Tensor]:
        return self.reader(f"{name}.{expert}_proj.weight", shape[1:])

    def mxfp4_reader(self, name: str, shape: tuple[int, int, int], expert: int) -> Mxfp4Reader:
        def read(first: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
            channels, width = end - first, shape[2]
            pairs = self._window(self._pairs, f"{name} {expert} {first}", channels * width // 2)
            exponents = torch.full((channels, width // MXFP4_GROUP), self._EXPONENT, dtype=torch.uint8)
            return pairs.view(channels, -1), exponents

        return read

    @cached_property
    def _pairs(self) -> torch.Tensor:
        return torch.randint(
            256, self._pool.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
        )

    def _window(self, pool: torch.Tensor, key: str, count: int) -> torch.Tensor:
        if count >= len(pool):
            return pool.repeat(count // len(pool) + 1)[:count]
        start = zlib.crc32(key.encode()) % (len(pool) - count)
        start -= start % self._alignment
        return pool[start : start + count]
