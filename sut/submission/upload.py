"""The files of a submission's tree, which the submitter may add to and edit between two commands."""

from __future__ import annotations

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from qsl.files import sha256_of
from sut.progress import Watcher
from sut.records.folder import Folder, Record, is_below, listed
from sut.records.measurements import MEASUREMENTS_FILE
from sut.records.storage import json_text, write_whole

_DESCRIPTIONS = (
    "*.md",
    "systems/*.json",
    MEASUREMENTS_FILE,
    "model_mapping.json",
    "system_*.json",
    "point.yaml",
)


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """`files` go by their names in the folder."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


class Upload(Folder):
    """Its record, and whatever is set aside, lie in `runs`, which is not uploaded."""

    def __init__(self, root: Path, runs: Path, watcher: Watcher) -> None:
        super().__init__(root, watcher)
        self._runs, self._record_file = runs, runs / ".sut-tree.json"

    def encloses(self, name: str) -> bool:
        """A folder on the way may be a link, such as one into a clone of the results' repository."""
        return is_below(name)

    def place(self, path: Path, fill: Callable[[Path], None]) -> None:
        """Brings `path` up to date with the file or folder that `fill` makes at the path that it gets.

        Added files stay. So does an edited description, until what we would write there changes, and a power
        log, until its run is replaced.
        """
        top = self._name(path)
        with tempfile.TemporaryDirectory(dir=self._runs, prefix=".partial-") as scratch:
            (Path(scratch) / top).parent.mkdir(parents=True, exist_ok=True)
            fill(Path(scratch, top))
            new = {name: sha256_of(Path(scratch, name)) for name in Folder(scratch).find([glob.escape(top)])}
            record = self.record
            old = {name: digest for name, digest in record.files.items() if Path(name).is_relative_to(top)}
            if not old and any(map(self._exists, new)):  # it has no record, so no part of it is known
                self.set_aside([top])
            stale = [
                name for name in old | new if new.get(name) != old.get(name) or not self._stands(name, record)
            ]
            timed = f"{top}/performance"
            if any(Path(name).is_relative_to(timed) and new.get(name) != old[name] for name in old):
                stale = list(dict.fromkeys(stale + self.find([glob.escape(timed)])))
            # All of the old goes before any of the new comes, so that a kill never leaves a mixture.
            self._vacate(stale, record)
            record.files = {name: digest for name, digest in record.files.items() if name not in old} | new
            self.save(record)
            for name in filter(new.__contains__, stale) if self._exists(top) else [top]:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(Path(scratch, name), self.path / name)

    def place_text(self, path: Path, text: str) -> None:
        self.place(path, lambda new: write_whole(new, text))

    def place_json(self, path: Path, content: object) -> None:
        self.place_text(path, json_text(content) + "\n")

    def remove(self, path: Path) -> None:
        record, top = self.record, self._name(path)
        if self._exists(top) and not any(Path(name).is_relative_to(top) for name in record.files):
            self.set_aside([top])
        self._vacate(self.find([glob.escape(top)]), record)
        record.files = self._present(record)
        self.save(record)

    def notes_on(self, path: Path) -> list[str]:
        """What was set aside, and all in this folder that is not as we wrote it."""
        record = self.record
        found = self.find(glob.escape(self._name(each)) for each in sorted(path.iterdir()))
        theirs = [os.path.relpath(self.path / name, path) for name in found if not self.is_ours(name, record)]
        notes = [f"Files that may hold your edits were moved to {self._aside}."] if self._aside else []
        return notes + [f"{path} also holds files that you added or edited: {listed(theirs)}."] * bool(theirs)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.path))

    def _stands(self, name: str, record: Record) -> bool:
        is_description = any(map(Path(name).match, _DESCRIPTIONS))
        return self._exists(name) if is_description else self.is_ours(name, record)

    def _vacate(self, names: list[str], record: Record) -> None:
        inside = [name for name in names if self._exists(name) and self.encloses(name)]
        self.set_aside(name for name in inside if not self.is_ours(name, record))
        self.delete(inside)
