"""Keeps work that could not give way off what is promised, and says so."""

from functools import reduce
from operator import or_

from muster.core.api.model import Priority, Seconds
from muster.core.api.reasons import Reason
from muster.core.plugins.bookings.calendar import (
    Calendar,
    Entry,
    is_protected,
    most_covered,
    size_of,
)
from muster.core.plugins.bookings.clearing import under_ceiling
from muster.core.plugins.bookings.outlook import Moment, Outlook
from muster.core.plugins.bookings.reasons import BookingFull, KeptForBooking, KeptForGuarantee
from muster.core.state import Bucket, Node
from muster.core.state.families import ceilings
from muster.core.state.loads import gpus_in


def over_count(calendar: Calendar, outlook: Outlook, bucket: Bucket) -> Reason | None:
    """Why quota that is promised keeps a bucket's next job from starting now."""
    account = bucket.account
    if not bucket.gpus or any(
        claim.bucket is bucket and claim.committed and not claim.held
        for claim in account.pool.claims
    ):
        return None  # Or a job would have been stopped in vain.
    if entry := calendar.entry_of(bucket.shape):
        booking, used = entry.booking, calendar.used(entry.booking)
        full = BookingFull(booking.id, booking.gpu_class, bucket.gpus, used, booking.gpus)
        return full if used + bucket.gpus > booking.gpus else None
    if bucket.priority is Priority.CRITICAL:
        return None
    if moment := outlook.overrun_by(bucket, calendar.state.now):
        return _kept_at(calendar, moment, bucket)
    holding = [entry for entry in calendar.entries.values() if entry.held]
    entitled = account.entitles(bucket.gpus, bucket.interruptible)
    for bound in ceilings(account) if holding else ():
        for entry in holding:
            other = calendar.account(entry.booking)
            binds = other in bound.accounts and (other is account or not entitled)
            if binds and bucket.gpus > under_ceiling(calendar, bound, holding):
                return kept_for(calendar, entry, bucket, lent=False)
    return None


def _kept_at(calendar: Calendar, moment: Moment, bucket: Bucket) -> Reason | None:
    if entries := [calendar.entries[b.id] for b in moment.bookings if b.id in calendar.entries]:
        entry = max(entries, key=lambda entry: entry.booking.start)
        return kept_for(calendar, entry, bucket, lent=not entry.held)
    if not (rise := moment.rise):
        return None  # Its booking has just ended.
    return KeptForGuarantee(rise.team, rise.gpu_class, rise.gpus, rise.start - calendar.state.now)


def kept_for(calendar: Calendar, entry: Entry, bucket: Bucket, lent: bool) -> KeptForBooking:
    booking, now = entry.booking, calendar.state.now
    facts = booking.id, booking.team, booking.gpu_class, booking.gpus
    times = max(0, booking.start - now), booking.end - now
    return KeptForBooking(*facts, *times, lent, bucket.interruptible)


def fenced(calendar: Calendar, bucket: Bucket, start: Seconds) -> dict[Entry, int]:
    """The nodes that each booking denies a job which would start then."""
    gpu_class, cluster = bucket.shape.gpu_class, calendar.state.cluster
    nodes = cluster.of_class(gpu_class)
    if not nodes & (nodes - 1) or not _could_not_give_way(calendar, bucket):
        return {}  # On one node, a count says all.
    until, own = calendar.would_stay_until(bucket, start), calendar.entry_of(bucket.shape)
    others = [
        entry
        for entry in calendar.entries.values()
        if entry is not own and entry.booking.gpu_class == gpu_class and not entry.booking.scattered
    ]
    fences = {}
    for entry in (entry for entry in others if entry.booking.start < until):
        closed = (n for n in entry.home if not _has_room_beside(calendar, entry, others, n, bucket))
        fences[entry] = sum(node.bit for node in closed if not (own and node in own.home))
    # Guaranteed work is let in where it must be, beginning with the booking that is furthest off.
    for entry in () if own else sorted(fences, key=lambda entry: -entry.booking.start):
        if _has_a_right_to_more(calendar, bucket, nodes & ~reduce(or_, fences.values())):
            del fences[entry]
    return fences


def _could_not_give_way(calendar: Calendar, bucket: Bucket) -> bool:
    """A borrower may come under its team's guarantee, and can then only be moved, or not at all."""
    job, account, lead = bucket.head, bucket.account, bucket.shape.lead
    if job.adds_to:
        return False
    if is_protected(job) or account.entitles(bucket.gpus, True):
        return True
    if bucket.gpus > most_covered(account) or (job.spec.checkpoint_every and job.spec.restartable):
        return False
    # In place of one that fills its nodes, the booking can take others.
    return bool(calendar.state.empty.free.at_least(lead.gpus + 1) & lead.allowed)


def _has_room_beside(
    calendar: Calendar, entry: Entry, others: list[Entry], node: Node, bucket: Bucket
) -> bool:
    at = max(calendar.state.now, entry.booking.start)
    along = (e for e in others if e.booking.start <= at < e.booking.end)
    left = size_of(node) - min(bucket.shape.gpus, node.spec.gpus)
    left -= sum(other.home.get(node, 0) for other in along)
    for job, load in node.jobs.items() if left >= 0 else ():
        stays = is_protected(job) or (job.run and job.run.account.covers(job))
        left -= gpus_in(load) if stays and calendar.gone_by(job) > at else 0
    for claim in node.claims:
        left -= sum(gpus_in(load) for load in claim.loads if load[0] is node)
    return left >= 0


def _has_a_right_to_more(calendar: Calendar, bucket: Bucket, others: int) -> bool:
    """Guaranteed and critical work has, if the `others` could not give it enough GPUs."""
    cluster, critical = calendar.state.cluster, bucket.priority is Priority.CRITICAL
    if not (critical or bucket.account.entitles(bucket.gpus, bucket.interruptible)):
        return False
    lacking = bucket.gpus - cluster.free.total(others)
    for node in cluster.each(others & cluster.available):
        if lacking <= 0:
            break
        for job, load in node.jobs.items():
            assert job.run
            stoppable = job.interruptible or (critical and job.priority < Priority.CRITICAL)
            own = job.run.account is bucket.account and not bucket.interruptible
            lacking -= (
                gpus_in(load) if stoppable and (own or not job.run.account.covers(job)) else 0
            )
    return lacking > 0
