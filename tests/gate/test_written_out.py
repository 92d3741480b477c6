import pytest

from pytest_ortperf.gate.when_to_collect import has_its_cases_written_out

TEST = "def test_it(benchmark, n): pass"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"import app\nfrom app import work\nTEXT = app.text()\n{TEST}", True),
        (f"@pytest.mark.parametrize('n', [1, 2])\n{TEST}", True),
        (f"class TestIt:\n    {TEST}", True),
        (f"@pytest.mark.parametrize('n', app.SIZES)\n{TEST}", False),
        ("@pytest.fixture(params=SIZES)\ndef n(): pass", False),
        (f"if app.IS_ON:\n    {TEST}", False),
        ("class TestIt(app.Base): pass", False),
        ("from app import *", False),
        ("from app import test_it", False),
        ("test_it = app.make()", False),
        ("pytestmark = app.MARKS", False),
        ("app.register(globals())", False),
        ("def pytest_generate_tests(metafunc): pass", False),
        ("extra = pytest.importorskip('app.extra')", False),
        ("def broken(", False),
    ],
)
def test_only_literal_cases_spare_the_listing(source, expected):
    assert has_its_cases_written_out(source) is expected
