"""Servers that speak only text or chat."""

import json
from dataclasses import replace

import numpy as np
import pytest

from accuracy.log import LOG_NAME, log_text, read_entries
from sut import InputError, StopRules, score
from sut.backends.endpoint.protocols import ServerFailure
from sut.backends.endpoint.protocols.prompt_text import PromptText
from sut.request import Decoding
from tests import tiny
from tests.backends.endpoint.conftest import RULES
from tests.backends.endpoint.mocks import OpenAi, Retokenised, expected

PROMPTS = tiny.prompts(5)
CHAT = ("/v1/chat/completions",)


@pytest.mark.parametrize(
    ("server", "protocol"),
    [
        (OpenAi(), "text"),
        (OpenAi(counts=False, per_chunk=3), "text"),
        (OpenAi(paths=CHAT), "chat"),
        (OpenAi(template=30), "chat"),  # as Ollama, which wraps a completion's prompt too
        (OpenAi(template=30, paths=("/v1/completions",)), "text"),
        (OpenAi(paths=CHAT, refuses=("min_tokens", "max_tokens")), "chat"),
    ],
)
@pytest.mark.parametrize("accuracy", [True, False])
def test_the_protocol_is_found_and_the_answers_are_the_servers(start, load, server, protocol, accuracy):
    sut = load(start(server), accuracy=accuracy)
    assert tiny.answers(sut, PROMPTS) == list(map(expected, PROMPTS))
    facts, (note,) = sut.describe(), sut.setup.watcher.messages
    assert (sut.engine, facts["text_only"]) == (protocol, True)
    assert "cannot be submitted" in note
    counted = "counted_by_usage" if server.counts and not accuracy else "counted_by_tokenising"
    assert facts["servers"][0][counted] == len(PROMPTS)


@pytest.mark.parametrize(("hidden", "count"), [(2, 6), (-1, 3)])
def test_a_timed_answer_has_the_servers_count_and_a_scored_one_its_text(start, load, hidden, count):
    server = start(OpenAi())
    timed, scored = load(server), load(server, accuracy=True)
    server.hidden = hidden
    (answer,) = tiny.answers(timed, [[20, 21, 22]])
    assert (len(answer), answer[-1]) == (count, tiny.EOS[0])
    assert tiny.answers(scored, [[20, 21, 22]]) == [[20, 21, 22, tiny.EOS[0]]]


@pytest.mark.parametrize("counts", [True, False])
def test_an_answer_at_the_maximum_has_that_length(start, load, counts):
    sut = load(start(OpenAi(counts=counts)), rules=replace(RULES, max_new_tokens=3))
    assert tiny.answers(sut, [[20, 21, 22, 23]]) == [[20, 21, 22]]


@pytest.mark.slow
def test_the_finish_reason_tells_which_answers_were_cut_off(start, command, tiny_llama, tmp_path):
    prompts = [[20, 21, 22, 24, 25], [20, 23, 23], [20, 23, 23, 24], [20, 30, 31]]
    rows = [{"tok_input": prompt, "output": tiny.text(prompt)} for prompt in prompts]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    (benchmark := tmp_path / "own.yaml").write_text(
        "name: own\ngeneration: {max_new_tokens: 4, stop_sequences: [[30]]}"
    )
    inputs = ["--benchmark", benchmark, "--model", tiny_llama, "--dataset", data]
    done = command("run", *inputs, "--accuracy", "--endpoint", start(Retokenised()).url)
    assert json.loads(done.stdout)["at_token_limit"] == score(tmp_path / "out").at_token_limit == 2
    logged = sorted(read_entries(tmp_path / "out" / LOG_NAME), key=lambda entry: entry.qsl_idx)
    assert [np.frombuffer(entry.data, "<i4").tolist() for entry in logged] == [
        [20, 21, 24],
        [20, 23, 23, 23, 23, tiny.EOS[0]],
        [20, 23, 23, 23, 23, 24],
        [20, 30],
    ]
    (tmp_path / "out/result.json").unlink()  # a short answer without an EOS may then have been cut, or not
    inputs = {"benchmark": str(benchmark), "model": str(tiny_llama), "dataset": data}
    assert score(tmp_path / "out", **inputs).at_token_limit is None
    ends = {0: [20, 21, 22, 24], 1: [20, 21, 22, tiny.EOS[0]], 2: [20, 21, 22, 30], 3: [20, 30]}
    (tmp_path / LOG_NAME).write_text(log_text({row: np.int32(ids).tobytes() for row, ids in ends.items()}))
    assert score(tmp_path / LOG_NAME, **inputs).at_token_limit == 1


def test_top_k_is_never_left_out(start, load):
    rules = replace(RULES, decoding=Decoding(temperature=1, top_k=5))
    load(server := start(OpenAi(refuses=("min_tokens",))), rules=rules)
    assert server.bodies[-1]["top_k"] == 5
    with pytest.raises(InputError, match=r"not permitted: \{'top_k'"):
        load(start(OpenAi(refuses=("top_k",))), rules=rules)


def test_a_server_that_cannot_be_held_to_a_length_says_so(start, load):
    with pytest.raises(ServerFailure, match=r"after 3 tokens, and the minimum is 9\. It follows neither"):
        tiny.answers(load(start(OpenAi()), rules=StopRules(9, 9)), [[20, 21]])


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "cut its stream"), ("cap", "a limit of its own"), (429, "HTTP 429")]
)
def test_a_broken_answer_gives_no_figure(start, load, fault, cause):
    sut = load(server := start(OpenAi()))
    server.fault = fault
    with pytest.raises(ServerFailure, match=cause):
        tiny.answers(sut, PROMPTS[1:2])


@pytest.mark.parametrize(
    ("added", "read"), [(-100, "200 tokens of"), (-20, "280 tokens of"), (300, "600 tokens for")]
)
def test_a_prompt_that_the_server_cuts_or_doubles_fails(start, load, added, read):
    sut = load(server := start(OpenAi()))
    server.template = added
    with pytest.raises(ServerFailure, match=f"read {read} a prompt of 300"):
        tiny.answers(sut, PROMPTS[1:2])


def test_a_server_that_refuses_llama_cpps_fields_still_gets_the_others(start, load):
    load(server := start(OpenAi(refuses=("cache_prompt",))))
    assert {"cache_salt", "ignore_eos"} <= server.bodies[-1].keys()


def test_a_compliance_test_is_refused(start, load, tmp_path):
    with pytest.raises(InputError, match="A compliance test needs token ids"):
        load(start(OpenAi()), audit_conf=tmp_path / "audit.config")


@pytest.mark.parametrize(
    "roles",
    [["user"], ["system", "user"], ["user", "assistant", "user"], ["system", "user", "assistant", "user"]],
)
def test_the_chat_template_is_taken_off_again(smol, roles):
    messages = [{"role": role, "content": f"Line {n},\n in 東京 ."} for n, role in enumerate(roles)]
    text = smol.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompts, ids = PromptText(smol.tokenizer), smol.tokenizer.encode(text)
    assert (prompts.chat(ids), prompts.completion(ids)) == ((messages, None), text)
    assert prompts.chat(smol.tokenizer.encode("Plain")) == ([{"role": "user", "content": "Plain"}], None)
    with pytest.raises(ServerFailure, match="cannot be taken off"):
        prompts.chat(smol.tokenizer.encode(text + "The answer begins"))


@pytest.mark.slow
def test_an_official_run_by_text_enters_no_division(start, command, tiny_llama, tiny_dataset):
    inputs = ["--benchmark", "llama3.1-8b", "--model", tiny_llama, "--dataset", tiny_dataset]
    done = command("run", *inputs, "--samples", 4, "--endpoint", start(OpenAi()).url)
    result = json.loads(done.stdout)
    assert (done.returncode, result["division"], result["submittable"]) == (0, None, False)
    assert any("gave text" in reason for reason in result["division_reasons"])
