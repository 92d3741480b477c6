"""Run by file path, under an interpreter that needn't have this package installed."""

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
    importlib.import_module("ortperf_worker.server").main(int(sys.argv[1]), sys.argv[2:])
