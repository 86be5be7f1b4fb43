"""What the peers' workers share. Each runs in its peer's environment, which lacks llm-sut."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Answer = Callable[[], list[list[int]]]


def serve(prepare: Callable[[Job], Answer]) -> None:
    """Replaces the job file by the result. `prepare` loads and warms up, and what it returns is timed."""
    job_file = Path(sys.argv[1])
    answer = prepare(json.loads(job_file.read_text()))
    start = time.perf_counter()
    result: Job = {"outputs": answer(), "seconds": time.perf_counter() - start}
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    job_file.write_text(json.dumps(result | {"peak_memory": int(peak.split()[1]) * 1024}))
