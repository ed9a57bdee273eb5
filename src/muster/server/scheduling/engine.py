"""Runs the core on real time: hands it a driver's events, decides in batches, keeps the record."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from muster.core.api import events
from muster.core.api.events import DrainsChanged
from muster.core.api.instructions import End, Instruction, Report, StartPods, StopPods
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Past, Seconds
from muster.core.api.policy.site import Window
from muster.core.scheduler import Scheduler
from muster.driver import Driver, Launch, RecordedRun
from muster.errors import MusterError
from muster.policy import Policy
from muster.server.callers import Caller
from muster.server.history.record import JobRecord
from muster.server.history.recorder import Recorder
from muster.server.history.stored import StoredJobs
from muster.server.reading.forecasts import Forecasts
from muster.server.reading.queries import Queries
from muster.server.reading.turns import SLICE_SECONDS, Slices
from muster.server.scheduling import kept
from muster.server.scheduling.clock import Clock
from muster.server.store import mark, tables
from muster.server.store.damage import Damage
from muster.server.store.database import Database, StoreUnavailable
from muster.server.store.journal import Journal

log = logging.getLogger(__name__)

Observer = Callable[[JobRecord | None, Instruction], None]

LONGEST_SLEEP = 1.0  # The clock may be catching up, so a long timer would be inexact.


class Engine:
    """The `Host` of a driver."""

    driver: Driver

    def __init__(self, policy: Policy, database: Database, clock: Clock | None = None) -> None:
        self.policy, self.scheduler = policy, Scheduler(policy)
        self.journal = Journal(database)
        self.damage = Damage(database)
        self._last_decision = 0.0, 0.0  # When it began and ended.
        self.recorder = Recorder(self.scheduler, self.journal)
        self.stored = StoredJobs(self.recorder, self.damage)
        self.kept: dict[str, Any] = {}
        self.observers: list[Observer] = []
        self.on_decision: Callable[[Seconds], None] = lambda seconds: None
        self.running = False  # True once the driver has reported all that exists.
        self.slices = Slices(lambda: len(self.recorder.live))
        self.forecasts = Forecasts(self.scheduler, self.slices, self.now)
        self.queries = Queries(self.journal)
        self.started = asyncio.Event()
        self._clock = clock or Clock()
        self._undecided_since: Seconds | None = None
        self._wake = asyncio.Event()
        self._held: list[tuple[Seconds, list[Instruction]]] = []
        self._failure: Exception | None = None
        self._remembering = self._halted = False

    def change_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.post(events.PolicyChanged(policy))

    def now(self) -> Seconds:
        return self._clock()

    def post(self, event: events.Event) -> None:
        if isinstance(event, events.JobSubmitted | events.JobAdopted):
            record = self.recorder.live.get(event.job.id)
            if record and record.submission is None and record.id not in self.scheduler:
                self.decide()  # The id is being used again, so first hear how its last job ended.
        now = self.now()
        self.scheduler.handle(event, now)
        self.recorder.note_event(event, now)
        if self._undecided_since is None:
            self._undecided_since = now
            self._wake.set()

    def annotate(self, job: str, **facts: Any) -> None:
        if record := self.recorder.live.get(job):
            self.recorder.annotate(record, **facts)

    def restore(self) -> list[RecordedRun]:
        return self.stored.restore(self.post, self.now())

    def launch(self, job: str) -> Launch:
        return self.stored.launches[job]

    def past(self, job: str) -> Past | None:
        return self.recorder.live[job].past(self.now()) if job in self.recorder.unclaimed else None

    def ended_meanwhile(self, job: str, state: JobState) -> None:
        if job in self.recorder.unclaimed:
            self.recorder.ended_meanwhile(self.recorder.live[job], state, self.now())

    async def load(self, driver: Driver, state: Path) -> None:
        """Take over the database and read what the last server left in it."""
        self.driver, database = driver, self.journal.database
        await asyncio.to_thread(self.damage.examine, state, driver)
        await self.journal.take_over(state)
        database.guard(*() if driver.keeps_jobs else [state / mark.FILE_NAME])
        await database.read(self._load)
        if driver.keeps_jobs and self.stored.loaded:
            raise MusterError(
                f"{self.journal.database} holds a single machine's unended jobs. "
                "Let them end or cancel them there, or give the cluster's server its own --state."
            )
        for record in self.recorder.live.values():
            self._clock.not_before(max(record.waiting_since, record.started or 0))
        if memory := self.kept.pop("memory", None):
            self.post(events.Remembered(memory))
        for pause in self.kept.get("paused", ()):
            self.post(events.PauseChanged(**pause))
        if drains := self.drains():
            self.post(DrainsChanged(drains))

    async def start(self) -> None:
        await self.driver.start(self)
        # A restored or new database must not give a job the id, and so the log, of another.
        self.stored.last_submission = max(self.journal.mark.submission, self.driver.highest_id())
        self.recorder.close_unclaimed(self.now())
        self.running = True
        self.started.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            self.decide(by_the_clock=not self._rest())
            if self._failure:
                raise self._failure
            due = self.scheduler.next_wakeup
            sleep = LONGEST_SLEEP if due is None else min(due - self.now(), LONGEST_SLEEP)
            timer = loop.call_later(max(sleep, min(self._rest(), SLICE_SECONDS)), self._wake.set)
            await self._wake.wait()
            timer.cancel()

    def decide(self, by_the_clock: bool = False) -> None:
        """Decide now, if anything calls for it. Afterwards the record and the core agree.

        With many jobs, what only the clock calls for is left to `run`, so no request pays for it.
        """
        now = self.now()
        due = self.scheduler.next_wakeup if by_the_clock or self.slices.few_jobs else None
        if not self.running or (self._undecided_since is None and (due is None or due > now)):
            return
        try:
            self._decide(now)
        except Exception as error:
            # Whoever called, decisions have been lost. Only a restart makes the state true again.
            self._failure, self.running = error, False
            self._wake.set()
            raise

    async def committed_or_say(self, consequence: str) -> None:
        """Wait until all changes are safe. If they cannot be, tell the caller what follows."""
        try:
            await self.journal.committed()
        except StoreUnavailable as error:
            raise StoreUnavailable(f"{consequence} {error}") from None

    def drains(self) -> tuple[Window, ...]:
        """Return the drains that operators have asked for and that are not over."""
        windows, now = msgspec.convert(self.kept.get("drains", []), list[Window]), self.now()
        return tuple(window for window in windows if window.occurrence(now)[1] > now)

    def keep(self, name: str, value: object) -> None:
        """Store a small JSON-able value, which the next server finds in `kept`."""
        self.kept[name] = value
        self.journal.keep(name, value)

    def remember_soon(self) -> None:
        """Call `remember` once the present decision is over, however often this is called in it."""
        if not self._remembering:
            self._remembering = True
            asyncio.get_running_loop().call_soon(self.remember)

    def remember(self) -> None:
        """Store what the core has learned, such as teams' past use, for the next server."""
        self._remembering = False
        self.journal.keep("memory", self.scheduler.memory(self.now()))
        self.journal.then(lambda: None)  # Which has it committed without delay.

    def audit(
        self, by: Caller | None, action: str, subject: str, team: str = "", /, **details: Any
    ) -> None:
        """Add to the audit trail. `by` is None for what the clock or the policy file did."""
        who = {"user": by.user if by else "", "issuers": by.issuers if by else ()}
        what = {"action": action, "subject": subject, "team": team, "details": details}
        self.journal.add(tables.audit, {"time": self.now(), **who, **what})

    def stalled_for(self) -> Seconds:
        """Return the age of the oldest event not decided on, or decision not carried out."""
        moments = [self._undecided_since, self._held[0][0] if self._held else None]
        return max(
            (self.now() - moment for moment in moments if moment and self.running), default=0
        )

    def _load(self, connection: sa.Connection) -> None:
        self.kept = kept.load(connection, self.policy, self.now(), self.journal, self.damage)
        self.recorder.load(connection)
        self.recorder.tickets.load(connection, self.now())
        self.stored.load(connection)

    def _rest(self) -> Seconds:
        """How much longer a decision that no event calls for should wait."""
        return self.slices.rest_after(*self._last_decision)

    def _decide(self, now: Seconds) -> None:
        if self.journal.database.damage and not (self.driver.keeps_jobs or self._halted):
            self._halted = True  # Nothing can start any more, so nothing is to make room.
            self.post(events.PauseChanged(admission=True, preemption=True))
        self._undecided_since = None
        began = time.perf_counter()
        decided = self.scheduler.decide(now)
        self._last_decision = began, time.perf_counter()
        self.on_decision(self._last_decision[1] - began)
        for instruction in decided:
            self.note(instruction, now)
        self.recorder.note_decision_end()
        if decided and self.driver.keeps_jobs:
            self._carry_out(decided)
        elif decided:
            self._carry_out_once_committed(decided, now)

    def note(self, instruction: Instruction, now: Seconds) -> None:
        if record := self.recorder.live.get(instruction.job):
            self.recorder.note_instruction(record, instruction, now)
            if record.damage and record.ended is not None:
                self.damage.found.pop(f"jobs {record.number}", None)
        if isinstance(instruction, Report):
            log.warning("%s: %s", instruction.job or "cluster", instruction.reason.sentence())
        for observer in self.observers:
            observer(record, instruction)

    def _carry_out_once_committed(self, decided: list[Instruction], now: Seconds) -> None:
        if self.journal.error:
            # The job that filled the disk must still be stoppable. No record is needed for that.
            # But none is stopped to make room, since nothing could start in it.
            waiting = (*(batch for _, batch in self._held), decided)
            unstarted = {i.job for batch in waiting for i in batch if isinstance(i, StartPods)}
            self._carry_out([i for i in decided if _is_final_stop(i) and i.job not in unstarted])
            decided = [i for i in decided if not _is_final_stop(i) or i.job in unstarted]
        self._held.append((now, decided))
        self.journal.then(self._release)

    def _release(self) -> None:
        self._carry_out(self._held.pop(0)[1])

    def _carry_out(self, decided: Sequence[Instruction]) -> None:
        self.driver.carry_out(decided)
        for instruction in decided:
            if isinstance(instruction, End):
                self.stored.launches.pop(instruction.job, None)


def _is_final_stop(instruction: Instruction) -> bool:
    return isinstance(instruction, StopPods) and instruction.reason.then.ended
