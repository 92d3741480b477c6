"""A record that an earlier release wrote, in today's terms.

What can't be carried over is set to None: its feeds, or its reference times. The file isn't changed. An update replaces
the record.
"""

import hashlib
import re
from pathlib import Path

from msgspec.structs import replace

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain import changes
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.records import Lineage, MachineEntry, ModelRecord, Record
from pytest_ortperf.store.lookup import Baseline
from pytest_ortperf.targets import target

# Release 1.0 didn't record these options, so its silence doesn't mean that they were unset.
_UNRECORDED_OPTIONS = re.compile(
    r"path|file|dir|folder|librar|_lib|dump|debug|context_enable|prefix|config|table_name|stream$|device_id"
)
_CONTEXT = re.compile(r"python|numpy|threads|driver|\$.*|nvidia-.*|tensorrt.*")


def migrated(baseline: Baseline, case: Case, root: Path, compiled: ModelRecord | None = None) -> Baseline:
    """`compiled` is today's model, if it has compiled files beside it."""
    record = _record(baseline.record, case, root, compiled) if baseline.record else None
    own = _record(baseline.own, case, root, compiled) if baseline.own else None
    return replace(baseline, record=record, own=own)


def _record(record: Record, case: Case, root: Path, compiled: ModelRecord | None) -> Record:
    recipe = record.recipe
    workload = record.workload
    if workload.feeds is None:  # release 1.0 wrote it
        unrecorded = {
            key: value for key, value in target.fixed_options(case).items() if _UNRECORDED_OPTIONS.search(key.lower())
        }
        recipe = replace(recipe, options=unrecorded | recipe.options)
        # Its digest of a model left the compiled files out.
        if compiled and recipe.model and (recipe.model.file_digest or recipe.model.digest) == compiled.file_digest:
            recipe = replace(recipe, model=compiled)
    if recipe.model and workload.generator is None:
        # Its inputs followed other rules, so they can't be made again.
        workload = replace(workload, feeds=None)
    machines = [_entry(entry, case, root) for entry in record.machines]
    return replace(record, recipe=recipe, workload=workload, machines=machines, lineage=_lineage(record.lineage))


def _entry(entry: MachineEntry, case: Case, root: Path) -> MachineEntry:
    # Release 1.1 noted how a model's calls were timed, and a digest of each ignored file that code read.
    context = {key: value for key, value in entry.context.items() if _CONTEXT.fullmatch(key)}
    # Release 1.0 chose differently which values of variables to keep, and which to digest.
    for name, value in case.env.items():
        if value:
            digest = "#" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]
            if context.get(f"${name}") in (value, digest):
                context[f"${name}"] = changes.recorded_form(name, value, root)
    # Its reference workloads ran on onnxruntime, so its times can't tell a slower build from a slower machine.
    reference = entry.reference if entry.reference and entry.reference.library else None
    return replace(entry, context=context, reference=reference)


def _lineage(lineage: Lineage) -> Lineage:
    """Release 1.0 recorded what an update accepted for the latency alone."""
    if lineage.levels is not None and lineage.margins is not None:
        return lineage
    margin = lineage.ratio_high / lineage.ratio if lineage.ratio and lineage.ratio_high else 1.0
    latencies = (str(Metric.MEDIAN), str(Metric.MEAN))
    return replace(lineage, levels=dict.fromkeys(latencies, lineage.level), margins=dict.fromkeys(latencies, margin))
