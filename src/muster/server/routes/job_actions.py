"""Routes that submit jobs and act on them."""

import re
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from muster.core.api.lifecycle import JobState
from muster.core.api.reasons.runs import PolicyLimit
from muster.errors import MusterError
from muster.formats.kubernetes.launches import ClusterTicket
from muster.server import shapes
from muster.server.history.record import JobRecord
from muster.server.jobs import tickets
from muster.server.jobs.presentation import advice_after, present_reason, show_explanation
from muster.server.jobs.search import controlled
from muster.server.routes import ARRAYS_IN_TURN, JobId, Member, Server
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.pacing import paced
from muster.server.shapes import about

router = APIRouter(prefix="/jobs")

_MIG_PROFILE = re.compile(r"\dg\.\d+gb")


class Cancellation(BaseModel):
    cancelled: int = about("How many jobs.")


class Signal(shapes.Request):
    signal: Annotated[str, Field(max_length=16)] = about(
        "A name, such as `INT`, for the process group. `batch:INT` is for the command alone, and "
        "`steps:INT` for the tasks that `srun` started."
    )


@router.post("", status_code=201, response_model=shapes.Receipt | shapes.Why)
async def submit(
    server: Server, caller: Member, request: shapes.Submission, response: Response
) -> shapes.Receipt | shapes.Why | Response:
    """Submit a job or an array. A rejected one is recorded, and answered 409 with its `id`."""
    if request.dry_run:
        response.status_code = 200
        explanation = await server.submitter.preview(request, caller)
        state = JobState.REJECTED if explanation.rejected else JobState.QUEUED
        return show_explanation("", state, explanation)
    with server.engine.slices.giving_way():
        return _receipt(server.engine, await server.submitter.submit(request, caller))


@router.post("/tickets", status_code=201)
async def ticket(
    server: Server, caller: Member, request: shapes.Submission, namespace: shapes.Name = ""
) -> ClusterTicket:
    """On Kubernetes: check and number a job, which its submitter then creates in the cluster."""
    async with server.submitter.turns.own():
        return await tickets.issue(server.engine, server.submitter, request, namespace, caller)


@router.post("/{job}/retry", status_code=201, response_model=shapes.Receipt)
async def retry(server: Server, caller: Member, job: JobId) -> shapes.Receipt | Response:
    """Submit one's own job again, or those of an array that ended without success."""
    members = await controlled(server.engine, job, caller)
    return _receipt(server.engine, await server.submitter.retry(members, caller))


@router.post("/{job}/cancel", dependencies=ARRAYS_IN_TURN)
async def cancel(server: Server, caller: Member, job: JobId) -> Cancellation:
    """Cancel a job or a whole array: one's own, or any of a team that one owns."""
    engine = server.engine
    members = await controlled(engine, job, caller)
    unended = [record for record in members if not record.state.ended]
    if not unended:
        how = f" ({members[0].state})" if len(members) == 1 else ""
        raise MusterError(f"Job {job} has already ended{how}.")
    # Waiting jobs go first, from the back, or they would be started as the others make room.
    in_turn = sorted(unended, key=lambda job: (job.state is not JobState.QUEUED, -job.number))
    async for record in paced(in_turn):
        if not record.state.ended:
            await engine.driver.cancel(record.id, caller.user)
    engine.audit(caller, "cancel", job, members[0].spec.team, jobs=len(unended))
    engine.decide()
    if not engine.driver.keeps_jobs:
        await engine.committed_or_say("The job is being cancelled, but a restart could undo that.")
    return Cancellation(cancelled=len(unended))


@router.post("/{job}/signal", status_code=204, dependencies=ARRAYS_IN_TURN)
async def signal(server: Server, caller: Member, job: JobId, request: Signal) -> None:
    """Pass a signal to a running job, or to those of an array."""
    members = await controlled(server.engine, job, caller)
    running = [r for r in members if not r.state.ended and r.state is not JobState.QUEUED]
    if not running:
        raise MusterError(f"Job {job} is not running.")
    for record in running:
        await server.engine.driver.signal(record.id, request.signal)
    server.engine.audit(caller, "signal", job, members[0].spec.team, signal=request.signal)


def _receipt(engine: Engine, records: list[JobRecord]) -> shapes.Receipt | Response:
    engine.decide()
    first = records[0]
    job = first.spec.array or first.id
    rejected = [record for record in records if record.state is JobState.REJECTED]
    if len(rejected) == len(records):
        error = " ".join([f"Job {job} was rejected. {first.text}", *advice_after(first)])
        return JSONResponse({"error": error, "id": job}, 409)
    warnings = [f"{len(rejected)} of them were rejected. {rejected[0].text}"] if rejected else []
    if "report" in first.facts:
        warnings.append(first.facts["report"])
    view = engine.scheduler.job(first.id)
    if first.state is JobState.CANCELLED:
        warnings.append(f"It was cancelled at once. {first.text}")
    if view and view.time_limit and view.time_limit != first.spec.time_limit:
        warnings.append(PolicyLimit(view.time_limit).sentence())
    if view and first.spec.warn_before and not view.time_limit:
        warnings.append("--warn-before has no effect until the job has a --time-limit.")
    if view and first.spec.deadline and (first.spec.begin or 0) >= first.spec.deadline:
        warnings.append("It may not begin until after its deadline. `muster edit` takes a --begin.")
    classes = [view.placement.gpu_class] if view and view.placement else first.spec.classes
    if first.gpus > 1 and any(map(_MIG_PROFILE.search, classes)):
        warnings.append(
            "On many drivers a process sees only one MIG slice, and NCCL hardly works across "
            "them. Unless it runs a process for each, ask for one slice of a larger profile."
        )
    reason = present_reason(first, view)
    return shapes.Receipt(
        id=job, jobs=len(records), rejected=len(rejected), reason=reason, warnings=warnings
    )
