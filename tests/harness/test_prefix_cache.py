"""Results say how much came from the prefix cache, and owe nothing to their warm-up."""

import pytest

import sut

pytestmark = pytest.mark.slow


def test_a_run_begins_with_an_empty_cache(tiny_llama, tmp_path):
    traffic = {"input_tokens": 70, "output_tokens": 2, "total_sample_count": 2, "min_duration": 0.1}
    result = sut.run(
        sut.RunOptions(
            model=tiny_llama,
            device="cpu",
            scenario="SingleStream",
            prefix_cache=True,
            out=tmp_path,
            **traffic,
        )
    )
    assert (result.declarations.kv_reuse, result.backend["cached_prompt_tokens"]) == (
        True,
        (result.samples - 2) * 64,
    )
    assert any("prompt tokens came from the prefix cache" in note for note in result.notes)


def test_a_bench_counts_only_its_timed_batches(tiny_llama, tmp_path):
    shape = {"input_tokens": 70, "max_new_tokens": 2, "iterations": 3}
    options = sut.BenchOptions(model=tiny_llama, device="cpu", prefix_cache=True, out=tmp_path, **shape)
    (timing,) = sut.bench(options).timings
    assert timing.result.backend["cached_prompt_tokens"] == 0
