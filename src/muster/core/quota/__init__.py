"""Whether quota lets a bucket's next job start: the ceiling, the guarantee and the shared pool.

`limits` adds caps, parents' ceilings and lending limits. `size` judges a job at submission.
"""

import math
from collections.abc import Collection, Sequence

from muster.core.api.model import Priority
from muster.core.api.reasons import Reason
from muster.core.api.reasons.limits import Limited
from muster.core.api.reasons.waits import OverCeiling, Paused, SharedPoolFull
from muster.core.quota import limits
from muster.core.state import Account, Bucket, Job, Run, State
from muster.core.state.records import RANKS, Cap

Shortage = OverCeiling | SharedPoolFull | Limited
"""The refusals that end when other jobs do."""


def refusal(state: State, bucket: Bucket) -> Reason | None:
    """Buckets refused here are asked again whenever a job of their class leaves."""
    return barred(state, bucket) or shortage(bucket)


def barred(state: State, bucket: Bucket) -> Reason | None:
    """An obstacle that no stop would remove."""
    paused = state.brakes.paused_starts
    if paused and (paused := paused & {"", bucket.account.team}):
        return Paused(min(paused))
    return state.hooks.bar(bucket)


def shortage(bucket: Bucket, gone: Sequence[Job] = ()) -> Reason | None:
    """The quota that the job would lack, even with these jobs gone."""
    account = bucket.account
    if bucket.gpus:
        if found := own_shortage(bucket, gone):
            return found
        for reason, _ in limits.breaches(bucket, gone) if account.limited else ():
            return reason
    return account.pool.other_quota.shortage(bucket, gone) if account.pool.other_quota else None


def own_shortage(
    bucket: Bucket, gone: Sequence[Job] = (), beside: Sequence[Bucket] = ()
) -> Reason | None:
    """The same for its ceiling and the shared pool alone, with a job of each of `beside` too."""
    account, gpus, pool = bucket.account, bucket.gpus, bucket.account.pool
    held = account.used + account.held
    if (gone or beside) and account.ceiling < math.inf:
        held += limits.changes(pool, gone, beside)[account]
    if held + gpus > account.ceiling:
        return OverCeiling(account.team, pool.gpu_class, gpus, held, account.ceiling)
    if bucket.interruptible or pool_shortfall(bucket, gone, beside) <= 0:
        return None
    line = account.line()
    protected = sum(min(each.firm, each.protected + each.drawn) for each in line) + account.beyond()
    amounts = protected, account.firm_in_line(), pool.beyond, _shared(bucket, gone)
    return SharedPoolFull(account.team, pool.gpu_class, gpus, *amounts)


def pool_shortfall(
    bucket: Bucket, gone: Sequence[Job] = (), beside: Sequence[Bucket] = ()
) -> float:
    """By how much a non-interruptible job would overflow the shared pool."""
    account, pool = bucket.account, bucket.account.pool
    if gone or beside:
        changes = limits.changes(pool, gone, (bucket, *beside), protected=True)
        if not all(limits.over(each, changes) for each in account.line()):
            return 0
        short = limits.more_of_the_pool(changes)
    elif short := account.beyond(bucket.gpus):
        short -= account.beyond()
    else:
        return 0
    short += pool.beyond - _shared(bucket, gone)
    if short > 0 and pool.claims:
        changes = limits.changes(pool, gone, (bucket, *beside), protected=True)
        return short - limits.counted_twice(pool, pool.accounts.values(), changes)
    return short


def _shared(bucket: Bucket, gone: Sequence[Job]) -> int:
    pool, margin = bucket.account.pool.shared(), bucket.shape.spec.pool_margin
    return max(0, pool - margin) if margin and not limits.promised(bucket, gone) else pool


def rivals(bucket: Bucket, refusal: Reason) -> list[Collection[Job]]:
    """The running jobs whose stop could lift a refusal, in groups that may overlap."""
    account, critical = bucket.account, bucket.priority is Priority.CRITICAL
    if not isinstance(refusal, Shortage):
        return []
    groups: list[Collection[Job]] = [*account.running] if isinstance(refusal, OverCeiling) else []
    for _, where in limits.breaches(bucket) if account.limited and bucket.gpus else ():
        if isinstance(where, Cap):
            groups.append(where.jobs)
        else:
            first = 0 if critical else RANKS // 2
            groups += [rank for other in where for rank in other.running[first:] if rank]
    if critical and not bucket.interruptible and pool_shortfall(bucket) > 0:
        groups += in_shared_pool(account)
    if account.pool.other_quota:
        groups.append(account.pool.other_quota.rivals(bucket))
    return groups


def in_shared_pool(account: Account) -> list[dict[Job, Run]]:
    """The non-interruptible jobs whose end could leave this account more of the pool."""
    line = account.line()
    return [
        rank
        for other in account.pool.accounts.values()
        if other.beyond() or other in line or (other.over() and other.estate is account.estate)
        for rank in other.running[: RANKS // 2]
    ]


def may_protect(run: Run) -> bool:
    """Whether an interruptible run could have started as a non-interruptible one."""
    account, pool = run.account, run.account.pool
    if pool.other_quota and not pool.other_quota.may_protect(run):
        return False
    more = account.beyond(run.gpus) - account.beyond()
    if account.beyond(run.gpus) and pool.beyond + more > pool.shared() - run.shape.spec.pool_margin:
        return False
    return all(
        (beyond := limits.beyond(family.accounts, {account: run.gpus}))
        <= family.cap.most - family.peak
        or beyond == limits.beyond(family.accounts, {})
        for family in account.families
    )


def would_readmit(job: Job, run: Run) -> bool:
    """Whether an interruptible job that stopped now could start again at once."""
    account = run.account
    if account.limited and not limits.has_room_again(account, job):
        return False
    if account.pool.other_quota and not account.pool.other_quota.has_room_again(job):
        return False
    return account.used + account.held <= account.ceiling
