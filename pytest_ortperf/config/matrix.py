"""The matrix of cases, their ids, and which flag values found a case."""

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

# What the markers say, given as plain names and arguments.


Marker = tuple[str, Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Marked:
    axes: Axes = field(default_factory=Axes)
    rules: tuple[Mapping[str, Any], ...] = ()
    """Farthest first."""


def parse_markers(closest_first: Iterable[Marker], root: Path, notices: list[str]) -> Marked:
    marked = Marked()
    for name, arguments, keywords in closest_first:
        if name == "ort_code":
            if arguments or keywords:
                raise UsageError("ort_code takes no arguments. Limits go in ort_gate.")
        elif name == "ort_gate":
            marked = replace(marked, rules=(_gate(arguments, keywords, root), *marked.rules))
        else:
            marked = replace(marked, axes=marked.axes.over(_axes(name, arguments, keywords, root, notices)))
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


# The matrix of cases, their ids, and which flag values found a case.


MOST_CASES = 10_000
"""For one test or model."""


@dataclass(frozen=True, kw_only=True)
class Case:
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
    fixed_options: frozenset[str] = frozenset()
    optional_names: frozenset[str] = frozenset()
    """Dimensions and inputs that the file sets for the whole project, which this model needn't have."""
    model_in_id: bool = False
    named: bool = True
    """False for a provider that is here only because it was found."""
    required: bool = False
    selected: bool = True
    is_code: bool = False
    sets_provider: bool = True
    """False for code that chooses its own. So is `sets_threads`."""
    sets_threads: bool = True

    @property
    def configuration(self) -> str:
        """Empty for code that is left to its own choices."""
        parts = [self.provider.name] * self.sets_provider + [f"t{self.threads}"] * self.sets_threads
        return "-".join([*parts, *map(":".join, self.axes.items())])

    @property
    def label(self) -> str:
        """Our part of the id, between the brackets."""
        return f"{self.model.name}-{self.configuration}" if self.model and self.model_in_id else self.configuration


class FreeNames(NamedTuple):
    dims: frozenset[str]
    inputs: frozenset[str]


class _Setting(NamedTuple):
    kind: str
    name: str
    choice: Choice[str | None]


class Matrix:
    def __init__(
        self,
        settings: Settings,
        found_providers: Callable[[RuntimeSpec], Sequence[Provider]],
        free_names: Callable[[ModelRef], FreeNames | None],
        takes_inputs: Callable[[ModelRef, Path], bool] = lambda model, path: True,
    ) -> None:
        self._takes_inputs = functools.cache(takes_inputs)
        self._settings = settings
        self._flags = settings.flag_axes
        self._found_providers = found_providers
        self._free_names = free_names
        self._matched: set[tuple[str, str, str | None]] = set()
        self._seen_names: set[str] = set()

    @functools.cached_property
    def default_models(self) -> Choice[ModelRef] | None:
        settings = self._settings
        if self._flags.models:
            return self._expand(self._flags.models, from_flags=True)
        return self._expand(settings.file_axes.models) if settings.file_axes.models else None

    def _expand(self, typed: Choice[str], from_flags: bool = False) -> Choice[ModelRef]:
        root = self._settings.root
        base = self._settings.working_folder if from_flags else root
        refs = [ref for text in typed.values for ref in model_refs.expand(text, base, root)]
        is_axis = typed.is_axis or any(model_refs.names_many(text, base) for text in typed.values)
        return Choice(tuple(model_refs.distinct(refs)), is_axis)

    def for_model(self, model: ModelRef) -> list[Case]:
        return self._cases(Marked(), Choice((model,), False), model.name)

    def for_test(self, marked: Marked, name: str, brings_model: bool = False) -> list[Case]:
        if marked.axes.models:
            models: Choice[ModelRef] | None = self._expand(marked.axes.models)
        else:
            models = None if brings_model else self.default_models
        return self._cases(marked, models, name)

    def for_code(self, marked: Marked, name: str) -> list[Case]:
        """The file's providers, threads and options are for its models. Code keeps its own unless it is told."""
        file = self._settings.file_axes
        merged = replace(marked.axes.over(self._flags).over(Axes(runtime=file.runtime, env=file.env)), dims={})
        _check_for_code(marked, merged, name)
        filled = replace(merged, eps=merged.eps or (ProviderChoice(CPU, {}),), threads=merged.threads or ("default",))
        kind = Case(is_code=True, sets_provider=bool(merged.eps), sets_threads=bool(merged.threads))
        return self._cases(marked, None, name, filled, kind)

    def _cases(
        self,
        marked: Marked,
        models: Choice[ModelRef] | None,
        owner: str,
        merged: Axes | None = None,
        kind: Case = Case(),
    ) -> list[Case]:
        """`kind` has what all the cases share."""
        cases: list[Case] = []
        for model in (models.values if models else ()) or (None,):
            own = self._settings.for_model(model)
            axes = merged or marked.axes.over(self._flags).over(own.file_axes)
            rules = functools.reduce(Rules.updated, marked.rules, own.rules)
            if model and rules.inputs == self._settings.rules.inputs:
                rules = replace(rules, inputs=self._inputs_for(model, rules.inputs))
            for base, settings in self._bases(replace(kind, model=model, rules=rules), axes, marked, own.model_names):
                if len(cases) + math.prod(len(item.choice.values) for item in settings) > MOST_CASES:
                    raise UsageError(
                        f"{owner} has more than {MOST_CASES:,} cases, which is the limit. "
                        "Give its axes fewer values, or search them with `ortperf tune`."
                    )
                for values in itertools.product(*(item.choice.values for item in settings)):
                    cases.append(
                        self._case(base, list(zip(settings, values, strict=True)), bool(models and models.is_axis))
                    )
        for label, uses in Counter(case.label for case in cases).items():
            if uses > 1:
                raise UsageError(f"Duplicate id {owner}[{label}]: an axis has the same value twice. Remove one.")
        return cases

    def _inputs_for(self, model: ModelRef, shared: tuple[Path, ...]) -> tuple[Path, ...]:
        """Of several inputs for several models, each goes to those that it fits.

        One that fits none goes to all, and a model that none fits gets them all, so that the mismatch is reported.
        """
        models = self.default_models.values if len(shared) > 1 and self.default_models else ()
        if len(models) < 2 or model not in models:
            return shared
        others = {
            path
            for path in shared
            if not self._takes_inputs(model, path) and any(self._takes_inputs(other, path) for other in models)
        }
        return tuple(path for path in shared if path not in others) or shared

    def _bases(
        self, kind: Case, merged: Axes, marked: Marked, model_names: frozenset[str]
    ) -> Iterator[tuple[Case, list[_Setting]]]:
        """A case for each runtime, provider and thread count, with the settings still to multiply in."""
        model, rules = kind.model, kind.rules
        own_names = {
            *model_names,
            *marked.axes.dims,
            *(name for layer in marked.rules for name in layer.get("shape", ())),
        }
        free = self._free_names(model) if model and (merged.dims or rules.shape) else None
        dims = merged.dims
        if free:
            self._seen_names |= free.dims | free.inputs
            dims = {name: choice for name, choice in dims.items() if name in free.dims | own_names}
            shapes = {name: shape for name, shape in rules.shape.items() if name in free.inputs | own_names}
            rules = replace(rules, shape=shapes)
        optional = {*dims, *rules.shape} - own_names - {*self._flags.dims, *self._settings.flag_shapes}
        required = [*self._settings.require_eps, *(choice.provider for choice in self._flags.eps or ())]
        for runtime, is_axis, (provider, own_options) in self._providers(merged):
            applicable = {
                key: choice
                for key, choice in {**merged.options, **own_options}.items()
                if options.provider_of(key) in (None, provider.name)
            }
            if not marked.axes.eps and merged.eps:  # options inside the file's eps yield to closer ones
                closer = marked.axes.over(self._flags).options
                applicable |= {key: choice for key, choice in closer.items() if key in applicable}
            tables = {"env": merged.env, "option": applicable, "dim": dims}
            settings = [_Setting(kind, *item) for kind, table in tables.items() for item in sorted(table.items())]
            for threads in merged.threads or (("default",) if provider.is_accelerator else ("1", "max")):
                case = replace(
                    kind,
                    provider=provider,
                    threads=threads,
                    runtime=runtime,
                    rules=rules,
                    axes={"runtime": str(runtime)} if is_axis else {},
                    optional_names=frozenset(optional),
                    named=bool(merged.eps) or provider in required or provider.name in runtime.eps,
                    required=provider in required,
                )
                yield case, settings

    def _providers(self, merged: Axes) -> Iterator[tuple[RuntimeSpec, bool, ProviderChoice]]:
        tied = {name: spec for spec in self._settings.runtimes.values() for name in spec.eps}
        runtimes = merged.runtime or Choice((CURRENT,), False)
        for index, runtime in enumerate(runtimes.values):
            if merged.eps:
                choices = _told_apart(merged.eps)
            else:
                found = [*self._found_providers(runtime), *self._settings.require_eps]
                found += [provider for name in tied if (provider := providers.lookup(name))]
                choices = [ProviderChoice(provider, {}) for provider in dict.fromkeys(found)]
            for choice in choices:
                if choice.provider.name not in tied:
                    yield runtime, runtimes.is_axis, choice
                elif index == 0:
                    yield tied[choice.provider.name], False, choice

    def _case(self, base: Case, chosen: list[tuple[_Setting, str | None]], model_in_id: bool) -> Case:
        def of(kind: str) -> dict[str, str | None]:
            return {item.name: value for item, value in chosen if item.kind == kind}

        axes = dict(base.axes)
        for item, value in chosen:
            if item.choice.is_axis:
                name = item.name.removeprefix(f"{base.provider.name}.") if item.kind == "option" else item.name
                axes[name] = "unset" if value is None else value
        axes = dict(sorted(axes.items()))
        case = replace(
            base,
            env=of("env"),
            options={key: value for key, value in of("option").items() if value is not None},
            dims={name: int(value or 0) for name, value in of("dim").items()},
            axes=axes,
            fixed_options=frozenset(
                item.name for item, _ in chosen if item.kind == "option" and not item.choice.is_axis
            ),
            model_in_id=model_in_id,
        )
        on_axes = {("eps", "", base.provider.name), ("threads", "", base.threads)}
        on_axes |= {(item.kind, item.name, value) for item, value in chosen if item.choice.is_axis}  # type: ignore[misc]
        flagged = self._flag_values()
        narrowed = {(kind, name) for kind, name, _ in flagged}
        if any(value[:2] in narrowed and value not in flagged for value in on_axes):
            return replace(case, selected=False)
        self._matched |= on_axes | {(item.kind, item.name, value) for item, value in chosen}
        self._matched |= {("shape", name, None) for name in case.rules.shape if case.model or not case.is_code}
        self._matched.add(("require-eps", "", case.provider.name))
        return case

    @functools.cache  # noqa: B019 (there is one matrix in a run)
    def _flag_values(self) -> dict[tuple[str, str, str | None], None]:
        flags = self._flags
        values: list[tuple[str, str, str | None]] = [("eps", "", item.provider.name) for item in flags.eps or ()]
        values += [("threads", "", threads) for threads in flags.threads or ()]
        for kind, table in (("env", flags.env), ("option", flags.options), ("dim", flags.dims)):
            values += [(kind, name, value) for name, choice in table.items() for value in choice.values]
        return dict.fromkeys(values)

    def check_flags_matched(self, prefix: str = "--ort-") -> None:
        """A flag value that no case has would be a green run of something else."""
        wanted = [*self._flag_values(), *(("shape", name, None) for name in self._settings.flag_shapes)]
        wanted += [("require-eps", "", provider.name) for provider in self._settings.require_eps]
        for kind, name, value in wanted:
            if (kind, name, value) in self._matched:
                continue
            typed = f"{prefix}{kind} " + (name if kind == "shape" else f"{name}={value or ''}" if name else f"{value}")
            if kind in ("dim", "shape") and name not in self._seen_names:
                raise UsageError(
                    f"{typed} matches no case: no model has {'a free dimension' if kind == 'dim' else 'an input'} "
                    f"named {name!r}.{did_you_mean(name, self._seen_names)} "
                    f"Inputs and free dimensions: {', '.join(sorted(self._seen_names)[:30]) or 'none'}."
                )
            raise UsageError(
                f"{typed} matches no case: a marker or the choice of providers leaves it out. "
                "Add the value there, or drop it from the flag."
            )


def _check_for_code(marked: Marked, merged: Axes, name: str) -> None:
    for_models = [key for layer in marked.rules for key in ("shape", "inputs", "seed") if key in layer]
    for_models += ["ort_model"] * bool(marked.axes.models and marked.axes.models.values) + ["ort_dims"] * bool(
        marked.axes.dims
    )
    if for_models:
        raise UsageError(
            f"{name}: {for_models[0]} does nothing, since gated code loads and feeds its own models. Drop it."
        )
    if "io_binding" in merged.options:
        raise UsageError(f"{name}: io_binding can't be forced on code, which makes its own calls. Drop it.")
    if not merged.eps and (key := next(filter(options.provider_of, merged.options), None)):
        raise UsageError(f"{name}: {key} is a provider's option. Name that provider in ort_eps or --ort-eps.")


def _told_apart(choices: Sequence[ProviderChoice]) -> list[ProviderChoice]:
    """When a provider is listed twice, the options that differ become axes, and so enter the id."""

    def with_axes(choice: ProviderChoice) -> Table:
        twins = [other.options for other in choices if other.provider == choice.provider]
        return {
            key: replace(own, is_axis=True) if any(twin.get(key) != own for twin in twins) else own
            for key, own in choice.options.items()
        }

    return [ProviderChoice(choice.provider, with_axes(choice)) for choice in choices]
