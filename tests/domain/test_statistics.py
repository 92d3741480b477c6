import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pytest_ortperf.domain.statistics import Score, have_one_sign, moderated_interval, quantile, t_multiplier

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
samples = st.lists(st.floats(-1, 1).map(lambda value: round(value, 4)), min_size=2, max_size=60)


@pytest.mark.parametrize("confidence", [0.9, 0.999, 1 - 1e-7])
def test_t_agrees_with_scipy(confidence):
    for freedom in (*range(4, 12), 50, 99):
        assert t_multiplier(confidence, freedom) == pytest.approx(stats.t.ppf((1 + confidence) / 2, freedom), rel=1e-6)


@seeded
@given(samples, st.floats(0, 1))
def test_quantiles_agree_with_scipy(values, share):
    assert quantile(sorted(values), share) == pytest.approx(stats.scoreatpercentile(values, share * 100), abs=1e-9)


def test_a_moderated_interval_with_no_prior_is_students():
    values = [0.01, 0.04, -0.02]
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.97)
    found = moderated_interval([Score(value, 7) for value in values], 0.015, 0)
    assert found[1:] == pytest.approx(list(expected), rel=1e-5)


def test_one_score_has_the_interval_of_its_prior():
    assert moderated_interval([Score(1, 0.1)], 0.025, 4).high == pytest.approx(1 + 0.1 * stats.t.ppf(0.975, 4))
    assert moderated_interval([Score(1, 0.1)], 0, 4).high == math.inf


@seeded
@given(samples, st.floats(-1, 1), st.randoms())
def test_the_interval_moves_and_mirrors_with_its_scores(values, shift, generator):
    deviations = [generator.uniform(0.01, 1) for _ in values]

    def interval(change):
        return moderated_interval(list(map(Score, map(change, values), deviations)), 0.01, 4)

    plain, mirrored = interval(lambda value: value), interval(lambda value: -value)
    assert plain.low < plain.estimate < plain.high and min(values) - 1e-9 <= plain.estimate <= max(values) + 1e-9
    assert list(interval(lambda value: value + shift)) == pytest.approx([bound + shift for bound in plain], abs=1e-6)
    assert [mirrored.low, mirrored.high] == pytest.approx([-plain.high, -plain.low], abs=1e-6)


def test_one_stall_does_not_hide_a_difference():
    assert have_one_sign([1, 1.1, 0.9, 1, 1.2, 0.8, 1, -50], 0.95)
    assert not have_one_sign([1, -1.1, 0.9, -1, 1.2, -0.8, 1, 50], 0.95)
