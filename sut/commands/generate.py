"""`sut generate`, and its job in the supervised process."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from accuracy.log import LOG_NAME, log_text
from qsl import InputError
from sut.commands.configurations import records_of
from sut.harness.dispatcher import Query
from sut.harness.job import run_in_session
from sut.harness.loads.batches import answer_batch
from sut.harness.session import Session
from sut.harness.supervisor.messages import Phase
from sut.options.generation import GenerateOptions
from sut.progress import Watcher
from sut.records.claim import Claim
from sut.records.generation import Answer
from sut.records.result import GENERATIONS_FILE, RunResult
from sut.records.storage import json_line, write_whole
from sut.workloads.prompts import Chats


def generate(options: GenerateOptions, watcher: Watcher | None = None) -> tuple[list[Answer], RunResult]:
    """The answers in the order of their prompts, and the result. After a failure there are none."""
    watcher = watcher or Watcher()
    claim = Claim.of(options)
    with run_in_session(answer_prompts, options, watcher, claim=claim) as result:
        answers = records_of(result, GENERATIONS_FILE, Answer)
        if options.speed_up and (rate := result.tokens_per_second):
            watcher.inform("== block size 1")
            try:
                result.backend["speed_up"] = rate / _plain_rate(options, claim, watcher)
            except InputError as error:  # the answers stand without it
                result.notes.append(note := f"There is no speed-up, since block size 1 failed. {error}")
                watcher.notice(note)
            result.save()
    return sorted(answers, key=lambda answer: (answer.qsl_idx, answer.turn)), result


def _plain_rate(options: GenerateOptions, claim: Claim, watcher: Watcher) -> float:
    part = claim.part("block-size-1", options)
    options = replace(options, speed_up=False, block_size=1, out=part.path)
    with run_in_session(answer_prompts, options, watcher, claim=part) as plain:
        pass
    if not plain.tokens_per_second:
        raise InputError(" ".join(plain.reasons))
    return plain.tokens_per_second


def answer_prompts(session: Session) -> None:
    options, workload, result = cast(GenerateOptions, session.options), session.workload, session.result
    tokenizer = workload.model.tokenizer
    turns: Sequence[Sequence[str | None]] = (
        workload.turns if isinstance(workload, Chats) else [[None]] * len(workload.dataset)
    )
    session.claim_folder()
    session.reporter.enter(Phase.RUNNING, "Generating", sum(map(len, turns)))
    texts: list[list[str]] = [[] for _ in turns]
    outputs: dict[int, list[int]] = {}  # of each row's last turn
    start = time.perf_counter()
    # A line at a time, so that a failure loses no finished answer.
    with Path(result.out, GENERATIONS_FILE).open("w", buffering=1) as lines:
        for turn in range(max(map(len, turns))):
            rows = [row for row, chat in enumerate(turns) if turn < len(chat)]
            for query in _answer(session, _prompts(session, rows, texts)):
                row, output = query.index, query.output
                outputs[row] = output
                text = tokenizer.decode(output, skip_special_tokens=True)
                texts[row].append(text)
                answer = Answer(
                    qsl_idx=row,
                    turn=turn,
                    prompt=turns[row][turn],
                    text=text,
                    input_tokens=len(query.prompt),
                    output_tokens=len(output),
                    seconds=query.finished_at - query.taken_at,
                    tokens_per_second=len(output) / (query.finished_at - query.taken_at),
                )
                lines.write(json_line(answer))
                result.add_sample(len(query.prompt), len(output))
        seconds = time.perf_counter() - start
    payloads = {row: np.array(output, options.log_dtype).tobytes() for row, output in outputs.items()}
    write_whole(Path(result.out, LOG_NAME), log_text(payloads))
    session.conclude_trial(seconds)


def _prompts(session: Session, rows: list[int], answers: list[list[str]]) -> dict[int, np.ndarray]:
    workload = session.workload
    if not isinstance(workload, Chats) or not answers[rows[0]]:
        return {row: workload.dataset.prompt(row) for row in rows}
    prompts, most = (
        {row: workload.prompt_after(row, answers[row]) for row in rows},
        workload.prompt_lengths.max(),
    )
    for row, prompt in prompts.items():
        if len(prompt) > most:
            raise InputError(
                f"chat {row} has grown to {len(prompt):,} tokens, and there is room for {most:,}. "
                "Lower --max-new-tokens."
            )
    return prompts


def _answer(session: Session, prompts: Mapping[int, np.ndarray]) -> Iterator[Query]:
    if not cast(GenerateOptions, session.options).in_batches:
        yield from answer_batch(session.dispatcher, prompts)
        return
    rows, size = list(prompts), session.options.batch_size or len(prompts)
    for number, first in enumerate(range(0, len(rows), size), 1):
        start = time.perf_counter()
        batch = list(
            answer_batch(session.dispatcher, {row: prompts[row] for row in rows[first : first + size]})
        )
        tokens, seconds = sum(len(query.output) for query in batch), time.perf_counter() - start
        session.reporter.inform(f"Batch {number}: {tokens:,} tokens, {tokens / seconds:,.1f} tokens/s")
        yield from batch
