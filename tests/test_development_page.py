"""docs/development.md is how a newcomer finds their way, so all that it names must exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/development.md").read_text(encoding="utf-8")
# A file or a folder, and perhaps a name in it: `gate/plan.py` `make_plan`.
PLACES = sorted(set(re.findall(r"`(\w+(?:/\w+)*(?:/\w+\.py|/))`(?:\s`(\w+)`)?", PAGE)))


def test_the_page_names_many_places():
    assert len([name for _, name in PLACES if name]) > 20


@pytest.mark.parametrize(("path", "name"), PLACES)
def test_each_place_exists(path, name):
    place = (
        ROOT / path if path.startswith(("tests/", "benchmarks/", "pytest_ortperf/")) else ROOT / "pytest_ortperf" / path
    )
    assert place.exists()
    if name:
        assert re.search(rf"^(def |class )?{name}\b", place.read_text(encoding="utf-8"), re.MULTILINE)
