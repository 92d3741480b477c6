"""Starts a worker: `python __main__.py PARENT_PID [FORK_SOCKET]`.

The interpreter needn't have pytest-ortperf installed, so this folder is imported as a package of its own.
"""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]

    package = types.ModuleType("ortperf_worker")
    package.__path__ = [folder]
    sys.modules[package.__name__] = package

    server = importlib.import_module("ortperf_worker.server")
    server.main(int(sys.argv[1]), sys.argv[2:])
