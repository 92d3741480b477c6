"""The configurations that the tuner may try.

A `Candidate` is one configuration: a model file, a provider, a way to use the cores, and a value for some knobs. A knob
is an option or a variable that the tuner may set.

`Space` says which candidates there are. `make_space` builds it from the settings, and from the `Traits` of what is
tuned.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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

REFERENCE = ""
"""As a candidate's `model`, the first model that was named, or a test's code."""

# How idle threads wait for work, and how finely it is shared out. onnxruntime's authors have reported gains with these
# values. A release that lacks one of the options ignores it.
_SPIN_TIME = "session.intra_op.spin_duration_us"
_SPIN_BACKOFF = "session.intra_op.spin_backoff_max"
_OF_THE_POOL: dict[str, Values] = {
    _SPIN_TIME: (None, "1000"),
    _SPIN_BACKOFF: (None, "8"),
    "session.dynamic_block_base": (None, "4"),
}
COMMON: dict[str, Values] = {
    "opt_level": (None, "extended", "basic", "disable"),
    "spinning": (None, "false"),
    "io_binding": (None, "true"),
    **_OF_THE_POOL,
}
_HINTS = {f'{{"CPU":{{"PERFORMANCE_HINT":"{hint}"}}}}': hint for hint in ("LATENCY", "THROUGHPUT")}
"""Values of OpenVINO's load_config, each with the word that stands for it in a name."""
_PROVIDER_KNOBS: dict[str, dict[str, Values]] = {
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
    *(f"{name}.{key}" for name, knobs in _PROVIDER_KNOBS.items() for key in knobs),
}
"""The options that the tuner turns by itself."""
# onnxruntime's own values of such options.
_USUAL = {"execution_mode": "sequential", "opt_level": "all", "spinning": "true", "io_binding": "false"}

# For other providers, thread counts are searched only if the user names some.
_PROVIDERS_WITH_THREADS = ("cpu", "openvino", "dnnl", "xnnpack")
_HEAVY_OPERATORS = ("Conv", "MatMul", "Gemm", "LSTM", "GRU", "Attention", "Einsum", "Loop", "Pool")
_MOST_CURRENT = 4


class Footprint(NamedTuple):
    """What a candidate takes. Of two that tie, the one whose footprint sorts first is preferred."""

    uses_an_accelerator: bool
    cores: int
    needs_another_file: bool
    settings: int

    @property
    def hardware(self) -> tuple[bool, int]:
        return self.uses_an_accelerator, self.cores


@dataclass(frozen=True)
class Candidate:
    provider: Provider = CPU
    runtime: RuntimeSpec = CURRENT
    threads: int | None = None
    inter_threads: int | None = None
    """Set for the parallel executor only."""
    callers: int = 1
    knobs: tuple[tuple[Knob, str], ...] = ()
    model: str = REFERENCE

    def settings(self, kind: str) -> dict[str, str]:
        """Its options or its variables, by name."""
        settings = {name: value for (knob_kind, name), value in self.knobs if knob_kind == kind}
        if kind == "option" and self.inter_threads:
            settings |= {"execution_mode": "parallel", "inter_threads": str(self.inter_threads)}
        return settings

    def with_knob(self, knob: Knob, value: str | None) -> "Candidate":
        knobs = {**dict(self.knobs), knob: value}
        return replace(self, knobs=tuple(sorted((key, item) for key, item in knobs.items() if item is not None)))

    @property
    def title(self) -> str:
        """With its file, unless that is the reference."""
        return f"{self.model} with {self.name}" if self.model else self.name

    @property
    def name(self) -> str:
        """Of its settings."""
        settings = self.settings("option") | self.settings("env")
        if self.callers > 1:
            settings["callers"] = str(self.callers)
        if self.runtime.name and not self.runtime.eps:
            settings["runtime"] = self.runtime.name
        words = [f"{self._short(key)}:{_HINTS.get(value, value)}" for key, value in sorted(settings.items())]
        return "-".join([self.provider.name, f"t{self.threads or 'default'}", *words])

    def _short(self, key: str) -> str:
        return key.rpartition(".")[2] if key in _OF_THE_POOL else key.removeprefix(self.provider.name + ".")

    @property
    def runs_on(self) -> tuple[str, Provider, RuntimeSpec]:
        return self.model, self.provider, self.runtime

    @property
    def family(self) -> tuple[object, ...]:
        """Equal for candidates with the same file, provider, runtime and executor."""
        return self.runs_on, self.inter_threads is not None

    @property
    def use_of_cores(self) -> tuple[object, ...]:
        """Equal for candidates of one family that have the same intra-op threads and callers."""
        return self.family, self.threads, self.callers

    def footprint(self, cores: int) -> Footprint:
        used_cores = (self.threads or cores) * (self.inter_threads or 1) * self.callers
        counts = [count for count in (self.threads, self.inter_threads) if count is not None]
        return Footprint(self.provider.is_accelerator, used_cores, bool(self.model), len(self.knobs) + len(counts))


def ladder(most: int) -> list[int]:
    """The powers of two up to `most`, and `most` itself."""
    return sorted({most, *(2**power for power in range(most.bit_length()))})


@dataclass(frozen=True, kw_only=True)
class Space:
    """Every candidate that may be tried.

    There are too many to measure. So a search starts from `seeds`, and moves on to the `neighbours` of the best.
    """

    cores: int
    models: Mapping[str, bool] = field(default_factory=lambda: {REFERENCE: True})
    """Each with whether it keeps the limits on quality. One that doesn't is timed, and never recommended."""
    providers: Sequence[tuple[Provider, RuntimeSpec]] = ((CPU, CURRENT),)
    threads: Sequence[int | None] | None = None
    """None: any count up to `most_threads`, or else up to the cores."""
    most_threads: int | None = None
    inter_threads: Sequence[int] | None = None
    modes: Sequence[str] = ("sequential", "parallel")
    """The executors."""
    callers: Sequence[int] = (1,)
    axes: Mapping[Knob, Values] = field(default_factory=dict)
    """The user's own, and built-in ones that the user has narrowed."""
    can_bind: bool = True
    fixed_shapes: bool = True

    def knobs(self, provider: Provider) -> dict[Knob, Values]:
        knobs: dict[Knob, Values] = {("option", key): values for key, values in COMMON.items()}
        # TensorRT ignores its variables once it is given an option.
        has_tensorrt_variables = any(name.startswith("ORT_TENSORRT_") for _, name in self.axes)
        if not (provider.name == "tensorrt" and has_tensorrt_variables):
            for key, values in _PROVIDER_KNOBS.get(provider.name, {}).items():
                knobs["option", f"{provider.name}.{key}"] = values

        for (kind, name), values in self.axes.items():
            if kind == "option" and provider_of(name) not in (None, provider.name):
                continue
            if name.startswith("ORT_TENSORRT_") and provider.name != "tensorrt":
                continue
            knobs[kind, name] = values
        return knobs

    def turned_knobs(self, candidate: Candidate) -> list[Knob]:
        """Those that it sets, and that the user's flags would let it leave alone."""
        knobs = self.knobs(candidate.provider)
        return [knob for knob, _ in candidate.knobs if None in knobs.get(knob, ())]

    @property
    def _thread_ladder(self) -> list[int]:
        return ladder(self.most_threads or self.cores)

    def allows(self, candidate: Candidate) -> bool:
        """Whether the user's flags leave it as a choice. The defaults are measured even if they don't."""
        if all(provider != candidate.provider for provider, _ in self.providers):
            return False
        if self.threads is not None and candidate.threads not in self.threads:
            return False
        if candidate.callers not in self.callers:
            return False
        if not candidate.provider.is_accelerator:
            mode = "parallel" if candidate.inter_threads else "sequential"
            if mode not in self.modes or (candidate.threads or self.cores) > self._thread_ladder[-1]:
                return False

        chosen = dict(candidate.knobs)
        knobs = self.knobs(candidate.provider)
        return all(chosen.get(knob) in values for knob, values in knobs.items() if knob in self.axes)

    def applies(self, candidate: Candidate) -> bool:
        """False where a setting would do nothing, or can't work. An option that the user asked for is always tried."""
        keys = [key for key in candidate.settings("option") if ("option", key) not in self.axes]
        binds = "io_binding" in keys
        uses_a_cuda_graph = any("cuda_graph" in key for key in keys)
        has_a_pool = not candidate.provider.is_accelerator and (candidate.threads != 1 or candidate.inter_threads)

        if "spinning" in keys and not has_a_pool:
            return False
        if _OF_THE_POOL.keys() & keys and (candidate.provider != CPU or candidate.threads == 1):
            return False
        if {_SPIN_TIME, _SPIN_BACKOFF} & set(keys) and candidate.settings("option").get("spinning") == "false":
            return False
        if (binds or uses_a_cuda_graph) and (not self.can_bind or candidate.callers > 1):
            return False
        if uses_a_cuda_graph and (binds or not self.fixed_shapes):
            return False
        return candidate.callers * (candidate.threads or 1) <= max(2 * self.cores, *self.callers)

    def seeds(self) -> list[Candidate]:
        """A ladder of thread counts. The parallel executor starts where its threads just fill the cores."""
        return [candidate for candidate in self._starts() if self.applies(candidate) and self._is_a_seed(candidate)]

    def named(self) -> list[Candidate]:
        """The seeds, at every value of the knobs that the user has given values for."""
        return [
            candidate
            for candidate in self.everything()
            if self._is_a_seed(candidate) and all(knob in self.axes for knob, _ in candidate.knobs)
        ]

    def _is_a_seed(self, candidate: Candidate) -> bool:
        calls_at_once = (candidate.inter_threads or 1) * candidate.callers
        if self.threads or calls_at_once == 1:
            return True
        cores_for_each = max(1, self.cores // calls_at_once)
        filling_the_cores = max(count for count in self._thread_ladder if count <= cores_for_each)
        return candidate.threads in (None, 1, filling_the_cores)

    def _starts(self) -> Iterator[Candidate]:
        """Each file, provider, executor, thread count and number of callers, with every knob at its first value."""
        for model, (provider, runtime) in itertools.product(self.models, self.providers):
            start = Candidate(provider, runtime, model=model)
            for knob, values in self.knobs(provider).items():
                start = start.with_knob(knob, values[0])
            combinations = itertools.product(self._threads_for(provider), self._executors_for(provider), self.callers)
            for threads, inter_threads, callers in combinations:
                yield replace(start, threads=threads, inter_threads=inter_threads, callers=callers)

    def _threads_for(self, provider: Provider) -> Sequence[int | None]:
        if self.threads:
            return self.threads
        return self._thread_ladder if provider.name in _PROVIDERS_WITH_THREADS else [None]

    def _executors_for(self, provider: Provider) -> list[int | None]:
        """As values of `Candidate.inter_threads`, where None is the sequential one."""
        if provider.is_accelerator:
            return [None]
        executors: list[int | None] = []
        if "sequential" in self.modes:
            executors.append(None)
        if "parallel" in self.modes:
            executors += self.inter_threads or [count for count in ladder(self.cores) if 1 < count <= 8]
        return executors

    def neighbours(self, centre: Candidate, tried: Sequence[Candidate]) -> list[Candidate]:
        """The untried candidates that differ from it in one knob, or in the thread count."""
        knobs = self.knobs(centre.provider)
        near = [centre.with_knob(knob, value) for knob, values in knobs.items() for value in values]
        near += [replace(centre, threads=count) for count in self.threads or self._halfway_counts(centre, tried)]

        neighbours = []
        for candidate in near:
            # Fewer threads can make a knob meaningless; it is then dropped, not the candidate.
            for key in (*_OF_THE_POOL, "spinning"):
                if not self.applies(candidate) and ("option", key) not in self.axes:
                    candidate = candidate.with_knob(("option", key), None)
            if self.applies(candidate) and candidate not in tried and candidate not in neighbours:
                neighbours.append(candidate)
        return neighbours

    def _halfway_counts(self, centre: Candidate, tried: Sequence[Candidate]) -> list[int]:
        """The thread counts halfway to the nearest that were tried, below its own and above."""
        threads = centre.threads
        if not threads:
            return []
        group = (centre.family, centre.inter_threads, centre.callers)
        counts = {
            candidate.threads
            for candidate in tried
            if candidate.threads and (candidate.family, candidate.inter_threads, candidate.callers) == group
        }
        below = max((count for count in counts if count < threads), default=0)
        above = min((count for count in counts if count > threads), default=self._thread_ladder[-1] + 1)
        halfway = [(below + threads) // 2, (threads + above + 1) // 2]
        # Counts within a tenth of each other can't be told apart.
        return [count for count in halfway if below < count < above and abs(count - threads) >= threads / 10]

    def everything(self) -> Iterator[Candidate]:
        """Every combination, over the ladder of thread counts. The pool's fine knobs would make six times as many."""
        for start in self._starts():
            knobs = self.knobs(start.provider)
            knobs = {knob: values for knob, values in knobs.items() if knob[1] not in _OF_THE_POOL or knob in self.axes}
            for values in itertools.product(*knobs.values()):
                chosen = sorted((knob, value) for knob, value in zip(knobs, values, strict=True) if value is not None)
                candidate = replace(start, knobs=tuple(chosen))
                if self.applies(candidate):
                    yield candidate


# What is tuned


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
        usual = dict(_USUAL)
        if not self.takes_binding:
            del usual["io_binding"]
        return usual | dict(self.own_options)


def traits_of_a_model(graph: Graph, feed_count: int) -> Traits:
    can_bind = all(
        item.kind == "tensor"
        and item.element in ELEMENTS
        and ELEMENTS[item.element].native
        and ELEMENTS[item.element].family != "string"
        for item in graph.inputs
    )
    # The program that is handed over copies its outputs into numpy's arrays.
    can_bind &= all(ELEMENTS[item.element].native for item in graph.outputs if item.element in ELEMENTS)
    return Traits(has_branches=has_branches(graph), takes_binding=True, can_bind=can_bind, fixed_shapes=feed_count == 1)


def traits_of_code(graphs: Sequence[Graph | None], chosen: Sequence[Mapping[str, str]]) -> Traits:
    """`chosen` has the options of each session."""
    own_options = {key: value for options in chosen for key, value in options.items() if key in _USUAL}
    if any(options.get("session.intra_op.allow_spinning") == "0" for options in chosen):
        own_options["spinning"] = "false"
    may_have_branches = any(graph is None or has_branches(graph) for graph in graphs)
    return Traits(has_branches=may_have_branches, own_options=own_options)


def has_branches(graph: Graph) -> bool:
    """Whether two heavy nodes could run at once. A graph that we can't see may have any."""
    # A value's depth is the most heavy nodes on a way to it. Two such nodes of one depth don't wait for each other.
    depth_of: dict[str, int] = {}
    heavy_depths: set[int] = set()
    for node in graph.nodes:
        depth = max((depth_of.get(name, 0) for name in node.inputs), default=0)
        if any(name in node.op for name in _HEAVY_OPERATORS):
            depth += 1
            if depth in heavy_depths:
                return True
            heavy_depths.add(depth)
        depth_of |= dict.fromkeys(node.outputs, depth)
    return not heavy_depths


# From the settings to the case to start from, and the space to search


def work_options(axes: Axes) -> dict[str, str]:
    """Those that say what is timed, such as a pause. Every candidate gets them."""
    given = {name: axes.options[name].values for name in WORK_OPTIONS if name in axes.options}
    for name, values in given.items():
        if len(values) > 1:
            raise UsageError(f"{name} has several values, and a search is for one workload. Give it one with --option.")
    return {name: values[0] for name, values in given.items() if values[0] is not None}


def reference_case(settings: Settings, model: ModelRef) -> Case:
    """onnxruntime's defaults on the CPU, with whatever the project fixes that isn't ours to tune."""
    axes = settings.flag_axes.over(settings.file_axes)
    for name, choice in settings.flag_axes.dims.items():
        if len(choice.values) > 1:
            raise UsageError(f"--dim {name} has several values, and a search is for one workload. Tune each in turn.")

    options = {}
    for key, choice in axes.options.items():
        value = choice.values[0]
        if value is not None and not choice.is_axis and key not in BUILT_IN:
            options[key] = value
    set_for_the_project = {*settings.file_axes.dims, *settings.rules.shape}
    set_for_this_model = {*settings.model_names, *settings.flag_axes.dims, *settings.flag_shapes}
    return Case(
        model=model,
        threads="default",
        runtime=axes.runtime.values[0] if axes.runtime else CURRENT,
        env={name: None if choice.is_axis else choice.values[0] for name, choice in axes.env.items()},
        options=options | work_options(axes),
        dims={name: int(choice.values[0] or 0) for name, choice in axes.dims.items()},
        rules=settings.rules,
        optional_names=frozenset(set_for_the_project - set_for_this_model),
    )


def make_space(
    machine: Machine, settings: Settings, case: Case, traits: Traits, objective: str, notes: list[str]
) -> Space:
    """Adds to `notes` the providers that are left out."""
    flags = settings.flag_axes
    cores = host.usable_cores()
    if "io_binding" in flags.options and not traits.takes_binding:
        raise UsageError("io_binding can't be forced on code, which makes its own calls. Drop it.")
    threads = _flagged_threads(flags, cores)

    working = working_providers(machine, settings, case, notes)
    if traits.takes_binding and case.provider.is_accelerator:  # a model, which the CPU can't run
        working = [(provider, runtime) for provider, runtime in working if provider.is_accelerator]
    for key in flags.options:
        owner = provider_of(key)
        if owner and all(provider.name != owner for provider, _ in working):
            raise UsageError(
                f"--option {key} is for {owner}, which isn't being tuned. Drop it, or add {owner} to --eps."
            )

    modes, inter_threads = _executors(flags, traits, cores)
    if objective != "throughput":
        callers = [1]
    elif settings.rules.callers:
        callers = [settings.rules.callers]
    else:
        callers = ladder(cores)
    return Space(
        cores=cores,
        providers=working,
        threads=threads,
        inter_threads=inter_threads,
        modes=modes,
        callers=callers,
        axes=_users_axes(flags.over(settings.file_axes)) | _built_in_axes(flags, traits),
        can_bind=traits.can_bind,
        fixed_shapes=traits.fixed_shapes,
    )


def _flagged_threads(flags: Axes, cores: int) -> list[int | None] | None:
    if not flags.threads:
        return None
    threads = [count for count in dict.fromkeys(map(thread_count, flags.threads)) if (count or 1) <= cores]
    if not threads:
        raise UsageError(f"--threads asks for more than the {cores} cores that are usable here. Ask for fewer.")
    return threads


def working_providers(
    machine: Machine, settings: Settings, case: Case, notes: list[str]
) -> list[tuple[Provider, RuntimeSpec]]:
    axes = settings.flag_axes.over(settings.file_axes)
    runtimes = axes.runtime.values if axes.runtime else (CURRENT,)
    tied = settings.tied_runtimes
    named = [choice.provider for choice in settings.flag_axes.eps or ()]
    working = []
    for runtime in runtimes:
        installed = machine.availability.installed(machine.builds.get(runtime))
        for provider in named or [*installed, *filter(None, map(providers.lookup, tied))]:
            its_runtime = tied.get(provider.name, runtime)
            status = machine.availability.status(machine.builds.get(its_runtime), provider, case.options, case.env)
            if status.state == "works":
                working.append((provider, its_runtime))
            elif len(named) == 1:
                raise UsageError(f"{provider.name} was asked for, but {status.reason}.")
            else:
                notes.append(f"Left out: {status.reason}.")
    if not working:
        raise UsageError("None of the providers asked for works here. See `ortperf doctor`.")
    return list(dict.fromkeys(working))


def _executors(flags: Axes, traits: Traits, cores: int) -> tuple[list[str], list[int] | None]:
    """The execution modes to try, and the parallel executor's threads if they aren't left to the search."""
    inter_threads = None
    if "inter_threads" in flags.options:
        inter_threads = [int(count or 0) or cores for count in flags.options["inter_threads"].values]

    if "execution_mode" in flags.options:
        modes = [mode or "sequential" for mode in flags.options["execution_mode"].values]
    elif inter_threads or traits.has_branches:
        modes = ["sequential", "parallel"]
    else:
        modes = ["sequential"]

    if modes == ["parallel"] and not inter_threads and cores == 1:
        inter_threads = [2]  # the ladder of one core has no count for it
    return modes, inter_threads


def _users_axes(merged: Axes) -> dict[Knob, Values]:
    """The variables and options that the user has made axes. Each starts unset, except for the choice of a device."""
    given: dict[Knob, Values] = {("env", name): choice.values for name, choice in merged.env.items() if choice.is_axis}
    for key, choice in merged.options.items():
        if choice.is_axis and key not in (*BUILT_IN, *WORK_OPTIONS):
            given["option", key] = choice.values
    return {
        (kind, name): values if name.endswith(".device_id") else tuple(dict.fromkeys([None, *values]))
        for (kind, name), values in given.items()
    }


def _built_in_axes(flags: Axes, traits: Traits) -> dict[Knob, Values]:
    """The built-in knobs whose values differ here, because of a flag or of the code's own choice."""
    axes: dict[Knob, Values] = {}
    usual = traits.usual
    # Where code has left onnxruntime's value, going back to it is one more thing to try.
    for key in traits.own_options.keys() - flags.options.keys():
        values = (_USUAL[key], *COMMON.get(key, ()))
        axes["option", key] = (None, *(value for value in values if value not in (None, usual[key])))
    for key, choice in flags.options.items():
        if key in BUILT_IN and key not in ("execution_mode", "inter_threads"):
            axes["option", key] = tuple(None if value == usual.get(key) else value for value in choice.values)
    return axes


def ineffective_candidates(machine: Machine, settings: Settings, case: Case, space: Space) -> list[Note]:
    """Notes about the settings that would do nothing, among all that the search would try."""
    merged = settings.flag_axes.over(settings.file_axes)
    options = {key: "" for key in merged.options if key not in BUILT_IN}
    threads = "1" if space.threads and None not in space.threads else "default"
    everything = replace(case, options=options, env=dict.fromkeys(merged.env), threads=threads)
    return list(ineffective_settings(everything, machine.builds.get(case.runtime), threads_flag="--threads"))


def bounded(space: Space, most_threads: int | None, notes: list[str]) -> Space:
    """With at most so many intra-op threads, unless the user has named the counts."""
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

    runs_on = [(provider, runtime) for provider, runtime in space.providers if provider in (named or [CPU])]
    counts = [count for count in map(thread_count, file.threads or ["default"]) if (count or 1) <= space.cores]
    combinations = itertools.product(runs_on, counts, itertools.product(*options.values()))
    candidates = []
    for (provider, runtime), count, values in itertools.islice(combinations, _MOST_CURRENT):
        unusual = {key: value for key, value in zip(options, values, strict=True) if value != traits.usual.get(key)}
        is_parallel = bool(unusual.pop("execution_mode", None))
        inter_threads = int(unusual.pop("inter_threads", None) or 0) or space.cores
        candidate = Candidate(provider, runtime, count, inter_threads if is_parallel else None)
        for key, value in unusual.items():
            if provider_of(key) in (None, provider.name):
                candidate = candidate.with_knob(("option", key), value)
        candidates.append(candidate)
    return list(dict.fromkeys(candidates))
