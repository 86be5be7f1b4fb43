"""What a sweep's points say: the best configuration, its machines and cost, and what each setting buys."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from qsl.wording import counted
from sut.commands.sweep.choice import AS_FAST, best_point, fewest_machines, gain
from sut.commands.sweep.estimates import FEWEST_FOR_A_PROOF, TOLERANCE
from sut.commands.sweep.machines import is_settled, least_machines, machines_for
from sut.options.sweep import DAY, SweepOptions
from sut.records.sweep import Gain, Point, Sizing, Sweep
from sut.wording import duration, figure, in_full


def priced(point: Point, options: SweepOptions) -> Point:
    """Within limits, only random arrivals show the machines. Their idle time is paid for too."""
    price, target, machines, tokens = (
        options.price_per_hour,
        options.target_qps,
        None,
        point.tokens_per_second,
    )
    if target and point.proven and point.rate and options.limits_ms:
        machines = machines_for(target, point.rate)
        tokens = target * point.mean_output_tokens / machines
    elif target and point.proven and not options.limits_ms:
        machines = math.ceil(target / point.requests_per_second)
    cost = price * 1e6 / (3600 * tokens) if price else None
    return replace(point, cost_per_million_tokens=cost, machines=machines)


def answer_of(sweep: Sweep, configurations: Mapping[str, SweepOptions], notes: Sequence[str] = ()) -> Sizing:
    answer, limits = _choice(sweep.without_failures(), configurations), sweep.limits_ms
    notes = [*notes, *_notes_on_curves(sweep, configurations)]
    if best := answer.point or answer.candidate:
        curve = [point for point in sweep.points_of(best.configuration) if not point.rate]
        if curve and best == curve[-1] and (len(curve) == 1 or gain(curve[-2], best) >= TOLERANCE):
            notes.insert(0, "No higher concurrency was tried, and one may be faster.")
        if limits and not (best.rate or sweep.target_qps):
            notes.insert(0, "Random arrivals come in bursts, and so allow less. --target-qps measures that.")
    if any(curve.failure and sweep.points_of(curve.configuration) for curve in sweep.curves):
        notes.append(
            "What failed is never the answer. The same command with this --out goes on from its points."
        )
    return replace(answer, gains=list(_gains(sweep)), notes=notes)


def _choice(sweep: Sweep, configurations: Mapping[str, SweepOptions]) -> Sizing:
    limits, measured = sweep.limits_ms, {point.configuration for point in sweep.points}
    if not sweep.points:
        if sweep.stopped:
            return Sizing(text="No speed was measured yet.")
        if sweep.min_agreement and not any(map(sweep.allows, configurations)):
            return Sizing(text=f"No precision has an agreement of {in_full(sweep.min_agreement)}.")
        return Sizing(text="No configuration ran to its end.")

    def named(point: Point) -> str:
        return f"{point.configuration} at " * (len(configurations) > 1) + point.load

    asked = " and ".join(f"a p99 {name.upper()} of {in_full(ms)} ms" for name, ms in limits.items())
    if not (fastest := best_point(sweep.points)):
        near = min(sweep.points, key=lambda point: max(point.p99_ms(name) / limits[name] for name in limits))
        has = " and ".join(f"a {name.upper()} of {figure(near.p99_ms(name))} ms" for name in near.missed)
        return Sizing(text=f"Nothing stays within {asked}. Nearest is {named(near)}, with {has}.")
    if limits and sweep.target_qps:
        return _machines(sweep, f"{sweep.service(fastest)} within {asked}", fastest, configurations)
    proven = best_point([point for point in sweep.points if point.proven])
    doubted = not proven or proven.tokens_per_second < AS_FAST * fastest.tokens_per_second
    within, sentences = f" within {asked}" if limits else "", []
    if proven:
        among = "proven" if doubted else "measured" if len(measured) < len(configurations) else ""
        sentences.append(
            f"{f'Of those {among}, the' if among else 'The'} fastest{within} is {named(proven)}."
        )
    if doubted:
        claim = "It may be beaten by" if proven else f"Nothing is proven. The fastest{within} may be"
        sentences.append(f"{claim} {named(fastest)}, but {_doubt(fastest)}.")
    return Sizing(text=" ".join(sentences), point=proven, candidate=fastest if doubted else None)


def _machines(
    sweep: Sweep, service: str, fastest: Point, configurations: Mapping[str, SweepOptions]
) -> Sizing:
    def named(point: Point) -> str:
        count = counted(machines_for(sweep.target_qps or 0, point.rate or math.inf), "machine")
        return count + f" with {point.configuration}" * (len(configurations) > 1)

    curves = [sweep.points_of(each.configuration) for each in sweep.curves]
    curves = [points for points in curves if (best := best_point(points)) and not best.lacks_tpot]
    least = min((least_machines(points, sweep.target_qps or 0) for points in curves), default=1)
    if (proven := fewest_machines(sweep)) and proven.machines and proven.rate:
        if is_settled(least, proven.machines):
            return Sizing(text=f"{service} take {'at most ' * sweep.stopped}{named(proven)}.", point=proven)
        remedy = _remedy(sweep, proven, configurations)
        text = f"{service} take from {least:,} to {named(proven)}. Only the larger count is proven."
        return Sizing(text=text + remedy, point=proven, least_machines=least)
    undecided = [point for point in sweep.points if point.rate and not (point.missed or point.proven)]
    hope = max(undecided, key=lambda point: point.order, default=None)
    text = f"No number of machines is proven for {service}."
    if sweep.stopped:
        if least > 1 and any(each.arrivals for each in sweep.curves):  # so every curve is whole
            text += f" It is {least:,} or more."
        return Sizing(text=text, candidate=hope or fastest)
    if hope or fastest.lacks_tpot:
        claim = f"{named(hope)} may do" if hope else f"The fastest may be {fastest.load}"
        return Sizing(text=f"{text} {claim}, but {_doubt(hope or fastest)}.", candidate=hope or fastest)
    rate = min([fastest.requests_per_second, *(point.rate for point in sweep.points if point.rate)]) / 2
    seconds = math.ceil(FEWEST_FOR_A_PROOF / rate)
    remedy = f"To try rates down to {figure(rate)} a machine, give --max-duration {seconds}"
    return Sizing(text=f"{text} A proof takes {FEWEST_FOR_A_PROOF} requests. {remedy}.", candidate=fastest)


def _remedy(sweep: Sweep, proven: Point, configurations: Mapping[str, SweepOptions]) -> str:
    """How to narrow a range, and what that costs."""
    if sweep.stopped:
        return " To narrow that, let it run to its end."
    options = configurations[proven.configuration]
    held = [point.requests / point.rate for point in sweep.points if point.rate]
    seconds = max(options.trial_seconds(proven.rate or 1, proven.answer_seconds), *held)
    if seconds >= DAY:
        return ""
    longer = replace(options, max_duration=min(math.ceil(4 * seconds), DAY))
    return (
        f" --max-duration {longer.max_duration} may narrow that, "
        f"in a new count of up to {duration(longer.counting_seconds)}."
    )


def _doubt(point: Point) -> str:
    if point.lacks_tpot:
        return (
            "its answers came in one piece, so it has no TPOT. Drop --tpot, and limit the whole with --ttft"
        )
    seconds = max(
        2 * point.seconds, 1.5 * bool(point.unproven) * FEWEST_FOR_A_PROOF / point.requests_per_second
    )
    cause = (
        f"{counted(point.requests, 'request')} cannot prove a p99"
        if point.unproven
        else "it never became steady"
    )
    return f"{cause}. To measure on, give --max-duration {math.ceil(seconds)}"


def _gains(sweep: Sweep) -> Iterator[Gain]:
    """Against the first value of each list, under the lightest and the heaviest load that both have had."""
    settings = {curve.configuration: curve.configuration.split(", ") for curve in sweep.curves}
    seen = set()
    for base, other in itertools.combinations(settings, 2):
        changed = set(settings[other]) - set(settings[base])
        # Only a draft has a block size, so those two differ as one.
        kinds = {each for each in changed if not each.startswith("block size")} or changed
        if len(kinds) > 1 or (other, *kinds) in seen:
            continue
        seen.add((other, *kinds))
        before = {point.load: point for point in sweep.points_of(base)}
        pairs = [(before[each.load], each) for each in sweep.points_of(other) if each.load in before]
        pairs = [pair for pair in pairs if not pair[0].rate] or pairs
        for old, new in pairs[:1] + pairs[1:][-1:]:
            lows, highs = zip(*(each.intervals["tokens_per_second"] for each in (old, new)), strict=True)
            is_clear = max(low or 0 for low in lows) > min(high or math.inf for high in highs)
            ratio = 1 + gain(old, new) if is_clear else None
            medians = (old.ttft_p50_ms, new.ttft_p50_ms), (old.tpot_p50_ms, new.tpot_p50_ms)
            yield Gain(other, base, old.load, ratio, *medians)


def _notes_on_curves(sweep: Sweep, configurations: Mapping[str, SweepOptions]) -> Iterator[str]:
    results = {curve.configuration: curve.results for curve in sweep.curves}
    absent = [label for label in configurations if label not in results]
    if ruled_out := [label for label in absent if sweep.loss(label) and not sweep.allows(label)]:
        yield f"Ruled out by --min-agreement: {'; '.join(ruled_out)}."
    if absent := [label for label in absent if label not in ruled_out]:
        yield f"Not measured: {'; '.join(absent)}."
    whose: dict[str, list[str]] = {}
    for label, own in results.items():
        for note in dict.fromkeys(note for result in own for note in (*result.reasons, *result.notes)):
            whose.setdefault(note, []).append(label)
    for note, labels in whose.items():
        yield note if len(labels) == len(results) else f"{'; '.join(labels)}: {note}"
