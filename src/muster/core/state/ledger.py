"""Who uses how much of each class: quota, coverage and past use."""

import math
from collections.abc import Iterable
from typing import Any

from muster.core.api.model import JobSpec, Priority, Seconds
from muster.core.api.policy import SchedulingPolicy
from muster.core.api.policy.limits import several_pods
from muster.core.api.policy.teams import MOST_LEVELS, Team, guarantee_at, peak_guarantee
from muster.core.state.families import form_families, kept_free, shares
from muster.core.state.inheritance import link_heirs
from muster.core.state.journal import UndoLog
from muster.core.state.limits import Limits
from muster.core.state.records import Account, Cap, Job, OtherQuota, Pool, Run, cover_rank
from muster.core.state.timers import Timer
from muster.core.state.usage import Decay, Usage

_WITHIN_FAMILY = 1e-15
"""Makes any use that a family's guarantees hold count for less than any outsider's."""


class Ledger:
    def __init__(self, policy: SchedulingPolicy, journal: UndoLog) -> None:
        self.decay = Decay(policy.fair_share.half_life, journal)
        self.pools: dict[str, Pool] = {}
        self.unpooled: dict[tuple[str, str], Account] = {}  # By team and class; plugins open them.
        self.time_of_week: Seconds = 0
        self.timer: Timer | None = None  # Set for the next edge of any hours in the policy.
        self.additions = 0  # Runs that stand for pods which a job has grown by.
        self._other_quota: OtherQuota | None = None
        self._starts, self._journal = 0, journal
        self.set_policy(policy)

    def pool(self, gpu_class: str) -> Pool:
        pool = self.pools.get(gpu_class)
        if pool is None:
            pool = Pool(
                gpu_class, self.decay.new_usage(), self.limits, other_quota=self._other_quota
            )
            self._apply(self._journal.insert(self.pools, gpu_class, pool))
        return pool

    def account(self, team: str, gpu_class: str) -> Account:
        pool = self.pool(gpu_class)
        return pool.accounts.get(team) or self._open(team, pool)

    def account_for(self, spec: JobSpec, gpu_class: str) -> Account:
        """The account that a job runs on."""
        account = self.account(spec.team, gpu_class)
        if account.scope and account.other_work and not account.scope.includes(spec, gpu_class):
            return account.other_work
        return account

    def _open(self, team: str, pool: Pool) -> Account:
        account = Account(team, pool, self.decay.new_usage(), self.decay.new_usage())
        return self._journal.insert(pool.accounts, team, account)

    def user(self, account: Account, user: str) -> Usage:
        if user not in account.users:
            self._journal.insert(account.users, user, self.decay.new_usage())
        return account.users[user]

    def set_policy(self, policy: SchedulingPolicy) -> None:
        self.policy, self.limits = policy, Limits(policy)
        self._shares = shares(policy.teams)
        for pool in self.pools.values():
            self._apply(pool)

    def set_other_quota(self, other: OtherQuota) -> None:
        self._other_quota = other
        for pool in self.pools.values():
            pool.other_quota = other

    def _apply(self, pool: Pool) -> None:
        teams, gpu_class = self.policy.teams, pool.gpu_class
        for name in {**teams, **{account.team: None for account in pool.teams()}}:
            team = teams.get(name, Team())
            account = pool.accounts.get(name) or self._open(name, pool)
            account.firm, account.scope = team.guarantee.get(gpu_class, 0), team.guarantee_for
            account.urgent = team.urgent
            if account.scope and not account.other_work:
                other = Account(name, pool, account.usage, account.high_usage, users=account.users)
                account.other_work = pool.accounts[f"{name}\n"] = other  # No team has such a name.
            for part in account.parts():
                part.weight, part.fair_share, part.fraction = self._shares.get(name, (1, 0, 1))
                part.guarantee, part.ceiling, part._coverage = part.firm, math.inf, None
        pool.guaranteed = peak_guarantee(teams.values(), gpu_class)
        pool.spares = self.policy.spares.get(gpu_class, 0)
        link_heirs(teams, pool)
        pool.limits, pool.caps = self.limits, {}
        form_families(teams, pool)
        for account in pool.accounts.values():
            rules = self.limits.rules.get(account.team, ())
            capped = any(gpu_class in rule.limit.ceiling for rule in rules)
            capped = capped or any(family.cap.most < math.inf for family in account.families)
            account.limited = capped or bool(pool.lenders)
            account.counted, account.caps_by_kind = {}, {}
            for job, run in account.jobs():
                count_in_caps(account, job, run.gpus)
        self._follow_windows(pool)

    def set_time(self, time_of_week: Seconds) -> list[Pool]:
        """Return the pools in which a guarantee has changed."""
        self.time_of_week = time_of_week
        return [pool for pool in self.pools.values() if self._follow_windows(pool)]

    def _follow_windows(self, pool: Pool) -> bool:
        pool.time_of_week, changed = self.time_of_week, False
        for name, team in self.policy.teams.items():
            if team.windows:
                account = pool.accounts[name]
                guarantee = guarantee_at(team, pool.gpu_class, self.time_of_week)
                changed |= guarantee != account.guarantee
                account.guarantee, account._coverage = guarantee, None
                if account.estate:
                    account.estate.changed(account)
        return changed

    def charge(self, job: Job, run: Run) -> None:
        run.number = self._starts = self._starts + 1
        run.user = job.spec.user
        run.account.running[cover_rank(job)][job] = run
        self._count(job, run, run.gpus)
        count_in_caps(run.account, job, run.gpus)
        if other := run.account.pool.other_quota:
            other.charge(job, run)

    def discharge(self, job: Job, run: Run) -> None:
        self.set_leaving(job, run, False)
        del run.account.running[cover_rank(job)][job]
        self._count(job, run, -run.gpus)
        uncount_in_caps(run.account, job)
        if other := run.account.pool.other_quota:
            other.discharge(job)

    def _count(self, job: Job, run: Run, gpus: float) -> None:
        account = run.account
        account.used += gpus
        if account.lenders:
            account.pool.idle = kept_free(account.pool, {account: 0})
        account.stay(job, gpus)
        if not job.interruptible:
            account.protect(gpus)
        user = self.user(account, run.user)
        self.decay.change(gpus, account.usage, account.pool.usage, user)
        if job.priority is Priority.HIGH:
            self.decay.change(gpus, account.high_usage)

    def set_leaving(self, job: Job, run: Run, leaving: bool) -> None:
        if run.leaving != leaving:
            run.leaving = leaving
            run.account.stay(job, -run.gpus if leaving else run.gpus)
            if other := run.account.pool.other_quota:
                other.set_leaving(job, leaving)

    def affected_by(self, released: Iterable[Account]) -> dict[Account, None]:
        """The accounts that may have more quota, now that these have given some back."""
        if self._other_quota:
            held_back = (b.account for pool in self.pools.values() for b in pool.over_quota)
            released = [*released, *held_back]
        return {
            a: None for each in released for a in (each.estate.accounts if each.estate else [each])
        }

    def running_jobs(self) -> int:
        accounts = (account for pool in self.pools.values() for account in pool.accounts.values())
        return sum(len(rank) for account in accounts for rank in account.running) - self.additions

    def score(self, account: Account, more: float = 0, wanting: float = 0) -> float:
        """The team's use for its weight, if it ran `more` GPUs than it does. Lower goes first.

        A team goes far ahead if its family's idle guarantees hold that, and what it is `wanting`.
        """
        usage, decay, wanting = account.usage, self.decay, wanting + (more if more > 0 else 0)
        more += account.staying_total - account.used  # Claimants count, and leaving jobs do not.
        score = (usage.offset + usage.gpus * decay.ahead + more * decay.lookahead) / account.weight
        score = score + 1 if score >= 0 else 1 / (1 - score)  # So that it can be scaled.
        height = account.families and account.family_with_room(wanting)
        return score * _WITHIN_FAMILY ** (MOST_LEVELS - height) if height else score

    def memory(self) -> list[Any]:
        seconds = self.decay.gpu_seconds
        teams = [(name, a) for name, pool in self.pools.items() for a in pool.teams() if a.users]
        return [
            [name, a.team, seconds(a.high_usage), {u: seconds(s) for u, s in a.users.items()}]
            for name, a in teams
        ]

    def remember(self, memory: list[Any], age: Seconds) -> None:
        for gpu_class, team, high, users in memory:
            account = self.account(team, gpu_class)
            self.decay.credit(account.high_usage, high, age)
            for user, gpu_seconds in users.items():
                for usage in (account.usage, account.pool.usage, self.user(account, user)):
                    self.decay.credit(usage, gpu_seconds, age)


def caps_of(account: Account, spec: JobSpec) -> list[Cap]:
    """Those that a job counts against when it runs on this account."""
    kind = spec.user, spec.priority, spec.workload, several_pods(spec)
    if kind in account.caps_by_kind:
        return account.caps_by_kind[kind]
    pool = account.pool
    caps = account.caps_by_kind[kind] = [family.cap for family in account.families]
    for rule in pool.limits.applying(spec, pool.gpu_class):
        if (most := rule.limit.ceiling.get(pool.gpu_class)) is not None:
            if (key := rule.counted(spec)) not in pool.caps:
                pool.caps[key] = Cap(most, rule.whom(spec), rule)
            caps.append(pool.caps[key])
    return caps


def count_in_caps(account: Account, job: Job, gpus: float) -> None:
    if account.limited or account.families:
        account.counted[job] = caps_of(account, job.spec)
        for cap in account.counted[job]:
            cap.jobs[job] = gpus
            cap.used += gpus


def uncount_in_caps(account: Account, job: Job) -> None:
    for cap in account.counted.pop(job, ()):
        cap.used -= cap.jobs.pop(job)
