"""Guarantees and ceilings on CPU, memory and other resources, across all classes."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from muster.core import backfill
from muster.core.api.model import Health, JobSpec
from muster.core.api.policy import SchedulingPolicy
from muster.core.api.reasons import Reason
from muster.core.api.reasons.waits import SetAside
from muster.core.api.reasons.words import amount_of, resource
from muster.core.api.views import ResourceView
from muster.core.plugins.resources.books import EXTRAS, Books, scale
from muster.core.plugins.resources.reasons import LargerThanResourceCeiling, TooMuchToProtect
from muster.core.state import Account, Bucket, Job, Plugin, Shape
from muster.core.state.families import ceilings, most_protected
from muster.core.state.shape import extras_of

UNCOUNTED = 2**62
"""How much is installed of a resource that no node states."""


class ResourcesPlugin(Plugin):
    _books: Books
    _entitled: Collection[Bucket] = ()

    def meet_policy(self, policy: SchedulingPolicy) -> None:
        if _resources(policy):
            self.enable()
            self.policy_changed()

    def policy_changed(self) -> None:
        state = self.state
        self._books = books = Books(state, _resources(state.policy))
        state.ledger.set_other_quota(books)
        accounts = (a for pool in state.ledger.pools.values() for a in pool.accounts.values())
        running = [pair for account in accounts for pair in account.jobs()]
        for job, run in sorted(running, key=lambda pair: pair[1].number):
            books.charge(job, run)
            books.set_leaving(job, run.leaving)
        for claim in state.claims:
            books.expect(claim, True)
        self.survey()

    def survey(self) -> None:
        cluster, installed, down = self.state.cluster, Counter[str](), Counter[str]()
        for node in cluster.each(cluster.owned):
            for name, amount in extras_of(node.spec, node.spec.pods):
                installed[name] += amount
                down[name] += amount * (node.health is not Health.UP)
        for pool in self._books.pools:
            name = EXTRAS.get(pool.gpu_class, pool.gpu_class)
            pool.installed, pool.down = installed.get(name, UNCOUNTED), down[name]

    def before_cycle(self) -> None:
        state = self.state
        if state.pending.nodes:
            self.survey()
        # The base sees to it that jobs with GPUs recall as soon as they fit their guarantee.
        if state.pending.released:
            buckets = state.ledger.pool("").buckets()
            before, self._entitled = self._entitled, set(filter(self._books.entitles, buckets))
            for bucket in buckets:
                if bucket.waiting and bucket in self._entitled and bucket not in before:
                    state.queue.search(bucket)

    def validate_shape(self, spec: JobSpec, shape: Shape, interruptible: bool) -> Reason | None:
        for account, amount in self._books.needs(spec.team, shape):
            name, pool = account.pool.gpu_class, account.pool
            wanted = amount / scale(name)
            for _, most, team in ceilings(account):
                if amount > most:
                    return LargerThanResourceCeiling(team, name, wanted, most / scale(name))
            if pool.guaranteed and shape.possible and not interruptible:
                most = account.firm_in_line() + pool.shared(healthy=True)
                for family in account.families:
                    most = min(most, most_protected(account, family))
                if amount > most:
                    return TooMuchToProtect(spec.team, name, wanted, most / scale(name))
        return None

    def permit(self, bucket: Bucket) -> Reason | None:
        """Quota is set aside with a reservation, or small jobs would keep it from a large one."""
        state, books = self.state, self._books
        if not bucket.waiting:
            return None
        ahead = [
            reservation
            for reservation in state.reservations()
            if reservation.bucket is not bucket and reservation.bucket.waiting
            if not backfill.yields_to(state, reservation, bucket)
        ]
        if not ahead or books.shortage(bucket):
            return None
        blockers = list({job: None for each in ahead for job in each.blockers if job.run})
        beside = [reservation.bucket for reservation in ahead]
        if not all(books.shortage(bucket, gone, beside) for gone in ((), blockers)):
            return None
        first = min(ahead, key=lambda r: (not books.shortage(bucket, (), [r.bucket]), r.due))
        if state.now + bucket.head.bound <= first.due:
            return None
        holder = first.bucket
        return SetAside("quota", holder.head.id, holder.shape.gpus, max(0, first.due - state.now))

    def claimable(self, bucket: Bucket) -> int:
        return 0 if self.permit(bucket) else -1

    def notes(self, job: Job) -> Iterable[str]:
        for entry in self._books.entries.get(job, ()):
            account, name = entry.account, entry.account.pool.gpu_class
            if account.pool.guaranteed and not entry.leaving:
                how = "borrowed" if job.interruptible else "from the shared pool"
                used, guarantee = (
                    amount_of(name, n / scale(name)) for n in (account.used, account.guarantee)
                )
                yield (
                    f"It has {resource(name, entry.gpus / scale(name))} "
                    f"{'under a guarantee' if account.covers(job) else how}. "
                    f"The team uses {used} against a guarantee of {guarantee}."
                )

    def resources(self) -> Iterable[ResourceView]:
        waiting = Counter[Account]()
        for bucket in self.state.queue:
            jobs = (*(entry[2] for entry in bucket.waiting), *bucket.claimants)
            first_choices = sum(job.buckets[0] is bucket for job in jobs)
            for account, amount in self._books.wants(bucket):
                waiting[account] += amount * first_choices
        for pool in self._books.pools:
            unit = scale(pool.gpu_class)
            for account in pool.teams():
                jobs_and_entries = (pair for pair in account.jobs() if pair[0].interruptible)
                borrowed = sum(e.gpus for job, e in jobs_and_entries if not account.covers(job))
                yield ResourceView(
                    team=account.team,
                    resource=pool.gpu_class,
                    guarantee=account.guarantee / unit,
                    ceiling=None if account.ceiling == math.inf else account.ceiling / unit,
                    used=account.used / unit,
                    borrowed=borrowed / unit,
                    waiting=waiting[account] / unit,
                )


def _resources(policy: SchedulingPolicy) -> list[str]:
    quotas = [team.resources for team in policy.teams.values()]
    return sorted({name for quota in quotas for name in (*quota.guarantee, *quota.ceiling)})
