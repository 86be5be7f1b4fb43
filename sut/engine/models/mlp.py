"""The MLP part of a layer: dense, or a mixture of experts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from sut.engine.kernels import Experts, Norm, Operations, Rows
from sut.engine.kernels.matrix import Matrix
from sut.engine.models.config import ExpertsConfig, ModelConfig, SeparateExperts
from sut.engine.models.output import Output
from sut.engine.weights.loader import Loader

BESIDE_NORM = "pre_feedforward_layernorm_2"  # of experts that stand beside an MLP


class GatedMlp:
    def __init__(self, config: ModelConfig, loader: Loader, layer: int) -> None:
        names, prefix = config.names, config.names.layer.format(layer)
        hidden, intermediate, bias = config.hidden, config.intermediate, config.mlp_bias
        both = [prefix + names.gate, prefix + names.up]
        gate, up = loader.matrices(both, [intermediate] * 2, hidden, bias, config.fused)
        down = loader.matrix(prefix + names.down, hidden, intermediate, bias)
        inputs = loader.smoothing(f"{layer} mlp", gate, up)
        gated = loader.smoothing(f"{layer} gated", down)
        gate, up, down = _to_pack([gate, up, down], inputs, gated, layer == config.layers - 1)
        self._norm = config.norm(loader, prefix + names.mlp_norm, inputs)
        self._gate_up, self._gelu = loader.kernels.pack_gated(gate, up), config.gelu
        self.down = Output(
            config, loader, layer, down, "post_feedforward_layernorm", not config.layer_embedding
        )

    def gated(self, ops: Operations, hidden: Rows) -> Rows:
        return ops.gated_linear(hidden, self._gate_up, self._norm, self._gelu)

    def forward(self, ops: Operations, hidden: Rows) -> Rows:
        self.down.forward(ops, hidden, self.gated(ops, hidden))
        return hidden


class ExpertMlp:
    def __init__(self, config: ModelConfig, experts: ExpertsConfig, loader: Loader, layer: int) -> None:
        prefix = config.names.layer.format(layer)
        router_name = prefix + experts.layouts[0].router
        router = loader.matrix(router_name, experts.count, config.hidden, experts.bias)
        gate, up, down = (f"{experts.shared_name}.{name}_proj" for name in ("gate", "up", "down"))
        shared = replace(
            config, intermediate=experts.shared, names=replace(config.names, gate=gate, up=up, down=down)
        )
        self._shared = GatedMlp(shared, loader, layer) if experts.shared else None
        mlps = [_matrices(experts, config.hidden, loader, prefix, expert) for expert in range(experts.count)]
        # A shared expert reads the same norm, and gets the same scales.
        site = f"{layer} {'experts' if experts.beside_mlp else 'mlp'}"
        inputs = loader.smoothing(site, *(matrix for mlp in mlps for matrix in mlp[:2]))
        for expert, mlp in enumerate(mlps):
            gated = None if experts.clamp else loader.smoothing(f"{layer} expert {expert}", mlp[2])
            mlps[expert] = _to_pack(mlp, inputs, gated, layer == config.layers - 1)
        routing = replace(experts.routing, scale=experts.routing.scale * config.residual_scale)
        bias = (
            loader.vector(f"{router_name}.e_score_correction_bias", experts.count)
            if routing.sigmoid
            else None
        )
        router_norm, norm = None, config.names.mlp_norm
        if experts.beside_mlp:
            gain = loader.vector(prefix + "router.scale", config.hidden) * config.hidden**-0.5
            router_norm, norm = Norm(gain, config.epsilon), BESIDE_NORM
            factors = loader.vector(prefix + "router.per_expert_scale", experts.count).tolist()
            for mlp, factor in zip(mlps, factors, strict=True):
                mlp[2] = replace(mlp[2], factor=factor)
        router = router if router_norm else router.smoothed(inputs)
        weights = loader.kernels.pack_experts(router, *zip(*mlps, strict=True))
        self._shared_gate = None
        if experts.shared_gate:
            weigher = loader.matrix(f"{prefix}{experts.shared_name}_gate", 1, config.hidden)
            self._shared_gate = loader.kernels.pack_exact(weigher.smoothed(inputs))
        self._experts = Experts(
            *weights, routing, bias, experts.clamp, config.gelu, router_norm, experts.beside_mlp
        )
        self._norm = config.norm(loader, prefix + norm, inputs)

    def forward(self, ops: Operations, hidden: Rows) -> Rows:
        # The shared expert reads the hidden state before the others add to it.
        gated = self._shared and self._shared.gated(ops, hidden)
        if self._shared_gate is not None:
            ops.sigmoid_gate(gated, ops.linear(hidden, self._shared_gate, self._norm))
        hidden = ops.add_experts(hidden, self._experts, self._norm)
        if self._shared:
            self._shared.down.forward(ops, hidden, gated)
        return hidden


class MlpWithExperts:
    """Gemma 4's two side by side. Each one's result has a norm, and so has their sum."""

    def __init__(self, config: ModelConfig, experts: ExpertsConfig, loader: Loader, layer: int) -> None:
        self._dense, self._experts = (
            GatedMlp(config, loader, layer),
            ExpertMlp(config, experts, loader, layer),
        )
        name = config.names.layer.format(layer) + "post_feedforward_layernorm"
        self._norms = config.norm(loader, f"{name}_1"), config.norm(loader, f"{name}_2")

    def forward(self, ops: Operations, hidden: Rows) -> Rows:
        total = ops.linear(self._dense.gated(ops, hidden), self._dense.down.weight, None)
        ops.add_normed(total, total, self._norms[0], kept=0)
        ops.add_normed(total, self._experts.forward(ops, hidden), self._norms[1])
        self._dense.down.add_result(ops, hidden, total)
        return hidden


def _to_pack(
    mlp: list[Matrix], inputs: torch.Tensor | None, gated: torch.Tensor | None, last: bool
) -> list[Matrix]:
    """The `last` MLP's rounding does the most harm. It costs the least time too, since prompts skip it."""
    gate, up, down = (replace(matrix, sensitive=last) for matrix in mlp)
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
