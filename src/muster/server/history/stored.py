"""Jobs that were submitted to the server itself, of which the database is the only record."""

from collections.abc import Callable, Iterable
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from muster.core.api.events import Event, JobAdopted, JobCancelled, JobSubmitted
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.driver import Launch, RecordedRun
from muster.server.history.record import JobRecord
from muster.server.history.recorder import Recorder
from muster.server.store import tables


class StoredJobs:
    def __init__(self, recorder: Recorder) -> None:
        self.launches: dict[str, Launch] = {}
        self.last_submission = 0
        self._recorder = recorder
        self._ended: dict[str, JobState] = {}

    def load(self, connection: sa.Connection) -> None:
        jobs, submissions = tables.jobs, tables.submissions
        self.last_submission = connection.scalar(sa.select(sa.func.max(submissions.c.id))) or 0
        needed = submissions.c.id.in_(sa.select(jobs.c.submission).where(jobs.c.ended.is_(None)))
        rows = connection.execute(
            submissions.select().where(needed, submissions.c.uid != tables.NO_ACCOUNT)
        )
        launches = {row.id: launch_of(row.request, row.uid) for row in rows}
        live = self._recorder.live
        awaited: set[str] = set()
        for record in live.values():
            if record.submission in launches:
                self.add(record, launches[record.submission])
                awaited.update(record.spec.after_ok, record.spec.after_any)
        self._ended = _final_states(connection, awaited - live.keys())

    def add(self, record: JobRecord, launch: Launch) -> None:
        self._recorder.backlog.add(record, launch)
        self.launches[record.id] = replace(
            launch, array_index=record.array_index, number=record.slurm_id
        )

    def restore(self, post: Callable[[Event], None], now: Seconds) -> list[RecordedRun]:
        records = [self._recorder.live[job] for job in self.launches]
        runs = []
        # Running jobs come first, so that they count when the core judges those that wait.
        for record in sorted(records, key=lambda record: record.state is JobState.QUEUED):
            spec = record.spec
            if record.state is JobState.QUEUED:
                awaited = (*spec.after_ok, *spec.after_any)
                ended = {job: self._ended[job] for job in awaited if job in self._ended}
                post(JobSubmitted(spec, record.past(now), ended))
            else:
                assert record.placement and record.started is not None
                started = min(record.started, now)
                from_backup = record.facts.get("restored_run") == record.runs
                run = RecordedRun(record.id, record.runs, record.placement, started, from_backup)
                post(JobAdopted(spec, run.placement, run.started, record.past(now)))
                runs.append(run)
        for record in records:
            if record.cancelled_by is not None:
                post(JobCancelled(record.id, record.cancelled_by))
        self._ended = {}
        return runs


def launch_of(request: dict[str, Any], uid: int) -> Launch:
    return Launch(
        command=tuple(request["command"]),
        directory=request["directory"],
        environment=request["environment"],
        settings=request["settings"],
        script=request.get("script", ""),
        slurm=bool(request.get("slurm")),
        uid=uid,
    )


def _final_states(connection: sa.Connection, ids: Iterable[str]) -> dict[str, JobState]:
    # A job whose record has expired cannot have been an obstacle, or its dependants had ended.
    states = dict.fromkeys(ids, JobState.SUCCEEDED)
    jobs, names = tables.jobs, list(states)
    for start in range(0, len(names), 500):
        some = sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(names[start : start + 500]))
        states.update({job: JobState(state) for job, state in connection.execute(some)})
    return states
