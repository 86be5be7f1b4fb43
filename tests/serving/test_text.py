"""Streamed text adds up to the tokenizer's own decoding, and stop strings are found across tokens."""

import random
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from sut.serving.text import UNFINISHED, StopStrings, TextStream, Vocabulary

TEXT = "Grüße, 世界 🙂🦜 and it 's n't a ' quote ' ."


def vocabulary_of(tokenizer):
    return Vocabulary(SimpleNamespace(vocab_size=len(tokenizer), has_tokenizer=True, tokenizer=tokenizer))


def like_llama_2():
    """Spaces are marks, the first is dropped, and other characters fall back to bytes."""
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abn'.", "▁a", "▁▁"]
    model = tokenizers.models.BPE({name: token for token, name in enumerate(names)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def tidying():
    names = ["</s>", "a", "b", ".", ",", "'", "n't", "'s", "'ve", "n", "r"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({n: t for t, n in enumerate(names)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", clean_up_tokenization_spaces=True
    )


def pieces(vocabulary, tokens, skip_special=True):
    stream = TextStream(vocabulary, vocabulary.special if skip_special else frozenset())
    return [*map(stream.add, tokens), stream.rest()]


@pytest.fixture(scope="module", params=["bytes", "fallback", "tidying"])
def vocabulary(request, smol):
    made = {"bytes": lambda: smol.tokenizer, "fallback": like_llama_2, "tidying": tidying}
    return vocabulary_of(made[request.param]())


def test_no_piece_ends_inside_a_character(vocabulary):
    tokens = vocabulary.tokenizer.encode(TEXT, add_special_tokens=False)
    *streamed, rest = pieces(vocabulary, tokens)
    assert UNFINISHED not in "".join(streamed)
    assert "".join(streamed) + rest == vocabulary.tokenizer.decode(tokens)
    assert len(rest) < 4


@pytest.mark.parametrize("skip_special", [True, False])
def test_any_tokens_add_up_to_their_decoding(vocabulary, skip_special):
    generator, tokenizer = random.Random(0), vocabulary.tokenizer
    likely = [*tokenizer.encode(TEXT), tokenizer.eos_token_id, *range(len(tokenizer))[-11:]]
    for _ in range(300):
        tokens = generator.choices(likely, k=generator.randint(1, 12))
        whole = tokenizer.decode(tokens, skip_special_tokens=skip_special)
        assert "".join(pieces(vocabulary, tokens, skip_special)) == whole


def test_a_completion_keeps_the_space_that_opens_it():
    vocabulary = vocabulary_of(like_llama_2())
    tokens = vocabulary.tokenizer.convert_tokens_to_ids(["▁▁", "▁a"])
    stream = TextStream(vocabulary, frozenset(), continues=True)
    assert "".join(map(stream.add, tokens)) == "   a"


def test_broken_characters_stream_as_they_come(smol):
    vocabulary, generator = vocabulary_of(smol.tokenizer), random.Random(0)
    parts = smol.tokenizer.convert_tokens_to_ids(list("ï¿½ðŁ¦ľa"))  # the bytes of U+FFFD, a parrot and a
    for tokens in (parts[:3] * 50, parts[:1] * 50, *(generator.choices(parts, k=30) for _ in range(200))):
        *streamed, rest = pieces(vocabulary, tokens)
        assert "".join(streamed) + rest == smol.tokenizer.decode(tokens)
        assert len(rest) <= 1


def test_a_stop_string_is_found_however_the_text_is_split():
    generator = random.Random(0)
    for _ in range(1000):
        stops = ["".join(generator.choices("abc", k=generator.randint(2, 4))) for _ in range(2)]
        split = ["".join(generator.choices("abc", k=generator.randint(1, 3))) for _ in range(6)]
        text, finder, given = "".join(split), StopStrings(stops, keeps_stop=True), ""
        for piece in split:
            given += "" if finder.found else finder.add(piece, may_stop=True)
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
        assert (given + finder.held, finder.found) == (text[:end], end is not None)
