"""Which variants of a model are made, and having workers make them. worker/variants.py has the tools' calls."""

import contextlib
import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pytest_ortperf.domain.errors import OrtperfError, UsageError, WorkerError
from pytest_ortperf.domain.units import format_bytes
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import worker_environment
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.inputs import workloads
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.worker.messages import Convert, FindLosses, Prepare, Request

R = TypeVar("R")
# The tools hold a model as one protobuf message, which can't pass 2 GiB.
_LARGEST_MODEL = 2e9
# Fusing MiniLM's 90 MB peaked at about this many times its size.
_MEMORY_PER_MODEL_BYTE = 10
# Each layer is tried on so many feeds.
_FEEDS_FOR_LOSSES = 4
# Each try keeps in float the fewest layers that cause such a share of the loss.
_SHARES_OF_THE_LOSS = (0.5, 0.8, 1.0)


@dataclass(frozen=True)
class Variant:
    """How a file is made from the reference. The first two fields are keys of worker/variants.py's tables."""

    preparation: str
    method: str | None = None
    in_float: tuple[str, ...] = ()
    """The layers that the method leaves alone."""

    @property
    def name(self) -> str:
        words = ["fused" if self.preparation == "fuse" else None, self.method, "mixed" if self.in_float else None]
        return "-".join(filter(None, words))

    def mixed(self, layers: Sequence[str]) -> "Variant":
        return replace(self, in_float=tuple(layers))

    @property
    def is_calibrated(self) -> bool:
        return self.method == "static-int8"


FUSED = Variant("fuse")
FP16 = Variant("simplify", "fp16")
# Only dynamic int8 and fp16 know the fused operators. The other methods would leave all attention in float.
USUAL = (
    FUSED,
    Variant("simplify", "dynamic-int8"),
    Variant("fuse", "dynamic-int8"),
    Variant("simplify", "static-int8"),
    Variant("simplify", "int4"),
    FP16,
    Variant("fuse", "fp16"),
)


def check_can_be_made(model: ModelFiles) -> None:
    missing = [name for name in ("onnx", "onnx_ir", "sympy", "onnxruntime") if not importlib.util.find_spec(name)]
    if missing:
        extras = "cpu,variants" if "onnxruntime" in missing else "variants"
        raise UsageError(f'--variants needs {", ".join(missing)}. Run: pip install "pytest-ortperf[{extras}]"')
    if model.path.suffix.lower() == ".ort":
        raise UsageError(f"--variants can't change {model.path.name}. Name the .onnx file that it was converted from.")
    if model.size > _LARGEST_MODEL:
        raise UsageError(
            f"--variants takes models of up to {format_bytes(_LARGEST_MODEL)}, and this has "
            f"{format_bytes(model.size)}. Make the variants yourself, and name them after the model."
        )


class Workshop:
    """Makes variants of one model, in workers, several at a time. It writes only to the machine's scratch folder.

    Attributes:
        _calibration: the feeds that variants are fitted to.
        _prepared: the file that each preparation has given, or why it gave none.
    """

    def __init__(self, machine: Machine, model: ModelFiles, calibration: Sequence[Feed], timeout_s: float) -> None:
        self._machine = machine
        self._model = model
        self._calibration = calibration
        self._timeout_s = timeout_s
        self._prepared: dict[str, Path | OrtperfError] = {}
        self._feeds = self._saved(calibration)

    def make(self, variants: Sequence[Variant]) -> dict[Variant, Path | OrtperfError]:
        self._prepare([variant.preparation for variant in variants])
        made: dict[Variant, Path | OrtperfError] = {}
        requests = {}
        for variant in variants:
            source = self._prepared[variant.preparation]
            made[variant] = source
            if variant.method and isinstance(source, Path):
                folder = self._new_folder()
                target = str(folder / "model.onnx")
                in_float = list(variant.in_float)
                requests[variant] = Convert(str(folder), str(source), target, variant.method, in_float, self._feeds)
        replies = self._ask(list(requests.values()))
        for (variant, request), reply in zip(requests.items(), replies, strict=True):
            made[variant] = reply if isinstance(reply, OrtperfError) else Path(request.target)
        return made

    def _prepare(self, preparations: Sequence[str]) -> None:
        requests = []
        for preparation in dict.fromkeys(preparations):
            if preparation not in self._prepared:
                folder = self._new_folder()
                requests.append(Prepare(str(folder), str(self._model.path), str(folder / "model.onnx"), preparation))
        for request, reply in zip(requests, self._ask(requests), strict=True):
            self._prepared[request.preparation] = reply if isinstance(reply, OrtperfError) else Path(request.target)

    def with_layers_in_float(self, variant: Variant) -> list[Variant]:
        """Ever more of the layers that lose most, but never over half of all. Raises OrtperfError."""
        assert variant.method is not None
        source = str(self._prepared[variant.preparation])
        feeds = self._saved(spread(self._calibration, _FEEDS_FOR_LOSSES))
        [reply] = self._ask([FindLosses(str(self._new_folder()), source, variant.method, feeds)])
        if isinstance(reply, OrtperfError):
            raise reply
        tries = [variant.mixed(layers) for layers in _costliest(reply.by_name)]
        if not tries:
            raise OrtperfError("no few layers cause the loss")
        return tries

    def _saved(self, feeds: Sequence[Feed]) -> str:
        path = self._new_folder() / "feeds"
        workloads.save(path, feeds)
        return str(path)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._machine.scratch))

    def _ask(self, requests: Sequence[Request[R]]) -> list[R | OrtperfError]:
        """Each of a fresh worker. They hold the cores, so that no other run takes times meanwhile."""
        cores = host.usable_cores()
        at_once = max(1, min(cores, host.total_memory() // (2 * _MEMORY_PER_MODEL_BYTE * self._model.size)))
        replies: list[R | OrtperfError] = []
        with self._machine.leases.hold(cores, None, ()):
            for start in range(0, len(requests), at_once):
                replies += self._ask_at_once(requests[start : start + at_once])
        return replies

    def _ask_at_once(self, requests: Sequence[Request[R]]) -> Iterator[R | OrtperfError]:
        with contextlib.ExitStack() as stack:
            workers = []
            for request in requests:
                worker = self._machine.launcher.start(sys.executable, worker_environment(sys.executable, {}))
                stack.callback(worker.close)
                worker.send(request)
                workers.append(worker)
            for worker, request in zip(workers, requests, strict=True):
                try:
                    yield worker.receive(request, self._timeout_s, "making it")
                except WorkerError as error:
                    yield error


def _costliest(losses: Mapping[str, float]) -> list[tuple[str, ...]]:
    """A set of layers for each share of the loss, the smallest first."""
    worst_first = sorted(losses, key=losses.__getitem__, reverse=True)
    totals = list(itertools.accumulate(losses[name] for name in worst_first))
    most = len(worst_first) // 2
    counts = [min(most, 1 + sum(total < share * totals[-1] for total in totals)) for share in _SHARES_OF_THE_LOSS]
    return [tuple(worst_first[:count]) for count in dict.fromkeys(counts) if count]


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """At most so many, each from the middle of an equal stretch."""
    if len(items) <= count:
        return list(items)
    return [items[int((index + 0.5) * len(items) / count)] for index in range(count)]
