"""Whether caps, parents' ceilings and lending limits let a bucket's next job start."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from muster.core.api.model import Priority
from muster.core.api.reasons.limits import FamilyPoolFull, Limited, NotLent, OverLimit
from muster.core.state import Account, Bucket, Claim, Job, Pool, Run
from muster.core.state.families import kept_free
from muster.core.state.ledger import caps_of
from muster.core.state.records import Cap, Family, Reservation

Breach = tuple[Limited, list[Account] | Cap]
"""A refusal, and where to look for jobs whose stop could lift it."""


def breaches(
    bucket: Bucket, gone: Sequence[Job] = (), beside: Sequence[Bucket] = ()
) -> Iterator[Breach]:
    """What would stand in its way with these jobs gone, and one of each of `beside` running."""
    account, pool = bucket.account, bucket.account.pool
    claims = [claim for claim in pool.claims if claim.held]
    coming = [claim.bucket.gpus for claim in claims] + [other.gpus for other in beside]
    most_to_come = bucket.gpus + sum(coming)
    for cap in caps_of(account, bucket.head.spec):
        if cap.used + most_to_come <= cap.most:
            continue
        if cap.hours and (promised(bucket, gone) or not cap.hours.covers(pool.time_of_week)):
            continue
        held = cap.used - _part(cap, gone)
        for claim in claims:
            if cap in caps_of(claim.bucket.account, claim.job.spec):
                held += max(0, claim.bucket.gpus - _part(cap, leaving(claim)))
        held += sum([o.gpus for o in beside if cap in caps_of(o.account, o.head.spec)])
        if held + bucket.gpus > cap.most:
            yield _over(cap, bucket, held), cap
    for family in () if bucket.interruptible else account.families:
        bounded = family.peak and family.cap.most < math.inf
        if bounded and (full := _family_full(family, bucket, gone, beside)):
            yield full, family.accounts
    if pool.lenders:
        up = pool.installed - pool.down
        kept = not_lent(account, bucket.gpus, changes(pool, gone, beside), up)
        if claims and not kept:
            going = dict.fromkeys([*gone, *(job for claim in claims for job in leaving(claim))])
            later = changes(pool, list(going), [*beside, *(claim.bucket for claim in claims)])
            kept = not_lent(account, bucket.gpus, later, up)
        if kept and not promised(bucket, gone):
            yield kept, list(pool.accounts.values())


def set_aside(bucket: Bucket, reservations: list[Reservation]) -> Reservation | None:
    """The first of these reservations whose room under a limit the bucket's job would take."""
    holding = [r for r in reservations if r.bucket.waiting and r.bucket.gpus]
    buckets = [reservation.bucket for reservation in holding]
    blockers = list({job: None for r in holding for job in r.blockers if job.run})
    if not buckets or any(breaches(bucket)):
        return None
    if any(breaches(bucket, (), buckets)) and any(breaches(bucket, blockers, buckets)):
        return min(holding, key=lambda reservation: reservation.due)
    return None


def has_room_again(account: Account, job: Job) -> bool:
    """Whether a running job could be moved without a limit stopping its restart."""
    coming = [(c.bucket.gpus, caps_of(c.bucket.account, c.job.spec)) for c in account.pool.claims]
    return all(
        cap.used + sum(gpus for gpus, caps in coming if cap in caps) <= cap.most
        for cap in account.counted.get(job, ())
    )


def leaving(claim: Claim) -> list[Job]:
    return [n.victim for n in claim.notices if not n.destination and n.victim.run is n.run]


def promised(bucket: Bucket, gone: Sequence[Job]) -> bool:
    """Whether this is about a claim that has stopped a job already.

    Such a claim is excused from hours, margins and lending limits, so that no stop is in vain.
    """
    return any(
        claim.bucket is bucket and claim.committed and not claim.held
        and len(gone) >= len(leaving(claim))
        for claim in bucket.account.pool.claims
    )  # fmt: skip


def _part(cap: Cap, jobs: Sequence[Job]) -> float:
    return sum(cap.jobs.get(job, 0) for job in jobs)


def _over(cap: Cap, bucket: Bucket, held: float) -> OverLimit:
    rule, gpu_class = cap.rule, bucket.account.pool.gpu_class
    name, work = (rule.name, rule.limit.work()) if rule else ("", "work")
    hours = str(cap.hours or "")
    return OverLimit(name, cap.whom, work, hours, gpu_class, bucket.gpus, held, cap.most)


def changes(
    pool: Pool, gone: Sequence[Job], beside: Sequence[Bucket], protected: bool = False
) -> dict[Account, float]:
    """To each account's use, or only to its `protected` use, if these jobs left and those came."""
    found: dict[Account, float] = defaultdict(float)
    for job in gone:
        if job.run and job.run.account.pool is pool and not (protected and job.interruptible):
            found[job.run.account] -= job.run.gpus
    for bucket in beside:
        if not (protected and bucket.interruptible):
            found[bucket.account] += bucket.gpus
    return found


def over(account: Account, changes: Mapping[Account, float]) -> float:
    """Its protected use and its heirs' beyond its own guarantee, after these changes."""
    more = sum(over(heir, changes) - heir.over() for heir in account.heirs)
    return account.over(more + changes.get(account, 0))


def beyond(accounts: Collection[Account], changes: Mapping[Account, float]) -> float:
    """The same for these accounts together, beyond all of their guarantees."""
    return sum(over(a, changes) for a in accounts if not (a.parent and a.parent in accounts))


def more_of_the_pool(changes: Mapping[Account, float]) -> float:
    """What these changes to protected use would add to the use of the shared pool."""
    tops = {account.line()[-1]: None for account in changes}
    return sum(over(top, changes) - top.over() for top in tops)


def _family_full(
    family: Family, bucket: Bucket, gone: Sequence[Job], beside: Sequence[Bucket]
) -> FamilyPoolFull | None:
    """A parent's ceiling keeps its children's guarantees claimable, as the shared pool does."""
    pool = bucket.account.pool
    more = changes(pool, gone, (bucket, *beside), protected=True)
    if not all(over(a, more) for a in bucket.account.line() if a in family.accounts):
        return None
    twice = counted_twice(pool, family.accounts, more)
    if beyond(family.accounts, more) - twice <= family.cap.most - family.peak:
        return None
    return FamilyPoolFull(family.team, pool.gpu_class, bucket.gpus, family.cap.most, family.peak)


def not_lent(
    account: Account, gpus: float, changes: dict[Account, float], capacity: int
) -> NotLent | None:
    """Whether so many more GPUs, after these changes, would eat into what others do not lend."""
    pool = account.pool
    more = sum([change for change in changes.values() if change > 0])
    if pool.usage.gpus + more + gpus + sum(pool.idle.values()) <= capacity:
        return None
    idle = kept_free(pool, {**changes, account: changes.get(account, 0) + gpus})
    kept = sum(idle.values())
    if not kept or pool.usage.gpus + sum(changes.values()) + gpus + kept <= capacity:
        return None
    if gpus + kept <= sum(kept_free(pool, changes).values()):
        return None  # They come out of what its own team keeps.
    return NotLent(pool.gpu_class, gpus, kept, tuple(family.team for family in idle))


def counted_twice(
    pool: Pool, accounts: Collection[Account], gone: Mapping[Account, float]
) -> float:
    """Protected use beyond guarantees that claimants will take over from their own victims.

    Both are counted until the victims have left. `gone` adds to each account's use.
    """
    swaps, least = [], dict(gone)
    for claim in pool.claims:
        bucket = claim.bucket
        if bucket.priority is Priority.CRITICAL and not bucket.interruptible and claim.held:
            notices = [n for n in claim.notices if not n.victim.interruptible]
            runs = [notice.run for notice in notices if notice.victim.run is notice.run]
            swaps.append((bucket, runs))
            least[bucket.account] = least.get(bucket.account, 0) - bucket.gpus
            for run in runs:
                least[run.account] = least.get(run.account, 0) - run.gpus

    def with_only(*parts: Bucket | Run) -> float:
        """With all other swaps left out, which is when these parts count for least."""
        more = {a: n + sum(p.gpus for p in parts if p.account is a) for a, n in least.items()}
        return beyond(accounts, more)

    return sum(with_only(b, *runs) - max(with_only(b), with_only(*runs)) for b, runs in swaps)
