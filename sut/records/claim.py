"""A command's claim on its --out: what it will write there, and what must go before it starts."""

from __future__ import annotations

import glob
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from qsl import InputError
from sut.options import RunOptions
from sut.progress import Watcher
from sut.records import result as files
from sut.records.folder import (
    PAGE_STAMP,
    RECORD_FILE,
    Folder,
    FolderError,
    FolderLock,
    Record,
    folder_errors,
    is_our_page,
    listed,
    sole_use,
)
from sut.records.result import RunResult, title_of
from sut.records.storage import read_json

Unedited = Callable[[], bool]  # whether a file is as we left it. To ask is to read all of it
_ACCURACY_LOG, _CONF = "mlperf_log_accuracy.json", "user.conf"
_LOGS = ("mlperf_log_summary.txt", "mlperf_log_detail.txt", _ACCURACY_LOG, "mlperf_log_trace.json")
_OF_A_TEST = (*_LOGS, files.REQUESTS_FILE, files.SCORES_FILE, files.ANSWERS_FILE)
_OF_MODES = {
    "generate": (files.GENERATIONS_FILE, _ACCURACY_LOG),
    "bench": (files.ITERATIONS_FILE,),
    "sweep": (files.POINTS_FILE,),
    "serve": (),
}
_TRACES = (files.TRACE_FILE, "hpu_trace", f"replica-*/{files.TRACE_FILE}", "replica-*/hpu_trace")
_SUMMARIES = (files.RESULT_FILE, "sweep.json", "bench.json")
_PAGES = (files.REPORT_FILE, "sweep.html", "bench.html")
# Whatever has such a name would pass for a part of the new result, so none may stay.
RESERVED = (
    *_SUMMARIES,
    "sweep.csv",
    files.TUNING_FILE,
    files.SERVER_LOG_FILE,
    *_OF_A_TEST,
    *_PAGES,
    files.TRACE_FILE,
    *(name for names in _OF_MODES.values() for name in names),
    "TEST0[679]/verify_*.txt",
)


@dataclass(frozen=True)
class Claim:
    path: Path
    overwrite: bool
    writes: tuple[str, ...]  # globs of the files that grow during the run, or that LoadGen writes
    reserved: tuple[str, ...] = RESERVED
    inputs: dict[str, str] = field(default_factory=dict)  # what the command reads, by its real path
    whole: Claim | None = None  # of the command that this run is a part of
    unfinished: str | None = None
    kept_parts: tuple[str, ...] = ()  # of an interrupted command that this one resumes
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, options: RunOptions, kind: str | None = None) -> Claim:
        """For one run. `kind` is a part of the folder's name, if the options give none."""
        title = title_of(Path(options.benchmark).name, options.benchmark, options.dataset)
        name = f"{title}-{options.scenario}-{kind or options.mode}-{datetime.now():%Y%m%d-%H%M%S}"
        path = options.out or Path("results", f"{name}-{os.getpid()}".lower()).absolute()
        writes = (files.SERVER_LOG_FILE, *_OF_MODES.get(options.mode, _OF_A_TEST))
        inputs = {
            os.path.realpath(value): key if key == "dataset" else f"--{key.replace('_', '-')}"
            for key, value in vars(options).items()
            if isinstance(value, Path)
        }
        inputs |= {os.path.realpath(value): "--sut-option" for value in (options.sut_option or {}).values()}
        return cls(path, options.overwrite, (*writes, *_TRACES * options.profile), inputs=inputs)

    @classmethod
    def of_parts(cls, options: RunOptions) -> Claim:
        """For a command whose runs each have a folder in this one."""
        return replace(cls.of(options), writes=(), unfinished=options.mode)

    def part(self, name: str, options: RunOptions) -> Claim:
        return replace(Claim.of(replace(options, out=self.path / name)), overwrite=self.overwrite, whole=self)

    @property
    def resumes(self) -> bool:
        """Whether the folder holds what an earlier run of this part had measured."""
        return bool(self.whole and self.path.name in self.whole.kept_parts)

    def check(self) -> None:
        """Refuses, before any slow work, a folder that cannot or may not be written."""
        with folder_errors(self.path):
            existing = next(path for path in (self.path, *self.path.parents) if path.exists())
            tempfile.TemporaryFile(dir=existing).close()
            self._survey(Folder(self.path))

    def take(self, result: RunResult, watcher: Watcher) -> FolderLock:
        """Locks the folder, and leaves `result` there in place of all that the earlier command wrote."""
        if self.whole:
            self.whole._add_part(self.path.name, watcher)
        with folder_errors(self.path), ExitStack() as held:
            lock = held.enter_context(sole_use(self.path))
            self.begin(watcher)
            result.save()
            held.pop_all()
            return lock

    def begin(self, watcher: Watcher) -> None:
        """Takes away what the earlier command wrote, unless that is done. The folder must be locked."""
        folder = Folder(self.path, watcher)
        if (earlier := folder.record).command == self.id:
            return
        staying = (files.RESULT_FILE, files.POINTS_FILE) * self.resumes  # so that a kill loses no point
        with folder_errors(self.path):
            # Again, since much may have changed while the model was loading.
            going, unrecorded = self._survey(folder)
            is_ours = {name: test() for name, test in going.items() if name not in staying}
            folder.save(earlier)  # so that a full disk costs no earlier result
            folder.set_aside([name for name in is_ours if not is_ours[name]] + unrecorded)
            folder.delete(name for name in is_ours if is_ours[name])
            record = Record(
                files={name: digest for name, digest in earlier.files.items() if self._is_input(name)},
                pending=[*self.writes, *staying, ".*.sut-part"],
                command=self.id,
                parts=list(self.kept_parts),
                is_part=bool(self.whole),
                unfinished=self.unfinished,
            )
            folder.save(record)

    def _add_part(self, name: str, watcher: Watcher) -> None:
        self.begin(watcher)
        record = (folder := Folder(self.path)).record
        with folder_errors(self.path):
            folder.save(replace(record, parts=list(dict.fromkeys([*record.parts, name]))))

    def _survey(self, folder: Folder) -> tuple[dict[str, Unedited], list[str]]:
        """What must go: our files, and those that no record proves to be."""
        record, in_the_way = folder.record, folder.find((*self.reserved, *self.writes))
        if self.whole and (self.path.is_symlink() or (record.command and not record.is_part)):
            raise FolderError(
                f"{self.path} belongs to something else. Move it away, or choose another --out."
            )
        for path in (self.path / name for name in in_the_way):
            if read := self.inputs.get(os.path.realpath(path)):
                raise FolderError(f"This would write over its own {read}, {path}. Choose another --out.")
        written = dict(written_in(folder, self.kept_parts))
        earlier: dict[str, Unedited] = {
            name: lambda: True for name in in_the_way if name in written or folder.is_ours(name, record)
        }
        earlier |= written
        unrecorded = [
            name for name in _without_record(folder) if not (name in earlier or self._is_input(name))
        ]

        def known(name: str) -> bool:
            return name in earlier or Path(name).parts[0] in unrecorded

        if theirs := [name for name in in_the_way if not known(name)]:
            raise FolderError(
                f"{self.path} already holds {listed(theirs)}, which llm-sut did not write. "
                "Even --overwrite leaves that alone: move it away, or choose another --out."
            )
        if _CONF in earlier and _CONF not in in_the_way and not earlier[_CONF]():  # it is the user's now
            del earlier[_CONF]
        going = [name for name in earlier if not (self._is_input(name) or Path(name).parts[0] in unrecorded)]
        if not self.overwrite and (held := sorted({Path(name).parts[0] for name in (*going, *unrecorded)})):
            raise FolderError(
                f"{self.path} already holds {listed(held)}. Choose another --out, or add --overwrite."
            )
        return {name: earlier[name] for name in going}, unrecorded

    def _is_input(self, name: str) -> bool:
        return os.path.realpath(self.path / name) in self.inputs


def written_in(folder: Folder, but_parts: tuple[str, ...] = ()) -> Iterator[tuple[str, Unedited]]:
    """Each file that we wrote here or in a part."""
    record = folder.record
    for name in folder.find([*map(glob.escape, record.files), *record.pending]):
        if folder.encloses(str(Path(name).parent)):
            yield name, partial(folder.is_ours, name, record)
    for page in (folder.path / name for name in _PAGES):
        if page.is_file() and PAGE_STAMP.encode() in page.read_bytes():
            yield page.name, partial(is_our_page, page)
    for name in record.parts:
        part = Folder(folder.path / name)
        if (
            name not in but_parts
            and part.path != folder.path
            and folder.encloses(name)
            and part.record.is_part
        ):
            yield from ((f"{name}/{each}", is_ours) for each, is_ours in written_in(part))
            yield f"{name}/{RECORD_FILE}", lambda: True  # last, so that a kill leaves the rest known


def _without_record(folder: Folder) -> list[str]:
    """What seems to belong to a result that has no record, such as one of an earlier release."""
    stored: dict[str, Any] = {}
    for name in () if folder.record.command else _SUMMARIES:
        with suppress(InputError):
            stored |= read_json(folder.path / name, dict, files.FORMAT)
    if "out" not in stored:
        return []
    names = [name.partition("/")[0] for name in RESERVED] + ["hpu_trace", "replica-[0-9]*", "block-size-1"]
    names += [_CONF] * (folder.path / files.TUNING_FILE).exists()
    with suppress(KeyError, TypeError):
        parts = stored.get("curves") or stored["timings"]
        names += [glob.escape(Path(each["result"]["out"]).name) for each in parts]
    return sorted(
        folder.matches(dict.fromkeys(names)), key=lambda name: name.endswith(".json")
    )  # what shows whose it is goes last
