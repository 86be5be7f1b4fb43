"""The owner of an output folder. It records what we write there, and deletes or replaces nothing else."""

from __future__ import annotations

import fcntl
import glob
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from qsl import InputError
from qsl.files import sha256_of
from sut.progress import Watcher
from sut.records.storage import read_json, write_whole
from sut.redaction import redact

RECORD_FILE, SET_ASIDE = ".sut-record.json", "set-aside"
PAGE_STAMP = "<!-- llm-sut wrote this page. Its SHA-256 up to here: "
_LOCK_WAIT_SECONDS = 2  # the children of a killed command hold its lock until they too have ended


class FolderError(InputError):
    """The folder or its disk is at fault, so no other configuration would fare better."""


@contextmanager
def folder_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FolderError(f"Cannot write results to {path}: {error.strerror}.") from error


@dataclass(kw_only=True)
class Record:
    """Names are relative, so that the folder may be moved."""

    files: dict[str, str] = field(default_factory=dict)  # each one's SHA-256
    pending: list[str] = field(default_factory=list)  # globs of files being written, or left by a kill
    command: str | None = None  # the id of the command that claimed the folder
    parts: list[str] = field(default_factory=list)  # the folders of that command's further runs
    is_part: bool = False
    unfinished: str | None = None  # the kind of that command, while it has parts left to run


class Folder:
    def __init__(self, path: Path | str, watcher: Watcher | None = None) -> None:
        self.path, self.watcher = Path(path), watcher or Watcher()
        self._aside: Path | None = None  # where this object has set files aside
        self._record_file = self.path / RECORD_FILE

    @property
    def record(self) -> Record:
        """One that is missing or unreadable proves nothing."""
        with suppress(InputError):
            if self._record_file.is_file():
                return read_json(self._record_file, Record)
        return Record()

    def save(self, record: Record) -> None:
        self._record_file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self._record_file, json.dumps(asdict(record), indent=2) + "\n")

    def matches(self, patterns: Iterable[str]) -> list[str]:
        inside = (each for each in patterns if is_below(each))
        # Path.glob would pass over a link that leads nowhere.
        return [name for each in inside for name in glob.glob(each, root_dir=self.path)]  # noqa: PTH207

    def find(self, patterns: Iterable[str]) -> list[str]:
        """The files that match, and all those in a folder that matches. A link counts as a file."""
        found = []
        for name in self.matches(patterns):
            if (path := self.path / name).is_dir() and not path.is_symlink():
                found += self.find(glob.escape(f"{name}/{each.name}") for each in sorted(path.iterdir()))
            else:
                found.append(name)
        return list(dict.fromkeys(found))

    def encloses(self, name: str) -> bool:
        """A link leads to what the user keeps elsewhere."""
        real = os.path.realpath
        return is_below(name) and Path(real(self.path / name)) == Path(real(self.path), name)

    def is_ours(self, name: str, record: Record) -> bool:
        """Whether we wrote the file, and nobody has edited it since."""
        path = self.path / name
        if not (self.encloses(name) and path.is_file()):
            return False
        if name in record.files:
            return record.files[name] == sha256_of(path)
        return name in self.find(record.pending) or is_our_page(path)

    @contextmanager
    def writing(self, *patterns: str) -> Iterator[None]:
        """What anyone writes under these names in the block is ours. The user's files go aside first."""
        record, found = self.record, self.find(patterns)
        self.set_aside(name for name in found if not self.is_ours(name, record))
        record.files = {name: digest for name, digest in self._present(record).items() if name not in found}
        record.pending += patterns
        self.save(record)
        try:
            yield
        finally:
            self.seal(patterns)

    def write(self, name: str, text: str) -> None:
        with self.writing(glob.escape(name)):
            write_whole(self.path / name, text)

    def seal(self, patterns: Iterable[str] | None = None) -> None:
        """Takes the digests of pending files, so that an edit shows from now on."""
        record = self.record
        patterns = list(record.pending if patterns is None else patterns)
        with suppress(OSError):  # on a full disk they stay pending
            written = filter(self.encloses, self.find(patterns))
            record.files |= {name: sha256_of(self.path / name) for name in written}
            record.pending = [each for each in record.pending if each not in patterns]
            self.save(record)

    def delete(self, names: Iterable[str]) -> None:
        """They must be ours. The folders that this leaves empty go too."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def set_aside(self, names: Iterable[str]) -> None:
        """For files and folders that are in the way, and that nothing proves to be ours."""
        if not (names := list(names)):
            return
        if not (place := self._aside) or any(os.path.lexists(place / name) for name in names):
            places = (self._record_file.parent / SET_ASIDE / str(number) for number in itertools.count(1))
            place = self._aside = next(each for each in places if not os.path.lexists(each))
        for name in names:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / name, place / name)
        self.watcher.notice(f"Moved to {place}, since they may hold your edits: {listed(names)}.")

    def _present(self, record: Record) -> dict[str, str]:
        return {name: digest for name, digest in record.files.items() if self._exists(name)}

    def _exists(self, name: str) -> bool:
        return os.path.lexists(self.path / name)


def is_below(name: str) -> bool:
    """A record may come from anyone, and name any path."""
    return not (Path(name).is_absolute() or ".." in Path(name).parts)


def listed(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _stamp(page: bytes) -> str:
    return f"{PAGE_STAMP}{hashlib.sha256(page).hexdigest()} -->\n"


def is_our_page(path: Path) -> bool:
    """A page may lie anywhere, so it carries its own digest, and needs no record."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_symlink() or not path.is_file():
        return False
    page, start, rest = path.read_bytes().rpartition(PAGE_STAMP.encode())
    return start + rest == _stamp(page).encode()


def write_page(path: Path, page: str, watcher: Watcher | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path) and not is_our_page(path):
        Folder(path.parent, watcher).set_aside([path.name])
    page = redact(page)  # before its digest is taken
    write_whole(path, page + _stamp(page.encode(errors="replace")))


@dataclass(frozen=True)
class FolderLock:
    """It lasts until every process that has the descriptor has closed it or ended."""

    descriptor: int

    def close(self) -> None:
        os.close(self.descriptor)

    def __enter__(self) -> FolderLock:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def sole_use(folder: Path) -> FolderLock:
    """Makes the folder and keeps other commands out."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while time.monotonic() < deadline:
        folder.mkdir(parents=True, exist_ok=True)  # at each try, since its holder may remove an empty one
        with ExitStack() as held, suppress(BlockingIOError):
            lock = held.enter_context(FolderLock(os.open(folder, os.O_RDONLY)))
            fcntl.flock(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.pop_all()
            return lock
        time.sleep(0.02)
    raise FolderError(f"Another `sut` command is at work in {folder}. Choose another --out.")
