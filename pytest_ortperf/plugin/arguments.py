"""Our flags and markers, and how pytest was started."""

import itertools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ortperf.config.flags import FLAGS

if TYPE_CHECKING:
    from pytest_ortperf.system.start import Start
    from pytest_ortperf.targets.code.pytest_runs import Invocation

SIDE_PLUGIN = "ortperf-side"
FINDER_PLUGIN = "ortperf-finder"
CASE_FIXTURE = "_ortperf_case"
MARKERS = {
    "ort_model": "(*paths): the model, relative to the project root; several are an axis",
    "ort_code": ": gate this pytest-benchmark test, with all the code that it runs",
    "ort_eps": '(*providers): execution providers, each a name or (name, {"option": value})',
    "ort_threads": '(*counts): intra-op threads: numbers, "max" or "default"',
    "ort_env": "(**variables): environment variables; a list is an axis, and None is unset",
    "ort_options": "(**options): session options; a list is an axis",
    "ort_dims": "(**sizes): free dimensions; a list is an axis",
    "ort_gate": '(tolerance="5%", budget={"p99": "20ms"}, ...): how the case is judged',
    "ortperf": ": set on every test that uses an ortperf fixture or gates code, for -m",
}
IMPORT_PATHS = pytest.StashKey[list[str]]()
"""Where Python looked for modules before pytest imported any of the user's."""
MODEL_FIXTURES = {"ort_case", "ort_inputs", "ort_session"}
SIBLINGS = pytest.StashKey[list[pytest.Item]]()
"""All the tests of an item's function, whether or not they were asked for."""
BEGINNING = pytest.StashKey[tuple[dict[str, str], int]]()
"""The variables, and the time by the calendar, before pytest imported the user's conftests."""
START: "pytest.StashKey[Start]" = pytest.StashKey()
_TAKING_VALUES = {f"--ort-{name}" for name, (metavar, _, _) in FLAGS.items() if metavar}


def given_flags(config: pytest.Config) -> dict[str, Any]:
    values = {name: getattr(config.option, f"ort_{name.replace('-', '_')}", None) for name in FLAGS}
    return {name: value for name, value in values.items() if value is not None}


def joined(words: Iterable[object]) -> list[str]:
    """`--ort-model PATH` as `--ort-model=PATH`."""
    result: list[str] = []
    for word in map(str, words):
        if result and result[-1] in _TAKING_VALUES and not word.startswith("-"):
            result[-1] += f"={word}"
        else:
            result.append(word)
    return result


def invocation_of(config: pytest.Config) -> "Invocation":
    from pytest_ortperf.targets.code.pytest_runs import Invocation

    # Each version's own pytest adds its own `pythonpath`.
    paths = map(os.path.abspath, config.stash.get(IMPORT_PATHS, sys.path))
    return Invocation(
        arguments=joined(config.invocation_params.args),
        working_folder=str(config.invocation_params.dir),
        rootdir=str(config.rootpath),
        ini_file=str(config.inipath) if config.inipath else None,
        import_paths=[entry for entry in paths if Path(entry) not in config.getini("pythonpath")],
    )


def start_of(config: pytest.Config) -> "Start":
    """A local worker of pytest-xdist goes by its controller's, which imported conftests before the worker began."""
    from pytest_ortperf.system.start import Start

    if START not in config.stash:
        variables, began_ns = config.stash.get(BEGINNING, (dict(os.environ), None))
        config.stash[START] = Start(_as_the_process_began(config) or variables, began_ns)
        config.add_cleanup(config.stash[START].close)
    if sent := getattr(config, "workerinput", {}).pop("ortperf_start", None):
        config.stash[START].join(*sent)
    return config.stash[START]


def _as_the_process_began(config: pytest.Config) -> dict[str, str] | None:
    """If this process is pytest's own command. A plugin may have set variables before we were loaded."""
    program = Path(sys.argv[0] if sys.argv else "")
    is_pytest = program.name in ("pytest", "py.test") or program.parts[-2:] == ("pytest", "__main__.py")
    if not (is_pytest and list(config.invocation_params.args) == sys.argv[1:] and sys.platform == "linux"):
        return None
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def must_restart(config: pytest.Config) -> bool:
    """Whether pytest has mistaken one of our values for a test path.

    It picks its rootdir and configuration file before it knows our flags. A path in another folder
    moves both, and only starting again, with the values joined to their flags, undoes that.
    """
    words = [str(word) for word in config.invocation_params.args]
    here = config.invocation_params.dir
    # xdist, too, takes any word that is a path for a test, when it sends the words to another machine.
    has_paths = any(os.path.exists(word) or word.startswith("--tx") for word in joined(words))
    return any(
        flag in _TAKING_VALUES
        and not value.startswith("-")
        and os.path.exists(path := here / value.partition("::")[0])
        and (path.parent != here or path.is_dir() or has_paths)
        for flag, value in itertools.pairwise(words)
    )


def typed_flags(config: pytest.Config, leaving_out: Iterable[str] = ()) -> list[str]:
    """Ours, as typed; those from addopts apply again by themselves."""
    dropped = {f"--ort-{name}" for name in leaving_out}
    words = joined(config.invocation_params.args)
    return [word for word in words if word.startswith("--ort-") and word.partition("=")[0] not in dropped]


def asks_only_for_models(config: pytest.Config) -> bool:
    """Whether the command names models, and no tests. Flags in addopts don't narrow a run."""
    options = config.known_args_namespace
    typed = [word.partition("=") for word in typed_flags(config)]
    names = {name for name, _, _ in typed}
    cases = [value for name, _, value in typed if name == "--ort-case"]
    names_a_model = "--ort-model" in names or bool(cases and not any("::" in case for case in cases))
    return names_a_model and "--ort-code" not in names and not options.file_or_dir


def is_remote(node: Any) -> bool:
    """Whether an xdist worker has a folder of its own."""
    return bool(not node.gateway.spec.popen or node.gateway.spec.chdir)


def is_a_side(config: pytest.Config) -> bool:
    """Whether the gate started this run, to time one test in it."""
    return config.pluginmanager.has_plugin(SIDE_PLUGIN)


def measures_here(config: pytest.Config) -> bool:
    """Whether this process would itself measure a case that it collected."""
    return getattr(config.option, "dist", "no") == "no" and not (config.option.collectonly or is_a_side(config))


def only_lists_cases(config: pytest.Config) -> bool:
    """Whether we started this run, to see which cases it has."""
    return config.pluginmanager.has_plugin(FINDER_PLUGIN)


def is_under_codspeed(config: pytest.Config) -> bool:
    """Then `benchmark` is CodSpeed's fixture, and the measuring is its own."""
    plugin = config.pluginmanager.get_plugin("codspeed_plugin")
    return bool(plugin and getattr(plugin, "is_codspeed_enabled", False))
