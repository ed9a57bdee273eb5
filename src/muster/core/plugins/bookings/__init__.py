"""Keeps GPUs for a team's window of time, and for a guarantee that is still to come.

`outlook` keeps the count, and `rooms` chooses nodes. `fences` keeps off both what could not give
way, `clearing` empties the room and starts the booking's jobs, and `endings` sees them out.
`offers` judges a new booking.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from muster.core import tuning
from muster.core.api.bookings import (
    Booking,
    BookingReleased,
    BookingsChanged,
    BookingView,
    FutureGuarantee,
    Stage,
)
from muster.core.api.events import DrainsChanged, Event
from muster.core.api.instructions import Report
from muster.core.api.model import JobSpec, Seconds
from muster.core.api.reasons import Reason
from muster.core.api.reasons.words import span
from muster.core.api.views import Estimate
from muster.core.jobs import waiting
from muster.core.placement.fit import place
from muster.core.plugins.bookings import clearing, endings, fences, offers, reasons
from muster.core.plugins.bookings.calendar import Booked, Calendar, Entry, Limited, is_protected
from muster.core.plugins.bookings.estimates import of_booked, of_others
from muster.core.plugins.bookings.outlook import Outlook
from muster.core.plugins.bookings.rooms import choose_rooms
from muster.core.preemption import claims
from muster.core.state import Bucket, Job, Node, Plugin, Shape, State
from muster.core.state.loads import mask
from muster.core.state.shape import ShapeSpec
from muster.core.state.timers import Timer, cancel


class BookingsPlugin(Plugin):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._calendar = Calendar(state)
        self._entries = self._calendar.entries
        self._teams: dict[str, str] | None = None  # Of each booking. None until a driver has said.
        self._released: set[str] = set()
        self._named: dict[Job, None] = {}  # The jobs that name a booking.
        self._outlooks: dict[str, Outlook] = {}
        self._recalled: dict[str, list[Job]] = {}  # By class.
        self._plan_at: Seconds = 0
        self._timer: Timer | None = None

    def meet_job(self, spec: JobSpec) -> None:
        if spec.booking:
            self.enable()

    def handle(self, event: Event) -> None:
        if isinstance(event, DrainsChanged):
            self._calendar.drains, self._plan_at = event.windows, 0
        elif isinstance(event, BookingsChanged):
            self._teams = {booking.id: booking.team for booking in event.bookings}
            standing = (b for b in event.bookings if not b.over and b.end > self.state.now)
            live = {booking.id: booking for booking in standing if booking.id not in self._released}
            same = live.keys() == self._entries.keys()
            for entry in [e for name, e in self._entries.items() if name not in live]:
                self._close(entry)
            for name, booking in live.items():
                entry = self._entries.setdefault(name, Entry(booking))
                entry.active = entry.active or max(booking.start, self.state.now)
                entry.attended |= booking.attended
            if not same or event.guarantees != self._calendar.guarantees:
                self._calendar.guarantees, self._plan_at = event.guarantees, 0
                self.state.pending.validation = True
                self.enable()
                self._look_ahead()

    def _close(self, entry: Entry) -> None:
        state, name = self.state, entry.booking.id
        clearing.hold(state, entry, {})
        del self._entries[name]
        state.pending.validation, self._plan_at = True, 0
        for job in [job for job in self._named if job.spec.booking == name and not job.run]:
            waiting.rejoin(state, job)

    # A job that names a booking.

    def _entry_for(self, spec: JobSpec) -> Entry | None:
        entry = self._entries.get(spec.booking)
        return entry if entry and entry.booking.team == spec.team else None

    def validate(self, spec: JobSpec) -> Reason | None:
        if spec.booking and self._teams is not None and self._teams.get(spec.booking) != spec.team:
            return reasons.UnknownBooking(spec.booking, spec.team)
        return None

    def may_stay(self, job: Job, until: Seconds) -> Reason | None:
        calendar, run = self._calendar, job.run
        if job in calendar.inside and job not in calendar.carrying_on:
            return None  # That is judged when its booking ends.
        outlook = run and is_protected(job) and self._outlooks.get(run.shape.gpu_class)
        overruns = outlook and endings.in_the_way(
            calendar, outlook, job, until + tuning.START_SLACK
        )
        return reasons.WouldOverrunBooking() if overruns else None

    def validate_shape(self, spec: JobSpec, shape: Shape, interruptible: bool) -> Reason | None:
        if shape.gpu_class and (entry := self._entry_for(spec)):
            booking = entry.booking
            if shape.gpu_class != booking.gpu_class or shape.gpus > booking.gpus:
                return reasons.OutsideBooking(booking.id, booking.gpu_class, booking.gpus)
        return None

    def interruptible(self, spec: JobSpec) -> bool | None:
        return False if self._entry_for(spec) else None

    def constrain(self, spec: JobSpec, shape: ShapeSpec) -> ShapeSpec:
        if shape.gpu_class not in self._outlooks:
            return shape
        if (limit := self._calendar.limit(spec, shape.gpu_class)) < math.inf:
            shape = shape.tagged(Limited(limit))
        if (entry := self._entry_for(spec)) and entry.booking.gpu_class == shape.gpu_class:
            return replace(shape.tagged(Booked(spec.booking)), expedited=True, pool_margin=0)
        return shape

    def pre_enqueue(self, job: Job, gate: Reason | None) -> Reason | None:
        if job.parent or not (entry := self._entry_for(job.spec)):
            return gate
        if (start := entry.booking.start) > self.state.now:
            return gate or reasons.BookingNotOpen(entry.booking.id, start)
        job.since = max(job.since, start)
        return gate

    def job_changed(self, job: Job) -> None:
        calendar, now = self._calendar, self.state.now
        if job.spec.booking and not job.state.ended:
            self._named[job] = None
        else:
            self._named.pop(job, None)
        entry = job.run and calendar.entry_of(job.run.shape)
        if entry and entry.booking.start <= now:
            calendar.inside[job], entry.attended = entry.booking, True
        elif booking := calendar.inside.pop(job, None):
            calendar.carrying_on.discard(job)
            if entry := self._entries.get(booking.id):
                entry.active = now
        for outlook in self._outlooks.values():
            outlook.note(job)

    # All other jobs.

    def bar(self, bucket: Bucket) -> Reason | None:
        outlook = self._outlooks.get(bucket.shape.gpu_class)
        return fences.over_count(self._calendar, outlook, bucket) if outlook else None

    def usable(self, bucket: Bucket) -> int:
        return self._usable_at(bucket, self.state.now) if self._entries else -1

    def _usable_at(self, bucket: Bucket, start: Seconds) -> int:
        nodes = -1
        for fence in fences.fenced(self._calendar, bucket, start).values():
            nodes &= ~fence
        return nodes

    def claimable(self, bucket: Bucket) -> int:
        """Those that will still be open to it when the room is ready."""
        calendar, rules = self._calendar, self.state.policy.preemption
        if not (outlook := self._outlooks.get(bucket.shape.gpu_class)):
            return -1
        own, lead = calendar.entry_of(bucket.shape), calendar.lead()
        if own:
            return 0 if own.victims else self.usable(bucket)
        ready = self.state.now + lead + rules.patience
        if not bucket.exempt and outlook.overrun_by(bucket, ready):
            return 0
        nodes = self._usable_at(bucket, ready)
        if bucket.exempt or bucket.account.entitles(bucket.gpus, bucket.interruptible):
            return nodes
        for entry in self._entries.values():
            if self.state.now < entry.booking.start - lead <= ready:
                nodes &= ~mask([*entry.room])
        return nodes

    # Acting.

    def node_updated(self, node: Node) -> None:
        self._plan_at = 0

    def review(self) -> Iterable[Seconds]:
        """A running job's time limit may have changed."""
        self._plan_at = 0
        return ()

    def policy_changed(self) -> None:
        self._plan_at = 0

    def before_cycle(self) -> None:
        state, calendar = self.state, self._calendar
        if not (self._outlooks or calendar.inside or self._recalled):
            return
        self._follow_clock()
        lead = calendar.lead()
        near = [e for e in self._entries.values() if e.booking.start - lead <= state.now]
        wanting = (e for e in near if calendar.unused(e.booking) and not calendar.lends(e.booking))
        due = state.now >= self._plan_at
        if due or self._recalled or any(entry.held for entry in near) or any(wanting):
            claims.settle(state)  # Or room that victims have just left would look free.
            self._start_jobs(near)
            self._plan()
            self._start_jobs(near)
        for job, booking in list(calendar.inside.items()):
            ending = state.now >= booking.end - lead and job.run and not job.run.stop
            if ending and endings.see_out(calendar, self._outlooks.get(booking.gpu_class), job):
                self._plan_at = 0
                self._plan()
        moments = [
            t for booking in calendar.inside.values() for t in (booking.end - lead, booking.end)
        ]
        patience = state.policy.governance.bookings.release_after
        for entry in self._entries.values():
            start, end = entry.booking.start, entry.booking.end
            moments += [start - lead, start, entry.active + patience, end]
        cancel(self._timer)
        if later := [when for when in moments if when > state.now]:
            self._timer = state.timers.set(min(later), lambda: None)

    def _start_jobs(self, near: list[Entry]) -> None:
        for entry in near:
            wanted = entry.held and self._calendar.waiting_in(entry)
            if wanted and clearing.start_jobs(self._calendar, entry):
                self._plan()

    def _follow_clock(self) -> None:
        state = self.state
        patience = state.policy.governance.bookings.release_after
        for job in [job for job in self._named if isinstance(job.gate, reasons.BookingNotOpen)]:
            if isinstance(job.gate, reasons.BookingNotOpen) and job.gate.start <= state.now:
                waiting.rejoin(state, job)
        for entry in [e for e in self._entries.values() if e.booking.start <= state.now]:
            booking = entry.booking
            entry.attended = entry.attended or any(
                self._entry_for(j.spec) is entry for j in self._named
            )
            if state.now >= booking.end:
                self._close(entry)
            elif not entry.attended and self._calendar.is_idle(entry):
                state.out.append(Report("", BookingReleased(booking.id, booking.team, patience)))
                self._released.add(booking.id)
                self._close(entry)

    def _look_ahead(self) -> None:
        calendar, bookings = self._calendar, [entry.booking for entry in self._entries.values()]
        classes = dict.fromkeys(
            [b.gpu_class for b in bookings] + [g.gpu_class for g in calendar.guarantees]
        )
        self._outlooks = {
            name: Outlook(calendar, self.state.ledger.pool(name), bookings, calendar.guarantees)
            for name in classes
        }

    def _plan(self) -> None:
        """Choose the rooms, and hold and clear those that are due."""
        state, calendar = self.state, self._calendar
        if state.now >= self._plan_at:
            self._plan_at = state.now + tuning.BOOKINGS_REPLANNED
            self._look_ahead()
        for gpu_class in {**self._outlooks, **self._recalled}:
            chosen = choose_rooms(calendar, calendar.bookings(gpu_class))
            entries = [self._entries[booking.id] for booking in chosen]
            for entry in entries:
                choice = chosen[entry.booking]
                state.cluster.freed |= mask([n for n in entry.home if n not in choice.home])
                entry.home, entry.room = choice.home, choice.room
                entry.short = offers.shortage(self._outlooks[gpu_class], entry.booking, choice)
                clearing.hold(state, entry, clearing.wanted(calendar, entry))
            if told := clearing.recall(calendar, entries, self._recalled.pop(gpu_class, ())):
                self._recalled[gpu_class] = told

    # Questions.

    def bookings(self) -> Iterable[BookingView]:
        calendar, now = self._calendar, self.state.now
        for entry in self._entries.values():
            booking = replace(entry.booking, attended=entry.attended)
            jobs = [job for job in self._named if self._entry_for(job.spec) is entry]
            used = (load[0] for job in jobs if job.run for load in job.run.loads)
            stage = Stage.CLEARING if booking.start - calendar.lead() <= now else Stage.BOOKED
            yield BookingView(
                booking,
                Stage.OPEN if booking.start <= now else stage,
                used=calendar.used(booking),
                waiting_jobs=sum(not job.run for job in jobs),
                nodes=tuple(sorted({node.name for node in (*used, *entry.home)})),
                short=entry.short,
            )

    def judge(self, proposal: Booking | Sequence[FutureGuarantee]) -> Reason | None:
        if isinstance(proposal, Booking):
            return offers.Offer(self._calendar, proposal).refusal()
        return offers.broken_by(self._calendar, proposal)

    def reason(self, job: Job) -> Reason | None:
        entry = self._entry_for(job.spec)
        if entry and entry.victims and not self.bar(job.buckets[0]):
            return reasons.BookingBeingCleared(job.spec.booking, tuple(v.id for v in entry.victims))
        return None

    def explain(self, bucket: Bucket) -> Reason | None:
        calendar, cluster = self._calendar, self.state.cluster
        own, fenced = (
            calendar.entry_of(bucket.shape),
            fences.fenced(calendar, bucket, self.state.now),
        )
        others = [entry for entry in self._entries.values() if entry is not own]
        with self.state.what_if():
            cluster.give([(node, n, ()) for entry in others for node, n in entry.held.items()])
            nodes = mask(place(cluster, bucket.shape, cluster.owned) or [])
        for entry in others:
            if (held := nodes & mask([*entry.held])) or nodes & fenced.get(entry, 0):
                lent = not (held or bucket.account.entitles(bucket.gpus, bucket.interruptible))
                return fences.kept_for(calendar, entry, bucket, lent)
        return None

    def notes(self, job: Job) -> Iterable[str]:
        name, now = job.spec.booking, self.state.now
        if entry := self._entry_for(job.spec):
            start, end = entry.booking.start, entry.booking.end
            begins = f"begins in {span(start - now)} and " if start > now else ""
            yield (
                f"Booking {name} {begins}ends in {span(end - now)}. The job is stopped then only "
                "if its GPUs are promised to others."
            )
            if entry.short:
                yield f"As things stand, booking {name} lacks {entry.short} of its GPUs."
        elif name and self._teams and self._teams.get(name) == job.spec.team:
            yield f"Booking {name} is over, so the job is scheduled as any other."

    def revise(self, only: Job | None, estimates: dict[Job, Estimate]) -> dict[Job, Estimate]:
        if not only or only.spec.booking:
            of_booked(self._calendar, self._named, estimates)
        for outlook in self._outlooks.values():
            of_others(self._calendar, outlook, only, estimates)
        return estimates
