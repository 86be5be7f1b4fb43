"""Comma lists: every combination of their values runs in turn, in a process and a folder of its own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from qsl import InputError
from sut.harness.job import Work, run_in_session
from sut.options import RunOptions
from sut.options.run import NO_NETWORK
from sut.progress import Watcher
from sut.records.claim import Claim, written_in
from sut.records.folder import Folder, FolderError, folder_errors, listed, sole_use
from sut.records.result import POINTS_FILE, RESULT_FILE, RunResult
from sut.records.storage import Record, read_json_lines
from sut.system import host

Options = TypeVar("Options", bound=RunOptions)
Lists = Mapping[str, Sequence[Any]]  # the values to try, by the names of their fields


def combinations(options: Options, lists: Lists, lone_label: str) -> dict[str, Options]:
    """Each combination's options, by its label. If nothing varies, the field `lone_label` names it."""
    found, varied = {}, [name for name in lists if len(lists[name]) > 1] or [lone_label]
    for values in itertools.product(*lists.values()):
        changes = dict(zip(lists, values, strict=True))
        drafts = set(lists.get("draft", ()))  # a draft's settings are for those of them that have such
        if any(drafts) and not changes["draft"]:
            changes["block_size"] = None
        if drafts - set(NO_NETWORK) and changes["draft"] in NO_NETWORK:
            changes |= {"draft_dtype": "auto", "draft_policy": "auto"}
        each = replace(options, **changes)
        found[", ".join(_setting(name, getattr(each, name)) for name in varied)] = each
    if not found:
        raise InputError("A list of values to try is empty.")
    return found


def _setting(name: str, value: Any) -> str:
    unset = {"draft": "none", "prefix_cache": "off"}.get(name, "auto")
    return f"{name.replace('_', ' ')} {'on' if value is True else value or unset}"


@contextmanager
def common_folder(options: RunOptions, configurations: Mapping[str, RunOptions]) -> Iterator[Claim]:
    """The folder above the combinations' own, locked. The first of them to start clears it."""
    claim = Claim.of_parts(options)
    is_new, folder = not claim.path.exists(), Folder(claim.path)
    with folder_errors(claim.path), sole_use(claim.path):
        try:
            if folder.record.unfinished == options.mode and not options.overwrite:
                claim = replace(claim, overwrite=True, kept_parts=_kept_parts(folder, configurations))
            claim.check()
            for label, each in configurations.items():
                claim.part(part_name(label), each).check()
            yield claim
            if all(_has_finished(claim.path / name) for name in folder.record.parts):
                folder.save(replace(folder.record, unfinished=None))
        finally:
            if folder.record.command == claim.id:
                folder.seal()
            elif is_new:
                with suppress(OSError):  # it goes only if it is empty, as after a refusal
                    claim.path.rmdir()


def _kept_parts(folder: Folder, configurations: Mapping[str, RunOptions]) -> tuple[str, ...]:
    """Those of an unfinished command that have figures. Only the same one on the same system resumes it."""
    planned = {part_name(label): options for label, options in configurations.items()}
    parts = [name for name in folder.record.parts if (folder.path / name / RESULT_FILE).exists()]
    for name in parts:
        if changes := _changes(Folder(folder.path / name), planned.get(name)):
            raise unlike(folder, name, changes)
    paths = (folder.path / name for name in parts)
    return tuple(path.name for path in paths if _has_finished(path) or (path / POINTS_FILE).exists())


def unlike(folder: Folder, part: str, changes: list[str]) -> FolderError:
    return FolderError(
        f"{folder.path} holds an unfinished {folder.record.unfinished}, whose {part} differs in "
        f"{'; '.join(changes)}. Choose another --out, or add --overwrite."
    )


def _changes(part: Folder, options: RunOptions | None) -> list[str]:
    from sut.harness import fingerprint  # here, since only resuming needs them
    from sut.harness.inputs import Inputs

    if not options:
        return ["being none of these configurations"]
    if edited := [name for name, is_ours in written_in(part) if not is_ours()]:
        return [f"your edits to {listed(edited)}"]
    result = RunResult.load(part.path)
    if result.status == "failed" and result.load_seconds is None:  # nothing was measured
        return []
    inputs = Inputs.load(options, Watcher())
    model, data = inputs.workload.model, inputs.workload.dataset.sha256
    now = fingerprint.before_loading(options, inputs.benchmark, model, data, host.identity())
    return fingerprint.changes_since(result, now)


def _has_finished(part: Path) -> bool:
    return (part / RESULT_FILE).exists() and RunResult.load(part).status != "failed"


def part_name(label: str) -> str:
    return re.sub(r"[\s/]+", "-", label.replace(",", ""))


def run_each(
    work: Work,
    configurations: Mapping[str, RunOptions],
    claim: Claim,
    watcher: Watcher,
    lines: tuple[str, type[Record]],
) -> Iterator[tuple[str, RunResult, list[Record]]]:
    """Each label and result, with the records of the file that `lines` names. Refused ones are left out."""
    refusals = 0
    for label, options in configurations.items():
        part = claim.part(part_name(label), options)
        is_kept = part.resumes and _has_finished(part.path)
        watcher.inform(f"== {label}{': finished earlier' * is_kept}")
        with ExitStack() as held:
            try:
                if is_kept:
                    result = replace(RunResult.load(part.path), out=str(part.path))  # it may have been moved
                else:
                    own = replace(options, out=part.path)
                    result = held.enter_context(run_in_session(work, own, watcher, claim=part))
            except InputError as error:  # an engine may lack one precision, and the rest is still wanted
                refusals += 1
                if isinstance(error, FolderError) or refusals == len(configurations):
                    raise
                watcher.notice(f"Left out: {label}. {error}")
                continue
            records = records_of(result, *lines)
        claim.begin(watcher)  # if no run has done so
        yield label, result, records


def records_of(result: RunResult, name: str, schema: type[Record]) -> list[Record]:
    """A failed run's file may break off anywhere, so it is not read. Points are stored only whole."""
    is_broken = result.status == "failed" and name != POINTS_FILE
    return [] if is_broken else list(read_json_lines(Path(result.out, name), schema))
