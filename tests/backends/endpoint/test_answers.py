"""The ids that reach the harness are the server's, and so are their counts."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from sut import InputError, Request, StopRules
from sut.backends.endpoint.accumulator import Accumulator
from sut.backends.endpoint.protocols import ReplyChunk, ServerFailure
from sut.backends.endpoint.protocols.llama_cpp import LlamaCpp
from sut.request import Decoding, Listener
from tests import tiny
from tests.backends.endpoint.conftest import RULES
from tests.backends.endpoint.mocks import NOISE, Sglang, Vllm, expected

PROMPTS = tiny.prompts(12)
MOCKS = {"vllm": Vllm, "sglang": Sglang, "sglang-incremental": partial(Sglang, incremental=True)}
every_mock = pytest.mark.parametrize("mock", MOCKS.values(), ids=MOCKS)


@every_mock
@pytest.mark.parametrize(("scenario", "per_chunk"), [("Offline", 1), ("Server", 1), ("Server", 3)])
def test_ids_go_in_and_come_out(start, load, mock, scenario, per_chunk):
    server = start(mock(per_chunk=per_chunk))
    sut = load(server, scenario=scenario, accuracy=True)
    assert tiny.answers(sut, PROMPTS) == [expected(prompt) for prompt in PROMPTS]
    assert {body["stream"] for body in server.bodies[2:]} == {scenario == "Server"}
    assert (sut.engine, sut.setup.watcher.messages) == (server.name, [])


@every_mock
@pytest.mark.parametrize(
    ("rules", "answer"),
    [
        (replace(RULES, max_new_tokens=2), [20, 21]),
        (replace(RULES, min_new_tokens=3), [20, 21, NOISE, 20, 21, 2]),
        (StopRules(18), [20, 21, 2] * 6),  # random weights: EOS is ignored
    ],
)
def test_the_server_is_told_the_rules(start, load, mock, rules, answer):
    assert tiny.answers(load(start(mock()), rules=rules), [[20, 21]]) == [answer]


@every_mock
@pytest.mark.parametrize("scenario", ["Offline", "Server"])
def test_a_stop_sequence_split_over_two_chunks_ends_the_output(start, load, mock, scenario):
    server = start(mock(per_chunk=2))
    rules = StopRules(200, stop_sequences=((21, 22),))
    sut = load(server, rules=rules, scenario=scenario, accuracy=True)
    server.pause = 0.02  # the rest would take 2 s
    assert tiny.answers(sut, [[20, 21, 22, 23, 24]]) == [[20, 21, 22]]
    server.__exit__()
    assert server.hang_ups == 1


def test_offline_streams_answers_that_could_outlast_the_watchdog(start, load):
    server = start(Vllm(context=30_000))
    tiny.answers(load(server, scenario="Offline", rules=replace(RULES, max_new_tokens=20_000)), [[20]])
    assert server.bodies[-1]["stream"]


def test_a_line_may_be_longer_than_any_buffer(start, load):
    prompt = [200] * 130_000  # vLLM sends it back in the first event
    assert tiny.answers(load(start(Vllm())), [prompt]) == [expected(prompt)]


@pytest.mark.parametrize(("mock", "seed"), [(Vllm, "seed"), (Sglang, "sampling_seed")])
def test_sampling_has_a_seed_for_each_row_and_beams_are_refused(start, load, mock, seed):
    server = start(mock())
    sampling = replace(RULES, decoding=Decoding(temperature=0.7, top_p=0.9, top_k=5, seed=3))
    tiny.answers(load(server, rules=sampling), [[20], [20]])
    sent = [body.get("sampling_params", body) for body in server.bodies[2:]]
    assert {(each["temperature"], each["top_p"], each["top_k"]) for each in sent} == {(0.7, 0.9, 5)}
    assert len({each[seed] for each in sent}) == 2
    with pytest.raises(InputError, match="beams"):
        load(server, rules=replace(RULES, decoding=Decoding(beams=4)))


def test_a_token_without_an_id_counts_only_if_its_text_came():
    def answer(counted, text, needs_ids=False):
        builder = Accumulator(Request(0, np.array([20]), RULES), LlamaCpp(None), needs_ids)
        builder.next_completion()
        builder.take(ReplyChunk([21, 22], None, text=text))
        builder.take(ReplyChunk([2], "stop", counted))
        builder.settle()
        return builder.request.output

    assert answer(9, "😀😀") == [21, 22, *[0] * 6, 2]
    with pytest.raises(ServerFailure, match="counted 9 tokens, and sent 3"):
        answer(9, "plain words")
    with pytest.raises(ServerFailure, match="dropped token ids: it counted 9 tokens and sent 3"):
        answer(9, "😀😀", needs_ids=True)


class Events(Listener):
    def __init__(self):
        self.heard = []

    def first_token(self, request):
        self.heard.append("first")

    def finished(self, request):
        self.heard.append("finished")


def test_the_first_token_is_reported_at_once_and_the_last_once_the_reply_is_whole():
    events = Events()
    answer = Accumulator(
        Request(0, np.array([20]), replace(RULES, stop_sequences=((1, 3, 4),)), events), LlamaCpp(None), True
    )
    answer.next_completion()
    answer.take(ReplyChunk([], None))
    assert events.heard == []
    answer.take(ReplyChunk([30], None))
    answer.take(ReplyChunk([2], "stop"))
    assert events.heard == ["first"]
    answer.settle()
    assert (events.heard, answer.request.output) == (["first", "finished"], [30, 2])


@pytest.mark.parametrize("seed", range(4))
def test_any_chunking_gives_what_the_stop_rules_give(seed):
    """The server knows one of two EOS ids, no stop sequence and no minimum. Token 9 may get no event."""
    generator = random.Random(seed)

    def model(context, banned):
        choices = random.Random(hash((seed, *context))).sample([2, 3, 4, 5, 6, 7, 8, 9], 3)
        return next(token for token in choices if token not in banned)

    for row in range(300):
        drops = generator.random() < 0.5
        least = 1 if drops else generator.randint(1, 4)
        rules = StopRules(generator.randint(4, 12), least, frozenset([2, 7]), ((4, 5), (3, 3, 6)))
        if drops:  # a dropped token must not make neighbours of a stop sequence's tokens
            rules = replace(rules, eos=frozenset([2]), stop_sequences=((8,),))
        oracle = Request(row, np.array([row]), rules)
        while not oracle.done:
            oracle.add(model([row, *oracle.output], () if oracle.may_stop else rules.eos))
        answer = Accumulator(request := Request(row, oracle.prompt, rules), LlamaCpp(None), not drops)
        while not request.done:
            is_whole = answer.catch_up
            completion, tokens, waiting, end = answer.next_completion(), [], [], None
            while not end:
                banned = completion.eos if completion.min_tokens == completion.max_tokens else ()
                tokens.append(model(completion.prompt + tokens, banned))
                end = (
                    "stop" if tokens[-1] == 2 else "length" if len(tokens) == completion.max_tokens else None
                )
                if tokens[-1] != 9 or not drops or is_whole or len(tokens) == 1:
                    waiting.append(tokens[-1])
                if end or drops or generator.random() < 0.5:
                    if not answer.take(ReplyChunk(waiting, end, len(tokens), text="é" * len(tokens))):
                        break
                    waiting = []
            answer.settle()
        assert len(request.output) == len(oracle.output)
        assert [t for t in request.output if t not in (0, 9)] == [t for t in oracle.output if t != 9]
        assert rules.ends(request.output)
