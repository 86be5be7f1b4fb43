"""The files of one LoadGen test: finding them, and noticing that they are cut short."""

from __future__ import annotations

import re
from pathlib import Path

from accuracy.log import LOG_NAME
from qsl import InputError
from qsl.files import read_end, require_file
from sut.loadgen.logs.detail import DETAIL_LOG, PREFIX, SUMMARY_LOG, DetailLog
from sut.loadgen.logs.summary import LAST_LINE
from sut.records.result import RESULT_FILE
from sut.system.failure import RunFailure

_SUFFIXES = {"summary": ".txt", "detail": ".txt", "accuracy": ".json"}
# LoadGen lets a harness replace the prefix "mlperf_log_" of these names, and add a suffix.
_NAME = re.compile(r"(.*)(summary|detail|accuracy)(.*)\.(?:txt|json)")
_HEAD_BYTES, _TAIL_BYTES = 1 << 16, 256


def find_logs(path: Path) -> tuple[Path, dict[str, Path]]:
    """The test's folder, and those of its summary, detail and accuracy logs that exist."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        require_file(path)
        kind = _kind(path)
        named = _NAME.fullmatch(path.name)
        return path.parent, (_family(path) if named and named[2] == kind else {}) | {kind: path}
    if (path / RESULT_FILE).exists() or (path / SUMMARY_LOG).exists():
        return path, _family(path / SUMMARY_LOG)
    for depths in ([""], ["*/", "*/*/"]):  # a submission keeps a scenario's logs in performance/run_1
        found = [log for depth in depths for log in path.glob(f"{depth}*mlperf_log_*")]
        families = {min(logs.values()): logs for log in found if (logs := _family(log))}
        if len(families) > 1:
            raise InputError(
                f"{path} holds several tests. Name one: {', '.join(map(str, sorted(families)[:6]))}"
            )
        for first, logs in families.items():
            return first.parent, logs
    raise InputError(f"{path} holds no logs of LoadGen's, such as {SUMMARY_LOG}.")


def _family(path: Path) -> dict[str, Path]:
    if not (named := _NAME.fullmatch(path.name)):
        return {}
    paths = {kind: path.with_name(f"{named[1]}{kind}{named[3]}{end}") for kind, end in _SUFFIXES.items()}
    return {kind: path for kind, path in paths.items() if path.is_file()}


def _kind(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")
    if PREFIX in head:
        return "detail"
    if "MLPerf Results Summary" in head or "Result is :" in head or LAST_LINE.search(head):
        return "summary"
    if re.match(r'\s*\[\s*(\]|$|\{[^}]*"(seq_id|qsl_idx)")', head):
        return "accuracy"
    # LoadGen leaves a log empty until it has something to say.
    if not head.strip() and (named := _NAME.fullmatch(path.name)) and len(_family(path)) > 1:
        return named[2]
    problem = (
        "is no summary, detail log or accuracy log of LoadGen's in UTF-8" if head.strip() else "is empty"
    )
    raise InputError(f"{path} {problem}.")


def require_whole_logs(folder: Path) -> None:
    """After a failed write, as on a full disk, LoadGen says nothing, and leaves that log without its end."""
    detail, summary = folder / DETAIL_LOG, folder / SUMMARY_LOG
    values = DetailLog.read_file(detail).values
    last_key = "power_end" if values.get("effective_test_mode") == "AccuracyOnly" else "num_errors"
    whole = {
        detail: last_key in values,
        summary: LAST_LINE.search(read_end(summary, _TAIL_BYTES)),
        folder / LOG_NAME: read_end(folder / LOG_NAME, _TAIL_BYTES).endswith("]\n"),
    }
    if cut := [path.name for path, is_whole in whole.items() if not is_whole]:
        raise RunFailure(f"LoadGen could not write all of {' and '.join(cut)}. Is the disk of {folder} full?")
