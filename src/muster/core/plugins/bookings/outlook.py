"""Counts, for each moment to come, whether quota will hold all that has been promised.

Booked GPUs count as their team's non-interruptible work, under the rules for such work: beyond the
guarantee they must fit the shared pool, and they must fit every ceiling above the team.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from muster.core import tuning
from muster.core.api.bookings import Booking, FutureGuarantee
from muster.core.api.model import Seconds
from muster.core.plugins.bookings.calendar import Calendar, is_protected, size_of
from muster.core.state import Account, Bucket, Job, Pool
from muster.core.state.families import Bound, ceilings

Coming = Mapping[Account, Sequence[float]]
"""The sizes of jobs that have yet to start."""


@dataclass(slots=True, eq=False)
class Moment:
    """One at which more is promised, or less is in use, than just before."""

    at: Seconds
    bookings: list[Booking]
    rise: FutureGuarantee | None
    capacity: int
    firm: dict[Account, float]
    booked: dict[Account, float] = field(default_factory=lambda: defaultdict(float))
    # How many non-interruptible jobs of each size could still be running.
    staying: dict[Account, Counter[float]] = field(default_factory=lambda: defaultdict(Counter))

    def over(self, account: Account, coming: Coming) -> float:
        """What it and its heirs would hold beyond its own guarantee."""
        held = self.booked.get(account, 0) + sum(coming.get(account, ()))
        held += sum(size * jobs for size, jobs in self.staying.get(account, {}).items())
        held += sum(self.over(heir, coming) for heir in account.heirs)
        return max(0, held - self.firm.get(account, 0))

    def load(self, accounts: Sequence[Account], coming: Coming) -> float:
        """The most GPUs that these could hold with no right for others to recall them."""
        total = 0.0
        for account in accounts:
            total += self.firm.get(account, 0)
            if account.parent not in accounts and (over := self.over(account, coming)):
                total += over + self._left_of_guarantee(account, coming)
        return total

    def _left_of_guarantee(self, account: Account, coming: Coming) -> float:
        """It covers whole jobs, and the most that they may leave of it can cover borrowers.

        A team's own booking takes that back, and where guarantees are shared nothing is left.
        """
        if account.estate or self.booked.keys() <= {account}:
            return 0
        booked = (1, self.booked[account]) if account in self.booked else ()
        jobs = (*self.staying.get(account, ()), *coming.get(account, ()), *booked)
        sizes, firm = [math.ceil(size) for size in jobs], self.firm.get(account, 0)
        step = math.gcd(*sizes) or 1
        return min(firm, max(sizes) - step + firm % step)

    @property
    def until(self) -> Seconds:
        return min((booking.end for booking in self.bookings), default=math.inf)


class Outlook:
    """For one class."""

    def __init__(
        self,
        calendar: Calendar,
        pool: Pool,
        bookings: Sequence[Booking],
        guarantees: Sequence[FutureGuarantee],
    ) -> None:
        self._calendar, self.pool, now = calendar, pool, calendar.state.now
        self._bookings = {b.id: b for b in bookings if b.gpu_class == pool.gpu_class}
        self._steps = sorted(
            (g for g in guarantees if g.gpu_class == pool.gpu_class and g.team in pool.accounts),
            key=lambda step: step.start,
        )
        times = {step.start for step in self._steps}
        for booking in self._bookings.values():
            closures = calendar.closures(booking.start, booking.end)
            times |= {booking.start, *(max(booking.start, start) for start, _, _ in closures)}
        moments = (self._moment(at) for at in sorted({max(now, at) for at in times}))
        self.moments = [moment for moment in moments if moment.bookings or moment.rise]
        self._counted: dict[Job, tuple[Account, float, list[Moment]]] = {}
        for account in pool.accounts.values():
            for job, _ in account.jobs():
                self.note(job)

    def _moment(self, at: Seconds) -> Moment:
        calendar, pool = self._calendar, self.pool
        cluster = calendar.state.cluster
        firm = {account: account.firm for account in pool.accounts.values()}
        by_hours = pool.guaranteed - sum(firm.values())
        steps = [step for step in self._steps if step.start <= at]
        firm |= {pool.accounts[step.team]: step.gpus for step in steps}
        rises = (s for s in reversed(steps) if firm[a := pool.accounts[s.team]] == s.gpus > a.firm)
        usable = cluster.of_class(pool.gpu_class) & ~calendar.out_of_use(at, at + tuning.SETTLING)
        up = min(sum(map(size_of, cluster.each(usable))), pool.installed - pool.spares)
        bookings = [b for b in self._bookings.values() if b.start <= at < b.end]
        moment = Moment(at, bookings, next(rises, None), int(up - by_hours), firm)
        for booking in bookings:
            moment.booked[calendar.account(booking)] += booking.gpus
        return moment

    def note(self, job: Job) -> None:
        """Count a job afresh."""
        if counted := self._counted.pop(job, None):
            for moment in counted[2]:
                moment.staying[counted[0]] -= Counter([counted[1]])
        run = job.run
        if run and run.account.pool is self.pool and is_protected(job):
            inside, until = self._calendar.inside.get(job), self._calendar.gone_by(job)
            # While its booking stands, it is counted as a part of that.
            since = inside.end if inside and inside.id in self._bookings else -math.inf
            moments = [moment for moment in self.moments if since <= moment.at < until]
            self._counted[job] = run.account, run.gpus, moments
            for moment in moments:
                moment.staying[run.account][run.gpus] += 1

    def staying(self, moment: Moment) -> Iterator[tuple[Job, float]]:
        return ((job, gpus) for job, (_, gpus, at) in self._counted.items() if moment in at)

    def excess(self, moment: Moment, account: Account, more: float = 0) -> tuple[float, Bound]:
        """By how much too much would be promised, if the account held `more`, and in which bound.

        More that fits the account's guarantee is promised already.
        """
        calendar, coming = self._calendar, defaultdict[Account, list[float]](list)
        for claim in self.pool.claims:
            counts = (
                claim.held and is_protected(claim.job) and not calendar.entry_of(claim.bucket.shape)
            )
            if counts and calendar.claim_stays_until(claim) > moment.at:
                coming[claim.bucket.account].append(claim.bucket.gpus)
        coming[account] += [more] if more else []
        whole = Bound([*self.pool.accounts.values()], moment.capacity)
        if more and not all(moment.over(each, coming) for each in account.line()):
            return 0, whole
        bounds = [whole, *(b for b in ceilings(account) if self._bears_on(moment, b))]
        over = [(moment.load(bound.accounts, coming) - bound.most, bound) for bound in bounds]
        return max(over, key=lambda pair: pair[0])

    @staticmethod
    def _bears_on(moment: Moment, bound: Bound) -> bool:
        """Whether anything is promised under a ceiling beyond what it holds now."""
        return any(a in moment.booked or moment.firm.get(a, 0) > a.firm for a in bound.accounts)

    def overrun(self, account: Account, gpus: float, until: Seconds) -> Moment | None:
        """The first moment that has no room for more work which could stay until then."""
        before = (moment for moment in self.moments if moment.at < until)
        return next((m for m in before if self.excess(m, account, gpus)[0] > 0), None)

    def overrun_by(self, bucket: Bucket, start: Seconds) -> Moment | None:
        if not (bucket.gpus and is_protected(bucket.head)) or self._calendar.entry_of(bucket.shape):
            return None
        until = self._calendar.would_stay_until(bucket, start)
        return self.overrun(bucket.account, bucket.gpus, until)

    def overrun_if_longer(self, job: Job, until: Seconds) -> bool:
        """Whether a running job would be in the way, if it stayed until then."""
        assert job.run
        since, account, gpus = self._calendar.gone_by(job), job.run.account, job.run.gpus
        later = (moment for moment in self.moments if since <= moment.at < until)
        return any(self.excess(moment, account, gpus)[0] > 0 for moment in later)

    def worst(self, booking: Booking) -> tuple[float, Bound, Moment] | None:
        """Where a booking is overcommitted most, if anywhere."""
        account = self._calendar.account(booking)
        found = [(*self.excess(m, account), m) for m in self.moments if booking in m.bookings]
        return max((each for each in found if each[0] > 0), key=lambda e: e[0], default=None)
