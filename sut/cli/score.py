from __future__ import annotations

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import sut
from sut.cli import flags
from sut.options import choose
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.rows import score_rows
from sut.report.terminal import score_row, table

if TYPE_CHECKING:
    from accuracy import Score


def score(
    log: Annotated[Path, Argument(help="mlperf_log_accuracy.json, or its folder.")],
    dataset: flags.Dataset = None,
    model: flags.Model = None,
    benchmark: Annotated[
        str | None, Option("--benchmark", "--lg-model-name", help="Gives the scorers and the bounds.")
    ] = None,
    dtype: Annotated[str, Option(help="The log's tokens: auto, int32 or int64.")] = "auto",
    samples: Annotated[int | None, Option(help="The log should cover only N rows.", metavar="N")] = None,
    trust_pickle: flags.TrustPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    revision: flags.Revision = None,
    livecodebench: flags.LiveCodeBench = None,
    answers: Annotated[Path | None, Option(help="Write each answer and its score to this new file.")] = None,
    trust_log: Annotated[
        bool, Option("--trust-log", help="Score answers that seem unrelated to the dataset.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """Score an accuracy log from any SUT. What it prints on stdout is an accuracy.txt."""
    dtype = choose("dtype", dtype, ("auto", "int32", "int64"))
    with ProgressDisplay() as display:
        scored = sut.score(
            log,
            dataset=dataset,
            model=model,
            benchmark=benchmark,
            token_dtype=None if dtype == "auto" else dtype,
            samples=samples,
            trust_pickle=trust_pickle,
            trust_remote_code=trust_remote_code,
            watcher=display,
            revision=revision,
            livecodebench=livecodebench,
            answers=answers,
            trust_log=trust_log,
        )
        for warning in scored.warnings:
            display.notice(warning)
    facts = asdict(replace(scored, answers=[]))
    del facts["answers"], facts["form"]
    print(json_text(facts) if json else scored.accuracy_txt().rstrip("\n"), flush=True)
    print(score_summary(scored), file=sys.stderr)
    raise Exit(1 if scored.passed is False else 0)


def score_summary(score: Score) -> str:
    verdicts = {True: "PASSED", False: "NOT PASSED", None: "Scored; there are no bounds to hold it to."}
    rows = [*(("Why", failure) for failure in score.failures), *map(score_row, score_rows(score))]
    return table(verdicts[score.passed], [*rows, ("Tokens read as", score.token_dtype)])
