"""Tools and reasoning: small templates in each family's form, and a backend that says what it is told to."""

# ruff: noqa: RUF001  (DeepSeek spells its tokens with wide bars)

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import tokenizers
import transformers

import sut
from sut.serving import chats
from sut.serving.answers import Readers
from sut.serving.chats import ChatTemplate
from sut.serving.choices import Choice
from sut.serving.errors import ApiError
from sut.serving.families import families
from sut.serving.fields import ChatRequest
from sut.serving.replies import Reply
from sut.serving.text import Vocabulary
from tests.serving.backends import EOS, ORDERS

CODE = '    if a < b:\n        print("é", {1: [2]})\n'
ARGUMENTS = {"code": CODE, "times": 3, "where": {"x": True}}
PROPERTIES = {"code": {"type": "string"}, "times": {"type": "integer"}, "where": {"$ref": "#/$defs/Place"}}
TOOLS = [{"type": "function", "function": {"name": "run-it", "parameters": {"properties": PROPERTIES}}}]
AS_JSON = json.dumps(ARGUMENTS)
THINK = "<think>\n%s\n</think>\n\n"


def form(call, thought=None, calls="%s", answer="%s", marks="", opening=""):
    """How a model writes: its reasoning, a call, all its calls, and an answer."""
    return SimpleNamespace(**locals())


FORMS = {
    "qwen3.5": form(
        f"<tool_call>\n<function=run-it>\n<parameter=code>\n{CODE}\n</parameter>\n<parameter=times>\n3\n"
        '</parameter>\n<parameter=where>\n{"x": true}\n</parameter>\n</function>\n</tool_call>\n',
        "%s\n</think>\n\n",
        opening="<think>\n",
    ),
    "qwen3": form(
        f'<tool_call>\n{{"name": "run-it", "arguments": {AS_JSON}}}\n</tool_call>\n',
        THINK,
        marks="<|im_start|>",
    ),
    "llama3": form(
        f'{{"name": "run-it", "parameters": {AS_JSON}}}',
        calls="<|python_tag|>%s<|eom_id|>",
        marks="<|start_header_id|>ipython",
    ),
    "gpt-oss": form(
        f"<|channel|>commentary to=functions.run-it <|constrain|>json<|message|>{AS_JSON}<|call|>",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>%s",
    ),
    "deepseek-v3.2": form(
        f'<｜DSML｜invoke name="run-it">\n'
        f'<｜DSML｜parameter name="code" string="true">{CODE}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="times" string="false">3</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="where" string="false">{"x": true}</｜DSML｜parameter>\n</｜DSML｜invoke>\n',
        "%s</think>",
        calls="\n\n<｜DSML｜function_calls>\n%s</｜DSML｜function_calls>",
        opening="<think>",
    ),
    "deepseek-v3.1": form(
        f"<｜tool▁call▁begin｜>run-it<｜tool▁sep｜>{AS_JSON}<｜tool▁call▁end｜>",
        "%s</think>",
        calls="<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>",
        opening="<think>",
    ),
    "deepseek-r1": form(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>run-it\n```json\n{AS_JSON}\n```<｜tool▁call▁end｜>\n",
        THINK,
        calls="<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>",
    ),
    "gemma4": form(
        f'<|tool_call>call:run-it{{code:<|"|>{CODE}<|"|>,times:3,where:{{x:true}}}}<tool_call|>',
        "<|channel>thought\n%s\n<channel|>",
        calls="%s<|tool_response>",
    ),
}
FORMS["deepseek-v4"] = form(
    **vars(FORMS["deepseek-v3.2"]) | {"calls": FORMS["deepseek-v3.2"].calls.replace("function", "tool")}
)
SPECIAL = [
    *("<|python_tag|>", "<|eom_id|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|end|>"),
    *("<|start|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "｜DSML｜", "<｜tool▁calls▁begin｜>"),
]


def template_of(form):
    """It shows its family's marks in a comment, and writes out all that it is given."""
    return (
        f"{{# {form.marks} {form.calls % form.call} {form.thought} #}}"
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
        "[{{ message.role }}]{{ message.reasoning_content or message.thinking }}{{ message.content }}"
        "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
        f"[{{{{ mood }}}}assistant]{{{{ {form.opening!r} }}}}"
    )


def byte_tokenizer(template):
    names = [*ORDERS, "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["</s>", *SPECIAL])
    inner.add_tokens([*ORDERS, "<think>", "</think>", "<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=template
    )


class Model:
    """The server's way from a request to its reply, without the server."""

    def __init__(self, template):
        self.tokenizer = tokenizer = byte_tokenizer(template)
        files = SimpleNamespace(vocab_size=len(tokenizer), has_tokenizer=True, tokenizer=tokenizer)
        self.vocabulary, self.template = Vocabulary(files), ChatTemplate(tokenizer)
        self.readers = Readers(self.vocabulary, self.template)

    def prompt(self, **fields):
        return self.template.render(request(**fields))

    def prompt_ids(self, asked):
        return np.array(self.tokenizer.encode(self.template.render(asked)))

    def says(self, text, most=9999, **fields):
        prompt = self.prompt_ids(asked := request(**fields))
        stops = tuple((token,) for token in asked.stop_token_ids)
        rules = sut.StopRules(most, eos=frozenset([EOS]), stop_sequences=stops)
        choice = Choice(0, prompt, rules, asked, self.vocabulary, self.readers.reader(asked, prompt))
        choice.extend([*(self.tokenizer.encode(text) if isinstance(text, str) else text), EOS])
        (reply := Reply(asked, "m", [choice])).advance(choice, [])
        return reply.whole()["choices"][0]["message"], choice.finish_reason


def request(**fields):
    return ChatRequest.model_validate(
        {"messages": [{"role": "user", "content": "Go"}], "tools": TOOLS} | fields
    )


def calling(form, count=1):
    return (form.thought % "Hm." if form.thought else "") + form.calls % (form.call * count)


def arguments_of(message):
    assert all(call["function"]["name"] == "run-it" for call in message.get("tool_calls", ()))
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]


@pytest.fixture(scope="module", params=FORMS)
def family(request):
    return FORMS[request.param], Model(template_of(FORMS[request.param]))


def test_every_family_is_tried():
    assert {ChatTemplate(byte_tokenizer(template_of(each))).family.name for each in FORMS.values()} == {
        each.name for each in families()
    }


def test_calls_keep_their_types_and_indentation(family):
    form, model = family
    count = 1 if model.template.family.one_call else 2
    message, reason = model.says(calling(form, count))
    assert (arguments_of(message), message["content"], reason) == ([ARGUMENTS] * count, None, "tool_calls")
    assert message.get("reasoning_content") == (form.thought and "Hm.")
    message, reason = model.says(calling(form, count), parallel_tool_calls=False)
    assert (arguments_of(message), reason) == ([ARGUMENTS], "tool_calls")


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("text", [CODE, '{"name": "Bob", "age": 3}', "Write <think> to=me <"])
def test_an_answer_is_kept_as_written(family, text, tools):
    form, model = family
    thought = {"reasoning_content": "Hm."} if form.thought else {}
    said = model.says((form.thought % "Hm." if thought else "") + form.answer % text, tools=tools)
    assert said == ({"role": "assistant", "content": text} | thought, "stop")


def test_a_call_cut_anywhere_is_whole_or_no_json(family):
    form, model = family
    length, broken = len(model.tokenizer.encode(text := calling(form))), 0
    for most in {*random.Random(0).sample(range(1, length), 20), *range(length - 25, length)}:
        message, reason = model.says(text, most)
        assert reason == "length"
        try:
            assert arguments_of(message) in ([], [ARGUMENTS])
        except json.JSONDecodeError:
            broken += 1
    assert broken


def test_a_malformed_call_is_not_offered_to_be_run(family):
    form, model = family
    text = calling(form).replace("3", "3,,").replace("</parameter>\n</function>", "</function>")
    message, reason = model.says(text)
    assert reason == "stop"
    with pytest.raises(json.JSONDecodeError):
        arguments_of(message)


def test_a_call_without_a_name_spoils_those_beside_it():
    text = calling(form := FORMS["qwen3"]) + '<tool_call>\n{"arguments": {}}\n</tool_call>'
    assert Model(template_of(form)).says(text)[1] == "stop"


def test_what_a_template_would_pass_over_is_refused(monkeypatch):
    template = template_of(FORMS["gpt-oss"])
    calls = [{"function": {"name": "run-it", "arguments": "{}"}}]
    for source, fields, cause in [
        ("{{ messages[0].content }}", {}, "cannot read this model's calls"),
        (template.replace("if tools", "if false"), {}, "leaves them out"),
        (template, {"messages": [{"role": "assistant", "tool_calls": calls * 2}]}, "one call in a message"),
        (
            template.replace("call.function", "0"),
            {"messages": [{"role": "assistant", "tool_calls": calls}], "tools": []},
            "leaves these out",
        ),
        (template, {"chat_template_kwargs": {"enable_thinking": False}}, "no thinking switch"),
        (template, {"reasoning_effort": "low"}, "no such setting"),
    ]:
        with pytest.raises(ApiError, match=cause):
            ChatTemplate(byte_tokenizer(source)).render(request(**fields))
    monkeypatch.setattr(chats, "PARSER_SINCE", (99, 0))
    with pytest.raises(ApiError, match="needs transformers 99"):
        Model(template).prompt()


def test_what_a_template_is_given():
    model = Model(template_of(FORMS["qwen3"]).replace("{{ mood }}", "{{ mood }}{{ thinking }}"))
    developer = [{"role": "developer", "content": "Go"}]
    variables = {"mood": "calm", "enable_thinking": True, "unread": 1}
    prompt = model.prompt(messages=developer, tool_choice="none", chat_template_kwargs=variables)
    assert prompt == "[system]Go[calmTrueassistant]"
    plain = Model("{{ messages[0].role }}{{ messages[0].content }}{# developer #}")
    assert (
        plain.prompt(messages=developer, tools=[], chat_template_kwargs={"enable_thinking": False})
        == "developerGo"
    )


@pytest.mark.parametrize("name", ["deepseek-r1", "deepseek-v3.1"])
def test_tools_and_calls_are_written_for_a_template_that_cannot(name):
    form = FORMS[name]
    model = Model(f"{{# {form.call} #}}{{% for each in messages %}}[{{{{ each.content }}}}]{{% endfor %}}")
    earlier = {"role": "assistant", "tool_calls": [{"function": {"name": "run-it", "arguments": AS_JSON}}]}
    prompt = model.prompt(messages=[{"role": "system", "content": "Be brief."}, earlier])
    assert prompt.startswith("[Be brief.\n\n## Tools")
    assert json.dumps(TOOLS[0]["function"]["parameters"]) in prompt
    assert prompt.endswith(f"[{form.calls % form.call.strip()}]".replace(r"\u00e9", "é"))


def save_model(folder, tiny_llama, template):
    """Without weights, which a scripted backend does not need."""
    (tokenizer := byte_tokenizer(template)).save_pretrained(folder)
    config = json.loads(shutil.copy(tiny_llama / "config.json", folder / "config.json").read_text())
    config |= {"vocab_size": len(tokenizer), "max_position_embeddings": 2**15, "eos_token_id": EOS}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run_tool_loop(client, form, streams):
    """Two turns of calls, and an answer. Gives the last prompt."""
    answer = (form.thought % "So." if form.thought else "") + form.answer % "Done."
    messages = [{"role": "user", "content": "Go"}]
    for turn, script in enumerate([calling(form), calling(form), answer]):
        messages[0]["content"] = f"Go{order(script)}"
        asked = {"model": "m", "messages": messages, "tools": TOOLS, "extra_body": {"return_token_ids": True}}
        if streams:
            with client.chat.completions.stream(**asked) as stream:
                reply = stream.get_final_completion()
        else:
            reply = client.chat.completions.create(**asked)
        (choice,) = reply.choices
        if script is answer:
            assert (choice.message.content, choice.finish_reason) == ("Done.", "stop")
            return reply.prompt_token_ids
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("run-it", ARGUMENTS)
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert getattr(choice.message, "reasoning_content", None) == (form.thought and "Hm.")
        sent_back = choice.message.model_dump() if turn else choice.message
        messages += [sent_back, {"role": "tool", "tool_call_id": call.id, "content": f"result {turn}"}]


def order(script):
    """Spelt as numbers, so that no template reads the marks in it."""
    return ORDERS[0] + ",".join(map(str, BYTES.encode(script))) + ORDERS[1]


BYTES = byte_tokenizer("")


@pytest.fixture(
    scope="module",
    params=[
        "gpt-oss",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("qwen3.5", "llama3", "deepseek-v3.2", "gemma4")
        ),
    ],
)
def served(request, serving, tiny_llama, tmp_path_factory):
    form = FORMS[request.param]
    folder = save_model(tmp_path_factory.mktemp("family"), tiny_llama, template_of(form))
    with serving("Scripted", model=folder) as server:
        server.folder = folder
        yield form, server


@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_package_runs_a_tool_loop(served, streams):
    form, server = served
    prompt = BYTES.decode(run_tool_loop(server.client, form, streams))
    call = json.dumps({"name": "run-it", "arguments": ARGUMENTS}, ensure_ascii=False)
    turn = f"[assistant]{'Hm.' if form.thought else ''}{call}[tool]result"
    assert f"{turn} 0{turn} 1[assistant]" in prompt


def test_a_call_is_named_before_it_ends_and_its_cut_shows(served):
    form, server = served
    messages = [{"role": "user", "content": order(script := calling(form))}]
    asked = {"model": "m", "messages": messages, "tools": TOOLS}
    most = len(BYTES.encode(script[: script.index("print")]))
    *chunks, last = server.client.chat.completions.create(**asked, stream=True, max_tokens=most)
    assert chunks[-1].choices[0].delta.tool_calls[0].function.name == "run-it"
    assert last.choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match=r"tool_choice: .* a token mask"):
        server.client.chat.completions.create(**asked, tool_choice="required")


@pytest.mark.parametrize("served", ["gpt-oss"], indirect=True)
def test_our_own_client_counts_every_token_of_the_reasoning(served, tmp_path):
    form, server = served
    script = (form.thought % "Hm." if form.thought else "") + form.answer % "Done."
    inputs = {"model": server.folder, "endpoint": server.url, "protocol": "chat", "out": tmp_path}
    (answer,), _ = sut.generate(sut.GenerateOptions(prompts=[order(script)], max_new_tokens=200, **inputs))
    assert answer.output_tokens == len(BYTES.encode(script)) + 1
