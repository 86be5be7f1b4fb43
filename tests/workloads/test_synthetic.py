"""Traffic by description."""

import json

import numpy as np
import pytest

import sut
from sut.report.terminal import run_summary
from sut.workloads.benchmark import load_benchmark
from sut.workloads.workload import load_workload


def workload(**options):
    return load_workload(load_benchmark("demo"), sut.RunOptions(**options))


@pytest.mark.parametrize("typed", ["500+-150", " 500 +- 150 ", "500±150", "500+/-150"])
def test_every_spelling_has_one_form(typed):
    options = sut.RunOptions(input_tokens=typed, output_tokens="200+-0")
    assert (options.input_tokens, options.output_tokens) == ("500+-150", 200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_tokens": "500-150"}, "--input-tokens takes a whole number"),
        ({"input_tokens": "1,000"}, "--input-tokens takes a whole number"),
        ({"output_tokens": "1+-1"}, "--output-tokens must be at least 2"),
        ({"output_tokens": "9+-99999999999"}, "--output-tokens must be at most"),
        ({"output_tokens": 9, "max_new_tokens": 9}, "Give one"),
        ({"output_tokens": 9, "accuracy": True}, "cannot be scored"),
        ({"input_tokens": 9, "dataset": "rows.pkl"}, "cannot go with --dataset"),
        ({"input_tokens": 400, "samples": 10**8}, "Ask for fewer samples"),
        ({"input_tokens": "300+-50", "output_tokens": "60+-5"}, "448 tokens .* the model's context of 512"),
    ],
)
def test_what_cannot_be_meant_or_run_is_refused(tiny_llama, options, message):
    with pytest.raises(sut.InputError, match=message):
        workload(model=tiny_llama, **options)


def test_lengths_follow_the_description_even_in_a_few_rows(smol):
    drawn = workload(input_tokens="500+-150", output_tokens="200+-50")
    prompts, answers = drawn.prompt_lengths, drawn.answer_lengths
    assert (prompts.mean(), prompts.std()) == pytest.approx((500, 150), rel=0.02)
    assert (answers.mean(), answers.std()) == pytest.approx((200, 50), rel=0.02)
    assert abs(np.corrcoef(prompts, answers)[0, 1]) < 0.05
    assert answers.reshape(-1, 16).mean(axis=1).std() < 6  # independent draws would give 12.5
    long = prompts > 500 + 150  # a sixth of the rows. Chance puts two side by side about 13 times
    assert 6 <= np.count_nonzero(long[1:] & long[:-1]) <= 20
    few = workload(input_tokens="500+-150", output_tokens="200+-50", samples=5)
    assert few.dataset.tokens.tolist() == drawn.dataset.head(5).tokens.tolist()
    assert few.answer_lengths.tolist() == answers[:5].tolist()


def test_a_prompt_is_the_same_tokens_after_being_text(smol):
    prompts = workload(input_tokens=500, samples=4).dataset
    for row in range(4):
        ids = prompts.prompt(row).tolist()
        assert smol.tokenizer.encode(smol.tokenizer.decode(ids), add_special_tokens=False) == ids


def test_a_raised_mean_is_noted_and_other_answers_are_other_data(tiny_llama):
    wide, narrow = (workload(model=tiny_llama, input_tokens=9, output_tokens=n) for n in ("10+-20", "10+-2"))
    assert wide.dataset.notes == (
        "No length can be below 2, so --output-tokens 10+-20 gives a mean of 14.7.",
    )
    assert narrow.dataset.notes == ()
    assert wide.dataset.sha256 != narrow.dataset.sha256


@pytest.mark.parametrize("engine", ["native", pytest.param("transformers", marks=pytest.mark.slow)])
def test_each_answer_has_exactly_its_drawn_length(run, tiny_llama, tmp_path, engine):
    traffic = {"input_tokens": "30+-10", "output_tokens": "60+-20", "samples": 12}
    result = run(dataset=None, max_new_tokens=None, engine=engine, device="cpu", **traffic)
    drawn = workload(model=tiny_llama, **traffic)
    requests = map(json.loads, (tmp_path / "out/requests.jsonl").read_text().splitlines())
    assert {each["qsl_idx"]: (each["input_tokens"], each["output_tokens"]) for each in requests} == dict(
        enumerate(zip(drawn.prompt_lengths, drawn.answer_lengths, strict=True))
    )
    assert (result.traffic, result.random_weights) == ("30+-10 tokens in, 60+-20 out", False)
    assert "SYNTHETIC: 30+-10 tokens in" in run_summary(result)
    assert "Synthetic traffic" in (tmp_path / "out/report.html").read_text()


def test_bench_counts_the_drawn_lengths(tiny_llama, tmp_path):
    traffic = {"model": tiny_llama, "input_tokens": "30+-10", "output_tokens": "20+-5"}
    device = "tests.suts:Endless"
    options = sut.BenchOptions(**traffic, device=device, batch_size=3, iterations=2, warmup=1, out=tmp_path)
    result, drawn = sut.bench(options).timings[0].result, workload(**traffic)
    assert result.input_tokens == drawn.prompt_lengths[3:9].sum()
    assert result.output_tokens == drawn.answer_lengths[3:9].sum()
