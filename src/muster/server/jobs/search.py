"""Finds jobs: unended ones in memory, which works with the database away, and the rest in it."""

import glob
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from muster.core.api.lifecycle import JobState
from muster.errors import InvalidInput
from muster.formats.values import quote
from muster.server.callers import Caller
from muster.server.errors import NotFound
from muster.server.history.record import JobRecord, RecordReader
from muster.server.history.tickets import job_called
from muster.server.reading.queries import batches
from muster.server.scheduling.engine import Engine
from muster.server.store import tables
from muster.server.store.database import Row, StoreUnavailable, rows_of

jobs = tables.jobs
MOST_STARS = 3  # More could keep a search busy for long.
SCANNED_AT_ONCE = 500
SHORT_COMMAND = 10_000  # Characters. Longer ones are read one at a time.

# An array is in the first of these states that any of its jobs is in.
ARRAY_STATES = tuple(
    map(JobState, "running starting stopping queued failed cancelled rejected succeeded".split())  # noqa: SIM905
)

Found = list[JobRecord | int]
"""Unended jobs as their living records, which go on changing, and others by their numbers."""

Read = Callable[[Callable[[sa.Connection], Any]], Awaitable[Any]]

KEYS = sa.select(jobs.c.number, jobs.c.id, jobs.c.ended)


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
    """Return the latest job with this id, or else all jobs of the array with it.

    A submission or a cancellation may wait for this, so it takes no turn at the database.
    """
    whole = KEYS.where(jobs.c.array == job, jobs.c.array != "").order_by(jobs.c.number)
    return await _named(engine, job, whole, engine.journal.database.read)


async def foremost(engine: Engine, job: str) -> list[JobRecord]:
    """As `members_of`, but of an array only the unended jobs, or else one that stands for all."""
    if job not in engine.recorder.live and (members := engine.recorder.arrays.get(job)):
        return sorted(members.values(), key=attrgetter("number"))  # An edit moves a job last.
    rank = sa.case({state: n for n, state in enumerate(ARRAY_STATES)}, value=jobs.c.state)
    first = KEYS.where(jobs.c.array == job, jobs.c.array != "").order_by(rank, jobs.c.number)
    return await _named(engine, job, first.limit(1), engine.queries.fetch)


async def _named(engine: Engine, job: str, of_array: sa.Executable, read: Read) -> list[JobRecord]:
    if record := engine.recorder.live.get(job):
        return [record]
    records = []
    latest = KEYS.where(jobs.c.id == job).order_by(jobs.c.number.desc()).limit(1)
    try:
        await engine.journal.committed()
        keys = await read(lambda store: rows_of(store, latest) or rows_of(store, of_array))
        async for some in records_of(await _found(engine, keys), read):
            records += some
    except StoreUnavailable:
        if not (records := list(engine.recorder.arrays.get(job, {}).values())):
            raise
    if not records:
        named = await unended(engine, lambda record: record.spec.name == job)
        fix = (
            f"Give an id: job {named[-1].id} has that name."
            if named
            else "`muster queue --all` lists them."
        )
        raise NotFound(f"There is no job {quote(job)}. {fix}")
    return records


async def controlled(engine: Engine, job: str, caller: Caller) -> list[JobRecord]:
    """As `members_of`, for a caller who must have the right to act on them."""
    members = await members_of(engine, job)
    for record in members:
        caller.must_control(record.spec)
    return members


async def search(engine: Engine, wanted: Search) -> Found:
    if wanted.ended_too or any(state.ended for state in wanted.states):
        return await stored(engine, _statement(wanted, engine.journal.database.is_sqlite))
    matches, after = _matcher(wanted), wanted.after
    if not (wanted.newest_first or wanted.collapse):
        return [*await unended(engine, matches, after or 0, wanted.limit)]
    arrays: set[str] = set()

    def is_listed(record: JobRecord) -> bool:
        if record.spec.array in arrays or not matches(record):
            return False
        if wanted.collapse and record.spec.array:
            arrays.add(record.spec.array)
        if after is None:
            return True
        return record.number < after if wanted.newest_first else record.number > after

    if wanted.newest_first:
        return [*(await unended(engine, is_listed))[: -wanted.limit - 1 : -1]]
    return [*await unended(engine, is_listed, limit=wanted.limit)]


async def unended(
    engine: Engine, matches: Callable[[JobRecord], object], after: int = 0, limit: int | None = None
) -> list[JobRecord]:
    """Return the first that match, of those whose numbers come `after`."""
    live, found = list(engine.recorder.live.values()), list[JobRecord]()
    del live[: bisect_right(live, after, key=attrgetter("number"))]
    async for some in engine.slices.each(batches(live, SCANNED_AT_ONCE)):
        found += (record for record in some if record.ended is None and matches(record))
        if limit and len(found) >= limit:
            break
    return found[:limit]


async def stored(engine: Engine, keys: sa.Executable) -> Found:
    """Run a query of `KEYS`."""
    return await _found(engine, await engine.queries.rows(keys))


def cursor(found: Found, limit: int) -> int | None:
    """Return the `after` of the next page, if there may be one."""
    if len(found) < limit:
        return None
    return last if isinstance(last := found[-1], int) else last.number


async def records_of(found: Found, read: Read) -> AsyncIterator[list[JobRecord]]:
    for some in batches(found):
        live = [each for each in some if isinstance(each, JobRecord)]
        yield live if live == some else await read(partial(_records, some))


async def count_states(engine: Engine, records: Iterable[JobRecord]) -> Counter[JobState]:
    states = Counter[JobState]()
    async for some in engine.slices.each(batches(list(records), 4 * SCANNED_AT_ONCE)):
        states.update(map(attrgetter("state"), some))
    return states


async def array_counts(engine: Engine, arrays: set[str]) -> dict[str, Counter[JobState]]:
    counts: dict[str, Counter[JobState]] = {array: Counter() for array in arrays}
    if arrays:
        query = sa.select(jobs.c.array, jobs.c.state, sa.func.count().label("jobs"))
        query = query.where(jobs.c.array.in_(arrays)).group_by(jobs.c.array, jobs.c.state)
        with suppress(StoreUnavailable):
            for row in await engine.queries.rows(query):
                counts[row["array"]][JobState(row["state"])] = row["jobs"]
    for array, states in counts.items():
        if not states:
            states += await count_states(engine, engine.recorder.arrays.get(array, {}).values())
    return counts


async def commands_of(
    engine: Engine, records: list[JobRecord]
) -> dict[int, tuple[Sequence[str], str]]:
    """Return the command and directory of each one's submission. Of several, only the short."""
    commands: dict[int, tuple[Sequence[str], str]] = {
        record.submission: (launch.command, launch.directory)
        for record in records
        if record.submission is not None and (launch := engine.stored.launches.get(record.id))
    }
    if missing := {r.submission for r in records if r.submission is not None} - commands.keys():
        table = tables.submissions.c
        query = sa.select(table.id, table.command, table.directory).where(table.id.in_(missing))
        if len(missing) > 1:
            size = sa.func.length(table.command) + sa.func.length(table.directory)
            query = query.where(size < SHORT_COMMAND)
        for row in await engine.queries.fetch(partial(rows_of, statement=query)):
            commands[row["id"]] = (row["command"], row["directory"])
    return commands


def _matcher(wanted: Search) -> Callable[[JobRecord], bool]:
    name = _glob(wanted.name)

    def matches(record: JobRecord) -> bool:
        spec = record.spec
        return (
            (not wanted.states or record.state in wanted.states)
            and all(getattr(spec, field) == value for field, value in wanted.equal.items())
            and (not name or fnmatchcase(spec.name, name))
            and (wanted.since is None or spec.submitted >= wanted.since)
            and (wanted.until is None or spec.submitted < wanted.until)
        )

    return matches


def _glob(name: str) -> str:
    return "*".join(map(glob.escape, name.split("*")))


def _statement(wanted: Search, is_sqlite: bool) -> sa.Executable:
    conditions = [jobs.c[field] == value for field, value in wanted.equal.items()]
    if "*" in wanted.name and is_sqlite:  # Whose LIKE ignores the case of letters.
        conditions.append(jobs.c.name.op("GLOB", is_comparison=True)(_glob(wanted.name)))
    elif "*" in wanted.name:
        like = re.sub("([/%_])", r"/\1", wanted.name).replace("*", "%")
        conditions.append(jobs.c.name.like(like, escape="/"))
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
    return KEYS.where(*conditions).order_by(order).limit(wanted.limit)


async def _found(engine: Engine, keys: list[Row]) -> Found:
    found, just_ended = Found(), False
    async for key in engine.slices.each(keys):
        record = engine.recorder.live.get(key["id"])
        if record and record.number == key["number"]:
            found.append(record)
        else:
            found.append(key["number"])
            just_ended |= key["ended"] is None
    if just_ended:
        await engine.journal.committed()
    return found


def _records(found: Found, connection: sa.Connection) -> list[JobRecord]:
    """A job that is neither live nor ended is being submitted at this moment, and is left out."""
    numbers, reader = [each for each in found if isinstance(each, int)], RecordReader(connection)
    ended = jobs.select().where(jobs.c.number.in_(numbers), jobs.c.ended.is_not(None))
    read = {row["number"]: reader.record(row) for row in rows_of(connection, ended)}
    records = (read.get(each) if isinstance(each, int) else each for each in found)
    return [record for record in records if record]
