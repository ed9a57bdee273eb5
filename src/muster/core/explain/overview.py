"""Turn the state into read-only views."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from muster.core.api.model import Health, Past, Tier
from muster.core.api.reasons import Reason
from muster.core.api.views import ClassView, JobView, NodeView, Overview, ReservationView, TeamView
from muster.core.state import Account, Bucket, Job, Node, Pool, State
from muster.core.state.loads import gpus_in


def job_view(state: State, job: Job, reason: Reason) -> JobView:
    run = job.run
    shape = run.shape if run else job.shapes[0]
    warned = run.warned if run and not run.stop else None
    return JobView(
        spec=job.spec,
        state=job.state,
        since=job.since,
        gpus=shape.gpus + sum(each.run.gpus for each in job.added if each.run),
        interruptible=job.interruptible,
        past=Past(job.runs, job.failures, job.waited, job.saved),
        reason=reason,
        placement=job.placement() if run else None,
        tier=run.account.tier(job) if run else None,
        stop_at=warned.stop_at if warned else None,
        time_limit=state.ledger.limits.time_limit(job.spec, shape.gpu_class),
    )


def node_views(state: State, nodes: Iterable[Node]) -> Iterator[NodeView]:
    held: dict[str, list[str]] = {}
    for reservation in state.reservations():
        for node in state.cluster.each(reservation.nodes if reservation.bucket.waiting else 0):
            held[node.name] = [reservation.bucket.head.id]
    return (
        NodeView(
            spec=replace(node.spec, health=node.health),
            free=max(0, node.free) if node.health is Health.UP else 0,
            outside=node.outside[0],
            jobs=_gpus_by_job(node),
            held_for=(*(claim.job.id for claim in node.claims), *held.get(node.name, ())),
            quarantined=bool(node.bit & state.cluster.withheld),
        )
        for node in sorted(nodes, key=state.cluster.path)
        if node not in state.cluster.removed
    )


def _gpus_by_job(node: Node) -> dict[str, float]:
    found: dict[str, float] = {}
    for job, load in node.jobs.items():
        name = (job.adds_to or job).id
        found[name] = found.get(name, 0) + gpus_in(load)
    return found


def reservation_views(state: State) -> Iterable[ReservationView]:
    for reservation in state.reservations():
        if (bucket := reservation.bucket).waiting:
            nodes = tuple(sorted(node.name for node in state.cluster.each(reservation.nodes)))
            whose = bucket.head.id, bucket.account.team, bucket.shape.gpu_class, bucket.shape.gpus
            yield ReservationView(*whose, nodes, reservation.made, reservation.due)


def overview(state: State) -> Overview:
    apart = {name for (_, name), account in state.ledger.unpooled.items() if account.used}
    named = [(name, pool) for name, pool in sorted(state.ledger.pools.items()) if name]
    pools = [p for name, p in named if p.installed or p.guaranteed or p.usage.gpus or name in apart]
    return Overview(
        [class_view(state, pool) for pool in pools],
        [
            _team_view(state, account)
            for pool in pools
            for account in pool.teams()
            if account.team in state.policy.teams or account.used
        ],
        list(state.hooks.resources()),
    )


def class_view(state: State, pool: Pool) -> ClassView:
    cluster = state.cluster
    nodes = cluster.of_class(pool.gpu_class)
    free = cluster.free.total(nodes)
    with_room = cluster.each(nodes & cluster.free.at_least(1))
    scattered = sum(node.free for node in with_room if node.free < node.spec.gpus)
    return ClassView(
        gpu_class=pool.gpu_class,
        installed=pool.installed,
        down=_down(state, pool) if pool.down else 0,
        used=pool.usage.gpus,
        free=free,
        guaranteed=pool.guaranteed,
        spares=pool.spares,
        shared_pool=pool.shared(),
        shared_used=pool.beyond,
        fragmentation=scattered / free if free else 0,
    )


def _down(state: State, pool: Pool) -> int:
    """A GPU that a job still holds counts as used, whatever is wrong with it or its node."""
    down, cluster, nodes = 0, state.cluster, state.cluster.of_class(pool.gpu_class)
    absent = list(cluster.each(nodes & ~cluster.available))
    only_those = sum(node.spec.gpus for node in absent) == pool.down
    for node in absent if only_those else cluster.each(nodes):
        if out := node.spec.unhealthy_gpus if node.health is Health.UP else node.spec.gpus:
            down += min(out, max(0, int(node.spec.gpus - sum(map(gpus_in, node.jobs.values())))))
    return down


def _waiting(state: State, bucket: Bucket) -> int:
    """A job that accepts several classes counts in its first choice alone."""
    if sum(bool(name) for name in state.ledger.pools) < 2:
        return len(bucket.waiting) + len(bucket.claimants)
    jobs = (*(entry[2] for entry in bucket.waiting), *bucket.claimants)
    return sum(job.buckets[0] is bucket for job in jobs)


def _team_view(state: State, account: Account) -> TeamView:
    by_tier: dict[Tier, float] = Counter()  # type: ignore[assignment]
    apart = state.ledger.unpooled.get((account.team, account.pool.gpu_class))
    for part in filter(None, (*account.parts(), apart)):
        for job, run in part.jobs():
            by_tier[part.tier(job)] += run.gpus
    buckets = [bucket for part in account.parts() for bucket in part.buckets]
    waiting = [(_waiting(state, bucket), bucket.gpus) for bucket in buckets]
    seconds = state.ledger.decay.gpu_seconds
    everyone = seconds(account.pool.usage)
    return TeamView(
        team=account.team,
        gpu_class=account.pool.gpu_class,
        guarantee=int(account.guarantee),
        ceiling=None if account.ceiling == math.inf else int(account.ceiling),
        used=sum(part.used for part in account.parts()),
        by_tier=dict(by_tier),
        waiting_jobs=sum(jobs for jobs, _ in waiting),
        waiting_gpus=sum(jobs * gpus for jobs, gpus in waiting),
        fair_share=account.fair_share,
        recent_share=min(1, seconds(account.usage) / everyone) if everyone > 0.001 else 0,
    )
