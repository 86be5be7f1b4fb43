"""Behind `sut serve`, a server's answer goes on as it comes, although its stream lacks some ids or all."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import normalizers

from sut import Request, StopRules
from sut.backends.endpoint.accumulator import Accumulator
from sut.backends.endpoint.protocols import ChatText, ReplyChunk
from sut.backends.endpoint.protocols.llama_cpp import LlamaCpp
from sut.backends.endpoint.text_accumulator import TextAccumulator
from sut.serving.text import UNFINISHED
from tests.serving.test_text import TEXT, like_llama_2

EOS = 0


def passing_on(kind, protocol, most):
    request = Request(0, np.array([100]), StopRules(most, eos=frozenset([EOS])))
    answer = kind(request, protocol, kind is TextAccumulator)  # text is read, and ids are not all needed
    answer.is_passed_on = True
    return answer, request


@pytest.mark.parametrize("adds_space", [False, True])
def test_text_goes_on_unchanged_and_at_most_a_token_late(smol, adds_space):
    tokenizer, generator = like_llama_2() if adds_space else smol.tokenizer, random.Random(0)
    if adds_space:
        inner = tokenizer.backend_tokenizer
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), inner.normalizer])
    text, chat = f"Unbelievably,\n\n  {TEXT}", ChatText(SimpleNamespace(tokenizer=tokenizer))
    count = len(tokenizer.encode(text, add_special_tokens=False))
    for _ in range(20):
        answer, request = passing_on(TextAccumulator, chat, 200)
        answer.next_completion()
        for start, end in itertools.pairwise([0, *sorted(generator.sample(range(1, len(text)), 15)), None]):
            answer.take(ReplyChunk([], None, text=text[start:end]))
            given = tokenizer.decode(request.output, clean_up_tokenization_spaces=False)
            assert given and text.startswith(given) and len(text[:end]) - len(given) <= len("believ") + 2
        answer.take(ReplyChunk([], "stop"))
        answer.settle()
        assert tokenizer.decode(request.output[:-1], clean_up_tokenization_spaces=False) == text
        assert request.output[-1] == EOS and abs(len(request.output) - 1 - count) <= 3


def test_a_replacement_character_of_several_tokens_goes_on_once():
    chat = ChatText(SimpleNamespace(tokenizer=(tokenizer := like_llama_2())))
    answer, request = passing_on(TextAccumulator, chat, 200)
    answer.next_completion()
    answer.take(ReplyChunk([], "stop", text=f"a{UNFINISHED}"))
    answer.settle()
    assert tokenizer.decode(request.output[:-1]) == f"a{UNFINISHED}"


def test_reasoning_goes_on_between_its_marks(smol):
    answer, request = passing_on(TextAccumulator, ChatText(smol), 200)
    answer.next_completion()
    for said in ({"reasoning": "Let"}, {"reasoning": " me", "text": "It"}, {"text": " is"}):
        answer.take(ReplyChunk([], None, **said))
    assert smol.tokenizer.decode(request.output) == "<think>Let me</think>It"


def as_llama_cpp(model, script, most):
    """The request, how many tokens it had after each event, and the bodies that the server was sent."""
    (answer, request), counts, bodies = passing_on(Accumulator, protocol := LlamaCpp(model), most), [], []
    while not request.done:
        streams, completion = not answer.catch_up, answer.next_completion()
        bodies.append(protocol.encode(completion, streams, None))
        tokens, sent = script[len(completion.prompt) - 1 :][: completion.max_tokens], 0
        for count in range(1, len(tokens) * streams + 1):
            if not (text := model.tokenizer.decode(tokens[sent:count])).endswith(UNFINISHED):
                if not answer.take(ReplyChunk([tokens[count - 1]], None, count, text=text)):
                    break
                sent = count
                counts.append(len(request.output))
        else:
            end = "stop" if tokens[-1] == EOS else "length"
            answer.take(ReplyChunk([] if streams else tokens, end, len(tokens)))
        answer.settle()
    return request, counts, bodies


def test_omitted_ids_are_read_from_the_text(smol):
    script = [*smol.tokenizer.encode(f"🦜 {TEXT}"), EOS]
    request, counts, bodies = as_llama_cpp(smol, script, 200)
    assert (request.output, len(bodies)) == (script, 1)
    assert counts[0] == len(smol.tokenizer.encode("🦜")) > 1


def test_ids_that_the_text_does_not_tell_are_asked_for(smol):
    """Here a character is spelt byte by byte, though it has a token, and the limit may fall inside one."""
    unusual = smol.tokenizer.convert_tokens_to_ids(list("Ã©"))
    script = [*unusual, *smol.tokenizer.encode(" a 🦜 b"), *unusual, EOS]
    for most in range(1, len(script) + 1):
        request, _, bodies = as_llama_cpp(smol, script, most)
        assert request.output == script[:most]
        assert [body["cache_prompt"] for body in bodies] == [False] + [True] * (len(bodies) - 1)
    assert bodies[-1]["stream"]
