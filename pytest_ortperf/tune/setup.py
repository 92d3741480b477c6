"""From settings and a model to the space to search and the case to start from."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config import providers
from pytest_ortperf.config.axes import Axes
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.runtime_specs import CURRENT, RuntimeSpec
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.changes import WORK_OPTIONS
from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments import advice
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.tune.space import BUILT_IN, COMMON, Candidate, Knob, Space, Values, ladder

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


def ineffective_settings(machine: Machine, settings: Settings, case: Case, space: Space) -> list[Note]:
    """Among all that the search would try."""
    merged = settings.flag_axes.over(settings.file_axes)
    options = {key: "" for key in merged.options if key not in BUILT_IN}
    threads = "1" if space.threads and None not in space.threads else "default"
    everything = replace(case, options=options, env=dict.fromkeys(merged.env), threads=threads)
    return list(advice.ineffective_settings(everything, machine.builds.get(case.runtime)))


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
