"""CudaSUT from load to tokens: on the GPU if there is one, and otherwise through Triton's interpreter."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from qsl import InputError
from sut import FidelityOptions, RunOptions, Setup, StopRules
from sut.backends import CpuSUT, CudaSUT, cuda, find_sut
from sut.engine.devices import cuda as device
from sut.engine.devices import cuda_check as check
from sut.engine.hf import placement
from sut.engine.hf.engine import TransformersEngine
from sut.engine.hf.loader import load_model
from sut.engine.kernels import StepOutput
from sut.engine.kernels.cuda.graphs import CudaPass
from sut.model_files import ModelFiles
from sut.request import Decoding, Inbox, Request
from tests import drafts, gpus, heads, tiny
from tests.engine.engines import built, served

gpu, always_draft = gpus.gpu, drafts.always_draft
slow = pytest.mark.slow
RULES = StopRules(6, 2, frozenset(tiny.EOS))
PROMPTS = tiny.prompts(3, longest=70)
# As little as the interpreter can be given, in sizes that FP8 can multiply.
LEAN = tiny.SHAPE | {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
LEAN |= {"num_attention_heads": 2, "num_key_value_heads": 1}
LEAN_PAGE_BYTES = 2 * 2 * 64 * 32 * 4


@pytest.fixture
def lean(tmp_path):
    torch.manual_seed(0)
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**LEAN)).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def load(gpu, monkeypatch):
    monkeypatch.setattr(CudaSUT, "_open_gpu", staticmethod(lambda device: gpu))
    monkeypatch.setattr(device, "STEP_TOKENS", 48)  # short prompts then take several steps
    if not gpus.REAL:  # it has tests of its own, and takes the interpreter seconds
        monkeypatch.setattr(check, "check", lambda kernels, shape: {})

    def load(model, rules=RULES, longest=70, kind=RunOptions, **options):
        setup = Setup(
            options=kind(**options),
            model=ModelFiles(str(model)),
            rules=rules,
            prompt_lengths=np.array([longest]),
            watcher=tiny.Notices(),
        )
        sut = CudaSUT(setup)
        sut.load()
        return sut

    return load


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=slow) for name in ("llama-linear-biased", "qwen3")] + ["qwen2", "gpt2"],
)
def test_float32_tokens_equal_transformers(load, family, tmp_path):
    sut = load(tiny.save_model(tmp_path, family))
    assert sut.engine == ("transformers" if family == "gpt2" else "native")
    assert tiny.answers(sut, PROMPTS) == tiny.oracle_answers(tmp_path, PROMPTS, RULES)


@slow
def test_sequences_share_pages_of_the_prefix_cache(load, lean):
    """Three at once hold the same two pages, through which the penalty reads the prompt too."""
    rules = StopRules(3, decoding=Decoding(repetition_penalty=1.7))
    prompts = [[*tiny.prompts(2, 130)[1], last] for last in (20, 21, 22)]
    sut = load(lean, rules, 131, prefix_cache=True, kv_memory=9.5 * LEAN_PAGE_BYTES / 2**30)
    requests = [Request(row, np.array(prompt), rules) for row, prompt in enumerate(prompts)]
    sut.serve(Inbox.holding(requests))
    assert [each.cached_tokens for each in requests] == [0, 128, 128]
    assert [each.output for each in requests] == tiny.oracle_answers(
        lean, prompts, rules, repetition_penalty=1.7
    )


def test_an_eos_is_seen_a_step_late_and_a_full_cache_preempts(load, gpu, lean, monkeypatch):
    gpu.processors = 1  # contexts are then split only when few sequences are left
    prompts = [prompt[:length] for prompt, length in zip(tiny.prompts(5)[1:], (61, 62, 9, 5), strict=True)]
    free = tiny.answers(tiny.load_sut(lean, StopRules(8), engine="transformers"), prompts)
    rules = StopRules(8, 2, frozenset([free[1][0], free[2][2], free[3][3]]))  # the first is banned there
    expected = tiny.answers(tiny.load_sut(lean, rules, engine="transformers"), prompts)
    engine = built(lean, rules, 70, device.Cuda(gpu), kv_memory=3.5 * LEAN_PAGE_BYTES / 2**30)
    chunks, launch = [], CudaPass.__call__
    monkeypatch.setattr(CudaPass, "__call__", lambda self, new: chunks.extend(new) or launch(self, new))
    assert served(engine, prompts) == expected
    assert expected[1][0] != free[1][0]
    early = sum(len(output) < 8 for output in expected)
    assert 0 < sum(chunk.samples for chunk in chunks) - sum(map(len, expected)) <= early
    assert all(chunk.tokens[0] < 0 for chunk in chunks if chunk.start > 62 and len(chunk.tokens) == 1)
    assert engine.describe()["preemptions"] > 0
    assert engine.scheduler.cache.pools[0].free == 3


def test_steps_overlap_while_sampling_and_the_penalty_sees_tokens_that_the_host_has_not(
    load, lean, monkeypatch
):
    rules = StopRules(5, decoding=Decoding(temperature=0.4, top_k=9, top_p=0.9, repetition_penalty=30))
    prompts, events, launch = [[20, 21, 22], [23]], [], CudaPass.__call__

    def read(tokens):
        events.append("read")
        yield from tokens

    def launched(self, chunks):
        events.append("launch")
        return StepOutput(read(launch(self, chunks).tokens))

    sut = load(lean, rules)
    monkeypatch.setattr(CudaPass, "__call__", launched)
    assert tiny.answers(sut, prompts) == tiny.answers(
        tiny.load_sut(lean, rules, engine="transformers"), prompts
    )
    assert events == ["launch", *4 * ["launch", "read"], "read"]


@slow
def test_predicted_logits_are_those_of_transformers(load, lean):
    sut, (answer, prompt) = load(lean, kind=FidelityOptions), tiny.prompts(2, longest=20)
    answer += prompt[:5]
    found = np.concatenate([step.logits for step in sut.predict(prompt, answer)])
    expected = tiny.oracle_logits(load_model(sut.setup.model, "float32"), prompt, answer)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@slow
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "switches", "least"),
    [
        ("float16", "auto", [], 0.95),
        ("bfloat16", "auto", [], 0.85),
        ("fp8", "fp8", [], 0.55),
        ("fp8", "fp8", ["late_scales", "transposed_values"], 0.55),
    ],
)
def test_lower_precisions_mostly_agree_with_float32(
    load, gpu, tmp_path, monkeypatch, dtype, kv_dtype, switches, least
):
    """A random model's logits are nearly level, so it agrees less than a trained one. Chance is 0.5%."""
    gpus.needs(gpu, dtype)
    monkeypatch.setenv("SUT_CUDA_SWITCHES", ",".join(switches))
    model = tiny.save_model(tmp_path, transformers.LlamaConfig(**LEAN))
    sut, prompts = load(model, StopRules(8), dtype=dtype, kv_dtype=kv_dtype), tiny.prompts(6, longest=20)
    assert sut.describe()["switches"] == switches
    outputs = tiny.answers(sut, prompts)
    assert tiny.agreement(load_model(sut.setup.model, "float32"), prompts, outputs, sut.setup.rules) >= least


@slow
@pytest.mark.parametrize("decoding", [Decoding(), Decoding(temperature=0.5, repetition_penalty=1.2)])
@pytest.mark.parametrize("kind", ["ngram", "dflash", "model"])
def test_speculation_and_sampling_give_the_cpus_tokens_and_rounds(
    load, tmp_path, always_draft, kind, decoding
):
    target, draft = drafts.save_pair(tmp_path, LEAN | {"num_hidden_layers": 3}, target_layers=(0, 1))
    rules, draft = StopRules(10, decoding=decoding), str({"dflash": draft, "model": target}.get(kind, kind))
    prompts = [PROMPTS[1][:60], PROMPTS[2][:5]]
    sut = load(target, rules, draft=draft, batch_size=2)
    assert tiny.answers(sut, prompts) == tiny.answers(tiny.load_sut(target, rules), prompts)
    # Prefill in the same steps, since those get no drafts.
    on_cpu = built(target, rules, draft=draft, draft_dtype="float32" if kind == "model" else "auto")
    on_cpu.scheduler.step_tokens = device.STEP_TOKENS
    on_cpu.drafter.config = replace(on_cpu.drafter.config, confidence=False)  # which a GPU lacks
    served(on_cpu, prompts)
    assert sut.describe()["acceptance_histogram"] == on_cpu.describe()["acceptance_histogram"]
    assert decoding.temperature or sut.describe()["acceptance_length"] > 1


@slow
@pytest.mark.parametrize(
    ("kind", "dtype"), [("speculators-newer", "float32"), ("specforge-inputs", "bfloat16")]
)
def test_an_eagle3_head_guesses_as_its_oracle_does(load, tmp_path, kind, dtype):
    folder, draft, oracle = heads.save(tmp_path, kind)
    rules, prompts = StopRules(6), [PROMPTS[1][:50], PROMPTS[2][:5]]
    sut = load(
        folder, rules, draft=draft, draft_dtype=dtype, block_size=3, draft_policy="fixed", batch_size=2
    )
    seen = heads.watch(sut._engine)
    assert tiny.answers(sut, prompts) == tiny.answers(tiny.load_sut(folder, rules), prompts)
    assert {len(each.earlier) for each in seen} == {0, 1}
    heads.assert_like_oracle(seen, oracle, tolerance=1e-3 if dtype == "float32" else 0.1)


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), "fp8"), ((8, 0), "float32")])
def test_an_fp8_checkpoint_runs_in_fp8_where_it_can(load, gpu, lean, capability, dtype):
    gpus.needs(gpu, dtype)
    weights = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    stated = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    stated["config_groups"] = {"group_0": {"weights": weights}}
    transformers.Qwen2Config(**LEAN, quantization_config=stated).save_pretrained(lean)
    gpu.capability = capability
    sut = load(lean)
    assert (sut.engine, sut.dtype, sut.describe()["checkpoint"]) == ("native", dtype, "FP8")


def test_float16_overflow_fails_the_run(load, tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LEAN))
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    with pytest.raises(FloatingPointError, match="sample 0"):
        tiny.answers(load(tmp_path, dtype="float16"), [[20, 21]])


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_random_weights_need_only_a_config(load, tmp_path, engine):
    transformers.LlamaConfig(**LEAN).save_pretrained(tmp_path)
    sut = load(tmp_path, StopRules(2), random_weights=True, engine=engine, dtype="bfloat16")
    assert [len(output) for output in tiny.answers(sut, [[20, 21]])] == [2]
    assert json.loads(json.dumps(sut.describe()))["gpu"]


@pytest.mark.parametrize(
    ("capability", "options", "message"),
    [
        ((8, 0), {"dtype": "fp8"}, r"8\.9 or more.* has 8\.0"),
        ((8, 6), {"kv_dtype": "fp8"}, r"8\.9 or more.* has 8\.6"),
        ((7, 5), {"engine": "native"}, r"8\.0 or more.* has 7\.5"),
        ((9, 0), {"dtype": "int8"}, "not int8. Set --dtype or --device"),
        ((9, 0), {"kv_dtype": "int8"}, "--kv-dtype is one of"),
        ((9, 0), {"dtype": "fp8", "engine": "transformers"}, "Only the native engine runs fp8"),
        ((9, 0), {"dtype": "fp8"}, "multiples of 16"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(load, gpu, tiny_llama, capability, options, message):
    if gpus.REAL and message == "multiples of 16":
        gpus.needs(gpu, "fp8")
    gpu.capability = capability
    with pytest.raises(InputError, match=message):
        load(tiny_llama, **options)


def test_without_a_compiler_runs_say_what_they_use_and_why(load, tiny_llama, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    sut = load(tiny_llama)
    assert sut.engine == "transformers"
    assert "C compiler" in sut.setup.watcher.messages[0]


def test_the_cache_is_sized_from_free_memory_and_too_little_is_refused(load, gpu, tiny_llama):
    gpu.free_bytes = lambda: 650 * 2**20
    assert 30 * 2**20 < load(tiny_llama, longest=5000).describe()["kv_pool_bytes"] < 42 * 2**20
    gpu.free_bytes = lambda: 10**8
    with pytest.raises(InputError, match="longest sample"):
        load(tiny_llama)
    gpu.free_bytes, gpu.free_bytes_of_all = lambda: 10**5, lambda: [10**5] * 2
    with pytest.raises(InputError, match=r"the weights need.*several GPUs"):
        load(tiny_llama)
    with pytest.raises(InputError, match=r"the weights need.* on 2 GPUs"):
        load(tiny_llama, engine="transformers")
    with pytest.raises(InputError, match=r"on 1 GPU\. .*every GPU with --device cuda"):
        load(tiny_llama, engine="transformers", device="cuda:0")


def test_running_out_of_memory_names_the_setting(load, gpu, tiny_llama, monkeypatch):
    def exhausted(*_, **__):
        raise error

    monkeypatch.setattr(check, "check", lambda kernels, shape: {})
    monkeypatch.setattr(gpu, "capture", exhausted)
    monkeypatch.setattr(TransformersEngine, "serve", exhausted)
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    with pytest.raises(InputError, match="--kv-memory, or lower --batch-size from 8"):
        load(tiny_llama, batch_size=8)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="smaller --dtype"):
        patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", exhausted)
        load(tiny_llama, engine="transformers")
    error = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    with pytest.raises(InputError, match="Lower --batch-size from 16"):
        tiny.answers(load(tiny_llama, engine="transformers"), PROMPTS)
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    with pytest.raises(RuntimeError, match="illegal"):
        load(tiny_llama)


def outline_of(folder, family):
    (tiny.OFFICIAL_CONFIGS | {"gpt-neo": transformers.GPTNeoConfig})[family]().save_pretrained(folder)
    return load_model(ModelFiles(str(folder)), "float32", True, device_map="meta")


@pytest.mark.parametrize(
    ("family", "capability", "dtype", "expected"),
    [
        ("llama", (9, 0), "bfloat16", "3"),
        ("llama", (8, 0), "float16", "2"),
        ("llama", (9, 0), "float32", ""),
        ("llama", (7, 5), "float16", ""),
        ("gpt-neo", (9, 0), "float16", "2"),
        ("gpt-oss", (9, 0), "bfloat16", ""),
    ],
)
def test_transformers_gets_the_best_attention_that_applies(
    tmp_path, monkeypatch, family, capability, dtype, expected
):
    outline, stand_in = outline_of(tmp_path, family), gpus.StandIn()
    stand_in.capability = capability
    for version in "23":
        monkeypatch.setattr(transformers.utils, f"is_flash_attn_{version}_available", lambda: True)
    chosen = placement._best_attention(outline, dtype, stand_in).get("attn_implementation", "")
    assert chosen.removeprefix("flash_attention_") == expected


def test_whole_blocks_are_spread_over_the_gpus_and_never_beyond(tmp_path):
    pytest.importorskip("accelerate")
    outline = outline_of(tmp_path, "llama")
    size = outline.get_memory_footprint()
    places = placement._spread(outline, [size, size])
    assert set(places.values()) == {0, 1}
    assert not any(".self_attn" in name or ".mlp" in name for name in places)
    assert placement._spread(outline, [size // 2, size // 2]) is None


def test_a_model_that_fits_no_single_gpu_is_spread_over_several(load, gpu, tiny_llama):
    pytest.importorskip("accelerate")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    gpu.free_bytes, gpu.free_bytes_of_all = lambda: 600_000, lambda: [600_000] * 2
    sut = load(tiny_llama, engine="transformers")
    assert sut.describe()["gpus_used"] == 2
    assert tiny.answers(sut, PROMPTS) == tiny.oracle_answers(tiny_llama, PROMPTS, RULES)


def test_auto_takes_a_usable_gpu_and_cuda_refuses_any_other(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "DRIVER_FILES", [tmp_path])
    monkeypatch.setattr(torch.version, "cuda", None)
    assert find_sut("auto") == ("cpu", CpuSUT)
    with pytest.raises(InputError, match="built without CUDA"):
        find_sut("cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert find_sut("auto") == ("cpu", CpuSUT)
    with pytest.raises(InputError, match="finds no GPU"):
        find_sut("cuda:0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [find_sut(name) for name in ("auto", "CUDA:1")] == [("cuda", CudaSUT), ("cuda:1", CudaSUT)]
    with pytest.raises(InputError, match="last visible GPU is cuda:1"):
        find_sut("cuda:2")


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_checking_takes_no_context_on_the_gpu(load, gpu, tiny_llama, engine):
    gpu.select = gpu.free_bytes = gpu.free_bytes_of_all = None
    gpu.total_bytes, gpu.total_bytes_of_all = 10**5, lambda: [10**5] * 2
    setup = Setup(
        options=RunOptions(engine=engine),
        model=ModelFiles(str(tiny_llama)),
        rules=RULES,
        prompt_lengths=np.array([70]),
    )
    with pytest.raises(InputError, match="the weights need"):
        CudaSUT.check_setup(setup)


def test_an_fp8_cache_is_refused_where_keys_have_a_bias(load, gpu, tmp_path):
    gpus.needs(gpu, "fp8")
    with pytest.raises(InputError, match="keys have a bias"):
        load(tiny.save_model(tmp_path, "qwen2"), kv_dtype="fp8")


@pytest.mark.parametrize("family", ["granite", "mixtral-windowed", "deepseek-yarn"])
def test_what_only_the_cpus_kernels_have_is_left_to_transformers(load, tmp_path, family):
    sut = load(tiny.save_model(tmp_path, family))
    assert sut.engine == "transformers"
    assert "only on a CPU" in sut.setup.watcher.messages[0]
