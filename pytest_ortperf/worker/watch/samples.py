"""Saving a few of the feeds of each model, as a program runs. They are chosen from later."""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import threading
import zipfile
from collections import Counter
from typing import Any

from .events import FeedSaved, Log

# Past this many shapes of a model, a new one is saved only by chance, or if it is the largest so far.
_SHAPES_ALL_SAVED = 48
# Of each shape, the 1st, 2nd, 4th, 8th ... feed is saved, and the last three of those are kept.
_KEPT_OF_A_SHAPE = 3
# Past this many bytes of a model's feeds, only one that is larger than all before it is saved.
_MOST_BYTES = 500_000_000


class Samples:
    def __init__(self, folder: str, log: Log) -> None:
        self._folder = folder
        self._log = log
        # By model: how often each shape has run, the bytes of its largest saved feed, and those of all of them.
        self._runs: dict[str, Counter[str]] = {}
        self._largest: Counter[str] = Counter()
        self._written: Counter[str] = Counter()
        self._random = random.Random(0)  # the program's own generator must not move
        self._lock = threading.Lock()

    def save_model(self, data: bytes) -> str:
        path = os.path.join(self._folder, f"{hashlib.sha256(data).hexdigest()[:12]}.onnx")
        if not os.path.exists(path):
            draft = f"{path}.{os.getpid()}"
            with contextlib.suppress(OSError):
                with open(draft, "wb") as file:
                    file.write(data)
                os.replace(draft, path)
        return path

    def offer(self, session: Any, model: str, feed: Any, inputs: dict[str, str]) -> None:
        """`model` is the same for all sessions of one model. `inputs` describes the feed."""
        shape = repr(inputs)
        with self._lock:
            runs = self._runs.setdefault(model, Counter())
            runs[shape] += 1
            count = runs[shape]
            shapes = len(runs)
        is_a_power_of_two = (count & (count - 1)) == 0
        if not is_a_power_of_two:
            return
        arrays = _arrays(session, feed)
        if arrays is None:
            return

        size = sum(array.nbytes for array in arrays.values())
        is_drawn = self._random.random() < _SHAPES_ALL_SAVED / shapes and self._written[model] < _MOST_BYTES
        if not is_drawn and size <= self._largest[model]:
            return
        self._largest[model] = max(self._largest[model], size)
        self._written[model] += size

        name = hashlib.sha256(repr((model, shape)).encode()).hexdigest()[:12]
        slot = count.bit_length() % _KEPT_OF_A_SHAPE
        path = os.path.join(self._folder, f"{name}-{os.getpid()}-{slot}.npz")
        draft = f"{path}.{threading.get_ident()}"
        with contextlib.suppress(OSError):  # a full disk must not fail the program
            _save(draft, arrays)
            os.replace(draft, path)
            self._log.write(FeedSaved(session._ortperf_id, inputs, path, size))


def _arrays(session: Any, feed: Any) -> dict[str, Any] | None:
    """None unless every input is a tensor of a type that numpy has."""
    import numpy as np

    types = {item.name: item.type for item in session.get_inputs()}
    arrays = {}
    for name in types.keys() & feed.keys():
        is_a_tensor = "tensor(" in types[name] and "seq(" not in types[name]
        value = feed[name]
        if not is_a_tensor or value is None:
            return None
        try:
            is_an_ort_value = hasattr(value, "is_tensor")
            array = value.numpy() if is_an_ort_value else np.asarray(value)
        except Exception:  # onnxruntime's exceptions share no narrower base
            return None
        arrays[name] = array.astype(str) if array.dtype.kind == "O" else array
    return arrays or None


def _save(path: str, arrays: dict[str, Any]) -> None:
    """As `numpy.savez` does, which can't take an input named `file`. Equal feeds give equal bytes."""
    import numpy as np

    with zipfile.ZipFile(path, "w") as archive:
        for name, array in sorted(arrays.items()):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
