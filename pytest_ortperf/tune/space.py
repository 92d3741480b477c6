"""The configurations that the tuner may try."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config import providers
from pytest_ortperf.config.axes import CURRENT, Axes, RuntimeSpec
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.options import provider_of
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.changes import WORK_OPTIONS
from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import ineffective_settings
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.graph import Graph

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


# From settings and a model to the space to search and the case to start from.


_HEAVY = ("Conv", "MatMul", "Gemm", "LSTM", "GRU", "Attention", "Einsum", "Loop", "Pool")
_MOST_CURRENT = 4
# onnxruntime's own values of the options that the tuner turns.
_USUAL = {"execution_mode": "sequential", "opt_level": "all", "spinning": "true", "io_binding": "false"}


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What is being tuned, as far as it limits the search."""

    has_branches: bool
    takes_binding: bool = False
    """False for code, which makes its own calls."""
    can_bind: bool = False
    fixed_shapes: bool = False
    own_options: Mapping[str, str] = field(default_factory=dict)
    """What code has chosen for itself, of the options that the tuner turns."""

    @property
    def usual(self) -> dict[str, str]:
        """The value of each such option when the tuner leaves it alone."""
        return {key: value for key, value in _USUAL.items() if self.takes_binding or key != "io_binding"} | dict(
            self.own_options
        )


def traits_of_a_model(graph: Graph, feed_count: int) -> Traits:
    can_bind = all(
        item.kind == "tensor"
        and item.element in ELEMENTS
        and ELEMENTS[item.element].native
        and ELEMENTS[item.element].family != "string"
        for item in graph.inputs
    )
    return Traits(has_branches=has_branches(graph), takes_binding=True, can_bind=can_bind, fixed_shapes=feed_count == 1)


def traits_of_code(graphs: Sequence[Graph | None], chosen: Sequence[Mapping[str, str]]) -> Traits:
    """`chosen` has the options of each session."""
    own = {key: value for options in chosen for key, value in options.items() if key in _USUAL}
    if any(options.get("session.intra_op.allow_spinning") == "0" for options in chosen):
        own["spinning"] = "false"
    return Traits(has_branches=any(graph is None or has_branches(graph) for graph in graphs), own_options=own)


def work_options(axes: Axes) -> dict[str, str]:
    """Those that say what is timed, such as a pause. Every candidate gets them."""
    given = {name: axes.options[name].values for name in WORK_OPTIONS if name in axes.options}
    for name in (name for name, values in given.items() if len(values) > 1):
        raise UsageError(f"{name} has several values, and a search is for one workload. Give it one with --option.")
    return {name: values[0] for name, values in given.items() if values[0] is not None}


def reference_case(settings: Settings, model: ModelRef) -> Case:
    """onnxruntime's defaults on the CPU, with whatever the project fixes that isn't ours to tune."""
    axes = settings.flag_axes.over(settings.file_axes)
    for name, choice in settings.flag_axes.dims.items():
        if len(choice.values) > 1:
            raise UsageError(f"--dim {name} has several values, and a search is for one workload. Tune each in turn.")
    runtimes = axes.runtime.values if axes.runtime else (CURRENT,)
    return Case(
        model=model,
        threads="default",
        runtime=runtimes[0],
        env={name: None if choice.is_axis else choice.values[0] for name, choice in axes.env.items()},
        options={
            key: value
            for key, choice in axes.options.items()
            if not choice.is_axis and key not in BUILT_IN and (value := choice.values[0]) is not None
        }
        | work_options(axes),
        dims={name: int(choice.values[0] or 0) for name, choice in axes.dims.items()},
        rules=settings.rules,
        optional_names=frozenset(
            {*settings.file_axes.dims, *settings.rules.shape}
            - {*settings.model_names, *settings.flag_axes.dims, *settings.flag_shapes}
        ),
    )


def has_branches(graph: Graph) -> bool:
    """Whether two heavy nodes could run at once. A graph that we can't see may have any."""
    depth: dict[str, int] = {}
    heavy_at: set[int] = set()
    for node in graph.nodes:
        own = max((depth.get(name, 0) for name in node.inputs), default=0)
        if any(name in node.op for name in _HEAVY):
            own += 1
            if own in heavy_at:
                return True
            heavy_at.add(own)
        depth |= dict.fromkeys(node.outputs, own)
    return not heavy_at


def _working(machine: Machine, settings: Settings, case: Case, notes: list[str]) -> list[tuple[Provider, RuntimeSpec]]:
    axes = settings.flag_axes.over(settings.file_axes)
    tied = {name: spec for spec in settings.runtimes.values() for name in spec.eps}
    named = [choice.provider for choice in settings.flag_axes.eps or ()]
    found: dict[tuple[Provider, RuntimeSpec], None] = {}
    for spec in axes.runtime.values if axes.runtime else (CURRENT,):
        installed = machine.availability.installed(machine.builds.get(spec))
        for provider in named or [*installed, *filter(None, map(providers.lookup, tied))]:
            home = tied.get(provider.name, spec)
            status = machine.availability.status(machine.builds.get(home), provider, case.options, case.env)
            if status.state == "works":
                found[provider, home] = None
            elif named and len(named) == 1:
                raise UsageError(f"{provider.name} was asked for, but {status.reason}.")
            else:
                notes.append(f"Left out: {status.reason}.")
    if not found:
        raise UsageError("None of the providers asked for works here. See `ortperf doctor`.")
    return list(found)


def make_space(
    machine: Machine, settings: Settings, case: Case, traits: Traits, objective: str, notes: list[str]
) -> Space:
    flags, cores = settings.flag_axes, host.usable_cores()
    merged = flags.over(settings.file_axes)
    axes: dict[Knob, Values] = {("env", name): choice.values for name, choice in merged.env.items() if choice.is_axis}
    axes |= {
        ("option", key): choice.values
        for key, choice in merged.options.items()
        if choice.is_axis and key not in (*BUILT_IN, *WORK_OPTIONS)
    }
    axes = {
        knob: values if knob[1].endswith(".device_id") else tuple(dict.fromkeys([None, *values]))
        for knob, values in axes.items()
    }
    narrowed = {key: choice.values for key, choice in flags.options.items() if key in BUILT_IN}
    if "io_binding" in narrowed and not traits.takes_binding:
        raise UsageError("io_binding can't be forced on code, which makes its own calls. Drop it.")
    modes, inter = narrowed.pop("execution_mode", None), narrowed.pop("inter_threads", None)
    usual = traits.usual
    # Where code has left onnxruntime's value, going back to it is one more thing to try.
    for key in traits.own_options.keys() - flags.options.keys():
        values = (_USUAL[key], *COMMON.get(key, ()))
        axes["option", key] = (None, *(value for value in values if value not in (None, usual[key])))
    axes |= {
        ("option", key): tuple(None if value == usual.get(key) else value for value in values)
        for key, values in narrowed.items()
    }
    threads: Sequence[int | None] | None = None
    if flags.threads:
        threads = [count for count in dict.fromkeys(map(thread_count, flags.threads)) if (count or 1) <= cores]
        if not threads:
            raise UsageError(f"--threads asks for more than the {cores} cores that are usable here. Ask for fewer.")
    callers = [settings.rules.callers] if settings.rules.callers else ladder(cores)
    space = Space(
        cores=cores,
        providers=_working(machine, settings, case, notes),
        threads=threads,
        inter_threads=[int(count or 0) or cores for count in inter] if inter else None,
        modes=[mode or "sequential" for mode in modes]
        if modes
        else ["sequential", *(["parallel"] if inter or traits.has_branches else [])],
        callers=callers if objective == "throughput" else [1],
        axes=axes,
        can_bind=traits.can_bind,
        fixed_shapes=traits.fixed_shapes,
    )
    for key in flags.options:
        if (owner := option_names.provider_of(key)) and all(provider.name != owner for provider, _ in space.providers):
            raise UsageError(
                f"--option {key} is for {owner}, which isn't being tuned. Drop it, or add {owner} to --eps."
            )
    if list(space.modes) == ["parallel"] and not space.inter_threads and cores == 1:
        return replace(space, inter_threads=[2])
    return space


def ineffective_candidates(machine: Machine, settings: Settings, case: Case, space: Space) -> list[Note]:
    """Among all that the search would try."""
    merged = settings.flag_axes.over(settings.file_axes)
    options = {key: "" for key in merged.options if key not in BUILT_IN}
    threads = "1" if space.threads and None not in space.threads else "default"
    everything = replace(case, options=options, env=dict.fromkeys(merged.env), threads=threads)
    return list(ineffective_settings(everything, machine.builds.get(case.runtime), threads_flag="--threads"))


def bounded(space: Space, most_threads: int | None, notes: list[str]) -> Space:
    if most_threads is None or space.threads:
        return space
    if most_threads > space.cores:
        notes.append(f"num_threads is {most_threads}, and {space.cores} cores are usable here. The search stops there.")
    return replace(space, most_threads=min(most_threads, space.cores))


def current_candidates(settings: Settings, space: Space, traits: Traits) -> list[Candidate]:
    """What [tool.ortperf] runs today, if it sets anything that the tuner turns. The first few stand for a matrix."""
    file = settings.file_axes
    options = {key: choice.values for key, choice in file.options.items() if key in BUILT_IN}
    named = [choice.provider for choice in file.eps or ()]
    if not (file.threads or options or any(provider.is_accelerator for provider in named)):
        return []
    where = [one for one in space.providers if one[0] in (named or [providers.CPU])]
    counts = [count for count in map(thread_count, file.threads or ["default"]) if (count or 1) <= space.cores]
    found = []
    combinations = itertools.product(where, counts, itertools.product(*options.values()))
    for (provider, runtime), count, values in itertools.islice(combinations, _MOST_CURRENT):
        own = {key: value for key, value in zip(options, values, strict=True) if value != traits.usual.get(key)}
        is_parallel, inter = own.pop("execution_mode", None), int(own.pop("inter_threads", None) or 0)
        candidate = Candidate(provider, runtime, count, (inter or space.cores) if is_parallel else None)
        for key, value in own.items():
            if option_names.provider_of(key) in (None, provider.name):
                candidate = candidate.with_knob(("option", key), value)
        found.append(candidate)
    return list(dict.fromkeys(found))
