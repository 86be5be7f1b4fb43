"""Reading and writing pandas pickles. A pickle can call any function it names, so names are vetted."""

from __future__ import annotations

import importlib.metadata
import io
import pickle
import tempfile
from contextlib import suppress
from datetime import timedelta, timezone
from pathlib import Path
from typing import IO, Any
from zoneinfo import ZoneInfo

import numpy as np

from qsl.errors import InputError
from qsl.files import open_bytes
from qsl.table import Table, table_of_records

PICKLE_SUFFIXES = (".pkl", ".pickle")

_INTEGER_DTYPES = " ".join(f"{kind}{bits}Dtype" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64))
_FREQUENCIES = (
    "BusinessDay Day Hour Micro Milli Minute MonthBegin MonthEnd Nano QuarterBegin QuarterEnd Second Week "
    "YearBegin YearEnd"
)

# What pandas 1 to 3 write for a frame of text, numbers, lists, arrays, categories, times, intervals and ids.
_DATA_CLASSES = {
    "builtins": "bytearray complex frozenset range set slice",
    "_codecs": "encode",  # how protocol 2 spells bytes
    "collections": "OrderedDict",
    "datetime": "date datetime time timedelta timezone",
    "dateutil.tz._tzfile": "_unpickle tzfile",
    "dateutil.tz.tz": "_ttinfo tzfile tzlocal tzoffset tzutc",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",  # pandas 1.3 wraps new_block in one; it can only wrap names from this list
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "pandas": "ArrowDtype BooleanDtype Categorical CategoricalDtype CategoricalIndex DataFrame DatetimeIndex "
    "DatetimeTZDtype Float32Dtype Float64Dtype Index Interval IntervalDtype IntervalIndex MultiIndex NA "
    "Period PeriodDtype PeriodIndex RangeIndex Series StringDtype TimedeltaIndex Timestamp "
    + _INTEGER_DTYPES,
    "pandas.arrays": "ArrowExtensionArray ArrowStringArray BooleanArray DatetimeArray FloatingArray "
    "IntegerArray IntervalArray PeriodArray StringArray TimedeltaArray",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.interval": "Interval __pyx_unpickle_IntervalMixin",
    "pandas._libs.missing": "NA",
    "pandas._libs.tslibs.nattype": "_nat_unpickle",
    "pandas._libs.tslibs.offsets": _FREQUENCIES,
    "pandas._libs.tslibs.period": "Period",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas.core.arrays.arrow.array": "ArrowExtensionArray",
    "pandas.core.arrays.boolean": "BooleanArray BooleanDtype",
    "pandas.core.arrays.categorical": "Categorical",
    "pandas.core.arrays.datetimes": "DatetimeArray",
    "pandas.core.arrays.floating": "Float32Dtype Float64Dtype FloatingArray",
    "pandas.core.arrays.integer": "IntegerArray " + _INTEGER_DTYPES,
    "pandas.core.arrays.interval": "IntervalArray",
    "pandas.core.arrays.period": "PeriodArray",
    "pandas.core.arrays.string_": "StringArray StringDtype",
    "pandas.core.arrays.string_arrow": "ArrowStringArray",
    "pandas.core.arrays.timedeltas": "TimedeltaArray",
    "pandas.core.dtypes.dtypes": "ArrowDtype CategoricalDtype DatetimeTZDtype IntervalDtype PeriodDtype",
    "pandas.core.frame": "DataFrame",
    "pandas.core.indexes.base": "Index _new_Index",
    "pandas.core.indexes.category": "CategoricalIndex",
    "pandas.core.indexes.datetimes": "DatetimeIndex _new_DatetimeIndex",
    "pandas.core.indexes.interval": "IntervalIndex _new_IntervalIndex",
    "pandas.core.indexes.multi": "MultiIndex",
    "pandas.core.indexes.period": "PeriodIndex",
    "pandas.core.indexes.range": "RangeIndex",
    "pandas.core.indexes.timedeltas": "TimedeltaIndex _new_TimedeltaIndex",
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pandas.core.series": "Series",
    "pyarrow.lib": "_restore_array chunked_array decimal128 field large_list list_ py_buffer timestamp "
    "type_for_alias",
    "uuid": "SafeUUID UUID",
    "zoneinfo": "ZoneInfo",
}
_ALLOWED = {(module, name) for module, names in _DATA_CLASSES.items() for name in names.split()}

# pandas' own compatibility unpickler knows these too, but it is written in Python: too slow for token lists.
_RENAMED = {
    ("pandas._libs.tslibs.nattype", "__nat_unpickle"): ("pandas", "Timestamp"),  # Timestamp(None) is NaT
    ("pandas.core.arrays.arrow.dtype", "ArrowDtype"): ("pandas", "ArrowDtype"),
    ("pandas.core.indexes.numeric", "Float64Index"): ("pandas", "Index"),
    ("pandas.core.indexes.numeric", "Int64Index"): ("pandas", "Index"),
    ("pandas.core.indexes.numeric", "UInt64Index"): ("pandas", "Index"),
    ("pandas.core.internals.blocks", "new_block"): ("pandas._libs.internals", "_unpickle_block"),
    ("numpy.core.multiarray", "_reconstruct"): ("numpy._core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"): ("numpy._core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"): ("numpy._core.numeric", "_frombuffer"),
}

# pandas 1 and 2 keep time zones as pytz's, which pandas 3 no longer installs.
_PYTZ = {
    "_UTC": lambda: timezone.utc,
    "_p": lambda name, *_: ZoneInfo(name),
    "FixedOffset": lambda minutes: timezone(timedelta(minutes=minutes)),
}


def read_pickle(path: Path, *, trusted: bool) -> Table:
    """pandas is slow to import, and neither a list of dicts nor a file from `write_pickle` needs it."""
    with open_bytes(path) as stream:
        try:
            content = _load_trusted(stream) if trusted else _DataUnpickler(stream, path).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise InputError(f"{path} is cut short or is not a pickle: {error}") from error
        except (AttributeError, ImportError, NotImplementedError, TypeError) as error:
            raise InputError(
                f"{path} cannot be rebuilt with pandas {importlib.metadata.version('pandas')} ({error}). "
                "Upgrade pandas, or save the data as Parquet where it was written."
            ) from error
        if isinstance(content, _PlainFrame):
            return Table(str(path), content.columns)
        if isinstance(content, list):
            return table_of_records(str(path), content)
        return _table_of_frame(path, content)


def is_prepared(path: Path) -> bool:
    """Whether `write_pickle` wrote it. An edit saved by pandas has another form."""
    with suppress(InputError), open_bytes(path) as stream:
        return isinstance(_DataUnpickler(stream, path).load(), _PlainFrame)
    return False


class _PlainFrame:
    """Takes the place of DataFrame while a pickle loads, and keeps the columns that `write_pickle` passes."""

    columns: dict[str, list[Any]]

    def __new__(cls, columns: dict[str, list[Any]] | None = None) -> Any:
        if columns is None:  # a pickle that pandas wrote makes an empty frame, and then fills in its state
            import pandas as pd

            return object.__new__(pd.DataFrame)
        frame = super().__new__(cls)
        frame.columns = {str(name): list(cells) for name, cells in columns.items()}
        return frame


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], path: Path) -> None:
        super().__init__(stream)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2 keeps Python 2's name for builtins.
        written = ("builtins" if module == "__builtin__" else module, name)
        home, name = _RENAMED.get(written, written)
        if home == "pytz" and name in _PYTZ:
            return _PYTZ[name]
        if (home, name) == ("builtins", "getattr"):
            return self._zone_loader
        if (home, name) not in _ALLOWED:
            raise self._refusal(f"{module}.{name}")
        if name == "DataFrame":
            return _PlainFrame
        if np.__version__.startswith("1."):
            home = home.replace("numpy._core", "numpy.core")
        return super().find_class(home, name)

    def _zone_loader(self, owner: Any, name: str) -> Any:
        """Takes the place of getattr, which a ZoneInfo is pickled with but which could reach anything."""
        if owner is not ZoneInfo or name != "_unpickle":
            raise self._refusal("builtins.getattr")
        return lambda key, _cached: ZoneInfo(key)

    def _refusal(self, name: str) -> InputError:
        return InputError(
            f"{self._path} refers to {name}, which a dataset does not need. Loading it could "
            "run code from the file; if you trust where it came from, pass --trust-pickle."
        )


def _load_trusted(stream: IO[bytes]) -> Any:
    import pandas as pd

    return pd.read_pickle(io.BytesIO(stream.read()))  # it rewinds for old pickles, which zstd cannot


def _table_of_frame(path: Path, content: Any) -> Table:
    import pandas as pd

    if isinstance(content, dict):
        content = pd.DataFrame(content)
    if not isinstance(content, pd.DataFrame):
        raise InputError(f"{path} holds a {type(content).__name__}, not a pandas DataFrame")
    if content.columns.has_duplicates:
        raise InputError(f"{path} has two columns named {content.columns[content.columns.duplicated()][0]!r}")
    columns = {
        str(name): [None if gap else cell for cell, gap in zip(cells.tolist(), cells.isna(), strict=True)]
        for name, cells in content.items()
    }
    return Table(str(path), columns)


def write_pickle(path: Path, columns: dict[str, list[Any]]) -> None:
    """Write a DataFrame that any pandas can read. `path` appears complete or not at all."""
    import pandas as pd

    class PortableFrame:
        # A pickled DataFrame holds the internals of the pandas and NumPy that wrote it. A call to
        # the constructor with plain lists does not.
        def __reduce__(self) -> tuple[Any, ...]:
            return pd.DataFrame, (columns,)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            partial = Path(folder, path.name)  # the name chooses the compression
            pd.to_pickle(PortableFrame(), partial, protocol=4)
            partial.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}") from error
