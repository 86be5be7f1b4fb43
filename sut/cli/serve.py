import signal

from typer import Exit

import sut
from sut.cli import flags
from sut.options.serve import OF_A_DATASET


@flags.with_flags(flags.offered(sut.ServeOptions, without=OF_A_DATASET))
def serve(given: flags.Given, json: flags.Json = False) -> None:
    """Put the model behind an OpenAI-compatible API, until SIGTERM drains it."""
    from sut.cli.summaries import serve_summary
    from sut.report.progress import ProgressDisplay

    options = sut.ServeOptions(**given)
    with ProgressDisplay() as display, sut.serve(options, display) as server:
        signal.signal(signal.SIGTERM, lambda *_: server.drain())
        if server.is_up:
            display.inform(f"{server.model_name} is served at {server.url}")
        result = server.wait()
    print(result.to_json() if json else serve_summary(result))
    raise Exit(result.exit_code)
