"""Writes a scenario folder that `load_scenario` reads back, with only the columns that it uses."""

from decimal import Decimal
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any

from muster.core.api.model import JobSpec, NodeSpec, PodGroup
from muster.errors import InvalidInput
from muster.formats.columns import UNIX_TIMES_FROM
from muster.formats.job_options import OPTIONS
from muster.formats.policy import dump_policy
from muster.formats.scenario import FILES, Outage, Scenario, ScenarioJob
from muster.formats.scenario_bookings import ScenarioBooking
from muster.formats.tables import write_table
from muster.formats.text import MIB, writing
from muster.formats.values import format_timestamp, member_name

_DEFAULTS = JobSpec(id="", team="", submitted=0, groups=())
_OPTIONS = [(o.column, o.field, getattr(_DEFAULTS, o.field)) for o in OPTIONS.values()]


def write_scenario(
    scenario: Scenario, folder: str | PathLike[str], *, overwrite: bool = False
) -> None:
    folder, origin, levels = Path(folder), scenario.policy.origin, scenario.policy.topology
    with writing(folder):
        present = [name for name in FILES if (folder / name).exists()]
        if present and not overwrite:
            raise InvalidInput(f"{folder}: has a {present[0]}; choose a new folder or use --force.")
        folder.mkdir(parents=True, exist_ok=True)
        for name in present:
            (folder / name).unlink()
        (folder / "policy.yaml").write_text(dump_policy(scenario.policy), encoding="utf-8")
        if origin:
            (folder / "origin.txt").write_text(f"{format_timestamp(origin)}\n", encoding="utf-8")
    nodes = (_node_row(node, levels) for node in scenario.nodes)
    write_table(folder / "nodes.csv", nodes, ["name", "gpu_class", "gpus", *levels])
    jobs = (_job_row(job, origin) for job in scenario.jobs)
    always = ["name", "team", "submit", "duration", "pods", "gpus_per_pod", "gpu_class"]
    write_table(folder / "jobs.csv", jobs, always)
    if groups := [
        {"job": job.spec.id, "name": group.name, **_pod_row(group)}
        for job in scenario.jobs
        for group in job.spec.groups[1:]
    ]:
        write_table(folder / "pod_groups.csv", groups, ["job", "pods", "gpus_per_pod"])
    if scenario.outages:
        write_outages(scenario.outages, folder)
    if spot := [
        {"offer": s.offer, "from": _cell(s.start), "machines": str(s.machines)}
        for s in scenario.spot
    ]:
        write_table(folder / "spot.csv", spot, ["offer", "from", "machines"])
    if scenario.bookings:
        always = ["name", "team", "gpu_class", "gpus", "start", "end"]
        write_table(folder / "bookings.csv", map(_booking_row, scenario.bookings), always)


def write_outages(outages: list[Outage], folder: Path) -> None:
    rows = ({"node": o.node, "start": _cell(o.start), "end": _cell(o.end)} for o in outages)
    write_table(folder / "outages.csv", rows, ["node", "start", "end"])


def _booking_row(each: ScenarioBooking) -> dict[str, str]:
    booking = each.booking
    row = {key: getattr(booking, key) for key in ("team", "gpu_class", "gpus", "start", "end")}
    row |= {"name": booking.id, "submit": each.submitted, "cancel": each.cancelled}
    return {key: _cell(value) for key, value in row.items()} | {
        "scattered": _cell(booking.scattered or None)
    }


def _node_row(node: NodeSpec, levels: tuple[str, ...]) -> dict[str, str]:
    return {
        "name": node.name,
        "gpu_class": node.gpu_class,
        "gpus": str(node.gpus),
        **dict(zip(levels, node.path, strict=False)),
        "gpu_memory": _cell(node.gpu_memory_mib),
        "cpu": _cores(node.cpu_millis),
        "memory": _size(node.memory_bytes),
        "max_pods": _cell(node.pods),
        "labels": _cell(node.labels),
    }


def _job_row(job: ScenarioJob, origin: float) -> dict[str, str]:
    spec = job.spec
    row = {
        "name": spec.id,
        "team": spec.team,
        "submit": _cell(spec.submitted),
        "duration": _cell(job.duration),
        **_pod_row(spec.groups[0]),
        "saves_every": _cell(job.saves_every),
        "scaling": "" if job.scaling == 1 else repr(job.scaling),
        "reports_saves": _cell(job.reports_saves or None),
        "recorded_wait": _cell(job.recorded_wait),
    }
    for column, field, default in _OPTIONS:
        if (value := getattr(spec, field)) != default:
            row[column] = _cell(value)
            if field in ("begin", "deadline"):
                row[column] = _moment(value, spec.submitted, origin)
            elif field == "min_gpu_memory_mib":
                row[column] = _size(value * MIB)
    return row


def _pod_row(group: PodGroup) -> dict[str, str]:
    return {
        "pods": str(group.pods),
        "gpus_per_pod": _cell(group.gpus or group.gpu_thousandths / 1000),
        "gpu_memory_per_pod": _size(group.gpu_memory_mib * MIB or None),
        "cpu_per_pod": _cores(group.cpu_millis or None),
        "memory_per_pod": _size(group.memory_bytes or None),
    }


def _moment(at: float, submitted: float, origin: float) -> str:
    """A duration from submission, unless it is so long that it would be read as a date."""
    wait = max(at - submitted, 0.0)
    return format_timestamp(origin + at) if origin and wait >= UNIX_TIMES_FROM else _cell(wait)


def _cores(millis: int | None) -> str:
    if millis is None:
        return ""
    return f"{millis}m" if 0 < millis < 1000 else f"{Decimal(millis) / 1000:f}"


def _size(size: int | None) -> str:
    if size is None:
        return ""
    for unit, scale in (("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10)):
        if size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"


def _cell(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case Enum():
            return member_name(value)
        case float():
            return repr(value).removesuffix(".0")
        case Decimal():
            return f"{value:f}"
        case dict():
            return _cell(tuple(value.items()))
        case tuple():
            return ",".join(v if isinstance(v, str) else f"{v[0]}={_cell(v[1])}" for v in value)
    return str(value)
