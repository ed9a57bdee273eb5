"""Routes that change a job's terms, keep it out of the queue, or send it back there."""

from fastapi import APIRouter
from msgspec.structs import replace
from pydantic import BaseModel

from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.errors import InvalidInput, MusterError
from muster.server import shapes
from muster.server.callers import Caller
from muster.server.errors import Forbidden
from muster.server.history.changes import Changes
from muster.server.history.record import JobRecord
from muster.server.jobs import edits
from muster.server.jobs.search import controlled
from muster.server.routes import ARRAYS_IN_TURN, JobId, Member, Server
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.pacing import paced
from muster.server.shapes import about

router = APIRouter(prefix="/jobs", dependencies=ARRAYS_IN_TURN)


class Changed(BaseModel):
    jobs: int = about("How many jobs were changed.")


class Edited(Changed):
    changes: dict[str, str] = about("Of the first, such as `priority`: `normal to high`.")
    kept_place: bool = about("If false, its wait now counts from the edit.")
    refused: int = about("How many of an array's jobs could not be changed.")
    warnings: list[str]


class Requeueing(shapes.Request):
    hold: bool = about("Put it on hold too.", default=False)


@router.post("/{job}/edit")
async def edit(server: Server, caller: Member, job: JobId, request: shapes.Edit) -> Edited:
    """Change a job, or those of an array. An edit that breaks a rule is answered 409."""
    engine = server.engine
    members = await _unended(engine, job, caller)
    if not request.model_dump(exclude_none=True):
        raise InvalidInput("Say what to change, as in: muster edit JOB --time-limit 12h")
    answer = Edited(jobs=0, changes={}, kept_place=True, refused=0, warnings=[])
    refusal = None
    first: Changes = {}
    async for record in paced(members):
        try:
            changes, kept_place = await edits.edit(engine, record, request, caller)
        except MusterError as error:
            refusal = error  # The last is kept, since an array's last jobs are those that wait.
            answer.refused += 1
        else:
            answer.jobs += bool(changes)
            first = first or changes
            answer.kept_place &= kept_place
    if refusal and not answer.jobs:
        raise refusal
    if refusal:
        answer.warnings.append(f"{answer.refused:,} of them stay as they were. {refusal}")
    answer.changes = {key: f"{old} to {new}" for key, (old, new) in first.items()}
    audited = [{"key": key, "old": old, "new": new} for key, (old, new) in first.items()]
    await _done(engine, caller, "edit", job, members[0], answer.jobs, changes=audited)
    return answer


@router.post("/{job}/hold")
async def hold(server: Server, caller: Member, job: JobId) -> Changed:
    """Keep a waiting job, or those of an array, from starting."""
    members = await _unended(server.engine, job, caller)
    waiting = [record for record in members if record.state is JobState.QUEUED]
    changed = await _set_hold(server.engine, caller, waiting, True, "hold", job)
    # On Kubernetes, one can start while its hold is being written.
    if not any(record.state is JobState.QUEUED for record in waiting):
        raise MusterError(
            f"Job {job} has started, and only a waiting job can be held. "
            f"`muster requeue --hold {job}` stops it and holds it."
        )
    return changed


@router.post("/{job}/unhold")
async def unhold(server: Server, caller: Member, job: JobId) -> Changed:
    """Let a held job, or those of an array, into the queue."""
    members = await _unended(server.engine, job, caller)
    for record in () if caller.administrator else members:
        if record.spec.held and (holder := _administrator_of(record)):
            raise Forbidden(
                f"{holder} holds job {record.id}, so only an administrator may release it."
            )
    return await _set_hold(server.engine, caller, members, False, "unhold", job)


@router.post("/{job}/requeue")
async def requeue(server: Server, caller: Member, job: JobId, request: Requeueing) -> Changed:
    """Stop a running job, or those of an array, and queue it again under the same id."""
    engine = server.engine
    members = await _unended(engine, job, caller)
    if not (running := [record for record in members if record.state is not JobState.QUEUED]):
        raise MusterError(f"Job {job} is waiting already.")
    if not running[0].spec.restartable:
        how = "is a plain pod" if engine.driver.keeps_jobs else "was submitted with --no-requeue"
        raise MusterError(f"Job {job} {how}, so a stop would end it.")
    if not (running := [record for record in running if record.cancelled_by is None]):
        raise MusterError(f"Job {job} is being cancelled.")
    for record in running:
        if request.hold and not record.state.ended:  # It may have, while another was held.
            await _hold_one(engine, caller, record, True, engine.now())
        engine.driver.requeue(record.id, caller.user)
    return await _done(engine, caller, "requeue", job, running[0], len(running))


async def _unended(engine: Engine, job: str, caller: Caller) -> list[JobRecord]:
    members = await controlled(engine, job, caller)
    engine.decide()
    if not (unended := [record for record in members if not record.state.ended]):
        again = "" if engine.driver.keeps_jobs else " `muster retry` runs a failed job again."
        raise MusterError(f"Job {job} has already ended.{again}")
    return unended


async def _set_hold(
    engine: Engine, caller: Caller, records: list[JobRecord], held: bool, action: str, job: str
) -> Changed:
    changed, now = 0, engine.now()
    try:
        # The jobs that are next to start are the last to be held, and the first to be released.
        async for record in paced(reversed(records) if held else records):
            if record.state is JobState.QUEUED if held else not record.state.ended:
                changed += await _hold_one(engine, caller, record, held, now)
    finally:
        if records:  # Even with no change, since an earlier request's may not be safe yet.
            await _done(engine, caller, action, job, records[0], changed)
    return Changed(jobs=changed)


async def _hold_one(
    engine: Engine, caller: Caller, record: JobRecord, held: bool, now: Seconds
) -> bool:
    """Return whether that changed it."""
    if changed := record.spec.held != held:
        spec = record.spec if held else edits.waiting_from(record.spec, now)
        await edits.apply(engine, record.spec, replace(spec, held=held), caller)
    if held and caller.administrator and caller.user != record.spec.user:
        engine.annotate(record.id, held_by_administrator=caller.user)
    elif changed and _administrator_of(record):
        engine.annotate(record.id, held_by_administrator="")
    return changed


def _administrator_of(record: JobRecord) -> str:
    return str(record.facts.get("held_by_administrator", ""))


async def _done(
    engine: Engine,
    caller: Caller,
    action: str,
    job: str,
    first: JobRecord,
    jobs: int,
    **details: object,
) -> Changed:
    if jobs:
        engine.audit(caller, action, job, first.spec.team, jobs=jobs, **details)
    engine.decide()
    if not engine.driver.keeps_jobs:
        await engine.committed_or_say("That is in force, but a restart could undo it.")
    return Changed(jobs=jobs)
