from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

import sut
from sut.cli import flags
from sut.comparison.outcome import AnswerChanges, ChangedAnswer, Difference, shared_start
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import columns
from sut.system.streams import inert
from sut.wording import figure, in_full

SHOWN_BEFORE, SHOWN = 30, 100  # characters of an answer: before the two part, and in all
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
    revision: Annotated[
        str | None, Option(help="The model's commit, branch or tag on the hub.", rich_help_panel=_SCORING)
    ] = None,
    dataset: Annotated[Path | None, Option(help="Gives the references.", rich_help_panel=_SCORING)] = None,
    trust_pickle: flags.TrustPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    json: flags.Json = False,
    csv: flags.Csv = False,
) -> None:
    """Say how a run differs from an earlier one, in speed or in its answers."""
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
            revision=revision,
            dataset=dataset,
            trust_pickle=trust_pickle,
            trust_remote_code=trust_remote_code,
            watcher=display,
        )
    if csv:
        print(comparison_csv(comparison), end="")
    else:
        print(json_text(comparison) if json else comparison_summary(comparison))
    raise Exit(comparison.exit_code)


def comparison_summary(comparison: sut.Comparison) -> str:
    verdict = comparison.verdict.upper()
    titles = {None: verdict, True: f"{verdict}, within the tolerance", False: "BEYOND THE TOLERANCE"}
    lines = [inert(f"{titles[comparison.passed]}: {comparison.conclusion}")]
    if comparison.differences:
        interval = "95% interval" * any(each.interval for each in comparison.differences)
        heading = ("", comparison.old, comparison.new, "Change", interval, "")
        lines += ["", *columns([heading, *map(_row, comparison.differences)])]
    rows = [("Why", failure) for failure in comparison.failures]
    rows += _answer_rows(comparison.answers) if comparison.answers else []
    changes = [
        f"{name}: {old or 'unset'} -> {new or 'unset'}"
        for name, (old, new) in comparison.setup_changes.items()
    ]
    rows += [("" if index else "What changed", change) for index, change in enumerate(changes)]
    rows += [("Note", note) for note in comparison.notes]
    return "\n".join([*lines, *(["", *columns(rows)] if rows else [])])


def _row(each: Difference) -> tuple[str, ...]:
    held = ""
    if each.tolerance_percent is not None:
        held = f"{'BEYOND' if each.beyond_tolerance else 'within'} {in_full(each.tolerance_percent)}%"
    label = f"{each.where}: " * bool(each.where) + each.label + ", ms" * (each.kind == "latency")
    return label, *each.texts, each.change, each.interval, held


def _answer_rows(answers: AnswerChanges) -> list[tuple[str, str]]:
    rows = [
        (
            f"Paired {each.metric}",
            f"{each.mean_difference:+.2f}, {each.interval}. "
            f"Of {each.samples:,}, {each.better:,} rose and {each.worse:,} fell",
        )
        for each in answers.paired
    ]
    if answers.compared_by == "tokens":
        rows.append(("Compared by", "token ids, so an EOS that only one run logs makes two answers differ"))
    for changed in answers.most_changed:
        scores = " -> ".join(
            figure(each) for each in (changed.old_score, changed.new_score) if each is not None
        )
        old, new = _where_they_part(changed)
        rows += [
            (f"Sample {changed.qsl_idx}", f"{changed.metric or ''} {scores}"),
            ("  old", old),
            ("  new", new),
        ]
    return rows


def _where_they_part(changed: ChangedAnswer) -> list[str]:
    texts = [changed.old_answer, changed.new_answer]
    start = max(shared_start(*texts) - SHOWN_BEFORE, 0)
    return [
        "..." * bool(start)
        + " ".join(text[start : start + SHOWN].split())
        + "..." * (len(text) > start + SHOWN)
        for text in texts
    ]


def comparison_csv(comparison: sut.Comparison) -> str:
    """A row for the conclusion, and then one for each figure."""
    rows: list[dict[str, object]] = [
        {"name": "conclusion", "kind": comparison.verdict, "text": comparison.conclusion}
    ]
    rows += [{"name": "failure", "text": failure} for failure in comparison.failures]
    rows += [vars(each) | {"difference": round(each.new - each.old, 9)} for each in comparison.differences]
    if answers := comparison.answers:
        rows.append({"name": "identical_share", "kind": "answers", "new": answers.identical_share})
        rows += [
            {
                "name": each.metric,
                "kind": "paired",
                "difference": each.mean_difference,
                "low": each.low,
                "high": each.high,
                "verdict": each.verdict,
            }
            for each in answers.paired
        ]
    rows += [{"name": "note", "text": note} for note in comparison.notes]
    figures = (
        "old",
        "new",
        "change_percent",
        "difference",
        "low",
        "high",
        "tolerance_percent",
        "beyond_tolerance",
    )
    text = io.StringIO()
    writer = csv.DictWriter(
        text,
        ["name", "kind", *figures, "text", "where", "verdict"],
        extrasaction="ignore",
        lineterminator="\n",
    )
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would take a text with one of these starts for a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + inert(value)
