"""Grading the answers that must be run, and finding out before a run what that will need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from accuracy.graders import grader_named
from accuracy.grades import Grade, GradingTask
from accuracy.programs.languages import MBXP_LANGUAGES, Program
from accuracy.programs.pool import Verdict, proven_tools, run_programs
from accuracy.programs.problems import REPOSITORY, NotDownloaded, Problem, load_problems
from accuracy.programs.sandbox import Invocation, Lacking
from qsl.wording import counted


@dataclass
class Executor:
    """Each of its tasks has a grader that `runs`."""

    tasks: Sequence[GradingTask]
    ids: Sequence[str] | None  # of all the dataset's rows
    livecodebench: Path | None
    release: int
    download: bool = True

    def grades(self, journal: Path | None, progress: Callable[[int], None]) -> list[Grade]:
        planned = list(map(self._plan, self.tasks))
        programs = [each for each in planned if isinstance(each, Program)]
        settled = len(planned) - len(programs)
        tools = {language: found for language, found in self._tools.items() if isinstance(found, list)}
        verdicts = iter(run_programs(programs, tools, journal, lambda done: progress(settled + done)))
        return [
            _grade(task, next(verdicts) if isinstance(each, Program) else each)
            for task, each in zip(self.tasks, planned, strict=True)
        ]

    def needs(self) -> list[str]:
        """For each task, what stands in the way of judging any answer to it, or ""."""
        return [str(self._lack(task) or "") for task in self.tasks]

    def warnings(self) -> list[str]:
        usable = self.livecodebench or not isinstance(self._tools.get("livecodebench"), Lacking)
        if not (self._questions and usable):  # nothing is downloaded that could not be run
            return []
        if not isinstance(self._problems, NotDownloaded):
            return []
        return [f"The run will first download {REPOSITORY} from the hub, unless --livecodebench is given."]

    @cached_property
    def _questions(self) -> list[str]:
        own = (task for task in self.tasks if grader_named(task.grader).runs == "livecodebench")
        return list(dict.fromkeys(task.reference for task in own))

    @cached_property
    def _problems(self) -> dict[str, Problem] | Lacking:
        try:
            problems = load_problems(self.livecodebench, self.release, self.download)
        except Lacking as lack:
            return lack
        if unknown := [name for name in self._questions if name not in problems]:
            return Lacking(
                f"LiveCodeBench's tests, but the files lack {counted(len(unknown), 'problem')} of "
                f"{len(self._questions):,}, such as {unknown[0]!r}. Give all of release {self.release}'s "
                "with --livecodebench"
            )
        return problems

    @cached_property
    def _tools(self) -> dict[str, list[Invocation] | Lacking]:
        tools: dict[str, list[Invocation] | Lacking] = {}
        for language in set(map(self._language, self.tasks)) - {""}:
            try:
                tools[language] = proven_tools(language)
            except Lacking as lack:
                tools[language] = lack
        return tools

    def _language(self, task: GradingTask) -> str:
        if (runs := grader_named(task.grader).runs) != "mbxp":
            return str(runs)
        language, _, entry_point = self.ids[task.row].partition("_") if self.ids else ("", "", "")
        return language if entry_point and language in MBXP_LANGUAGES else ""

    def _lack(self, task: GradingTask) -> Lacking | None:
        if not (language := self._language(task)):
            return Lacking(
                "the dataset's column `id` to give their language and function, as in python_add. "
                f"The languages are {', '.join(MBXP_LANGUAGES)}"
            )
        if isinstance(tools := self._tools[language], Lacking):
            return tools
        problems = self._problems if language == "livecodebench" else None
        return problems if isinstance(problems, Lacking) and not isinstance(problems, NotDownloaded) else None

    def _plan(self, task: GradingTask) -> Program | Verdict:
        if lack := self._lack(task):
            return lack
        language, code = self._language(task), grader_named(task.grader).extract(task.answer)
        if language == "math":
            return (
                Program(language, code, task.reference) if code else "the answer has nothing in a \\boxed{}"
            )
        if language == "livecodebench":
            assert isinstance(self._problems, dict)
            return (
                Program(language, code, self._problems[task.reference])
                if code
                else "the answer has no code fence"
            )
        assert self.ids
        return Program(language, code, task.reference, self.ids[task.row].partition("_")[2], task.as_official)


def _grade(task: GradingTask, verdict: Verdict) -> Grade:
    if isinstance(verdict, Lacking):
        return Grade({}, 0, needs=str(verdict))
    return Grade({grader_named(task.grader).metrics[0]: 0.0 if verdict else 100.0}, 0, why=verdict)
