"""Jobs that were submitted to the server itself, of which the database is the only record."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from muster.core.api.events import Event, JobAdopted, JobCancelled, JobSubmitted
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Placement, Seconds
from muster.driver import Launch, RecordedRun
from muster.server.history.record import JobRecord
from muster.server.history.recorder import Recorder
from muster.server.store import tables
from muster.server.store.damage import Damage, flaws
from muster.server.store.database import rows_of

_OWN_ID = re.compile("[0-9]+(_[0-9]+)?")


class StoredJobs:
    def __init__(self, recorder: Recorder, damage: Damage) -> None:
        self.launches: dict[str, Launch] = {}
        self.loaded: list[JobRecord] = []  # Until they are restored.
        self.last_submission = 0
        self._recorder, self._damage = recorder, damage
        self._ended: dict[str, JobState] = {}

    def load(self, connection: sa.Connection) -> None:
        jobs, submissions = tables.jobs, tables.submissions
        needed = submissions.c.id.in_(sa.select(jobs.c.submission).where(jobs.c.ended.is_(None)))
        own = submissions.select().where(needed, submissions.c.uid != tables.NO_ACCOUNT)
        launches = {
            row.id: launch_of(row.request, row.uid)
            for row in connection.execute(own)
            if "command" in row.request and isinstance(row.uid, int)
        }
        live = self._recorder.live
        for record in live.values():
            if record.submission in launches or _OWN_ID.fullmatch(record.id):
                self.loaded.append(record)
            elif record.damage:
                self._damage.note_row(
                    jobs, record.number, "The cluster replaces it.", record.damage
                )
                record.damage, record.unread, record.guessed = "", None, False
                self._recorder.save(record)
        awaited = {job for record in self.loaded for job in _awaited(record)}
        self._ended = _final_states(connection, awaited - live.keys())
        unknown = awaited - live.keys() - self._ended.keys()
        self._ended |= dict.fromkeys(unknown, JobState.SUCCEEDED)
        for record in self.loaded:
            if record.submission in launches:
                self.add(record, launches[record.submission])
            else:
                record.damage = record.damage or "submission"
            if unknown and not unknown.isdisjoint(_awaited(record)):
                record.damage = record.damage or "dependency"
            if record.damage:
                self._set_aside(record, connection)

    def _set_aside(self, record: JobRecord, connection: sa.Connection) -> None:
        """It is followed to the end of any run, and others wait for it, but it does not start."""
        why = f"its stored {record.damage} is damaged"
        self._damage.note(
            f"jobs {record.number}",
            f"Job {record.id} is set aside, since {why} (row {record.number} of the table jobs). "
            "If it runs, it runs on, but it will not start. Mend it and restart the server, or "
            "cancel the job.",
        )
        record.unread = record.unread or {"spec": record.to_row()["spec"]}
        record.spec = replace(record.spec, held_up=f"it is set aside, since {why}")
        if record.state is not JobState.QUEUED:
            runs = tables.runs
            latest = runs.select().where(runs.c.job == record.number).order_by(runs.c.run.desc())
            run = next(iter(rows_of(connection, latest.limit(1))), None)
            if run is None or flaws(runs, run):
                run = {"gpu_class": "", "nodes": ["local"], "started": record.spec.submitted}
            record.placement = record.placement or Placement(run["gpu_class"], tuple(run["nodes"]))
            record.started = record.started or run["started"]
            record.runs = record.runs or run.get("run", 1)

    def add(self, record: JobRecord, launch: Launch) -> None:
        self._recorder.backlog.add(record, launch)
        self.launches[record.id] = replace(
            launch, array_index=record.array_index, number=record.slurm_id
        )

    def restore(self, post: Callable[[Event], None], now: Seconds) -> list[RecordedRun]:
        records, self.loaded = self.loaded, []
        runs = []
        # Running jobs come first, so that they count when the core judges those that wait.
        for record in sorted(records, key=lambda record: record.state is JobState.QUEUED):
            spec = record.spec
            if record.state is JobState.QUEUED:
                ended = {job: self._ended[job] for job in _awaited(record) if job in self._ended}
                # With no reason yet, the last server may have died before it could reject the job.
                accepted = bool(record.code or record.damage)
                post(JobSubmitted(spec, record.past(now), ended, accepted))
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


def _awaited(record: JobRecord) -> tuple[str, ...]:
    return (*record.spec.after_ok, *record.spec.after_any)


def _final_states(connection: sa.Connection, ids: Iterable[str]) -> dict[str, JobState]:
    """A job whose state is damaged is left out."""
    # A job whose record has expired cannot have been an obstacle, or its dependants had ended.
    states = dict.fromkeys(ids, JobState.SUCCEEDED)
    jobs, names = tables.jobs, list(states)
    for start in range(0, len(names), 500):
        some = sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(names[start : start + 500]))
        for job, state in connection.execute(some):
            states.pop(job, None)
            with suppress(ValueError):
                states[job] = JobState(state)
    return states
