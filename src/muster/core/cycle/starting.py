"""Start a bucket's next job on free room."""

from muster.core import backfill, quota
from muster.core.backfill import reservations
from muster.core.jobs import runs
from muster.core.placement.counters import room_for
from muster.core.placement.fit import place
from muster.core.preemption import claims
from muster.core.state import Bucket, Job, Node, State


def start(state: State, bucket: Bucket, intrude: bool) -> bool:
    """To `intrude` is to use room that is reserved for jobs which must yield to this one."""
    pool = bucket.account.pool
    if quota.refusal(state, bucket):
        pool.over_quota[bucket] = True
        return False
    lead = bucket.shape.lead
    if not state.cluster.free.at_least(lead.gpus) & lead.allowed:
        return False
    if not (job := backfill.within_quota(state, bucket)):
        pool.over_quota.setdefault(bucket, False)
        return False
    nodes = _free_room(state, bucket, job, intrude)
    short = not nodes and state.cluster.reserved and backfill.shortest(bucket)
    if short and short is not job:
        job, nodes = short, _free_room(state, bucket, short, False)
    if not nodes:
        return False
    if len(job.buckets) > 1:
        bucket, nodes = _on_a_better_class(state, bucket, job) or (bucket, nodes)
    if bucket.reservation and job is bucket.head:
        reservations.served(state, bucket.reservation, nodes)
    runs.start(state, job, bucket.shape, nodes)
    return True


def _on_a_better_class(state: State, bucket: Bucket, job: Job) -> tuple[Bucket, list[Node]] | None:
    buckets = state.hooks.sort_classes(job, job.buckets)
    for better in buckets[: buckets.index(bucket)]:
        allowed = not quota.refusal(state, better) and not backfill.quota_due(state, better)[1]
        if allowed and (nodes := _free_room(state, better, job, False)):
            return better, nodes
    return None


def start_on_another_class(state: State, bucket: Bucket) -> bool:
    job = bucket.head
    return any(o is not bucket and o.head is job and start(state, o, False) for o in job.buckets)


def _free_room(state: State, bucket: Bucket, job: Job, intrude: bool) -> list[Node] | None:
    if state.hooks.permit(bucket):
        state.queue.held_back[bucket] = None
        return None
    cluster, shape, protected = state.cluster, bucket.shape, not bucket.interruptible
    others = cluster.reserved & ~(bucket.reservation.nodes if bucket.reservation else 0)
    allowed = cluster.owned & state.hooks.usable(bucket)
    usable = allowed & ~others
    for avoided in state.hooks.avoid(job):
        if nodes := place(cluster, shape, usable & ~avoided, protected, job.old_nodes):
            return nodes
    nodes = place(cluster, shape, usable, protected, job.old_nodes)
    if nodes or not room_for(cluster, shape.lead.gpus, others):
        return nodes
    lent = backfill.open_to(state, bucket, job, intrude) & allowed
    return place(cluster, shape, usable | lent, protected, job.old_nodes) if lent & others else None


def start_claimant(state: State, bucket: Bucket) -> bool:
    """Room that came free elsewhere spares a claimant's victims, if none has been stopped yet."""
    if not room_for(state.cluster, bucket.shape.lead.gpus, -1):
        return False
    for job in reversed(bucket.claimants):
        claim = job.claim
        if claim and claim.bucket is bucket and not claim.committed:
            held = claims.unhold(state, claim)
            if nodes := not quota.refusal(state, bucket) and _free_room(state, bucket, job, False):
                claims.start(state, claim, held, nodes)
                return True
            claims.hold(state, claim)
            break
    return False
