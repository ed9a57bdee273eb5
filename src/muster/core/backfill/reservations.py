"""Set nodes and quota aside for blocked jobs, so that smaller ones do not starve them.

A reservation floats: whenever better nodes come free, they replace its worst. It is a matter of
order, not of right, so a wrong guess about a run time can delay a job but never break a rule.
"""

import math
from itertools import chain, islice

from muster.core import quota, tuning
from muster.core.api.model import Seconds
from muster.core.backfill import yields_to
from muster.core.backfill.rationing import drop, is_huge, may_reserve, set_nodes, wants
from muster.core.fair_share import behind, owed
from muster.core.placement.counters import room_for, too_low
from muster.core.preemption.rights import Rights
from muster.core.preemption.victims import Prices, VictimSearch
from muster.core.state import Bucket, Job, Node, State
from muster.core.state.loads import loads_of, mask
from muster.core.state.records import Reservation


def reserve(state: State, bucket: Bucket, rights: Rights) -> None:
    """Give a blocked bucket a reservation if it may have one, or bring its own up to date."""
    if not wants(bucket) or bucket.reserved_in == state.queue.cycles:
        return  # Once a cycle, or two reservations could go on trading nodes.
    pool, bucket.reserved_in = bucket.account.pool, state.queue.cycles
    if not bucket.reservation and not may_reserve(state, bucket, rights):
        return
    refusal = quota.refusal(state, bucket)
    own = bucket.reservation.nodes if bucket.reservation else 0
    if bucket.reservation and _still_best(state, bucket.reservation, bool(refusal)):
        return
    others = [r for r in state.reservations() if r.bucket is not bucket]
    cluster, shape, debt = state.cluster, bucket.shape, owed(state, bucket)
    short, contested = max(0, debt or 0), debt is not None and len(bucket.waiting) > 1
    spared = {bucket.account.team, *(behind(state, pool) if short else ())} if contested else set()
    insists = rights.urgency.insists or short > 0
    taken = sum(r.nodes for r in others if not (insists and yields_to(state, r, bucket)))
    usable = cluster.available & ~taken & state.hooks.claimable(bucket)
    prices = Prices(lambda job: _wait_for(state, rights, job, spared))
    indexes = [cluster.free, state.clearable.up_to(rights.highest), state.empty.free]
    search = VictimSearch(cluster, prices, indexes, own)
    rooms = search.candidates(shape, usable)[:1]
    quota_frees = when_quota_frees(state, bucket) if refusal else state.now
    if not rooms or quota_frees is None or not isinstance(refusal, quota.Shortage | None):
        drop(state, bucket)
        return
    blocking = [job for job in rooms[0].victims if job.run and not rights.to_stop(job, job.run)]
    if _too_far_off(state, bucket, blocking, quota_frees):
        drop(state, bucket)
        return
    if not bucket.reservation:
        state.queue.reservations_made += 1
        bucket.reservation = Reservation(bucket, state.queue.reservations_made, state.now)
        pool.reservations.append(bucket.reservation)
    reservation = bucket.reservation
    reservation.blockers, reservation.chosen = rooms[0].victims, state.now
    reservation.version = state.queue.version
    reservation.due = max(quota_frees, state.now + _last_end(state, blocking, tuning.DUE_QUANTILE))
    # If quota would still be the obstacle once the room is clear, idle nodes would help nobody.
    futile = refusal and quota.shortage(bucket, rooms[0].victims)
    nodes, rooms = (0, []) if futile else (rooms[0].extent() & usable, rooms)
    # A team that is owed more than one job's room gathers it for several at once.
    for _ in range(min(len(bucket.waiting), round(short / (bucket.gpus or 1))) - 1):
        if futile or not (more := search.candidates(shape, usable & ~nodes)):
            break
        rooms.append(more[0])
        nodes |= more[0].extent() & usable
    reservation.loads = [load for room in rooms for load in loads_of(shape, room.nodes)]
    for other in others:
        if other.nodes & nodes:
            other.nodes &= ~nodes
            other.loads = [load for load in other.loads if not load[0].bit & nodes]
            other.chosen = -math.inf
    set_nodes(state, reservation, nodes)


def _last_end(state: State, jobs: list[Job], surest: float) -> Seconds:
    """When the last of them is likely to end. The more they are, the likelier that one is late."""
    quantile = min(surest, 0.5 ** (1 / len(jobs))) if jobs else 0
    ends = ((job, job.time_left(state.now, quantile)) for job in jobs)
    return max((job.likely_left(state.now) if end is None else end for job, end in ends), default=0)


def _too_far_off(state: State, bucket: Bucket, blocking: list[Job], quota_frees: Seconds) -> bool:
    """A large part of a class is not left to drain for days, until its job has waited for long."""
    if bucket.shape.pods == 1 or not is_huge(bucket) or bucket.exempt:
        return False
    drain = max(quota_frees - state.now, _last_end(state, blocking, 1))
    return drain > tuning.LONGEST_DRAIN + tuning.DRAIN_EARNED * bucket.head.wait(state.now)


def _still_best(state: State, reservation: Reservation, over_quota: bool) -> bool:
    """Whether it was chosen lately, its nodes are all still up, and no better one is free."""
    cluster, nodes = state.cluster, reservation.nodes
    stale = state.now >= reservation.chosen + tuning.RETHINK
    if stale or reservation.version != state.queue.version:
        return False
    if not nodes:
        return over_quota
    if nodes & too_low(cluster, reservation.bucket.shape.whole_gpus):
        return False  # Jobs on other nodes may have taken what it needs of a cap.
    own = mask([load[0] for load in reservation.loads])
    return nodes & cluster.free.at_least(0) == own and not _could_improve(state, reservation)


def has_gained(state: State, bucket: Bucket, freed: int) -> bool:
    held = bucket.reservation
    return bool(held and (held.nodes & freed or _could_improve(state, held)))


def _could_improve(state: State, reservation: Reservation) -> bool:
    """Whether a node of its domain is free for one of its pods, and is nobody's yet."""
    cluster, shape = state.cluster, reservation.bucket.shape
    free = room_for(cluster, shape.lead.gpus, shape.lead.allowed & ~cluster.reserved)
    if not (free and reservation.nodes):
        return False
    domains = cluster.domains(cluster.depth(shape.spec.within))
    return any(domain.nodes & free and domain.nodes & reservation.nodes for domain in domains)


def _wait_for(state: State, rights: Rights, job: Job, spared: set[str]) -> float | None:
    run = job.run
    if not run or run.notice or run.stuck:
        return None
    if run.stop:
        return 0
    left = job.likely_left(state.now)
    # A team that is behind hands its nodes on to its next jobs, so a long queue drains others.
    if run.account.team in spared and run.gpus in run.account.waiting_sizes:
        return left + tuning.OWN_NODE_PENALTY
    if job.interruptible and rights.to_stop(job, run):
        lost = 0 if run.checkpoint_every else state.now - job.since
        return min(left, tuning.RECALL_TIME * len(run.loads) ** 2 + lost)
    return left


def when_quota_frees(state: State, bucket: Bucket) -> Seconds | None:
    """The soonest that enough quota is likely to be free, or None if it never can be."""
    account, pool = bucket.account, bucket.account.pool
    if bucket.gpus > account.ceiling:
        return None
    if not bucket.interruptible and bucket.gpus > account.guarantee_in_line() + pool.shared():
        return None
    short = account.used + account.held + bucket.gpus - account.ceiling
    holders = account.running
    if short <= 0:
        short = quota.pool_shortfall(bucket)
        holders = quota.in_shared_pool(account)
    stride = 1 + sum(map(len, holders)) // tuning.QUOTA_SAMPLE
    sample = islice(chain(*holders), 0, None, stride)
    ends = sorted((job.time_left(state.now, 0.5) or 0, job.run.gpus) for job in sample if job.run)
    for left, gpus in ends:
        short -= gpus * stride
        if short <= 0:
            return state.now + left
    return state.now + (ends[-1][0] if ends else 0)


def served(state: State, reservation: Reservation, nodes: list[Node]) -> None:
    """The job for which room was set aside starts on these nodes.

    Any others that are being drained pass to the next job, or a bucket that keeps inheriting its
    own nodes would never gain one more.
    """
    bucket, used = reservation.bucket, mask(nodes)
    alone = bucket.account.pool.reservations == [reservation] and bucket.shape.pods == 1
    rest = reservation.nodes & ~used
    if rest and ((alone and rest == reservation.nodes) or (owed(state, bucket) or 0) > 0):
        set_nodes(state, reservation, rest)
        reservation.loads = [load for load in reservation.loads if load[0].bit & rest]
        reservation.chosen = -math.inf
    else:
        drop(state, bucket)
