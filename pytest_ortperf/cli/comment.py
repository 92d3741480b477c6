"""`ortperf comment`: keeping one comment on the pull request up to date with a report."""

import argparse
import re
from pathlib import Path

from pytest_ortperf.cli.context import say
from pytest_ortperf.report import document, markdown
from pytest_ortperf.system.forges import ForgeError, this_jobs_forge

# The comment of an earlier commit must not stay as if it were this one's.
_NO_REPORT = """### ortperf: no result (incomplete)

The gate stopped before it wrote a report. The job's log says why.
"""


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json", help="several are joined")
    parser.add_argument("--name", default="ortperf", help="each name has a comment of its own (default: ortperf)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    """A comment that can't be written fails nothing: the gate's own exit status is the check."""
    text = _NO_REPORT
    if all(path.exists() for path in arguments.reports):
        text = markdown.render(document.joined([document.read(path) for path in arguments.reports]))

    forge = this_jobs_forge()
    cause = "this is no job of a pull request on GitHub or GitLab"
    if forge and forge.request:
        try:
            name = re.sub(r"\W", "_", arguments.name)
            forge.keep_comment(f"<!-- pytest-ortperf: {name} -->", text)
            say("The pull request's comment is up to date.")
            return
        except ForgeError as error:
            cause = str(error)

    if markdown.has_a_job_summary():
        markdown.add_to_the_job_summary(text)
        say(f"No comment was written, since {cause}. The report is in the job summary.")
    else:
        say(f"No comment was written, since {cause}. It would have said:\n\n{text}")
