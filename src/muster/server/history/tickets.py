"""Submissions whose jobs their submitters create in a cluster themselves, with their own rights.

A ticket is a row of `submissions` that names the Jobs to come. It gives them a number that follows
those of a single machine, and a command and a directory to show. It holds no environment.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from muster.core.api.model import Seconds
from muster.errors import MusterError
from muster.formats.arrays import parse_array
from muster.server.history.backlog import JOB_BYTES, weight
from muster.server.history.record import ARRAY_NUMBERS, JobRecord, RecordReader, Shared
from muster.server.store import tables
from muster.server.store.damage import flaws
from muster.server.store.database import Row
from muster.server.store.journal import Journal

_GOOD_FOR_SECONDS = 86400
_USED = sa.exists().where(tables.jobs.c.submission == tables.submissions.c.id)


@dataclass
class Ticket:
    number: int  # The last job of an array has this one, and the others have those before it.
    time: Seconds
    user: str
    id: str
    array: str
    facts: dict[str, Any]
    shared: Shared | None = None  # Of an array, from the first of its jobs to appear.

    @classmethod
    def of(cls, row: Row) -> "Ticket":
        return cls(row["id"], row["time"], row["user"], **row["request"])

    @cached_property
    def numbers(self) -> dict[str, int]:
        """By the id of each of its jobs."""
        ids = [f"{self.id}-{index}" for index in parse_array(self.array)[0]] if self.array else []
        return {job: n for n, job in enumerate(ids or [self.id], self.number - len(ids[1:]))}


class Tickets:
    def __init__(self) -> None:
        self._recent: dict[str, Ticket] = {}  # By id, the oldest first.
        self._unused: dict[str, int] = {}  # The weight of those for which no job has appeared.
        self._unused_of = Counter[str]()  # Their sum, by user.

    def load(self, connection: sa.Connection, now: Seconds) -> None:
        table, reader = tables.submissions, RecordReader(connection)
        shares = sa.exists().where(tables.arrays.c.id == table.c.id)
        recent = sa.select(table, _USED.label("used"), shares.label("shares")).where(
            table.c.uid == tables.NO_ACCOUNT, table.c.time > now - _GOOD_FOR_SECONDS
        )
        for row in connection.execute(recent.order_by(table.c.id)).mappings():
            if flaws(table, row):
                continue
            ticket = self.add(dict(row))
            ticket.shared = reader.array(ticket.number) if row["shares"] else None
            if row["used"]:
                self._settle(ticket)

    def check(self, row: Row, mib: float) -> None:
        """Refuse a ticket to a user who holds too many for which no job was created."""
        while self._recent:
            oldest = next(iter(self._recent.values()))
            if oldest.time > row["time"] - _GOOD_FOR_SECONDS:
                break
            self._settle(self._recent.pop(oldest.id))
        if self._unused_of[row["user"]] + _weight(row) > mib * 2**20:
            raise MusterError(
                f"{row['user']} has submitted over {mib:g} MiB of jobs that were never created in "
                "the cluster. Each counts for a day. Find out why they were not created, or raise "
                "server.limits.waiting_mib in the policy."
            )

    def add(self, row: Row) -> Ticket:
        ticket = Ticket.of(row)
        self._recent[ticket.id], self._unused[ticket.id] = ticket, _weight(row)
        self._unused_of[ticket.user] += self._unused[ticket.id]
        return ticket

    def redeem(self, record: JobRecord) -> None:
        """Give a job that has appeared in the cluster what its ticket says, if it has one."""
        ticket = self._recent.get(record.spec.array or record.id)
        if ticket and (number := ticket.numbers.get(record.id)):
            record.submission, record.facts = ticket.number, ticket.facts | {"number": number}
            record.array_index = int(record.id.rpartition("-")[2]) if ticket.array else None
            if ticket.array and not ticket.shared:
                spec = replace(record.spec, id=ticket.id)
                ticket.shared = Shared(ticket.number, spec, ticket.facts.get("slurm", {}))
            record.shared = ticket.shared
            self._settle(ticket)

    def _settle(self, ticket: Ticket) -> None:
        self._unused_of[ticket.user] -= self._unused.pop(ticket.id, 0)


def forget_unused(now: Seconds, connection: sa.Connection) -> None:
    """The newest stays, since the next numbers follow from it."""
    table = tables.submissions
    newest = connection.scalar(sa.select(sa.func.max(table.c.id))) or 0
    lapsed = table.c.uid == tables.NO_ACCOUNT, table.c.time < now - _GOOD_FOR_SECONDS
    connection.execute(table.delete().where(*lapsed, table.c.id < newest, ~_USED))


def _weight(row: Row) -> int:
    jobs = len(parse_array(array)[0]) if (array := row["request"]["array"]) else 1
    return weight((row["command"], row["directory"], row["request"])) + jobs * JOB_BYTES


async def job_called(journal: Journal, name: str) -> str:
    """The id of what Slurm's commands know as `12`, `12_3` or by `slurm_id`, or else the name."""
    if not (found := re.fullmatch("([0-9]{1,10})(?:_([0-9]{1,10}))?", name)):
        return name
    number, index, jobs, table = int(found[1]), found[2], tables.jobs, tables.submissions
    database = journal.database
    if number > ARRAY_NUMBERS and not index:
        await journal.committed()
        rows = await database.rows(
            sa.select(jobs.c.id).where(jobs.c.number == number - ARRAY_NUMBERS)
        )
        return str(rows[0]["id"]) if rows else name
    rows = await database.rows(
        table.select().where(table.c.id >= number).order_by(table.c.id).limit(1)
    )
    if not rows or rows[0]["uid"] != tables.NO_ACCOUNT or flaws(table, rows[0]):
        return name
    ticket = Ticket.of(rows[0])
    if number == ticket.number:
        return f"{ticket.id}-{index}" if index else ticket.id
    return next((job for job, n in ticket.numbers.items() if n == number and not index), name)
