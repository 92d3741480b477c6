"""Python runs this as it starts, in a test's process and in its children, since this folder is on their PYTHONPATH."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec


def _run(spec: ModuleSpec) -> None:
    assert spec.loader is not None
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]

    hidden_by_ours = PathFinder.find_spec("sitecustomize")
    if hidden_by_ours:
        _run(hidden_by_ours)

    # By path, since a child may be another interpreter, or the project may be an old pytest-ortperf itself.
    above_the_package = os.path.abspath(os.path.join(folder, "..", "..", ".."))
    package = PathFinder.find_spec("pytest_ortperf", [above_the_package])
    if package and sys.version_info >= (3, 9):
        _run(package)
        from pytest_ortperf.worker.watch import watcher

        watcher.start()


if __name__ == "sitecustomize":
    _start()
