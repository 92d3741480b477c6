"""Errors whose text is the whole message for the user: the cause, then the remedy."""

from collections.abc import Iterable


class OrtperfError(Exception):
    """Shown without a traceback."""


class UsageError(OrtperfError):
    """A flag, setting or file is wrong."""


class WorkerError(OrtperfError):
    """A worker crashed or hung, or onnxruntime refused what it was given."""

    subject: object = None
    """What the worker was measuring, so that an old side's fault isn't laid on the new one."""
    was_stopped = False
    """It timed out or was killed, so it might run on another try or on another machine."""


class RunError(WorkerError):
    """The model loaded, but would not run on its inputs."""


class DeviceFull(WorkerError):
    """The accelerator ran out of memory."""

    was_stopped = True


class Absent(OrtperfError):
    """This machine lacks the provider, the device or the cores."""


class TooFewCores(Absent):
    pass


class CacheRemoved(OrtperfError):
    """What a case took from the cache was deleted while it ran."""

    def __init__(self) -> None:
        super().__init__(
            "The cache was emptied while this case was using it. Run it again. "
            "If another job cleans that folder, give this one its own ORTPERF_CACHE."
        )


class DiskFull(OrtperfError):
    def __init__(self) -> None:
        super().__init__(
            "No space left on device. Free some space in the temporary folder and in the cache, "
            "or set TMPDIR or ORTPERF_CACHE to a folder on a larger disk."
        )


class Unobtainable(OrtperfError):
    """The old side of a comparison can't be had. Each subclass is one cause, with a remedy of its own."""

    is_lasting = False
    """Whether no cache, network or longer clone could ever help. Only then may a branch's update excuse it."""


class ModelNotFound(Unobtainable):
    pass


class ModelNotInTheStore(ModelNotFound):
    """The project has a store, and neither that nor any other place holds it."""


class ModelUnreachable(ModelNotFound):
    """A place that may hold it couldn't be searched. The text says why, and what to do."""


class ModelReplaced(ModelNotFound):
    """Its address now gives another file, and no copy of the old one was kept."""

    is_lasting = True


class CodeNotFound(Unobtainable):
    pass


class NotRebuilt(Unobtainable):
    """What the old version built can't be built again."""


class BuildFailed(NotRebuilt):
    """The project has set `build`, and that command fails in the old version's clone."""

    def __init__(self, cause: str, was_stopped: bool = False) -> None:
        super().__init__(cause)
        self.is_lasting = not was_stopped


class NoWayToBuild(NotRebuilt):
    """The test uses code or a model that git doesn't hold, and nothing says what the old version's was."""

    is_lasting = True


class DataNotRebuilt(NoWayToBuild):
    """It may be secret, so no baseline can vouch for it."""


class NotKeptApart(Unobtainable):
    """The old version couldn't be given its own files, or didn't keep to them."""

    is_lasting = True

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class PythonNotFound(Unobtainable):
    is_lasting = True


class PackageNotFound(Unobtainable):
    pass


class PackageNotAllowed(PackageNotFound):
    """Nothing but the baseline names it, and a baseline isn't trusted to."""

    is_lasting = True


class PackageGone(PackageNotFound):
    """The package index answered, and has no form of it that installs here."""

    is_lasting = True


class RuntimeNotFound(Unobtainable):
    pass


class NoSuchRelease(RuntimeNotFound):
    """The package index answered, and has nothing that fits the requirement."""


class DoesNotBuild(RuntimeNotFound):
    """Its source was fetched, and building that failed."""


class NoWheelForThisPython(NoSuchRelease):
    is_lasting = True


class DifferentWork(Unobtainable):
    """The old and the new side can't be given the same work."""

    is_lasting = True


class UnusableVariable(Unobtainable):
    """A variable's old value isn't in the baseline, or may not be taken from it."""

    is_lasting = True


class OldSideFailed(Unobtainable):
    """The old side was found, and doesn't load or run."""

    is_lasting = True


class OldSideStopped(Unobtainable):
    """The old side timed out or was killed. That says nothing about whether it can run."""


def old_side_fault(error: WorkerError, what: str = "the old version doesn't run here") -> Unobtainable:
    if error.was_stopped:
        return OldSideStopped(f"the old version didn't get to its end ({error})")
    return OldSideFailed(f"{what} ({error})")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, with a leading space; empty if none is close."""
    import difflib

    by_folded = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.6)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
