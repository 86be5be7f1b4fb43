import importlib.util
import json

import numpy as np
import pytest

from sut import InputError, RunOptions, Setup, StopRules, check
from sut.backends import find_sut
from sut.backends.gaudi.quant_config import QuantConfig
from sut.model_files import ModelFiles
from tests import tiny

MEASURE, QUANTIZE = ({"mode": mode, "dump_stats_path": "./stats/measure"} for mode in ("MEASURE", "QUANTIZE"))


def load(model, **options):
    find_sut("hpu")[1](
        Setup(
            options=RunOptions(**options),
            model=ModelFiles(str(model)),
            rules=StopRules(8),
            prompt_lengths=np.array([9]),
        )
    ).load()


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        ({"dtype": "int8"}, {}, "not int8"),
        ({"dtype": "fp8"}, {}, "needs a --quant-config"),
        ({"engine": "native"}, {}, "Drop --engine native"),
        ({"tensor_parallel": 4}, {}, "2 KV heads"),
        ({"tensor_parallel": 2}, {"HABANA_VISIBLE_MODULES": "3"}, "HABANA_VISIBLE_MODULES lists 1"),
        ({}, {"QUANT_CONFIG": "quant.json"}, "Give that file as --quant-config"),
        ({"quant_config": "absent.json"}, {}, "absent.json cannot be read"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(tiny_llama, monkeypatch, options, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        load(tiny_llama, **options)


@pytest.mark.parametrize(
    ("family", "message"), [("llama-linear-biased", "linear RoPE"), ("qwen2", "window of 20 tokens")]
)
def test_models_that_optimum_habana_gets_wrong_are_refused(tmp_path, family, message):
    tiny.CONFIGS[family]().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.skipif(bool(importlib.util.find_spec("habana_frameworks")), reason="Intel's software is here")
def test_missing_software_is_named(tiny_llama, tiny_dataset):
    with pytest.raises(InputError, match=r"needs habana_frameworks.*Intel's Gaudi software"):
        load(tiny_llama)
    with pytest.raises(InputError, match="needs habana_frameworks"):
        check(RunOptions(device="hpu", model=tiny_llama, dataset=tiny_dataset))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ([], {}, "must be an object"),
        ({"mode": "quantize"}, {}, '"MEASURE" or "QUANTIZE"'),
        (MEASURE, {}, "Add --samples"),
        (MEASURE, {"samples": 4, "replicas": 2}, "write over each other"),
        (MEASURE, {"samples": 4, "dtype": "fp8"}, "runs in bfloat16"),
        (QUANTIZE, {"dtype": "bfloat16"}, "runs in fp8"),
        (QUANTIZE, {}, r"stats/measure_hooks_\*, and there are none"),
        (QUANTIZE | {"scale_method": "unit_scale"}, {}, None),
    ],
)
def test_a_quant_config_is_checked_before_loading(tmp_path, monkeypatch, settings, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quant.json").write_text(json.dumps(settings))
    options = RunOptions(quant_config="quant.json", **options)
    if message is None:
        assert QuantConfig.of(options).settings == settings
    else:
        with pytest.raises(InputError, match=message):
            QuantConfig.of(options)
