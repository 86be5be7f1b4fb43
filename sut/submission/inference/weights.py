"""What was done to the weights: by our engines, which we describe, and by others, which we ask about."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sut.backends import SUT
from sut.backends.engine_sut import EngineSUT
from sut.backends.gaudi import GaudiSUT
from sut.engine.kernels.cpu import account
from sut.engine.kernels.formats import INTEGERS, LEAST_GROUP, mxfp4_format
from sut.engine.kernels.matrix import SMOOTHING_TOKENS
from sut.engine.models import read_config
from sut.engine.weights.compression import MXFP4, Compression, is_compressed, quant_method
from sut.model_files import ModelFiles
from sut.records.measurements import Measurements
from sut.records.result import RunResult
from sut.submission.definition import Techniques, unless_denied
from sut.submission.inference.definition import Definition
from sut.submission.precision import LIBRARIES, held_precision
from sut.submission.questions import NOT_STATED, Questions
from sut.submission.source import is_own

Facts = dict[str, Any]
_HINTS = {
    "quantisation": "how the weights were quantised or pruned, and on which calibration data; or none",
    "retraining": "how the weights were retrained; or no",
    "weight_dtype": "the precision in which the weights are held, such as bfloat16 or mxfp4",
}
_DECIDING = {"device", "dtype", "endpoint", "api_model_name", "quant_config"}  # which weights run
_VOCABULARY = (
    "The mean of their vectors is subtracted from the embedding and lm_head before they are quantised. In "
    "greedy decoding, lm_head's four highest logits are computed again from a bfloat16 copy of it, from "
    "which a tied embedding is read too."
)
_SMOOTHING = (
    "Before they are rounded, lm_head and the layers are smoothed, except pruned layers, latent attention, "
    "per-layer embeddings and the down matrices of clamped experts. Each input column of a matrix is "
    "multiplied by a scale, and that column of its activations is divided by it. Before attention's output "
    "matrix the scales have seeded random signs. Queries and keys without norms of their own are balanced in "
    "the same way. With an int8 KV cache that no layers share, each KV head's mean query is subtracted "
    "before queries are rounded, and its product with each unrounded key is added to that key's scores. The "
    f"scales and means come from the weights, and from the activations of {SMOOTHING_TOKENS} tokens that the "
    "model samples at load, from a fixed seed. lm_head's mean is that of these tokens' "
    "vectors. No calibration data is used."
)
_ELSEWHERE = " On other replicas, "
_FP8 = (
    "At load the layers' weights are rounded to FP8 (E4M3), with one scale per output channel. Activations "
    "get one scale per token, computed as they pass. The embedding and lm_head are held in bfloat16."
)
_KV_SCALES = {
    "int8": ", rotated by a Hadamard transform and with a scale for each head and token",
    "fp8": ", with a scale for each key and each value",
}


@dataclass(frozen=True)
class Weights:
    """Those of one scenario."""

    definition: Definition  # the scenario's, with the submitter's answers among its techniques
    model: ModelFiles
    own_sut: bool
    loaded_by_us: bool  # an own SUT may give its engine any name, ours included
    asked: tuple[str, ...]  # the techniques that only the submitter can know

    @classmethod
    def inquire(
        cls, whole: Definition, scenario: str, sut_class: type[SUT], model: ModelFiles, questions: Questions
    ) -> Weights:
        definition = whole.for_scenario(scenario)
        hardware, techniques, own = definition.hardware, definition.techniques, is_own(sut_class)
        served, compressed = hardware.is_served, is_compressed(model.settings)
        prepared_by_others = own or served or compressed or hardware.quant_config or techniques.pruned
        unknown = ["quantisation", "retraining"] if prepared_by_others else []
        reports_dtype = issubclass(sut_class, EngineSUT) or sut_class.dtype != SUT.dtype
        if (own and not reports_dtype) or (served and hardware.dtype.lower() == "auto"):
            unknown.append("weight_dtype")

        keys = ("per_scenario", scenario) if scenario in whole.per_scenario else ()
        deciding: tuple[object, ...] = (
            keys,
            model.name,
            whole.revision,
            model.settings,
            hardware.model_dump(include=_DECIDING),
        )
        if served and (hardware.launch or not hardware.endpoint):
            deciding += (hardware.engine, hardware.launch, hardware.engine_args)
        subject = hashlib.sha256(repr(deciding).encode()).hexdigest()[:10]
        for name in unknown:
            if getattr(techniques, name) is None:
                hint = f"in {scenario}, {_HINTS[name]}" if keys else _HINTS[name]
                answer = questions.answer((*keys, "techniques", name), hint, subject=subject)
                # What a rehearsal leaves open is no claim, so the rules have nothing to refuse in it.
                setattr(techniques, name, None if answer == NOT_STATED else unless_denied(answer))
        loaded_by_us = not served and (not own or issubclass(sut_class, EngineSUT | GaudiSUT))
        return cls(definition, model, own, loaded_by_us, tuple(unknown))

    def measurements(self, result: RunResult) -> Measurements:
        retraining = self.definition.techniques.retraining
        if not retraining and result.declarations.retraining:
            retraining = "Yes, as the SUT declares"
        return Measurements(
            input_data_types="int32",
            retraining=retraining or (NOT_STATED if self._is_open("retraining") else "No"),
            starting_weights_filename=str(result.model),
            weight_data_types=self._dtype(result),
            weight_transformations=" ".join(self._transformations(result)),
        )

    def _is_open(self, name: str) -> bool:
        return name in self.asked and getattr(self.definition.techniques, name) is None

    def _dtype(self, result: RunResult) -> str:
        held = held_precision(result, self.model.settings if self.loaded_by_us else {})
        is_unseen = self.own_sut or self.definition.hardware.is_served
        return (self.definition.techniques if is_unseen else Techniques()).precision(held)

    def _transformations(self, result: RunResult) -> Iterator[str]:
        techniques, served = self.definition.techniques, self.definition.hardware.is_served
        if served:
            names = sorted({str(server["model"]) for server in result.backend.get("servers", [])})
            yield f"A server ({result.engine}) holds the weights, as the model {', '.join(names)}."
            yield from _as_reported(result.backend.get("servers", []))
        elif self.own_sut:
            yield f"The submitter's own SUT, {result.device}, loads the weights."
        if not served and is_compressed(self.model.settings):
            scheme = f" ({result.backend['checkpoint']})" if result.backend.get("checkpoint") else ""
            yield f"The checkpoint is stored compressed, by {quant_method(self.model.settings)}{scheme}."
        if techniques.pruned or result.declarations.pruned:
            yield "The weights are pruned."
        if self.loaded_by_us:
            yield from self._at_load(result)
        if techniques.quantisation:
            yield f"The submitter states: {techniques.quantisation}"
        elif self._is_open("quantisation"):
            yield f"What else was done to the weights, and on which calibration data, is {NOT_STATED}."
        elif self.asked:
            yield "The submitter states that nothing else was done to them, and no calibration data used."

    def _at_load(self, result: RunResult) -> Iterator[str]:
        if result.engine == "native":
            yield from _native(result, self.model)
        elif settings := result.backend.get("quant_config"):
            yield f"Intel's Neural Compressor quantises from bfloat16 to FP8, with {json.dumps(settings)}."
        elif result.engine in LIBRARIES:
            if is_compressed(self.model.settings):
                yield f"{result.engine} loads it in its own way, and holds other tensors in {result.dtype}."
            else:
                yield _conversion(self.model.stored_dtype, result.dtype)


def _as_reported(servers: list[dict[str, object]]) -> Iterator[str]:
    sentences = {
        "quantisation": "It reports the quantisation {}.",
        "bits_per_weight": "Its file has {} bits a weight.",
        "kv_dtype": "It holds its KV cache in {}.",
    }
    for key, sentence in sentences.items():
        if values := sorted({str(server[key]) for server in servers if server.get(key)}):
            yield sentence.format(" and ".join(values))


def _conversion(stored: str, dtype: str | None) -> str:
    if stored == dtype:
        return f"The weights run as they are stored, in {dtype}."
    return f"At load the weights are converted from {stored} to {dtype}."


def _rounding(dtype: str, compression: str | None, replicas: list[Facts], as_floats: str) -> Iterator[str]:
    """Of the model, or of its draft. `as_floats` tells of weights that were never quantised."""
    stored, backend, isa = compression, replicas[0], str(replicas[0].get("isa"))
    if stored == MXFP4:
        yield account(mxfp4_format(dtype), isa, kept=True)
        yield "The rest of this is about the other weights."
        stored = None
    if stored and not stored == dtype == "int4":
        yield "Its values are first multiplied by their scales."
    if dtype in INTEGERS:
        if stored == dtype == "int4":
            yield account(dtype, isa, kept=True)
            yield (
                f"Matrices that the checkpoint left out, or whose groups are no multiple of {LEAST_GROUP} "
                f"columns, are quantised to int8 at load: {account('int8', isa)}"
            )
        else:
            ways = (
                account("int4_trellis" if own.get("trellis") else dtype, str(own.get("isa")))
                for own in replicas
            )
            yield f"At load the weights are quantised to {dtype}: {_ELSEWHERE.join(dict.fromkeys(ways))}"
        if backend.get("smoothed"):
            yield _SMOOTHING
        if backend.get("pruned"):
            yield account("sparse_int8", isa, kept=True)
        if dtype == "int7" and compression != MXFP4:
            yield f"The last layer's MLP or experts are int8: {account('int8', isa)}"
        if dtype != "int8":
            yield "The embedding is int8, and so is lm_head when sampling."
        yield _VOCABULARY
    elif dtype == "fp8":
        yield _FP8
        if stored == "fp8":
            yield "Matrices that the checkpoint scales by tensor or by channel keep its own values."
    else:
        yield f"They are then held in {dtype}." if stored else as_floats
    if stored:
        yield "Scales that the checkpoint has for activations or the KV cache are not used."


def _cache(facts: Facts) -> Iterator[str]:
    if cache := facts.get("kv_dtype"):
        yield f"The KV cache is held in {cache}{_KV_SCALES.get(cache, '')}."


def _draft(result: RunResult, replicas: list[Facts]) -> Iterator[str]:
    held = str(result.backend.get("draft_dtype", result.dtype))
    rounded = ", below its published precision" * result.declarations.draft_is_rounded
    own = [{"isa": each.get("isa")} | each.get("draft_weights", {}) for each in replicas]
    yield f"The draft's own weights are held in {held}{rounded}."
    yield "An embedding or lm_head that it borrows is the model's. What follows is about the draft alone."
    yield from _rounding(held, own[0].get("compression"), own, "They are not quantised.")
    if held in INTEGERS and not own[0].get("smoothed"):
        yield "It is not smoothed."
    yield from _cache(own[0])


def _native(result: RunResult, model: ModelFiles) -> Iterator[str]:
    compression, dtype, backend = Compression.of(model.settings), str(result.dtype), result.backend
    # A replica's facts are those that differ from the first's. Its processor may round otherwise.
    replicas = [backend, *(backend | each["backend"] for each in backend.get("replicas", []))]
    stored = compression.dtype if compression else None
    yield from _rounding(dtype, stored, replicas, _conversion(model.stored_dtype, dtype))
    config = read_config(model.settings)
    if config.experts:
        yield "The routers are held in float32."
    if config.experts and config.experts.shared_gate:
        yield "The shared experts' gates are held in float32."
    if config.recurrent_layers:
        yield "The delta nets' convolutions, a and b projections and states are held in float32."
    if config.layer_embedding:
        yield "The input gates of the per-layer embeddings are held in float32."
    if config.latent and dtype in INTEGERS and dtype != "int8":
        yield "The weights that expand attention's latent are int8."
    yield from _cache(backend)
    yield "Loading uses no calibration data."
    if result.declarations.speculation not in (None, "ngram") and backend.get("block_size") != 1:
        yield from _draft(result, replicas)
