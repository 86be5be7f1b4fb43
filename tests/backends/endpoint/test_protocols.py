"""Where servers differ: their fields, their limits, and what they say of speculation and precision."""

import json
from dataclasses import replace

import numpy as np
import pytest

from sut import Inbox, InputError, Request, StopRules
from sut.backends.endpoint.protocols.base import MODEL_CARD, SERVERS_LOG
from sut.backends.endpoint.protocols.facts import UNNAMED, Speculation
from sut.backends.endpoint.protocols.nvidia import Dynamo
from sut.harness.division import forbidden_in_closed
from sut.records.declarations import Declarations
from sut.request import Listener
from sut.workloads.benchmark import load_benchmark
from tests import tiny
from tests.backends.endpoint.conftest import RULES
from tests.backends.endpoint.mocks import NOISE, Sglang, TensorRtLlm, Vllm, expected

PROMPTS = tiny.prompts(4)
EAGLE = "nvidia/gpt-oss-120b-Eagle3-long-context"


def sglang(**settings):
    return Sglang(pages={"/server_info": {"version": "1.0.1", "model_path": "r1"} | settings})


def vllms_config(speculation="None", dtype="torch.bfloat16", quantization=None):
    return (
        f"model='r1', speculative_config={speculation}, trust_remote_code=False, dtype={dtype}, "
        f"max_seq_len=512, quantization={quantization}, kv_cache_dtype=auto, device_config=cuda"
    )


def vllm(*speculation, **settings):
    return Vllm(pages={"/server_info": {"vllm_config": vllms_config(*speculation, **settings)}})


def declared(sut):
    return Declarations.of(json.loads(json.dumps(sut.describe())))


@pytest.mark.parametrize("eos", ["sent", "counted", "uncounted"])
@pytest.mark.parametrize(("scenario", "owner"), [("Offline", "tensorrt_llm"), ("Server", "a-router")])
def test_tensorrt_llm_gives_every_id_with_or_without_its_eos(start, load, eos, scenario, owner):
    sut = load(start(TensorRtLlm(eos=eos, owner=owner)), scenario=scenario, accuracy=True)
    assert tiny.answers(sut, PROMPTS) == list(map(expected, PROMPTS))
    assert sut.engine == "trtllm"


@pytest.mark.parametrize("mock", [Vllm, Sglang, TensorRtLlm])
def test_an_exact_length_is_asked_for_as_such(start, load, mock):
    server = start(mock())
    assert tiny.answers(load(server, rules=StopRules(9, 9)), [[20, 21]]) == [[20, 21, 2] * 3]
    sent = server.bodies[-1].get("sampling_params", server.bodies[-1])
    limits = [value for name, value in sent.items() if name.startswith(("min_", "max_")) and "tokens" in name]
    assert (limits, sent["ignore_eos"], sent["stop_token_ids"]) == ([9, 9], True, [])


@pytest.mark.parametrize("mock", [Vllm, Sglang])
@pytest.mark.parametrize(
    ("rules", "options", "interval"),
    [
        (StopRules(250), {}, 100),
        (StopRules(250), {"stream_interval": 7}, 7),
        (StopRules(250), {"stream_interval": 1}, None),
        (StopRules(250, stop_sequences=((99,),)), {}, None),
    ],
)
def test_a_stream_gathers_its_tokens_unless_a_stop_sequence_may_end_it(
    start, load, mock, rules, options, interval
):
    server = start(mock(has_interval=True))
    sut = load(server, rules=rules, longest=4, accuracy=True, **options)
    assert tiny.answers(sut, [[20]]) == [[20, 2] * 125]
    assert server.bodies[-1].get("sampling_params", server.bodies[-1]).get("stream_interval") == interval


@pytest.mark.parametrize("mock", [Vllm, Sglang])
def test_a_server_that_refuses_the_interval_goes_without(start, load, mock):
    sut = load(start(mock(refuses=("stream_interval",))))
    assert tiny.answers(sut, PROMPTS) == list(map(expected, PROMPTS))
    assert (sut.engine, sut.describe()["servers"][0]["stream_interval"]) == (mock.name, 1)


def test_sglang_without_a_tokenizer_is_held_to_the_minimum_here(start, load):
    server = start(replace(sglang(skip_tokenizer_init=True), tokenizer_shift=None))
    sut = load(server, rules=replace(RULES, min_new_tokens=3), accuracy=True)
    assert tiny.answers(sut, [[20, 21]]) == [[20, 21, 20, 20, 21, 20, 21, 20, 2]]
    assert server.bodies[-2]["sampling_params"]["logit_bias"].keys() == set(map(str, tiny.EOS))
    assert "was not checked" in sut.setup.watcher.messages[0]
    assert NOISE not in tiny.answers(load(server), [[20, 21]])[0]


def test_sglangs_context_is_bound_by_its_pool_of_kv(start, load):
    with pytest.raises(InputError, match="exceed the 310"):
        load(start(sglang(max_total_num_tokens=310)))


def test_room_grows_with_the_servers_engines(start, load):
    metrics = "".join(f'vllm:cache_config_info{{cache_dtype="fp8",engine="{n}"}} 1.0\n' for n in range(2))
    sut = load(start(Vllm(pages={"/metrics": metrics})))
    assert (sut.batch_size, sut.describe()["kv_dtype"]) == (2048, "fp8")
    engines = [{"effective_max_running_requests_per_dp": 1200}] * 2
    assert load(start(sglang(internal_states=engines))).batch_size == 3000


@pytest.mark.parametrize(
    ("capacity", "scenario", "noted"), [(9, "Server", True), (2, "Server", False), (9, "Offline", False)]
)
def test_our_own_cap_is_noted_when_it_binds(start, load, capacity, scenario, noted):
    server = start(sglang(internal_states=[{"effective_max_running_requests_per_dp": capacity}]))
    sut = load(server, batch_size=2, scenario=scenario)
    tiny.answers(sut, PROMPTS[:2])
    assert (sut.setup.watcher.messages, sut.describe()["requests_held_back"]) == ([], 0)
    tiny.answers(sut, PROMPTS * 2)
    assert ["at most 2 in flight" in note for note in sut.setup.watcher.messages] == [True] * noted


MTP = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "speculative_eagle_topk": 1}
DRAFTS = "vllm:spec_decode_num_drafts_total{} 0.0\n" + "".join(
    f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="0",position="{n}"}} 0.0\n' for n in range(3)
)


@pytest.mark.parametrize(
    ("server", "benchmark", "fault"),
    [
        (sglang(**MTP), "deepseek-r1", None),
        (sglang(**MTP, speculative_draft_model_path="r1"), "deepseek-r1", None),
        (sglang(**MTP, speculative_draft_model_path=EAGLE), "gpt-oss-120b", None),
        (sglang(**MTP), "llama2-70b", "no speculation in Interactive, and this uses mtp"),
        (sglang(**MTP | {"speculative_num_steps": 5}), "deepseek-r1", "this drafts 5 with a top-k of 1"),
        (sglang(**MTP | {"speculative_eagle_topk": 4}), "deepseek-r1", "this drafts 3 with a top-k of 4"),
        (sglang(speculative_algorithm="NGRAM"), "deepseek-r1", "this uses ngram"),
        (vllm("SpeculativeConfig(method='mtp', model='r1', num_spec_tokens=3)"), "deepseek-r1", None),
        (vllm("SpeculativeConfig(method='ngram', model=None, num_spec_tokens=3)"), "deepseek-r1", "ngram"),
        (Vllm(pages={"/metrics": DRAFTS}), "deepseek-r1", "does not name"),
        (Sglang(speculates=True), "deepseek-r1", "does not name"),
        (TensorRtLlm(speculates=True), "llama2-70b", "does not name"),
        (vllm(), "llama2-70b", None),
    ],
)
def test_speculation_is_seen_and_held_to_the_closed_divisions_rules(start, load, server, benchmark, fault):
    used = declared(load(start(server)))
    faults = [text for text, _ in forbidden_in_closed(used, load_benchmark(benchmark), "Interactive")]
    assert [fault in text for text in faults] == [True] * bool(fault)
    assert used.draft_is_unnamed == (fault == "does not name")
    assert not used.speculation_is_unseen


@pytest.mark.parametrize("traffic", [{"input_tokens": 20}, {"output_tokens": 20}])
def test_made_up_traffic_is_refused_only_where_the_server_speculates(start, load, traffic):
    load(start(Sglang()), **traffic)
    for server in (sglang(**MTP), Sglang(speculates=True)):
        with pytest.raises(InputError, match="would show a false gain"):
            load(start(server), **traffic)


def test_a_server_that_would_not_show_its_speculation_is_declared_so(start, load):
    sut = load(start(Vllm(pages={"/metrics": "process_open_fds 20.0\n"})))
    assert declared(sut).speculation_is_unseen


def published(method):
    settings = {"nextn": 3, "source": "backend_config", "method": method}
    return f"Published TRT-LLM spec decode runtime metadata: {settings}\n"


def logged(*speculation):
    return (
        f"Initializing a V1 LLM engine (v1) with config: {vllms_config(*speculation, quantization='fp8')}\n"
    )


@pytest.mark.parametrize(
    ("log", "speculation", "quantisation"),
    [
        ("", None, None),
        (published("MTP"), Speculation("mtp", 3), None),
        (published("NGram"), Speculation("ngram", 3), None),
        (published("EAGLE"), Speculation(UNNAMED, 3), None),
        (logged(), None, "fp8"),
        (
            logged(f"SpeculativeConfig(method='eagle3', model='{EAGLE}', num_spec_tokens=3)")
            + published("eagle3"),
            Speculation(EAGLE, 3),
            "fp8",
        ),
    ],
)
def test_dynamos_workers_tell_their_settings_in_the_log(tiny_files, log, speculation, quantisation):
    facts = Dynamo(tiny_files).learn({MODEL_CARD: {}, SERVERS_LOG: log})
    assert (facts.speculation, facts.quantisation) == (speculation, quantisation)
    assert facts.hides_speculation == (not quantisation)


@pytest.mark.parametrize(
    ("server", "asked", "dtype"),
    [
        (vllm(), "fp8", "bfloat16"),
        (vllm(quantization="fp8"), "auto", "fp8"),
        (vllm(quantization="compressed-tensors"), "int4", "int4"),
        (vllm(quantization="mxfp4"), "fp8", "mxfp4"),
        (vllm(quantization="awq_marlin"), "int8", "int4"),
        (sglang(dtype="half", quantization=None), "auto", "float16"),
        (sglang(dtype="auto", quantization=None), "auto", "unknown"),
    ],
)
def test_the_servers_word_on_its_precision_stands(start, load, server, asked, dtype):
    assert load(start(server), dtype=asked).dtype == dtype


def test_a_request_that_is_given_up_is_hung_up_on(start, load):
    class Impatient(Listener):
        def first_token(self, request):
            request.cancel()

    sut = load(server := start(Vllm()), rules=StopRules(200))
    server.pause = 0.02  # the rest would take 4 s
    sut.serve(Inbox.holding([request := Request(0, np.array([20]), sut.setup.rules, Impatient())]))
    server.__exit__()
    assert (request.output, server.hang_ups) == ([20], 1)
