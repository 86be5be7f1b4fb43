"""The limits in docs/data.md: what is within them loads, and what is beyond is refused before it is held."""

import gzip
import json
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from accuracy import read_accuracy_txt
from accuracy.log import read_entries
from qsl import InputError, files, load_dataset
from qsl.chats import read_chats
from qsl.files import MIB
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.summary import read_summary
from sut.loadgen.settings.conf import read_conf
from sut.workloads.benchmark import load_benchmark

ROW = b'{"tok_input": [1, 2]}\n'


@pytest.mark.parametrize(
    ("name", "read", "mib"),
    [
        ("a.pkl", load_dataset, 4096),
        ("a.parquet", load_dataset, 4096),
        ("prompts.txt", read_chats, 4096),
        ("log.json", read_entries, 4096),
        ("detail.txt", DetailLog.read_file, 1024),
        ("summary.txt", read_summary, 64),
        ("accuracy.txt", read_accuracy_txt, 64),
        ("user.conf", read_conf, 1),
        ("a.yaml", lambda path: load_benchmark(str(path)), 1),
    ],
)
def test_a_file_one_byte_too_large(tmp_path, name, read, mib):
    (path := tmp_path / name).touch()
    os.truncate(path, mib * MIB + 1)  # sparse, so it takes no space
    with pytest.raises(InputError, match=f"{name} holds more than the limit of {mib:,} MiB"):
        read(path)


def test_size_and_expansion_count_decompressed_bytes(tmp_path, monkeypatch):
    path, content = tmp_path / "a.jsonl.gz", ROW + b"\n" * 50_000
    path.write_bytes(gzip.compress(content))
    assert files.read_text(path, len(content)) == content.decode()
    with pytest.raises(InputError, match="holds more than the limit"):
        files.read_text(path, len(content) - 1)
    monkeypatch.setattr(files, "EXPANSION_ALLOWANCE", 10_000)
    with pytest.raises(InputError, match="100 times its size"):
        load_dataset(path)
    path.write_bytes(gzip.compress(content, compresslevel=0))
    assert len(load_dataset(path)) == 1


@pytest.mark.parametrize("rows", [[[1] * 1000] * 100, ["x" * 1000] * 1000], ids=["values", "dictionary"])
def test_parquet_counts_as_decoded(tmp_path, monkeypatch, rows):
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"tok_input": [[1]] * len(rows), "other": rows}), path, row_group_size=500)
    assert len(load_dataset(path)) == len(rows)
    monkeypatch.setattr(files, "EXPANSION_ALLOWANCE", 10_000)
    with pytest.raises(InputError, match="100 times its size"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", lambda names: f"{','.join(names)}\n{','.join(['[1]'] * len(names))}"),
        ("a.jsonl", lambda names: json.dumps({name: [1] for name in names})),
    ],
)
def test_columns(tmp_path, name, text):
    names = ["tok_input", *map(str, range(1000))]
    (path := tmp_path / name).write_text(text(names[:-1]))
    assert len(load_dataset(path)) == 1
    path.write_text(text(names))
    with pytest.raises(InputError, match="1,001 columns, and the limit is 1,000"):
        load_dataset(path)


@pytest.mark.parametrize("read", [load_dataset, read_entries, DetailLog.read_file])
def test_json_nested_too_deeply(tmp_path, read):
    (tmp_path / "a.json").write_text("[" * 200_000)
    with pytest.raises(InputError, match="nested too deeply"):
        read(tmp_path / "a.json")


@pytest.mark.slow
def test_small_files_that_stand_for_gigabytes_are_refused_under_a_memory_cap(tmp_path):
    text = pa.DictionaryArray.from_arrays(pa.array([0] * 8192), pa.array(["x" * MIB]))
    parquet.write_table(pa.table({"input": text}), tmp_path / "repeats.parquet", store_schema=False)
    contents = {
        "blank.jsonl.gz": gzip.compress(b"\n" * 16 * MIB) * 512,
        "objects.json": b"[" + b"{}," * 30_000_000 + b"{}]",
        "shared.pkl": pickle.dumps([{"tok_input": [1] * 100_000}] * 100_000),
        "nested.pkl": pickle.dumps([{"tok_input": [[[[1] * 1000] * 1000] * 1000] * 1000}]),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    causes = {
        "repeats.parquet": "100 times its size",
        "blank.jsonl.gz": "100 times its size",
        "shared.pkl": "2,147,483,648 tokens or characters",
        "nested.pkl": "is not a list of token ids",
        "objects.json": "does not fit in memory",
    }
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.test_limits", *(tmp_path / name for name in causes)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},  # its own reserves address space ahead
        text=True,
    )
    for line, (name, cause) in zip(printed.splitlines(), causes.items(), strict=True):
        assert name in line
        assert cause in line


if __name__ == "__main__":
    import pandas  # noqa: F401  Its libraries are no part of what a file may take.

    cap = psutil.Process().memory_info().vms + 1024 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for argument in sys.argv[1:]:
        try:
            load_dataset(argument)
        except InputError as error:
            print(error)
