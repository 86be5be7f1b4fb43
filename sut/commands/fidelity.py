"""`sut fidelity`: what each precision loses against a reference precision, on the reference's own answers."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import platformdirs

from accuracy.stats import Interval, ratio_interval, ratio_share_interval
from qsl import InputError
from sut.backends import choose_sut
from sut.backends.engine_sut import EngineSUT
from sut.engine.kernels import Prediction
from sut.engine.memory import GIB
from sut.harness.inputs import Inputs
from sut.harness.job import run_in_session
from sut.harness.loads.batches import answer_batch
from sut.harness.session import Session
from sut.harness.supervisor.counters import Counter
from sut.harness.supervisor.messages import Phase
from sut.options.fidelity import FidelityOptions
from sut.progress import Watcher

ROWS = 64  # unless --samples says otherwise


class Sums(NamedTuple):
    """Over the tokens of an answer."""

    tokens: float
    agreed: float
    kl: float
    surprise: float  # minus the logarithm of the answer's probability


@dataclass(frozen=True)
class Precision:
    """docs/fidelity.md describes each key. The intervals are at 95%, and take rows as the unit."""

    dtype: str
    kv_dtype: str
    engine: str
    agreement: float
    agreement_interval: Interval
    kl: float
    kl_interval: Interval
    perplexity: float
    perplexity_ratio: float
    perplexity_ratio_interval: Interval


@dataclass
class Fidelity:
    model: str
    dataset: str
    rows: int
    against: str
    tokens: int | None = None
    perplexity: float | None = None  # the reference's own
    precisions: list[Precision] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 3 if self.failures else 0


def fidelity(
    options: FidelityOptions, dtypes: Sequence[str] = (), watcher: Watcher | None = None
) -> Fidelity:
    """Measures each of `dtypes`, or else that of the options. Each runs alone, in a supervised process."""
    *_, outcome = fidelity_so_far(options, dtypes, watcher or Watcher())
    return outcome


def fidelity_so_far(options: FidelityOptions, dtypes: Sequence[str], watcher: Watcher) -> Iterator[Fidelity]:
    """After the reference, and again after each precision in turn."""
    watcher.progress("Reading the model's settings and the dataset")
    inputs = Inputs.load(options, Watcher())
    workload = inputs.workload
    options = replace(options, samples=options.samples or min(len(workload.dataset), ROWS))
    tested = {
        each.dtype: each for each in (replace(options, dtype=name) for name in dtypes or [options.dtype])
    }
    for each in tested.values():
        check_precision(each, inputs)
    reference = _reference(options, inputs, watcher)
    outcome = Fidelity(workload.model.name, str(workload.dataset.path), options.samples or 0, reference.dtype)

    # An exact KL needs every logit of the reference. They wait on the disk, which /tmp may not be.
    (cache := platformdirs.user_cache_path("llm-sut")).mkdir(parents=True, exist_ok=True)
    needed = 4 * workload.model.vocab_size * workload.rules.max_new_tokens * outcome.rows
    if needed > (free := shutil.disk_usage(cache).free):
        raise InputError(
            f"The reference's logits may take {needed / GIB:.1f} GiB in {cache}, and {free / GIB:.1f} GiB "
            "are free. Lower --samples or --max-new-tokens."
        )
    answers, own = None, np.empty(0)
    with tempfile.TemporaryFile(dir=cache) as logits:
        for each in (reference, *tested.values()):
            watcher.inform(f"== {each.dtype}" + ("" if answers else ", the reference"))
            work = partial(_predict_answers, logits.fileno(), answers)
            with (
                tempfile.TemporaryDirectory() as out,
                run_in_session(work, replace(each, out=Path(out)), watcher, [logits.fileno()]) as result,
            ):
                facts, dtype = result.backend, str(result.dtype)
            if result.status == "failed":
                outcome.failures.append(f"{each.dtype}: {' '.join(result.reasons)}")
            elif answers:
                names = dtype, facts.get("kv_dtype", dtype), str(result.engine)
                outcome.precisions.append(_precision(names, np.array(facts["sums"]), own))
            else:
                answers, (tokens, _, _, own) = facts["answers"], np.array(facts["sums"]).T
                outcome.against, outcome.tokens = dtype, int(tokens.sum())
                outcome.perplexity = math.exp(own.sum() / tokens.sum())
            yield outcome
            if not answers:
                break


def check_precision(options: FidelityOptions, inputs: Inputs) -> None:
    device, sut_class = choose_sut(options)
    if not issubclass(sut_class, EngineSUT) or options.replicas or options.ray_address:
        raise InputError(
            f"Fidelity needs the logits of one engine, which {device} does not give here. "
            "Use --device cpu or cuda, without replicas."
        )
    inputs.check_against(sut_class, inputs.setup(options, Watcher(), None))


def _reference(options: FidelityOptions, inputs: Inputs, watcher: Watcher) -> FidelityOptions:
    """--kv-dtype is among what is measured, so the reference keeps its own."""
    wanted, smaller = (
        replace(options, dtype=name, kv_dtype="auto") for name in (options.against or "fp32", "bf16")
    )
    try:
        check_precision(wanted, inputs)
    except InputError as error:
        cause = f"The reference cannot run in {wanted.dtype}. {str(error).partition('. ')[0].rstrip('.')}."
        try:
            check_precision(smaller, inputs)
        except InputError:
            raise InputError(f"{cause} Name another precision with --against.") from None
        if options.against:
            raise InputError(f"{cause} Give --against bf16.") from None
        watcher.notice(f"{cause} So it is bfloat16.")
        return smaller
    return wanted


def _precision(names: tuple[str, str, str], rows: np.ndarray, own_surprise: np.ndarray) -> Precision:
    tokens, agreed, kl, surprise = rows.T
    total, added = tokens.sum(), surprise - own_surprise
    least_kl, most_kl = ratio_interval(kl, tokens)
    least, most = (None if end is None else math.exp(min(end, 700)) for end in ratio_interval(added, tokens))
    return Precision(
        *names,
        agreement=float(agreed.sum() / total),
        agreement_interval=ratio_share_interval(agreed, tokens),
        kl=float(kl.sum() / total),
        kl_interval=(least_kl and max(least_kl, 0.0), most_kl),
        perplexity=math.exp(surprise.sum() / total),
        perplexity_ratio=math.exp(added.sum() / total),
        perplexity_ratio_interval=(least, most),
    )


def compare(
    predictions: Iterable[Prediction], answer: Sequence[int], reference: BinaryIO | None = None
) -> Sums:
    """Holds an engine's predictions to the answer, and to the float32 logits that come next in a file."""
    import torch

    done, agreed, kl, surprise = 0, 0, 0.0, 0.0
    for tokens, logits in predictions:
        if min(tokens) < 0 or not np.isfinite(logits).all():
            raise FloatingPointError("the logits are not numbers, or overflowed")
        wanted, done = list(answer[done : done + len(tokens)]), done + len(tokens)
        own = torch.from_numpy(logits).double().log_softmax(1)
        agreed += int(np.equal(tokens, wanted).sum())
        surprise -= float(own[range(len(wanted)), wanted].sum())
        if reference:
            stored = np.fromfile(reference, np.float32, logits.size).reshape(logits.shape)
            true = torch.from_numpy(stored).double().log_softmax(1)
            kl += float(torch.nn.functional.kl_div(own, true, reduction="sum", log_target=True))
    return Sums(done, agreed, kl, surprise)


def _predict_answers(descriptor: int, answers: list[list[int]] | None, session: Session) -> None:
    """The job of the supervised process. Without `answers` it is the reference, and makes them."""
    workload, reporter, is_reference = session.workload, session.reporter, answers is None
    prompts = {row: workload.dataset.prompt(row) for row in range(len(workload.dataset))}
    if answers is None:
        reporter.enter(Phase.RUNNING, "Answering", len(prompts))
        answered = {query.index: query.output for query in answer_batch(session.dispatcher, prompts)}
        answers = [answered[row] for row in prompts]
    reporter.enter(Phase.RUNNING, "Predicting the answers' tokens", len(prompts))
    counters = reporter.counters
    with open(descriptor, "r+b") as file:

        def predictions(row: int) -> Iterator[Prediction]:
            counters[Counter.OLDEST_ROW], counters[Counter.IN_FLIGHT] = row, 1
            counters[Counter.ISSUED] += 1  # the watchdog now expects steps
            for step in cast(EngineSUT, session.sut).predict(prompts[row].tolist(), answers[row]):
                counters[Counter.ACTIVITY] += 1
                counters[Counter.TOKENS] += len(step.tokens)
                if is_reference:
                    file.write(step.logits.tobytes())
                if step.tokens:
                    yield step
            counters[Counter.FINISHED] += 1

        file.seek(0)
        sums = [compare(predictions(row), answers[row], None if is_reference else file) for row in prompts]
    session.close()
    session.result.status, session.result.reasons = "trial", []
    session.result.backend |= {"answers": answers, "sums": sums}
