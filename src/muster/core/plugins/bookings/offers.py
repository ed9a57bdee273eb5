"""Whether a new booking or guarantee leaves every promise whole, and what could be had instead."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from muster.core import tuning
from muster.core.api.bookings import Booking, FutureGuarantee, Unbookable, WouldBreakBookings
from muster.core.api.model import Seconds
from muster.core.api.reasons.words import some
from muster.core.plugins.bookings.calendar import Calendar, is_protected
from muster.core.plugins.bookings.outlook import Outlook
from muster.core.plugins.bookings.rooms import Choice, choose_rooms

MINUTE = 60


def shortage(outlook: Outlook, booking: Booking, choice: Choice) -> int:
    worst = outlook.worst(booking)
    return min(booking.gpus, max(choice.missing, math.ceil(worst[0]) if worst else 0))


def broken_by(
    calendar: Calendar, guarantees: Sequence[FutureGuarantee]
) -> WouldBreakBookings | None:
    """`guarantees` stand in for all that are to come."""
    bookings, broken = [entry.booking for entry in calendar.entries.values()], []
    for booking in bookings:
        pool = calendar.account(booking).pool
        outlooks = (Outlook(calendar, pool, bookings, g) for g in (calendar.guarantees, guarantees))
        before, after = ((each.worst(booking) or (0,))[0] for each in outlooks)
        broken += [booking.id] * (after > before)
    return WouldBreakBookings(tuple(broken)) if broken else None


class Offer:
    def __init__(self, calendar: Calendar, wish: Booking) -> None:
        self._calendar, self._wish, self._pool = calendar, wish, calendar.account(wish).pool
        self._others = [b for b in calendar.bookings(wish.gpu_class) if b.id != wish.id]
        self._before = choose_rooms(calendar, self._others)

    def refusal(self) -> Unbookable | None:
        wish = self._wish
        if not (cause := self._obstacle(wish)):
            return None
        sizes = range(1, min(wish.gpus, self._pool.installed + 1))
        most = bisect_left(sizes, True, key=lambda n: bool(self._obstacle(replace(wish, gpus=n))))
        length = wish.end - wish.start
        moved = (replace(wish, start=start, end=start + length) for start in self._starts(length))
        nearest = next((other.start for other in moved if not self._obstacle(other)), None)
        return Unbookable(wish.gpu_class, wish.gpus, most, cause, nearest)

    def _obstacle(self, wish: Booking) -> str:
        calendar, pool, bookings = self._calendar, self._pool, [*self._others, wish]
        if wish.gpus > pool.installed:
            return f"the cluster has {pool.installed}"
        outlook = Outlook(calendar, pool, bookings, calendar.guarantees)
        if headroom := calendar.state.policy.site.headroom.get(pool.gpu_class):
            for moment in outlook.moments:
                moment.capacity -= min(headroom.gpus, pool.shared())
        if worst := outlook.worst(wish):
            _, bound, moment = worst
            whole = f"the cluster has {bound.most:g} to offer"
            if bound.team:
                whole = f"team {bound.team} has a ceiling of {bound.most:g}"
            others = [b for b in moment.bookings if calendar.account(b) in bound.accounts]
            jobs = [
                j for j, _ in outlook.staying(moment) if j.run and j.run.account in bound.accounts
            ]
            takers = [
                "guarantees" * any(moment.firm[a] for a in bound.accounts),
                _named("booking", [b.id for b in others if b is not wish]),
                _named("non-interruptible job", [job.id for job in jobs]),
            ]
            beside = " and for ".join(filter(None, takers))
            return whole + (f", and too many of those are needed for {beside}" if beside else "")
        after = choose_rooms(calendar, bookings, newcomer=wish)
        if after[wish].missing or after[wish].late:
            return "the room cannot be cleared by then"
        if after[wish].broken_up:
            return "too few nodes would be whole, though `--scattered` would find the GPUs"
        for other in self._others:
            if after[other].is_worse(self._before[other]):
                return f"booking {other.id} needs the nodes"
        return ""

    def _starts(self, length: Seconds) -> Iterator[Seconds]:
        """Each time at which the answer may change, in whole minutes, the nearest first."""
        calendar, wish, now = self._calendar, self._wish, self._calendar.state.now
        spans = [(other.start, other.end) for other in self._others]
        spans += [(step.start, step.start) for step in calendar.guarantees]
        horizon = max(wish.end, *(end for _, end in spans), now) + length
        spans += [(start, end) for start, end, _ in calendar.closures(now, horizon)]
        jobs = (job for account in self._pool.accounts.values() for job, _ in account.jobs())
        ends = {
            _up(calendar.gone_by(job)) for job in jobs if is_protected(job) or job.spec.time_limit
        }
        later = sorted((end for end in ends if wish.start < end < math.inf), reverse=True)
        starts = {_up(now + calendar.lead()), *later[:: 1 + len(later) // tuning.MOST_OFFERS_TRIED]}
        starts |= {_up(end) for _, end in spans} | {-_up(length - start) for start, _ in spans}
        possible = (start for start in starts if now < start < math.inf)
        ranked = sorted(possible, key=lambda start: (abs(start - wish.start), start))
        yield from ranked[: 2 * tuning.MOST_OFFERS_TRIED] + ranked[-1:]


def _up(moment: Seconds) -> Seconds:
    return -(-moment // MINUTE) * MINUTE if moment < math.inf else moment


def _named(kind: str, names: list[str]) -> str:
    return f"{kind}{'s' * (len(names) > 1)} {some(names, 3)}" if names else ""
