from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from typer import Exit

import sut
from qsl.wording import counted
from sut.cli import flags
from sut.records.storage import json_text
from sut.report.progress import ProgressDisplay
from sut.report.terminal import columns
from sut.system.streams import inert

_OFFERED = (
    *("benchmark", "model", "revision", "dataset", "prompts_file", "raw", "thinking", "max_input_tokens"),
    *("max_new_tokens", "trust_pickle", "trust_remote_code", "against", "device", "engine", "threads"),
    *("batch_size", "kv_dtype", "kv_memory", "timeout", "load_timeout"),
)
_FLAGS = {flag.name: flag for flag in flags.offered(sut.FidelityOptions)}


@flags.with_flags(
    [
        replace(_FLAGS["dtype"], help="The precisions to measure.", metavar="DTYPE,...", panel=None),
        replace(_FLAGS["samples"], help="The first N rows. Default: 64."),
        *(_FLAGS[name] for name in _OFFERED),
    ]
)
def fidelity(given: flags.Given, json: flags.Json = False) -> None:
    """Measure what each precision loses: its agreement, KL divergence and perplexity against float32."""

    listed = given.pop("dtype")
    options = sut.FidelityOptions(**given)
    with ProgressDisplay() as display:
        outcome = sut.fidelity(options, listed.replace(",", " ").split() or [listed], display)
    print(json_text(outcome) if json else _summary(outcome))
    raise Exit(outcome.exit_code)


def _summary(outcome: sut.Fidelity) -> str:

    def cell(value: float, interval: Sequence[float | None], form: str) -> str:
        return format(value, form) + (
            "" if None in interval else f" ({interval[0]:{form}} to {interval[1]:{form}})"
        )

    lines = [inert(f"Failed in {failure}") for failure in outcome.failures]
    if not outcome.precisions:
        return "\n".join(lines)
    rows = [
        [
            each.dtype,
            each.kv_dtype,
            cell(each.agreement, each.agreement_interval, ".1%"),
            cell(each.kl, each.kl_interval, ".2g"),
            f"{each.perplexity:.3f}",
            cell(each.perplexity_ratio, each.perplexity_ratio_interval, ".3f"),
        ]
        for each in outcome.precisions
    ]
    heading = ["Precision", "KV cache", "Agreement", "KL divergence", "Perplexity", "Of the reference's"]
    size = f"{counted(outcome.rows, 'row')}, {outcome.tokens:,} tokens"
    title = f"{outcome.model} against {outcome.against}: {size}"
    note = f"The reference's perplexity is {outcome.perplexity:.3f}. Intervals are at 95%."
    return "\n".join([inert(title), *columns([heading, *rows]), note, *lines])
