"""bandwidth.md, in which the rules have a datacenter system show that its network could feed each result."""

from __future__ import annotations

import re
from pathlib import Path

from sut.loadgen.logs.detail import DetailLog
from sut.submission.documents import plain
from sut.submission.inference.definition import Bandwidth, Definition
from sut.submission.questions import NOT_STATED, Questions
from sut.workloads.benchmark import Benchmark

TOKEN_BYTES = 4
_HINTS = {
    "nics": "the number of network cards, and the bandwidth of each",
    "data_path": "the way from the network cards to the accelerators, or to the processors",
    "evidence": "specifications or measurements of the bandwidth from the network cards to memory",
}
_INTRODUCTION = (
    "# Bandwidth\n\n"
    "The least bandwidth of a result is its samples per second, times the tokens of a sample, times the "
    f"{TOKEN_BYTES} bytes of a token. Ingress counts the longest prompt that the inference rules' appendix "
    "names, and egress the benchmark's limit on new tokens."
)


def inquire(
    definition: Definition, benchmark: Benchmark, system_id: str, system: dict[str, str], questions: Questions
) -> Bandwidth | None:
    """None for the edge, where the rules set no least bandwidth."""
    if "datacenter" not in system["system_type"] or not benchmark.ingress_tokens:
        return None
    stated = definition.bandwidth.model_dump()
    if not stated["nics"] and re.search(r"\d\s*[GM]", system["host_networking"], re.IGNORECASE):  # a speed
        stated["nics"] = f"{system['host_networking']} (count: {system['host_network_card_count']})"
    for name, hint in _HINTS.items():
        stated[name] = stated[name] or questions.answer(
            ("bandwidth", name), hint, subject=system_id, required=False
        )
    return Bandwidth(**stated)


def reminder(stated: Bandwidth) -> str | None:
    """A missing statement changes no figure and needs no run repeated, so it stops nothing."""
    missing = ", ".join(f"`{name}`" for name, text in stated if text == NOT_STATED)
    remedy = "Add that under `bandwidth:` and repeat the command, which keeps the runs."
    return (
        f"bandwidth.md says `{NOT_STATED}` for {missing}, which the rules ask for. {remedy}"
        if missing
        else None
    )


def section(stated: Bandwidth, benchmark: Benchmark, logs: Path) -> str:
    rate = DetailLog.read(logs).samples_per_second or 0
    lengths = {"ingress": benchmark.ingress_tokens or 0, "egress": benchmark.generation.max_new_tokens}
    facts = {
        f"Least {way}": f"{rate:,g} samples/s x {tokens:,} tokens x {TOKEN_BYTES} bytes = "
        f"{rate * tokens * TOKEN_BYTES:,.0f} bytes/s"
        for way, tokens in lengths.items()
    }
    words = {"Network cards": stated.nics, "Data path": stated.data_path, "Evidence": stated.evidence}
    return "\n".join(f"- {name}: {plain(text)}" for name, text in (facts | words).items())


def document(earlier: str, sections: dict[str, str]) -> str:
    """`sections` replace those of the same title in the `earlier` document."""
    parts = [part.partition("\n") for part in earlier.split("\n## ")[1:]]
    merged = {title: text.strip() for title, _, text in parts} | sections
    return (
        "\n\n".join([_INTRODUCTION, *(f"## {title}\n\n{merged[title]}" for title in sorted(merged))]) + "\n"
    )
