"""Opening a user's file: compression, the size limits, and failures as messages."""

from __future__ import annotations

import hashlib
import io
import os
import reprlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from qsl.errors import InputError

MIB = 1 << 20
# docs/data.md lists the limits.
MAX_BYTES = 4096 * MIB
MAX_SETTINGS_BYTES = MIB
MAX_PRINTOUT_BYTES = 64 * MIB
MAX_EXPANSION = 100  # text and tokens compress about fivefold
EXPANSION_ALLOWANCE = 256 * MIB  # so that made-up data, whose rows are often all alike, still loads

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def user_path(name: Path | str) -> Path:
    """With ~ expanded. Path.expanduser would raise on the slip ~data for ~/data."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def format_suffix(path: Path) -> str:
    """'.pkl' for data.pkl, for data.PKL.gz, and for an Archive.zip that holds data.pkl."""
    suffix = (path.with_suffix("") if _is_compressed(path) else path).suffix
    if not suffix and path.suffix.lower() == ".zip" and path.is_file():
        with reading(path), zipfile.ZipFile(path) as archive:
            suffix = Path(_only_member(path, archive)).suffix
    return suffix.lower()


def require_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it")
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device; save its content as a file")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong meanwhile becomes an InputError that names the file."""
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory") from None
    except Exception as error:  # each decompressor and parser has its own types; pickle may raise any
        raise InputError(f"{path} cannot be read: {str(error) or type(error).__name__}") from error


@contextmanager
def open_bytes(path: Path, limit: int = MAX_BYTES) -> Iterator[IO[bytes]]:
    """The file's decompressed content. Failures while the caller parses it become InputErrors too."""
    with reading(path):
        require_file(path)
        check_size(path, path.stat().st_size, limit)
        if _is_compressed(path):
            # Measured in a pass of its own, so that too much content is refused without being held in memory.
            with _decompressed(path) as stream:
                size = 0
                while chunk := stream.read(MIB):
                    size += len(chunk)
                    check_size(path, size, limit)
        with _decompressed(path) as stream:
            yield stream


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Without a byte order mark, and with \\n for every kind of line end."""
    with open_bytes(path, limit) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding="utf-8-sig").read()
            if (zero := text.find("\0")) < 0:  # UTF-16 can pass for UTF-8 with zeros in it
                return text
            line = text.count("\n", 0, zero) + 1
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
    raise InputError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8")


def read_end(log: Path, size: int) -> str:
    """Its last `size` bytes, as text. They may begin inside a character."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - size, 0))
        return file.read().decode(errors="replace")


def check_size(path: Path, content_bytes: int, limit: int = MAX_BYTES) -> None:
    if content_bytes > limit:
        raise InputError(f"{path} holds more than the limit of {limit / MIB:,g} MiB, uncompressed")
    if content_bytes > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} expands to more than the limit of {MAX_EXPANSION} times its size. "
            "If that is right, save it uncompressed, and not as Parquet."
        )


def downloads_folder() -> Path:
    """Where `sut fetch` keeps each file, as HOST/PATH."""
    return platformdirs.user_cache_path("llm-sut") / "downloads"


def sha256_of(path: Path) -> str:
    return _digest_of(path, hashlib.sha256())


def md5_of(path: Path) -> str:
    """Only to compare with a published checksum."""
    return _digest_of(path, hashlib.md5(usedforsecurity=False))


def _digest_of(path: Path, digest: hashlib._Hash) -> str:
    with path.open("rb") as stream:
        while chunk := stream.read(MIB):
            digest.update(chunk)
    return digest.hexdigest()


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSION_SUFFIXES


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    """Folders do not count, nor does the metadata that macOS adds."""
    names = [
        name
        for name in archive.namelist()
        if not (name.endswith("/") or Path(name).name.startswith(("._", ".DS_Store")))
    ]
    if len(names) != 1:
        raise InputError(f"{path} must hold one file, and it holds {reprlib.repr(names)}")
    return names[0]


@contextmanager
def _decompressed(path: Path) -> Iterator[IO[bytes]]:
    if not _is_compressed(path):
        with path.open("rb") as stream:
            yield stream
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_only_member(path, archive)) as stream:
            yield stream
    else:
        from xopen import xopen

        with xopen(path, "rb", threads=0) as stream:  # with threads it would start other programs
            yield stream
