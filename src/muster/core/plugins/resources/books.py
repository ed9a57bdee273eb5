"""Quota of CPU, memory and other resources, kept in a second ledger with a pool for each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from weakref import WeakKeyDictionary

from muster.core.api.model import Priority
from muster.core.api.policy import SchedulingPolicy
from muster.core.api.policy.teams import Team
from muster.core.api.reasons import Reason
from muster.core.plugins.resources.reasons import OverResourceCeiling, ResourcePoolFull
from muster.core.quota import in_shared_pool, limits
from muster.core.state import Account, Bucket, Claim, Job, Need, Run, Shape, State
from muster.core.state.families import Bound, ceilings
from muster.core.state.ledger import Ledger
from muster.core.state.records import cover_rank
from muster.core.state.shape import CPU, PODS

EXTRAS = {"cpu": CPU, "pods": PODS}
"""What nodes and pods call those resources that a policy calls otherwise."""


def scale(resource: str) -> int:
    """The core counts thousandths of a core, and whole units of all else."""
    return 1000 if resource == "cpu" else 1


def _as_classes(team: Team) -> Team:
    guarantee, ceiling = (
        {name: round(amount * scale(name)) for name, amount in amounts.items()}
        for amounts in (team.resources.guarantee, team.resources.ceiling)
    )
    return Team(guarantee=guarantee, ceiling=ceiling, parent=team.parent)


class Books:
    """Each run is entered once for each resource, with its amount of that in place of its GPUs."""

    def __init__(self, state: State, names: list[str]) -> None:
        self._state, self.names = state, names
        teams = {name: _as_classes(team) for name, team in state.policy.teams.items()}
        self.ledger = Ledger(SchedulingPolicy(teams=teams), state.journal)
        self.pools = [self.ledger.pool(name) for name in names]
        self.entries: dict[Job, list[Run]] = {}
        self._amounts: WeakKeyDictionary[Shape, dict[str, int]] = WeakKeyDictionary()

    def needs(self, team: str, shape: Shape) -> list[tuple[Account, int]]:
        if shape not in self._amounts:
            total = Counter[str]()
            for group in shape.spec.groups:  # Pods that replace lost ones have none.
                total.update({name: n * group.pods for name, n in Need.of(group).extras})
            self._amounts[shape] = +Counter({n: total[EXTRAS.get(n, n)] for n in self.names})
        return [(self.ledger.account(team, name), n) for name, n in self._amounts[shape].items()]

    def wants(self, bucket: Bucket) -> list[tuple[Account, int]]:
        return self.needs(bucket.account.team, bucket.shape)

    # What the ledger of GPUs passes on.

    def charge(self, job: Job, run: Run) -> None:
        needs = self.needs(run.account.team, run.shape)
        self.entries[job] = [replace(run, account=a, gpus=n, leaving=False) for a, n in needs]
        for entry in self.entries[job]:
            self.ledger.charge(job, entry)

    def discharge(self, job: Job) -> None:
        for entry in self.entries.pop(job):
            self.ledger.discharge(job, entry)

    def set_leaving(self, job: Job, leaving: bool) -> None:
        for entry in self.entries[job]:
            self.ledger.set_leaving(job, entry, leaving)

    def expect(self, claim: Claim, coming: bool) -> None:
        bucket = claim.bucket
        for account, amount in self.wants(bucket):
            if coming:
                account.coming[cover_rank(bucket)][claim] = amount
            else:
                del account.coming[cover_rank(bucket)][claim]
            account.stay(bucket, amount if coming else -amount)

    # May it start?

    def shortage(
        self, bucket: Bucket, gone: Sequence[Job] = (), beside: Sequence[Bucket] = ()
    ) -> Reason | None:
        return next((reason for reason, _ in self._breaches(bucket, gone, beside)), None)

    def rivals(self, bucket: Bucket) -> list[Job]:
        return [job for _, jobs in self._breaches(bucket, (), ()) for job in jobs if job.run]

    def has_room_again(self, job: Job) -> bool:
        swaps = self._swaps()
        return all(
            self._held(accounts, (), swaps) <= most
            for entry in self.entries[job]
            for accounts, most, _ in ceilings(entry.account)
        )

    def may_protect(self, run: Run) -> bool:
        needs = self.needs(run.account.team, run.shape)
        return not any(_pool_full(a, n, {a: n}) for a, n in needs if a.pool.guaranteed)

    def _breaches(
        self, bucket: Bucket, gone: Sequence[Job], beside: Sequence[Bucket]
    ) -> Iterator[tuple[Reason, Iterator[Job]]]:
        """Each refusal, with the jobs whose stop could lift it."""
        # Whoever came after a claim that has stopped a job has made room for it.
        swaps = [] if limits.promised(bucket, gone) else self._swaps()
        swaps += [(other, []) for other in beside]
        for account, amount in self.wants(bucket):
            name, pool = account.pool.gpu_class, account.pool
            for accounts, most, team in ceilings(account):
                if (held := self._held(accounts, gone, swaps)) + amount > most:
                    amounts = (n / scale(name) for n in (amount, held, most))
                    yield OverResourceCeiling(team, name, *amounts), _jobs_of(accounts)
            if bucket.interruptible or not pool.guaranteed:
                continue
            changes = self._protected(gone, swaps, name)
            changes[account] += amount
            if full := _pool_full(account, amount, changes):
                critical = bucket.priority is Priority.CRITICAL
                yield full, chain(*in_shared_pool(account) if critical else ())

    def _swaps(self) -> list[tuple[Bucket, list[Job]]]:
        return [(c.bucket, limits.leaving(c)) for c in self._state.claims if c.held]

    def _held(
        self,
        accounts: Sequence[Account],
        gone: Sequence[Job],
        swaps: list[tuple[Bucket, list[Job]]],
    ) -> float:
        """The most that these accounts will hold, in whatever order the claims are served."""

        def part(jobs: Sequence[Job]) -> float:
            entries = (entry for job in jobs for entry in self.entries.get(job, ()))
            return sum(entry.gpus for entry in entries if entry.account in accounts)

        held = sum(account.used for account in accounts) - part(gone)
        for bucket, victims in swaps:
            held += max(0, sum(n for a, n in self.wants(bucket) if a in accounts) - part(victims))
        return held

    def _protected(
        self, gone: Sequence[Job], swaps: list[tuple[Bucket, list[Job]]], name: str
    ) -> dict[Account, float]:
        changes: dict[Account, float] = defaultdict(float)
        for job in gone:
            for entry in () if job.interruptible else self.entries.get(job, ()):
                changes[entry.account] -= entry.gpus
        for bucket, _ in swaps:
            for account, amount in () if bucket.interruptible else self.wants(bucket):
                changes[account] += amount
        return defaultdict(float, {a: n for a, n in changes.items() if a.pool.gpu_class == name})

    # Who may stop whom? Only resources of which some team has a guarantee have a say.

    def entitles(self, bucket: Bucket) -> bool:
        """Whether its next job would borrow nothing."""
        if bucket.gpus and not bucket.account.entitles(bucket.gpus, bucket.interruptible):
            return False
        wants = [(account, n) for account, n in self.wants(bucket) if account.pool.guaranteed]
        return bool(wants) and all(a.entitles(n, bucket.interruptible) for a, n in wants)

    def covers(self, job: Job, against: Bucket | None = None) -> bool:
        entries = [entry for entry in self.entries.get(job, ()) if entry.account.pool.guaranteed]
        for account, amount in self.wants(against) if against else ():
            estates = (e.account.estate for e in entries if e.account.pool is account.pool)
            if any(estate and estate.yields(job, account, amount) for estate in estates):
                return False
        return bool(entries) and all(entry.account.covers(job) for entry in entries)

    def recallable(self, bucket: Bucket) -> set[Job]:
        """Jobs whose GPUs are covered, and that borrow what the bucket can get in no other way."""
        found: set[Job] = set()
        for account, amount in self.wants(bucket) if self.entitles(bucket) else ():
            pool = account.pool
            everyone = Bound(list(pool.accounts.values()), pool.installed - pool.down)
            for accounts, most, _ in (everyone, *ceilings(account)) if pool.guaranteed else ():
                if (over := sum(a.staying_total for a in accounts) + amount - most) <= 0:
                    continue
                borrowers = []
                for job, entry in (pair for a in accounts for pair in a.jobs()):
                    if entry.leaving or not (job.interruptible and (run := job.run)):
                        continue
                    if not (run.account.covers(job) if run.gpus else self.covers(job, bucket)):
                        over -= entry.gpus
                    elif not entry.account.covers(job):
                        borrowers.append(job)
                found.update(borrowers if over > 0 else ())
        return found


def _pool_full(
    account: Account, amount: float, changes: dict[Account, float]
) -> ResourcePoolFull | None:
    """Whether protected use, so changed, takes what a guarantee needs of the whole or a ceiling."""
    pool = account.pool
    bounds = [("", list(pool.accounts.values()), float(pool.shared()))]
    bounds += [(f.team, f.accounts, f.cap.most - f.peak) for f in account.families if f.peak]
    for family, accounts, room in bounds:
        line = [each for each in account.line() if each in accounts]
        if all(limits.over(a, changes) for a in line) and limits.beyond(accounts, changes) > room:
            amounts = amount, account.firm_in_line(), max(0, room)
            name = pool.gpu_class
            return ResourcePoolFull(account.team, family, name, *(n / scale(name) for n in amounts))
    return None


def _jobs_of(accounts: Sequence[Account]) -> Iterator[Job]:
    return (job for account in accounts for job, _ in account.jobs())
