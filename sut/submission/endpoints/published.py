"""What MLCommons publishes for each cohort: the seed sets and the approved drafters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta

from sut.submission.endpoints.definition import CurveDefinition

WEDNESDAY = 2


@dataclass(frozen=True)
class SeedSet:
    seeds: dict[str, int]
    cohorts: list[str]  # that may adopt it. Empty if its file names none


# A published set never changes, so this one is known without the checker.
KNOWN_SETS = {
    "A": SeedSet(
        {
            "scheduler_rng_seed": 10487924139932647040,
            "sample_index_rng_seed": 586478644936801402,
            "model_seed": 9315206023656308754,
        },
        ["2026-10-C1", "2026-11-C0", "2026-11-C1", "2026-12-C0"],
    )
}


@dataclass(frozen=True)
class Published:
    seed_sets: dict[str, SeedSet]
    drafter_from: str | None  # the first cohort for the stated drafter: empty if any, None if not approved


def unpublished(definition: CurveDefinition, published: Published | None) -> Iterator[str]:
    """What the checker would refuse after the last run. `published` is its data, if there is a checker."""
    sets, name, cohort = (
        published.seed_sets if published else KNOWN_SETS,
        definition.seeds.id,
        definition.target_cohort,
    )
    newer = "Update the checker, or name MLCommons' newest seed file in MLPERF_ENDPOINTS_SEED_SETS."
    if name not in sets:
        unknown = f"The checker has no seed set {name}, only {', '.join(sets)}. {newer}"
        yield unknown if published else f"Only the checker can confirm seed set {name}. Give --checker."
    else:
        for key, seed in sets[name].seeds.items():
            if (stated := getattr(definition.seeds, key)) != seed:
                yield f"Seed set {name} has {key} {seed}, and not {stated}."
        if (cohorts := sets[name].cohorts) and cohort not in cohorts:
            yield f"Seed set {name} is for the cohorts {', '.join(cohorts)}. Use a set for {cohort}."
    if not definition.point.get("speculative_decoding"):
        return
    if not published:
        yield "Only the checker can confirm that the drafter is approved. Give --checker."
    elif published.drafter_from is None:
        yield (
            "`speculative_decoding:` under `point:` has the `weight_checksum` of no drafter that is approved "
            f"for {definition.benchmark}. Use an approved one, or do not speculate."
        )
    elif cohort < published.drafter_from:
        yield f"The drafter is approved only from the cohort {published.drafter_from} on."


def cohort_day(cohort: str) -> date:
    """C0 is its month's first Wednesday, and C1 the third."""
    first = date(int(cohort[:4]), int(cohort[5:7]), 1)
    return first + timedelta((WEDNESDAY - first.weekday()) % 7 + 14 * int(cohort[-1]))
