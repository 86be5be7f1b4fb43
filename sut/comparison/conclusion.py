"""A comparison's verdict, and the sentences that give it."""

from __future__ import annotations

from typing import NamedTuple

from qsl.wording import counted
from sut.comparison.load import Run
from sut.comparison.outcome import AnswerChanges, Difference, PairedScore, Verdict
from sut.wording import figure

AS_A_RATIO = 1.5


class Statement(NamedTuple):
    direction: Verdict
    sentence: str


def conclude(
    old: Run, new: Run, differences: list[Difference], answers: AnswerChanges | None, losses: list[Statement]
) -> tuple[Verdict, str]:
    deciding = [each for each in differences if each.decides]
    findings = _of_throughputs([each for each in deciding if each.kind == "throughput"], old, new)
    latencies = [each for each in deciding if each.kind == "latency" and _moved(each)]
    for name in dict.fromkeys(each.name for each in latencies):
        findings += map(_of_latency, _extremes([each for each in latencies if each.name == name]))
    findings += losses
    scores = [each for each in deciding if each.kind == "score"]
    paired = answers.paired if answers else []
    findings += [_of_paired(each, old, new) for each in paired]
    findings += [_of_score(each, old, new) for each in _extremes(scores)]
    if answers:
        same = f"{answers.identical:,} of {counted(answers.samples, 'answer')}"
        share = 100 * answers.identical / answers.samples
        percent = f"{share:.0f}" if share in (0, 100) else f"{min(max(share, 0.1), 99.9):.1f}"
        direction: Verdict = "similar" if scores or paired or share == 100 else "changed"
        verb = "is" if answers.identical == 1 else "are"
        findings.append(Statement(direction, f"{same} {verb} identical ({percent}%)."))
    if old.result.status == "invalid":
        both = new.result.status == "invalid"
        findings.append(Statement("similar", "Both runs are INVALID." if both else f"{old.name} is INVALID."))
    verdict = _overall({*(each.direction for each in findings), *map(_verdict, deciding)})
    open_latencies = {
        each.label: None for each in deciding if each.kind == "latency" and each.verdict == "inconclusive"
    }
    if verdict == "inconclusive" and open_latencies:
        findings.append(Statement(verdict, f"There is too little evidence on {', '.join(open_latencies)}."))
    return verdict, " ".join(each.sentence for each in findings)


def _extremes(figures: list[Difference]) -> list[Difference]:
    """The one that worsened most and the one that improved most, or else the least certain."""
    ranked = sorted(filter(_moved, figures), key=lambda each: -abs(each.change_percent or 100))
    worsened, improved = ([each for each in ranked if each.worse is worse] for worse in (True, False))
    return worsened[:1] + improved[:1] or sorted(figures, key=_verdict)[:1]


def _overall(directions: set[Verdict]) -> Verdict:
    if {"worse", "better"} <= directions:
        return "mixed"
    ranked: tuple[Verdict, ...] = ("worse", "better", "changed", "inconclusive")
    return next((each for each in ranked if each in directions), "similar")


def _verdict(each: Difference) -> Verdict:
    return each.verdict or "inconclusive"


def _moved(each: Difference) -> bool:
    return each.verdict in ("worse", "better")


def _too_little(each: Difference, old: Run, new: Run) -> Statement:
    (before, after), name = each.texts, each.label.lower() if each.kind == "throughput" else each.label
    return Statement(
        "inconclusive",
        f"There is too little evidence on {name}{_at(each)}: {new.name} has {after} and {old.name} {before}.",
    )


def _extent(each: Difference) -> str:
    ratio = max(each.old, each.new) / min(each.old, each.new)
    return f"{figure(ratio, 2)} times" if ratio >= AS_A_RATIO else f"{abs(each.change_percent or 0):.1f}%"


def _at(each: Difference) -> str:
    return f" at {each.where}" if each.where else ""


def _of_throughputs(rates: list[Difference], old: Run, new: Run) -> list[Statement]:
    if len(rates) < 2:
        return [_of_throughput(each, old, new) for each in rates]
    directions = list(map(_verdict, rates))
    ways = {"worse": "slower", "better": "faster", "similar": "about as fast", "inconclusive": "undecided"}
    counts = [f"{words} at {directions.count(way)}" for way, words in ways.items() if way in directions]
    tally = Statement("similar", f"{new.name} is {' and '.join(counts)} of {len(rates)} points.")
    return [tally, *(_of_throughput(each, old, new) for each in _extremes(rates) if _moved(each))]


def _of_throughput(each: Difference, old: Run, new: Run) -> Statement:
    if each.verdict == "inconclusive":
        return _too_little(each, old, new)
    before, after = each.texts
    change = f"is {_extent(each)} {'slower' if each.worse else 'faster'} than"
    relation = change if _moved(each) else "has about the throughput of"
    return Statement(
        _verdict(each),
        f"{new.name} {relation} {old.name}{_at(each)}: {after} {each.label.lower()} against {before}.",
    )


def _of_latency(each: Difference) -> Statement:
    (before, after), name = each.texts, each.label if each.label[1].isupper() else each.label.lower()
    way = "longer" if each.worse else "shorter"
    return Statement(
        _verdict(each), f"Its {name} is {_extent(each)} {way}{_at(each)}: {after} ms against {before}."
    )


def _of_score(each: Difference, old: Run, new: Run) -> Statement:
    if each.verdict == "inconclusive":
        return _too_little(each, old, new)
    before, after = each.texts
    relation = f"{'lower' if each.worse else 'higher'} than" if _moved(each) else "about the same as"
    return Statement(
        _verdict(each), f"{new.name} scores {relation} {old.name} in {each.name}: {after} against {before}."
    )


def _of_paired(each: PairedScore, old: Run, new: Run) -> Statement:
    if not (each.better or each.worse):
        rows = "every sample" if each.verdict == "similar" else f"only {counted(each.samples, 'sample')}"
        return Statement(each.verdict, f"{new.name} scores as {old.name} does in {each.metric}, on {rows}.")
    worse = each.mean_difference < 0
    change = f"{abs(each.mean_difference):.2f} points {'lower' if worse else 'higher'}"
    sentence = f"{new.name} scores {change} than {old.name} in {each.metric} ({each.interval})"
    doubt = f", which {counted(each.samples, 'sample')} cannot tell from chance"
    return Statement(each.verdict, f"{sentence}{doubt * (each.verdict == 'inconclusive')}.")
