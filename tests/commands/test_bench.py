import json
import shutil

import pytest

from sut import BenchOptions, InputError, bench
from sut.cli import main
from sut.records.generation import Spread
from sut.workloads.bench_prompts import load_windows
from sut.workloads.benchmark import load_benchmark
from tests import tiny


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny.text(range(20, 60)))
    return tmp_path / "text.txt"


def test_windows_cover_the_text_and_never_stop_early(tiny_llama, text):
    options = BenchOptions(model=tiny_llama, text=text, input_tokens=10, iterations=3, warmup=1)
    workload = load_windows(load_benchmark("demo"), options)
    assert workload.dataset.tokens.tolist() == list(range(20, 60))
    assert not workload.rules.eos
    options.input_tokens = 41
    with pytest.raises(InputError, match="40 tokens, fewer than --input-tokens 41"):
        load_windows(load_benchmark("demo"), options)


def test_a_draft_is_not_timed_on_random_prompts(tiny_llama):
    with pytest.raises(InputError, match="add --text"):
        load_windows(load_benchmark("demo"), BenchOptions(model=tiny_llama, draft="ngram"))


def test_a_draft_is_not_timed_past_the_end_of_an_answer(tiny_llama, text):
    shape = {"model": tiny_llama, "text": text, "input_tokens": 10, "draft": "ngram"}
    workload = load_windows(load_benchmark("demo"), BenchOptions(**shape))
    assert workload.rules_for(0).eos == workload.model.eos != set()
    with pytest.raises(InputError, match=r"false gain\. Use --max-new-tokens"):
        load_windows(load_benchmark("demo"), BenchOptions(output_tokens=20, **shape))


@pytest.mark.slow
def test_a_draft_and_its_baseline_are_timed_on_the_same_short_answers(tiny_llama, text, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 1000, 3))}))
    shape = {"input_tokens": 10, "max_new_tokens": 60, "iterations": 3, "warmup": 0}
    plain, drafted = bench(
        BenchOptions(model=model, text=text, draft="ngram", out=tmp_path / "out", **shape)
    ).timings
    assert 3 * 2 <= plain.result.output_tokens == drafted.result.output_tokens < 3 * 60
    assert drafted.speed_up


def test_the_time_per_token_is_of_steps_that_were_seen(tiny_llama, tmp_path):
    def per_token(backend):
        shape = {"input_tokens": 10, "output_tokens": "20+-6", "batch_size": 8, "iterations": 1, "warmup": 0}
        options = BenchOptions(
            model=tiny_llama, device=f"tests.suts:{backend}", out=tmp_path / backend, **shape
        )
        return bench(options).timings[0].per_token_ms

    assert per_token("Staggered").mean >= 5  # a sleep's lower bound
    assert per_token("HoldsBack") is None


def test_spread():
    assert Spread.of([1, 2, 6]) == Spread(3, 2, pytest.approx(7**0.5), 6)
    assert Spread.of([None]) is None


@pytest.mark.slow
def test_a_sweep_leaves_out_what_an_engine_lacks(tiny_llama, text, tmp_path, capfd):
    flags = f"bench --model {tiny_llama} --text {text} --input-tokens 10 --max-new-tokens 3 --iterations 4"
    flags += f" --engine native,transformers --dtype int8 --batch-size 1,2 --out {tmp_path / 'out'} --json"
    with pytest.raises(SystemExit, match="0"):
        main(flags.split())
    stdout, stderr = capfd.readouterr()
    timings = json.loads(stdout)["timings"]
    assert [(each["label"], each["result"]["output_tokens"]) for each in timings] == [
        ("engine native, batch size 1", 12),
        ("engine native, batch size 2", 24),
    ]
    for each in timings:
        milliseconds = each["prefill_ms"]["mean"] + 2 * each["per_token_ms"]["mean"]
        tokens = each["result"]["output_tokens"] / 4
        assert each["result"]["tokens_per_second"] == pytest.approx(1000 * tokens / milliseconds)
    assert "Left out: engine transformers, batch size 2" in stderr
    assert "engine native, batch size 2" in (tmp_path / "out/bench.html").read_text()


@pytest.mark.slow
def test_each_block_size_is_compared_with_plain_decoding_of_its_own_batch(tiny_llama, text, tmp_path):
    shape = {"text": text, "input_tokens": 10, "max_new_tokens": 8}
    options = BenchOptions(model=tiny_llama, **shape, draft="ngram", out=tmp_path / "out")
    timings = {each.label: each for each in bench(options, {"batch_size": [1, 2]}).timings}
    assert len(timings) == 4
    for size in (1, 2):
        plain, drafted = (timings[f"batch size {size}, block size {block}"] for block in (1, "auto"))
        assert (plain.speed_up, plain.result.backend["acceptance_length"]) == (1, 1)
        assert drafted.speed_up == plain.per_token_ms.mean / drafted.per_token_ms.mean
