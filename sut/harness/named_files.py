"""The files and folders that options name, and a digest of each that reads little of a large one."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from qsl.files import MIB
from sut.backends.loaded_code import digest_of
from sut.options import RunOptions
from sut.options.launch import split_command, split_variables

WHOLE_BYTES = 32 * MIB  # a larger file is sampled
SAMPLES, SAMPLE_BYTES = 64, 4096
MOST_FILES = 100_000  # of one folder
# A path may stand in --flag=PATH, a list, a container's HOST:GUEST, JSON or a shell's command.
_PART = re.compile(r"""[^\s=,:;"'{}\[\]]+""")


def named_by(options: RunOptions) -> dict[str, str]:
    launch = split_command(options.launch, "--launch")
    program = [shutil.which(word) or "" for word in split_variables(launch)[1][:1]]
    words = [*launch, *program, *split_command(options.engine_args, "--engine-args")]
    return named_in([*words, *(options.sut_option or {}).values()])


def named_in(words: Iterable[str], working_folder: Path = Path()) -> dict[str, str]:
    """The digest of each file or folder, by the text that names it."""
    names = {name for word in words for name in (word, word.partition("=")[2], *_PART.findall(word)) if name}
    # These hold all sorts of things, so naming one says nothing of what is read.
    general = {Path.cwd(), *Path.cwd().parents, Path.home(), Path(tempfile.gettempdir()).resolve()}
    digests = {}
    for name in sorted(names):
        with suppress(OSError, ValueError, RuntimeError):  # most words are no path
            path = (working_folder / Path(name).expanduser()).resolve()
            if path in general or (path.parts[1] in ("dev", "proc", "sys") and "shm" not in path.parts):
                continue
            if path.is_file() and path.suffix != ".log":
                digests[name] = sampled(path)
            elif listing := list(itertools.islice(_listing(path), MOST_FILES)):
                digests[name] = hashlib.sha256(os.fsencode("\n".join(listing))).hexdigest()[:16]
    return digests


def may_be_input(name: str) -> bool:
    return not (name.startswith((".", "__pycache__")) or name.endswith((".md", ".log")))


def sampled(path: Path) -> str:
    """The time tells of an edit between the samples, and they of a swap that kept the time."""
    status = path.stat()
    if status.st_size <= WHOLE_BYTES or not os.access(path, os.R_OK):
        return digest_of(path)
    digest = hashlib.sha256(f"{status.st_size} {int(status.st_mtime)}".encode())
    with path.open("rb", buffering=0) as file:
        for number in range(SAMPLES):
            file.seek((status.st_size - SAMPLE_BYTES) * number // (SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _listing(folder: Path) -> Iterator[str]:
    """A folder may be a whole cache of models, so its files count by their size and time."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(filter(may_be_input, folders))
        for path in (Path(parent, name) for name in sorted(filter(may_be_input, files))):
            with suppress(OSError):  # a broken link
                status = path.stat()
                yield f"{path.relative_to(folder)} {status.st_size} {status.st_mtime_ns}"
