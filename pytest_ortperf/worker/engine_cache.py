"""The rules of TensorRT's caches. Building an engine can take minutes, so each is built once.

There are two folders. An engine folder is for one model, built one way, and is named by a key of all that goes into
it: TensorRT's own name for an engine leaves out the weights. The timing folder is shared by both sides, so that they
pick the same kernels.

TensorRT takes its settings as provider options, or as variables. It reads the variables only when it gets no option at
all, so an option of ours would cancel a user's variables. The caches are therefore turned on in the way that the user
has chosen.

They serve two kinds of session:

* A model's, in `environments/providers.py`. The gate builds it, so the engine folder is always the gate's. The folders
  outlast the run, so their keys include the versions and the GPU. Options together with variables are an error, since
  the case would ask for something that it doesn't get.
* One that a user's code builds, in `watch/choices.py`. The code must work as it does unwatched, so a cache of its own
  is left alone, and options together with variables are no error. The folders last for one run, on one GPU.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

ENGINE_FOLDER_OPTION = "trt_engine_cache_path"
ENGINE_FOLDER_VARIABLE = "ORT_TENSORRT_CACHE_PATH"
_VARIABLE_PREFIX = "ORT_TENSORRT_"
# How the names of these settings end, as options and as variables. With one of them on, the user keeps a cache, or has
# TensorRT look for a file in the engine folder.
_OWN_CACHE_SETTINGS = ("engine_cache_enable", "cache_path", "calibration_table_name", "dump_ep_context_model")
_OFF = ("", "0", "false")


def as_options(engine_folder: str, timing_folder: str) -> dict[str, str]:
    """The provider options that turn both caches on. A switch is spelled `True`: TensorRT refuses `1`."""
    return {
        "trt_engine_cache_enable": "True",
        ENGINE_FOLDER_OPTION: engine_folder,
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": timing_folder,
    }


def as_variables(engine_folder: str, timing_folder: str) -> dict[str, str]:
    """The variables that turn both caches on, for a session that gets no option."""
    return {
        "ORT_TENSORRT_ENGINE_CACHE_ENABLE": "1",
        ENGINE_FOLDER_VARIABLE: engine_folder,
        "ORT_TENSORRT_TIMING_CACHE_ENABLE": "1",
        "ORT_TENSORRT_GLOBAL_CACHE_PATH": timing_folder,
    }


def merged(ours: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """The user's options or variables win, but for the engine folder. Two models in one would mix up their engines."""
    engine_folder = {name: ours[name] for name in (ENGINE_FOLDER_OPTION, ENGINE_FOLDER_VARIABLE) if name in ours}
    return {**ours, **users, **engine_folder}


def tensorrt_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(_VARIABLE_PREFIX)}


def has_its_own_cache(settings: Mapping[str, str]) -> bool:
    """Whether a user's options or variables rely on cache folders of their own choosing."""
    turned_on = [name for name, value in settings.items() if value.lower() not in _OFF]
    return any(name.lower().endswith(_OWN_CACHE_SETTINGS) for name in turned_on)


def folder_key(*built_from: object) -> str:
    """A name for a folder, from all that its contents depend on. Each part must be data that JSON can hold."""
    text = json.dumps(built_from, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]
