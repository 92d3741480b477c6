"""From what a test was seen to use, to its record."""

import hashlib
import os
import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import CodeRecord, LoadedModel
from pytest_ortperf.targets.code.codebase import Codebase, is_code
from pytest_ortperf.targets.code.packages import Binary, UsedPackages
from pytest_ortperf.targets.code.runs import CodeTest
from pytest_ortperf.targets.code.sightings import Sightings
from pytest_ortperf.targets.code.survey import FileUse, Survey, likely_reads
from pytest_ortperf.targets.model.archive.archive import Archive
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.versions import building
from pytest_ortperf.versions.work_tree import Status
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES, short_name
from pytest_ortperf.worker.watch.paths import name_among_packages

_TEST_FOLDERS = {"test", "tests", "testing", "bench", "benches", "benchmark", "benchmarks", "perf"}
# pytest, git and the gate read these for themselves. They count only if the test's own Python opens them.
_TOOLS_FILES = {
    *("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg"),
    *(".gitignore", ".gitattributes", ".gitmodules"),
}


@dataclass(frozen=True, kw_only=True)
class Description:
    """Files go by their names from the top of the repository, apart from those in `code`."""

    code: CodeRecord
    packages: UsedPackages
    models_outside_git: list[ModelFiles]
    status: Status
    seen: Sightings
    use: FileUse
    opened: list[str]
    inputs: list[str]
    """The files outside git that the test needs and doesn't make. Every version gets a copy of today's."""
    made: set[str]
    """Those that it makes. Every version makes its own."""
    rewritten: set[str]
    """Tracked data that other tests have rewritten in this run, so that git doesn't say what this one reads."""
    binaries: list[Binary]
    """Those outside git that may be built from the project's sources."""
    sources: list[str]


def loaded_models(seen: Sightings, archive: Archive) -> list[ModelFiles]:
    """Without those that the test made for itself, and that are gone by now."""
    found = []
    for path in filter(os.path.isfile, seen.model_files):
        try:
            found.append(archive.reader.files(Path(path)))
        except UsageError:  # it only has a model's name, or the code decrypts it
            continue
    return found


def describe(codebase: Codebase, test: CodeTest, survey: Survey, recorded: CodeRecord | None) -> Description:
    work_tree, archive, use, seen = codebase.work_tree, codebase.models, survey.use, survey.finished.seen
    status, trees = work_tree.status(), survey.subject.trees
    test_file = survey.subject.test_file

    loaded = loaded_models(seen, archive)
    parts = {model: [trees.names_here(str(path)) for path in model.paths] for model in loaded}
    of_models = {name for own in parts.values() for names in own for name in names}
    opened = list(dict.fromkeys([test_file, *use.opened, *sorted(of_models)]))

    def is_recorded(name: str) -> bool:
        """Data that git doesn't have may be secret, so it is neither digested nor cached."""
        is_secret = posixpath.basename(name).startswith(".env") and not work_tree.is_in_git
        is_data = not (is_code(name) or name in of_models)
        is_left_out = status.ignores(name) or is_secret or (is_data and status.is_outside_git(name))
        return not is_left_out and "\n" not in name and work_tree.trees.in_today(str(work_tree.top / name)) == name

    def digests(names: Iterable[str]) -> dict[str, str]:
        kept = (name for name in sorted(set(names) - use.changed) if is_recorded(name))
        return {work_tree.from_root(name): digest for name in kept if (digest := work_tree.digest(name))}

    made = {name for name in use.made if not (work_tree.is_in_git and is_recorded(name)) or name in status.untracked}
    outside_git = [
        _in_the_work_tree(model, own[0], codebase)
        for model, own in parts.items()
        if made.isdisjoint(own[0]) and not all(any(map(is_recorded, names)) for names in own)
    ]
    inputs = [
        name
        for name in dict.fromkeys([*opened, *sorted(use.seen)])
        if not (is_recorded(name) or name in made) and os.path.isfile(work_tree.top / name)
        if not work_tree.is_a_link_within(name)
    ]
    binaries, sources = _binaries(codebase, seen, survey, [name for name in inputs if name in opened])
    files = digests([test_file, *use.read, *of_models, *sources])
    files = {
        name: one
        for name, one in files.items()
        if not any(work_tree.root / name in model.paths for model in outside_git)
    }

    natively = use.natively
    if natively is None:
        natively = likely_reads(work_tree, filter(work_tree.digest, use.read), of_models)
        natively.update(filter(None, map(work_tree.from_top, recorded.also_read if recorded else ())))
    natively = {name for name in natively - use.updated if posixpath.basename(name) not in _TOOLS_FILES}
    is_built = bool(codebase.build_command and (inputs or binaries))
    # No commit has the uncommitted edits that the command builds from.
    natively.update(filter(codebase.may_be_built_from, status.edited | status.untracked) if is_built else ())
    also_read = {name: digest for name, digest in digests(natively).items() if name not in files}

    packages = codebase.packages.used(seen, trees)
    openers = {work_tree.from_root(name): work_tree.from_root(by) for name, by in use.read.items() if by}
    code = CodeRecord(
        test=f"{work_tree.from_root(test_file)}::{test.name}",
        body=test.body,
        commit=work_tree.repository.commit("HEAD") if work_tree.is_in_git else None,
        files=files,
        also_read=also_read,
        test_files=_test_files(work_tree.from_root(test_file), [*files, *also_read], openers),
        models=[_loaded(model, archive) for model in outside_git],
        model_bytes=_model_bytes(seen, loaded),
        packages=packages.versions,
        direct_packages=sorted(packages.direct),
        imports_onnxruntime=packages.imports_onnxruntime,
        untracked=sorted(work_tree.from_root(name) for name in status.untracked.intersection(inputs, opened)),
        inputs=hashlib.sha256(os.fsencode("\0".join(sorted(inputs)))).hexdigest()[:16] if inputs else None,
        sources=codebase.digest_of_sources(status) if is_built else None,
    )
    others_wrote = status.edited if work_tree.is_in_git else set(opened)
    return Description(
        code=code,
        packages=packages,
        models_outside_git=outside_git,
        status=status,
        seen=seen,
        use=use,
        opened=opened,
        inputs=inputs,
        made=made,
        rewritten={
            name for name in others_wrote - use.changed - of_models if not is_code(name) and work_tree.was_written(name)
        },
        binaries=binaries,
        sources=sources,
    )


def _in_the_work_tree(model: ModelFiles, names: Collection[str], codebase: Codebase) -> ModelFiles:
    """The user's own file, of which a checkout had a copy."""
    paths = (codebase.work_tree.top / name for name in names if not model.path.is_relative_to(codebase.work_tree.top))
    return next((codebase.models.reader.files(path) for path in paths if path.is_file()), model)


def _binaries(codebase: Codebase, seen: Sightings, survey: Survey, opened: list[str]) -> tuple[list[Binary], list[str]]:
    """Those that the test uses, and the files that they may be built from. None if the project compiles nothing."""
    work_tree, trees = codebase.work_tree, survey.subject.trees
    modules = {name: one.name for one in seen.modules for name in trees.names_here(one.file)}
    found = [Binary(name, modules.get(name)) for name in opened if building.is_a_binary(work_tree.top / name)]
    found += codebase.packages.installed_extensions(seen)
    # mypyc and Cython may compile a Python file, beside which the binary then lies.
    beside = tuple(f"/{one.module.replace('.', '/')}.py" for one in found if one.module)
    sources = (
        [name for name in work_tree.names if building.is_a_source(name) or f"/{name}".endswith(beside)] if found else []
    )
    is_compiled = any(building.is_compiled(name) or f"/{name}".endswith(beside) for name in sources)
    return (found, sources) if is_compiled else ([], [])


def model_name(path: Path, root: Path) -> str:
    return name_among_packages(str(path)) or relative_name(path, root) or short_name(str(path))


def _loaded(model: ModelFiles, archive: Archive) -> LoadedModel:
    """A package's model has no place in the project, even if the environment's folder is inside it."""
    record = archive.describe(model)
    if name_among_packages(str(model.path)):
        record = msgspec.structs.replace(record, path=None)
    return LoadedModel(model_name(model.path, archive.root), record)


def _test_files(test_file: str, names: list[str], openers: dict[str, str]) -> list[str]:
    """The test's module, its conftests, what lies in a folder of tests, and the data that any of these opens."""

    def is_the_tests(name: str) -> bool:
        *folders, last = name.split("/")
        return name == test_file or last == "conftest.py" or not _TEST_FOLDERS.isdisjoint(folders)

    def is_its_data(name: str) -> bool:
        return not name.endswith(".py") and is_the_tests(openers.get(name, ""))

    return sorted(
        name
        for name in names
        if (is_the_tests(name) or is_its_data(name)) and not name.lower().endswith(MODEL_SUFFIXES)
    )


def _model_bytes(seen: Sightings, models: list[ModelFiles]) -> int:
    sizes = {model.digest: model.size for model in models}
    in_memory = {one.built.model_bytes for one in seen.sessions} - set(sizes.values())
    return sum(sizes.values()) + sum(in_memory)
