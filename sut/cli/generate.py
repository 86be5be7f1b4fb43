from __future__ import annotations

from dataclasses import asdict
from statistics import mean
from typing import Annotated

from typer import Argument, Exit, Option

import sut
from sut.cli import flags
from sut.options.generation import PROMPTS
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import run_rows, table
from sut.system.streams import inert
from sut.wording import in_full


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
    options = sut.GenerateOptions(**given, prompts=[prompts] if chat and prompts else prompts or [])
    with ProgressDisplay() as display:
        answers, result = sut.generate(options, display)
    facts = asdict(result) | {"answers": list(map(asdict, answers))}
    print(json_text(facts) if json else generate_summary(answers, result))
    raise Exit(result.exit_code)


def generate_summary(answers: list[sut.Answer], result: sut.RunResult) -> str:
    def pace(tokens: float, seconds: float, rate: float) -> str:
        return f"{in_full(round(tokens, 1))} new tokens in {seconds:,.2f} s, {rate:,.1f} tokens/s"

    # A dataset's answers are too many to print.
    shown = [
        f"> {each.prompt}\n{each.text}\n[{pace(each.output_tokens, each.seconds, each.tokens_per_second)}]\n"
        for each in answers
        if each.prompt is not None
    ]
    rows = run_rows(result)
    if answers:
        means = map(
            mean, zip(*((a.output_tokens, a.seconds, a.tokens_per_second) for a in answers), strict=True)
        )
        rows[:0] = [("Loading", f"{result.load_seconds:,.1f} s"), ("Mean of a sample", pace(*means))]
    return inert("\n".join([*shown, table("GENERATED" if answers else "FAILED", rows)]))
