"""Turns events and instructions into history: each job's record, its runs and its story."""

from collections import deque
from itertools import islice
from typing import Any

import sqlalchemy as sa

from muster.core.api import events, instructions
from muster.core.api.elastic import Resize, Resized, WarnOfShrinking
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Placement, Seconds, Spend
from muster.core.api.reasons import Reason
from muster.core.api.rentals import Charge, Release, Rent
from muster.core.scheduler import Scheduler
from muster.server.history.backlog import Backlog
from muster.server.history.changes import story_line
from muster.server.history.nodes import NodeHistory
from muster.server.history.record import JobRecord, RecordReader, whole_gpus
from muster.server.history.tickets import Tickets
from muster.server.store import tables
from muster.server.store.damage import flaws
from muster.server.store.database import Row, rows_of
from muster.server.store.journal import Journal

WAITS_CHECKED_AT_ONCE = 500
WAITS_TOLD = 20  # For each spell in the queue, so that a reason that flaps cannot fill the disk.

_EVENT_NAMES = {
    instructions.StartPods: "start",
    instructions.ReplacePods: "replace",
    instructions.Warn: "notice",
    WarnOfShrinking: "shrink-notice",
    instructions.StopPods: "stop",
}


class Recorder:
    def __init__(self, scheduler: Scheduler, journal: Journal) -> None:
        self.tickets = Tickets()
        self.backlog = Backlog()
        self.live: dict[str, JobRecord] = {}  # Unended jobs, in order of number.
        self.arrays: dict[str, dict[str, JobRecord]] = {}  # The same, by array.
        self.unclaimed: set[str] = set()  # Loaded, and not yet heard of again.
        self.editors: dict[str, str] = {}  # Who is having a driver edit each job just now.
        self._scheduler = scheduler
        self._journal = journal
        self._last_number = 0
        self._runs: dict[int, Row] = {}
        self._nodes = NodeHistory(journal)
        self._waits_told: dict[int, int] = {}
        self._requeued: list[JobRecord] = []
        self._newly_waiting: dict[int, JobRecord] = {}
        self._waiting_round: deque[JobRecord] = deque()

    def load(self, connection: sa.Connection) -> None:
        jobs, runs = tables.jobs, tables.runs
        self._last_number = connection.scalar(sa.select(sa.func.max(jobs.c.number))) or 0
        unended = jobs.select().where(jobs.c.ended.is_(None)).order_by(jobs.c.number)
        reader = RecordReader(connection)
        for stored in connection.execute(unended).mappings():
            self.enter(reader.record(stored))
        self.unclaimed = set(self.live)
        open_runs = runs.select().where(runs.c.ended.is_(None))
        self._runs = {r["job"]: r for r in rows_of(connection, open_runs) if not flaws(runs, r)}
        self._nodes.load(connection)

    def close_unclaimed(self, now: Seconds) -> None:
        """Record the end of whatever the driver did not find again."""
        for job in sorted(self.unclaimed):
            self.ended_meanwhile(self.live[job], JobState.CANCELLED, now)
        self._nodes.close_unseen(now)

    def ended_meanwhile(self, record: JobRecord, state: JobState, now: Seconds) -> None:
        text = "The job ended or was deleted while no server was running."
        self._tell(record, now, state, "ended-unseen", text)
        self._end(record, state, now)

    def new_record(self, spec: JobSpec) -> JobRecord:
        self._last_number += 1
        return JobRecord(self._last_number, spec, gpus=whole_gpus(spec))

    def enter(self, record: JobRecord) -> None:
        self.live[record.id] = record
        if record.spec.array:
            self.arrays.setdefault(record.spec.array, {})[record.id] = record

    def save(self, record: JobRecord) -> None:
        if record.ended is not None or not record.guessed:
            self._journal.put(tables.jobs, record.number, record.to_row)

    def annotate(self, record: JobRecord, **facts: Any) -> None:
        record.facts = {**record.facts, **facts}
        self.save(record)

    def note_event(self, event: events.Event, now: Seconds) -> None:
        """Call this once the core has handled the event."""
        record: JobRecord | None
        match event:
            case events.JobSubmitted():
                record = self._claim(event.job, now)
                if record.state is not JobState.QUEUED:
                    self._tell(record, now, "requeue", "found-waiting", "It was found waiting.")
                    self._end_run(record, JobState.QUEUED, now)
                    self.save(record)
                self._newly_waiting[record.number] = record
            case events.JobAdopted():
                known = event.job.id in self.live and event.job.id not in self.unclaimed
                self._adopt(record := self._claim(event.job, now), event)
                if not known:
                    self._tell(record, now, "adopt", "adopted", "A server found it running.")
            case events.JobEdited() if record := self.live.get(event.job.id):
                view = self._scheduler.job(record.id)  # A run may have kept its time limit.
                before, spec = record.spec, view.spec if view else event.job
                self._leave_array(record)
                record.spec, record.gpus = spec, view.gpus if view else whole_gpus(spec)
                self.enter(record)
                by = self.editors.get(record.id, "")
                self._tell(record, now, *story_line(before, spec, now, by))
            case events.PodsReady() if record := self.live.get(event.job):
                view = self._scheduler.job(event.job)
                if record.state is JobState.STARTING and view and view.state is JobState.RUNNING:
                    record.state = JobState.RUNNING
                    self._change_run(record, ready=now)
                    self.save(record)
            case events.CheckpointSaved() if record := self.live.get(event.job):
                self.annotate(record, checkpoints=record.facts.get("checkpoints", 0) + 1)
                self._catch_up(record)
            case events.PodsMoved() if event.job in self.live:
                self._catch_up(self.live[event.job])
            case Resized() if record := self.live.get(event.job):
                self._resized(record, now)
            case events.JobCancelled() if record := self.live.get(event.job):
                if record.cancelled_by is None:
                    record.cancelled_by = event.by
                    self.save(record)
            case events.NodeUpdated():
                self._nodes.updated(event.node, now)
            case events.NodeRemoved():
                self._nodes.removed(event.node, now)

    def note_instruction(
        self, record: JobRecord, instruction: instructions.Instruction, now: Seconds
    ) -> None:
        if _is_routine(instruction):
            return
        name = _EVENT_NAMES.get(type(instruction)) or type(instruction).__name__.lower()
        if isinstance(instruction, instructions.End):
            name = instruction.state
        self._tell_reason(record, now, name, instruction.reason)
        match instruction:
            case instructions.StartPods():
                record.state, record.tier = JobState.STARTING, instruction.tier
                record.waited += (waited := record.present_wait(now, instruction.waited))
                record.runs = instruction.run
                self._catch_up(record)
                self._begin_run(record, instruction.placement, now, waited)
            case instructions.ReplacePods():
                record.placement = instruction.placement
                self._change_run(record, nodes=instruction.placement.nodes)
            case Resize():
                self._resized(record, now)
            case instructions.Warn():
                self._change_run(record, warned=now, claimant=instruction.claimant or None)
            case instructions.Withdraw():
                self._change_run(record, warned=None, claimant=None)
            case instructions.StopPods():
                record.state = JobState.STOPPING
            case instructions.Requeue():
                self._change_run(record, lost_gpu_seconds=instruction.lost_gpu_seconds)
                self._end_run(record, JobState.QUEUED, now)
                if view := self._scheduler.job(record.id):
                    record.failures, record.saved = view.past.failures, view.past.saved
                    record.gpus = view.gpus if record.spec.max_pods else record.gpus
                self._newly_waiting[record.number] = record
                self._requeued.append(record)
            case instructions.Report():
                self.annotate(record, report=record.text)
            case instructions.End():
                if advice := instruction.reason.advice():
                    self.annotate(record, advice=advice)
                record.failures += instruction.state is JobState.FAILED and record.runs > 0
                self._end(record, instruction.state, now)

    def note_decision_end(self) -> None:
        """A job can be adopted between the core's requeueing it and saying so."""
        while self._requeued:
            record = self._requeued.pop()
            if record.state is JobState.QUEUED and (view := self._scheduler.job(record.id)):
                record.state = view.state

    def waits_to_note(self) -> list[JobRecord]:
        """Why jobs wait changes with no instruction, so ask: new ones first, then in turn."""
        if not self._waiting_round:
            self._waiting_round.extend(self.live.values())
        new = list(islice(self._newly_waiting, WAITS_CHECKED_AT_ONCE))
        old = range(min(len(self._waiting_round), WAITS_CHECKED_AT_ONCE))
        return [*map(self._newly_waiting.pop, new), *(self._waiting_round.popleft() for _ in old)]

    def note_wait(self, record: JobRecord, now: Seconds) -> None:
        told = self._waits_told.get(record.number, 0)
        if record.state is JobState.QUEUED and told < WAITS_TOLD and record.id in self._scheduler:
            reason = self._scheduler.reason(record.id)
            if reason.code != record.code:
                self._waits_told[record.number] = told + 1
                self._tell_reason(record, now, "wait", reason)

    def _claim(self, spec: JobSpec, now: Seconds) -> JobRecord:
        """Return the record that the last server or the submission left, or else a new one."""
        record = self.live.get(spec.id)
        if record and spec.id in self.unclaimed:
            self.unclaimed.discard(spec.id)
            if record.submission is None and record.spec.submitted != spec.submitted:
                self.ended_meanwhile(record, JobState.CANCELLED, now)  # Another job has its id.
                record = None
            else:
                record.spec = spec
        if record is None:
            self.tickets.redeem(record := self.new_record(spec))
            if record.shared:
                self._journal.put(tables.arrays, record.shared.id, record.shared.to_row)
            self.enter(record)
            self.save(record)
        return record

    def _adopt(self, record: JobRecord, event: events.JobAdopted) -> None:
        record.take_past(event.past)
        if view := self._scheduler.job(record.id):
            record.gpus, record.tier, record.runs = view.gpus, view.tier, view.past.runs
        run = self._runs.get(record.number)
        if run is None or run["run"] != record.runs:
            self._end_run(record, JobState.QUEUED, event.started)
            self._begin_run(record, event.placement, event.started, waited=0)
        record.state = JobState.RUNNING if event.ready else JobState.STARTING
        record.placement = event.placement
        self.save(record)

    def _catch_up(self, record: JobRecord) -> None:
        """Copy from the core what changes during a run with no instruction."""
        if view := self._scheduler.job(record.id):
            record.gpus, record.saved = view.gpus, view.past.saved
            record.placement = view.placement or record.placement
            self.save(record)

    def _resized(self, record: JobRecord, now: Seconds) -> None:
        self._average(record, now)
        self._catch_up(record)
        if record.placement:
            self._change_run(record, nodes=record.placement.nodes)

    def _average(self, record: JobRecord, now: Seconds) -> None:
        """An elastic run's GPUs are their mean so far, so that its GPU-hours are true."""
        if record.spec.max_pods and (run := self._runs.get(record.number)) and now > run["started"]:
            since = record.facts.get("resized", 0)
            recent = min(1, (now - since) / (now - run["started"]))
            self._change_run(record, gpus=run["gpus"] * (1 - recent) + record.gpus * recent)
            self.annotate(record, resized=now)

    def _begin_run(
        self, record: JobRecord, placement: Placement, started: Seconds, waited: Seconds
    ) -> None:
        record.placement, record.started = placement, started
        record.first_started = record.first_started or started
        self._stop_waiting(record)
        self._runs[record.number] = dict.fromkeys(_RUN_COLUMNS)
        self._change_run(
            record,
            job=record.number,
            run=record.runs,
            gpu_class=placement.gpu_class,
            gpus=record.gpus,
            nodes=placement.nodes,
            tier=record.tier,
            waited=waited,
            started=started,
            lost_gpu_seconds=0,
        )

    def _change_run(self, record: JobRecord, **changes: Any) -> None:
        if run := self._runs.get(record.number):
            run.update(changes)
            self._journal.put(tables.runs, (record.number, run["run"]), run.copy)

    def _end_run(self, record: JobRecord, state: JobState, now: Seconds) -> None:
        if state is JobState.QUEUED and record.number in self._runs:
            record.requeued = now
        record.state = state
        self._average(record, now)
        self._change_run(record, ended=now, outcome=state, code=record.code)
        self._runs.pop(record.number, None)

    def _end(self, record: JobRecord, state: JobState, now: Seconds) -> None:
        if record.state is JobState.QUEUED:
            record.waited += max(now - record.waiting_since, 0)
        record.ended = now
        self.save(record)
        self._end_run(record, state, now)
        self._leave_array(record)
        self._stop_waiting(record)
        self.unclaimed.discard(record.id)
        self.backlog.remove(record)
        del self.live[record.id]

    def _stop_waiting(self, record: JobRecord) -> None:
        self._newly_waiting.pop(record.number, None)
        self._waits_told.pop(record.number, None)

    def _leave_array(self, record: JobRecord) -> None:
        if members := self.arrays.get(record.spec.array):
            members.pop(record.id, None)
            if not members:
                del self.arrays[record.spec.array]

    def _tell_reason(self, record: JobRecord, now: Seconds, event: str, reason: Reason) -> None:
        details = reason.to_json()
        self._tell(record, now, event, details.pop("code"), details.pop("sentence"), details)

    def _tell(
        self,
        record: JobRecord,
        now: Seconds,
        event: str,
        code: str,
        text: str,
        details: dict[str, Any] | None = None,
    ) -> None:
        """Add a line to the job's story, which also becomes its latest reason."""
        record.code, record.text = code, text
        line = {"time": now, "event": event, "code": code, "text": text, "details": details or {}}
        self._journal.add(tables.stories, {"job": record.number, **line})
        self.save(record)


_RUN_COLUMNS = tuple(column.name for column in tables.runs.c)


def _is_routine(instruction: instructions.Instruction) -> bool:
    """Hourly charges and tries for spot machines would drown a job's story."""
    if isinstance(instruction, Rent):
        return instruction.order.market is Spend.SPOT
    return not instruction.paid if isinstance(instruction, Release) else type(instruction) is Charge
