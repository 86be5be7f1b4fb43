"""compressed-tensors checkpoints, with that library's own files and weights as the oracle."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qsl import InputError
from sut import StopRules
from sut.engine.hf.loader import load_model
from sut.engine.kernels.cpu import CpuKernels
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.matrix import Matrix
from sut.engine.weights.checkpoint import RandomWeights
from sut.engine.weights.compressed import CompressedTensors
from sut.engine.weights.compression import Compression
from sut.model_files import ModelFiles
from tests import gpus, packages, tiny

RULES, PROMPTS = StopRules(12), tiny.prompts(8, longest=40)
# By the library's version: each scheme, and the dtype that it runs in on the CPU.
SCHEMES = {
    "0.21.0": {"W8A8": "int8", "W4A16": "int4", "W4A16_ASYM": "int4"}
    | dict.fromkeys(["FP8", "FP8_DYNAMIC", "FP8_BLOCK"], "float32"),
    "0.13.0": dict.fromkeys(["sparse-bitmask", "sparse-24-bitmask", "FP8+sparse-24-bitmask"], "float32")
    | dict.fromkeys(["W8A8+sparse-bitmask", "W8A8+sparse-24-bitmask"], "int8"),
}
DTYPES = SCHEMES["0.21.0"] | SCHEMES["0.13.0"]
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "initializer_range": 0.05,
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.SHAPE | sizes)).save_pretrained(
        folder / "m"
    )
    for version, names in SCHEMES.items():
        library = packages.install(f"compressed-tensors=={version}", "loguru")
        script = Path(__file__).with_name("write_compressed.py")
        environment = os.environ | {"PYTHONPATH": str(library), "TORCHDYNAMO_DISABLE": "1"}
        subprocess.run([sys.executable, script, folder / "m", folder, *names], env=environment, check=True)
    return folder


def runs_sparse(two_of_four):
    kernels = CpuKernels("int8", 1)
    return kernels.expands_sparse or (two_of_four and kernels.gathers_sparse)


def opened(folder):
    files = ModelFiles(str(folder))
    return CompressedTensors(files.weight_files, Compression.of(files.settings))


@pytest.mark.slow
@pytest.mark.xdist_group("compressed")
@pytest.mark.parametrize("name", DTYPES)
def test_weights_and_tokens_are_the_librarys(written, name):
    checkpoint, plain = opened(written / name), written / f"{name}-plain"
    for key, expected in load_file(plain / "model.safetensors").items():
        read = checkpoint.reader(key, tuple(expected.shape))
        torch.testing.assert_close(
            torch.cat([read(0, 37), read(37, len(expected))]), expected, rtol=1e-6, atol=0
        )
    exact = tiny.answers(tiny.load_sut(written / name, RULES, dtype="float32", engine="native"), PROMPTS)
    assert exact == tiny.oracle_answers(plain, PROMPTS, RULES, eos_token_id=None)

    sut = tiny.load_sut(written / name, RULES)
    assert (sut.engine, sut.dtype) == ("native", DTYPES[name])
    assert "smoothed" not in sut.describe()
    assert sut.describe()["pruned"] == (name.startswith("W8A8+") and runs_sparse("24" in name))
    oracle = load_model(ModelFiles(str(plain)), "float32")
    assert tiny.agreement(oracle, PROMPTS, tiny.answers(sut, PROMPTS), RULES) > 0.85


@pytest.mark.slow
@pytest.mark.xdist_group("compressed")
@pytest.mark.parametrize("name", ["FP8", "FP8_DYNAMIC"])
def test_a_gpu_holds_the_checkpoints_own_fp8_values(written, name):
    checkpoint, weight = opened(written / name), (f"{UP}.weight", (384, 256))
    matrix = Matrix(384, 256, checkpoint.reader(*weight), quant=checkpoint.quant_params(*weight))
    packed = CudaKernels(gpus.StandIn(), "fp8").pack(matrix)
    assert torch.equal(
        packed.values.float(), load_file(written / name / "model.safetensors")[weight[0]].float()
    )


def config(weights=None, activations=None, **changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 4} | (weights or {})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    } | changes


def stored(folder, stated, **tensors):
    transformers.LlamaConfig(quantization_config=stated).save_pretrained(folder)
    save_file({f"m.{name}": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    return opened(folder)


def test_four_bit_words_are_read_from_the_lowest_bits(tmp_path):
    checkpoint = stored(
        tmp_path,
        config({"symmetric": False}),
        weight_packed=torch.tensor([[0xF0873210 - 2**32]], dtype=torch.int32),
        weight_scale=torch.tensor([[2.0, -0.5]]),
        weight_zero_point=torch.tensor([[8, 7]], dtype=torch.int32),
    )
    assert checkpoint.reader("m.weight", (1, 8))(0, 1).tolist() == [[-16, -14, -12, -10, 0, -0.5, 3.5, -4]]


def test_a_bitmask_is_filled_in_row_major_order_and_must_match_its_values(tmp_path):
    stated = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}
    masks = {
        "bitmask": torch.tensor([[0b001], [0b110]], dtype=torch.uint8),
        "row_offsets": torch.tensor([0, 1]),
    }
    read = stored(tmp_path, stated, compressed=torch.tensor([1.0, 2, 3]), **masks).reader("m.weight", (2, 3))
    assert (read(0, 2).tolist(), read(1, 2).tolist()) == ([[1, 0, 0], [0, 2, 3]], [[0, 2, 3]])
    with pytest.raises(InputError, match=r"m\.compressed does not hold"):
        stored(tmp_path, stated, compressed=torch.ones(2), **masks).reader("m.weight", (2, 3))(0, 2)


@pytest.mark.parametrize(
    ("pruning", "name", "share"),
    [
        ({"format": "dense", "global_sparsity": 0.143}, "W4A16", 0.143),
        ({"format": "dense", "global_sparsity": 19}, "W4A16", 0.19),
        ({"format": "dense", "global_sparsity": 0.25}, "W4A16", 0.25),
        ({"format": "dense", "global_sparsity": 30}, "W4A16 and pruned", 0.3),
        ({"format": "dense", "global_sparsity": 50}, "W4A16 and pruned", 0.5),
        ({"format": "sparse-24-bitmask"}, "W4A16 and pruned", 0),
    ],
)
def test_the_zeros_that_rounding_leaves_are_no_pruning(pruning, name, share):
    scheme = Compression.of({"quantization_config": config(sparsity_config=pruning)})
    assert (scheme.name, scheme.sparsity) == (name, share)


def test_int4_samples_from_an_int8_head():
    head = Matrix(64, 128, lambda first, end: torch.ones(end - first, 128))
    for greedy, forms in ((True, ["int4"]), (False, ["int4", "int8"])):
        (kernels := CpuKernels("int4", 1, greedy=greedy)).pack_vocabulary(head, is_head=True)
        assert [name.removesuffix("_trellis") for name in kernels.packed_bytes] == forms


def restated(source, folder, stated):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    settings = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        (config({"type": "float"}, {"num_bits": 4}, format="nvfp4-pack-quantized"), "W4A4 float.*nvfp4-pack"),
        (config({"num_bits": 8}), "W8A16 int"),
        (config(format="marlin-24"), "marlin-24"),
        (config(sparsity_config={"format": "marlin-24"}), "marlin-24"),
        (config({"actorder": "group"}), "actorder"),
        (config({"strategy": "tensor_group"}), "tensor_group"),
        (config(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (config(config_groups={"group_0": {"weights": {"type": "int"}}}), "malformed.*num_bits"),
    ],
)
@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_other_schemes_are_refused_by_name(tiny_llama, tmp_path, stated, named, dtype):
    with pytest.raises(InputError, match=named):
        tiny.load_sut(restated(tiny_llama, tmp_path, stated), RULES, dtype=dtype)


@pytest.mark.parametrize("stated", [None, config({"num_bits": 8}, {"num_bits": 8}, format="int-quantized")])
def test_integers_without_their_scale_are_never_taken_for_weights(tiny_llama, tmp_path, stated):
    file = restated(tiny_llama, tmp_path, stated) / "model.safetensors"
    weights = load_file(file)
    save_file(weights | {f"{UP}.weight": weights[f"{UP}.weight"].to(torch.int8)}, file)
    with pytest.raises(InputError, match=f"{UP}.* is stored as I8"):
        tiny.load_sut(tmp_path, RULES)


@pytest.mark.parametrize(("stated", "zeros"), [(0, 0.5), (0.5, 0.5), (0.75, 0.75)])
def test_random_two_of_four_weights_have_the_stated_zeros(stated, zeros):
    rows = RandomWeights(stated, two_of_four=True).reader(f"{UP}.weight", (256, 256))(0, 256)
    assert (rows == 0).float().mean() == pytest.approx(zeros, abs=0.02)
    assert rows.view(-1, 4).count_nonzero(1).max() == 2


@pytest.mark.parametrize("pruning", [{"global_sparsity": 0.5}, {"sparsity_structure": "2:4"}])
def test_random_weights_are_as_sparse_as_the_config_says(tiny_llama, tmp_path, pruning):
    if not runs_sparse("sparsity_structure" in pruning):
        pytest.skip("such weights run dense on this processor")
    stated = {"quant_method": "compressed-tensors", "sparsity_config": pruning}
    pruned, dense = (
        tiny.load_sut(folder, RULES, dtype="int8", random_weights=True).describe()
        for folder in (restated(tiny_llama, tmp_path, stated), tiny_llama)
    )
    assert (pruned["pruned"], dense["pruned"]) == (True, False)
    assert pruned["weight_bytes"] < dense["weight_bytes"]


BLOCKS = {"quant_method": "fp8", "weight_block_size": [2, 2]}
ONES = torch.ones(4, 6).to(torch.float8_e4m3fn)
POWERS = 2.0 ** torch.arange(-3, 3).view(2, 3)


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        (torch.arange(124, 130, dtype=torch.uint8).view(2, 3), POWERS),
        (POWERS.to(torch.float8_e8m0fnu), POWERS),
        (POWERS.view(2, 1, 3, 1), POWERS),
        (POWERS.tril(), POWERS.tril()),
        (torch.tensor(3.0), torch.full((2, 3), 3.0)),
    ],
    ids=["exponents in bytes", "E8M0", "ModelOpt's shape", "blocks of zeros", "one scale"],
)
def test_fp8_scales_in_each_form(tmp_path, scales, expected):
    checkpoint = stored(tmp_path, BLOCKS, weight=ONES, weight_scale_inv=scales)
    assert checkpoint.reader("m.weight", (4, 6))(0, 4).equal(expected.kron(torch.ones(2, 2)))
    assert checkpoint.quant_params("m.weight", (4, 6)).scales.all()


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"weight_scale_inv": POWERS.T.contiguous()}, "has the shape"),
        ({"weight_scale_inv": POWERS.int()}, "stored as integers"),
        ({"weight_scale_inv": POWERS / 0}, "not a number"),
        ({"weight_scale": POWERS, "weight_scale_2": torch.tensor(2.0)}, "second scale"),
        ({"weight_scale": POWERS, "pre_quant_scale": torch.ones(6)}, "second scale"),
    ],
)
def test_scales_that_would_be_misread_are_refused(tmp_path, tensors, named):
    with pytest.raises(InputError, match=named):
        stored(tmp_path, BLOCKS, weight=ONES, **tensors).reader("m.weight", (4, 6))


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize(
    ("stated", "kind", "scale"),
    [
        (None, torch.float8_e4m3fn, None),
        (None, torch.float8_e4m3fn, "weight_scale_inv"),
        (None, torch.float32, "weight_scale_inv"),
        (BLOCKS, torch.float8_e4m3fn, None),
        ({"quant_method": "unheard-of"}, torch.float8_e4m3fn, "scale_weight"),
    ],
)
def test_neither_engine_runs_weights_without_their_scales(tiny_llama, tmp_path, engine, stated, kind, scale):
    weights = load_file(file := restated(tiny_llama, tmp_path, stated) / "model.safetensors")
    weights[f"{UP}.weight"] = weights[f"{UP}.weight"].to(kind)
    save_file(weights | ({f"{UP}.{scale}": torch.full((1, 1), 2.0)} if scale else {}), file, {"format": "pt"})
    with pytest.raises(InputError, match=f"{UP}|unheard-of"):
        tiny.load_sut(tmp_path, RULES, engine=engine)


@pytest.mark.parametrize("short_block", [False, True])
def test_transformers_expands_fp8_blocks_as_we_do_or_is_refused(tiny_llama, tmp_path, short_block):
    weights = load_file(tiny_llama / "model.safetensors")
    channels, width = weights[f"{UP}.weight"].shape
    block = [channels // 2 + short_block, width]
    weights[f"{UP}.weight"] = weights[f"{UP}.weight"].to(torch.float8_e4m3fn)
    weights[f"{UP}.weight_scale_inv"] = torch.tensor([[128], [126]], dtype=torch.uint8)
    restated(tiny_llama, tmp_path, BLOCKS | {"weight_block_size": block, "scale_fmt": "ue8m0"})
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    if short_block:
        with pytest.raises(InputError, match="misplace"):
            tiny.load_sut(tmp_path, RULES, engine="transformers")
    else:
        ours, theirs = (tiny.load_sut(tmp_path, RULES, engine=name) for name in ("native", "transformers"))
        assert tiny.answers(ours, PROMPTS) == tiny.answers(theirs, PROMPTS)
        assert theirs.describe()["checkpoint"] == "fp8"


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "awq", "bits": 4},
        {"quant_algo": "NVFP4", "producer": {"name": "modelopt"}},
        {"load_in_8bit": True},
        {"group_size": 64, "bits": 4},
    ],
)
def test_random_weights_never_stand_in_dense_for_quantised_ones(tiny_llama, tmp_path, stated):
    with pytest.raises(InputError, match="would be dense"):
        tiny.load_sut(restated(tiny_llama, tmp_path, stated), RULES, random_weights=True)


def test_modelopt_is_known_by_its_algorithm():
    stated = config(quant_method=None, format=None, quant_algo="FP8", producer={"name": "modelopt"})
    assert Compression.of({"quantization_config": stated}).name == "FP8"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "int8"}, "--dtype int8 needs the native engine.*not built"),
        ({"draft": "ngram"}, "--draft needs the native engine.*not built"),
        ({"kv_dtype": "int8"}, "Drop --kv-dtype int8"),
        ({"kv_memory": 1}, "Drop --kv-memory"),
    ],
)
def test_without_the_kernels_nothing_is_replaced(tiny_llama, monkeypatch, options, named):
    monkeypatch.setattr("sut.engine.kernels.cpu.missing", lambda: "they were not built")
    with pytest.raises(InputError, match=named):
        tiny.load_sut(tiny_llama, RULES, **options)


def test_groups_that_the_int4_kernels_lack_are_not_run_as_int8(tiny_llama, tmp_path):
    with pytest.raises(InputError, match="groups of 16"):
        tiny.load_sut(restated(tiny_llama, tmp_path, config({"group_size": 16})), RULES)


def test_random_weights_take_no_draft(tiny_llama):
    with pytest.raises(InputError, match="Drop --draft or --random-weights"):
        tiny.load_sut(tiny_llama, RULES, random_weights=True, draft="ngram")
