"""Which figures decide a comparison, and whether the new run is within the tolerances."""

from __future__ import annotations

from accuracy import Bound, missed_bounds, stats
from accuracy.scheme import COUNTS
from qsl import InputError
from sut.comparison.answers import compare_answers, gains_by_metric, paired_score
from sut.comparison.conclusion import Statement, conclude
from sut.comparison.load import Run
from sut.comparison.metrics import differences, scores_of
from sut.comparison.outcome import Comparison, Difference, Tolerances
from sut.comparison.work import (
    SERVER,
    DifferentWork,
    both_tuned,
    paired_parts,
    require_same_work,
    setup_changes,
    unlike_lengths,
)
from sut.wording import figure, in_full

_FEWEST_FOR_A_P99 = 459  # of LoadGen's queries. A Server run with fewer is INVALID whatever its latencies


def judge(old: Run, new: Run, tolerances: Tolerances | None = None) -> Comparison:
    """Raises DifferentWork if the runs cannot be compared, and InputError for a tolerance with no figure."""
    tolerances = tolerances or Tolerances()
    require_same_work(old, new)
    answers, gains = compare_answers(old, new), gains_by_metric(old, new)
    pairs, notes, lost = paired_parts(old, new)
    found = [each for where, pair in pairs.items() for each in differences(where, *pair)]
    if old.result.mode == "generate" and (lengths := unlike_lengths(old, new)):
        notes.append(f"The mean answer went from {' to '.join(lengths)} tokens, so speeds are not compared.")
        found = []
    elif old.result.mode == "generate" and any(run.result.declarations.kv_reuse for run in (old, new)):
        notes.append("KV was reused, perhaps from the other run, so speeds are not compared.")
        found = []
    figures = [each for each, _ in found]
    held = _held(figures, old, new)
    other_answers = bool(answers and answers.identical < answers.samples)
    for each in figures:
        if each.kind == "score":  # pairing says more
            each.decides = each in held and not gains
        elif not other_answers and (each.kind == "throughput" or not both_tuned(old, new)):
            # A short run cannot bound a p99, and a median still shows a system that is slower throughout.
            each.decides = each in held or (each.name.endswith("p50") and old.result.scenario in SERVER)
    # They share the doubt, or one figure among many would seem to move by chance.
    doubt = stats.DOUBT / max(sum(each.decides for each in figures) + len(gains), 1)
    for each, bound in found:
        if each.decides:
            bound(doubt)
            each.judge()
    if answers:
        answers.paired = [paired_score(metric, each, doubt, other_answers) for metric, each in gains.items()]
    losses = [
        Statement("worse", f"{label} failed in {new.name}.")
        if failure
        else Statement("inconclusive", f"{label} ran in {old.name}, and {new.name} has no figure for it.")
        for label, failure in lost.items()
    ]
    if new.result.status == "invalid" and old.result.status != "invalid":
        losses.append(
            Statement("inconclusive" if _may_be_luck(new, held) else "worse", f"{new.name} is INVALID.")
        )
    if not (answers or held or losses):
        causes = [f" {run.name}: {run.result.reasons[0]}" for run in (old, new) if run.result.reasons]
        raise DifferentWork(f"These runs have no figure or answer in common.{''.join(causes)}")
    failures = _hold_to(tolerances, held, old, new, must_check=not losses)
    failures += [each.sentence for each in losses if tolerances.given]
    verdict, conclusion = conclude(old, new, figures, answers, losses)
    return Comparison(
        old=old.name,
        new=new.name,
        verdict=verdict,
        conclusion=conclusion,
        passed=not failures if tolerances.given else None,
        failures=failures,
        differences=figures,
        answers=answers,
        setup_changes=setup_changes(pairs),
        notes=_notes(old, new) + notes,
    )


def _held(figures: list[Difference], old: Run, new: Run) -> list[Difference]:
    """Those that a tolerance applies to: in a LoadGen run, the ones that MLPerf judges in its scenario."""
    names = {each.name for each in figures}
    names -= {*COUNTS, *_approximate_in_one(old, new)}
    if "tokens_per_second" in names:
        names.discard("samples_per_second")
    if old.result.mode not in ("sweep", "bench"):
        tails = names & {"ttft_p99", "tpot_p99"} if old.result.scenario in SERVER else set()
        names -= {each.name for each in figures if each.kind == "latency"} - (tails or {"latency_p90"})
    return [each for each in figures if each.name in names]


def _approximate_in_one(old: Run, new: Run) -> set[str]:
    return set(old.result.approximate_scores).symmetric_difference(new.result.approximate_scores)


def _may_be_luck(run: Run, held: list[Difference]) -> bool:
    """A system near a latency limit or a bound is INVALID in some runs only. Its figures then decide."""
    result = run.result
    bounds = {metric: Bound(**ends) for metric, ends in result.bounds.items() if metric in scores_of(run)}
    under_load = result.scenario in SERVER and result.mode == "performance"
    if under_load and result.samples >= _FEWEST_FOR_A_P99:
        return any(each.kind == "latency" for each in held)
    return any(missed_bounds(scores_of(run), {name: bounds[name]}) for name in bounds if name not in COUNTS)


def _hold_to(
    tolerances: Tolerances, held: list[Difference], old: Run, new: Run, must_check: bool
) -> list[str]:
    """Marks each difference with its tolerance, and returns why the new run does not pass."""
    kinds = {  # a later flag takes a figure over from an earlier one
        "max_slowdown": ("throughput",) if both_tuned(old, new) else ("throughput", "latency"),
        "max_latency_rise": ("latency",),
        "max_score_drop": ("score",),
    }
    for flag, own in kinds.items():
        if (percent := getattr(tolerances, flag)) is None:
            continue
        figures = [each for each in held if each.kind in own]
        if must_check and not figures:
            raise InputError(
                f"--{flag.replace('_', '-')} would check nothing: the runs share no such figure of like work."
            )
        for each in figures:
            each.tolerance_percent = percent
            # Rounded, or a fall from 1.1 to 0.99 would be a hair over 10%.
            each.beyond_tolerance = each.worse and round(abs(each.change_percent or 0), 9) > percent
    failures = [_breach(each) for each in held if each.beyond_tolerance]
    if tolerances.max_score_drop is not None:
        lost = (name for name in scores_of(old) if name not in scores_of(new) and name not in COUNTS)
        failures += [f"{new.name} has no score for {name}." for name in lost]
    return failures


def _breach(each: Difference) -> str:
    change, allowed = figure(abs(each.change_percent or 0), 4), in_full(each.tolerance_percent or 0)
    moved = "rose" if each.kind == "latency" else "fell"
    chance = " Chance could explain that." * each.intervals_overlap
    return f"{each.placed_label} {moved} by {change}%, and {allowed}% is allowed.{chance}"


def _notes(old: Run, new: Run) -> list[str]:
    notes = [*old.notes, *new.notes]
    invalid = [run for run in (old, new) if run.result.status == "invalid"]
    notes += [f"{run.name}: {why}" for run in invalid for why in run.result.reasons]
    for name in sorted(_approximate_in_one(old, new) - set(COUNTS)):
        notes.append(f"{name} is approximate in only one run, so it is not judged.")
    if not (old.ours and new.ours):
        notes.append(
            "LoadGen's logs name neither the model nor the dataset. See that both runs had the same."
        )
    return list(dict.fromkeys(notes))
