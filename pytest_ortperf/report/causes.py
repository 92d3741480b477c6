"""An explanation of either kind, in words and for the report."""

from msgspec.structs import replace

from pytest_ortperf.domain.code_causes import CodeCause, CodeExplanation
from pytest_ortperf.domain.explanations import Cause, Explanation
from pytest_ortperf.domain.results import ExplanationResult
from pytest_ortperf.report import code_causes, model_causes


def describe_cause(cause: Cause) -> str:
    return code_causes.describe_cause(cause) if isinstance(cause, CodeCause) else model_causes.describe_cause(cause)


def explanation_rows(explanation: Explanation) -> list[tuple[str, str]]:
    """The labelled lines that follow the cause."""
    if not isinstance(explanation, CodeExplanation):
        return model_causes.explanation_rows(explanation)
    of_the_model = model_causes.explanation_rows(explanation.model) if explanation.model else []
    return [*code_causes.explanation_rows(explanation), *of_the_model]


def explanation_result(explanation: Explanation) -> ExplanationResult:
    if not isinstance(explanation, CodeExplanation):
        return model_causes.explanation_result(explanation)
    result = ExplanationResult(operators=[], nodes=[], graph=[], profiles={})
    return replace(
        model_causes.explanation_result(explanation.model) if explanation.model else result,
        cause=describe_cause(explanation.cause) if explanation.cause else None,
        parts=explanation.parts,
        sessions=explanation.sessions,
        functions=explanation.functions,
    )
