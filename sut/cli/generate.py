from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

import sut
from sut.cli import flags
from sut.options.generation import PROMPTS
from sut.records.storage import json_text


@flags.with_flags(
    flags.offered(sut.GenerateOptions, without=("random_weights", "input_tokens", "output_tokens"))
)
def generate(
    given: flags.Given,
    prompts: Annotated[list[str] | None, Argument(help="Default: the rows of --dataset.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="The arguments are the turns of one chat.", rich_help_panel=PROMPTS)
    ] = False,
    json: flags.Json = False,
) -> None:
    """Answer prompts, chats or a dataset without LoadGen, and write an MLPerf accuracy log."""
    from sut.cli.summaries import generate_summary
    from sut.report.progress import ProgressDisplay

    options = sut.GenerateOptions(**given, prompts=[prompts] if chat and prompts else prompts or [])
    with ProgressDisplay() as display:
        answers, result = sut.generate(options, display)
    facts = asdict(result) | {"answers": list(map(asdict, answers))}
    print(json_text(facts) if json else generate_summary(answers, result))
    raise Exit(result.exit_code)
