from typing import Annotated

from typer import Argument, Option

import sut
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import table


def fetch(
    benchmark: Annotated[str, Argument(help="A bundled benchmark's name, or a YAML file.")],
    mirror: Annotated[
        str | None, Option(metavar="URL", envvar="SUT_MIRROR", help="Get each file from URL/HOST/PATH.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Download a benchmark's official data, and verify it."""
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()  # the hub's client would draw over ours
    with ProgressDisplay() as display:
        fetched = sut.fetch(benchmark, mirror=mirror, watcher=display)
    files = {name: str(path) for name, path in fetched.files.items()}
    if json:
        print(json_text(vars(fetched) | {"files": files}))
    else:
        print(table(fetched.benchmark, [*files.items(), ("model", fetched.model or "give --model")]))
