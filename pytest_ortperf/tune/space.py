"""The configurations that the tuner may try."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_ortperf.config.options import provider_of
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.config.runtime_specs import CURRENT, RuntimeSpec

Values = tuple[str | None, ...]
"""An axis's values. The first is where the search starts, and None leaves the setting alone."""
Knob = tuple[str, str]
"""`option` or `env`, and a name."""

COMMON: dict[str, Values] = {
    "opt_level": (None, "extended", "basic", "disable"),
    "spinning": (None, "false"),
    "io_binding": (None, "true"),
}
_HINTS = {f'{{"CPU":{{"PERFORMANCE_HINT":"{hint}"}}}}': hint for hint in ("LATENCY", "THROUGHPUT")}
_OWN: dict[str, dict[str, Values]] = {
    "cuda": {
        "enable_cuda_graph": (None, "1"),
        "cudnn_conv_algo_search": (None, "HEURISTIC"),
        "prefer_nhwc": (None, "1"),
    },
    "tensorrt": {"trt_fp16_enable": (None, "True"), "trt_cuda_graph_enable": (None, "True")},
    "openvino": {"load_config": (None, *_HINTS)},
}
BUILT_IN = {
    *COMMON,
    "execution_mode",
    "inter_threads",
    *(f"{name}.{key}" for name, own in _OWN.items() for key in own),
}


@dataclass(frozen=True)
class Candidate:
    provider: Provider = CPU
    runtime: RuntimeSpec = CURRENT
    threads: int | None = None
    inter_threads: int | None = None
    """Set for the parallel executor only."""
    callers: int = 1
    knobs: tuple[tuple[Knob, str], ...] = ()

    def settings(self, kind: str) -> dict[str, str]:
        own = {name: value for (own_kind, name), value in self.knobs if own_kind == kind}
        if kind == "option" and self.inter_threads:
            own |= {"execution_mode": "parallel", "inter_threads": str(self.inter_threads)}
        return own

    def with_knob(self, knob: Knob, value: str | None) -> "Candidate":
        knobs = {**dict(self.knobs), knob: value}
        return replace(self, knobs=tuple(sorted((key, item) for key, item in knobs.items() if item is not None)))

    @property
    def name(self) -> str:
        settings = self.settings("option") | self.settings("env")
        settings |= {"callers": str(self.callers)} if self.callers > 1 else {}
        settings |= {"runtime": self.runtime.name} if self.runtime.name and not self.runtime.eps else {}
        words = [
            f"{key.removeprefix(self.provider.name + '.')}:{_HINTS.get(value, value)}"
            for key, value in sorted(settings.items())
        ]
        return "-".join([self.provider.name, f"t{self.threads or 'default'}", *words])

    @property
    def family(self) -> tuple[Provider, RuntimeSpec, bool]:
        return self.provider, self.runtime, self.inter_threads is not None

    def cost(self, cores: int) -> tuple[bool, int, int]:
        """Of two that tie, the one with less of this is preferred: a device, then cores, then settings."""
        used = (self.threads or cores) * (self.inter_threads or 1) * self.callers
        return (
            self.provider.is_accelerator,
            used,
            len(self.knobs) + (self.inter_threads is not None) + (self.threads is not None),
        )


def ladder(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


@dataclass(frozen=True, kw_only=True)
class Space:
    cores: int
    providers: Sequence[tuple[Provider, RuntimeSpec]] = ((CPU, CURRENT),)
    threads: Sequence[int | None] | None = None
    """None: any count up to `most_threads`, or else up to the cores."""
    most_threads: int | None = None
    inter_threads: Sequence[int] | None = None
    modes: Sequence[str] = ("sequential", "parallel")
    callers: Sequence[int] = (1,)
    axes: Mapping[Knob, Values] = field(default_factory=dict)
    """The user's own, and built-in ones that the user has narrowed."""
    can_bind: bool = True
    fixed_shapes: bool = True

    def knobs(self, provider: Provider) -> dict[Knob, Values]:
        own = {f"{provider.name}.{key}": values for key, values in _OWN.get(provider.name, {}).items()}
        knobs = {("option", key): values for key, values in (COMMON | own).items()}
        if any(name.startswith("ORT_TENSORRT_") for _, name in self.axes):
            # TensorRT ignores its variables once it is given an option.
            knobs = {knob: values for knob, values in knobs.items() if not knob[1].startswith("tensorrt.")}
        for (kind, name), values in self.axes.items():
            is_anothers = kind == "option" and provider_of(name) not in (None, provider.name)
            is_anothers |= name.startswith("ORT_TENSORRT_") and provider.name != "tensorrt"
            if not is_anothers:
                knobs[kind, name] = values
        return knobs

    @property
    def _counts(self) -> list[int]:
        return ladder(self.most_threads or self.cores)

    def allows(self, candidate: Candidate) -> bool:
        """Whether the user's flags leave it as a choice. The defaults are measured even if they don't."""
        own = dict(candidate.knobs)
        return (
            any(provider == candidate.provider for provider, _ in self.providers)
            and (self.threads is None or candidate.threads in self.threads)
            and (candidate.provider.is_accelerator or (candidate.threads or self.cores) <= self._counts[-1])
            and (
                candidate.provider.is_accelerator
                or ("parallel" if candidate.inter_threads else "sequential") in self.modes
            )
            and candidate.callers in self.callers
            and all(
                own.get(knob) in values for knob, values in self.knobs(candidate.provider).items() if knob in self.axes
            )
        )

    def applies(self, candidate: Candidate) -> bool:
        """False where a setting would do nothing, or can't work."""
        options = {
            key: value for key, value in candidate.settings("option").items() if ("option", key) not in self.axes
        }
        captures = any("cuda_graph" in key for key in options)
        has_pool = not candidate.provider.is_accelerator and (candidate.threads != 1 or candidate.inter_threads)
        return not (
            ("spinning" in options and not has_pool)
            or ((captures or "io_binding" in options) and (not self.can_bind or candidate.callers > 1))
            or (captures and ("io_binding" in options or not self.fixed_shapes))
            or (candidate.callers * (candidate.threads or 1) > max(2 * self.cores, *self.callers))
        )

    def _shapes(self, counts: Sequence[int]) -> Iterator[Candidate]:
        """Providers, executors and thread counts, with every knob at its start."""
        for provider, runtime in self.providers:
            start = Candidate(provider, runtime)
            for knob, values in self.knobs(provider).items():
                start = start.with_knob(knob, values[0])
            threads = self.threads or (counts if provider.name in ("cpu", "openvino", "dnnl", "xnnpack") else [None])
            inters: list[int | None] = [None] if "sequential" in self.modes or provider.is_accelerator else []
            if "parallel" in self.modes and not provider.is_accelerator:
                inters += self.inter_threads or [count for count in ladder(self.cores) if 1 < count <= 8]
            for count, inter, callers in itertools.product(threads, inters, self.callers):
                yield replace(start, threads=count, inter_threads=inter, callers=callers)

    def seeds(self) -> list[Candidate]:
        """A ladder of thread counts. The parallel executor starts where its threads just fill the cores."""
        return [
            candidate
            for candidate in self._shapes(self._counts)
            if self.applies(candidate)
            and (
                self.threads
                or (width := (candidate.inter_threads or 1) * candidate.callers) == 1
                or candidate.threads
                in (None, 1, max(rung for rung in self._counts if rung <= max(1, self.cores // width)))
            )
        ]

    def neighbours(self, centre: Candidate, tried: Sequence[Candidate]) -> list[Candidate]:
        """One knob turned, or a thread count halfway to the nearest that was tried."""
        found = [
            centre.with_knob(knob, value) for knob, values in self.knobs(centre.provider).items() for value in values
        ]
        if self.threads:
            found += [replace(centre, threads=count) for count in self.threads]
        elif own := centre.threads:
            alike = (
                other
                for other in tried
                if (other.family, other.inter_threads, other.callers)
                == (centre.family, centre.inter_threads, centre.callers)
            )
            counts = {other.threads for other in alike if other.threads}
            below = max((count for count in counts if count < own), default=0)
            above = min((count for count in counts if count > own), default=self._counts[-1] + 1)
            steps = [(below + own) // 2, (own + above + 1) // 2]
            # Counts within a tenth of each other can't be told apart.
            found += [
                replace(centre, threads=count)
                for count in steps
                if below < count < above and abs(count - own) >= own / 10
            ]
        # Fewer threads can make a knob meaningless; it is then dropped, not the candidate.
        found = [one if self.applies(one) else one.with_knob(("option", "spinning"), None) for one in found]
        return [candidate for candidate in dict.fromkeys(found) if self.applies(candidate) and candidate not in tried]

    def everything(self) -> Iterator[Candidate]:
        """Every combination, over the ladder of thread counts."""
        for shape in self._shapes(self._counts):
            knobs = self.knobs(shape.provider)
            for values in itertools.product(*knobs.values()):
                chosen = sorted((knob, value) for knob, value in zip(knobs, values, strict=True) if value is not None)
                if self.applies(candidate := replace(shape, knobs=tuple(chosen))):
                    yield candidate
