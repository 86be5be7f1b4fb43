from __future__ import annotations

import signal

from typer import Exit

import sut
from sut.cli import flags
from sut.options.serve import OF_A_DATASET
from sut.report.progress import ProgressDisplay
from sut.report.terminal import run_rows, table


@flags.with_flags(flags.offered(sut.ServeOptions, without=OF_A_DATASET))
def serve(given: flags.Given, json: flags.Json = False) -> None:
    """Put the model behind an OpenAI-compatible API, until SIGTERM drains it."""
    options = sut.ServeOptions(**given)
    with ProgressDisplay() as display, sut.serve(options, display) as server:
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        if server.is_up:
            display.inform(f"{server.model_name} is served at {server.url}")
        result = server.wait()
    print(result.to_json() if json else serve_summary(result))
    raise Exit(result.exit_code)


def serve_summary(result: sut.RunResult) -> str:
    ends = ", ".join(f"{count:,} {end}" for end, count in result.backend.get("requests", {}).items() if count)
    rows = [("Requests", ends or "none"), *run_rows(result)]
    return table("FAILED" if result.status == "failed" else "DRAINED", rows)
