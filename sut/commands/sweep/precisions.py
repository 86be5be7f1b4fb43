"""What each swept precision loses, by `sut fidelity`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qsl import InputError
from sut.commands.fidelity import check_precision, fidelity_so_far
from sut.harness.inputs import Inputs
from sut.options.fidelity import FidelityOptions
from sut.options.sweep import SweepOptions
from sut.progress import Watcher
from sut.records.sweep import Loss
from sut.workloads.prompts import Chats

ROWS = 32  # which place an agreement within about half a point
_SHARED = (
    *("benchmark", "model", "revision", "dataset", "max_new_tokens", "trust_pickle", "trust_remote_code"),
    *("device", "engine", "threads", "kv_dtype", "kv_memory", "timeout", "load_timeout"),
)


def wants_losses(configurations: Mapping[str, SweepOptions]) -> bool:
    every = configurations.values()
    return len({each.dtype for each in every}) > 1 or any(each.min_agreement for each in every)


def measure_losses(configurations: Mapping[str, SweepOptions], watcher: Watcher) -> Iterator[Loss]:
    """Raises InputError if a configuration that may run is left without one."""
    first = next(iter(configurations.values()))
    if first.random_weights:
        raise InputError("Random weights give meaningless answers.")
    local = {each.engine: each for each in configurations.values() if each.device != "endpoint"}
    gaps = ["A server gives no logits."] * any(each.device == "endpoint" for each in configurations.values())
    for engine, options in local.items():
        if gaps and options.min_agreement:
            break
        asked = FidelityOptions(**{name: getattr(options, name) for name in _SHARED})
        # Made-up prompts say nothing of accuracy, so the benchmark's stand in for them.
        real = replace(options, input_tokens=None, output_tokens=None, shared_prefix=0)
        inputs = Inputs.load(real, Watcher())
        rows, dataset = min(len(inputs.workload.dataset), ROWS), str(inputs.workload.dataset.path)
        if isinstance(workload := inputs.workload, Chats):
            openings = [workload.chats[row * len(workload.chats) // rows].turns[0] for row in range(rows)]
            asked = replace(asked, dataset=None, prompts=openings)
        dtypes, refusal = [], None
        for dtype in dict.fromkeys(each.dtype for each in configurations.values()):
            try:
                check_precision(replace(asked, dtype=dtype), inputs)
                dtypes.append(dtype)
            except InputError as error:  # the sweep will leave it out too
                refusal = error
        if refusal and not dtypes:
            raise refusal
        watcher.inform(f"Measuring what each precision loses, on {rows} rows.")
        steps, measured = fidelity_so_far(replace(asked, samples=rows), dtypes, watcher), 0
        found = next(steps)  # the reference
        for found, dtype in zip(steps, dtypes, strict=False):
            if len(found.precisions) == measured:
                continue
            each, measured = found.precisions[-1], len(found.precisions)
            watcher.inform(f"{dtype} agrees with {found.against} on {each.agreement:.1%} of the tokens.")
            figures = each.agreement, each.agreement_interval, each.kl, each.perplexity_ratio
            for label, own in configurations.items():
                if (own.engine, own.dtype) == (engine, dtype):
                    yield Loss(label, found.against, dataset, rows, *figures)
        gaps += [f"It failed in {failure}" for failure in found.failures]
    if gaps:
        raise InputError(gaps[0])
