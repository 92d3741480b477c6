"""The recipe of a test at another version: as a baseline has it, or as a commit's own files tell."""

import contextlib
from collections.abc import Mapping

from msgspec.structs import replace

from pytest_ortperf.domain.changes import Recipe
from pytest_ortperf.domain.errors import CodeNotFound
from pytest_ortperf.domain.records import CodeRecord, MachineClass, Record
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.description import Description
from pytest_ortperf.versions import packages
from pytest_ortperf.versions.version import Version


def as_recorded(codebase: Codebase, today: Description, record: Record, machine_class: MachineClass) -> CodeRecord:
    """The record's code, without the differences from today's that are no change of the project."""
    work_tree, old, new = codebase.work_tree, record.recipe.code, today.code
    assert old is not None
    # Git doesn't decide what is in these, so the old code gets today's.
    not_compared = {*(new.untracked or ()), *map(work_tree.from_root, today.rewritten)}
    files, also_read = (
        {name: one for name, one in theirs.items() if name not in not_compared}
        | {name: one for name, one in ours.items() if name in not_compared}
        for theirs, ours in ((old.files, new.files), (old.also_read, new.also_read))
    )
    for path in new.all_files.keys() & (old.untracked or ()):
        if (name := work_tree.from_top(path)) and (digest := codebase.versions.first_committed(name)):
            files[path] = digest
    versions = old.packages
    if all(entry.machine_class.platform != machine_class.platform for entry in record.machines):
        # Each platform has packages of its own, so only those that both have can be compared.
        # An edit may have dropped an import, and the old code still needs that package.
        needed = () if codebase.is_as_recorded(old) else old.direct_packages
        versions = {name: old.packages[name] for name in needed if name in old.packages}
        versions |= {name: old.packages.get(name, version) for name, version in new.packages.items()}
    return replace(old, files=files, also_read=also_read, packages=versions)


def python_of(codebase: Codebase, python: str, record: Record, machine_class: MachineClass) -> str:
    """The Python that the old code ran on here. `python` is today's.

    That a laptop and a runner have different ones is no change. So it takes this kind of machine's own record, or an
    edit to the version that the project names.
    """
    if python in record.pythons:
        return python
    if entry := record.entry_for(machine_class):
        return entry.python or python
    recorded = record.recipe.code and record.recipe.code.commit
    commit = codebase.versions.base_commit() or (recorded and codebase.work_tree.repository.commit(recorded))
    with contextlib.suppress(CodeNotFound):
        then = codebase.requirements_of(codebase.versions.files_of(Version(commit=commit or None)))
        return then.python_instead_of(codebase.requirements_of({}), python) or python
    return python


def at(version: Version, codebase: Codebase, today: Description, recipe: Recipe) -> Recipe:
    """Nothing recorded what the test used there. So it is described by what today's uses. Raises Unobtainable."""
    work_tree, code, runtime = codebase.work_tree, today.code, recipe.runtime
    files = {
        name: path for name, path in codebase.files_of(version, today.status).items() if name not in today.rewritten
    }

    def digests(paths: Mapping[str, str]) -> dict[str, str]:
        names = {path: name for path in paths if (name := work_tree.from_top(path))}
        return {path: digest for path, name in names.items() if (digest := codebase.versions.digest(files, name))}

    then, now = codebase.requirements_of(files), codebase.requirements_of({})
    assert recipe.python is not None
    environments = codebase.machine.builds.environments
    python = environments.interpreter(then.python_instead_of(now, recipe.python) or recipe.python)
    installed = code.packages | (
        {runtime.distribution: runtime.version} if code.imports_onnxruntime and not runtime.build else {}
    )
    sources = then.differing_from(now) if installed else []
    pins = then.pins(sources, python), now.pins(sources, environments.interpreter(recipe.python))
    versions = packages.as_pinned(installed, *pins)
    if version.release and packages.is_a_runtime(version.release[0]):
        runtime = replace(runtime, distribution=version.release[0], version=version.release[1], build=None)
    elif version.release:
        versions[version.release[0]] = version.release[1]
    else:
        runtime = replace(runtime, version=versions.get(runtime.distribution, runtime.version))
    code = replace(
        code,
        files=digests(code.files),
        also_read=digests(code.also_read),
        packages={name: versions[name] for name in code.packages},
        sources=None if any(map(codebase.may_be_built_from, files)) else code.sources,
    )
    return replace(recipe, code=code, runtime=runtime, python=python.version)
