"""Our flags and markers, how pytest was started, and what kind of run this is.

Besides the user's own run, the gate starts two kinds: a side, which times tests (side.py), and a finder, which only
lists cases (finder.py). Every pytest run loads this module, so it imports next to nothing.
"""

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
"""The hidden fixture whose parameter is a test's case."""
MODEL_FIXTURES = {"ort_case", "ort_inputs", "ort_session"}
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
_TAKING_VALUES = {f"--ort-{name}" for name, (metavar, _, _) in FLAGS.items() if metavar}

IMPORT_PATHS = pytest.StashKey[list[str]]()
"""Where Python looked for modules before pytest imported any of the user's."""
SIBLINGS = pytest.StashKey[list[pytest.Item]]()
"""All the tests of an item's function, whether or not they were asked for."""
BEGINNING = pytest.StashKey[tuple[dict[str, str], int]]()
"""The variables, and the time by the calendar, before pytest imported the user's conftests."""
START: "pytest.StashKey[Start]" = pytest.StashKey()


def given_flags(config: pytest.Config) -> dict[str, Any]:
    """The values of our flags by name, whether they were typed or come from addopts."""
    values = {name: getattr(config.option, f"ort_{name.replace('-', '_')}", None) for name in FLAGS}
    return {name: value for name, value in values.items() if value is not None}


def typed_flags(config: pytest.Config, leaving_out: Iterable[str] = ()) -> list[str]:
    """Ours, as typed; those from addopts apply again by themselves."""
    dropped = {f"--ort-{name}" for name in leaving_out}
    words = joined(config.invocation_params.args)
    return [word for word in words if word.startswith("--ort-") and word.partition("=")[0] not in dropped]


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
    """The state in which the run began.

    A local worker of pytest-xdist goes by its controller's, which imported conftests before the worker began.
    """
    from pytest_ortperf.system.start import Start

    if START not in config.stash:
        variables, began_ns = config.stash.get(BEGINNING, (dict(os.environ), None))
        config.stash[START] = Start(_variables_at_launch(config) or variables, began_ns)
        config.add_cleanup(config.stash[START].close)

    controllers_start = getattr(config, "workerinput", {}).pop("ortperf_start", None)
    if controllers_start:
        config.stash[START].join(*controllers_start)
    return config.stash[START]


def _variables_at_launch(config: pytest.Config) -> dict[str, str] | None:
    """None unless this process is pytest's own command. A plugin may have set variables before we were loaded."""
    program = Path(sys.argv[0] if sys.argv else "")
    is_pytest = program.name in ("pytest", "py.test") or program.parts[-2:] == ("pytest", "__main__.py")
    is_this_command = is_pytest and list(config.invocation_params.args) == sys.argv[1:]
    if not is_this_command or sys.platform != "linux":
        return None

    variables = {}
    for entry in os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"):
        name, _, value = entry.partition("=")
        if name:
            variables[name] = value
    return variables


def must_restart(config: pytest.Config) -> bool:
    """Whether pytest has mistaken one of our values for a test path.

    It picks its rootdir and configuration file before it knows our flags. A path in another folder
    moves both, and only starting again, with the values joined to their flags, undoes that.
    """
    words = [str(word) for word in config.invocation_params.args]
    here = config.invocation_params.dir
    # xdist, too, takes any word that is a path for a test, when it sends the words to another machine.
    has_paths = any(os.path.exists(word) or word.startswith("--tx") for word in joined(words))

    for flag, value in itertools.pairwise(words):
        if flag not in _TAKING_VALUES or value.startswith("-"):
            continue
        path = here / value.partition("::")[0]
        if os.path.exists(path) and (path.parent != here or path.is_dir() or has_paths):
            return True
    return False


def asks_only_for_models(config: pytest.Config) -> bool:
    """Whether the command names models, and no tests. Flags in addopts don't narrow a run."""
    typed = [word.partition("=") for word in typed_flags(config)]
    names = {name for name, _, _ in typed}
    if "--ort-code" in names or config.known_args_namespace.file_or_dir:
        return False
    if "--ort-model" in names:
        return True

    case_ids = [value for name, _, value in typed if name == "--ort-case"]
    names_a_test = any("::" in case_id for case_id in case_ids)
    return bool(case_ids) and not names_a_test


def is_distributed(config: pytest.Config) -> bool:
    """Whether this is the controller of pytest-xdist, which hands the tests to its workers."""
    return getattr(config.option, "dist", "no") != "no"


def is_remote(node: Any) -> bool:
    """Whether an xdist worker has a folder of its own."""
    return bool(not node.gateway.spec.popen or node.gateway.spec.chdir)


def is_a_side(config: pytest.Config) -> bool:
    """Whether the gate started this run, to time one test in it."""
    return config.pluginmanager.has_plugin(SIDE_PLUGIN)


def only_lists_cases(config: pytest.Config) -> bool:
    """Whether the gate started this run, to see which cases it has."""
    return config.pluginmanager.has_plugin(FINDER_PLUGIN)


def is_started_by_the_gate(config: pytest.Config) -> bool:
    return is_a_side(config) or only_lists_cases(config)


def measures_here(config: pytest.Config) -> bool:
    """Whether this process would itself measure a case that it collected."""
    return not (is_distributed(config) or config.option.collectonly or is_a_side(config))


def is_under_codspeed(config: pytest.Config) -> bool:
    """Then `benchmark` is CodSpeed's fixture, and the measuring is its own."""
    plugin = config.pluginmanager.get_plugin("codspeed_plugin")
    return bool(plugin and getattr(plugin, "is_codspeed_enabled", False))
