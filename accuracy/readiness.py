"""What can be known of scoring before there are any answers."""

from __future__ import annotations

import reprlib
from collections.abc import Collection
from pathlib import Path

from accuracy.executor import Executor
from accuracy.graders import OWN, grader_named, own_function
from accuracy.grades import GradingTask
from accuracy.scheme import Scheme
from accuracy.sentences import NEED, sentence_splitter
from accuracy.totals import needs_text


def unreadable_references(scheme: Scheme, references: list[str], kinds: list[str] | None) -> str | None:
    """Says so if a grader cannot read its rows' references. A user's own that cannot be used raises."""
    names = [scheme.graders[key] for key in scheme.keys_for(kinds, len(references))]
    for name in filter(OWN.fullmatch, set(names)):
        own_function(name)
    forms = {name: grader_named(name).reads for name in set(names)}
    unreadable = [
        (row, name, form)
        for row, name in enumerate(names)
        if (form := forms[name]) and not form.holds(references[row])
    ]
    if not unreadable:
        return None
    row, name, form = unreadable[0]
    return (
        f"Row {row} has the reference {reprlib.repr(references[row])}, and the grader {name} reads only "
        f"{form.description} (unreadable references: {len(unreadable):,} of {len(references):,})."
    )


def sentence_need(scheme: Scheme, wanted: Collection[str]) -> str | None:
    """Says so if any of the `wanted` metrics would be left out for lack of NLTK's data."""
    metrics = [metric for metric in scheme.sentence_metrics if metric in wanted]
    return (
        f"{' and '.join(metrics)} cannot be scored without {NEED}."
        if metrics and not sentence_splitter()
        else None
    )


def program_needs(
    scheme: Scheme,
    references: list[str],
    kinds: list[str] | None,
    ids: list[str] | None,
    livecodebench: Path | None,
    download: bool,
) -> tuple[list[str], list[str]]:
    """What would leave rows unscored, and warnings. Each language is tried in the sandbox."""
    keys = scheme.keys_for(kinds, len(references))
    tasks = [GradingTask(scheme.graders[key], references[row], "", row) for row, key in enumerate(keys)]
    tasks = [task for task in tasks if grader_named(task.grader).runs]
    executor = Executor(tasks, ids, livecodebench, scheme.livecodebench_release, download)
    needs = zip((keys[task.row] for task in tasks), executor.needs(), strict=True)
    return needs_text(needs), executor.warnings()
