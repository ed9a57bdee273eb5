"""The columns of a scenario's tables. Each help text is its column's reference."""

from collections.abc import Callable
from datetime import UTC
from typing import NamedTuple

from muster.errors import InvalidInput
from muster.formats import values
from muster.formats.job_options import MAX_PODS, OPTIONS, count_up_to
from muster.formats.tables import Column
from muster.formats.text import MIB
from muster.formats.values import quote

MAX_GPUS_PER_NODE = 1024
UNIX_TIMES_FROM = 10**9  # September 2001, or 31 years into a simulation.


class When(NamedTuple):
    """A time as a cell gives it, before the date of time 0 is known."""

    seconds: float
    dated: bool  # Unix time, and not a duration.
    bare: bool  # A number with no unit.


def _when(text: str) -> When:
    seconds = values.parse_moment(text, zone=UTC)
    dated = values.is_timestamp(text) or seconds >= UNIX_TIMES_FROM
    return When(seconds, dated, bare=text.replace(".", "").isdecimal())


def _name(text: str) -> str:
    if not text.isprintable():
        raise InvalidInput(f"{quote(text)} has a control character in it; remove that.")
    return text


def _pods(text: str) -> int:
    if not 1 <= (pods := values.parse_count(text)) <= MAX_PODS:
        raise InvalidInput(f"{quote(text)} is out of range; a job has 1 to {MAX_PODS:,} pods.")
    return pods


def _pod_gpus(text: str) -> tuple[int, int]:
    """Whole GPUs, and thousandths of one."""
    if 0.001 <= (gpus := values.parse_number(text)) <= 0.999:
        return 0, round(gpus * 1000)
    if gpus != int(gpus):
        raise InvalidInput(
            f"{quote(text)} is neither whole GPUs nor a part of one, 0.001 to 0.999."
        )
    return values.parse_count(text), 0


def _memory(text: str) -> int:
    if 0 < (size := values.parse_bytes(text)) < MIB and text.isdigit():
        raise InvalidInput(f"{quote(text)} would be bytes; give a unit, as in {text}Gi.")
    return size


def _amount(parse: Callable[[str], object], help: str, required: bool = False) -> Column:
    return Column(parse, help, required, numeric=True)


NODE_COLUMNS = {
    "name": Column(_name, "The node's name.", required=True),
    "gpu_class": Column(_name, "The class of its GPUs; empty if it has none.", required=True),
    "gpus": _amount(
        count_up_to(MAX_GPUS_PER_NODE, "GPUs on a node"), "How many GPUs it has.", True
    ),
    "gpu_memory": _amount(values.parse_mib, "The memory of each GPU, such as 80Gi."),
    "cpu": _amount(values.parse_cpu, "Its cores. By default they are not counted."),
    "memory": _amount(_memory, "Its memory, such as 2Ti. By default it is not counted."),
    "max_pods": _amount(values.parse_count, "The most pods that it runs at once."),
    "labels": Column(values.parse_pairs, "Its labels, such as zone=a,tier=secure."),
}
LEVEL_COLUMN = Column(_name, "The node's domain at this level of the topology.", required=True)

POD_COLUMNS = {
    "pods": _amount(_pods, "How many identical pods. By default, 1."),
    "gpus_per_pod": _amount(_pod_gpus, "Whole GPUs, or a part of one such as 0.25.", True),
    "gpu_memory_per_pod": _amount(values.parse_mib, "A part of one GPU by its memory, like 10Gi."),
    "cpu_per_pod": _amount(values.parse_cpu, "Cores, such as 4 or 500m."),
    "memory_per_pod": _amount(_memory, "Memory, such as 64Gi."),
}

JOB_COLUMNS = {
    "name": Column(_name, "The job's id.", required=True),
    "team": Column(_name, "Its team.", required=True),
    "submit": _amount(_when, "When it is submitted.", required=True),
    "duration": _amount(
        values.parse_duration, "The work it needs, hidden from the scheduler.", True
    ),
    "saves_every": _amount(
        values.parse_positive_duration,
        "How often it really saves, hidden from the scheduler. By default, `checkpoint_every`.",
    ),
    "scaling": _amount(
        values.parse_fraction,
        "What a GPU that an elastic job adds is worth, as a part of one of its own. By default, 1.",
    ),
    "reports_saves": Column(values.parse_bool, "Whether it reports each checkpoint that it saves."),
    "recorded_wait": _amount(
        values.parse_duration, "How long it really waited. It is only shown beside the results."
    ),
    **POD_COLUMNS,
}

OPTION_COLUMNS = {
    option.column: Column(
        _when if option.metavar == "TIME" else option.parse,
        option.help,
        required=option.name == "gpu-class",
        numeric=option.metavar in ("DURATION", "TIME", "N", "MONEY", "SIZE"),
    )
    for option in OPTIONS.values()
}

GROUP_COLUMNS = {
    "job": Column(_name, "The job that has these pods too.", required=True),
    "name": Column(_name, "What to call the group."),
    **POD_COLUMNS,
}

OUTAGE_COLUMNS = {
    "node": Column(_name, "The node that fails, unannounced.", required=True),
    "start": _amount(_when, "When it fails.", required=True),
    "end": _amount(_when, "When it is up again.", required=True),
}

BOOKING_COLUMNS = {
    "name": Column(_name, "What jobs call it, in their `booking` column.", required=True),
    "team": Column(_name, "Its team.", required=True),
    "gpu_class": Column(_name, "The class of its GPUs.", required=True),
    "gpus": _amount(values.parse_count, "How many.", required=True),
    "start": _amount(_when, "When it begins.", required=True),
    "end": _amount(_when, "When it ends.", required=True),
    "submit": _amount(_when, "When it is asked for. By default, at time 0."),
    "cancel": _amount(_when, "When it is given up, if it is."),
    "scattered": Column(values.parse_bool, "Whether its GPUs may be on any number of nodes."),
}

SPOT_COLUMNS = {
    "offer": Column(_name, "One of the policy's `renting.offers`.", required=True),
    "from": _amount(_when, "When this row begins to hold.", required=True),
    "machines": _amount(values.parse_count, "How many spot machines can be had in all.", True),
}
