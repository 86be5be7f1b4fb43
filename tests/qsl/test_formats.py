"""Every format, and every way of saving it, gives the same three rows or a message naming the cause."""

import hashlib
import json
import os
import pickle
import random
import subprocess
import sys
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qsl import Columns, InputError, load_dataset, load_references
from qsl.pickles import write_pickle
from qsl.readers import read_table

TOKENS = [[1, 20, 300], [4], [50, 6]]
ANSWERS = ["één", "two", "three"]
RECORDS = [{"tok_input": ids, "output": answer} for ids, answer in zip(TOKENS, ANSWERS, strict=True)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'tok_input,output\n"[1, 20, 300]",één\n[4],two\n"[50, 6]",three\n'

# Each was written by the pandas in its name: a shuffled index; list, tuple and array cells; Arrow
# strings, a category and a nullable integer.
PICKLES = Path(__file__).parent / "pickles"


def assert_holds_the_rows(path, **options):
    dataset = load_dataset(path, **options)
    assert [dataset.prompt(row).tolist() for row in range(len(dataset))] == TOKENS
    assert dataset.references == ANSWERS
    assert dataset.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("version", ["1.5.3", "2.1.4", "3.1.2"])
def test_pickles_of_each_pandas(version):
    if pd.__version__.startswith(("2.1.", "2.2.")) and version != "2.1.4":
        pytest.skip("before 2.3, pandas cannot itself rebuild other versions' Arrow strings")
    assert_holds_the_rows(PICKLES / f"pandas-{version}.pkl")


def test_time_zones_as_pandas_2_writes_them():
    """With pytz, and beside interval, period, Decimal and UUID columns."""
    assert_holds_the_rows(PICKLES / "pandas-2.1.4-times.pkl")


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst", ".zip"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_compressed_pickles(tmp_path, suffix, protocol):
    path = tmp_path / f"data.pkl{suffix}"
    pd.DataFrame(RECORDS, index=["c", "a", "b"]).to_pickle(path, protocol=protocol)
    assert_holds_the_rows(path)


@pytest.mark.parametrize("suffix", [".GZ", ".bz2", ".xz", ".zst", ".zip"])
def test_compressed_text(tmp_path, suffix):
    path = tmp_path / f"data [1].jsonl{suffix}"
    pd.DataFrame(RECORDS).to_json(path, orient="records", lines=True)
    assert_holds_the_rows(path)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="cannot be read"):
        load_dataset(path)


def test_an_archive_of_several_files_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.jsonl.zip", "w") as archive:
        archive.writestr("a.jsonl", JSONL)
        archive.writestr("b.jsonl", JSONL)
    with pytest.raises(InputError, match=r"must hold one file.*a\.jsonl.*b\.jsonl"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("name", "inner"),
    [("data.jsonl.zip", "data.jsonl"), ("Archive.zip", "data.pkl"), ("my.zip", "my/data.csv")],
)
@pytest.mark.parametrize("trusted", [False, True])
def test_a_zip_from_macos(tmp_path, name, inner, trusted):
    content = {".jsonl": JSONL, ".pkl": pickle.dumps(RECORDS), ".csv": CSV}[Path(inner).suffix]
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        for extra in ("my/", "my/.DS_Store", "__MACOSX/", f"__MACOSX/._{Path(inner).name}"):
            archive.writestr(extra, "")
        archive.writestr(inner, content)
    assert_holds_the_rows(tmp_path / name, trust_pickle=trusted)


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("index", [[10, 2, 1], ["c", "a", "b"]])
@pytest.mark.parametrize("indent", [0, 2])
def test_each_layout_of_to_json(tmp_path, orient, index, indent):
    pd.DataFrame(RECORDS, index=index).to_json(tmp_path / "data.json", orient=orient, indent=indent)
    assert_holds_the_rows(tmp_path / "data.json")


@pytest.mark.parametrize(
    "content", [{"version": 1, "data": RECORDS}, {"rows": RECORDS}, {"tok_input": TOKENS, "output": ANSWERS}]
)
def test_rows_or_columns_inside_an_object(tmp_path, content):
    (tmp_path / "data.json").write_text(json.dumps(content))
    assert_holds_the_rows(tmp_path / "data.json")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_lone_row_is_not_taken_for_a_table(tmp_path, indent):
    (tmp_path / "data.json").write_text(json.dumps({"tok_input": [4, 5], "data": [{"a": 1}]}, indent=indent))
    assert load_dataset(tmp_path / "data.json").lengths.tolist() == [2]


@pytest.mark.parametrize(
    "title", ["My data\n", "My data,\n,\n", "Run 3; 5 May, 2025\n\n", '"Draft\nsep=x y\n']
)
def test_a_title_is_skipped_with_a_note(tmp_path, title):
    (path := tmp_path / "data.csv").write_text(title + CSV)
    assert_holds_the_rows(path)
    (note,) = load_dataset(path).notes
    assert f"the title above line {len(title.splitlines()) + 1} is skipped" in note


def test_a_title_with_a_comma_is_as_wide_as_the_header_and_still_skipped(tmp_path):
    (path := tmp_path / "data.csv").write_text("Exported Jan 3, 2026\nid,output\n1,a\n2,b\n")
    assert load_references(path) == ["a", "b"]


def test_the_header_is_found_by_the_names_that_are_asked_for(tmp_path):
    (path := tmp_path / "data.csv").write_text("Quiz\nanswer\ntext\nb\n")
    assert load_references(path, Columns(reference="answer")) == ["text", "b"]


@pytest.mark.parametrize(
    ("name", "text", "cells", "note"),
    [
        ("a.tsv", 'output\tid\n"Hi," I said\t1\n"open\t2\n', ['"Hi," I said', '"open'], ""),
        ("a.tsv", 'id\toutput\n1\t"if a:\n\tb"\n2\t"c\n""d"""\n', ["if a:\n\tb", 'c\n"d"'], ""),
        ("a.tsv", 'output\n"a\nb"\nc\n', ["a\nb", "c"], "quotes join lines 2 to 3 into one row"),
        ("a.csv", "output\na\n\nb\n\n", ["a", "b"], "skipped 1 blank line in its one column, from line 3"),
        ("a.csv", 'output\na\n""\nb\n', ["a", "", "b"], ""),
        ("a.csv", "sep=;\noutput\na, b\n", ["a, b"], ""),
    ],
)
def test_no_row_is_lost_without_a_word(tmp_path, name, text, cells, note):
    (tmp_path / name).write_text(text)
    table = read_table(tmp_path / name, trust_pickle=False)
    assert table.texts("output") == cells
    assert [note in told for told in table.notes] == [True] * bool(note)


@pytest.mark.parametrize("suffix", [".pkl", ".parquet"])
def test_unused_columns_of_other_types(tmp_path, suffix):
    days = pd.date_range("2025", periods=3, tz="Europe/Paris")
    frame = pd.DataFrame(RECORDS, index=days).assign(
        zoned=days,
        offset=days.tz_convert("+05:30"),
        month=pd.period_range("2025", periods=3, freq="M"),
        span=pd.interval_range(0, 3),
        price=Decimal("1.50"),
    )
    if suffix == ".pkl":
        others = {
            "id": uuid.uuid4(),
            "bin": pd.cut([1, 2, 3], 2),
            "local": days.tz_convert("dateutil/Asia/Tokyo"),
        }
        frame.assign(**others).to_pickle(tmp_path / "data.pkl")
    else:
        frame.to_parquet(tmp_path / "data.parquet")
    assert_holds_the_rows(tmp_path / f"data{suffix}")


def test_getattr_is_allowed_only_for_a_time_zone(tmp_path):
    (tmp_path / "data.pkl").write_bytes(pickle.dumps([{"tok_input": [1], "method": "a".upper}]))
    with pytest.raises(InputError, match=r"refers to builtins\.getattr"):
        load_dataset(tmp_path / "data.pkl")


def test_a_prepared_pickle_is_read_without_pandas(tmp_path):
    write_pickle(path := tmp_path / "data.pkl.gz", {"tok_input": TOKENS, "output": ANSWERS})
    assert_holds_the_rows(path)
    program = "import sys, qsl; qsl.load_dataset(sys.argv[1]); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).strip() == "False"


def test_pickled_list_of_rows(tmp_path):
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(RECORDS))
    assert_holds_the_rows(tmp_path / "data.pkl")


def test_parquet(tmp_path):
    pd.DataFrame(RECORDS, index=[9, 3, 5]).to_parquet(tmp_path / "data.parquet")
    assert_holds_the_rows(tmp_path / "data.parquet")


def test_a_pickle_runs_no_code_unless_trusted(tmp_path):
    marker = tmp_path / "ran"

    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(marker),)

    path = tmp_path / "data.pkl"
    pd.DataFrame(RECORDS).assign(extra=MakesFolder()).to_pickle(path)
    with pytest.raises(InputError, match=r"refers to os\.makedirs.*--trust-pickle"):
        load_dataset(path)
    assert not marker.exists()
    assert_holds_the_rows(path, trust_pickle=True)
    assert marker.exists()


def test_tensor_cells_in_a_trusted_pickle(tmp_path):
    torch = pytest.importorskip("torch")
    rows = [{**record, "tok_input": torch.tensor([record["tok_input"]])} for record in RECORDS]
    for content in (rows, pd.DataFrame(rows)):
        (tmp_path / "data.pkl").write_bytes(pickle.dumps(content))
        assert_holds_the_rows(tmp_path / "data.pkl", trust_pickle=True)
    with pytest.raises(InputError, match=r"refers to torch.*--trust-pickle"):
        load_dataset(tmp_path / "data.pkl")


@pytest.mark.parametrize(
    "cell", [tuple, np.array, json.dumps, lambda ids: [ids], lambda ids: np.array([ids])]
)
def test_token_cells_of_each_type(tmp_path, cell):
    frame = pd.DataFrame({"tok_input": list(map(cell, TOKENS)), "output": ANSWERS}, index=[2, 0.5, "a"])
    frame.to_pickle(tmp_path / "data.pkl")
    assert_holds_the_rows(tmp_path / "data.pkl")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("output", "Output ").replace("tok_input", "TOK_INPUT"),
        lambda text: text.replace("tok_input", "Tok Input"),
    ],
    ids=["clean", "bom", "crlf", "blank-lines", "no-final-newline", "header-case", "header-words"],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.jsonl", JSONL),
        ("lines.json", JSONL),
        ("data.JSON", json.dumps(RECORDS, indent=1)),
        ("data.csv", CSV),
        ("hinted.csv", "sep=,\n" + CSV),
        ("spaced.csv", 'tok_input, output\n"[1, 20, 300]", één\n[4], "two"\n"[50, 6]", three\n'),
        ("semicolons.csv", "tok_input;output\n[1, 20, 300];één\n;\n[4];two\n[50, 6];three\n"),
        ("tabs.csv", "tok_input\toutput\t\n[1, 20, 300]\téén\t\n[4]\ttwo\t\n[50, 6]\tthree\t\n"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_text_files_as_people_save_them(tmp_path, name, text, saved):
    (tmp_path / name).write_bytes(saved(text).encode())
    assert_holds_the_rows(tmp_path / name)


def test_cell_text_is_unchanged(tmp_path):
    cells = ["007", "NA", "1.50", "a;b;c", "two\nlines", "x" * 200_000, "line\u2028separator"]
    (tmp_path / "data.csv").write_text(
        "output\n" + "".join(f'"{cell}"\n' for cell in cells), encoding="utf-8"
    )
    assert load_references(tmp_path / "data.csv") == cells


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"input\nx, y\n", "line 2 has 2 cells, but the header on line 1 has 1"),
        ("a.csv", b'input,output\nx,y\n"open,z\nq,r\n', "line 3 has a stray or unclosed quote"),
        (
            "a.csv",
            b"\nq,kind\nx,text\ny,text\n",
            r"its columns are \['q', 'kind'\], from the header on line 2",
        ),
        ("a.csv", b'prompt\nx\n""\ny\n', r"row 1 is an empty prompt \(line 3\)"),
        ("a.tsv", b'prompt\tid\n"a\t1\nb\t2\nc"\t3\n', "lines 2 to 4 each look like a row"),
        ("a.tsv", b'prompt\tid\n"a ""b"""\t1\n"c\t2\n', "line 3 has a stray or unclosed quote"),
        ("a.json", b'{"a": {"x": "1"}, "b": {"x": "2"}}', "which are columns and which are rows"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists of rows"),
        ("a.json", b'{"columns": ["text"], "data": [["a"], []]}', "row 1 does not have a value for each"),
        ("a.json", b'{\n "data": [\n  {"text": "a"},\n ]\n}', "line [34].*not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b", "text": "c"}', "line 2.*the key 'text' is repeated"),
        ("a.csv", b'tok_input,note\n[1],"a\nb"\n\n[x],c\n', r"row 1, column 'tok_input' .*\(line 5\)"),
        ("a.jsonl", b'{"tok_input": [1]}\n\n{"tok_input": []}', r"row 1.* empty prompt \(line 3\)"),
        ("a.csv", b"input\nx\ninput\ny\n", "line 3 repeats the header"),
        ("a.csv", "input\nx\n".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.csv", b"input,input\nx,y\n", "two columns named 'input'"),
        ("a.csv", b"input,output\n", "has no rows"),
        ("a.csv", b"input,output\ncaf\xe9,y\n", "line 2 is not UTF-8"),
        ("a.jsonl", b'{"input": "x"}\n\n{"input": \n', "line 3.*not valid JSON"),
        ("a.json", b"[1, 2]", "row 0 is not an object"),
        pytest.param("a.json", b"[" * 200_000, "nested too deeply", id="nesting"),
        ("a.json", b"", "is empty"),
        ("a.pkl", pickle.dumps(RECORDS)[:-9], "cut short or is not a pickle"),
        ("a.pkl", pickle.dumps(np.arange(3)), "not a pandas DataFrame"),
        ("a.pkl", b"version https://git-lfs.github.com/spec/v1\n", "not a pickle"),
        ("a.pkl.gz", b"plain text", "cannot be read: Not a gzipped file"),
        ("a.parquet", b"not really parquet", "cannot be read"),
        ("a.xlsx", b"PK", "unknown format"),
    ],
)
def test_faulty_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_dataset(tmp_path / name)


def test_folder_and_missing_file(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        load_dataset(tmp_path)
    with pytest.raises(InputError, match=r"gone\.pkl does not exist"):
        load_dataset(tmp_path / "gone.pkl")
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(InputError, match="is a pipe"):
        load_dataset(tmp_path / "pipe.csv")


@pytest.mark.parametrize(("name", "text"), [("data.jsonl", JSONL), ("data.csv", CSV)], ids=["jsonl", "csv"])
def test_damaged_text_raises_nothing_but_input_errors(tmp_path, name, text):
    rng = random.Random(0)
    refused = 0
    for _ in range(200):
        damaged = bytearray(text.encode())
        damaged[rng.randrange(len(damaged))] = rng.choice(b'{}[]",.\n\0\xff-e')
        (tmp_path / name).write_bytes(damaged)
        try:
            load_dataset(tmp_path / name)
        except InputError as error:
            assert name in str(error)
            refused += 1
    assert refused > 50
