"""The settings of a run, from `[tool.ortperf]` and the flags.

Both have the same keys, so `_Source` reads either. The module also writes settings as TOML, and checks the files that
the settings name for writing.
"""

import contextlib
import copy
import functools
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config import axes, model_refs, rules
from pytest_ortperf.config.axes import Axes, Choice, RuntimeSpec, as_list, is_list, parse_runtime
from pytest_ortperf.config.flags import FLAGS
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import absolute, default_baselines, find_root, misplaced_settings
from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.replacements import replacements
from pytest_ortperf.domain.text import decode, read_bytes
from pytest_ortperf.domain.verdicts import Method

REPORTS = ("json", "markdown", "html", "csv", "codequality")
_FILE_KEYS = [*(name for name in FLAGS if name != "case"), "models", "runtimes", "build"]
_PLURALS = {"models": "model", "options": "option", "dims": "dim", "shapes": "shape", "budgets": "budget"}
_MODEL_KEYS = [
    "path",
    "eps",
    "threads",
    "runtime",
    "env",
    "option",
    "dim",
    *(name.replace("_", "-") for name in rules.PARSERS if name != "track"),
]


@dataclass(frozen=True)
class ModelSettings:
    """What an entry of `models` sets for its own models."""

    path: str
    axes: Axes
    rules: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that pyproject.toml and the flags say, parsed and checked.

    Where two sources set the same thing, the later of these wins:

    1. `[tool.ortperf]`
    2. a model's own entry in `[[tool.ortperf.models]]`, which `for_model` applies
    3. the flags
    4. a test's markers, which the matrix applies

    Most fields hold the result of 1 and 3. The axes are kept apart, as `file_axes` and `flag_axes`: the matrix must
    know which values were typed as flags, since those also select among a marker's values.
    """

    root: Path
    working_folder: Path
    baselines: Path
    file_axes: Axes = field(default_factory=Axes)
    flag_axes: Axes = field(default_factory=Axes)
    rules: Rules = field(default_factory=Rules)
    flag_rules: Mapping[str, Any] = field(default_factory=dict)
    """The flags' part of `rules`, to be laid over a model's own entry again."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """As they were given."""
    model_settings: tuple[ModelSettings, ...] = ()
    model_names: frozenset[str] = frozenset()
    """In the settings for one model, the dimensions and inputs that its own entry names."""
    runtimes: Mapping[str, RuntimeSpec] = field(default_factory=dict)
    """Those of `[tool.ortperf.runtimes]`, by name."""
    require_eps: tuple[Provider, ...] = ()
    code: bool = False
    changed: bool = False
    update: bool = False
    report_only: bool = False
    only_cases: tuple[str, ...] = ()
    offline: bool = False
    store: str | None = None
    base: str | None = None
    against: str | None = None
    """`git:REF`, an address or an absolute path."""
    build: str | None = None
    """The shell command that builds what git ignores."""
    cache_limit: float = 10e9
    reports: Mapping[str, Path] = field(default_factory=dict)
    """The file to write, for each of `REPORTS` that is wanted."""
    notices: tuple[str, ...] = ()
    """Remarks on the settings, to be shown to the user."""

    @property
    def flag_shapes(self) -> frozenset[str]:
        return frozenset(self.flag_rules.get("shape", ()))

    @property
    def input_paths(self) -> list[Path]:
        paths = list(self.rules.inputs)
        for entry in self.model_settings:
            paths += entry.rules.get("inputs", ())
        return paths

    @property
    def tied_runtimes(self) -> dict[str, RuntimeSpec]:
        """The named runtime that a provider always runs on, by the provider's short name."""
        return {name: runtime for runtime in self.runtimes.values() for name in runtime.eps}

    @functools.cached_property
    def _entries_by_model(self) -> dict[ModelRef, list[ModelSettings]]:
        entries: dict[ModelRef, list[ModelSettings]] = {}
        for entry in self.model_settings:
            with contextlib.suppress(UsageError):  # which is reported if the file's models are gated
                for model in model_refs.expand(entry.path, self.root, self.root):
                    entries.setdefault(model, []).append(entry)
        return entries

    @property
    def entries_of_models(self) -> Sequence[str]:
        """As `models` in pyproject.toml has them: files, folders, globs and addresses."""
        return self.file_axes.models.values if self.file_axes.models else ()

    def listed_models(self) -> list[ModelRef]:
        """Those that the entries lead to now."""
        models = []
        for text in self.entries_of_models:
            with contextlib.suppress(UsageError):  # it leads to none
                models += model_refs.expand(text, self.root, self.root)
        return models

    def former_address(self, name: str, earlier: Iterable[str]) -> str | None:
        """Of the names of models that were gated earlier, the address that this one has replaced in `models`.

        Flags name only some of a project's models, so they can't show that another is gone.
        """
        listed = self.entries_of_models
        now = {model_refs.web_ref(text).name for text in listed if text.startswith(model_refs.WEB_PREFIXES)}
        before = {old for old in earlier if old.startswith(model_refs.WEB_PREFIXES)}
        return next((old for old, new in replacements(before - now, now - before).items() if new == name), None)

    def for_model(self, model: ModelRef | None) -> "Settings":
        """A model's own entries win over the rest of the file, and the flags over both."""
        if model is None:
            return self
        settings = self
        for entry in self._entries_by_model.get(model, ()):
            settings = replace(
                settings,
                file_axes=entry.axes.over(settings.file_axes),
                rules=settings.rules.updated(entry.rules).updated(self.flag_rules),
                model_names=settings.model_names | {*entry.axes.dims, *entry.rules.get("shape", ())},
            )
        return settings


def load_settings(working_folder: Path, flags: Mapping[str, Any], prefix: str = "--ort-") -> Settings:
    """`flags` holds those that were given, by their names in `FLAGS`."""
    root = find_root(working_folder)
    table = our_table(read_pyproject(root), root)
    notices = _check_for_misplaced_settings(root, is_gating=bool(table or flags))
    settings = settings_from(table, flags, root, working_folder, prefix)
    return replace(settings, notices=(*notices, *settings.notices))


def _check_for_misplaced_settings(root: Path, is_gating: bool) -> list[str]:
    """Returns notices. If nothing else asks for a gate, the run would pass with no case, so it is refused."""
    messages = [
        f"The settings in {place} are not read. Move them to [tool.ortperf] in pyproject.toml."
        for place in misplaced_settings(root)
    ]
    if messages and not is_gating:
        raise UsageError(messages[0])
    return messages


def settings_from(
    table: Mapping[str, Any], flags: Mapping[str, Any], root: Path, working_folder: Path, prefix: str = "--ort-"
) -> Settings:
    """`table` is what `our_table` gives."""
    table = copy.deepcopy(dict(table))
    notices: list[str] = []
    named = _named_runtimes(table.pop("runtimes", {}), root, notices)
    settings = Settings(root=root, working_folder=working_folder, baselines=default_baselines(root), runtimes=named)
    model_settings = _take_model_settings(table, root, named, notices)

    from_file = _Source(table, "[tool.ortperf] ", root, notices)
    from_flags = _Source(flags, prefix, working_folder, notices)
    runtimes = flags.get("runtime") or []
    if len(runtimes) == 1 and runtimes[0] not in named:
        # Ids never hold a version, so only a named runtime can be an axis.
        from_flags.values["runtime"] = runtimes[0]
    settings = from_file.applied_to(settings)
    settings = from_flags.applied_to(settings)

    if settings.against and settings.update:
        raise UsageError(f"{prefix}against compares two models and writes no baseline. Drop {prefix}update.")
    if settings.against and settings.rules.method is Method.STORED:
        raise UsageError(f"{prefix}against has no stored times to use. Drop {prefix}method.")
    if "against" in flags and "base" in flags:
        raise UsageError(f"{prefix}against and {prefix}base both say what to compare with. Drop one.")
    return replace(
        settings,
        file_axes=from_file.axes(named),
        flag_axes=from_flags.axes(named),
        flag_rules=from_flags.rules(),
        flags=flags,
        model_settings=model_settings,
        only_cases=tuple(flags.get("case", ())),
        notices=tuple(dict.fromkeys(notices)),
    )


class _Source:
    """The values of the file, of one model's entry in it, or of the flags, as the user wrote them."""

    def __init__(self, values: Mapping[str, Any], prefix: str, base: Path, notices: list[str]) -> None:
        """An error names a key after `prefix`. Relative paths start from `base`."""
        self.values = dict(values)
        self._prefix = prefix
        self._base = base
        self._notices = notices

    def _get(self, key: str, parse: Callable[[Any, str], Any], default: Any = None) -> Any:
        if key not in self.values:
            return default
        return parse(self.values[key], self._prefix + key)

    def _path(self, value: Any, what: str) -> Path:
        return absolute(_text(value, what), self._base)

    def _eps(self, value: Any, what: str) -> tuple[axes.ProviderChoice, ...]:
        return axes.parse_eps(value, what, self._base, self._notices)

    def _place(self, value: Any, what: str) -> str:
        """A URL, a git ref or a path."""
        text = _text(value, what)
        return text if "://" in text or text.startswith("git:") else str(absolute(text, self._base))

    def axes(self, named: Mapping[str, RuntimeSpec]) -> Axes:
        def runtime(value: Any, what: str) -> Choice[RuntimeSpec]:
            specs = tuple(parse_runtime(item, what, self._base, named) for item in as_list(value))
            if is_list(value) and not (specs and all(spec.name for spec in specs)):
                raise UsageError(f"{what}: to run several runtimes, name each in [tool.ortperf.runtimes].")
            return Choice(specs, is_list(value))

        def models(value: Any, what: str) -> Choice[str] | None:
            paths = tuple(_text(item, what) for item in as_list(value))
            return Choice(paths, is_list(value)) if paths else None

        return Axes(
            models=self._get("model", models),
            eps=self._get("eps", self._eps),
            threads=self._get("threads", axes.parse_threads),
            runtime=self._get("runtime", runtime),
            env=self._get("env", axes.parse_env, {}),
            options=self._get("option", lambda value, what: axes.parse_options(value, what, self._base), {}),
            dims=self._get("dim", axes.parse_dims, {}),
        )

    def rules(self) -> dict[str, Any]:
        parsed = {}
        for name, parse in rules.PARSERS.items():
            key = name.replace("_", "-")
            if key in self.values:
                parsed[name] = parse(self.values[key], self._prefix + key, self._base)
        return parsed

    def applied_to(self, settings: Settings) -> Settings:
        """With all that this source sets, except its axes."""
        required = self._get("require-eps", self._eps)
        reports = {kind: self._get(kind, self._path) for kind in REPORTS if kind in self.values}
        return replace(
            settings,
            rules=settings.rules.updated(self.rules()),
            require_eps=tuple(choice.provider for choice in required) if required else settings.require_eps,
            baselines=self._get("baselines", self._path, settings.baselines),
            code=self._get("code", units.parse_switch, settings.code),
            changed=self._get("changed", units.parse_switch, settings.changed),
            update=self._get("update", units.parse_switch, settings.update),
            report_only=self._get("report-only", units.parse_switch, settings.report_only),
            offline=self._get("offline", units.parse_switch, settings.offline),
            store=self._get("store", self._place, settings.store),
            base=self._get("base", _text, settings.base),
            against=self._get("against", self._place, settings.against),
            build=self._get("build", _text, settings.build),
            cache_limit=self._get("cache-limit", units.parse_bytes, settings.cache_limit),
            reports={**settings.reports, **reports},
        )


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"{what} needs text, and got {value!r}. Give it a value, or leave it out.")
    return value.strip()


# Reading pyproject.toml


def read_pyproject(root: Path) -> dict[str, Any]:
    return read_toml(root / "pyproject.toml")


def read_toml(path: Path | None) -> dict[str, Any]:
    """Empty if there is no such file."""
    if path is None or not path.is_file():
        return {}
    try:
        return tomllib.loads(decode(read_bytes(path), path, "utf-8-sig"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def our_table(pyproject: Mapping[str, Any], root: Path) -> dict[str, Any]:
    """Its keys are spelled as the flags are."""
    tools = pyproject.get("tool", {})
    table = tools.get("ortperf", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError("tool.ortperf in pyproject.toml is not a table. Write it under [tool.ortperf].")
    return _with_known_keys(table, _FILE_KEYS, f"[tool.ortperf] in {root / 'pyproject.toml'}")


def _with_known_keys(table: Mapping[str, Any], known: Sequence[str], place: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = _PLURALS.get(written, written.replace("_", "-"))
        if key not in known:
            remedy = "Keys are the flags' names without --ort-." if known is _FILE_KEYS else f"Use {', '.join(known)}."
            raise UsageError(
                f"{place}: unknown key {written!r}.{did_you_mean(key.removeprefix('ort-'), known)} {remedy}"
            )
        if key == "model" and key in values:  # as when the tuner's entry is added below a plain list
            value = [*as_list(values[key]), *as_list(value)]
        elif key in values:
            raise UsageError(f"{place} sets {key} twice, under two spellings. Keep one.")
        values[key] = value
    return values


def _take_model_settings(
    table: dict[str, Any], root: Path, named: Mapping[str, RuntimeSpec], notices: list[str]
) -> tuple[ModelSettings, ...]:
    """Reads the entries of `models` that are tables, and leaves only their paths there."""
    entries = table.get("model")
    if not isinstance(entries, list):
        return ()
    model_settings = []
    for index, entry in enumerate(entries):
        if isinstance(entry, dict):
            values = _with_known_keys(entry, _MODEL_KEYS, "[[tool.ortperf.models]]")
            path = _text(values.pop("path", None), "[[tool.ortperf.models]] path")
            entries[index] = path
            source = _Source(values, f"[[tool.ortperf.models]] {path}: ", root, notices)
            model_settings.append(ModelSettings(path, source.axes(named), source.rules()))
    return tuple(model_settings)


def _named_runtimes(table: Any, root: Path, notices: list[str]) -> dict[str, RuntimeSpec]:
    if not isinstance(table, dict):
        raise UsageError('[tool.ortperf.runtimes] must be a table, with lines like old = "onnxruntime==1.21.0".')
    named: dict[str, RuntimeSpec] = {}
    for name, entry in table.items():
        what = f"[tool.ortperf.runtimes] {name}"
        fields = dict(entry) if isinstance(entry, dict) else {"install": entry}
        eps = axes.parse_eps(fields.pop("eps"), what, root, notices) if "eps" in fields else ()
        if list(fields) not in (["install"], ["python"]):
            unknown_key = next((key for key in fields if key not in ("install", "python")), "")
            raise UsageError(
                f"{what} takes either install or python, and optionally eps; it has {', '.join(fields) or 'neither'}."
                + did_you_mean(unknown_key, ("install", "python", "eps"))
            )
        [install_or_python] = fields.values()

        tied = tuple(choice.provider.name for choice in eps)
        for earlier in named.values():
            shared = set(tied) & set(earlier.eps)
            if shared:
                raise UsageError(f"{what}: {min(shared)} is already tied to {earlier.name}. Keep it in one.")
        named[name] = replace(parse_runtime(install_or_python, what, root, {}), name=name, eps=tied)
    return named


# Writing settings as TOML, for a user to paste or for us to add to pyproject.toml


def toml_lines(heading: str, settings: Mapping[str, Any]) -> str:
    """Empty settings are left out."""
    import tomlkit

    return f"{heading}\n" + tomlkit.dumps({key: _inlined(value) for key, value in settings.items() if value})


def _inlined(value: Any) -> Any:
    """A table stays on its key's line, so that the lines can be moved under any heading."""
    if not isinstance(value, Mapping):
        return value
    import tomlkit

    table = tomlkit.inline_table()
    table.update(value)
    return table


# Refusing, before anything is measured, to write a result over something that isn't one


_NEVER_REPORTS = (".onnx", ".ort", ".data", ".onnx_data", ".py", ".toml", ".npz", ".npy", ".pb")
_READ_FROM_A_FOLDER = (".json", ".npz", ".npy", ".pb")

OutputPath = tuple[str, Path]
"""The flag or setting that names a file to be written, and that file."""


def check_reports(reports: Iterable[OutputPath]) -> None:
    """Each needs a file of its own, which holds nothing else."""
    earlier: list[OutputPath] = []
    for what, path in reports:
        if path.is_dir():
            raise UsageError(f"{what}: {path} is a folder. Give the name of a file.")
        if path.exists() and not path.is_file():
            continue  # a device or a pipe, which takes one report after another
        if path.is_file() and (path.suffix.lower() in _NEVER_REPORTS or _is_a_baseline(path)):
            raise UsageError(f"{what} would overwrite {path}, which is no report. Give another name.")
        for earlier_what, earlier_path in earlier:
            if _is_the_same(path, earlier_path):
                raise UsageError(f"{earlier_what} and {what} would both write {path}. Give each a name of its own.")
        earlier.append((what, path))


def check_not_read(outputs: Iterable[OutputPath], inputs: Iterable[Path]) -> None:
    """`inputs` are the files and the folders of files that the run reads."""
    sources = list(dict.fromkeys(inputs))
    for what, path in outputs:
        for source in sources:
            if _is_the_same(path, source):
                raise UsageError(f"{what} would overwrite {path}, which this run reads. Give another name.")
            if path.suffix.lower() in _READ_FROM_A_FOLDER and _is_the_same(path.parent, source):
                raise UsageError(f"{what} would write {path.name} among the inputs in {source}. Give another folder.")


def _is_the_same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))


def _is_a_baseline(path: Path) -> bool:
    """A baseline's cases are a mapping, and a report's a list."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(4096)
        text = start.decode(json.detect_encoding(start), "replace")
        return re.search(r'"cases"\s*:\s*{', text) is not None
    return False
