"""The recipe of a test at another version: as a baseline has it, or as a commit's own files tell."""

from collections.abc import Mapping

from msgspec.structs import replace

from pytest_ortperf.domain.changes import Recipe
from pytest_ortperf.domain.records import CodeRecord, MachineClass, Record, RuntimeRecord
from pytest_ortperf.versions import packages
from pytest_ortperf.versions.pins import Installed, Pins
from pytest_ortperf.versions.version import Version


def code_as_recorded(
    today: CodeRecord, used: Mapping[str, Installed], record: Record, machine: MachineClass, pins: Pins | None
) -> CodeRecord:
    """The record's code, without the differences from today's that are no change of the project.

    `pins` is None if no file differs.
    """
    old = record.recipe.code
    assert old is not None
    if any(runtime.platform == machine.platform for runtime in record.recipe.runtimes):
        versions = dict(old.packages)
    else:
        # Each platform has packages of its own, so only those that both have can be compared.
        versions = {name: old.packages.get(name, version) for name, version in today.packages.items()}
        if pins:  # an edit may have dropped an import, and the old code still needs that package
            versions |= {name: old.packages[name] for name in old.packages.keys() & old.direct_packages}
    # A record also has what the tests before it used, and they needn't have run today.
    versions = {
        name: version
        for name, version in versions.items()
        if name in today.packages or packages.installed_version(name) != version
    }
    # A record has only a package's version, which stays the same when its commit moves.
    for package in used.values() if pins else ():
        if pins and (address := pins.old_address(package)):
            versions[package.name] = address
    return replace(with_the_models_of(old, today, old), packages=versions)


def with_the_models_of(recorded: CodeRecord, today: CodeRecord, code: CodeRecord) -> CodeRecord:
    """Those outside git. They count as changed only if today's test loads one that the record doesn't have."""
    is_known = {loaded.model.digest for loaded in today.models} <= {loaded.model.digest for loaded in recorded.models}
    return replace(code, models=today.models if is_known else recorded.models)


def python_as_recorded(python: str, record: Record, machine: MachineClass, pins: Pins | None) -> str:
    """The Python that the old code ran on here. `python` is today's.

    That a laptop and a runner have different ones is no change. So it takes this kind of machine's own record, or an
    edit to the version that the project names.
    """
    if python in record.pythons:
        return python
    if entry := record.entry_for(machine):
        return entry.python or python
    return (pins and pins.python_instead_of(python, record.pythons)) or python


def runtime_at(today: RuntimeRecord, pins: Pins, record: Record | None = None) -> RuntimeRecord:
    """The release that another commit asks for. Raises PackageNotFound."""
    if today.build:
        return today
    recorded = [runtime.version for runtime in record.recipe.runtimes if runtime.wheel == today.wheel] if record else []
    version = pins.old_release(Installed(today.distribution, today.version), next(iter(recorded), None))
    return replace(today, version=version or today.version)


def at_a_commit(
    version: Version, pins: Pins, today: Recipe, used: Mapping[str, Installed], record: Record | None
) -> Recipe:
    """As today's, but for what that commit asks for otherwise. `record` is its baseline. Raises Unobtainable."""
    code, recorded = today.code, record.recipe.code if record else None
    assert code is not None and today.python is not None
    versions = {}
    for name, package in used.items():
        old_form = pins.old_address(package) or pins.old_release(
            package, recorded.packages.get(name) if recorded else None
        )
        if old_form or not pins.is_newly_required(name):
            versions[name] = old_form or package.version
    # Code may have tried to import what is no longer required, and gone another way without it.
    for name, ranges in pins.no_longer_required().items():
        if not (packages.installed_version(name) or packages.is_a_runtime(name)):
            newest = pins.newest_of(name, ranges)
            versions |= {name: newest} if newest else {}
    runtime = runtime_at(today.runtime, pins, record) if code.imports_onnxruntime else today.runtime
    if version.release and packages.is_a_runtime(version.release[0]):
        runtime = replace(runtime, distribution=version.release[0], version=version.release[1], build=None)
    elif version.release:
        versions[version.release[0]] = version.release[1]
    python = pins.python_instead_of(today.python, record.pythons if record else set()) or today.python
    code = replace(with_the_models_of(recorded or code, code, code), packages=versions, model_bytes=0)
    return replace(today, code=code, runtime=runtime, python=python)
