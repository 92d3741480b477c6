"""Which lines of a file pin a package that has changed."""

import pytest

from pytest_ortperf.targets.code.undoing import _pattern_of_a_pin


@pytest.mark.parametrize(
    ("text", "is_a_pin"),
    [
        ("my-lib==1.2", True),
        ("My_Lib[fast] == 2.0", True),
        ('"my.lib>=2.0",', True),
        ('name = "my-lib"\nversion = "2.0"', True),
        ("my-lib==1.25", False),
        ("my-lib==2.0.1", False),
        ("my-lib-extras==2.0", False),
        ("not-my-lib==2.0", False),
        ("my-lib\nother==2.0", False),
    ],
)
def test_a_pin_has_the_whole_name_and_one_of_the_two_versions(text, is_a_pin):
    assert bool(_pattern_of_a_pin("my-lib", ["1.2", "2.0"]).search(text.encode())) is is_a_pin
