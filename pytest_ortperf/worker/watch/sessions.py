"""Logging and overriding the sessions that a user's code builds.

The methods are wrapped and the class is left alone, since packages import it by name and subclass it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from types import FrameType
from typing import Any, NamedTuple

from ..clocks import now_ns
from . import choices
from .choices import CPU, REMOTE
from .events import Log, OverrideFailed, SessionBuilt, SessionRan, WatchSettings, short_name
from .files import READ, Observer, Use
from .paths import Trees

MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
_RUNS = ("run", "run_with_ort_values", "run_with_iobinding", "run_with_ortvaluevector")
_BUILDS = ("__init__", "set_providers")
# A child process isn't told when timing begins, so it stops by itself.
_MOST_EVENTS = 10_000
_MOST_EVENTS_HELD = 200_000
# The parameters of `IOBinding.bind_input`.
_BIND_INPUT = ("name", "device_type", "device_id", "element_type", "shape", "buffer_ptr")


class _Patch(NamedTuple):
    owner: type
    name: str
    plain: Any
    wrapped: Any


class Sessions:
    """Wraps onnxruntime's methods once the code has imported it. Each wrapper gets the method itself as `plain`.

    As a session is built, `_init`:

    1. swaps the model for this side's own;
    2. applies the options and the provider that the case or a trial overrides;
    3. builds the session, and logs a `SessionBuilt`.

    Each run logs a `SessionRan`, and offers its feed as a sample. What we know of a session or a binding is kept on
    that object, in attributes that start with `_ortperf_`.

    State:
        _patches: each wrapped method. Empty until onnxruntime is imported.
        _entry_keys: the keys of all the config entries that the code has set, which onnxruntime can't list.
        _libraries: the libraries of custom operators that it has registered.
        _events: how many there have been since watching was last turned on or off.
    """

    def __init__(self, settings: WatchSettings, trees: Trees, log: Log, recorder: Observer) -> None:
        self._settings = settings
        self._trees = trees
        self._log = log
        self._recorder = recorder
        self._patches: list[_Patch] = []
        self._numbers = itertools.count()
        self._entry_keys: set[str] = set()
        self._libraries: list[str] = []
        self._events = 0
        self._is_on = True
        self._samples = None
        if settings["samples"]:
            from .samples import Samples

            self._samples = Samples(settings["samples"], log)

    def wrap_once_imported(self) -> None:
        if self._patches or MODULE not in sys.modules:
            return
        module = sys.modules[MODULE]
        if not hasattr(module, "IOBinding"):  # which is defined after the other classes that we wrap
            return

        wrappers: dict[type, dict[str, Any]] = {
            module.InferenceSession: {
                "__init__": self._init,
                "set_providers": self._set_providers,
                **dict.fromkeys(_RUNS, self._run),
                "run_async": self._run_async,
            },
            module.IOBinding: {
                "bind_cpu_input": _bind,
                "bind_ortvalue_input": _bind,
                "bind_input": _bind_memory,
                "clear_binding_inputs": _clear_bindings,
            },
            module.C.SessionOptions: {
                "add_session_config_entry": self._add_entry,
                "register_custom_ops_library": self._add_library,
            },
        }
        patches = []
        for owner, by_name in wrappers.items():
            for name, wrapper in by_name.items():
                plain = _defined(owner, name)
                if plain:
                    patches.append(_Patch(owner, name, plain, _wrapped(plain, wrapper)))
        self._patches = patches
        self.watch(self._is_on)

    def watch(self, is_on: bool) -> None:
        """What changes a session stays on while calls are timed, since a call may build one."""
        self._is_on = is_on
        self._events = 0
        changes_sessions = self._settings["session"] or self._settings["guard"]
        for owner, name, plain, wrapped in self._patches:
            is_wanted = is_on or (changes_sessions and name in _BUILDS)
            if _defined(owner, name) in (plain, wrapped):  # else the test has replaced it
                setattr(owner, name, wrapped if is_wanted else plain)

    def _count_an_event(self) -> bool:
        """Returns whether it is to be logged."""
        self._events += 1
        if self._log.is_holding:
            return self._events <= _MOST_EVENTS_HELD
        return self._log.is_on and self._events <= _MOST_EVENTS

    def _add_entry(self, plain: Any, options: Any, key: str, value: str) -> None:
        __tracebackhide__ = True
        plain(options, key, value)
        self._entry_keys.add(key)

    def _add_library(self, plain: Any, options: Any, path: str) -> None:
        __tracebackhide__ = True
        plain(options, path)
        self._libraries = list(dict.fromkeys([*self._libraries, os.path.abspath(path)]))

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
        model = self._model(path_or_bytes)
        spec = self._settings["session"]
        is_forced = self._settings["overrides_provider"]
        requested = choices.provider_names(providers)
        began = now_ns()

        if spec or _has_an_accelerator(requested):
            sess_options = sess_options or sys.modules["onnxruntime"].SessionOptions()
        try:
            if spec:
                from .. import sessions

                sessions.apply_settings(spec, sess_options)
            if is_forced:
                providers = sessions.choose_providers(spec, sess_options)
                provider_options = None
                keywords["enable_fallback"] = False
            if sess_options and (providers is None or _has_an_accelerator(choices.provider_names(providers))):
                choices.ask_for_assignment(sess_options)

            with self._with_cached_engines(model, sess_options, providers, provider_options) as cached:
                plain(session, model, sess_options, *cached, **keywords)
            if is_forced:
                sessions.refuse_fallback(spec, session)
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            if is_forced and spec["providers"][0][0] != CPU:
                self._log.write(OverrideFailed(str(error)))
            raise

        with contextlib.suppress(Exception):  # no fault in the watching may reach the user's code
            self._note_built(session, began, requested, choices.provider_options(providers, provider_options))

    def _with_cached_engines(self, model: Any, options: Any, providers: Any, provider_options: Any) -> Any:
        """A context that gives the providers and their options, with a cache of engines if TensorRT is among them."""
        folder = self._settings["engines"]
        if not folder or choices.TENSORRT not in choices.provider_names(providers):
            return contextlib.nullcontext((providers, provider_options))
        # Each version has its own engine, since TensorRT fits one to the shapes that it has been fed.
        chosen = choices.session_options(options, self._entry_keys) if options else None
        side = self._trees.tree, sys.modules["onnxruntime"].__file__, chosen
        return choices.cached(folder, side, model, providers, provider_options)

    def _model(self, given: Any) -> Any:
        """What this side loads in place of the path or the bytes that the code gave."""
        if not isinstance(given, (str, os.PathLike)):
            return given
        path = os.path.abspath(os.fsdecode(given))
        moved = self._trees.moved_as_written(path)
        if moved != path:
            return moved
        if self._trees.is_of_the_project(path):
            return given
        return self._settings["old_models"].get(short_name(path), given)

    def _set_providers(self, plain: Any, session: Any, providers: Any = None, provider_options: Any = None) -> None:
        __tracebackhide__ = True
        if self._settings["overrides_provider"]:
            return
        began = now_ns()
        model = session._model_path or session._model_bytes
        options = session.get_session_options()
        with self._with_cached_engines(model, options, providers, provider_options) as cached:
            plain(session, *cached)
        with contextlib.suppress(Exception):
            of_providers = choices.provider_options(providers, provider_options)
            self._note_built(session, began, choices.provider_names(providers), of_providers)

    def _note_built(self, session: Any, began: int, requested: list[str], of_providers: dict[str, str]) -> None:
        if not self._count_an_event():
            return
        path = getattr(session, "_model_path", None)
        data = getattr(session, "_model_bytes", None) or b""
        model_file = os.path.abspath(os.fsdecode(path)) if path else ""
        if model_file and self._log.is_on:
            self._recorder.after(Use(model_file, READ))
        saved_as = self._samples.save_model(data) if self._samples and data else ""
        if not hasattr(session, "_ortperf_id"):
            session._ortperf_id = f"{os.getpid()}.{next(self._numbers)}"
        session._ortperf_model = model_file or saved_as

        options = session.get_session_options()
        provider = choices.provider_in_use(session)
        in_use = {
            key: value
            for key, value in of_providers.items()
            if key.startswith(f"{provider}.") or key.endswith(".device_id")
        }
        self._log.write(
            SessionBuilt(
                session=session._ortperf_id,
                model_file=model_file,
                model_bytes=len(data),
                requested=requested,
                provider=provider,
                threads=options.intra_op_num_threads,
                options=choices.session_options(options, self._entry_keys) | in_use,
                builders=_calling_packages(),
                libraries=self._libraries,
                saved_as=saved_as,
                began_ns=began,
                build_ns=now_ns() - began,
            )
        )

    def _run(self, plain: Any, session: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        began = now_ns()
        results = plain(session, *arguments, **keywords)
        self._note_run(session, [*arguments, *keywords.values()], began)
        return results

    def _run_async(
        self, plain: Any, session: Any, output_names: Any, input_feed: Any, callback: Any, *others: Any, **keywords: Any
    ) -> Any:
        __tracebackhide__ = True
        began = now_ns()

        def when_done(*results: Any) -> Any:
            self._note_run(session, [input_feed], began)
            return callback(*results)

        return plain(session, output_names, input_feed, when_done, *others, **keywords)

    def _note_run(self, session: Any, arguments: list[Any], began: int) -> None:
        ended = now_ns()
        is_logging = self._count_an_event()
        if not (is_logging or self._samples):
            return
        with contextlib.suppress(Exception):
            if not hasattr(session, "_ortperf_id"):  # it was built while nothing was watched
                self._note_built(session, now_ns(), [], {})
            feed = _feed_among(arguments)
            inputs = {str(name): choices.described(value) for name, value in feed.items()}
            if self._samples and hasattr(session, "_ortperf_id"):
                self._samples.offer(session, session._ortperf_model, feed, inputs)
            if is_logging:
                session_id = getattr(session, "_ortperf_id", "")
                self._log.write(SessionRan(session_id, inputs, began, ended - began, now_ns() - ended))


def _has_an_accelerator(providers: list[str]) -> bool:
    return any(provider not in (CPU, REMOTE) for provider in providers)


def _feed_among(arguments: list[Any]) -> Any:
    """Of any of the methods that run: a mapping, a binding, or a list of names with a vector of values after it."""
    given = [getattr(argument, "_ortperf_feed", argument) for argument in arguments]
    for names, values in zip(given, given[1:]):
        if type(values).__name__ == "OrtValueVector":
            wrapper = sys.modules[MODULE].OrtValue
            return {name: wrapper(values[index]) for index, name in enumerate(names)}
    return next((argument for argument in given if hasattr(argument, "items")), {})


# A binding can't be asked for its inputs, so each is noted as it is bound.


def _bind(plain: Any, binding: Any, *arguments: Any, **keywords: Any) -> None:
    """For the methods that take a name and a value. Their keywords for the value differ."""
    __tracebackhide__ = True
    plain(binding, *arguments, **keywords)
    given = list(arguments)
    if "name" in keywords:
        given.append(keywords.pop("name"))
    given.extend(keywords.values())
    _feed_of(binding)[given[0]] = given[1]


def _bind_memory(plain: Any, binding: Any, *arguments: Any, **keywords: Any) -> None:
    __tracebackhide__ = True
    plain(binding, *arguments, **keywords)
    with contextlib.suppress(Exception):
        given = dict(zip(_BIND_INPUT, arguments)) | keywords
        bound = choices.BoundMemory(given["element_type"], given["shape"], given["device_type"], given["buffer_ptr"])
        _feed_of(binding)[given["name"]] = bound


def _feed_of(binding: Any) -> Any:
    return vars(binding).setdefault("_ortperf_feed", {})


def _clear_bindings(plain: Any, binding: Any) -> None:
    __tracebackhide__ = True
    plain(binding)
    vars(binding).pop("_ortperf_feed", None)


def _defined(owner: type, name: str) -> Any:
    """As the class holds it. A native method that is fetched with getattr can't be put back."""
    for base in owner.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


def _wrapped(plain: Any, wrapper: Any) -> Any:
    @functools.wraps(plain)
    def method(instance: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(plain, instance, *arguments, **keywords)

    return method


def _calling_packages() -> list[str]:
    names = set()
    frame: FrameType | None = sys._getframe()
    while frame:
        names.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    return sorted(names)
