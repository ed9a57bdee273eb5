"""The route that reads the past, for replaying it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from muster.core.api.model import Health
from muster.errors import InvalidInput
from muster.policy import Policy
from muster.server import shapes
from muster.server.history.record import UNREADABLE, RecordReader, spec_to_json
from muster.server.reading import answers
from muster.server.routes import LONG, Administrator, Server
from muster.server.scheduling.policy_source import without_secrets
from muster.server.shapes import about
from muster.server.store import tables
from muster.server.store.columns import Damaged
from muster.server.store.database import rows_of

router = APIRouter()

MAX_EXPORTED_JOBS = 250_000


class Period(shapes.Request):
    since: float = about("By default, as far back as the history goes.", default=0, ge=0, le=1e11)
    until: float = about("By default, now.", default=1e11, ge=0, le=1e11)


class ExportedJob(BaseModel):
    spec: dict[str, Any] = about("What it asked for, without what was left at its default.")
    state: str
    runs: list[tuple[float, float | None]] = about("When each was admitted, and its pods gone.")
    ended: float | None


class Export(BaseModel):
    now: float
    began: float = about("When this database began to record.")
    policy: dict[str, Any] = about("As it stood at the end of the period.")
    nodes: list[dict[str, Any]] = about("Those that existed in the period, as last seen in it.")
    outages: list[tuple[str, float, float | None]] = about("Node, start and end.")
    jobs: list[ExportedJob] = about("All that waited or ran at any time in the period.")
    bookings: list[dict[str, Any]] = about(
        "Those that stood in the period, with when each was `accepted` and, if so, `cancelled`.",
        default=[],
    )


@router.get("/export", response_model=Export, dependencies=LONG)
async def export(
    server: Server, caller: Administrator, period: Annotated[Period, Query()]
) -> Response:
    """Give all that is needed to replay a period. It holds no command or environment."""
    engine, bookings = server.engine, []
    for change in server.quota_requests.changes.values():
        if change.booking and (granted := change.steps("approve", "book")):
            booking, accepted = msgspec.structs.asdict(change.as_booking()), granted[0].time
            cancelled = next((step.time for step in change.steps("revoke", "supersede")), None)
            if accepted <= period.until and (cancelled or booking["end"]) >= period.since:
                bookings.append(booking | {"accepted": accepted, "cancelled": cancelled})
    read = partial(_export, period, engine.policy, bookings, engine.now())
    return answers.send(await engine.queries.survey(read))


def _export(
    period: Period,
    in_force: Policy,
    bookings: list[dict[str, Any]],
    now: float,
    connection: sa.Connection,
) -> bytearray:
    policies = tables.policies
    then = sa.select(policies.c.policy).where(policies.c.time <= period.until)
    policy = connection.scalar(then.order_by(policies.c.id.desc()).limit(1))
    began = connection.scalar(sa.select(sa.func.min(policies.c.time))) or now
    nodes, outages = _nodes(period, connection)
    return answers.whole(
        "jobs",
        _jobs(period, connection),
        now=now,
        began=began,
        policy=policy or without_secrets(in_force),
        nodes=nodes,
        outages=outages,
        bookings=bookings,
    )


def _jobs(period: Period, connection: sa.Connection) -> Iterator[ExportedJob]:
    jobs, runs = tables.jobs, tables.runs
    present = (jobs.c.submitted <= period.until) & (
        jobs.c.ended.is_(None) | (jobs.c.ended >= period.since)
    )
    if (connection.scalar(sa.select(sa.func.count()).where(present)) or 0) > MAX_EXPORTED_JOBS:
        raise InvalidInput(
            f"That period has over {MAX_EXPORTED_JOBS:,} jobs. Ask for a shorter one."
        )
    ran = defaultdict(list)
    theirs = sa.select(runs.c.job, runs.c.started, runs.c.ended).join(
        jobs, jobs.c.number == runs.c.job
    )
    for job, started, ended in connection.execute(theirs.where(present).order_by(runs.c.run)):
        ran[job].append((started, ended))
    listed = sa.select(jobs.c.number, jobs.c.spec, jobs.c.state, jobs.c.ended).where(present)
    whole = RecordReader(connection).spec
    return (
        ExportedJob(spec=spec_to_json(spec), state=state, runs=ran[number], ended=ended)
        for number, cell, state, ended in connection.execute(listed.order_by(jobs.c.number))
        if (spec := whole(cell)) is not UNREADABLE
    )


def _nodes(
    period: Period, connection: sa.Connection
) -> tuple[list[dict[str, Any]], list[tuple[str, float, float | None]]]:
    table = tables.nodes
    nodes: dict[str, dict[str, Any]] = {}
    down_since: dict[str, float] = {}
    outages: list[tuple[str, float, float | None]] = []
    changes = table.select().where(table.c.time <= period.until).order_by(table.c.id)
    for change in rows_of(connection, changes):
        name, time, node = change["name"], change["time"], change["node"]
        if isinstance(node, Damaged):
            continue
        if node is None and time < period.since:
            nodes.pop(name, None)
            down_since.pop(name, None)
            continue
        if node is not None:
            nodes[name] = {"name": name, **node}
        if node is None or node["health"] in (Health.DOWN, Health.SILENT):
            down_since.setdefault(name, time)
        elif name in down_since:
            outages.append((name, down_since.pop(name), time))
    outages += [(name, start, None) for name, start in down_since.items()]
    return list(nodes.values()), [o for o in outages if o[2] is None or o[2] >= period.since]
