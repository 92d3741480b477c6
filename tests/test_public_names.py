"""The public names are exactly those that docs/reference.md lists."""

import re
from dataclasses import fields

import pytest

from pytest_ortperf.config import options, rules
from pytest_ortperf.config.flags import FLAGS
from pytest_ortperf.domain.checks import Against, Reason
from pytest_ortperf.domain.documents import to_json
from pytest_ortperf.domain.metrics import GATEABLE
from pytest_ortperf.domain.results import CaseResult
from pytest_ortperf.domain.verdicts import Verdict
from pytest_ortperf.plugin import hooks
from pytest_ortperf.plugin.fixtures import CaseValues
from pytest_ortperf.report import document
from tests import ROOT


def listed(heading):
    """The first word of each code span in the first column of that section's table."""
    section = (ROOT / "docs/reference.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {re.match(r"[\w-]+", span)[0] for cell in cells for span in re.findall(r"`([^`]+)`", cell)}


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("Flags", [f"--ort-{name}" for name in FLAGS]),
        ("Markers", hooks.MARKERS),
        ("Fixtures", [name for name in vars(hooks) if name.startswith("ort")]),
        ("Options", options._NAMES),
        ("Metrics", GATEABLE),
        ("Verdicts", list(Verdict)),
        ("The JSON report", to_json(document.make([], [], [], None, None))),
        ("A case", to_json(CaseResult(id="", verdict=Verdict.OK, provider=""))),
        ("Checks", [*Against, *(kind(*[None] * len(kind.__struct_fields__)).code for kind in Reason.__subclasses__())]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reference_lists_them_all_and_no_others(heading, names):
    assert listed(heading) == set(names)


def test_keywords_and_attributes_are_listed():
    text = (ROOT / "docs/reference.md").read_text()
    for opening, names in (
        ("`ort_gate` takes", rules.PARSERS),
        ("`ort_case` has", [field.name for field in fields(CaseValues)]),
    ):
        assert set(re.findall(r"`(\w+)`", text.split(opening)[1].split(".")[0])) == set(names)


@pytest.mark.parametrize(
    "command",
    [
        "init",
        "comment",
        "doctor",
        "runtimes sync",
        "baselines accept",
        "baselines prune",
        "tune",
        "report",
        "history",
        "bisect",
        "capture",
    ],
)
def test_every_flag_of_the_command_is_in_the_docs(command, capsys):
    from pytest_ortperf.cli.main import main

    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    docs = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert len(flags) > 1 and [flag for flag in flags if flag not in docs] == []


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / target for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert len(links) > 20 and [link for link in links if not link.exists()] == []


def test_links_to_headings_lead_to_one():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w/.-]*)#([^)]+)", page.read_text())]
    broken = [(page.name, to) for page, file, to in links if to not in anchors(page.parent / file if file else page)]
    assert len(links) > 20 and broken == []
