"""Running many programs, on every core."""

from __future__ import annotations

import queue
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event

import psutil

from accuracy.programs.journal import Journal, key_of
from accuracy.programs.languages import LANGUAGES, Program, Worker
from accuracy.programs.sandbox import KILLED, Invocation, Lacking, NotPassed
from accuracy.programs.tools import identity
from qsl.cpus import usable_cpus
from qsl.files import MIB

Verdict = str | Lacking  # "" for a pass, why the program failed, or why it could not be judged
_MEMORY_PER_WORKER = 1024 * MIB


def proven_tools(language: str) -> list[Invocation]:
    """The language's tools, once they have passed a right program in the sandbox. Else it raises Lacking."""
    found = LANGUAGES[language].find()
    with closing(Worker(Event())) as worker:
        verdict = _judge(Program(language, *LANGUAGES[language].proof), found, worker)
    if isinstance(verdict, Lacking):
        raise verdict
    if verdict:
        raise Lacking(
            f"a {found[0].words[0]} that works in the sandbox, where a right program fails: {verdict}"
        )
    return found


def run_programs(
    programs: Sequence[Program],
    tools: dict[str, list[Invocation]],
    journal_path: Path | None,
    progress: Callable[[int], None],
) -> list[Verdict]:
    """Each one's verdict. Equal programs run once, and those in the journal not at all."""
    identities = {language: str(list(map(identity, found))) for language, found in tools.items()}
    keys = {each: key_of(each, identities[each.language]) for each in programs}
    journal = Journal(journal_path)
    verdicts: dict[Program, Verdict] = {each: "" for each, key in keys.items() if key in journal.passed}
    order, copies = list(LANGUAGES), Counter(programs)
    pending = sorted((each for each in keys if each not in verdicts), key=lambda p: order.index(p.language))
    progress(done := sum(copies[each] for each in verdicts))
    with closing(_in_parallel(pending, tools)) as judged:
        for program, verdict in judged:
            verdicts[program] = verdict
            if verdict == "":
                journal.add(keys[program])
            progress(done := done + copies[program])
    return [verdicts[program] for program in programs]


def _in_parallel(
    programs: list[Program], tools: dict[str, list[Invocation]]
) -> Generator[tuple[Program, Verdict], None, None]:
    pending, cancelled = deque(programs), Event()
    results = queue.SimpleQueue[tuple[Program, Verdict] | BaseException]()

    def work() -> None:
        try:
            with closing(Worker(cancelled)) as worker:
                while not cancelled.is_set():
                    try:
                        program = pending.popleft()
                    except IndexError:
                        return
                    results.put((program, _judge(program, tools[program.language], worker)))
        except BaseException as error:
            results.put(error)

    room = psutil.virtual_memory().available // _MEMORY_PER_WORKER
    workers = max(1, min(usable_cpus(), room, len(programs)))
    with ThreadPoolExecutor(workers) as pool:
        try:
            for _ in range(workers):
                pool.submit(work)
            for _ in programs:
                if isinstance(result := results.get(), BaseException):
                    raise result
                yield result
        finally:
            cancelled.set()


def _judge(program: Program, found: list[Invocation], worker: Worker, last_try: bool = False) -> Verdict:
    try:
        LANGUAGES[program.language].run(program, found, worker)
    except NotPassed as failure:
        verdict: Verdict = str(failure)
    except Lacking as lack:
        verdict = lack
    else:
        return ""
    # A machine that is short of memory or processes may be the cause of either.
    doubtful = isinstance(verdict, Lacking) or verdict.endswith(KILLED)
    return _judge(program, found, worker, last_try=True) if doubtful and not last_try else verdict
