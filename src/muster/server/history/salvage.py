"""Makes what it can of a job's damaged row, so that the job can be shown, adopted and cancelled."""

from collections.abc import Mapping
from typing import Any

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, PodGroup, Workload
from muster.server.store import tables
from muster.server.store.columns import Text
from muster.server.store.damage import flaws
from muster.server.store.database import Row

_STATES = frozenset(JobState)
_ENDED = frozenset(state for state in JobState if state.ended)


def flaws_of(row: Mapping[Any, Any]) -> list[str]:
    found, state = flaws(tables.jobs, row), row["state"]
    runs = state in _STATES and state not in _ENDED and state != JobState.QUEUED
    if state not in _STATES or (state in _ENDED) != (row["ended"] is not None):
        found.append("state")
    return found + [name for name in ("placement", "started") if runs and row[name] is None]


def patched(row: Mapping[Any, Any], damaged: list[str]) -> Row:
    """Return the row with something harmless in each damaged cell but `spec`."""
    cells = dict(row)
    for name in set(damaged) - {"spec"}:
        column = tables.jobs.c[name]
        cells[name] = None if column.nullable else {} if name == "facts" else 0
        if isinstance(column.type, Text) and not column.nullable:
            cells[name] = ""
    if "state" in damaged or "ended" in damaged:
        runs = (cells["started"] or 0) > (cells["requeued"] or 0)
        cells["state"] = "failed" if row["ended"] else "running" if runs else "queued"
        cells["ended"] = row["ended"] and (cells["ended"] or cells["submitted"])
    return cells


def spec_from_columns(row: Mapping[Any, Any]) -> JobSpec:
    """It is not interruptible and has no time limit, so that nothing stops it by mistake."""
    gpus = row["gpus"]
    part = round(gpus * 1000) if gpus < 1 else 0
    names = {name: row[name] for name in ("id", "name", "team", "user", "array", "submitted")}
    workload = next((each for each in Workload if each == row["workload"]), Workload.TRAINING)
    groups = (PodGroup(gpus=int(gpus), gpu_thousandths=part),)
    return JobSpec(**names, workload=workload, groups=groups, interruptible=False)
