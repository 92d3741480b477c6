"""Logging and overriding the sessions that a user's code builds.

The methods are wrapped and the class is left alone, since packages import it by name and subclass it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import time
from typing import Any

from .events import Log, OverrideFailed, SessionBuilt, SessionRan, WatchSettings, short_name
from .paths import Trees

_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
_RUNS = ("run", "run_with_ort_values", "run_with_iobinding")
_CPU, _REMOTE = "CPUExecutionProvider", "AzureExecutionProvider"
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_ATTRIBUTES = {
    "graph_optimization_level": "opt_level",
    "execution_mode": "execution_mode",
    "inter_op_num_threads": "inter_threads",
    "enable_cpu_mem_arena": "mem_arena",
    "enable_mem_pattern": "mem_pattern",
    "enable_profiling": "profiling",
}
# onnxruntime can't list a session's entries, so these are asked for by name.
_ENTRIES = ("session.intra_op.allow_spinning", "session.set_denormal_as_zero", "session.disable_prepacking")
# A child process isn't told when timing begins, so it stops by itself.
_MOST_EVENTS = 10_000


class Sessions:
    def __init__(self, settings: WatchSettings, trees: Trees, log: Log) -> None:
        self._settings, self._trees, self._log = settings, trees, log
        self._class: Any = None
        self._patches: dict[str, tuple[Any, Any]] = {}
        self._numbers = itertools.count()
        self._events = 0
        self._is_on = True

    def wrap_once_imported(self) -> None:
        if self._class is None and _MODULE in sys.modules and hasattr(sys.modules[_MODULE], "InferenceSession"):
            self._class = sys.modules[_MODULE].InferenceSession
            wrappers = {"__init__": self._init, "set_providers": self._set_providers, **dict.fromkeys(_RUNS, self._run)}
            self._patches = {
                name: (plain, _wrapped(plain, wrapper))
                for name, wrapper in wrappers.items()
                if (plain := getattr(self._class, name, None))
            }
            self.watch(self._is_on)

    def watch(self, is_on: bool) -> None:
        """What changes a session stays on while calls are timed, since a call may build one."""
        self._is_on, self._events = is_on, 0
        changes_sessions = bool(self._settings["session"] or self._settings["old_models"])
        for name, (plain, wrapped) in self._patches.items():
            if getattr(self._class, name) in (plain, wrapped):  # else the test has replaced it
                setattr(self._class, name, wrapped if is_on or (changes_sessions and name not in _RUNS) else plain)

    def _is_logging(self) -> bool:
        self._events += 1
        return self._log.is_on and self._events <= _MOST_EVENTS

    def _init(
        self,
        plain: Any,
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        __tracebackhide__ = True
        model, spec = self._model(path_or_bytes), self._settings["session"]
        is_forced = self._settings["overrides_provider"]
        requested = _names(providers)
        began = time.perf_counter_ns()
        if spec or set(requested) - {_CPU, _REMOTE}:
            sess_options = sess_options or sys.modules["onnxruntime"].SessionOptions()
        try:
            if spec:
                from .. import sessions

                sessions.apply_settings(spec, sess_options)
            if is_forced:
                providers, provider_options = sessions.choose_providers(spec, sess_options), None
                keywords["enable_fallback"] = False
            if sess_options and (providers is None or set(_names(providers)) - {_CPU, _REMOTE}):
                _ask_for_assignment(sess_options)
            plain(session, model, sess_options, providers, provider_options, **keywords)
            if is_forced:
                sessions.refuse_fallback(spec, session)
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            if is_forced and spec["providers"][0][0] != _CPU:
                self._log.write(OverrideFailed(str(error)))
            raise
        session._ortperf_id = f"{os.getpid()}.{next(self._numbers)}"
        self._note_built(session, requested, began)

    def _model(self, given: Any) -> Any:
        if not isinstance(given, (str, os.PathLike)):
            return given
        path = os.path.abspath(os.fsdecode(given))
        return (
            given if self._trees.is_of_the_project(path) else self._settings["old_models"].get(short_name(path), given)
        )

    def _set_providers(self, plain: Any, session: Any, providers: Any = None, provider_options: Any = None) -> None:
        __tracebackhide__ = True
        if not self._settings["overrides_provider"]:
            began = time.perf_counter_ns()
            plain(session, providers, provider_options)
            self._note_built(session, _names(providers), began)

    def _note_built(self, session: Any, requested: list[str], began: int) -> None:
        elapsed = time.perf_counter_ns() - began
        if self._is_logging():
            path, options = getattr(session, "_model_path", None), session.get_session_options()
            self._log.write(
                SessionBuilt(
                    session=getattr(session, "_ortperf_id", ""),
                    model_file=os.path.abspath(os.fsdecode(path)) if path else "",
                    model_bytes=len(getattr(session, "_model_bytes", None) or b""),
                    requested=requested,
                    provider=_provider_in_use(session),
                    threads=options.intra_op_num_threads,
                    options=_chosen_options(options),
                    build_ns=elapsed,
                )
            )

    def _run(self, plain: Any, session: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        began = time.perf_counter_ns()
        results = plain(session, *arguments, **keywords)
        if self._is_logging():
            elapsed = time.perf_counter_ns() - began
            feed: Any = next((one for one in (*arguments, *keywords.values()) if hasattr(one, "items")), {})
            inputs = {str(name): _described(value) for name, value in feed.items()}
            self._log.write(SessionRan(getattr(session, "_ortperf_id", ""), inputs, elapsed))
        return results


def _wrapped(plain: Any, wrapper: Any) -> Any:
    @functools.wraps(plain)
    def method(session: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(plain, session, *arguments, **keywords)

    return method


def _names(providers: Any) -> list[str]:
    listed = providers if isinstance(providers, (list, tuple)) else ()
    return [str(one[0] if isinstance(one, (list, tuple)) and one else one) for one in listed]


def _entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # which is how it says "not set"
        return None


def _ask_for_assignment(options: Any) -> None:
    if _entry(options, _RECORD_ASSIGNMENT) is None:
        options.add_session_config_entry(_RECORD_ASSIGNMENT, "1")


def _provider_in_use(session: Any) -> str:
    """A provider may load and take no node. onnxruntime can tell from 1.24 on, if it was asked to keep track."""
    loaded = [name for name in session.get_providers() if name != _REMOTE]
    if len(loaded) > 1 and _entry(session.get_session_options(), _RECORD_ASSIGNMENT) == "1":
        with contextlib.suppress(AttributeError):
            used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
            loaded = [name for name in loaded if name in used]
    return str(next(iter(loaded), _CPU))


def _chosen_options(options: Any) -> dict[str, str]:
    """Those that aren't onnxruntime's defaults."""
    defaults = type(options)()
    chosen = {
        name: str(getattr(value, "name", value))
        .lower()
        .rpartition("enable_")[2]
        .replace("ort_", "")
        .replace("disable_all", "disable")
        for attribute, name in _ATTRIBUTES.items()
        if (value := getattr(options, attribute)) != getattr(defaults, attribute)
    }
    return chosen | {key: entry for key in _ENTRIES if (entry := _entry(options, key)) is not None}


def _described(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}[{'x'.join(map(str, value.shape))}]"
    if hasattr(value, "is_tensor") and value.is_tensor():  # an OrtValue
        return f"{value.data_type()[len('tensor(') : -1]}[{'x'.join(map(str, value.shape()))}]"
    return f"{type(value).__name__}[{len(value)}]" if isinstance(value, (list, dict)) else type(value).__name__
