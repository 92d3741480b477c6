"""At the root of a clone, `pytest --ort-model X` gates X, and needs none of what our own tests import."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
pytest_plugins = ["pytester"]


def _gates_a_model(config):
    return bool(config.getoption("ort_model")) and config.args_source != config.ArgsSource.ARGS


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="run only the tests marked extended")


def pytest_ignore_collect(config):
    return True if _gates_a_model(config) else None
