"""What the fixtures hand to a test."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_ortperf.config import model_refs
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.domain.documents import to_json
from pytest_ortperf.domain.elements import pack
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.results import CaseResult
from pytest_ortperf.domain.text import inert
from pytest_ortperf.environments.providers import session_spec
from pytest_ortperf.gate.opening import open_model, temporary_folder
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.plugin.collection import IDENTITY
from pytest_ortperf.plugin.execution import Execution
from pytest_ortperf.plugin.state import PluginState
from pytest_ortperf.targets.model.target import ModelTarget

Result = make_dataclass(
    "Result",
    [*(name for name in CaseResult.__struct_fields__ if name != "unknown"), ("outputs", dict, field(repr=False))],
    frozen=True,
    kw_only=True,
)
"""What `ortperf()` returns: the fields of a case as the JSON report has them, and the first feed's outputs."""


@dataclass(frozen=True, kw_only=True)
class CaseValues:
    """What `ort_case` gives."""

    id: str
    model: Path | None
    provider: str
    threads: int | str
    thread_count: int | None
    env: dict[str, str | None]
    options: dict[str, str]
    dims: dict[str, int]


class Fixtures:
    """What stands behind the fixtures of one test.

    `gate`, `values`, `inputs` and `session` give `ortperf`, `ort_case`, `ort_inputs` and `ort_session`.
    """

    def __init__(self, state: PluginState, execution: Execution, item: pytest.Item) -> None:
        self._state = state
        self._execution = execution
        self._item = item
        self._identity = item.stash[IDENTITY]
        self._case = self._identity.case
        self._called = False
        if "ortperf" not in getattr(item, "fixturenames", ()):
            with self._failing():
                execution.admit(item)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        """Turns an error of ours into a failure that shows only its message."""
        try:
            yield
        except OrtperfError as error:
            message = inert(str(error))
        else:
            return
        raise pytest.fail.Exception(message, pytrace=False) from None

    def gate(self) -> Callable[..., object]:
        def ortperf(model: Any = None, inputs: Any = None) -> object:
            __tracebackhide__ = True
            if self._called:
                pytest.fail(
                    "ortperf() is called once in a test, since a test has one baseline. Use parametrize, or two tests.",
                    pytrace=False,
                )
            self._called = True
            if callable(model):
                pytest.fail(
                    "ortperf() times a model, and got a function. To gate your own code, mark the test with "
                    "@pytest.mark.ort_code, and call benchmark(function) with pytest-benchmark's fixture.",
                    pytrace=False,
                )

            with contextlib.ExitStack() as stack:
                problem = None
                try:
                    case = self._case if model is None else self._with_model(model, stack)
                except OrtperfError as error:
                    problem = error
                if problem:  # outside the `except`, so that pytest doesn't print the error twice
                    self._execution.fail(self._item, problem)
                result, outputs = self._execution.gate(self._item, case=case, inputs=inputs, keep_outputs=True)
            return Result(**to_json(result), outputs=outputs)

        return ortperf

    def _with_model(self, model: Any, stack: contextlib.ExitStack) -> Case:
        root = self._state.settings.root
        if hasattr(model, "SerializeToString"):
            model = model.SerializeToString()
        if isinstance(model, bytes):
            path = self._state.machine.scratch / "model.onnx"
            path.write_bytes(model)
            stack.callback(path.unlink)
            refs = [ModelRef(path.name, path)]
        elif isinstance(model, str | os.PathLike):
            refs = model_refs.expand(os.fspath(model), root, root)
        else:
            raise OrtperfError(
                f"ortperf(model=...) takes a path, bytes or an onnx.ModelProto, and got {type(model).__name__}."
            )
        if len(refs) > 1:
            raise OrtperfError(
                f"ortperf(model=...) takes one model, and {model} holds {len(refs)}. Use the ort_model marker."
            )

        expected = self._case.model
        if expected and expected != refs[0] and self._case.model_in_id:
            raise OrtperfError(
                f"This case's id names {expected.name}, and the test passed another model. "
                "Mark the test with an empty ort_model() to say that it brings its own."
            )
        return replace(self._case, model=refs[0])

    def values(self) -> CaseValues:
        case = self._case
        with self._failing():
            model = self._state.project.models.path_of(case.model) if case.model else None
        return CaseValues(
            id=self._identity.id,
            model=model,
            provider=case.provider.full_name,
            threads=int(case.threads) if case.threads.isdigit() else case.threads,
            thread_count=thread_count(case.threads),
            env=dict(case.env),
            options=dict(case.options),
            dims=dict(case.dims),
        )

    @contextlib.contextmanager
    def _target(self) -> Iterator[ModelTarget]:
        with temporary_folder(self._state.project) as folder:
            yield open_model(self._state.project, self._execution.job(self._item), folder)[0]

    def inputs(self) -> dict[str, Any]:
        with self._failing(), self._target() as target:
            feed = target.runnable_feeds()[0]
        if "ort_session" not in getattr(self._item, "fixturenames", ()):
            return feed
        with self._variables():
            from pytest_ortperf.worker import sessions

            return sessions.prepare({name: pack(value) for name, value in feed.items()})

    @contextlib.contextmanager
    def _variables(self) -> Iterator[None]:
        """Sets the case's variables in this process."""
        variables = {"ORT_DISABLE_TELEMETRY": os.environ.get("ORT_DISABLE_TELEMETRY", "1"), **self._case.env}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                if value is None:
                    patch.delenv(name, raising=False)
                else:
                    patch.setenv(name, value)
            yield

    def session(self) -> Iterator[Any]:
        with self._variables():
            with self._failing():
                session = self._create_session()
            yield session

    def _create_session(self) -> Any:
        case = self._case
        runtime = self._state.machine.builds.get(case.runtime)
        if runtime.python != sys.executable:
            raise OrtperfError(
                f"ort_session lives in pytest's own process, which can't be the runtime {case.runtime}. "
                "Use ortperf and its result's outputs, or run pytest in that environment."
            )
        with self._target() as target:
            spec = session_spec(runtime, case.provider, case.options, thread_count(case.threads))
        from pytest_ortperf.worker import sessions

        try:
            return sessions.create(spec, str(target.model.path))
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise OrtperfError(f"{runtime.label} can't load the model on {case.provider.name}: {error}") from None
