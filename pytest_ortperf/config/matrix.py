"""The matrix: the cases of each model or test, their ids, and the markers that shape them."""

import functools
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ortperf.config import axes, model_refs, options, providers, rules
from pytest_ortperf.config.axes import CURRENT, Axes, Choice, ProviderChoice, RuntimeSpec, Table
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import UsageError, did_you_mean

MOST_CASES = 10_000
"""For one test or model."""


# Markers


Marker = tuple[str, Sequence[Any], Mapping[str, Any]]
"""Its name, arguments and keywords, so that pytest needn't be imported here."""


@dataclass(frozen=True)
class Marked:
    """What all the markers of one test say."""

    axes: Axes = field(default_factory=Axes)
    rules: tuple[Mapping[str, Any], ...] = ()
    """What each `ort_gate` sets, farthest first."""


def parse_markers(closest_first: Iterable[Marker], root: Path, notices: list[str]) -> Marked:
    marked = Marked()
    for name, arguments, keywords in closest_first:
        if name == "ort_code":
            if arguments or keywords:
                raise UsageError("ort_code takes no arguments. Limits go in ort_gate.")
        elif name == "ort_gate":
            marked = replace(marked, rules=(_gate(arguments, keywords, root), *marked.rules))
        else:
            farther = _axes(name, arguments, keywords, root, notices)
            marked = replace(marked, axes=marked.axes.over(farther))
    return marked


def _axes(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], root: Path, notices: list[str]) -> Axes:
    if name in ("ort_model", "ort_eps", "ort_threads") and keywords:
        raise UsageError(f"{name} takes no keyword, and got {next(iter(keywords))!r}. Pass the values by position.")
    if name == "ort_model":
        paths = [path for argument in arguments for path in axes.as_list(argument)]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UsageError("ort_model takes paths. Pass a model that is in memory as ortperf(model=...).")
        is_axis = len(arguments) > 1 or any(map(axes.is_list, arguments))
        if is_axis and not paths:
            raise UsageError("ort_model got an empty list. Check the code that finds the models.")
        return Axes(models=Choice(tuple(map(os.fspath, paths)), is_axis))
    if name == "ort_eps":
        return Axes(eps=axes.parse_eps(arguments, name, root, notices))
    if name == "ort_threads":
        return Axes(threads=axes.parse_threads(arguments, name))
    table = _table(name, arguments, keywords)
    if name == "ort_env":
        return Axes(env=axes.parse_env(table, name))
    if name == "ort_options":
        return Axes(options=axes.parse_options(table, name, root))
    return Axes(dims=axes.parse_dims(table, name))


def _table(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if not all(isinstance(argument, Mapping) for argument in arguments):
        raise UsageError(f"{name} takes keywords or a dict, and got {arguments!r}. Write {name}(NAME=VALUE).")
    return {key: value for table in (*arguments, keywords) for key, value in table.items()}


def _gate(arguments: Sequence[Any], keywords: Mapping[str, Any], root: Path) -> dict[str, Any]:
    parsed = {}
    for key, value in _table("ort_gate", arguments, keywords).items():
        if key not in rules.PARSERS:
            raise UsageError(
                f"ort_gate: unknown keyword {key!r}.{did_you_mean(str(key), rules.PARSERS)} "
                f"It takes {', '.join(rules.PARSERS)}."
            )
        parsed[key] = rules.PARSERS[key](value, f"ort_gate {key}", root)
    return parsed


# Cases


@dataclass(frozen=True, kw_only=True)
class Case:
    """One model or test, with one value on each axis."""

    provider: Provider = CPU
    threads: str = "1"
    """As written: a number, `max` or `default`."""
    model: ModelRef | None = None
    runtime: RuntimeSpec = CURRENT
    env: Mapping[str, str | None] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    axes: Mapping[str, str] = field(default_factory=dict)
    """The values that are in the id, besides the provider and the threads."""
    fixed_options: frozenset[str] = frozenset()
    """The keys in `options` that are fixed settings, and so not in the id."""
    optional_names: frozenset[str] = frozenset()
    """Dimensions and inputs that the file sets for the whole project, which this model needn't have."""
    model_in_id: bool = False
    named: bool = True
    """False for a provider that is here only because it was found."""
    required: bool = False
    """Its provider must fail, not skip, if it is missing."""
    selected: bool = True
    """False if a flag names other values for one of its axes."""
    is_code: bool = False
    sets_provider: bool = True
    """False for code that chooses its own. So is `sets_threads`."""
    sets_threads: bool = True

    @property
    def configuration(self) -> str:
        """Empty for code that is left to its own choices."""
        parts = []
        if self.sets_provider:
            parts.append(self.provider.name)
        if self.sets_threads:
            parts.append(f"t{self.threads}")
        parts += [f"{name}:{value}" for name, value in self.axes.items()]
        return "-".join(parts)

    @property
    def label(self) -> str:
        """Our part of the id, between the brackets."""
        if self.model and self.model_in_id:
            return f"{self.model.name}-{self.configuration}"
        return self.configuration


class FreeNames(NamedTuple):
    """The names in a model that `dim` and `shape` can set."""

    dims: frozenset[str]
    inputs: frozenset[str]


class _Setting(NamedTuple):
    """A variable, an option or a dimension, with all its values."""

    kind: str
    """`env`, `option` or `dim`."""
    name: str
    choice: Choice[str | None]


class _FlagValue(NamedTuple):
    """One value as a flag would give it: `--ort-dim batch=8` is ("dim", "batch", "8")."""

    flag: str
    name: str
    """Empty for a flag that takes bare values."""
    value: str | None

    def as_typed(self, prefix: str) -> str:
        if self.flag == "shape":
            return f"{prefix}shape {self.name}"
        if self.name:
            return f"{prefix}{self.flag} {self.name}={self.value or ''}"
        return f"{prefix}{self.flag} {self.value}"


class Matrix:
    """Makes the cases of each model or test.

    1. Choose the models: a marker's, or else the flags', or else the file's.
    2. For each model, merge the axes and the rules. Markers win over the flags, and the flags over the file.
    3. Make a base case for each runtime, provider and thread count. If no provider is named, use those that are found.
    4. Multiply each base case by the values of its variables, options and dimensions.
    5. Deselect a case if a flag names values for one of its axes, and the case has none of them.

    When all cases are made, `check_flags_matched` refuses a flag's value that no selected case has.

    Attributes:
        _flags: the axes that the flags set.
        _found_providers: gives the providers that are found in a runtime.
        _free_names: gives a model's free dimensions and inputs, or None if they aren't known.
        _takes_inputs: tells whether a file or folder of inputs fits a model.
        _matched: every value that a selected case has had so far.
        _seen_names: the free dimensions and inputs of the models so far, to suggest one for a misspelled name.
    """

    def __init__(
        self,
        settings: Settings,
        found_providers: Callable[[RuntimeSpec], Sequence[Provider]],
        free_names: Callable[[ModelRef], FreeNames | None],
        takes_inputs: Callable[[ModelRef, Path], bool] = lambda model, path: True,
    ) -> None:
        self._settings = settings
        self._flags = settings.flag_axes
        self._found_providers = found_providers
        self._free_names = free_names
        self._takes_inputs = functools.cache(takes_inputs)
        self._matched: set[_FlagValue] = set()
        self._seen_names: set[str] = set()

    def for_model(self, model: ModelRef) -> list[Case]:
        return self._cases(Marked(), Choice((model,), is_axis=False), model.name)

    def for_test(self, marked: Marked, name: str, brings_model: bool = False) -> list[Case]:
        """`brings_model` is for a test that passes its own model to the fixture."""
        models: Choice[ModelRef] | None
        if marked.axes.models:
            models = self._expand(marked.axes.models, self._settings.root)
        elif brings_model:
            models = None
        else:
            models = self.default_models
        return self._cases(marked, models, name)

    def for_code(self, marked: Marked, name: str) -> list[Case]:
        """The file's providers, threads and options are for its models. Code keeps its own unless it is told."""
        file_axes = self._settings.file_axes
        merged = marked.axes.over(self._flags).over(Axes(runtime=file_axes.runtime, env=file_axes.env))
        _check_for_code(marked, merged, name)

        template = Case(is_code=True, sets_provider=bool(merged.eps), sets_threads=bool(merged.threads))
        code_axes = replace(
            merged, eps=merged.eps or (ProviderChoice(CPU, {}),), threads=merged.threads or ("default",), dims={}
        )
        return self._cases(marked, None, name, code_axes, template)

    @functools.cached_property
    def default_models(self) -> Choice[ModelRef] | None:
        """Those of the flags, or else of the file."""
        settings = self._settings
        if self._flags.models:
            return self._expand(self._flags.models, settings.working_folder)
        if settings.file_axes.models:
            return self._expand(settings.file_axes.models, settings.root)
        return None

    def _expand(self, typed: Choice[str], base: Path) -> Choice[ModelRef]:
        refs = [ref for text in typed.values for ref in model_refs.expand(text, base, self._settings.root)]
        is_axis = typed.is_axis or any(model_refs.names_many(text, base) for text in typed.values)
        return Choice(tuple(model_refs.distinct(refs)), is_axis)

    def _cases(
        self,
        marked: Marked,
        models: Choice[ModelRef] | None,
        owner: str,
        code_axes: Axes | None = None,
        template: Case = Case(),
    ) -> list[Case]:
        """`owner` names the test or model in errors. `template` has what all the cases share."""
        each_model = models.values if models and models.values else (None,)
        model_in_id = bool(models and models.is_axis)
        cases: list[Case] = []
        for model in each_model:
            of_model = self._settings.for_model(model)
            merged = code_axes or marked.axes.over(self._flags).over(of_model.file_axes)
            model_rules = self._rules_for(model, of_model.rules, marked)
            shared = replace(template, model=model, rules=model_rules, model_in_id=model_in_id)

            for base, settings in self._bases(shared, merged, marked, of_model.model_names):
                choices = [setting.choice.values for setting in settings]
                if len(cases) + math.prod(map(len, choices)) > MOST_CASES:
                    raise UsageError(
                        f"{owner} has more than {MOST_CASES:,} cases, which is the limit. "
                        "Give its axes fewer values, or search them with `ortperf tune`."
                    )
                for values in itertools.product(*choices):
                    chosen = list(zip(settings, values, strict=True))
                    cases.append(self._select(_with_values(base, chosen), chosen))

        for label, uses in Counter(case.label for case in cases).items():
            if uses > 1:
                raise UsageError(f"Duplicate id {owner}[{label}]: an axis has the same value twice. Remove one.")
        return cases

    def _rules_for(self, model: ModelRef | None, from_settings: Rules, marked: Marked) -> Rules:
        merged = from_settings
        for gate in marked.rules:
            merged = merged.updated(gate)
        if model and merged.inputs == self._settings.rules.inputs:
            return replace(merged, inputs=self._inputs_for(model, merged.inputs))
        return merged

    def _inputs_for(self, model: ModelRef, shared: tuple[Path, ...]) -> tuple[Path, ...]:
        """Of several inputs for several models, each goes to those that it fits.

        One that fits none goes to all, and a model that none fits gets them all, so that the mismatch is reported.
        """
        if len(shared) < 2 or not self.default_models:
            return shared
        models = self.default_models.values
        if len(models) < 2 or model not in models:
            return shared

        def is_for_this_model(path: Path) -> bool:
            return self._takes_inputs(model, path) or not any(self._takes_inputs(ref, path) for ref in models)

        return tuple(filter(is_for_this_model, shared)) or shared

    def _bases(
        self, shared: Case, merged: Axes, marked: Marked, model_names: frozenset[str]
    ) -> Iterator[tuple[Case, list[_Setting]]]:
        """A case for each runtime, provider and thread count, with the settings still to multiply in."""
        shared, dims = self._fitted_to_the_model(shared, merged.dims, marked, model_names)
        required = [*self._settings.require_eps, *(choice.provider for choice in self._flags.eps or ())]
        for runtime, is_runtime_an_axis, choice in self._providers(merged):
            provider = choice.provider
            tables = {"env": merged.env, "option": self._options_for(choice, merged, marked), "dim": dims}
            settings = [_Setting(kind, name, table[name]) for kind, table in tables.items() for name in sorted(table)]
            usual_threads = ("default",) if provider.is_accelerator else ("1", "max")
            for threads in merged.threads or usual_threads:
                case = replace(
                    shared,
                    provider=provider,
                    threads=threads,
                    runtime=runtime,
                    axes={"runtime": str(runtime)} if is_runtime_an_axis else {},
                    named=bool(merged.eps) or provider in required or provider.name in runtime.eps,
                    required=provider in required,
                )
                yield case, settings

    def _fitted_to_the_model(
        self, case: Case, dims: Table, marked: Marked, model_names: frozenset[str]
    ) -> tuple[Case, Table]:
        """Drop the dimensions and shapes that are set for all models, and that this one doesn't have.

        Those that a marker or the model's own entry names are kept, so that a wrong name is reported.
        """
        own_names = {*model_names, *marked.axes.dims}
        for gate in marked.rules:
            own_names.update(gate.get("shape", ()))

        shapes = case.rules.shape
        free = self._free_names(case.model) if case.model and (dims or shapes) else None
        if free:
            self._seen_names |= free.dims | free.inputs
            dims = {name: choice for name, choice in dims.items() if name in free.dims | own_names}
            shapes = {name: shape for name, shape in shapes.items() if name in free.inputs | own_names}
            case = replace(case, rules=replace(case.rules, shape=shapes))

        optional_names = {*dims, *shapes} - own_names - {*self._flags.dims, *self._settings.flag_shapes}
        return replace(case, optional_names=frozenset(optional_names)), dims

    def _providers(self, merged: Axes) -> Iterator[tuple[RuntimeSpec, bool, ProviderChoice]]:
        """Each provider with its runtime, and whether that runtime is in the id."""
        tied = self._settings.tied_runtimes
        runtimes = merged.runtime or Choice((CURRENT,), is_axis=False)
        for index, runtime in enumerate(runtimes.values):
            if merged.eps:
                choices = _told_apart(merged.eps)
            else:
                available = [*self._found_providers(runtime), *self._settings.require_eps]
                available += filter(None, map(providers.lookup, tied))
                choices = [ProviderChoice(provider, {}) for provider in dict.fromkeys(available)]
            for choice in choices:
                if choice.provider.name not in tied:
                    yield runtime, runtimes.is_axis, choice
                elif index == 0:  # it has a runtime of its own, so it runs only once
                    yield tied[choice.provider.name], False, choice

    def _options_for(self, choice: ProviderChoice, merged: Axes, marked: Marked) -> Table:
        """The session's options and this provider's."""
        applicable = {
            key: values
            for key, values in {**merged.options, **choice.options}.items()
            if options.provider_of(key) in (None, choice.provider.name)
        }
        if merged.eps and not marked.axes.eps:  # options inside the file's eps yield to closer ones
            closer = marked.axes.over(self._flags).options
            applicable |= {key: values for key, values in closer.items() if key in applicable}
        return applicable

    def _select(self, case: Case, chosen: list[tuple[_Setting, str | None]]) -> Case:
        """Deselect the case if the flags leave it out. Otherwise, note the values that it has."""
        on_axes = {_FlagValue("eps", "", case.provider.name), _FlagValue("threads", "", case.threads)}
        fixed = set()
        for setting, value in chosen:
            flag_value = _FlagValue(setting.kind, setting.name, value)
            if setting.choice.is_axis:
                on_axes.add(flag_value)
            else:
                fixed.add(flag_value)

        flagged_axes = {(typed.flag, typed.name) for typed in self._flag_values}
        for flag_value in on_axes:
            if (flag_value.flag, flag_value.name) in flagged_axes and flag_value not in self._flag_values:
                return replace(case, selected=False)

        self._matched |= on_axes | fixed
        self._matched.add(_FlagValue("require-eps", "", case.provider.name))
        if case.model or not case.is_code:
            self._matched |= {_FlagValue("shape", name, None) for name in case.rules.shape}
        return case

    @functools.cached_property
    def _flag_values(self) -> dict[_FlagValue, None]:
        """The values that the flags give to axes, as an ordered set."""
        flags = self._flags
        values = [_FlagValue("eps", "", choice.provider.name) for choice in flags.eps or ()]
        values += [_FlagValue("threads", "", threads) for threads in flags.threads or ()]
        for flag, table in (("env", flags.env), ("option", flags.options), ("dim", flags.dims)):
            values += [_FlagValue(flag, name, value) for name, choice in table.items() for value in choice.values]
        return dict.fromkeys(values)

    def check_flags_matched(self, prefix: str = "--ort-") -> None:
        """A flag value that no case has would be a green run of something else."""
        wanted = list(self._flag_values)
        wanted += [_FlagValue("shape", name, None) for name in self._settings.flag_shapes]
        wanted += [_FlagValue("require-eps", "", provider.name) for provider in self._settings.require_eps]
        for flag_value in wanted:
            if flag_value in self._matched:
                continue
            typed = flag_value.as_typed(prefix)
            if flag_value.flag in ("dim", "shape") and flag_value.name not in self._seen_names:
                missing = "a free dimension" if flag_value.flag == "dim" else "an input"
                raise UsageError(
                    f"{typed} matches no case: no model has {missing} "
                    f"named {flag_value.name!r}.{did_you_mean(flag_value.name, self._seen_names)} "
                    f"Inputs and free dimensions: {', '.join(sorted(self._seen_names)[:30]) or 'none'}."
                )
            raise UsageError(
                f"{typed} matches no case: a marker or the choice of providers leaves it out. "
                "Add the value there, or drop it from the flag."
            )


def _check_for_code(marked: Marked, merged: Axes, name: str) -> None:
    for_models = [key for gate in marked.rules for key in ("shape", "inputs", "seed") if key in gate]
    if marked.axes.models and marked.axes.models.values:
        for_models.append("ort_model")
    if marked.axes.dims:
        for_models.append("ort_dims")
    if for_models:
        raise UsageError(
            f"{name}: {for_models[0]} does nothing, since gated code loads and feeds its own models. Drop it."
        )

    if "io_binding" in merged.options:
        raise UsageError(f"{name}: io_binding can't be forced on code, which makes its own calls. Drop it.")
    if not merged.eps:
        for key in merged.options:
            if options.provider_of(key):
                raise UsageError(f"{name}: {key} is a provider's option. Name that provider in ort_eps or --ort-eps.")


def _told_apart(choices: Sequence[ProviderChoice]) -> list[ProviderChoice]:
    """When a provider is listed twice, the options that differ become axes, and so enter the id."""
    told_apart = []
    for provider, own_options in choices:
        listings = [choice.options for choice in choices if choice.provider == provider]
        table = dict(own_options)
        for key, values in own_options.items():
            if any(listing.get(key) != values for listing in listings):
                table[key] = replace(values, is_axis=True)
        told_apart.append(ProviderChoice(provider, table))
    return told_apart


def _with_values(base: Case, chosen: list[tuple[_Setting, str | None]]) -> Case:
    """The base case, with one value for each setting."""
    by_kind: dict[str, dict[str, str | None]] = {"env": {}, "option": {}, "dim": {}}
    in_id = dict(base.axes)
    fixed_options = set()
    for (kind, name, choice), value in chosen:
        by_kind[kind][name] = value
        if choice.is_axis:
            short_name = name.removeprefix(f"{base.provider.name}.") if kind == "option" else name
            in_id[short_name] = "unset" if value is None else value
        elif kind == "option":
            fixed_options.add(name)
    return replace(
        base,
        env=by_kind["env"],
        options={key: value for key, value in by_kind["option"].items() if value is not None},
        dims={name: int(value or 0) for name, value in by_kind["dim"].items()},
        axes=dict(sorted(in_id.items())),
        fixed_options=frozenset(fixed_options),
    )
