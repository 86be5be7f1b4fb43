import json
import shutil

import pytest

from qsl import InputError
from sut import RunOptions, check
from sut.workloads.benchmark import load_benchmark
from sut.workloads.demo import demo_rows
from sut.workloads.workload import load_workload
from tests import tiny


def workload(**options):
    return load_workload(load_benchmark("demo"), RunOptions(**options))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tok_input": [20, tiny.VOCAB]}, "row 1 has token id 211"),
        ({"tok_input": [20] * 385}, "row 1 has 385 prompt tokens"),
        ({"tok_input": []}, "row 1"),
    ],
)
def test_a_row_that_cannot_run_is_refused(tiny_llama, tmp_path, row, message):
    (tmp_path / "rows.json").write_text(json.dumps([{"tok_input": [20] * 384}, row]))
    with pytest.raises(InputError, match=message):
        workload(model=tiny_llama, dataset=tmp_path / "rows.json")


def test_text_is_tokenised_at_load_and_every_eos_counts(tiny_llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input": "w20 w31"}\n')
    loaded = workload(model=tiny_llama, dataset=tmp_path / "rows.jsonl")
    assert (loaded.dataset.prompt(0).tolist(), loaded.rules.eos) == ([20, 31], set(tiny.EOS))


def test_the_demo_holds_functions_without_their_docstrings(smol):
    rows, loaded = demo_rows(), workload()
    assert len(loaded.dataset) == len(dict(rows)) == 512
    assert loaded.dataset.references == [reference for _, reference in rows]
    assert all("def " in prompt and reference not in prompt for prompt, reference in rows)
    assert 80 < loaded.dataset.lengths.min() < loaded.dataset.lengths.max() < 1300
    assert smol.tokenizer.decode(loaded.dataset.prompt(0)).endswith("<|im_start|>assistant\n")


def test_a_bare_config_borrows_the_demos_lengths(tiny_llama, tmp_path):
    config = json.loads((tiny_llama / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = workload(model=tmp_path, random_weights=True)
    assert loaded.dataset.lengths.tolist() == workload().dataset.lengths.tolist()
    assert not loaded.rules.eos


def test_a_bare_config_borrows_a_tokenizer_with_code_if_that_is_trusted(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "own.py").write_text("import transformers\nclass Own(transformers.PreTrainedTokenizerFast): ...")
    (model / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": [null, "own.Own"]}}')
    (model / "config.json").rename(tmp_path / "config.json")
    (model / "config.json").write_text("{}")
    (rows := tmp_path / "rows.csv").write_text("input,output\nw20 w21,w22\n")
    benchmark = load_benchmark("demo").model_copy(update={"model": str(model)})
    options = {"model": tmp_path, "dataset": rows, "random_weights": True, "max_new_tokens": 2}
    with pytest.raises(InputError, match="add --trust-remote-code"):
        load_workload(benchmark, RunOptions(**options))
    loaded = load_workload(benchmark, RunOptions(**options, trust_remote_code=True))
    assert loaded.dataset.prompt(0).tolist()[-2:] == [20, 21]


def test_paths_in_a_benchmark_are_relative_to_it(tmp_path):
    (tmp_path / "weights").mkdir()
    text = "\ufeffname: mine\r\nmodel: weights\r\ndataset:\r\n  path: rows.pkl\r\nuser_conf: my.conf"
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    benchmark = load_benchmark(str(tmp_path / "mine.yaml"))
    assert benchmark.model == str(tmp_path / "weights")
    assert (benchmark.dataset.path, benchmark.user_conf) == (tmp_path / "rows.pkl", tmp_path / "my.conf")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\ngeneration: {max_tokens: 5}", "generation.max_tokens"),
        ("name: a\nbounds: {bleu: {minimum: 1}}", "bleu"),
        ("name: a\nbounds: {rouge1: {min: 1}}", "bounds.rouge1.min"),
        ("name: [a", "line 1"),
        ("", "the file"),
    ],
)
def test_a_faulty_benchmark_is_refused_by_key(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_benchmark(str(tmp_path / "mine.yaml"))


def test_another_models_tokens_are_refused_unless_the_weights_are_random(tiny_llama, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"tok_input": [30, 31], "input": "w20 w21"}\n')
    with pytest.raises(InputError, match="row 0 reads 'w30 w31', but its text is 'w20 w21'"):
        workload(model=tiny_llama, dataset=path)
    assert workload(model=tiny_llama, dataset=path, random_weights=True).dataset.tokens.tolist() == [30, 31]


def test_the_user_hears_how_the_file_was_read(tiny_llama, tmp_path):
    (path := tmp_path / "rows.csv").write_text("My prompts\nprompt,output\nw20,w21\n")
    check(RunOptions(model=tiny_llama, dataset=path, samples=1), watcher := tiny.Notices())
    assert any(message.startswith(str(path)) and "line" in message for message in watcher.messages)
