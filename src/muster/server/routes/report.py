"""The route that sums up a period."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from muster.errors import InvalidInput
from muster.formats.values import unknown
from muster.server import shapes
from muster.server.governance.report import LABEL, MONTH, OF_JOB, OF_TEAM, Figures, Survey
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.shapes import about

router = APIRouter()

USUAL_PERIOD = 30 * 86400


class ReportQuery(shapes.Request):
    since: float | None = about("By default, 30 days before `until`.", default=None, ge=0, le=1e11)
    until: float = about("By default, now.", default=1e11, ge=0, le=1e11)
    team: shapes.Name = about("Only this team and those under it.", default="")
    by: list[shapes.Name] = about(
        "team, organisation, cost_centre, workload, user, job, class, priority, month or "
        "label:KEY. May be repeated.",
        default=["team", "workload"],
        max_length=8,
    )


class Group(Figures):
    group: dict[str, str]


class Report(BaseModel):
    since: float
    until: float
    by: list[str]
    rows: list[Group]
    total: Figures


@router.get("/report", response_model=Report, dependencies=LONG)
async def report(
    server: Server, caller: Viewer, query: Annotated[ReportQuery, Query()]
) -> Response:
    """Sum up a period. Labels show only for the caller's own teams."""
    engine, now = server.engine, server.engine.now()
    by = list(dict.fromkeys(n if n.startswith(LABEL) else n.replace("-", "_") for n in query.by))
    for name in by:
        if name not in (*OF_TEAM, *OF_JOB, MONTH) and not (
            name.startswith(LABEL) and name != LABEL
        ):
            raise InvalidInput(
                unknown("grouping", name, [*OF_TEAM, *OF_JOB, MONTH, "label:project"])
            )
    until = min(query.until, now)
    since = until - USUAL_PERIOD if query.since is None else query.since
    if since >= until:
        raise InvalidInput("The period must begin in the past, and before it ends.")
    survey = Survey(engine.policy, now, since, until, tuple(by), query.team, caller.belongs_to)
    return answers.send(await engine.queries.survey(partial(_report, survey)))


def _report(survey: Survey, connection: sa.Connection) -> bytearray:
    (groups, total), by, teams = survey.read(connection), survey.by, survey.policy.teams
    rows: Iterable[Group] = (
        Group(group=dict(zip(by, key, strict=True)), **dict(row)) for key, row in groups
    )
    if survey.team not in ("", *teams) and not (rows := list(rows)):
        raise InvalidInput(unknown("team", survey.team, teams))
    return answers.whole("rows", rows, since=survey.since, until=survey.until, by=by, total=total)
