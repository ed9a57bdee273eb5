"""The bookings that stand, the jobs that run in them, and how long any job may stay."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from muster.core import tuning
from muster.core.api.bookings import Booking, FutureGuarantee
from muster.core.api.model import JobSpec, Seconds
from muster.core.api.policy.site import Window
from muster.core.plugins.bookings.reasons import RecalledForBooking
from muster.core.state import Account, Bucket, Claim, Job, Node, Shape, State
from muster.core.state.shape import Tag

Room = dict[Node, int]
"""GPUs on each node."""


class Limited(Tag, frozen=True):
    seconds: Seconds  # The time limit. A shape has no such tag if there is none.


class Booked(Tag, frozen=True):
    booking: str


@dataclass(slots=True, eq=False)
class Entry:
    """A booking that is not over."""

    booking: Booking
    active: Seconds = 0  # When it began or was heard of, or a job last left it.
    attended: bool = False
    home: Room = field(default_factory=dict)  # For its unused GPUs; kept free of work that stays.
    room: Room = field(default_factory=dict)  # The same, less work that could only be moved.
    held: Room = field(default_factory=dict)  # What is taken from the free room now.
    victims: list[Job] = field(default_factory=list)
    short: int = 0


class Calendar:
    def __init__(self, state: State) -> None:
        self.state = state
        self.entries: dict[str, Entry] = {}
        self.guarantees: tuple[FutureGuarantee, ...] = ()
        self.drains: tuple[Window, ...] = ()
        self.inside: dict[Job, Booking] = {}  # Running jobs, until the end of their booking.
        self.carrying_on: set[Job] = set()  # Those of them that will not be stopped then.
        self.staying_on: Job | None = None  # In a trial, one that is taken to stay for ever.

    def bookings(self, gpu_class: str) -> list[Booking]:
        return [e.booking for e in self.entries.values() if e.booking.gpu_class == gpu_class]

    def entry_of(self, shape: Shape) -> Entry | None:
        tag = shape.spec.tag(Booked)
        return self.entries.get(tag.booking) if tag else None

    def account(self, booking: Booking) -> Account:
        """Its jobs may be of any kind, so a guarantee for some kinds alone is of no use to it."""
        account = self.state.ledger.account(booking.team, booking.gpu_class)
        return account.other_work if account.scope and account.other_work else account

    def used(self, booking: Booking) -> float:
        """By its jobs, and those for which room is being made."""
        running = (j.run.gpus for j, b in self.inside.items() if j.run and b.id == booking.id)
        tag, claims = Booked(booking.id), self.account(booking).pool.claims
        coming = (c.bucket.gpus for c in claims if c.held and tag in c.bucket.shape.spec.tags)
        return sum(running) + sum(coming)

    def unused(self, booking: Booking) -> int:
        return max(0, math.floor(booking.gpus - self.used(booking)))

    def waiting_in(self, entry: Entry) -> list[Bucket]:
        """The buckets whose next job fits what is left of the booking."""
        booking = entry.booking
        accounts = self.state.ledger.account(booking.team, booking.gpu_class).parts()
        buckets = [b for a in accounts for b in a.buckets if self.entry_of(b.shape) is entry]
        left = booking.gpus - self.used(booking) if buckets else 0
        return [bucket for bucket in buckets if bucket.waiting and 0 < bucket.gpus <= left]

    def is_idle(self, entry: Entry) -> bool:
        """Whether it is long since it began, or since a job last left it."""
        return self.state.now >= entry.active + self.state.policy.governance.bookings.release_after

    def lends(self, booking: Booking) -> bool:
        """Whether it has begun, and no job wants what is left of it."""
        entry = self.entries.get(booking.id)
        return bool(entry and self.is_idle(entry) and not self.waiting_in(entry))

    def lead(self) -> Seconds:
        """How long before its start a booking's room takes no more borrowers."""
        rules = self.state.policy.preemption
        terms = [each for some in self.state.ledger.limits.terms.values() for each in some]
        notice = max([rules.notice, *(each.notice or 0 for each in terms)])
        least_run = max([rules.min_runtime, *(each.min_runtime or 0 for each in terms)])
        return notice + least_run + tuning.SETTLING_IN

    def limit(self, spec: JobSpec, gpu_class: str) -> Seconds:
        return self.state.ledger.limits.time_limit(spec, gpu_class) or math.inf

    def gone_by(self, job: Job) -> Seconds:
        """The latest that a running job can still be there."""
        run = job.run
        assert run
        if run.stuck or job is self.staying_on:
            return math.inf
        if run.stop:
            return self.state.now
        end = run.working_from + self.limit(job.spec, run.shape.gpu_class) + tuning.START_SLACK
        booking = self.inside.get(job)
        return min(end, booking.end) if booking and job not in self.carrying_on else end

    def would_stay_until(self, bucket: Bucket, start: Seconds) -> Seconds:
        """The same for a bucket's job, if it started then."""
        tag, entry = bucket.shape.spec.tag(Limited), self.entry_of(bucket.shape)
        slack = self.state.policy.preemption.restart_cost + tuning.SETTLING_IN
        end = start + slack + tag.seconds if tag else math.inf
        return min(end, entry.booking.end) if entry else end

    def claim_stays_until(self, claim: Claim) -> Seconds:
        return self.would_stay_until(claim.bucket, max(self.state.now, claim.due))

    def closures(self, start: Seconds, end: Seconds) -> Iterator[tuple[Seconds, Seconds, int]]:
        """The maintenance that overlaps this time: from when, until when, and on which nodes."""
        for window in self.state.policy.site.maintenance.windows + self.drains:
            if times := list(islice(_occurrences(window, start, end), tuning.MOST_OFFERS_TRIED)):
                nodes = self.state.cluster.select(window)
                yield from ((begins, ends, nodes) for begins, ends in times)

    def out_of_use(self, start: Seconds, end: Seconds) -> int:
        """The nodes that are not up now, or under maintenance at some point of this time."""
        cluster = self.state.cluster
        nodes = cluster.owned & ~cluster.available & ~cluster.closed
        for _, _, closed in self.closures(start, end):
            nodes |= closed
        return nodes


def _occurrences(window: Window, start: Seconds, end: Seconds) -> Iterator[tuple[Seconds, Seconds]]:
    while (found := window.occurrence(start))[1] > start and found[0] < end:
        yield found
        start = found[1]
        if not window.every:
            return


def is_protected(job: Job) -> bool:
    """A service's replica may be made so at any time, to keep its minimum."""
    return not job.interruptible or bool(job.spec.service)


def is_recalled(job: Job) -> bool:
    warning = job.run and job.run.warning
    return bool(warning and isinstance(warning.reason, RecalledForBooking))


def most_covered(account: Account) -> float:
    return account.guarantee_in_line()


def size_of(node: Node) -> int:
    return max(0, node.spec.gpus - max(node.outside[0], node.spec.unhealthy_gpus))
