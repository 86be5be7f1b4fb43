"""The prefix cache as clients see it."""

import openai
import pytest

import sut
from tests import tiny
from tests.serving.calls import begin_stream, metrics, send
from tests.waiting import wait_until

pytestmark = pytest.mark.slow
PROMPT = tiny.prompts(2, 100)[1]


def cached(server, prompt=PROMPT, n=1, **fields):
    reply = server.client.completions.create(model="m", prompt=prompt, max_tokens=3, n=n, extra_body=fields)
    return reply.usage.prompt_tokens_details.cached_tokens


class Caching(sut.SUT):
    """Has a cache whatever the flags say."""

    def load(self):
        self.seen = set()

    def generate(self, batch):
        for request in batch:
            key = request.rules.cache_salt, request.prompt.tobytes()
            request.cached_tokens = int(key in self.seen)
            self.seen.add(key)
            request.extend([20] * request.rules.max_new_tokens)


def test_a_salt_is_never_dropped(serving):
    with serving(f"{__name__}:Caching") as server:
        assert [cached(server, cache_salt=salt) for salt in (None, None, "a", "b")] == [0, 1, 0, 0]
        with (
            serving("auto", endpoint=server.url, prefix_cache=True) as front,
            pytest.raises(openai.BadRequestError, match="cache_salt"),
        ):
            cached(front, cache_salt="a")


def test_a_count_that_comes_with_an_answers_end_reaches_the_client(serving):
    """As it does from a server behind this one."""
    with (
        serving(f"{__name__}:Caching", prefix_cache=True) as server,
        serving("auto", endpoint=server.url, prefix_cache=True) as front,
    ):
        assert [cached(front), cached(front)] == [0, 1]
    assert front.wait().backend["cached_prompt_tokens"] == 1


def test_clients_are_told_what_came_from_the_cache(serving, chat_model, tiny_dataset, tmp_path):
    with serving("cpu", threads=1, prefix_cache=True) as server:
        assert cached(server, list(range(40))) == 0  # it begins as the warm-up's prompt does
        assert [cached(server, n=3), cached(server, n=3), cached(server, [PROMPT, PROMPT[:70]])] == [
            0,
            96,
            160,
        ]
        assert [cached(server, cache_salt=salt) for salt in "aba"] == [0, 0, 96]
        chat = {"model": "m", "messages": [{"role": "user", "content": tiny.text(PROMPT)}], "max_tokens": 5}
        whole = server.client.chat.completions.create(**chat)
        *events, last = server.client.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}
        )
        assert [each.usage.prompt_tokens_details.cached_tokens for each in (whole, last)] == [0, 96]
        assert "".join(each.choices[0].delta.content for each in events) == whole.choices[0].message.content
        counts = metrics(server.url)
        assert (counts["sut_cached_prompt_tokens_total",], counts["sut_cache_hits_total",]) == (448, 4)
    result = server.wait()
    assert (result.declarations.kv_reuse, result.backend["cached_prompt_tokens"]) == (True, 448)


def test_our_client_sees_reuse_only_where_it_allows_it(serving, chat_model, tmp_path):
    with serving("cpu", threads=1, prefix_cache=True) as server:
        traffic = {"input_tokens": 70, "output_tokens": 2, "total_sample_count": 2, "min_duration": 0.1}
        for allowed in (False, True):
            options = {"endpoint": server.url, "prefix_cache": allowed, "out": tmp_path / str(allowed)}
            result = sut.run(sut.RunOptions(model=chat_model, scenario="SingleStream", **traffic, **options))
            assert (result.samples > 2, result.declarations.kv_reuse) == (True, allowed)
            assert bool(result.backend["servers"][0]["cached_prompt_tokens"]) == allowed
    assert result.backend["cached_prompt_tokens"] == (result.samples - 2) * 64  # none thanks to the warm-up


def test_a_conversation_returns_to_its_replica(serving):
    with serving("cpu", threads=1, replicas=2, prefix_cache=True) as server:
        assert [cached(server, (PROMPT * 4)[: 70 * turn]) for turn in range(1, 6)] == [0, 64, 128, 192, 256]
        assert cached(server, [20] * 70) == 0
    assert sorted(each["samples"] for each in server.wait().backend["replicas"]) == [3, 7]


@pytest.mark.parametrize("replicas", [None, 2])
def test_every_page_returns_under_eviction_preemption_and_clients_that_leave(serving, replicas):
    def kv_use():
        return metrics(server.url)["sut_kv_cache_usage_ratio",]

    with serving("cpu", threads=1, replicas=replicas, prefix_cache=True, kv_memory=0.001) as server:
        assert [cached(server), cached(server)] == [0, 96]
        long = {"max_tokens": 400, "ignore_eos": True}
        staying = [
            send(server.url, "/v1/completions", long | {"prompt": [20 + row] * 40, "n": 8})
            for row in range(8)
        ]
        wait_until(lambda: kv_use() > 0)
        for row in range(4):
            begin_stream(server.url, [40 + row] * 70, **long)[0].close()
        assert {connection.getresponse().status for connection in staying} == {200}
        wait_until(lambda: kv_use() == 0)
        assert cached(server) == 0
    assert server.wait().backend["preemptions"]


def test_without_the_flag_nothing_is_kept_and_shared_answers_are_the_same(serving):
    with serving("cpu", threads=1) as server:
        asked = {"model": "m", "prompt": PROMPT, "max_tokens": 9, "extra_body": {"cache_salt": "a"}}
        one, three = (server.client.completions.create(**asked, n=n) for n in (1, 3))
    assert [each.text for each in three.choices] == [one.choices[0].text] * 3
    assert three.usage.prompt_tokens_details is None
    assert not server.wait().declarations.kv_reuse
