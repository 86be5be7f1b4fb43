"""Each Triton kernel against its PyTorch reference: on the GPU if there is one, and otherwise interpreted."""

import math
import random
from dataclasses import replace

import pytest
import torch

from qsl import InputError
from sut.engine.devices.cuda_check import TOLERANCE, KernelMismatch, check
from sut.engine.kernels import AttentionSpec, CacheGroup, CacheSpec, Chunk, Norm, SamplingParams
from sut.engine.kernels.cuda import operations
from sut.engine.kernels.cuda.kernels import CudaKernels
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS, AttentionMetadata, Bucket, buckets, padded
from sut.engine.kernels.cuda.switches import ALL_SWITCHES, NO_SWITCHES, VARIABLE, Switches
from sut.engine.kernels.matrix import Matrix
from sut.engine.kernels.reference import ReferenceKernels
from sut.engine.models import read_config
from tests import gpus, tiny

gpu = gpus.gpu
slow = pytest.mark.slow


def model_config(family="llama3", **changes):
    """No size is a power of two, and FP8 can multiply them all."""
    sizes = {"hidden": 80, "intermediate": 112, "head_dim": 24} | changes
    return replace(read_config(tiny.CONFIGS[family]().to_dict()), **sizes)


def matrix(values):
    return Matrix(*values.shape, lambda first, end: values[first:end])


def vocabulary(kernels, values):
    return kernels.pack_vocabulary(matrix(values), is_head=True)


def run(kernels, inputs, operation, steps, shape=None):
    """Feeds rows of `inputs`, by token, to operation(ops, rows). Returns each step's rows or tokens."""
    table, offset, output = vocabulary(kernels, inputs), torch.zeros(inputs.shape[1]), [None]

    def forward(ops):
        output[0] = operation(ops, ops.embed(table, offset))

    step, results = (
        kernels.build(forward, shape or CacheSpec([CacheGroup(1, 1, 2, 64, torch.ones(1, 2))]), 320),
        [],
    )
    for chunks in steps:
        if isinstance(kernels, CudaKernels):
            size = Bucket.of(chunks)
            step.graphs.clear()
            step.capture([Bucket(size.rows + 16, size.sequences + 1, size.prefills)])  # with padding
        tokens, rows = list(step(chunks).tokens), output[0]
        if isinstance(rows, operations.CudaRows):
            rows = rows.read()[: sum(len(chunk.tokens) for chunk in chunks)]
        results.append(tokens if rows is None else rows)
    return results


@pytest.mark.parametrize(
    ("family", "dtype", "kv_dtype"),
    [
        ("qwen2", "fp8", "fp8"),
        pytest.param("qwen3", "bfloat16", None, marks=slow),
        pytest.param("llama-linear-biased", "fp8", None, marks=slow),
        pytest.param("mistral", "float16", None, marks=slow),
        pytest.param("qwen3", "float32", None, marks=slow),
    ],
)
def test_every_operation_is_well_inside_the_tolerance_of_warm_up(gpu, family, dtype, kv_dtype):
    gpus.needs(gpu, dtype)
    errors = check(CudaKernels(gpu, dtype, kv_dtype), model_config(family))
    assert len(errors) >= 7
    assert 0 < max(errors.values()) < TOLERANCE[dtype] / 2


@pytest.mark.parametrize(
    ("family", "switches"),
    [
        ("llama3", ALL_SWITCHES),
        pytest.param("qwen3", Switches(late_scales=True), marks=slow),
        pytest.param("qwen2", ALL_SWITCHES, marks=slow),
    ],
)
def test_the_check_at_load_passes_with_switches_and_sampling(gpu, family, switches):
    gpus.needs(gpu, "fp8")
    kernels = CudaKernels(gpu, "fp8", "fp8", greedy=False, switches=switches)
    assert 0 < max(check(kernels, model_config(family)).values()) < TOLERANCE["fp8"] / 2


@slow
@pytest.mark.parametrize("ignored", [{"penalty": 1}, {"top_p": 1}, {"top_k": 0}, {"uniform": 0.01}], ids=str)
def test_the_check_at_load_finds_a_setting_of_sampling_that_is_ignored(gpu, monkeypatch, ignored):
    def write(metadata, chunks, tile_tokens, real=AttentionMetadata.write):
        chunks = [c._replace(sampling=[row._replace(**ignored) for row in c.sampling]) for c in chunks]
        real(metadata, chunks, tile_tokens)

    monkeypatch.setattr(AttentionMetadata, "write", write)
    with pytest.raises(KernelMismatch, match="sampling picks"):
        check(CudaKernels(gpu, "bfloat16", greedy=False), model_config(heads=2, kv_heads=1))


def test_switches_are_read_as_people_type_them_and_apply_only_to_fp8(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert Switches.from_environment() == NO_SWITCHES
    monkeypatch.setenv(VARIABLE, "Late-Scales, transposed_values,")
    assert Switches.from_environment() == ALL_SWITCHES
    assert ALL_SWITCHES.applying_to("fp8", "bfloat16").names == ["late_scales"]
    assert ALL_SWITCHES.applying_to("float16", "fp8").names == ["transposed_values"]
    monkeypatch.setenv(VARIABLE, "late")
    with pytest.raises(InputError, match="has late, which is none of late_scales"):
        Switches.from_environment()


@slow
def test_late_scales_reach_a_product_that_is_added_to_and_multiplied_again(gpu):
    """As in a DFlash draft's context."""
    gpus.needs(gpu, "fp8")
    inputs, values = torch.randn(20, 32), torch.randn(32, 32) * torch.rand(32, 1)

    def result(kernels):
        weight, plain = kernels.pack(matrix(values)), vocabulary(kernels, values)

        def products(ops, rows):
            total = ops.linear(rows, weight, None)
            for _ in range(2):
                ops.add_linear(total, rows, weight)
            return ops.linear(ops.linear(ops.sampled_rows(total), weight, None), plain, None)

        return run(kernels, inputs, products, [[Chunk(list(range(20)), 0, [[0, 1]], 20, False)]])[0]

    found, expected = result(CudaKernels(gpu, "fp8", switches=ALL_SWITCHES)), result(ReferenceKernels("fp8"))
    assert (found - expected).norm() / expected.norm() < 0.03


@slow
def test_every_operation_at_the_8b_shape(gpu):
    gpus.needs(gpu, "fp8")
    sizes = {
        "vocab": 128_256,
        "hidden": 4096,
        "intermediate": 14336,
        "heads": 32,
        "kv_heads": 8,
        "head_dim": 128,
    }
    errors = check(CudaKernels(gpu, "fp8", "fp8"), model_config(**sizes))
    assert max(errors.values()) < TOLERANCE["fp8"] / 2


@slow
def test_the_passes_of_a_capture_leave_the_cache_and_the_sampled_tokens_alone(gpu):
    if not gpus.REAL:  # the stand-in saves itself the pass that a real capture begins with
        gpu.capture = lambda work: work() or work
    assert max(check(CudaKernels(gpu, "float32"), model_config()).values()) < 1e-5


def argmax_of_a_prefix(argmax):
    return lambda logits, *others: argmax(logits[:, :200].contiguous(), *others)


def with_a_wrong_sixth_page(write):
    def misled(chunk):
        (table,) = chunk.tables
        return chunk._replace(tables=[[*table[:5], table[0], *table[6:]]]) if chunk.start > 500 else chunk

    return lambda metadata, chunks, tile_tokens: write(metadata, list(map(misled, chunks)), tile_tokens)


def without_positions(write):
    return lambda metadata, *arguments: (write(metadata, *arguments), metadata.positions.zero_())


@pytest.mark.parametrize(
    ("module", "name", "fault", "blamed"),
    [
        (operations, "_matmul", lambda real: lambda *each: real(*each) * math.nan, "norm and matmul"),
        pytest.param(operations, "argmax", argmax_of_a_prefix, "argmax", marks=slow),
        pytest.param(AttentionMetadata, "write", with_a_wrong_sixth_page, "attention", marks=slow),
        pytest.param(AttentionMetadata, "write", without_positions, "attention", marks=slow),
    ],
)
def test_a_kernel_that_differs_from_its_reference_is_named(gpu, monkeypatch, module, name, fault, blamed):
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    with pytest.raises(KernelMismatch, match=f"{blamed}.*--engine transformers"):
        check(CudaKernels(gpu, "bfloat16"), model_config())


def conversations(generator, lengths):
    """Steps that take sequences to these lengths in chunks of any size, and then by single tokens."""
    free = generator.sample(range(64), 64)
    tables = [[free.pop() for _ in range(length // PAGE_TOKENS + 1)] for length in lengths]
    cached = [0] * len(lengths)
    while cached != lengths:
        chunks = []
        for index, length in enumerate(lengths):
            left = length - cached[index]
            if count := min(left, max(1, min(left - 1, generator.choice([1, 63, 90, 100])))):
                tokens = generator.choices(range(200), k=count)
                chunks.append(Chunk(tokens, cached[index], [tables[index]], True, False))
                cached[index] += count
        yield generator.sample(chunks, len(chunks))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "processors", "kv_dtype", "tolerance"),
    [
        (3, 1, 10, 70, 50, "float32", 1e-5),
        pytest.param(4, 1, 128, None, 3, "fp8", 2e-2, marks=slow),
        pytest.param(4, 2, 80, None, 3, "transposed", 2e-2, marks=slow),
        pytest.param(2, 1, 256, 100, 3, "transposed", 2e-2, marks=slow),
        pytest.param(2, 2, 64, None, 1, "bfloat16", 1e-2, marks=slow),
        pytest.param(7, 1, 80, 1, 3, "float16", 2e-3, marks=slow),
        pytest.param(20, 1, 16, 64, 3, "float16", 2e-3, marks=slow),
        pytest.param(2, 1, 256, 100, 3, "fp8", 2e-2, marks=slow),
        pytest.param(1, 1, 256, None, 3, "float32", 1e-5, marks=slow),
    ],
)
def test_attention(gpu, heads, kv_heads, head_dim, window, processors, kv_dtype, tolerance):
    switches, kv_dtype = (ALL_SWITCHES, "fp8") if kv_dtype == "transposed" else (NO_SWITCHES, kv_dtype)
    gpus.needs(gpu, kv_dtype)
    gpu.processors = processors
    angles = 6 * torch.rand(256, head_dim // 2)
    shape = CacheSpec(
        [CacheGroup(heads, kv_heads, head_dim, 64, torch.cat([angles.cos(), angles.sin()], dim=1))]
    )
    inputs = torch.randn(200, heads + 2 * kv_heads, head_dim)
    # Real values are small and uneven.
    inputs[:, -kv_heads:] *= 10 ** torch.empty(200, 1, 1).uniform_(-2.5, -1)
    steps, reference = (
        list(conversations(random.Random(heads), [193, 65, 2])),
        ReferenceKernels("float32", kv_dtype),
    )
    reference.page_tokens = PAGE_TOKENS

    def attend(ops, rows):
        return ops.attention(rows, AttentionSpec(0, window))

    found, expected = (
        torch.cat(run(kernels, inputs.flatten(1), attend, steps, shape))
        for kernels in (CudaKernels(gpu, "float32", kv_dtype, switches=switches), reference)
    )
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@slow
def test_attention_that_is_not_causal(gpu):
    steps = [
        [Chunk(list(range(first, end)), first, [[2, 0]], 1, False)] for first, end in ((0, 60), (60, 100))
    ]
    inputs, shape = (
        torch.randn(100, 64),
        CacheSpec([CacheGroup(2, 1, 16, 3, torch.rand(100, 16))], causal=False),
    )
    reference = ReferenceKernels("float32")
    reference.page_tokens = PAGE_TOKENS
    found, expected = (
        run(kernels, inputs, lambda ops, rows: ops.attention(rows, AttentionSpec(0)), steps, shape)
        for kernels in (CudaKernels(gpu, "float32"), reference)
    )
    torch.testing.assert_close(found, expected)


def test_a_step_of_more_short_prompts_than_the_grid_has_programs(gpu):
    steps = [[Chunk([page, page + 1], 0, [[page]], True, False) for page in range(25)]]
    inputs, shape = torch.randn(30, 48), CacheSpec([CacheGroup(1, 1, 16, 25, torch.rand(2, 16))])
    found, expected = (
        run(kernels, inputs, lambda ops, rows: ops.attention(rows, AttentionSpec(0)), steps, shape)
        for kernels in (CudaKernels(gpu, "float32"), ReferenceKernels("float32"))
    )
    torch.testing.assert_close(found, expected)


def choices(kernels, inputs, head, bans, eos=()):
    weight, norm = vocabulary(kernels, head), Norm(torch.ones(head.shape[1]), 1e-5)
    chunks = [Chunk([row], 0, [[row]], True, banned) for row, banned in enumerate(bans)]
    return run(kernels, inputs, lambda ops, rows: ops.sample_linear(rows, weight, norm, eos), [chunks])[0]


def test_argmax_takes_the_lowest_of_a_tie_and_keeps_to_bans(gpu):
    head, inputs = torch.zeros(20_001, 16), torch.eye(16)[[0, 0, 1, 1, 2, 3]]
    head[[9000, 17_192, 19_000], 0] = 1  # the first two share a lane
    head[[20_000, 5], 1] = torch.tensor([2.0, 1.0])
    head[:, 2] = -1 - (torch.arange(20_001) != 77).float()
    found = choices(CudaKernels(gpu, "bfloat16"), inputs, head, [0, 1, 0, 1, 1, 0], eos=[9000, 20_000])
    assert found == [9000, 17_192, 20_000, 5, 77, 0]


@pytest.mark.parametrize("vocab", [7, 2500])
def test_draws_give_the_references_tokens(gpu, vocab):
    generator, inputs, head = random.Random(vocab), torch.randn(7, 16), torch.randn(vocab, 16)
    head[vocab // 2 :] = head[0]  # many ties
    settings = [[0, 1e-30, 0.5, 1, 30], [0, 0, 1, 3, 2000], [1, 1, 0.95, 0.3, 1e-9], [1, 0.7, 1.8]]

    def chunk(page, start):
        rest = [[0, 0, 0.3], [0, 3], [0, -2], [0, 1, 2]]
        draws = [
            SamplingParams(*map(generator.choice, settings), generator.random(), *map(generator.choice, rest))
            for _ in range(2)
        ]
        tokens = generator.choices(range(7), k=2)
        return Chunk(tokens, start, [[page]], 2, page % 2 == 0, sampling=draws * (page > 0))

    steps, norm = [[chunk(page, start) for page in range(5)] for start in (0, 2)], Norm(torch.ones(16), 1e-5)

    def tokens(kernels):
        weight = vocabulary(kernels, head)
        return run(
            kernels,
            inputs,
            lambda ops, rows: ops.sample_linear(ops.sampled_rows(rows), weight, norm, [2]),
            steps,
        )

    assert tokens(CudaKernels(gpu, "float32", greedy=False)) == tokens(ReferenceKernels("float32"))
    with pytest.raises(ValueError, match="captured for greedy"):
        tokens(CudaKernels(gpu, "float32"))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("dtype", "switches"),
    [("fp8", NO_SWITCHES), ("fp8", ALL_SWITCHES), pytest.param("float16", NO_SWITCHES, marks=slow)],
)
def test_a_nan_reaches_the_host_as_no_token_and_spares_other_sequences(gpu, dtype, switches, poison):
    gpus.needs(gpu, dtype)
    kernels, inputs = CudaKernels(gpu, dtype, dtype, switches=switches), torch.randn(4, 48)
    inputs[1, 20] = inputs[2, 40] = poison  # a key and a value
    out, head = kernels.pack(matrix(torch.randn(48, 16))), vocabulary(kernels, torch.randn(4, 48))
    norm = Norm(torch.ones(48), 1e-5)

    def layer(ops, rows):
        ops.add_linear(rows, ops.attention(rows, AttentionSpec(0)), out)
        ops.sample_linear(ops.sampled_rows(rows), head, norm, [])

    steps = [
        [Chunk([first, 0], 0, [[first]], True, False) for first in (1, 2, 3)],
        [Chunk([~0], 2, [[1]], True, False), Chunk([0], 0, [[2]], True, False)],  # page 2 is reused, spoilt
    ]
    first, second = run(
        kernels, inputs, layer, steps, CacheSpec([CacheGroup(1, 1, 16, 4, torch.rand(4, 16))])
    )
    assert [token == -1 for token in first + second] == [True, True, False, True, False]


def test_a_nan_left_behind_in_a_page_of_transposed_values_is_harmless(gpu):
    gpus.needs(gpu, "fp8")
    inputs = torch.randn(2, 48)
    inputs[1, 40] = math.nan
    steps = [[Chunk([0, 0, 1], 0, [[0]], True, False)], [Chunk([0], 0, [[0]], True, False)]]
    spoilt, reused = run(
        CudaKernels(gpu, "float32", "fp8", switches=ALL_SWITCHES),
        inputs,
        lambda ops, rows: ops.attention(rows, AttentionSpec(0)),
        steps,
        CacheSpec([CacheGroup(1, 1, 16, 1, torch.rand(4, 16))]),
    )
    assert spoilt[2].isnan().all()
    torch.testing.assert_close(reused[0], inputs[0, 32:], rtol=0.07, atol=0.01)


@pytest.mark.parametrize(("input_size", "weight_size"), [(1e20, 1), (1, 1e38)])
def test_an_overflow_in_the_norm_or_the_logits_gives_no_token(gpu, input_size, weight_size):
    inputs, head = torch.full((1, 16), float(input_size)), weight_size * torch.ones(20, 16)
    for kernels in (CudaKernels(gpu, "float32"), ReferenceKernels("float32")):
        assert choices(kernels, inputs, head, [0]) == [-1]


def test_some_graph_holds_every_step_with_little_padding():
    generator = random.Random(0)
    for max_rows, max_sequences in ((4096, 1024), (4096, 1), (4096, 4096), (100, 7), (4096, 300)):
        sizes = sorted(buckets(max_rows, max_sequences))
        assert all(size.sequences <= size.rows and size.rows % 16 == 0 for size in sizes)
        for _ in range(300):
            sequences = generator.choice([1, max_sequences, generator.randint(1, max_sequences)])
            rows = generator.choice([sequences, max_rows, generator.randint(sequences, max_rows)])
            step = Bucket(padded(rows), sequences, rows > sequences)
            assert rows <= next(size for size in sizes if size.holds(step)).rows < rows + max(128, rows / 8)
