from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

import sut
from sut.cli import flags
from sut.records.storage import json_text

_SCORING = "Scoring another harness's accuracy log"


def _percent(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise BadParameter(f"{text!r} is no percentage such as 5 or 0.5%.") from None


def _tolerance(help: str) -> Any:
    return Option(help=help, metavar="PERCENT", parser=_percent, rich_help_panel="Exit with 1 if")


def compare(
    old: Annotated[Path, Argument(help="The baseline: a run, a sweep, a bench, or any LoadGen logs.")],
    new: Annotated[Path, Argument(help="The run to judge.")],
    max_slowdown: Annotated[float | None, _tolerance("Throughput falls, or latency rises, by more.")] = None,
    max_latency_rise: Annotated[
        float | None, _tolerance("Latency rises by more. Overrides the above.")
    ] = None,
    max_score_drop: Annotated[float | None, _tolerance("A score falls by more, of its old value.")] = None,
    benchmark: Annotated[str | None, Option(help="Gives the scorers.", rich_help_panel=_SCORING)] = None,
    model: Annotated[str | None, Option(help="Gives the tokenizer.", rich_help_panel=_SCORING)] = None,
    dataset: Annotated[Path | None, Option(help="Gives the references.", rich_help_panel=_SCORING)] = None,
    trust_pickle: flags.TrustPickle = False,
    json: flags.Json = False,
    csv: flags.Csv = False,
) -> None:
    """Say how a run differs from an earlier one, in speed or in its answers."""
    from sut.report.comparison import comparison_csv, comparison_summary
    from sut.report.progress import ProgressDisplay

    flags.require_one_format(json, csv)
    with ProgressDisplay() as display:
        comparison = sut.compare(
            old,
            new,
            max_slowdown=max_slowdown,
            max_latency_rise=max_latency_rise,
            max_score_drop=max_score_drop,
            benchmark=benchmark,
            model=model,
            dataset=dataset,
            trust_pickle=trust_pickle,
            watcher=display,
        )
    if csv:
        print(comparison_csv(comparison), end="")
    else:
        print(json_text(comparison) if json else comparison_summary(comparison))
    raise Exit(comparison.exit_code)
