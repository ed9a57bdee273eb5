"""Chooses the nodes that are kept for each booking. They may change until its jobs are on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from muster.core.api.bookings import Booking
from muster.core.api.model import JobSpec, PodGroup, Seconds
from muster.core.placement.shapes import shape_of
from muster.core.plugins.bookings.calendar import (
    Calendar,
    Entry,
    Room,
    is_protected,
    is_recalled,
    most_covered,
    size_of,
)
from muster.core.state import Account, Job, Node
from muster.core.state.loads import gpus_in, mask
from muster.core.state.records import cover_rank


@dataclass(slots=True)
class Choice:
    home: Room
    room: Room
    missing: int = 0
    late: int = 0  # GPUs that borrowers cannot leave by its start.
    broken_up: bool = False  # It should have whole nodes, and has not.

    @property
    def flaws(self) -> tuple[int, int, bool]:
        return self.missing, self.late, self.broken_up

    def is_worse(self, other: "Choice") -> bool:
        return self.flaws > other.flaws


def choose_rooms(
    calendar: Calendar,
    bookings: Sequence[Booking],
    newcomer: Booking | None = None,
) -> dict[Booking, Choice]:
    """For bookings of one class. Each keeps its room while that is good.

    A `newcomer` gets only room whose borrowers can leave in time.
    """
    now, lead = calendar.state.now, calendar.lead()
    lending = [booking for booking in bookings if calendar.lends(booking)]
    surveys = {}
    for booking in bookings:
        at = max(now, booking.start)
        idle = [other for other in lending if at <= now + lead and other is not booking]
        along = [b for b in bookings if b.start <= at < b.end and b not in idle]
        surveys[booking] = _Survey(calendar, booking, along, booking is newcomer)

    def turn(booking: Booking) -> tuple[Seconds, bool, int]:
        """One that lends its room gives way to those that are about to need theirs."""
        at = now + lead if booking in lending else max(now, booking.start)
        return at, booking in lending, -booking.gpus

    def fill(chosen: dict[Booking, Choice], afresh: bool) -> dict[Booking, Choice]:
        for booking in sorted((b for b in bookings if b not in chosen), key=turn):
            survey = surveys[booking].beside(chosen, surveys)
            if choice := survey.choose() if afresh else survey.keep():
                chosen[booking] = choice
        return chosen

    def flaws(chosen: dict[Booking, Choice]) -> list[int]:
        wanted = [booking for booking in bookings if booking not in lending]
        near_first = [b for b in wanted if b.start <= now + lead], wanted
        rows = ([chosen[booking].flaws for booking in some] for some in near_first)
        return [sum(column) for some in rows for column in zip(*some, strict=True)]

    chosen = fill(fill({}, afresh=False), afresh=True)
    if any(flaws(chosen)) and len(bookings) > 1:
        chosen = min(chosen, fill({}, afresh=True), key=flaws)
    for booking in bookings:
        if surveys[booking].is_about_to_hold() and booking not in lending:
            before = chosen.pop(booking)
            cheaper = surveys[booking].beside(chosen, surveys).choose()
            chosen[booking] = before if cheaper.is_worse(before) else cheaper
    return chosen


def borrowed(calendar: Calendar, bookings: Sequence[Booking]) -> set[Job]:
    """The interruptible jobs that no guarantee covers, once these bookings count against it."""
    booked: dict[Account, float] = defaultdict(float)
    for booking in bookings:
        booked[calendar.account(booking)] += calendar.unused(booking)
    accounts = calendar.account(bookings[0]).pool.accounts.values()
    jobs = [job for account in accounts for job, _ in account.jobs() if job.interruptible]
    found = {j for j in jobs if j.run and (is_recalled(j) or not j.run.account.covers(j))}
    for account, gpus in booked.items():
        line, estate = account.line(), account.estate
        sharing = [
            (cover_rank(job), run.number, job, run.gpus)
            for each in (estate.accounts if estate else line)
            for job, run in each.jobs()
            if not (run.leaving or job in found)
            and (each in line or (estate and any(a in line for a in estate.inherited(job))))
        ]
        left = account.guarantee_in_line() - gpus
        for _, _, job, size in sorted(sharing) if gpus else ():
            if job.interruptible and size > left:
                found.add(job)
            else:
                left -= size
    return found


def recallable_at(calendar: Calendar, job: Job) -> Seconds:
    """When a borrower is to stop, or else the soonest that it may if it is told now."""
    assert job.run
    if job.run.warning and is_recalled(job):
        return job.run.warning.stop_at
    limits, whole = calendar.state.ledger.limits, job.adds_to or job
    terms = limits.preemption(whole.spec, job.run.shape.gpu_class)
    noticed = calendar.state.now + terms.notice
    return noticed if job.adds_to else max(noticed, job.since + terms.min_runtime)


class _Survey:
    """What each node could give one booking."""

    def __init__(
        self, calendar: Calendar, booking: Booking, along: list[Booking], new: bool
    ) -> None:
        self._calendar, self._booking, state = calendar, booking, calendar.state
        self._entry = calendar.entries.get(booking.id) or Entry(booking)
        self._need = calendar.unused(booking)
        self.at = at = max(state.now, booking.start)
        self._near = at - state.now <= calendar.lead()
        nodes = state.cluster.each(self._usable(at) if self._need else 0)
        self.sizes = Counter({node: size_of(node) for node in nodes})
        self.empty: Counter[Node] = Counter()  # Once borrowers have left and others are moved.
        self.clear: Counter[Node] = Counter()  # Once borrowers have left.
        self.timely: Counter[Node] = Counter()  # Once those have left that can by its start.
        self._costs: dict[Node, list[float]] = {}
        borrowers = borrowed(calendar, along) if self._need else set()
        for node, size in self.sizes.items():
            fixed = movable = lent = late = unsure = 0.0
            for job, load in node.jobs.items():
                run, gpus = job.run, gpus_in(load)
                if not run or run.notice or calendar.gone_by(job) <= at:
                    continue
                moves = run.checkpoint_every and job.spec.restartable and not is_protected(job)
                if job in borrowers:
                    lent += gpus
                    late += gpus * (state.now < at < recallable_at(calendar, job))
                    unsure += gpus * (
                        not (self._near or moves) and gpus <= most_covered(run.account)
                    )
                elif moves:
                    movable += gpus
                else:
                    fixed += gpus
            for claim in node.claims:
                stays = self._near or is_protected(claim.job)
                if stays and calendar.claim_stays_until(claim) > at:
                    fixed += sum(gpus_in(load) for load in claim.loads if load[0] is node)
            fixed, late = (fixed + late, 0) if new else (fixed, late)
            self.empty[node] = size - math.ceil(fixed + late)
            self.clear[node] = size - math.ceil(fixed + movable)
            self.timely[node] = size - math.ceil(fixed + movable + late)
            self._costs[node] = [movable, unsure, lent]

    def _usable(self, at: Seconds) -> int:
        state, booking = self._calendar.state, self._booking
        group = PodGroup(gpus=1)
        probe = JobSpec(id="", team=booking.team, submitted=at, groups=(group,), interruptible=True)
        shape = shape_of(state, probe, booking.gpu_class)
        allowed = state.cluster.allowed(shape, shape.lead) & state.hooks.filter(shape)
        return allowed & state.cluster.owned & ~self._calendar.out_of_use(at, booking.end)

    def is_about_to_hold(self) -> bool:
        return self._near and not self._entry.held

    def beside(self, chosen: dict[Booking, Choice], surveys: dict[Booking, "_Survey"]) -> "_Survey":
        """What others leave it, at its start and at each of theirs while it lasts."""
        booking, left = self._booking, copy(self)
        left.empty, left.clear, left.timely = map(copy, (self.empty, self.clear, self.timely))
        for survey in (self, *(surveys[b] for b in chosen if self.at < b.start < booking.end)):
            along = [chosen[b] for b in chosen if b.start <= survey.at < b.end]
            homes = sum((Counter(choice.home) for choice in along), Counter[Node]())
            rooms = sum((Counter(choice.room) for choice in along), Counter[Node]())
            for node in (homes | rooms).keys() & survey.sizes.keys():
                left.empty[node] = min(left.empty[node], survey.empty[node] - homes[node])
                left.clear[node] = min(left.clear[node], survey.clear[node] - rooms[node])
                left.timely[node] = min(left.timely[node], survey.timely[node] - rooms[node])
        return left

    def keep(self) -> Choice | None:
        had = self._entry.room
        room = pick(self._need, Counter(had) & self.timely & self.empty, [*had])
        choice = self._rated(room, room)
        return None if any(choice.flaws) else choice

    def choose(self) -> Choice:
        need, ranked = self._need, sorted(self.sizes, key=self._preference)
        has = self.timely if self._booking.scattered else self.empty
        home = pick(need, has, self._in_one_domain(has, ranked))
        room = Counter(home) & self.timely
        for more in self.timely, self.clear:
            room += Counter(pick(need - room.total(), more - room, ranked))
        return self._rated(home, dict(room))

    def _rated(self, home: Room, room: Room) -> Choice:
        best = pick(self._need, self.sizes, [*self.sizes])
        whole = self._booking.scattered or sorted(home.values()) == sorted(best.values())
        late = (Counter(room) - +self.timely).total()
        return Choice(home, room, self._need - sum(room.values()), late, not whole)

    def _preference(self, node: Node) -> tuple[float, ...]:
        """Far ahead, a part of a node goes where it fits best, and later where it stops least."""
        movable, unsure, lent = self._costs[node]
        tight, number = self.empty[node], node.bit.bit_length()
        if self._near:
            return movable, node not in self._entry.held, lent, tight, number
        return movable, unsure, node not in self._entry.home, tight, lent, number

    def _in_one_domain(self, has: Counter[Node], ranked: list[Node]) -> list[Node]:
        """The nodes of the narrowest domain that has enough whole ones, or else all."""
        state, need = self._calendar.state, self._need
        whole = mask([node for node in ranked if has[node] >= node.spec.gpus])
        several = need > max(self.sizes.values(), default=need)
        for depth in range(len(state.cluster.levels), 0, -1) if several else ():
            inside = (domain.nodes for domain in state.cluster.domains(depth))
            enough = [nodes for nodes in inside if state.empty.free.total(nodes & whole) >= need]
            if options := [[node for node in ranked if node.bit & nodes] for nodes in enough]:
                return min(options, key=lambda nodes: self._cost(pick(need, has, nodes)))
        return ranked

    def _cost(self, room: Room) -> list[float]:
        return [sum(column) for column in zip(*map(self._preference, room), strict=True)]


def pick(need: int, has: Counter[Node], ranked: Sequence[Node]) -> Room:
    """So many GPUs, or all there are, on as few nodes as possible: the first of equals."""
    room: Room = {}
    for node in sorted((node for node in ranked if has[node] > 0), key=lambda node: -has[node]):
        if has[node] >= need:
            if need > 0:
                room[next(n for n in ranked if has[n] >= need and n not in room)] = need
            break
        room[node] = has[node]
        need -= has[node]
    return room
