"""A change that reaches the test is never green, a harmless one never fails, and the user's files stay as they are."""

import pytest

from tests.generated_projects import Choices, GeneratedProject

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("seed", [*range(24), 344])
def test_a_generated_project(tmp_path, seed):
    choices = Choices.drawn(seed)
    outcome = GeneratedProject(choices, tmp_path).pull_request()
    assert outcome.fault(choices) is None, f"{choices}\n{outcome.output}"
    # Only what git doesn't hold, and nothing can build, may be beyond comparing.
    if outcome.verdict == "incomparable":
        assert choices.place.startswith("generated") and not choices.has_build, f"{choices}\n{outcome.output}"
