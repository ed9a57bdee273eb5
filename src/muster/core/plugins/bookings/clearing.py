"""Holds a booking's room from just before its start, recalls what is on it, and starts its jobs."""

from collections import Counter
from collections.abc import Iterable, Sequence

from muster.core import quota, tuning
from muster.core.api.model import Seconds
from muster.core.cycle import claiming
from muster.core.jobs import runs
from muster.core.order import sort_key
from muster.core.placement.fit import place
from muster.core.placement.shapes import current
from muster.core.plugins.bookings.calendar import Calendar, Entry, Room, is_recalled
from muster.core.plugins.bookings.reasons import NotNeededForBooking, RecalledForBooking
from muster.core.plugins.bookings.rooms import borrowed, pick, recallable_at
from muster.core.preemption.rights import Rights
from muster.core.state import Bucket, Job, Node, State
from muster.core.state.families import Bound, ceilings
from muster.core.state.loads import loads_held_by, mask


def start_jobs(calendar: Calendar, entry: Entry) -> bool:
    """Booked jobs go before the queue, and pass its reservations. Say whether any got room."""
    state, served, tried = calendar.state, False, set[Bucket]()
    own, later = mask([*entry.room, *entry.home]), Counter[Node]()
    for other in calendar.entries.values():
        later.update(other.held if other.booking.start > state.now else {})
    # A later booking may hold the same GPUs, or others there that jobs have yet to leave.
    opened = [(n, gpus + min(later[n], max(0, -n.free)), ()) for n, gpus in entry.held.items()]
    state.cluster.give(opened)
    while buckets := [b for b in calendar.waiting_in(entry) if b not in tried]:
        bucket = min(buckets, key=lambda bucket: sort_key(state, bucket))
        job, shape, cluster = bucket.head, current(state, bucket.shape), state.cluster
        places = (own, cluster.owned & state.hooks.usable(bucket))
        found = (place(cluster, shape, nodes, True, job.old_nodes) for nodes in places)
        if not quota.refusal(state, bucket) and (nodes := next(filter(None, found), None)):
            runs.start(state, job, shape, nodes)
        # Covered work may be on its nodes, which can only be moved, and only for a job.
        elif entry.victims or claiming.claim(state, bucket, Rights(state, bucket)) is not None:
            tried.add(bucket)
            continue
        served = True
    state.cluster.take(opened)
    return served


def wanted(calendar: Calendar, entry: Entry) -> Room:
    """What to keep empty now. Room that has stood idle for long is lent until a job wants it."""
    state = calendar.state
    if state.now < entry.booking.start - calendar.lead():
        return {}
    buckets = calendar.waiting_in(entry)
    if not calendar.is_idle(entry) or any(bucket.shape.pods > 1 for bucket in buckets):
        return entry.room
    need = sum(max(1, bucket.shape.whole_gpus) * len(bucket.waiting) for bucket in buckets)
    ranked = sorted(entry.room, key=lambda node: (node not in entry.held, -node.free))
    return pick(need, Counter(entry.room), ranked)


def hold(state: State, entry: Entry, room: Room) -> None:
    """A node's free room is negative for as long as jobs are still on what is held."""
    for node in {**entry.held, **room}:
        if (more := room.get(node, 0) - entry.held.get(node, 0)) < 0:
            state.cluster.freed |= node.bit
            state.pending.released[
                state.ledger.account(entry.booking.team, node.spec.gpu_class)
            ] = None
        elif more and node.claims:
            state.pending.claims.update(node.claims)
    state.cluster.give([(node, gpus, ()) for node, gpus in entry.held.items()])
    state.cluster.take([(node, gpus, ()) for node, gpus in room.items()])
    entry.held = room


def recall(calendar: Calendar, entries: Sequence[Entry], told: Iterable[Job]) -> list[Job]:
    """Warn the borrowers that are in the way of these, of one class, and let off the others."""
    state, victims = calendar.state, dict[Job, tuple[Entry, Seconds]]()
    holding = sorted((entry for entry in entries if entry.held), key=lambda e: e.booking.start)
    borrowers = borrowed(calendar, [entry.booking for entry in holding]) if holding else set()
    for entry in entries:
        entry.victims = []
    with state.what_if():
        gone: set[Job] = set()
        for entry in holding:
            if not state.brakes.stops_paused(entry.booking.team):
                entry.victims = _in_the_way(calendar, entry, holding, borrowers, gone)
                due = entry.booking.start - tuning.SETTLING_IN
                victims = {job: (entry, due) for job in entry.victims if job in borrowers} | victims
    for job in told:
        if job not in victims and job.run and is_recalled(job):
            _count_as_gone(state, job, bool(job.run.stop or job.run.notice or job.adds_to))
            runs.withdraw_warning(state, job, NotNeededForBooking())
    for job, (entry, due) in victims.items():
        if not is_recalled(job) and calendar.gone_by(job) > max(state.now, entry.booking.start):
            reason = RecalledForBooking(entry.booking.id, entry.booking.team)
            runs.warn(state, job, reason, max(due, recallable_at(calendar, job)))
            _count_as_gone(state, job, is_recalled(job) or bool(job.run and job.run.leaving))
    return list(victims)


def _count_as_gone(state: State, job: Job, gone: bool) -> None:
    """As under any notice, so that its team's guarantee covers other jobs meanwhile."""
    if (run := job.run) and run.leaving != gone:
        state.ledger.set_leaving(job, run, gone)
        state.pending.released[run.account] = None
        state.touch(run.loads)


def under_ceiling(calendar: Calendar, bound: Bound, entries: Iterable[Entry]) -> float:
    """What a ceiling has left, once the room that is held for bookings is in use."""
    held = (sum(e.held.values()) for e in entries if calendar.account(e.booking) in bound.accounts)
    return bound.most - sum(held) - sum(account.used + account.held for account in bound.accounts)


def _in_the_way(
    calendar: Calendar, entry: Entry, holding: list[Entry], borrowers: set[Job], gone: set[Job]
) -> list[Job]:
    """In a trial, take away the jobs that must go from a booking's nodes and ceilings."""
    state, cluster = calendar.state, calendar.state.cluster
    due, leaving = max(state.now, entry.booking.start), list[Job]()
    bounds = ceilings(calendar.account(entry.booking))
    jobs = cluster.running(entry.held) | {
        j: r for b in bounds for a in b.accounts for j, r in a.jobs()
    }

    def lack() -> float:
        over: float = sum(max(0, -node.free) for node in entry.held)
        for bound in bounds:
            freed = sum(j.run.gpus for j in gone if j.run and j.run.account in bound.accounts)
            over += max(0, -under_ceiling(calendar, bound, holding) - freed)
        return over

    def cost(job: Job) -> tuple[float, ...]:
        run = jobs[job]
        lost = run.gpus * run.outlook(state.now, due)[0]
        late = max(due, recallable_at(calendar, job))
        return (
            calendar.gone_by(job) > due,
            not is_recalled(job),
            late,
            not job.adds_to,
            job.priority,
            lost,
            job.order,
        )

    free = (job for job, run in jobs.items() if job not in gone and not run.notice)
    for job in sorted((j for j in free if j in borrowers or calendar.gone_by(j) <= due), key=cost):
        if not lack():
            break
        leaving.append(job)
        gone.add(job)
        cluster.give(loads_held_by(job))
    least = lack()
    for job in leaving[::-1]:  # Put back those that make no difference.
        gone.remove(job)
        cluster.take(loads_held_by(job))
        if lack() > least:
            gone.add(job)
            cluster.give(loads_held_by(job))
    return [job for job in jobs if job in gone]
