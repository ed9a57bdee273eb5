"""The route that lists the audit trail."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from muster.server import shapes
from muster.server.reading import answers
from muster.server.reading.queries import batches
from muster.server.routes import LONG, Member, Server
from muster.server.scheduling.engine import Engine
from muster.server.shapes import about
from muster.server.store import tables
from muster.server.store.database import rows_of

router = APIRouter()


class AuditQuery(shapes.Request):
    since: float = about("By default, the beginning.", default=0, ge=0, le=1e11)
    until: float = about("By default, now.", default=1e11, ge=0, le=1e11)
    team: shapes.Name = ""
    user: shapes.Name = ""
    action: shapes.Name = about("Such as `cancel`, or `quota` for all that begin so.", default="")
    limit: int = about("At most 10,000.", default=1000, ge=1, le=10_000)
    after: int = about("The `next` of the page before.", default=0, ge=0, lt=2**63)


class AuditEntry(BaseModel):
    id: int
    time: float
    user: str = about("Empty for the policy file and the clock.")
    issuers: list[str] = about("Those of the token that the user showed, first to last.")
    action: str
    subject: str
    team: str
    details: dict[str, Any]


class AuditPage(BaseModel):
    entries: list[AuditEntry]
    next: int | None = about("Pass it as `after` for the next page.")


@router.get("/audit", response_model=AuditPage, dependencies=LONG)
async def audit(server: Server, caller: Member, query: Annotated[AuditQuery, Query()]) -> Response:
    """List policy changes and interventions, oldest first. Members see their own teams'."""
    entries = tables.audit.c
    wanted = [entries.time >= query.since, entries.time < query.until, entries.id > query.after]
    wanted += [entries[key] == value for key in ("team", "user") if (value := getattr(query, key))]
    wanted.append(entries.action.startswith(query.action, autoescape=True))
    if not caller.administrator:
        wanted.append(entries.team.in_(caller.teams))
    page = sa.select(entries.id).where(*wanted).order_by(entries.id).limit(query.limit)
    ids = [row["id"] for row in await server.engine.queries.rows(page)]
    last = ids[-1] if len(ids) == query.limit else None
    return await answers.page("entries", _entries(server.engine, ids), last)


async def _entries(engine: Engine, ids: list[int]) -> AsyncIterator[tuple[int, AuditEntry]]:
    audit = tables.audit
    for some in batches(ids):
        these = audit.select().where(audit.c.id.in_(some)).order_by(audit.c.id)
        rows = await engine.queries.fetch(partial(rows_of, statement=these))
        async for row in engine.slices.each(rows):
            yield row["id"], AuditEntry(**row)
