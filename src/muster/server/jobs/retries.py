"""Links a retry to the job that it repeats, so that a later stage can follow it."""

import uuid
from collections import deque

import sqlalchemy as sa

from muster.core.api.lifecycle import JobState
from muster.errors import MusterError
from muster.server.history.record import JobRecord
from muster.server.jobs.search import members_of
from muster.server.scheduling.engine import Engine
from muster.server.store import tables


def retry_key(job: JobRecord) -> str:
    return f"retry:{job.submission}:{uuid.uuid4().hex}"


async def followed(engine: Engine, stage: JobRecord) -> list[str]:
    """What a retry of this job must wait for: each job that it needed, or that job's retry."""
    awaited, names = [], deque(stage.spec.after_ok)
    while names:
        # A rejected array is recorded as one job, whose retry is many.
        for job in await members_of(engine, names.popleft()):
            if not job.state.ended:
                awaited.append(job.id)
            elif job.state is not JobState.SUCCEEDED:
                if not (retry := await _latest_retry(engine, job)):
                    raise MusterError(
                        f"Job {stage.id} needs job {job.id} to succeed, and that has ended as "
                        f"{job.state}. Run `muster retry {job.id}` first."
                    )
                names.appendleft(retry)
    return awaited


async def _latest_retry(engine: Engine, job: JobRecord) -> str | None:
    jobs, submissions = tables.jobs, tables.submissions
    retries = sa.select(submissions.c.id).where(
        submissions.c.id > job.submission,
        submissions.c.key.startswith(f"retry:{job.submission}:"),
        submissions.c.user == job.spec.user,
    )
    query = sa.select(jobs.c.id, jobs.c.array).where(jobs.c.submission.in_(retries))
    if job.array_index is not None:
        query = query.where(jobs.c.array_index == job.array_index)
    for row in await engine.journal.database.rows(query.order_by(jobs.c.number.desc()).limit(1)):
        return str(row["array"] if row["array"] and job.array_index is None else row["id"])
    return None
