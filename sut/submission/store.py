"""The runs of one system, each in a folder of its own. A finished one serves while its fingerprint holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qsl import InputError
from sut.backends.loaded_code import own_code_now
from sut.harness.fingerprint import backend_of, changes_since, mark_outputs
from sut.progress import Watcher
from sut.records.fingerprint import Fingerprint
from sut.records.result import RESULT_FILE, RunResult


class RunStore:
    """It only ever adds folders, so a run that no longer serves stays whole.

    A step is one run that a submission needs. Its `title` is for the user, its `name` starts the names of its
    folders, and `expect` takes the fingerprint that it would have if it ran now.
    """

    def __init__(self, folder: Path, watcher: Watcher, notes: list[str]) -> None:
        """`notes` gets the reason for each run that is repeated."""
        self._folder, self._watcher, self._notes = folder, watcher, notes
        self._used: dict[str, tuple[RunResult, Callable[[], Fingerprint]]] = {}  # by title
        self._made: set[str] = set()  # the folders of the runs that this command made
        self._newest: RunResult | None = None  # it shows what the backend is now

    def find(
        self, title: str, name: str, expect: Callable[[], Fingerprint], serves: Callable[[RunResult], bool]
    ) -> RunResult | None:
        """The newest finished run that is of today's system, and that `serves` accepts."""
        expected = expect()
        earlier = [
            (changes_since(result, expected) or self._backend_changes(result), result)
            for result in self._finished(name)
        ]
        for changes, result in earlier:
            if not changes and serves(result):
                self._watcher.inform(f"== {title}: finished earlier")
                assert result.fingerprint
                now = own_code_now(result.device, result.own_modules, result.fingerprint.own_code)
                result.own_modules = now.modules  # they may have been moved
                self._use(title, result, expect)
                return result
        # Of several, the nearest tells the most.
        changes, nearest = min(earlier, key=lambda each: len(each[0]), default=([], None))
        if nearest and changes:
            note = f"{title} is run again. {Path(nearest.out).name} differs in {'; '.join(changes)}."
            self._notes.append(note)
            self._watcher.inform(note)
        return None

    def new_folder(self, name: str) -> Path:
        folders = (self._folder / f"{name}-{number:03}" for number in itertools.count(1))
        (folder := next(each for each in folders if not each.exists())).mkdir()
        return folder

    def add(self, title: str, result: RunResult, expect: Callable[[], Fingerprint]) -> None:
        """Takes a run that has just finished."""
        if mark_outputs(result, expect()):
            result.save()
        self._made.add(result.out)
        self._use(title, result, expect)

    @property
    def outdated(self) -> bool:
        """Whether a newer run has shown that the backend is no longer that of a kept run."""
        kept = [result for result, _ in self._used.values() if result.out not in self._made]
        return any(map(self._backend_changes, kept))

    def start_over(self) -> None:
        """Before each step is looked for again."""
        self._used.clear()

    def mismatches(self) -> Iterator[str]:
        """The runs in use that do not fit things as they are now. Those that all fit also fit each other."""
        for title, (result, expect) in self._used.items():
            changes = changes_since(result, expect())
            if not changes and result.out in self._made and self._newest:
                changes = backend_of(result).differences(backend_of(self._newest))
            if changes:
                yield (
                    f"The {title} run does not fit the rest, because of a change in {'; '.join(changes)} "
                    "while this command was at work. The same command repeats what differs."
                )

    def _use(self, title: str, result: RunResult, expect: Callable[[], Fingerprint]) -> None:
        self._used[title] = result, expect
        if self._is_newest(result):
            self._newest = result

    def _backend_changes(self, result: RunResult) -> list[str]:
        if not self._newest or self._is_newest(result):
            return []
        return backend_of(result).differences(backend_of(self._newest))

    def _is_newest(self, result: RunResult) -> bool:
        if not self._newest or result.out in self._made:
            return True
        return not self._made and _ended(result) > _ended(self._newest)

    def _finished(self, name: str) -> list[RunResult]:
        """The newest comes first."""
        results = []
        for folder in self._folder.glob(f"{name}-*"):
            with suppress(InputError):  # the whole folder may have been moved, so `out` is set anew
                results.append(replace(RunResult.load(folder), out=str(folder)))
        return sorted((each for each in results if each.status != "failed"), key=_ended, reverse=True)


def _ended(result: RunResult) -> int:
    return Path(result.out, RESULT_FILE).stat().st_mtime_ns
