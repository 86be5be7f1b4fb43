"""How a part of a layer adds its result to the hidden state."""

from __future__ import annotations

from dataclasses import replace

from sut.engine.kernels import Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import ModelConfig
from sut.engine.weights.loader import Loader


class Output:
    """A part's last matmul, and the norm that follows it in a model with `post_norms`."""

    def __init__(
        self, config: ModelConfig, loader: Loader, layer: int, matrix: Matrix, norm: str, last: bool = False
    ) -> None:
        """The `last` part of a layer applies the layer's scalar."""
        prefix, scaled = config.names.layer.format(layer), last and config.layer_scalars
        self.weight = loader.kernels.pack(replace(matrix, factor=config.residual_scale))
        self._scalar = float(loader.vector(prefix + "layer_scalar", 1)) if scaled else 1
        self._norm = config.norm(loader, prefix + norm) if config.post_norms else None

    def forward(self, ops: Operations, hidden: Rows, rows: Rows) -> None:
        if self._norm:
            self.add_result(ops, hidden, ops.linear(rows, self.weight, None))
        else:
            ops.add_linear(hidden, rows, self.weight)

    def add_result(self, ops: Operations, hidden: Rows, result: Rows) -> None:
        assert self._norm
        ops.add_normed(hidden, result, self._norm._replace(gain=self._norm.gain * self._scalar), self._scalar)
