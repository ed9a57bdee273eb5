"""What is remembered of one job, and its form in the database."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import astuple, replace

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Past, Placement, PodGroup, Seconds
from muster.server.history import salvage
from muster.server.store import tables
from muster.server.store.columns import Damaged
from muster.server.store.database import Row

ARRAY_NUMBERS = 1_000_000_000  # Above every submission's id, and within 32 bits.


class Shared(NamedTuple):
    """What the jobs of an array have in common: a row of `arrays`, and one copy in memory."""

    id: int
    spec: JobSpec
    slurm: dict[str, Any]

    def to_row(self) -> Row:
        return {"id": self.id, "spec": spec_to_json(self.spec), "slurm": self.slurm}


@dataclass(slots=True, eq=False)
class JobRecord:
    """Its fields, up to `facts`, are columns of the `jobs` table."""

    number: int
    spec: JobSpec
    state: JobState = JobState.QUEUED
    gpus: float = 0
    array_index: int | None = None
    submission: int | None = None
    requeued: Seconds | None = None
    first_started: Seconds | None = None
    started: Seconds | None = None
    ended: Seconds | None = None
    runs: int = 0
    failures: int = 0
    waited: Seconds = 0
    saved: Seconds = 0
    placement: Placement | None = None
    tier: str | None = None
    code: str = ""
    text: str = ""
    cancelled_by: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    shared: Shared | None = None
    damage: str = ""  # Which of its cells are damaged. If any are, the job is set aside.
    unread: Row | None = None  # Those that are to be written back as they were found.
    guessed: bool = False  # Whether others could not be, so that its row is left until it ends.

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def slurm_id(self) -> int:
        """Slurm gives each job of an array a number of its own, and the last one the array's."""
        if "number" in self.facts:
            return int(self.facts["number"])
        if self.submission and (self.array_index is None or self.facts.get("last_of_array")):
            return self.submission
        return ARRAY_NUMBERS + self.number

    @property
    def waiting_since(self) -> Seconds:
        return self.requeued or self.spec.submitted

    def present_wait(self, now: Seconds, counted: Seconds) -> Seconds:
        """Return how long it has waited this time, given what the core has `counted`.

        The core's count leaves out a wait for other jobs. But for a requeued job it begins again
        with each server, so there the record knows better.
        """
        return counted if self.requeued is None else max(now - self.requeued, 0)

    def past(self, now: Seconds) -> Past:
        """What a new server's core is told. A wait that is under way keeps its seniority."""
        under_way = self.present_wait(now, counted=0) if self.state is JobState.QUEUED else 0
        return Past(self.runs, self.failures, self.waited + under_way, self.saved)

    def take_past(self, past: Past) -> None:
        self.runs, self.failures = past.runs, past.failures
        self.waited, self.saved = past.waited, past.saved

    def to_row(self) -> Row:
        return self._row() | self.unread if self.unread else self._row()

    def _row(self) -> Row:
        row = {name: getattr(self, name) for name in _FIELDS}
        row.update({name: getattr(self.spec, name) for name in _SEARCHED})
        row["placement"] = msgspec.to_builtins(self.placement)
        if (shared := self.shared) is None:
            return row | {"spec": spec_to_json(self.spec)}
        facts = dict(self.facts)
        if own := dict(facts.pop("slurm", {}).items() - shared.slurm.items()):
            facts["slurm"] = own
        spec = _plain(_given(self.spec, astuple(shared.spec))) | {"shared": shared.id}
        return row | {"spec": spec, "facts": facts}


class RecordReader:
    """Turns rows of `jobs` into records, within one transaction.

    The `spec` cell of an array's job holds only what is its own, and under `shared` the id of the
    row of `arrays` that holds the rest. That is read once, and the jobs share its objects.
    """

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._arrays: dict[int, Shared | None] = {}

    def record(self, row: Mapping[Any, Any]) -> JobRecord:
        found, damaged = row, salvage.flaws_of(row)
        if damaged:
            row = salvage.patched(found, damaged)
        record = JobRecord(**{name: row[name] for name in _FIELDS})
        record.spec, record.shared = self.spec(row["spec"]), self._shared(row["spec"])
        if record.spec is UNREADABLE:
            record.spec = salvage.spec_from_columns(row)
            damaged = damaged if "spec" in damaged else [*damaged, "array's spec"]
        if damaged:
            record.damage = " and ".join(dict.fromkeys(damaged))
            record.unread = {
                k: v for k, v in found.items() if k == "spec" or isinstance(v, Damaged)
            }
            record.guessed = bool(set(damaged) & found.keys() - record.unread.keys())
            if record.ended is not None:
                record.text += f" Its stored {record.damage} is damaged."
        record.state = JobState(row["state"])
        record.placement = row["placement"] and msgspec.convert(row["placement"], Placement)
        if slurm := record.shared and record.shared.slurm:
            own = record.facts.get("slurm")
            record.facts = record.facts | {"slurm": slurm | own if own else slurm}
        return record

    def spec(self, cell: dict[str, Any]) -> JobSpec:
        """For a query that needs no more of a job than its `spec` column."""
        if (shared := self._shared(cell)) is None:
            whole = cell and "shared" not in cell
            return msgspec.convert(cell, JobSpec) if whole else UNREADABLE
        own = msgspec.convert(_REQUIRED | cell, JobSpec)
        return replace(shared.spec, **{key: getattr(own, key) for key in cell if key != "shared"})

    def _shared(self, cell: dict[str, Any]) -> Shared | None:
        return self.array(cell["shared"]) if "shared" in cell else None

    def array(self, array: int) -> Shared | None:
        if array not in self._arrays:
            query = tables.arrays.select().where(tables.arrays.c.id == array)
            row, self._arrays[array] = self._connection.execute(query).first(), None
            if row and not any(isinstance(cell, Damaged) for cell in row):
                self._arrays[array] = Shared(array, msgspec.convert(row.spec, JobSpec), row.slurm)
        return self._arrays[array]


_FIELDS = tuple(name for name in JobRecord.__dataclass_fields__ if name in tables.jobs.c)
_SEARCHED = ("id", "name", "team", "user", "workload", "array", "submitted")
_REQUIRED: dict[str, Any] = {"id": "", "team": "", "submitted": 0, "groups": ()}
_BLANK_SPEC = astuple(JobSpec(**_REQUIRED))
_BLANK_GROUP = astuple(PodGroup())

UNREADABLE = JobSpec(id="", team="", submitted=0, groups=(PodGroup(),))
"""Stands for a spec that is damaged."""


def spec_to_json(spec: JobSpec) -> dict[str, Any]:
    """Leave out defaults, and drivers' node filters, which have no stored form."""
    return _plain(_REQUIRED | _given(spec, _BLANK_SPEC))


def whole_gpus(spec: JobSpec) -> float:
    """Return a job's GPUs as far as its request alone tells."""
    return sum(group.pods * (group.gpus + group.gpu_thousandths / 1000) for group in spec.groups)


def _given(struct: msgspec.Struct, usual: tuple[Any, ...]) -> dict[str, Any]:
    fields = zip(struct.__struct_fields__, astuple(struct), usual, strict=True)
    return {name: a for name, a, b in fields if a is not b and a != b and name != "where"}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    if "groups" in fields:
        fields["groups"] = [_given(group, _BLANK_GROUP) for group in fields["groups"]]
    plain: dict[str, Any] = msgspec.to_builtins(fields)
    return plain
