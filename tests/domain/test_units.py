import pytest

from pytest_ortperf.domain.metrics import TrackLimit
from pytest_ortperf.domain.units import format_fraction, parse_fraction


@pytest.mark.parametrize("text", ["0%", "0.00001%", "0.5%", "7%", "12.25%", "9999%", "12345%", "100000%", "5000000%"])
def test_a_limit_is_shown_as_it_was_typed(text):
    fraction = parse_fraction(text, "limit")
    assert format_fraction(fraction) == text
    assert str(TrackLimit(fraction, less_is_worse=False)) == f"+{text}"


def test_a_fraction_is_shown_with_four_digits():
    assert format_fraction(1 / 3) == "33.33%"
    assert format_fraction(1e30 / 3) == "3.333e+31%"
