"""Notes, in words."""

from collections.abc import Iterator

from pytest_ortperf.domain import checks, notes
from pytest_ortperf.domain.checks import Check, Reason
from pytest_ortperf.domain.errors import did_you_mean
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, DECODING, Metric
from pytest_ortperf.domain.notes import Note, OutsideGit
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_change, format_ms, format_rate
from pytest_ortperf.report.causes import describe_cause
from pytest_ortperf.report.changes import describe_changes, describe_difference, listed
from pytest_ortperf.report.figures import DERIVED

_OUTSIDE_GIT = {
    OutsideGit.OUTSIDE_THE_PROJECT: "is outside the project",
    OutsideGit.NO_REPOSITORY: "isn't in a git repository",
    OutsideGit.IGNORED: "is ignored by git",
}


def describe_note(note: Note, prefix: str = "--ort-", is_updating: bool = False) -> str:
    """`prefix` is how flags start in the command that is running."""
    if isinstance(note, notes.CheckNotMade):
        return describe_not_made(note.check, note.reason, is_updating)
    text = _about_inputs(note) or _about_settings(note, prefix) or _about_the_baseline(note)
    text = text or _about_the_comparison(note, prefix) or _about_code(note) or _about_keeping_the_model(note)
    assert text, note
    return text + unless_updating(_what_an_update_does(note), is_updating)


def unless_updating(advice: str | None, is_updating: bool) -> str:
    """Advice to pass --ort-update, as a further sentence. A run that is updating doesn't get it."""
    return f" {advice}" if advice and not is_updating else ""


def _what_an_update_does(note: Note) -> str | None:
    match note:
        case notes.FormerId():
            return "--ort-update records the new one."
        case notes.BaselineBehind():
            return "To record it as it is now, add --ort-update."
        case notes.WheelNotRecorded():
            return "To record this one, add --ort-update."
        case notes.StoredForOtherValues() | notes.FasterThanStored() | notes.TimesOutdated():
            return "--ort-update records new times."
    return None


def _about_inputs(note: Note) -> str | None:
    match note:
        case notes.InputsChosen():
            return "inputs: " + "; ".join(_choices(note))
        case notes.PartFailed(label, error, on_the_old_side):
            whose = "the old model" if on_the_old_side else "the model"
            return f"Not gated: {label}, on which {whose} doesn't run. {error}"
        case notes.BranchNotReached(node_name, condition, is_then):
            node = f"the If node {node_name!r}" if node_name else f"the If on {condition!r}"
            return (
                f"The {'then' if is_then else 'else'} branch of {node} changed, and no input reached it, so it was "
                "not compared. Add real inputs that take it."
            )
        case notes.BranchesNotTraced(count, error):
            branches = "1 branch" if count == 1 else f"{count} branches"
            return f"{branches} of If nodes changed. It couldn't be seen whether an input reached them: {error}"
        case notes.TestDataUnused(error):
            return f"The test data beside the model isn't used: {error}"
        case notes.OutputsNotFinite(names):
            return (
                f"Outputs are not finite (NaN or infinity): {', '.join(names[:5])}. "
                "Such values can change the timing; real ones go in --ort-inputs."
            )
    return None


def _choices(note: notes.InputsChosen) -> list[str]:
    parts = []
    if note.source:
        parts.append(f"{counted(note.feed_count, 'feed')} from {note.source}")
        parts += [f"generated {', '.join(note.generated[:6])}"] if note.generated else []
    if note.ignored:
        parts.append(f"ignored {', '.join(note.ignored[:6])}: an initializer keeps the model's own value")
    if sizes := [f"{name}={size}" for name, size in note.sizes.items()]:
        parts.append("chose " + ", ".join(sizes[:8]) + (f" and {len(sizes) - 8} more" if len(sizes) > 8 else ""))
    if note.usual_sizes_failed:
        parts.append("the usual sizes don't run, so check these")
    if note.integers is not None:
        parts.append(f"integer inputs are {note.integers}, since others don't run")
    return parts + (list(_also_fed(note.also)) if note.also else [])


def _also_fed(also: notes.AlsoFed) -> Iterator[str]:
    if also.new_tokens:
        start = "a prompt" if also.has_prompt else "a generated cache"
        yield f"also {start} of {counted(also.prompt_tokens, 'token')}, then {counted(also.new_tokens, 'new token')}"
    if also.flags:
        yield f"a replay also runs {listed([f'({label})' if ',' in label else label for label in also.flags])}"
    if also.states:
        yield f"{listed(also.states)} fed back from each call to the next"


def _about_settings(note: Note, prefix: str) -> str | None:
    match note:
        case notes.NoOpenMp(name, runtime):
            instead = "the option spinning" if "WAIT" in name or "BLOCKTIME" in name else f"{prefix}threads"
            return f"{name} does nothing: {runtime} doesn't use OpenMP. Use {instead}."
        case notes.ThreadVariableIgnored(name):
            return f"{name} does nothing unless threads are 'default'. Use {prefix}threads."
        case notes.UnknownOption(key, runtime, known):
            return (
                f"{runtime} doesn't seem to know the option {key}, and ignores unknown ones.{did_you_mean(key, known)}"
            )
        case notes.CpuOptionIgnored(key):
            return f"{key} does nothing: the CPU provider takes no options."
        case notes.NotADecoder(option):
            return f"{option} does nothing: only a model that is a decoder with a cache has a prompt and steps."
        case notes.InterThreadsIgnored():
            return "inter_threads does nothing unless execution_mode is parallel."
    return None


def _about_the_baseline(note: Note) -> str | None:
    match note:
        case notes.FormerId(former):
            return f"Judged by the baseline of {former}, its former id."
        case notes.NamesakeGone(path):
            return (
                f"{path} had a baseline and is gone. If it has become this file, move its baseline file along "
                "with it, so that the two are compared."
            )
        case notes.NotInTheBase(ref):
            return f"{ref} has no baseline for this case, so it is judged by the branch's own."
        case notes.BaselineBehind(changes, improved):
            risk = " A later slowdown could hide in this improvement." if improved else ""
            return f"Changed since the baseline was recorded: {describe_changes(changes)}.{risk}"
        case notes.ContextChanged(found):
            others = "; ".join(describe_difference(*one) for one in found)
            return f"Also changed since it was recorded, and not replayed: {others}."
        case notes.WheelNotRecorded(runtime):
            return f"The baseline was recorded with another wheel than {runtime}, and the two were not compared."
    return None


def _about_the_comparison(note: Note, prefix: str) -> str | None:
    match note:
        case notes.SameFile():
            return "The old and the new model are the same file, byte for byte."
        case notes.OldRuntimeUsed(runtime):
            return f"The old version ran on {runtime}, as recorded, in an environment of its own."
        case notes.FellBackToStoredTimes(obstacle):
            return f"Judged by stored times, which are coarser, since {obstacle}."
        case notes.StoredForOtherValues():
            return "Nothing was compared: the times were stored for other input values."
        case notes.FasterThanStored():
            return (
                "Nothing recorded has changed: either the system is faster, or the times were recorded while the "
                "machine was busy. A later slowdown could hide in the gap."
            )
        case notes.RecordedWhileBusy(taken):
            return (
                f"Other work on this machine took {taken:.0%} of the time, so the stored times are too long and could "
                "hide a slowdown. Replays don't use them. Record them again when the machine is quiet."
            )
        case notes.OverTime(seconds, limit_s, went_on, tail):
            why = "it seemed to be slower, so it got more time" if went_on else "no fewer processes can judge it"
            calls = f" {tail} needs {CALLS_TO_GATE[tail]} calls in each process." if tail and not went_on else ""
            return f"Measuring took {seconds:.1f} s, though {prefix}max-time is {limit_s:g}: {why}.{calls}"
        case notes.TimesOutdated():
            return "The baseline's times are from release 1.0, and can't be compared with today's."
        case notes.LargeChange(metric, ratio, before, after):
            both = DERIVED * (before is None) + metric.show_both(before or after / ratio.value, after)
            change = format_change(ratio.value)
            return f"{metric} changed a lot: {both}, {change}. To gate it, add --ort-tolerance={metric}=20%."
        case notes.NodesMoved(nodes):
            return f"{describe_cause(nodes)}."
        case notes.TurnsAlone(None):
            return "The old and the new version used the device one after the other, which is less precise."
        case notes.TurnsAlone(clash):
            return (
                "The old and the new version ran one after the other, which is less precise, since one failed beside "
                f"the other ({clash}). If the test holds a fixed port or file, let it choose a free port, "
                "or use tmp_path."
            )
        case notes.MoreWork(what, before, after):
            return f"A call now does more work: its {what} went from {before:,} to {after:,}."
        case notes.JudgedByBursts():
            return (
                "Its change at the rate is worked out from its capacity and its single calls, which vary far less. "
                "The calls at the rate itself looked no slower than allowed."
            )
        case notes.FallsBehind(per_s, served_per_s):
            return (
                f"It can't keep up at {format_rate(per_s)} on this machine, and served {format_rate(served_per_s)}. "
                "Its latencies are those of a queue that was still growing."
            )
        case notes.EngineRebuilt():
            return "It seemed slower, so its TensorRT engine was built again; these are the second build's figures."
        case notes.GpuThrottled(causes):
            return f"The GPU was throttled by {' and '.join(causes)}."
        case notes.GpuShared():
            return "Another process was using the GPU."
        case notes.ProfilingFailed(error):
            return f"Profiling failed: {error}"
    return None


def _about_code(note: Note) -> str | None:
    match note:
        case notes.FilesShared(paths):
            return (
                f"The old and the new code shared today's {listed(paths)}, which git doesn't have. The old got a copy."
            )
        case notes.FilesRewritten(paths):
            return (
                f"Another test rewrote {listed(paths)} in this run, so the old code didn't get the committed version."
            )
        case notes.WroteOutside(paths):
            return f"The old version wrote to {listed(paths)}, as today's test does. The two share that."
        case notes.BinaryOutOfDate(binary, source):
            return (
                f"{binary} is older than {source}, so the new code was compared in a build of its own. Build it again."
            )
        case notes.OldPackagesUsed(versions):
            packages = listed([f"{name} {version}" for name, version in versions.items()])
            return f"The old code ran with {packages}, in an environment of its own."
        case notes.OldPackagesLeftOut(names):
            return (
                f"The old code ran without {listed(names)}. A baseline may only name a package that is "
                "installed now, or that the old commit's requirements name."
            )
        case notes.OldTestOnBoth(error):
            return f"The new test doesn't run on the old code ({error}), so the old test ran on both versions."
        case notes.NoOldTest():
            return "The old commit doesn't have this test, so today's test ran on the old code."
        case notes.NoSessionToOverride():
            return "The test built no InferenceSession in Python, so its provider, threads and options changed nothing."
        case notes.LaterCallsAreCheaper(first_ms, later_ms, skip_the_model):
            return (
                f"The first call took {format_ms(first_ms)} and later ones {format_ms(later_ms)}"
                f"{', and only the first ran a model' if skip_the_model else ''}. Only later calls are timed. "
                "If they come from a cache, empty it in benchmark.pedantic(setup=...)."
            )
        case notes.CallsKeepGrowing(early_ms, late_ms):
            return (
                f"Calls kept getting slower, from {format_ms(early_ms)} to {format_ms(late_ms)}, so the time "
                "depends on how many were made. Reset their state in benchmark.pedantic(setup=...)."
            )
        case notes.OpaqueRuntime(packages):
            return (
                f"{listed(packages)} carries its own onnxruntime, and is timed as a whole. "
                "The gate can't see inside it, or set its providers, threads and options."
            )
        case notes.CodeNotAdded(paths):
            return (
                f"git doesn't have {listed(paths)} yet. Commit that with the baseline, so that edits can be replayed."
            )
        case notes.CodeNotInGit():
            return "This project isn't in a git repository, so only this machine's cache keeps the code for a replay."
    return None


def describe_not_made(check: Check, reason: Reason, is_updating: bool = False) -> str:
    """For one check of a case that was otherwise compared."""
    match reason:
        case checks.NeedsReplay():
            why = "stored times can't show it, and only a replay can"
        case checks.NotStored():
            why = "the baseline had no figure for it" + ("" if is_updating else ". --ort-update records one")
        case checks.NotTrackedBefore():
            why = "the old version doesn't report it"
        case checks.OnlyInputsChanged():
            why = "the two versions were fed different inputs"
        case _ if check.metric in DECODING:
            why = "it needs a decoder with a cache, or a function that returns a generator. Set it for those only"
            why = "one of the two versions has no first item, or no steps, to compare" if check.is_default else why
        case _ if check.metric is Metric.FEED:
            why = "the two versions have no shapes or branches in common that could be timed apart"
        case _:
            why = "it can't be measured on this system"
    return f"The limit on {check.name or check.metric} was not checked: {why}."


def _about_keeping_the_model(note: Note) -> str | None:
    match note:
        case notes.NotCached(error):
            return f"What was recorded couldn't be cached ({error.strerror}). Set ORTPERF_CACHE to a writable folder."
        case notes.StoreOffline():
            return "The model wasn't put in the store, since the run is offline. Record it again online."
        case notes.NotInGit(OutsideGit.NOT_ADDED):
            return "This model isn't in git yet. Commit it with its baseline, or set --ort-store."
        case notes.NotInGit(why):
            return (
                f"This model {_OUTSIDE_GIT[why]}, so only this machine's cache will keep it, and other machines "
                "can't replay it. Set --ort-store, or commit it."
            )
        case notes.GitUnreadable(error):
            return f"Old versions and renames can't be looked up in this repository: {error}."
        case notes.BaselineIgnored(paths):
            return (
                f"git ignores {listed(paths)}, so CI would have no baseline. "
                "Narrow the pattern in .gitignore that matches it; `git check-ignore -v` shows which."
            )
        case notes.BaselineInLfs(paths):
            return (
                f"{listed(paths)} would go into Git LFS, where a pull request's base can't be read. "
                "Narrow the pattern in .gitattributes that matches it, as in *.onnx."
            )
        case notes.AnotherModelHere(path, digest):
            return (
                f"{path} here is not the model that was measured ({digest[:6]}). "
                "If the result is from another commit, restore the baseline from git."
            )
        case notes.NotReplayableHere(obstacle):
            return f"It can't be replayed from here: {obstacle}. Where it is built, run --ort-update with --ort-store."
    return None
