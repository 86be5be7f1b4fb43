import random
import re
from pathlib import Path

import pytest

from accuracy import score_log
from accuracy.log import LOG_NAME, read_entries
from accuracy.payload import find_token_dtype, token_ids
from qsl import InputError

PUBLISHED = Path(__file__).parents[3] / "shared/data/published"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="../shared/data/published is absent")


@pytest.fixture
def score(tokenizer):
    return lambda log, **options: score_log(log, ["one", "two"], tokenizer, **options)


def test_random_tokens_come_back_in_either_type(write_log):
    rng = random.Random(0)
    for _ in range(200):
        dtype, counts = rng.choice(["int32", "int64"]), rng.choice([True, False])
        outputs = [[rng.randrange(200_000) for _ in range(rng.choice([0, 1, 2, 9]))] for _ in range(3)]
        log = write_log(outputs, dtype, counts)
        entries = read_entries(log)
        found = find_token_dtype(entries, None, log)
        assert [token_ids(entry, found, 200_000, log).tolist() for entry in entries] == outputs


def test_id_zero_does_not_make_int32_look_like_int64(write_log, score):
    assert score(write_log([[5, 0, 7, 0]])).scores["gen_tok_len"] == 4
    assert score(write_log([[5, 0, 7, 0], [5, 6]], counts=False)).scores["gen_tok_len"] == 6
    assert score(write_log([[5, 0, 7, 0]], counts=False), token_dtype="int32").scores["gen_tok_len"] == 4


@pytest.mark.parametrize(("written", "forced"), [("int32", "int64"), ("int64", "int32")])
@pytest.mark.parametrize("counts", [True, False])
def test_a_forced_type_may_not_contradict_the_log(write_log, score, written, forced, counts):
    log = write_log([list(range(10, 20))], written, counts)
    assert score(log, token_dtype=written).token_dtype == written
    with pytest.raises(InputError, match=f"holds {written} tokens.*not {forced}"):
        score(log, token_dtype=forced)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"data": "0A00000"}, r"entry 1 \(qsl_idx 1\) has an odd number of hex digits"),
        ({"data": "0A00000G"}, "entry 1.*not hexadecimal"),
        ({"data": [10]}, "entry 1.*not hexadecimal"),
        ({"data": "0A0000"}, "entry 1.*3 bytes"),
        ({"data": "0A00000000000000" * 8}, "mixes token types"),
        ({"data": "0000204100003041"}, "entry 1.*holds floats"),
        ({"data": "", "qsl_idx": 2}, "outside the dataset's 2 rows.*another dataset"),
        ({"data": "", "qsl_idx": -1}, "outside the dataset"),
        ({"data": "", "qsl_idx": "1"}, "entry 1 lacks an integer qsl_idx"),
        ([49152], "entry 1.*token id 49152.*another model"),
        ([5, -100], "entry 1.*token id -100"),
    ],
)
def test_a_faulty_entry_is_named(write_log, score, second, message):
    with pytest.raises(InputError, match=message):
        score(write_log([[10, 49151], second]))


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"token_data": "00002041"}, "first token (token_data) was reported as a float in entry 1"),
        ({"token_data": "0B000000"}, "first token (token_data) is not the answer's first in entry 1"),
        ({"token_count": 5}, "entry 1 (qsl_idx 1) claims 5 tokens and holds 2"),
    ],
)
def test_misreported_tokens_are_diagnosed(write_log, score, fields, warning):
    good = {"data": "0A0000000B000000", "token_data": "0A000000", "token_count": 2}
    (given,) = score(write_log([good, {**good, **fields}])).warnings
    assert warning in given


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:60] + "\n\n...\n\n" + text[-60:], "truncated for submission"),
        (lambda text: "[\n]\n", "performance run"),
        (lambda text: ":::MLLOG {}", "not a LoadGen accuracy log"),
        (lambda text: text.replace("},", "}"), "damaged at line 3"),
    ],
)
def test_unusable_logs_say_why(write_log, score, change, message):
    log = write_log(["one", "two"])
    log.write_text(change(log.read_text()))
    with pytest.raises(InputError, match=message):
        score(log)


def test_a_log_cut_anywhere_is_called_truncated(write_log):
    log = write_log(["one", "two"])
    text = log.read_text().rstrip()
    for length in range(1, len(text)):
        log.write_text(text[:length])
        with pytest.raises(InputError, match="is truncated"):
            read_entries(log)


def test_damaged_hex_is_named_or_gives_the_ids_that_it_spells(write_log):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        digits = list(b"".join(rng.randrange(1, 60_000).to_bytes(4, "little") for _ in range(5)).hex())
        start = rng.randrange(len(digits))
        digits[start : start + rng.choice([0, 1, 1, 8])] = rng.choices(
            "0019aF-x\u0661", k=rng.choice([0, 1, 1])
        )
        data = "".join(digits)
        words = [data[at : at + 8] for at in range(0, len(data), 8)]
        well_formed = all(re.fullmatch("[0-9a-fA-F]{8}", word) for word in words)
        spelt = [int(word[6:] + word[4:6] + word[2:4] + word[:2], 16) for word in words if well_formed]
        log = write_log([[5, 6], {"data": data}])
        try:
            entries = read_entries(log)
            ids = token_ids(entries[1], find_token_dtype(entries, None, log), 2**16, log)
        except InputError as error:
            assert "entry 1 (qsl_idx 1)" in str(error)
            assert not well_formed or max(spelt) >= 2**16
            refused += 1
        else:
            assert ids.tolist() == spelt
    assert 50 < refused < 250


def test_a_log_saved_on_windows(write_log, score):
    log = write_log(["one", "three"])
    expected = score(log)
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert score(log) == expected


def test_a_folder_without_a_log(tmp_path, score):
    with pytest.raises(InputError, match=f"{LOG_NAME} does not exist"):
        score(tmp_path)


@needs_published
def test_a_real_complete_log():
    log = PUBLISHED / "unofficial-jshim0978-llama3.1-8b-offline-accuracy10" / LOG_NAME
    entries = read_entries(log)
    assert sorted(entry.qsl_idx for entry in entries) == list(range(10))
    assert find_token_dtype(entries, None, log) == "int32"
    assert token_ids(entries[0], "int32", 128_256, log)[:2].tolist() == [0x2D0, 0xEB32]


@needs_published
@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("v4.0-habana-llama2-70b-server", "truncated for submission"),
        ("unofficial-jshim0978-llama3.1-8b-server-invalid", "performance run"),
    ],
)
def test_real_logs_that_cannot_be_scored(score, folder, message):
    with pytest.raises(InputError, match=message):
        score(PUBLISHED / folder)
