import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import sut
from qsl.chats import read_chats
from sut import GenerateOptions, InputError, StopRules
from sut.workloads.benchmark import load_benchmark
from sut.workloads.prompts import load_prompts
from tests import tiny

RULES = StopRules(8, 1, frozenset(tiny.EOS))


def logged(folder, dtype):
    entries = json.loads(Path(folder, "mlperf_log_accuracy.json").read_text())
    assert all(list(entry) == ["seq_id", "qsl_idx", "data"] for entry in entries)
    assert all(entry["data"] == entry["data"].upper() for entry in entries)
    return [np.frombuffer(bytes.fromhex(entry["data"]), dtype).tolist() for entry in entries]


def workload(model, **options):
    return load_prompts(load_benchmark("demo"), GenerateOptions(model=model, max_new_tokens=8, **options))


def test_a_chat_goes_on_from_its_own_answers(tiny_chat, tmp_path):
    prompts = [["w20 w21", "w30"], "w40"]
    answers, result = sut.generate(
        GenerateOptions(model=tiny_chat, prompts=prompts, max_new_tokens=8, out=tmp_path)
    )
    first, alone = tiny.oracle_answers(tiny_chat, [[3, 20, 21, 4], [3, 40, 4]], RULES)
    history = [3, 20, 21, 4, *(token for token in first if token != tiny.EOS[0]), 3, 30, 4]
    (second,) = tiny.oracle_answers(tiny_chat, [history], RULES)
    assert [(each.qsl_idx, each.turn, each.input_tokens, each.output_tokens) for each in answers] == [
        (0, 0, 4, len(first)),
        (0, 1, len(history), len(second)),
        (1, 0, 3, len(alone)),
    ]
    assert logged(tmp_path, "int32") == [second, alone]
    assert (result.status, result.submittable) == ("trial", False)
    assert result.output_tokens == len(first + second + alone)


@pytest.mark.slow
def test_the_speed_up_is_against_the_same_chat_at_block_size_one(tiny_chat, tmp_path):
    chat = {"prompts": [["w20 w21 w20 w21", "w30"]], "max_new_tokens": 20}
    sut.generate(GenerateOptions(model=tiny_chat, **chat, draft="ngram", speed_up=True, out=tmp_path))
    drafted, plain = map(sut.RunResult.load, (tmp_path, tmp_path / "block-size-1"))
    assert logged(drafted.out, "int32") == logged(plain.out, "int32")
    assert (drafted.backend["block_size"], plain.backend["block_size"]) == (12, 1)
    assert drafted.backend["speed_up"] == drafted.tokens_per_second / plain.tokens_per_second


@pytest.mark.slow
def test_habanas_flags_give_an_int64_log_that_scores(tiny_llama, tiny_dataset, tmp_path, monkeypatch, capfd):
    log, out = tmp_path / "logs", tmp_path / "out"
    flags = f"--model_name_or_path {tiny_llama} --dataset {tiny_dataset} --n_iterations 2 --batch_size 3"
    flags += f" --max_input_tokens 50 --max_new_tokens 8 --use_kv_cache --output_dir {out} --log_path {log}"
    monkeypatch.setattr(sys, "argv", ["llama_greedy.py", *flags.split()])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(Path(__file__).parents[2] / "scripts/llama_greedy.py"), run_name="__main__")
    cut = [prompt[:50] for prompt in tiny.prompts(24)[:6]]
    assert logged(log, "int64") == tiny.oracle_answers(tiny_llama, cut, RULES)
    assert "Batch 2: " in capfd.readouterr().err
    assert sut.score(out, samples=6).token_dtype == "int64"


@pytest.mark.slow
def test_a_failure_keeps_the_finished_answers_and_gives_no_figure(tiny_llama, tiny_dataset, tmp_path):
    options = GenerateOptions(
        model=tiny_llama, dataset=tiny_dataset, device="tests.suts:Raises", batch_size=1, in_batches=True
    )
    options.out = tmp_path
    answers, result = sut.generate(options)
    assert (answers, result.exit_code, result.tokens_per_second) == ([], 3, None)
    assert len((tmp_path / "generations.jsonl").read_text().splitlines()) == 9


@pytest.mark.slow
def test_gpt2_in_float16_continues_text_in_any_script(tmp_path):
    prompts = ["The capital of France is", "Столица России"]
    model, out = "openai-community/gpt2", tmp_path / "out"
    answers, result = sut.generate(
        GenerateOptions(model=model, prompts=prompts, dtype="float16", max_new_tokens=4, out=out)
    )
    assert (result.engine, result.dtype) == ("transformers", "float16")
    assert answers[0].text == " the capital of the"
    assert [answer.output_tokens for answer in answers] == [4, 4]


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_trusted(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    flags = {"model": model, "prompts": ["w20 w21"], "max_new_tokens": 8, "out": tmp_path / "out"}
    with pytest.raises(InputError, match="--trust-remote-code"):
        sut.generate(GenerateOptions(**flags))
    sut.generate(GenerateOptions(**flags, trust_remote_code=True))
    assert logged(tmp_path / "out", "int32") == tiny.oracle_answers(tiny_llama, [[20, 21]], RULES)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, [3, 20, 4]), ({"raw": True}, [20]), ({"thinking": False}, [3, 20, 4, 5])],
)
def test_the_template_and_its_switch(tiny_chat, options, tokens):
    assert workload(tiny_chat, prompts=["w20"], **options).dataset.prompt(0).tolist() == tokens


@pytest.mark.parametrize(
    ("options", "method", "temperature"),
    [
        ({"seed": 3}, "greedy", 0),
        ({"top_p": 0.5}, "sampling", 1),
        ({"temperature": 0.2, "top_k": 4}, "sampling", 0.2),
        ({"repetition_penalty": 1.2}, "greedy", 0),
    ],
)
def test_flags_choose_the_decoding(tiny_chat, options, method, temperature):
    decoding = workload(tiny_chat, prompts=["w20"], **options).rules.decoding
    assert (decoding.method, decoding.temperature) == (method, temperature)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["w20", " "]}, "row 1 is an empty prompt"),
        ({"prompts": [["w20", "w21"]]}, "need a chat template"),
        ({"prompts": ["w20 " * 510]}, "exceed the model's context"),
        ({"prompts": ["w20"], "dataset": "rows.pkl"}, "only one"),
        ({"prompts": ["w20"], "top_p": 1.5}, "--top-p must be at most 1"),
        ({"raw": True}, "act on prompts"),
    ],
)
def test_mistakes_are_named(tiny_llama, options, message):
    with pytest.raises(InputError, match=message):
        workload(tiny_llama, **options)


@pytest.mark.parametrize(
    ("name", "content", "chats"),
    [
        ("a.txt", "\ufeffОдин, два\r\n\r\n三\r\n", [["Один, два"], ["三"]]),  # noqa: RUF001
        ("a.jsonl", '{"turns": ["a", "b"]}\n{"turns": ["c"]}', [["a", "b"], ["c"]]),
        ("a.csv", "id;Prompt\n1;a, b\n", [["a, b"]]),
    ],
)
def test_prompt_files(tmp_path, name, content, chats):
    (tmp_path / name).write_bytes(content.encode())
    assert [chat.turns for chat in read_chats(tmp_path / name)[0]] == chats
