"""Log-probabilities, echo and penalties, as the `openai` package sees them."""

import math
import time
from types import SimpleNamespace

import openai
import pytest
import tokenizers
import transformers

from sut import SUT, Logprobs
from sut.serving.logprobs import echo
from sut.serving.text import Vocabulary
from tests import tiny
from tests.serving.calls import call

CHAT = [{"role": "user", "content": "w20 w21"}]


class Counting(SUT):
    """Answers 30, 31 and so on. A token's log-probability is minus its id. It forgets those of prompt 99."""

    decodings = ("greedy", "log-probabilities", "prompt log-probabilities")

    def generate(self, batch):
        for request in batch:
            rules, answer = request.rules, range(30, 30 + request.rules.max_new_tokens)
            if rules.logprobs is not None and request.prompt[0] != 99:
                top = [(7, -0.5), (8, -math.inf)][: rules.logprobs]
                tokens = [*request.prompt[1:].tolist() * rules.scores_prompt, *answer]
                request.logprobs += [Logprobs(-token, top) for token in tokens]
            request.extend(answer)


@pytest.fixture(scope="module", params=[{}, pytest.param({"replicas": 2}, marks=pytest.mark.slow)])
def server(serving, request):
    with serving("tests.serving.test_logprobs:Counting", **request.param) as server:
        yield server


def completion(server, **fields):
    """Its text and log-probabilities, which a stream must add up to."""
    create = server.client.completions.create
    (whole,), text, joined = create(model="m", **fields).choices, "", {}
    for event in create(model="m", stream=True, **fields):
        text += event.choices[0].text
        for name, values in event.choices[0].logprobs or ():
            joined.setdefault(name, []).extend(values)
    assert (whole.text, dict(whole.logprobs or ())) == (text, joined)
    return text, joined


@pytest.mark.parametrize("prompt", ["w20 w21", [20, 21]])
def test_an_echoed_prompt_has_logprobs_from_its_second_token(server, prompt):
    text, logprobs = completion(server, prompt=prompt, max_tokens=2, logprobs=1, echo=True)
    assert text == "w20 w21 w30 w31"
    assert logprobs == {
        "tokens": [" w20", " w21", " w30", " w31"],
        "token_logprobs": [None, -21, -30, -31],
        "top_logprobs": [None, *({" w7": -0.5, f" w{token}": -token} for token in (21, 30, 31))],
        "text_offset": [0, 3, 7, 11],
    }
    only_prompt = {name: values[:2] for name, values in logprobs.items()}
    assert completion(server, prompt=prompt, max_tokens=0, logprobs=1, echo=True) == ("w20 w21", only_prompt)
    assert completion(server, prompt=prompt, max_tokens=1, echo=True) == ("w20 w21 w30", {})


def test_text_that_is_held_back_keeps_its_logprobs(server):
    text, logprobs = completion(server, prompt=[20], max_tokens=9, logprobs=0, stop=" w31 w32")
    assert (text, logprobs["token_logprobs"], logprobs["text_offset"]) == (" w30", [-30, -31, -32], [0, 4, 8])


def test_each_prompt_of_a_list_is_echoed(server):
    for prompts in (["w20", "w21 w22"], [[20], [21, 22]], [20]):
        reply = server.client.completions.create(model="m", prompt=prompts, n=2, max_tokens=0, echo=True)
        assert [each.text for each in reply.choices] == ["w20", "w20", "w21 w22", "w21 w22"][
            : 2 * len(prompts)
        ]
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")
    reply = server.client.completions.create(model="m", prompt=[20], max_tokens=0, echo=True, logprobs=0)
    assert reply.choices[0].logprobs.token_logprobs == [None]


class Backwards(SUT):
    """Answers three requests at a time, the last one first, and each with a token of its own."""

    def serve(self, inbox):
        held = []
        while inbox.wait():
            held += inbox.take(1)
            if len(held) == 3 or held[0].rules.is_warm_up:
                while held:
                    request = held.pop()
                    request.extend([30 + len(held)] * request.rules.max_new_tokens)
                    time.sleep(0.05)


def test_choices_that_begin_out_of_order_keep_their_own_text(serving):
    with (
        serving("tests.serving.test_logprobs:Backwards") as server,
        server.client.chat.completions.stream(model="m", messages=CHAT, max_tokens=1, n=3) as helper,
    ):
        choices = helper.until_done().current_completion_snapshot.choices
    assert [(each.index, each.message.content) for each in choices] == [(0, "w30"), (1, "w31"), (2, "w32")]


def test_a_chat_has_an_entry_for_each_token(server):
    fields = {"model": "m", "messages": CHAT, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    content = server.client.chat.completions.create(**fields).choices[0].logprobs.content
    stream = server.client.chat.completions.create(stream=True, **fields)
    assert [entry for event in stream for entry in event.choices[0].logprobs.content] == content
    with server.client.chat.completions.stream(n=2, **fields) as helper:
        choices = helper.until_done().current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [3, 3]
    assert [(each.token, each.logprob, bytes(each.bytes)) for each in content[1:]] == [
        (" w31", -31, b" w31"),
        (" w32", -32, b" w32"),
    ]
    assert [(each.token, each.logprob) for each in content[0].top_logprobs] == [(" w7", -0.5), (" w8", -9999)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [20], "logprobs": 21}, "logprobs"),
        ({"prompt": [20], "max_tokens": 0, "echo": True, "min_tokens": 1}, "min_tokens"),
        ({"prompt": [20] * 250, "n": 1000, "logprobs": 20, "echo": True}, "echo"),
        ({"prompt": [20], "logit_bias": {"211": 1}}, "logit_bias"),
        ({"prompt": [20], "logit_bias": {"20": 1}}, "logit_bias"),  # which this SUT does not declare
        ({"prompt": [20], "min_p": 0.1, "temperature": 0, "frequency_penalty": 1}, "frequency_penalty"),
        ({"messages": CHAT, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": CHAT, "echo": True}, "echo"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    status, reply = call(server.url, f"/v1/{'chat/' * ('messages' in fields)}completions", fields)
    assert (status, reply["error"]["param"]) == (400, param)


def test_a_backend_that_forgets_them_fails_the_request(server):
    with pytest.raises(openai.InternalServerError, match="without its log-probability"):
        server.client.completions.create(model="m", prompt=[99], logprobs=0)


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_the_bytes_of_tokens_add_up_to_the_text(kind):
    if kind == "byte level":
        names = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    else:
        names = ["a", *(f"<0x{byte:02X}>" for byte in range(256))]
    names = {name: token for token, name in enumerate(["<s>", *names])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(names, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    if kind == "byte level":
        inner.pre_tokenizer, inner.decoder = (
            tokenizers.pre_tokenizers.ByteLevel(False),
            tokenizers.decoders.ByteLevel(),
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    vocabulary = Vocabulary(SimpleNamespace(vocab_size=300, has_tokenizer=True, tokenizer=tokenizer))
    names, spellings = zip(*map(vocabulary.spell, tokens := tokenizer.encode("aé€")), strict=True)
    assert (b"".join(spellings).decode(), names[:3]) == ("aé€", ("a", "\\xc3", "\\xa9"))
    assert vocabulary.spell(299) == ("token_id:299", None)
    assert echo(vocabulary, [0, *tokens[:1]], "a") == ("a", [0, 0])
    assert echo(vocabulary, [0, *tokens[:1]], None) == ("<s>a", [0, 3])
    assert echo(vocabulary, tokenizer.encode("a\né€aa"), None)[1] == [0, 1, 2, 2, 3, 3, 3, 4, 5]
    assert echo(vocabulary, tokenizer.encode("aa"), " aa") == (" aa", [0, 2])


@pytest.mark.slow
def test_the_native_engine_scores_and_follows_a_bias(serving, chat_model):
    prompt, oracle = tiny.prompts(2, 70)[1], transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    with serving("cpu", threads=1, dtype="float32", prefix_cache=True) as server:
        fields = {"logit_bias": {"40": 90, "41": 88.5}, "presence_penalty": 2, "frequency_penalty": 2}
        text, logprobs = completion(server, prompt=prompt, max_tokens=2, logprobs=0, echo=True, **fields)
    tokens = [*prompt, 41, 40]
    assert text == tiny.text(tokens)
    rows = tiny.oracle_logits(oracle, tokens[:1], tokens[1:]).log_softmax(1)
    assert logprobs["token_logprobs"][1:] == pytest.approx(rows[range(71), tokens[1:]].tolist(), abs=1e-4)
