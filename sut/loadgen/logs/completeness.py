"""Noticing a full disk. After a failed write LoadGen says nothing, and leaves that log without its end."""

from pathlib import Path

from accuracy.log import LOG_NAME
from sut.loadgen.logs.detail import DetailLog
from sut.loadgen.logs.summary import LAST_LINE
from sut.system.failure import RunFailure

_TAIL_BYTES = 256


def require_whole_logs(folder: Path) -> None:
    detail, summary = folder / "mlperf_log_detail.txt", folder / "mlperf_log_summary.txt"
    values = DetailLog.read_file(detail).values
    last_key = "power_end" if values.get("effective_test_mode") == "AccuracyOnly" else "num_errors"
    whole = {
        detail: last_key in values,
        summary: LAST_LINE.search(_tail(summary)),
        folder / LOG_NAME: _tail(folder / LOG_NAME).endswith("]\n"),
    }
    if cut := [path.name for path, is_whole in whole.items() if not is_whole]:
        raise RunFailure(f"LoadGen could not write all of {' and '.join(cut)}. Is the disk of {folder} full?")


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
