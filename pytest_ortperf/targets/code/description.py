"""From what a test was seen to use, to its record."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import CodeRecord, LoadedModel
from pytest_ortperf.targets.code.packages import UsedPackages
from pytest_ortperf.targets.code.runs import CodeTest
from pytest_ortperf.targets.code.sightings import Sightings
from pytest_ortperf.targets.code.survey import Survey, likely_reads
from pytest_ortperf.targets.code.work_tree import Ignored, WorkTree
from pytest_ortperf.targets.model.archive.archive import Archive
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES, short_name
from pytest_ortperf.worker.watch.paths import name_among_packages

_TEST_FOLDERS = {"test", "tests", "testing", "bench", "benches", "benchmark", "benchmarks", "perf"}
# pytest, git and the gate read these for themselves. They count only if the test's own Python opens them.
_TOOLS_FILES = {
    "pyproject.toml",
    "pytest.ini",
    "pytest.toml",
    "tox.ini",
    "setup.cfg",
    ".gitignore",
    ".gitattributes",
    ".gitmodules",
}


@dataclass(frozen=True)
class Description:
    code: CodeRecord
    packages: UsedPackages
    models_outside_git: list[ModelFiles]
    ignored: Ignored
    shared: dict[str, str]
    """The digest of each other file that the test uses and git ignores."""


def loaded_models(seen: Sightings, archive: Archive) -> list[ModelFiles]:
    """Without those that the test made for itself, which are gone by now."""
    found = []
    for path in filter(os.path.isfile, seen.model_files):
        try:
            found.append(archive.reader.files(Path(path)))
        except UsageError:  # it only has a model's name, or the code decrypts it
            continue
    return found


def describe(
    test: CodeTest,
    survey: Survey,
    packages: UsedPackages,
    work_tree: WorkTree,
    archive: Archive,
    recorded: Collection[str],
) -> Description:
    """`recorded` are the files that native code read when the baseline was recorded."""
    seen, ignored = survey.finished.seen, work_tree.ignored()

    def is_in_git(path: str | Path) -> bool:
        inside = work_tree.trees.in_today(str(path))
        return inside is not None and not ignored.holds(Path(inside))

    def digests(paths: Iterable[str | Path]) -> dict[str, str]:
        names = set(filter(None, map(work_tree.name_of, paths))) - set(map(work_tree.name_of, seen.written))
        kept = (name for name in sorted(names) if "__pycache__" not in name and "\n" not in name)
        return {name: digest for name in kept if (digest := work_tree.digest(name))}

    models = loaded_models(seen, archive)
    outside_git = [model for model in models if not all(map(is_in_git, model.paths))]
    used = {str(test.file), *(module.file for module in seen.modules), *seen.read}
    used |= {str(path) for model in models for path in model.paths}
    used -= {str(path) for model in outside_git for path in model.paths}
    in_git = set(filter(is_in_git, used))
    files = digests(in_git)
    reads = survey.reads
    if reads is None:
        reads = likely_reads(work_tree, (work_tree.root / name for name in files), seen.model_files)
        reads |= {work_tree.root / name for name in recorded}
    natively = digests(path for path in reads if path.name not in _TOOLS_FILES and is_in_git(path))
    also_read = {name: digest for name, digest in natively.items() if name not in files}
    test_file = work_tree.name_of(test.file) or test.file.name
    code = CodeRecord(
        test=f"{test_file}::{test.name}",
        body=test.body,
        commit=work_tree.repository.commit("HEAD") if work_tree.is_in_git else None,
        files=files,
        also_read=also_read,
        test_files=_test_files(test_file, [*files, *also_read], seen, work_tree),
        models=[_loaded(model, archive) for model in outside_git],
        model_bytes=_model_bytes(seen, models),
        packages=packages.versions,
        direct_packages=sorted(packages.direct),
        imports_onnxruntime=packages.imports_onnxruntime,
    )
    return Description(code, packages, outside_git, ignored, digests(used - in_git))


def model_name(path: Path, root: Path) -> str:
    return name_among_packages(str(path)) or relative_name(path, root) or short_name(str(path))


def _loaded(model: ModelFiles, archive: Archive) -> LoadedModel:
    """A package's model has no place in the project, even if the environment's folder is inside it."""
    record = archive.describe(model)
    if name_among_packages(str(model.path)):
        record = msgspec.structs.replace(record, path=None)
    return LoadedModel(model_name(model.path, archive.root), record)


def _test_files(test_file: str, names: list[str], seen: Sightings, work_tree: WorkTree) -> list[str]:
    """The test's module, its conftests, what lies in a folder of tests, and the data that any of these opens."""
    openers = {work_tree.name_of(path): work_tree.name_of(opener) for path, opener in seen.read.items() if opener}

    def is_the_tests(name: str) -> bool:
        path = PurePosixPath(name)
        return name == test_file or path.name == "conftest.py" or not _TEST_FOLDERS.isdisjoint(path.parts[:-1])

    def is_its_data(name: str) -> bool:
        return not name.endswith(".py") and is_the_tests(openers.get(name) or "")

    return sorted(
        name
        for name in names
        if (is_the_tests(name) or is_its_data(name)) and not name.lower().endswith(MODEL_SUFFIXES)
    )


def _model_bytes(seen: Sightings, models: list[ModelFiles]) -> int:
    sizes = {model.digest: model.size for model in models}
    in_memory = {one.built.model_bytes for one in seen.sessions} - set(sizes.values())
    return sum(sizes.values()) + sum(in_memory)
