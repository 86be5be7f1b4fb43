"""Constrained output: whatever the masks allow fits the schema, and what a model would write is allowed."""

# ruff: noqa: RUF001  (DeepSeek spells its tokens with wide bars)

import json
import random
from types import SimpleNamespace

import jsonschema
import openai
import pydantic
import pytest

from sut.backends import masks
from sut.serving.errors import ApiError
from sut.serving.grammars import Grammars
from tests.serving.backends import EOS
from tests.serving.calls import call
from tests.serving.schemas import allowed_ids, ramble, random_root
from tests.serving.test_tools import (
    ARGUMENTS,
    BYTES,
    FORMS,
    PROPERTIES,
    Model,
    arguments_of,
    calling,
    order,
    request,
    save_model,
    template_of,
)

PLACE = {"Place": {"type": "object"}}
TOOL = {"name": "run-it", "parameters": {"properties": PROPERTIES, "required": ["times"], "$defs": PLACE}}
NAMED = {"type": "function", "function": {"name": "run-it"}}
JSON = {"type": "json_object"}


FILES = SimpleNamespace(name="m", vocab_size=len(BYTES), has_tokenizer=True, tokenizer=BYTES)
GRAMMARS = Grammars(FILES, {EOS})  # every family has this tokenizer


@pytest.fixture(scope="module", autouse=True)
def _masks():
    masks.prepare_masks(["a token mask"], FILES, {EOS})
    yield
    GRAMMARS.sandbox.close()


class Constrained(Model):
    def __init__(self, template):
        super().__init__(template)
        tokenizer = self.tokenizer
        endings = [*'"]}', "\n</parameter>\n", "</｜DSML｜", *tokenizer.get_added_vocab()]
        self.endings = [tokenizer.encode(each) for each in endings]

    def grammar(self, **fields):
        asked = request(**fields)
        return GRAMMARS.grammar(asked, self.readers.reader(asked, self.prompt_ids(asked)))

    def allows(self, text, **fields):
        mask, tokens = self.grammar(**fields).start(), [*self.tokenizer.encode(text), EOS]
        return all(token in allowed_ids(mask.allowed(tokens[:at])) for at, token in enumerate(tokens))

    def rambles(self, generator, **fields):
        mask = self.grammar(**fields)
        return self.says(ramble(mask, generator, EOS, self.endings)[:-1], **fields)


def tools(**more):
    return [{"function": TOOL | more}, {"function": {"name": "other"}}]


def shaped(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema} | more}


@pytest.fixture(scope="module", params=FORMS)
def family(request):
    return FORMS[request.param], Constrained(template_of(FORMS[request.param]))


def test_what_a_model_writes_by_itself_is_allowed(family):
    form, model = family
    thought = form.thought % "Hm <b>." if form.thought else ""
    one, two = (calling(form, count).replace("\n\n<｜DSML", "<｜DSML").strip() for count in (1, 2))
    one, two = (
        each.replace("{x:true}", '{"x":true}').replace("end｜>\n<｜tool▁calls", "end｜><｜tool▁calls")
        for each in (one, two)
    )
    text, as_json = (thought + form.answer % each for each in ("No <b> tool.", '{"a": [1]}'))
    for fields, expected in [
        ({"tool_choice": "required"}, [True, True, False, False]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [True, False, False, False]),
        ({"tool_choice": NAMED}, [True, False, False, False]),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, [False] * 4),
        ({"tools": tools(strict=True)}, [True, True, True, True]),
        ({"response_format": JSON}, [True, True, False, True]),
    ]:
        expected[1] &= not model.template.family.one_call
        fields = {"tools": tools()} | fields
        assert [
            model.allows(each, **fields) for each in (one, two, text, as_json.replace("{", "{ "))
        ] == expected
    assert not model.allows(one.replace("3", "3.5"), tools=tools(strict=True))
    if not model.template.family.one_call:
        said = thought + "I look.\n\n" + one.removeprefix(form.thought % "Hm.").lstrip()
        assert model.allows(said, tools=tools(strict=True))


def check_random_call(model, seed):
    generator = random.Random(seed)
    schema = random_root(generator, ["object"])
    offered = [{"function": {"name": "run-it", "parameters": schema, "strict": True}}]
    message, reason = model.rambles(generator, tools=offered, tool_choice="required")
    assert (reason, message["content"]) == ("tool_calls", None), message
    for each in message["tool_calls"]:
        jsonschema.validate(json.loads(each["function"]["arguments"]), schema)


def check_random_answer(model, seed):
    schema = random_root(generator := random.Random(seed))
    message, reason = model.rambles(generator, tools=[], response_format=shaped(schema))
    assert reason == "stop"
    jsonschema.validate(json.loads(message["content"]), schema)


def test_whatever_is_allowed_fits_the_schema(family):
    for seed in range(6):
        check_random_call(family[1], seed)
        check_random_answer(family[1], f"{family[0].call}{seed}")


def test_what_cannot_be_enforced_is_refused_unless_it_is_not_strict():
    model, unique = Constrained(template_of(FORMS["qwen3.5"])), {"type": "array", "uniqueItems": True}
    dated = {"properties": {"day": {"type": "string", "format": "date"}}}
    for fields, cause in [
        ({"response_format": shaped(unique)}, "response_format: .*uniqueItems"),
        ({"response_format": shaped(unique | {"x-guidance": {"lenient": True}})}, "uniqueItems"),
        ({"response_format": shaped({"type": "integer", "enum": ["a"]})}, "Unsatisfiable"),
        ({"response_format": shaped({"patternProperties": {f"^a{n}b": {} for n in range(3000)}})}, "0.25 s"),
        ({"tools": tools(parameters=dated, strict=True)}, "tools: .*'format'"),
        ({"tools": tools(parameters={"required": [{}]}, strict=True)}, "a list of names"),
        ({"tools": tools(parameters={"anyOf": [dated, {}]}), "tool_choice": NAMED}, "'anyOf'"),
        ({"tools": tools(name="a>b", strict=True)}, "cannot hold the name"),
        ({"tools": tools(name="gone"), "tool_choice": NAMED}, "no function named 'run-it'"),
        ({"tool_choice": "required"}, "there are no tools"),
    ]:
        with pytest.raises(ApiError, match=cause):
            model.grammar(**{"tools": []} | fields)
    assert model.allows("</think>[1,1]", tools=[], response_format=shaped(unique, strict=False))
    assert model.grammar(tools=tools(parameters=dated), tool_choice="required")


@pytest.mark.parametrize("stop", [{"stop": "3"}, {"stop_token_ids": BYTES.encode("3")}])
def test_an_answer_that_a_stop_cuts_is_not_given_as_whole(stop):
    model, shape = Model(template_of(FORMS["qwen3"])), {"tools": [], "response_format": JSON}
    assert model.says('{"a": 2}', **shape, **stop)[1] == "stop"
    assert model.says('{"a": 3}', **shape, **stop)[1] == "length"
    assert model.says('{"a": 3}', tools=[], **stop)[1] == "stop"
    assert model.says("<think>3", tool_choice="required", **stop)[1] == "length"


def test_a_tool_keeps_the_arguments_behind_a_reference(family):
    form, model = family
    node = TOOL["parameters"] | {"type": "object"}
    parameters = {"$ref": "#/$defs/Node", "$defs": {"Node": node, **node.pop("$defs")}}
    fields = {"tools": tools(parameters=parameters), "tool_choice": "required"}
    (made,) = model.rambles(random.Random(0), **fields | {"tool_choice": NAMED})[0]["tool_calls"]
    assert type(json.loads(made["function"]["arguments"])["times"]) is int
    assert arguments_of(model.says(calling(form), **fields)[0]) == [ARGUMENTS]


def test_tokens_are_held_back_until_the_least_length():
    mask = masks.HeldBack((3, 31, 32, 9999), 2, 64).start()
    assert [set(range(64)) - set(allowed_ids(mask.allowed([0] * n))) for n in (1, 2)] == [{3, 31, 32}, set()]


class River(pydantic.BaseModel):
    name: str
    length: int | None


@pytest.fixture(
    scope="module", params=[pytest.param(replicas, marks=pytest.mark.slow) for replicas in (1, 2)]
)
def server(request, serving, tiny_llama, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("masked"), tiny_llama, template_of(FORMS["qwen3"]))
    with serving(
        "Masked", model=folder, **({"replicas": 2, "threads": 1} if request.param > 1 else {})
    ) as server:
        yield server


def wishing(script):
    return {"model": "m", "messages": [{"role": "user", "content": order(script)}]}


def test_the_openai_package_parses_an_answer_and_knows_a_cut_one(server):
    asked = wishing('<think>Hm.</think>Sure: {"name": "Nile", "length": about 6650} Anything else?')
    (choice,) = server.client.chat.completions.parse(**asked, response_format=River).choices
    assert (choice.message.parsed, choice.message.reasoning_content) == (
        River(name="Nile", length=6650),
        "Hm.",
    )
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(**asked, response_format=River, max_tokens=20)


def test_the_openai_package_gets_the_call_that_it_requires(server):
    asked = wishing(
        'No. <tool_call>\n{"name": "River", "arguments": {"name": "Po", "length": null}}\n</tool_call>'
    )
    offered = [openai.pydantic_function_tool(River)]
    with server.client.chat.completions.stream(**asked, tools=offered, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert choice.message.tool_calls[0].function.parsed_arguments == River(name="Po", length=None)


def test_a_stop_token_waits_for_min_tokens(server):
    body = wishing("a.b.c.d") | {"min_tokens": 3}
    body["stop_token_ids"] = call(server.url, "/tokenize", {"prompt": "."})[1]["tokens"]
    (choice,) = call(server.url, "/v1/chat/completions", body)[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abc", "stop")


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 9}])
def test_only_the_grammar_says_when_an_answer_is_whole(server, fields):
    status, reply = call(server.url, "/v1/completions", {"prompt": "a", "response_format": JSON} | fields)
    assert (status, [reply["error"]["param"]]) == (400, list(fields))
