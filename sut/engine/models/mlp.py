"""The MLP part of a layer: dense, or a mixture of experts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from sut.engine.kernels import Experts, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import ExpertsConfig, ModelConfig, SeparateExperts
from sut.engine.weights.loader import Loader


class GatedMlp:
    def __init__(self, config: ModelConfig, loader: Loader, layer: int) -> None:
        names, prefix = config.names, config.names.layer.format(layer)
        hidden, intermediate, bias = config.hidden, config.intermediate, config.mlp_bias
        gate, up = (
            loader.matrix(prefix + name, intermediate, hidden, bias) for name in (names.gate, names.up)
        )
        down = loader.matrix(prefix + names.down, hidden, intermediate, bias)
        inputs = loader.smoothing(f"{layer} mlp", gate, up)
        gate, up, down = _smoothed([gate, up, down], inputs, loader.smoothing(f"{layer} gated", down))
        self.norm = config.norm(loader, prefix + names.mlp_norm, inputs)
        self.gate_up = loader.kernels.pack_gated(gate, up)
        self.down = loader.kernels.pack(replace(down, factor=config.residual_scale))

    def forward(self, ops: Operations, hidden: Rows) -> Rows:
        ops.add_linear(hidden, ops.gated_linear(hidden, self.gate_up, self.norm), self.down)
        return hidden


class ExpertMlp:
    def __init__(self, config: ModelConfig, experts: ExpertsConfig, loader: Loader, layer: int) -> None:
        prefix = config.names.layer.format(layer)
        router_name = prefix + experts.layouts[0].router
        router = loader.matrix(router_name, experts.count, config.hidden, experts.bias)
        gate, up, down = (f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down"))
        shared = replace(
            config, intermediate=experts.shared, names=replace(config.names, gate=gate, up=up, down=down)
        )
        self._shared = GatedMlp(shared, loader, layer) if experts.shared else None
        mlps = [_matrices(experts, config.hidden, loader, prefix, expert) for expert in range(experts.count)]
        # A shared expert reads the same norm, and gets the same scales.
        inputs = loader.smoothing(f"{layer} mlp", *(matrix for mlp in mlps for matrix in mlp[:2]))
        for expert, mlp in enumerate(mlps):
            gated = None if experts.clamp else loader.smoothing(f"{layer} expert {expert}", mlp[2])
            mlps[expert] = _smoothed(mlp, inputs, gated)
        routing = replace(experts.routing, scale=experts.routing.scale * config.residual_scale)
        bias = (
            loader.vector(f"{router_name}.e_score_correction_bias", experts.count)
            if routing.sigmoid
            else None
        )
        weights = loader.kernels.pack_experts(router.smoothed(inputs), *zip(*mlps, strict=True))
        self._experts = Experts(*weights, routing, bias, experts.clamp)
        self._norm = config.norm(loader, prefix + config.names.mlp_norm, inputs)

    def forward(self, ops: Operations, hidden: Rows) -> Rows:
        # The shared expert reads the hidden state before the others add to it.
        gated = self._shared and ops.gated_linear(hidden, self._shared.gate_up, self._norm)
        ops.add_experts(hidden, self._experts, self._norm)
        if self._shared:
            ops.add_linear(hidden, gated, self._shared.down)
        return hidden


def _smoothed(mlp: list[Matrix], inputs: torch.Tensor | None, gated: torch.Tensor | None) -> list[Matrix]:
    gate, up, down = mlp
    return [gate.smoothed(inputs), up.smoothed(inputs, gated), down.smoothed(gated)]


def _matrices(experts: ExpertsConfig, hidden: int, loader: Loader, prefix: str, expert: int) -> list[Matrix]:
    """One expert's gate, up and down."""
    names, width = experts.layouts[0], experts.intermediate
    if isinstance(names, SeparateExperts):
        sizes = {names.gate: (width, hidden), names.up: (width, hidden), names.down: (hidden, width)}
        return [loader.matrix(prefix + name.format(expert), *size) for name, size in sizes.items()]
    stored = expert, experts.bias, names.transposed, experts.mxfp4
    gate_up = loader.expert(prefix + names.gate_up, (experts.count, 2 * width, hidden), *stored)
    down = loader.expert(prefix + names.down, (experts.count, hidden, width), *stored)
    halves = np.arange(2 * width).reshape(2, width, order="F" if names.interleaved else "C")
    return [*map(gate_up.take, halves), down]
