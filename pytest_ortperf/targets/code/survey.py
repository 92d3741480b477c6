"""The first process of a code case. It shows what the test uses, and is also today's side's first run alone."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs, finish_alone
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.system.reads import Reads
from pytest_ortperf.targets.code.subject import CodeSubject, Finished
from pytest_ortperf.targets.code.work_tree import WorkTree

# Old Linux kernels allow a user 8,192 watches.
_MOST_FOLDERS = 6000


@dataclass(frozen=True)
class Survey:
    run: Run
    finished: Finished
    reads: set[Path] | None
    """The files of the work tree that any process read meanwhile. None if this system can't show that."""
    seconds: float


def take_survey(machine: Machine, subject: CodeSubject, needs: Needs, work_tree: WorkTree) -> Survey:
    folders = {path.parent for path in work_tree.files}
    machine.progress("running the test")
    # The cores come first, so that no other case's side runs while reads are noted.
    with lease(machine.leases, subject) as cores, Reads(folders if len(folders) <= _MOST_FOLDERS else ()) as reads:
        began = machine.now()
        idle_gpu = machine.gpus.read(subject.gpu) if subject.gpu else None
        with Side(machine.launcher, subject, cores) as side:
            side.start(memory=True)
            run = finish_alone(machine.gpus, side, needs, idle_gpu=idle_gpu)
        seconds = machine.now() - began
    is_complete = reads.is_complete and len(folders) <= _MOST_FOLDERS
    return Survey(run, subject.finished[0], reads.files if is_complete else None, seconds)


def likely_reads(work_tree: WorkTree, sources: Iterable[Path], models: Iterable[str]) -> set[Path]:
    """Where reads can't be seen: the files that the sources name in a string, and the settings beside a model."""
    texts = (path.read_text(errors="replace") for path in sources if path.suffix == ".py")
    named = {name for text in texts for name in re.findall(r"""["'/\\]([\w.-]+\.\w+)(?=["'])""", text)}
    beside = {os.path.dirname(model) for model in models}
    return {
        path
        for path in work_tree.files
        if path.name in named or (path.suffix == ".json" and str(path.parent) in beside)
    }
