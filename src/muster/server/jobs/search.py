"""Finds jobs: unended ones in memory, which works with the database away, and the rest in it."""

import glob
import heapq
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter

import sqlalchemy as sa

from muster.core.api.lifecycle import JobState
from muster.errors import InvalidInput
from muster.formats.values import quote
from muster.server.callers import Caller
from muster.server.errors import NotFound
from muster.server.history.record import JobRecord, RecordReader
from muster.server.history.tickets import job_called
from muster.server.scheduling.engine import Engine
from muster.server.store import tables
from muster.server.store.database import Row, StoreUnavailable, rows_of

jobs = tables.jobs
MOST_STARS = 3  # More could keep a regular expression busy for long.


@dataclass(frozen=True)
class Search:
    equal: dict[str, str]  # By field of JobSpec, each of which is also a column.
    name: str = ""  # In which `*` stands for any text.
    since: float | None = None  # Of submission.
    until: float | None = None
    states: frozenset[JobState] = frozenset()
    ended_too: bool = False
    collapse: bool = False  # Find only one job of each array.
    newest_first: bool = False
    after: int | None = None
    limit: int = 1000

    def __post_init__(self) -> None:
        if self.name.count("*") > MOST_STARS:
            raise InvalidInput(f"A name may have at most {MOST_STARS} of `*`.")


async def own_id(engine: Engine, name: str) -> str:
    """On Kubernetes a job may also be named by the number that Slurm's commands give it."""
    return await job_called(engine.journal, name) if engine.driver.keeps_jobs else name


async def members_of(engine: Engine, job: str) -> list[JobRecord]:
    """Return the latest job with this id, or else all jobs of the array with it."""
    if record := engine.recorder.live.get(job):
        return [record]
    latest = jobs.select().where(jobs.c.id == job).order_by(jobs.c.number.desc()).limit(1)
    whole = jobs.select().where(jobs.c.array == job, jobs.c.array != "").order_by(jobs.c.number)
    try:
        found = await records_of(engine, latest, "job") or await records_of(engine, whole, "job")
    except StoreUnavailable:
        if not (found := list(engine.recorder.arrays.get(job, {}).values())):
            raise
    if not found:
        named = [record.id for record in engine.recorder.live.values() if record.spec.name == job]
        fix = (
            f"Give an id: job {named[-1]} has that name."
            if named
            else "`muster queue --all` lists them."
        )
        raise NotFound(f"There is no job {quote(job)}. {fix}")
    return found


async def controlled(engine: Engine, job: str, caller: Caller) -> list[JobRecord]:
    """As `members_of`, for a caller who must have the right to act on them."""
    members = await members_of(engine, job)
    for record in members:
        caller.must_control(record.spec)
    return members


async def search(engine: Engine, wanted: Search) -> list[JobRecord]:
    if wanted.ended_too or any(state.ended for state in wanted.states):
        return await records_of(engine, _statement(wanted), "search")
    await engine.turnstile.enter("search")
    found: Iterable[JobRecord] = engine.recorder.live.values()
    for field, value in wanted.equal.items():
        found = [record for record in found if getattr(record.spec, field) == value]
    if wanted.name:
        pattern = "*".join(map(glob.escape, wanted.name.split("*")))
        found = [record for record in found if fnmatchcase(record.spec.name, pattern)]
    if wanted.since is not None:
        found = [record for record in found if record.spec.submitted >= wanted.since]
    if wanted.until is not None:
        found = [record for record in found if record.spec.submitted < wanted.until]
    if wanted.states:
        found = [record for record in found if record.state in wanted.states]
    if wanted.collapse:
        found = {r.spec.array or r.number: r for r in reversed(list(found))}.values()
    if (after := wanted.after) is not None:
        found = (
            r for r in found if (r.number < after if wanted.newest_first else r.number > after)
        )
    first = heapq.nlargest if wanted.newest_first else heapq.nsmallest
    return first(wanted.limit, found, key=attrgetter("number"))


async def array_counts(engine: Engine, arrays: set[str]) -> dict[str, Counter[JobState]]:
    ended: list[Row] = []
    if arrays:
        query = sa.select(jobs.c.array, jobs.c.state, sa.func.count().label("jobs"))
        query = query.where(jobs.c.array.in_(arrays)).group_by(jobs.c.array, jobs.c.state)
        with suppress(StoreUnavailable):
            ended = await _rows(engine, query)
    counts: dict[str, Counter[JobState]] = {array: Counter() for array in arrays}
    for row in ended:
        counts[row["array"]][JobState(row["state"])] = row["jobs"]
    for array, states in counts.items():
        if not states:
            states.update(job.state for job in engine.recorder.arrays.get(array, {}).values())
    return counts


async def commands_of(engine: Engine, records: list[JobRecord]) -> dict[int, tuple[list[str], str]]:
    """Return the command and directory of each one's submission."""
    commands = {
        record.submission: (list(launch.command), launch.directory)
        for record in records
        if record.submission is not None and (launch := engine.stored.launches.get(record.id))
    }
    if missing := {r.submission for r in records if r.submission is not None} - commands.keys():
        table = tables.submissions
        query = sa.select(table.c.id, table.c.command, table.c.directory)
        for row in await engine.journal.database.rows(query.where(table.c.id.in_(missing))):
            commands[row["id"]] = (row["command"], row["directory"])
    return commands


def _statement(wanted: Search) -> sa.Executable:
    conditions = [jobs.c[field] == value for field, value in wanted.equal.items()]
    if "*" in wanted.name:  # Not LIKE, which ignores the case of letters in SQLite alone.
        parts = (re.sub(r"([^\w\s])", r"\\\1", part) for part in wanted.name.split("*"))
        conditions.append(jobs.c.name.regexp_match(f"^{'.*'.join(parts)}$"))
    elif wanted.name:
        conditions.append(jobs.c.name == wanted.name)
    if wanted.since is not None:
        conditions.append(jobs.c.submitted >= wanted.since)
    if wanted.until is not None:
        conditions.append(jobs.c.submitted < wanted.until)
    if wanted.states:
        conditions.append(jobs.c.state.in_(wanted.states))
    if wanted.collapse:
        firsts = sa.select(sa.func.min(jobs.c.number)).where(jobs.c.array != "", *conditions)
        firsts = firsts.group_by(jobs.c.array).correlate(None)
        conditions.append((jobs.c.array == "") | jobs.c.number.in_(firsts))
    if (after := wanted.after) is not None:
        conditions.append(jobs.c.number < after if wanted.newest_first else jobs.c.number > after)
    order = jobs.c.number.desc() if wanted.newest_first else jobs.c.number.asc()
    return jobs.select().where(*conditions).order_by(order).limit(wanted.limit)


async def _rows(engine: Engine, statement: sa.Executable) -> list[Row]:
    await engine.journal.committed()
    return await engine.journal.database.rows(statement)


async def records_of(engine: Engine, statement: sa.Executable, lane: str) -> list[JobRecord]:
    """Unended jobs come as their living records, which go on changing."""

    def read(connection: sa.Connection) -> tuple[list[Row], dict[int, JobRecord]]:
        rows, reader = rows_of(connection, statement), RecordReader(connection)
        return rows, {row["number"]: reader.record(row) for row in rows if row["ended"] is not None}

    with engine.recorder.noting_ends() as just_ended:
        await engine.journal.committed()
        rows, ended = await engine.journal.database.read(read)
        if len(rows) > 1:
            await engine.turnstile.enter(lane)
    found = []
    for row in rows:
        record = just_ended.get(row["number"]) or engine.recorder.live.get(row["id"])
        if record is None or record.number != row["number"]:
            if row["ended"] is None:
                continue  # It is being submitted at this moment.
            record = ended[row["number"]]
        found.append(record)
    return found
