"""Each file format as a Table."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from qsl.errors import InputError
from qsl.files import EXPANSION_ALLOWANCE, check_size, format_suffix, open_bytes, reading, require_file
from qsl.pickles import PICKLE_SUFFIXES, read_pickle
from qsl.readers.delimited import read_delimited
from qsl.readers.json_text import read_json
from qsl.table import PROMPT_COLUMNS, REFERENCE_COLUMNS, TOKEN_COLUMNS, Table, spelling, table_of_arrow

_TEXT_READERS = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
SUFFIXES = (*PICKLE_SUFFIXES, ".parquet", *_TEXT_READERS)
_VALUE_BYTES = 8  # a list's pointer, or an int64
_BATCH_ROWS = 4096


def read_table(path: Path, *, trust_pickle: bool, names: Iterable[str | None] = ()) -> Table:
    """`names` are columns that the caller will ask for. With the usual ones, they show where a header is."""
    with reading(path):
        require_file(path)
        suffix = format_suffix(path)
        if suffix not in SUFFIXES:
            raise InputError(f"{path}: unknown format; the name must end in one of {', '.join(SUFFIXES)}")
        if not path.stat().st_size:
            raise InputError(f"{path} is empty")
        if suffix in PICKLE_SUFFIXES:
            return read_pickle(path, trusted=trust_pickle)
        if suffix == ".parquet":
            return _read_parquet(path)
        wanted = (*TOKEN_COLUMNS, *PROMPT_COLUMNS, *REFERENCE_COLUMNS, *names)
        return _TEXT_READERS[suffix](path, frozenset(spelling(name) for name in wanted if name))


def _read_parquet(path: Path) -> Table:
    import pyarrow as pa
    from pyarrow import parquet

    with open_bytes(path) as stream:
        file = parquet.ParquetFile(stream)
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        sizes = [group.total_byte_size for group in groups]
        check_size(path, max(sum(sizes), _VALUE_BYTES * values))
        # Those sizes count a repeated text once, so the batches are measured too.
        # No text is longer than its row group, which bounds what one batch can hold.
        rows = min(EXPANSION_ALLOWANCE // max([1, *sizes]) + 1, _BATCH_ROWS)
        batches, size = [], 0
        for batch in file.iter_batches(rows, use_threads=False):
            batches.append(batch)
            size += batch.nbytes
            check_size(path, size)
        return table_of_arrow(str(path), pa.Table.from_batches(batches, file.schema_arrow))
