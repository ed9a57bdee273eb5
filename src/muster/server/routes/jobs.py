"""Routes that show jobs."""

import asyncio
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from muster import polling
from muster.core.api.lifecycle import JobState
from muster.server import shapes
from muster.server.callers import Caller
from muster.server.history.record import JobRecord
from muster.server.jobs.presentation import advice_after, leading_job, show_explanation, show_jobs
from muster.server.jobs.search import Search, cursor, foremost, search
from muster.server.reading import answers
from muster.server.routes import LONG, JobId, Server, Viewer
from muster.server.scheduling.engine import Engine
from muster.server.shapes import about
from muster.server.store import tables

router = APIRouter(prefix="/jobs")

LONGEST_STORY = 1000  # In lines, and in runs.


class JobQuery(shapes.Request):
    all: bool = about("Include ended jobs.", default=False)
    team: str = ""
    user: str = ""
    mine: bool = about("Only the caller's.", default=False)
    name: str = about("`*` stands for any text.", default="")
    since: float | None = about("Only those submitted at this Unix time or later.", default=None)
    until: float | None = about("Only those submitted before this one.", default=None)
    array: str = ""
    state: list[JobState] = about("May be repeated.", default=[])
    collapse: bool = about("Show each array as one job, with `counts`.", default=False)
    estimates: bool = about("Add expected start times.", default=False)
    newest: bool = about("Put the newest first.", default=False)
    limit: int = about("At most 10,000.", default=1000, ge=1, le=10_000)
    after: int | None = about("The `next` of the page before.", default=None, ge=0, lt=2**63)


class StoryQuery(shapes.Request):
    estimates: bool = about("Add its expected start time.", default=True)


class WaitQuery(shapes.Request):
    timeout: float = about("Seconds, at most 60.", default=30, ge=0, le=60)
    until: Literal["ended", "started"] = "ended"


@router.get("", response_model=shapes.JobPage, dependencies=LONG)
async def list_jobs(
    server: Server, caller: Viewer, query: Annotated[JobQuery, Query()]
) -> Response:
    """List jobs, oldest first, a page at a time. A page of large jobs may hold fewer."""
    user = caller.user if query.mine else query.user
    equal = {"team": query.team, "user": user, "array": query.array}
    wanted = Search(
        equal={field: value for field, value in equal.items() if value},
        name=query.name,
        since=query.since,
        until=query.until,
        states=frozenset(query.state),
        ended_too=query.all,
        collapse=query.collapse,
        newest_first=query.newest,
        after=query.after,
        limit=query.limit,
    )
    found = await search(server.engine, wanted)
    shown = show_jobs(server.engine, found, caller, query.collapse, query.estimates)
    listed = ((record.number, job) async for record, job in shown)
    return await answers.page("jobs", listed, cursor(found, query.limit))


@router.get("/{job}")
async def get_job(server: Server, caller: Viewer, job: JobId) -> shapes.Job:
    """Show a job, or an array as one job."""
    return await _show(server.engine, job, leading_job(await foremost(server.engine, job)), caller)


@router.get("/{job}/why")
async def why(server: Server, caller: Viewer, job: JobId) -> shapes.Why:
    """Say why a job waits, runs or ended. For an array, its first waiting job answers."""
    engine = server.engine
    members = await foremost(engine, job)
    engine.decide()
    record = next((r for r in members if r.state is JobState.QUEUED), None) or leading_job(members)
    forecast = None
    if record.state is JobState.QUEUED:
        forecast = await engine.forecasts.made_after(min(record.waiting_since, engine.now()))
        await engine.slices.turn()
        engine.decide()
    if record.state.ended:
        reason = shapes.DetailedReason(code=record.code, text=record.text, details={})
        rejected = record.state is JobState.REJECTED
        advice = advice_after(record)
        return shapes.Why(
            id=record.id, state=record.state, reason=reason, rejected=rejected, advice=advice
        )
    explanation = engine.scheduler.explain(record.id, engine.now(), forecast)
    return show_explanation(record.id, record.state, explanation)


@router.get("/{job}/story", dependencies=LONG)
async def story(
    server: Server, caller: Viewer, job: JobId, query: Annotated[StoryQuery, Query()]
) -> shapes.Story:
    """Tell all that has happened to a job, with the reasons, up to the latest 1,000 steps."""
    engine, lines, runs = server.engine, tables.stories, tables.runs
    record = leading_job(await foremost(engine, job))
    engine.decide()
    engine.recorder.note_wait(record, engine.now())
    own_lines = lines.select().where(lines.c.job == record.number).order_by(lines.c.id.desc())
    own_runs = runs.select().where(runs.c.job == record.number).order_by(runs.c.run.desc())
    told = await engine.queries.rows(own_lines.limit(LONGEST_STORY + 1))
    ran = await engine.queries.rows(own_runs.limit(LONGEST_STORY))
    if len(told) > LONGEST_STORY:
        text = "The steps up to here are too many to show."
        told[-1] |= {"event": "omitted", "code": "omitted", "text": text, "details": {}}
    who = f" by {record.spec.user}" if record.spec.user else ""
    first = {"event": "submit", "code": "submitted", "text": f"Submitted{who}.", "details": {}}
    told.append({"time": record.spec.submitted, **first})
    return shapes.Story(
        job=await _show(engine, job, record, caller, query.estimates),
        story=[shapes.StoryLine(**line) async for line in engine.slices.each(reversed(told))],
        runs=[shapes.JobRun(**run) async for run in engine.slices.each(reversed(ran))],
    )


@router.get("/{job}/wait")
async def wait(
    server: Server, caller: Viewer, job: JobId, query: Annotated[WaitQuery, Query()]
) -> shapes.Job:
    """Show a job or array once it has ended or started, or when the time is up."""
    members = await foremost(server.engine, job)
    enough = {JobState.RUNNING, JobState.STOPPING} if query.until == "started" else set()
    unended = list(members)
    with suppress(TimeoutError):
        async with asyncio.timeout(query.timeout):
            while unended := [record for record in unended if record.ended is None]:
                if enough and any(record.state in enough for record in unended):
                    break
                with server.streams.hold(caller.user):
                    await polling.pause(1 + len(unended) / 1000)
    if members[0].id != job:  # One of the array's jobs that had already ended may stand for it.
        members = await foremost(server.engine, job)
    return await _show(server.engine, job, leading_job(members), caller)


async def _show(
    engine: Engine, job: str, record: JobRecord, caller: Caller, estimates: bool = True
) -> shapes.Job:
    shown = show_jobs(engine, [record], caller, record.id != job, estimates)
    [one] = [each async for _, each in shown]
    return one
