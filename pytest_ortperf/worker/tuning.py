"""What only the tuner asks of a worker: a user's score, and variants of a model."""

from __future__ import annotations

import gc
import importlib.util
import logging
import math
import os
import sys
import tempfile
import traceback
from typing import Any, Callable

from . import messages, values


def score(session: Any, request: messages.RunScore) -> messages.Scored:
    """The file runs as it would under `python FILE`, but for its `__name__`."""
    gc.enable()
    os.chdir(request.working_folder)
    sys.path[:0] = [os.path.dirname(request.file), request.working_folder]
    spec = importlib.util.spec_from_file_location("ortperf_score", request.file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.dont_write_bytecode = True
    try:
        spec.loader.exec_module(module)
        result = getattr(module, request.function)(session)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == request.file]
        place = f" at line {frames[-1].lineno}" if frames else ""
        raise RuntimeError(f"raised {type(error).__name__}{place}: {error}") from None

    is_a_number = hasattr(result, "__float__") and getattr(result, "ndim", 0) == 0
    if not is_a_number or not math.isfinite(result):
        raise RuntimeError(f"returned {result!r:.80}, and must return one finite number")
    return messages.Scored(float(result))


def prepare(request: messages.Prepare) -> messages.Done:
    _work_in(request.folder)
    from . import variants

    variants.PREPARATIONS[request.preparation](request.source, request.target)
    return messages.Done()


def convert(request: messages.Convert) -> messages.Done:
    _work_in(request.folder)
    from . import variants

    variants.convert(request.source, request.target, request.method, request.in_float, values.load(request.feeds))
    return messages.Done()


def find_losses(request: messages.FindLosses, heartbeat: Callable[[], None]) -> messages.LayerLosses:
    _work_in(request.folder)
    from . import layers

    return messages.LayerLosses(layers.losses(request.source, request.method, values.load(request.feeds), heartbeat))


def _work_in(folder: str) -> None:
    """The tools leave files in the working folder, and log a line for every node."""
    gc.enable()
    os.chdir(folder)
    tempfile.tempdir = folder
    logging.disable(logging.WARNING)
