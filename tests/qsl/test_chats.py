"""Chats in each layout, and the chat templates that render them."""

import copy
import json

import pandas as pd
import pytest
from tokenizers.normalizers import Replace

from qsl import Columns, InputError, load_dataset, load_references, prepare, tokenise
from qsl.chats import Chat, ChatMessage, read_chats

SAID = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hello"),
    ("user", "Why?"),
    ("assistant", "So."),
]
MESSAGES = [{"role": role, "content": content} for role, content in SAID]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
LAYOUTS = {
    "messages": MESSAGES,
    "conversations": [{"from": SPEAKERS[role], "value": content} for role, content in SAID],
    "prompt": [{"role": role, "content": [{"type": "text", "text": content}]} for role, content in SAID],
}
CHAT = Chat(tuple(ChatMessage(*said) for said in SAID[:-1]), "So.")


@pytest.fixture(scope="module")
def with_template(tokenizer):
    changed = copy.copy(tokenizer)

    def with_template(template):
        changed.chat_template = template
        return changed

    return with_template


@pytest.mark.parametrize("column", LAYOUTS)
@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_a_chat_is_one_prompt_and_its_last_answer_is_the_reference(tmp_path, tokenizer, column, name):
    frame, path = pd.DataFrame({column: [LAYOUTS[column]]}), tmp_path / name
    frame.to_parquet(path) if name == "a.parquet" else frame.to_json(path, orient="records", lines=True)
    expected = tokenizer.apply_chat_template(MESSAGES[:-1], add_generation_prompt=True, return_dict=True)
    loaded = load_dataset(path, tokenizer=lambda: tokenizer, chat_template=True)
    prepared = prepare(str(path), tmp_path / "a.pkl", tokenizer, prompt=None, reference=None)
    assert loaded.tokens.tolist() == prepared.tokens.tolist() == expected["input_ids"]
    assert loaded.references == prepared.references == load_references(path) == ["So."]


def test_a_replay_keeps_the_system_message_and_says_that_it_replaces_the_answers(jsonl):
    (chat,), (note,) = read_chats(jsonl({"messages": MESSAGES}))
    assert chat == CHAT
    assert list(chat.replayed([]).messages) == SAID[:2]
    assert list(chat.replayed(["Mine"]).messages) == [*SAID[:2], ("assistant", "Mine"), SAID[3]]
    assert "own answers take the place of the recorded ones" in note


@pytest.mark.parametrize("written", [json.dumps, str])
def test_turns_as_text(tmp_path, written):
    pd.DataFrame({"turns": [written(["It's", "b"])]}).to_csv(tmp_path / "a.csv")
    assert read_chats(tmp_path / "a.csv") == ([Chat.of(["It's", "b"])], ())


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([], "must be a list of messages"),
        ("['a' 'b']", "must be a list of messages"),
        (MESSAGES[:1], "no message from the user"),
        ([{"role": "tool", "content": "7"}], "not the user's, assistant's or system's"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "is not text"),
        ([{"role": "user", "content": " "}], "empty prompt"),
        ([MESSAGES[1], MESSAGES[0]], "system message after the user's last"),
        (["a", "b"], "several turns and no answers"),
    ],
)
def test_a_chat_that_makes_no_prompt_is_refused(jsonl, cell, message):
    with pytest.raises(InputError, match=f"row 1.*{message}"):
        load_dataset(jsonl({"messages": MESSAGES}, {"messages": cell}))


def test_a_chat_is_not_flattened_without_a_template(tokenizer):
    with pytest.raises(InputError, match="need a chat template"):
        tokenise([CHAT], tokenizer, chat_template=False)


@pytest.mark.parametrize(
    ("row", "left_out"),
    [
        ({"prompt": "a", "input": "b", "instruction": "c"}, "'prompt' and 'instruction'"),
        ({"instruction": "a", "input": ""}, "'instruction'"),
        ({"prompt": "a", "choices": ["b", "c"]}, "'choices'"),
        ({"input": "a", "options": ["b", "c"]}, "'options'"),
        ({"prompt": "a", "article": "b"}, "'article'"),
        ({"messages": MESSAGES, "system": "unheard"}, "'system'"),
        ({"prompt": "a", "messages": MESSAGES}, "'messages'"),
    ],
)
def test_a_column_that_could_be_a_prompt_is_not_left_out(jsonl, tokenizer, tmp_path, row, left_out):
    path = jsonl(row)
    for read in (
        lambda: load_dataset(path, tokenizer=lambda: tokenizer),
        lambda: read_chats(path),
        lambda: prepare(str(path), tmp_path / "a.pkl", tokenizer, prompt=None, reference=None),
    ):
        with pytest.raises(InputError, match=f"would leave out {left_out}.*--prompt"):
            read()


@pytest.mark.parametrize(
    "other",
    [
        {"context": ""},
        {"system": None},
        {"question": "b"},
        {"text": 7},
        {"messages": [{"role": "user", "content": "a b"}]},
    ],
)
def test_a_column_that_adds_nothing_to_the_prompt_is_no_obstacle(jsonl, tokenizer, other):
    assert len(load_dataset(jsonl({"input": "a b"} | other), tokenizer=lambda: tokenizer)) == 1


def test_a_named_column_settles_the_choice(jsonl, tokenizer):
    path = jsonl({"prompt": "a", "input": "b"})
    assert len(load_dataset(path, Columns(text="prompt"), tokenizer=lambda: tokenizer)) == 1


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        (
            "{% for part in messages[0].content %}{{ part['text'] }}{% endfor %}a",
            "a",
            "out the prompt's text",
        ),
        ("{{ messages[0].text }}", "a", "leaves out the prompt's text"),
        ("{{ messages[0].content[:20] }}", "A question that is too long", "leaves 'too' out"),
        ("{{ messages[-1].content }}", CHAT, "leaves out a message of the system"),
        ("{{ messages | rejectattr('role', 'eq', 'assistant') | list }}", CHAT, "a message of the assistant"),
        ("\n{% if %}", "a", "fails on its line 2: Expected an expression"),
        ("{{ messages | nonsense }}", "a", "fails.*nonsense"),
        ("{{ raise_exception('No system role.') }}", CHAT, r"fails: No system role\. Mend"),
        ("{{ messages[0].content + 1 }}", "a", "fails: can only concatenate"),
        ("{{ messages[1].content.strip() }}", "a", "fails: list object has no element 1"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "a", "fails: maximum recursion"),
        ({"tool_use": "a", "rag": "b"}, "a", "fails: .*multiple chat templates"),
        ("", "a", "no chat template"),
    ],
)
def test_a_faulty_template_is_refused(with_template, template, prompt, message):
    with pytest.raises(InputError, match=f"{message}.*--raw"):
        tokenise([prompt], with_template(template), chat_template=True)


@pytest.mark.parametrize(
    ("change", "rendered"),
    [
        ("trim", 'Say\n"hi" /think'),
        ("upper", ' SAY\n"HI" /THINK'),
        ("tojson", r'" Say\n\"hi\" /think"'),
        ("replace('/think', '')", ' Say\n"hi" '),
    ],
)
def test_a_template_may_tidy_a_message(with_template, change, rendered):
    tokenizer = with_template("{{ messages[0].content | " + change + " }}")
    assert tokenizer.batch_decode(tokenise([' Say\n"hi" /think'], tokenizer, chat_template=True)) == [
        rendered
    ]


def test_a_thinking_switch_must_have_an_effect(with_template):
    tokenizer = with_template("{# enable_thinking #}{{ messages[0].content }}")
    with pytest.raises(InputError, match="no thinking switch"):
        tokenise(["a"], tokenizer, chat_template=True, thinking=False)


def test_a_tokenizer_that_drops_spaces_is_refused(tokenizer):
    faulty = copy.deepcopy(tokenizer)
    faulty.backend_tokenizer.normalizer = Replace(" ", "")
    with pytest.raises(InputError, match="drops the spaces"):
        tokenise(["a b"], faulty, chat_template=False)
