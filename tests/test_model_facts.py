"""A checkpoint's precision, context and EOS, wherever it states them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from sut.model_files import ModelFiles
from sut.model_files.facts import types_on_hub
from tests import tiny


def changed(folder, file="config.json", **changes):
    settings = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(
        json.dumps({key: value for key, value in settings.items() if value is not ...})
    )
    return ModelFiles(str(folder))


@pytest.mark.parametrize("form", ["whole", "shards", "pickled"])
def test_a_config_without_a_dtype_takes_that_of_the_weights(tmp_path, form):
    tiny.save_model(tmp_path, "llama3", torch.bfloat16, max_shard_size="100KB" if form == "shards" else "1GB")
    if form == "pickled":
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    assert changed(tmp_path, dtype=..., torch_dtype=...).stored_dtype == "bfloat16"
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto").dtype == torch.bfloat16


def test_the_hub_tells_the_dtype_of_weights_that_are_not_downloaded(smol):
    assert types_on_hub(smol.name, "model.safetensors", smol.revision)["model.norm.weight"] == "BF16"


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"torch_dtype": "half"}, "float16"),
        ({"dtype": "float64"}, "float32"),
        ({"dtype": None, "text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ({}, "float32"),
    ],
)
def test_the_dtype_in_a_bare_config(tmp_path, settings, dtype):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert ModelFiles(str(tmp_path)).stored_dtype == dtype


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"type": "linear", "factor": 2}, 128),
        ({"type": "dynamic", "factor": 2.0}, 128),
        ({"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8}, 64),
        (None, 64),
    ],
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_scaling_stretches_the_context(tmp_path, key, rope, context):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 64, key: rope}))
    assert ModelFiles(str(tmp_path)).context == context


@pytest.mark.parametrize(
    "stated",
    [
        {"eos_token": "w30"},
        {"eos_token": {"__type": "AddedToken", "content": "w30"}},
        {"eos_token": "w30", "added_tokens_decoder": {"30": {"content": "w30"}}},
    ],
)
def test_an_eos_that_only_the_tokenizer_names(tiny_llama, tmp_path, stated):
    files = changed(shutil.copytree(tiny_llama, tmp_path / "model"), "tokenizer_config.json", **stated)
    assert files.eos == {*tiny.EOS, 30}
    assert "tokenizer" not in vars(files)
    assert files.tokenizer.eos_token_id == 30


def test_an_eos_beside_the_text_config(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}')
    assert ModelFiles(str(tmp_path)).eos == {1, 106}
