"""Stands in for Intel's Neural Compressor. It records its calls and quantises nothing."""

import json
from pathlib import Path
from types import SimpleNamespace

from habana_frameworks import module, record


def prepare(model, config):
    assert config["mode"] == "MEASURE"
    record("prepare", dtype=model.dtype)
    model.stats_path = config["dump_stats_path"]
    return model


def finalize_calibration(model):
    record("finalize_calibration")
    Path(model.stats_path).parent.mkdir(exist_ok=True)
    Path(f"{model.stats_path}_hooks_maxabs.npz").touch()


def convert(model, config):
    assert config["mode"] == "QUANTIZE"
    record("convert", dtype=model.dtype)
    return model


__path__ = []
module("neural_compressor.torch")
module(
    "neural_compressor.torch.quantization",
    FP8Config=SimpleNamespace(from_json_file=lambda path: json.loads(Path(path).read_text())),
    prepare=prepare,
    convert=convert,
    finalize_calibration=finalize_calibration,
)
