"""Whether a case can run on this machine at all."""

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import Absent, OrtperfError, TooFewCores
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.system import host


def admit(project: Project, case: Case, owner: str, case_id: str) -> None:
    """Raises Absent for a case that is to be skipped, and another OrtperfError for one that must fail."""
    machine, settings, name = project.machine, project.settings, case.provider.name
    status = machine.availability.status(machine.builds.get(case.runtime), case.provider, case.options, case.env)
    if status.state == "absent":
        raise OrtperfError(f"{name} was asked for, but {status.reason}.") if case.required else Absent(status.reason)
    # A provider that is here only because it was found is held to its baseline, if it has one.
    if not case.named and (status.state == "broken" or project.in_ci or case.provider.is_opt_in):
        gated = project.baselines.providers_with_records(owner, case_id.removesuffix(f"{case.configuration}]"))
        if name not in gated and status.state == "broken":
            raise Absent(status.reason)
        is_left_out = gated and not (settings.update or settings.against) and project.in_ci
        if name not in gated and (is_left_out or case.provider.is_opt_in):
            raise Absent(f"{name} has no baseline, and nobody named it. Add it to eps to gate it")
    if status.state == "broken":
        raise OrtperfError(status.reason)
    if (thread_count(case.threads) or 1) > host.usable_cores():
        raise TooFewCores(f"{case.threads} threads need as many cores, and {host.usable_cores()} are usable here")
