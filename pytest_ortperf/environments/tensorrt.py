"""TensorRT's caches. Building an engine can take minutes, so each is built once."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pytest_ortperf.config.providers import TENSORRT
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.environments import cuda_graphs
from pytest_ortperf.system import files
from pytest_ortperf.worker.messages import SessionSpec

_TENSORRT_PREFIX = "ORT_TENSORRT_"
_TABLE_OPTION, _TABLE_VARIABLE = "trt_int8_calibration_table_name", "ORT_TENSORRT_INT8_CALIBRATION_TABLE_NAME"


def engine_folders(spec: SessionSpec, environment: Mapping[str, str], model: str, shared: object) -> tuple[Path, Path]:
    """TensorRT's engine cache, which is one model's, and its timing cache, which both sides share.

    `shared` holds the versions and the GPU; `model` the digests of the model and its feed.
    """

    def key(*parts: object) -> str:
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]

    # Capturing a graph doesn't change the engine, and a profile runs without it.
    variables = {name: value for name, value in environment.items() if name.startswith(_TENSORRT_PREFIX)}
    variables.pop(cuda_graphs.VARIABLE, None)
    own = {name: value for name, value in spec["providers"][0][1].items() if name != "trt_cuda_graph_enable"}
    table = own.get(_TABLE_OPTION) or variables.get(_TABLE_VARIABLE)
    built_from = [model, files.sha256_of(Path(table)) if table and os.path.isfile(table) else None]
    home = files.cache_folder() / "tensorrt"
    engine = key(own, spec["attributes"], spec["entries"], spec["custom_ops"], variables, built_from, shared)
    return home / f"engine-{engine}", home / f"timing-{key(shared)}"


def with_the_tables_path(
    spec: SessionSpec, environment: Mapping[str, str], root: Path
) -> tuple[SessionSpec, dict[str, str]]:
    """TensorRT looks for an INT8 calibration table in its engine cache. That is ours, so it gets a whole path."""
    (name, own), *others = spec["providers"]
    if table := own.get(_TABLE_OPTION):
        own = {**own, _TABLE_OPTION: str(root / own.get("trt_engine_cache_path", "") / table)}
    variables = dict(environment)
    if table := variables.get(_TABLE_VARIABLE):
        variables[_TABLE_VARIABLE] = str(root / variables.get("ORT_TENSORRT_CACHE_PATH", "") / table)
    return {**spec, "providers": [(name, own), *others]}, variables


def with_engine_cache(
    spec: SessionSpec, environment: Mapping[str, str], engine: Path, timing: Path
) -> tuple[SessionSpec, dict[str, str]]:
    """TensorRT reads its variables only when it gets no option at all, so the cache is set the user's way."""
    own = spec["providers"][0][1]
    variables = sorted(name for name in environment if name.startswith(_TENSORRT_PREFIX))
    if variables and own:
        raise UsageError(
            f"TensorRT would ignore {variables[0]}, because the option {next(iter(own))} is set too. "
            "Give all of its settings as options (tensorrt.trt_*), or all as variables."
        )
    if variables:
        return spec, {
            **environment,
            "ORT_TENSORRT_ENGINE_CACHE_ENABLE": "1",
            "ORT_TENSORRT_CACHE_PATH": str(engine),
            "ORT_TENSORRT_TIMING_CACHE_ENABLE": "1",
            "ORT_TENSORRT_GLOBAL_CACHE_PATH": str(timing),
        }
    cached = {
        "trt_engine_cache_enable": "True",
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(timing),
        **own,
        "trt_engine_cache_path": str(engine),  # a folder shared by two models would serve one the other's engine
    }
    return {**spec, "providers": [(TENSORRT.full_name, cached), *spec["providers"][1:]]}, dict(environment)
