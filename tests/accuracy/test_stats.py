import itertools
import math

import numpy as np
import pytest

from accuracy import stats


@pytest.mark.parametrize(
    ("freedom", "doubt", "tabled"),
    [(1, 0.05, 12.706), (2, 0.001, 31.599), (7, 0.05, 2.365), (30, 0.01, 2.750), (math.inf, 0.05, 1.960)],
)
def test_students_t_is_that_of_the_tables(freedom, doubt, tabled):
    assert stats.student_t(freedom, doubt) == pytest.approx(tabled, abs=1e-3)


@pytest.mark.parametrize(("trials", "share"), [(1, 0.5), (32, 0.5), (459, 0.01), (200, 0.9)])
def test_the_binomial_is_the_sum_of_its_terms(trials, share):
    terms = [math.comb(trials, k) * share**k * (1 - share) ** (trials - k) for k in range(trials + 1)]
    found = [stats.binomial_cdf(hits, trials, share) for hits in range(trials + 1)]
    assert found == pytest.approx(np.cumsum(terms), rel=1e-9)


def test_a_percentile_is_one_of_the_values():
    assert [stats.percentile([3, 1, 2, 100], percent) for percent in (50, 75, 99)] == [2, 3, 100]


def test_the_interval_of_a_percentile():
    # Of 100 values, the 84th and the 96th enclose the 90th percentile, by the binomial's tables.
    assert stats.percentile_interval(range(1, 101), 90) == (84, 96)
    assert [stats.percentile_interval(range(count), 90)[1] for count in (35, 36)] == [None, 35]
    assert [stats.percentile_interval(range(count), 99)[1] for count in (367, 368)] == [None, 367]


@pytest.mark.parametrize("size", [100, 7])
def test_scores_that_change_by_one_amount_need_the_sign_test(size):
    for rose, fell in itertools.product(range(14), range(5)):
        low, high = stats.gain_interval([size] * rose + [-size] * fell + [0] * 30)
        chance = 2 * sum(math.comb(rose + fell, k) for k in range(min(rose, fell) + 1)) / 2 ** (rose + fell)
        assert (low > 0 or high < 0) == (chance <= 0.05), (rose, fell)


@pytest.mark.parametrize("count", [8, 40])
def test_the_interval_holds_the_true_gain_19_times_in_20(count):
    found = map(stats.gain_interval, np.random.default_rng(0).normal(-1, 5, (1500, count)).tolist())
    assert np.mean([low < -1 < high for low, high in found]) == pytest.approx(0.95, abs=0.015)


def test_no_changed_score_among_few_rows_rules_out_little():
    assert stats.gain_interval([0] * 32) == pytest.approx((-10.89, 10.89), abs=0.01)  # 1 - 0.025 ** (1 / 32)


def test_intervals_over_rows_cover_the_truth_although_a_rows_tokens_go_together():
    generator, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(200):
        counts = generator.integers(20, 128, size=32)
        hits = generator.binomial(counts, generator.beta(18, 2, size=32))
        for kind, interval in enumerate((stats.ratio_interval, stats.ratio_share_interval)):
            low, high = interval(hits, counts)
            covered[kind] += low < 0.9 < high
    assert all(180 <= count <= 198 for count in covered)
