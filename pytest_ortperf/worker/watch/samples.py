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
        self._folder, self._log = folder, log
        self._runs: dict[str, Counter[str]] = {}
        self._largest: Counter[str] = Counter()
        self._written: Counter[str] = Counter()
        self._random = random.Random(0)  # the program's own generator must not move
        self._lock = threading.Lock()

    def save_model(self, data: bytes) -> str:
        path = os.path.join(self._folder, f"{hashlib.sha256(data).hexdigest()[:12]}.onnx")
        if not os.path.exists(path):
            with contextlib.suppress(OSError):
                with open(draft := f"{path}.{os.getpid()}", "wb") as file:
                    file.write(data)
                os.replace(draft, path)
        return path

    def offer(self, session: Any, model: str, feed: Any, inputs: dict[str, str]) -> None:
        """`model` is the same for all sessions of one model. `inputs` describes the feed."""
        with self._lock:
            runs, shape = self._runs.setdefault(model, Counter()), repr(inputs)
            runs[shape] += 1
            count, shapes = runs[shape], len(runs)
        if count & (count - 1) or (arrays := _arrays(session, feed)) is None:
            return
        size = sum(array.nbytes for array in arrays.values())
        is_drawn = self._random.random() < _SHAPES_ALL_SAVED / shapes and self._written[model] < _MOST_BYTES
        if not is_drawn and size <= self._largest[model]:
            return
        self._largest[model] = max(self._largest[model], size)
        self._written[model] += size
        name = hashlib.sha256(repr((model, shape)).encode()).hexdigest()[:12]
        path = os.path.join(self._folder, f"{name}-{os.getpid()}-{count.bit_length() % _KEPT_OF_A_SHAPE}.npz")
        with contextlib.suppress(OSError):  # a full disk must not fail the program
            _save(draft := f"{path}.{threading.get_ident()}", arrays)
            os.replace(draft, path)
            self._log.write(FeedSaved(session._ortperf_id, inputs, path, size))


def _arrays(session: Any, feed: Any) -> dict[str, Any] | None:
    """None unless every input is a tensor of a type that numpy has."""
    import numpy as np

    types = {item.name: item.type for item in session.get_inputs()}
    arrays = {}
    for name in types.keys() & feed.keys():
        if "tensor(" not in types[name] or "seq(" in types[name] or feed[name] is None:
            return None
        try:
            array = feed[name].numpy() if hasattr(feed[name], "is_tensor") else np.asarray(feed[name])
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
