"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from sut.progress import Watcher
from sut.system.streams import inert

LINE_SECONDS = 10
DRAW_SECONDS = 0.5  # drawing takes time from the cores being measured


class ProgressDisplay(Watcher):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[counts]}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=1 / DRAW_SECONDS,
            redirect_stdout=False,
        )
        self._stage, self._next_line = "", 0.0

    def __enter__(self) -> ProgressDisplay:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def progress(self, stage: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        stage = inert(str(stage))
        counts = ", ".join(filter(None, [f"{done:,}/{total:,}" if total else "", inert(detail)]))
        if stage != self._stage:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(stage, total=total, counts=counts)
            self._stage, self._next_line = stage, 0.0
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, counts=counts)
        if not self._console.is_interactive and time.monotonic() >= self._next_line:
            self._console.print(f"{stage}: {counts}" if self._next_line and counts else f"{stage} ...")
            self._next_line = time.monotonic() + LINE_SECONDS

    def ask(self, question: str) -> str:
        self.__exit__()  # the bar would draw over the answer
        answer = self._console.input(inert(f"{question}: "), markup=False)
        self.__enter__()
        return answer

    def inform(self, message: str) -> None:
        self._console.print(inert(str(message)))

    def notice(self, message: str) -> None:
        self._console.print(inert(f"Note: {message}"), style="yellow")
