"""Tokens pass however official files relate them to their text, but not with another tokenizer."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from qsl import InputError, load_dataset

TEXTS = [
    "The harbour council met on Tuesday to discuss the new ferry, and voted to buy two of them. " * 3,
    "def mean(values):\n    return sum(values) / len(values)\n\n\nprint(mean([1, 2, 3]))\n",
    "Hi",
    "東京の天気を教えてください。",
]
INSTRUCTION = (
    "Write a short summary of the report below, and add nothing of your own to it.\n\n{}\n\nSummary:"
)
RELATIONS = {
    "plain": lambda encode, text: (encode(text), text),
    "two BOS and a last token": lambda encode, text: ([1, 1, *encode(text), 216], f"<|im_start|>{text}"),
    "instruction": lambda encode, text: (encode(INSTRUCTION.format(text)), text),
    "cut short": lambda encode, text: (encode(INSTRUCTION.format(text * 99))[:70], text * 99),
    "cut at the start": lambda encode, text: (
        encode(f"Read this. {text * 999}")[-50:],
        f"Read this. {text * 999}",
    ),
    "padded": lambda encode, text: ([0] * 5000 + encode(text), text),
}


@pytest.fixture(scope="module")
def other_tokenizer(tmp_path_factory):
    other = Tokenizer(models.BPE())
    other.pre_tokenizer = pre_tokenizers.ByteLevel()
    other.train_from_iterator([*TEXTS, INSTRUCTION], trainers.BpeTrainer(show_progress=False))
    other.save(str(path := tmp_path_factory.mktemp("other") / "tokenizer.json"))
    return path


@pytest.mark.parametrize("relation", RELATIONS)
def test_only_the_files_own_tokenizer_passes(jsonl, smol, tokenizer, other_tokenizer, relation):
    rows = [RELATIONS[relation](tokenizer.encode, text) for text in TEXTS]
    path = jsonl(*({"tok_input": ids, "input": text} for ids, text in rows))
    assert load_dataset(path, tokenizer_file=smol.folder / "tokenizer.json").notes == ()
    with pytest.raises(InputError, match=r"tokenised for another model.*row 0 reads.*sut prepare"):
        load_dataset(path, tokenizer_file=other_tokenizer)


def test_words_that_the_tokenizer_does_not_know_are_no_mismatch(jsonl, tiny_llama):
    path = jsonl({"tok_input": [0, 20, 0], "input": "unknown w20 words"})
    assert load_dataset(path, tokenizer_file=tiny_llama / "tokenizer.json").tokens.tolist() == [0, 20, 0]


def test_without_a_tokenizer_a_note_says_that_nothing_was_checked(jsonl, tmp_path):
    absent = tmp_path / "tokenizer.json"
    (note,) = load_dataset(jsonl({"tok_input": [1], "input": "a"}), tokenizer_file=absent).notes
    assert "not checked, since the model has no tokenizer" in note
    assert load_dataset(jsonl({"tok_input": [1], "input": ""}), tokenizer_file=absent).notes == ()


def test_a_model_without_tokenizer_json_is_checked_all_the_same(jsonl, tokenizer, tmp_path):
    path = jsonl({"tok_input": tokenizer.encode(TEXTS[0])[::-1], "input": TEXTS[0]})
    with pytest.raises(InputError, match="tokenised for another model"):
        load_dataset(path, tokenizer=lambda: tokenizer, tokenizer_file=tmp_path / "tokenizer.json")
