"""Work by the clock: notes waits and use, saves the core's memory, renews a token, forgets."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

import msgspec
import sqlalchemy as sa

from muster.core.api.model import Seconds
from muster.server.history.tickets import forget_unused
from muster.server.reading.turns import reader
from muster.server.scheduling.engine import Engine
from muster.server.store import tables
from muster.server.store.database import StoreUnavailable
from muster.server.tokens import Tokens

log = logging.getLogger(__name__)

MINUTE, HOUR, DAY = 60, 3600, 86400
MINUTELY_USAGE_SECONDS = 2 * DAY  # Older use is kept for each hour only.
JOBS_FORGOTTEN_AT_ONCE = 2_000  # So that starts never wait long behind a deletion.


async def keep_up(engine: Engine, tokens: Tokens) -> None:
    sampled = None
    reader.set(keep_up)
    while True:
        await asyncio.sleep(1)
        engine.decide()
        async for record in engine.slices.each(engine.recorder.waits_to_note()):
            engine.decide()
            engine.recorder.note_wait(record, engine.now())
        if (minute := int(engine.now() // MINUTE) * MINUTE) != sampled:
            sampled = minute
            _sample_usage(engine, minute)
            engine.remember()
            tokens.renew_admin_if_due()


async def forget_hourly(engine: Engine, tokens: Tokens) -> None:
    while True:
        with suppress(StoreUnavailable):
            await forget_history(engine)
        retention = engine.policy.server.retention
        tokens.forget(engine.now() - retention.history)
        try:
            await asyncio.to_thread(engine.driver.forget, engine.now() - retention.logs)
        except OSError as error:
            log.warning("Old logs could not be deleted: %s", error)
        await asyncio.sleep(max(min(HOUR, retention.history / 2, retention.logs / 2), 1))


async def forget_history(engine: Engine) -> None:
    write, now = engine.journal.write, engine.now()
    before = now - engine.policy.server.retention.history
    while await write(partial(_forget_jobs, before)):
        pass
    await write(partial(_forget_rest, before, now))
    await write(partial(forget_unused, now))
    old = tables.outputs.c.time < max(before, now - engine.policy.server.retention.logs)
    await write(lambda connection: connection.execute(tables.outputs.delete().where(old)))


def _sample_usage(engine: Engine, minute: int) -> None:
    for view in engine.scheduler.overview(engine.now()).teams:
        if view.guarantee or view.used or view.waiting_jobs:
            fields = {"time": minute, **msgspec.structs.asdict(view)}
            row = {column.name: fields[column.name] for column in tables.usage.c}
            engine.journal.put(tables.usage, (minute, view.team, view.gpu_class), row.copy)


def _forget_jobs(before: Seconds, connection: sa.Connection) -> bool:
    jobs, submissions = tables.jobs, tables.submissions
    # The newest job stays, with its submission, since the next numbers follow from theirs.
    newest = connection.scalar(sa.select(sa.func.max(jobs.c.number))) or 0
    old = sa.select(jobs.c.number, jobs.c.submission).where(jobs.c.ended < before)
    found = connection.execute(
        old.where(jobs.c.number != newest).limit(JOBS_FORGOTTEN_AT_ONCE)
    ).all()
    for column in tables.stories.c.job, tables.runs.c.job, tables.activity.c.job, jobs.c.number:
        connection.execute(sa.delete(column.table).where(column.in_([row.number for row in found])))
    theirs = {row.submission for row in found} - {None}
    for table in submissions, tables.arrays:
        unused = ~sa.exists().where(jobs.c.submission == table.c.id)
        connection.execute(table.delete().where(table.c.id.in_(theirs), unused))
    return bool(found)


def _forget_rest(before: Seconds, now: Seconds, connection: sa.Connection) -> None:
    usage, nodes = tables.usage, tables.nodes
    connection.execute(usage.delete().where(usage.c.time < before))
    detailed = usage.c.time < now - MINUTELY_USAGE_SECONDS
    connection.execute(usage.delete().where(detailed, usage.c.time % HOUR != 0))
    # Each node's last word before the cut still says how it stood at the cut.
    last = sa.select(sa.func.max(nodes.c.id)).where(nodes.c.time < before).group_by(nodes.c.name)
    outdated = nodes.c.id.not_in(last.correlate(None)) | nodes.c.node.is_(None)
    connection.execute(nodes.delete().where(nodes.c.time < before, outdated))
