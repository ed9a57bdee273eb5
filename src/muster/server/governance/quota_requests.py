"""Takes quota requests through their life, and keeps the approved ones in force."""

import asyncio

from muster.core.api.bookings import BookingReleased, BookingsChanged
from muster.core.api.instructions import Instruction
from muster.core.api.policy.teams import peak_guarantee
from muster.errors import InvalidInput, MusterError
from muster.policy import Policy
from muster.policy.server import DAY
from muster.policy.traps import unclaimable
from muster.server.callers import Caller
from muster.server.errors import Forbidden, NotFound, TooMany
from muster.server.governance import bookings
from muster.server.governance.authority import (
    approves_on_trust,
    interest,
    may,
    people_behind,
    require,
)
from muster.server.governance.changes import GRANTED, OPEN, Change, Step, amended
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.policy_source import PolicySource
from muster.server.store import tables

MOST_OPEN = 100  # Requests of one team.
MOST_STANDING = 200  # Its bookings and delegations, which may need nobody's approval.
MOST_STEPS_A_DAY = 500  # Of one user, on one team's requests. Every one is kept for good.
POLL_SECONDS = 0.25


class QuotaRequests:
    def __init__(self, engine: Engine, policies: PolicySource) -> None:
        self.changes: dict[int, Change] = {}
        self._engine, self._policies = engine, policies
        self._last_id = 0  # In the database at the start, damaged or not.
        self._promised: BookingsChanged | None = None
        engine.observers.append(self._observe)

    async def load(self) -> None:
        table = tables.quota_requests
        rows = await self._engine.journal.database.rows(table.select().order_by(table.c.id))
        for row in rows:
            self._last_id = row["id"]
            try:
                self.changes[row["id"]] = Change.stored(row["id"], row["request"])
            except ValueError:
                gone = "That quota request or booking is not in force. Make it again."
                self._engine.damage.note_row(table, row["id"], gone)
        self._policies.amendments.append(self._amend)
        self._policies.followers.append(self._tell_core)

    async def run(self) -> None:
        """Let changes take effect and expire when they are due."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._follow_clock()
            self._follow_bookings()

    def get(self, number: int) -> Change:
        if number not in self.changes:
            raise NotFound(f"There is no request {number}. `muster quota list --all` shows them.")
        return self.changes[number]

    def in_state(self, *states: str) -> list[Change]:
        return [change for change in self.changes.values() if change.state in states]

    def must_have_room(self, team: str, caller: Caller) -> None:
        """Refuse a new request of a team or a user that has made too many."""
        if sum(other.team == team for other in self.in_state(*OPEN)) >= MOST_OPEN:
            raise TooMany(f"Team {team} has {MOST_OPEN} open requests. Withdraw some.")
        self._must_not_flood(team, caller)

    def file(self, change: Change, caller: Caller, step: Step) -> None:
        """Take a new request. A delegation needs no approval, since it promises nothing more."""
        self.must_have_room(change.team, caller)
        change.id = max(self.changes.keys() | {self._last_id}) + 1
        change.compare_with(self._engine.policy)
        if change.booking and not self.needs_approval(change):
            step.action = "book"
        if change.parent or step.action == "book":
            standing = (c for c in self.in_state(*GRANTED) if c.booking or c.parent)
            if sum(other.team == change.team for other in standing) >= MOST_STANDING:
                raise TooMany(
                    f"Team {change.team} has {MOST_STANDING} bookings and delegations. End some."
                )
            self._grant(change)
        else:
            self._check(change, against_capacity=False)
        self.changes[change.id] = change
        self._record(change, step, caller)

    def needs_approval(self, booking: Change) -> str:
        """Say why a booking does, if it does."""
        engine = self._engine
        return bookings.beyond_limits(booking, self.in_state(*GRANTED), engine.policy, engine.now())

    def approve(self, change: Change, caller: Caller, step: Step, review_by: float | None) -> None:
        """Approving a change that is in force records its review."""
        self._must_be(change, "approved", *OPEN, *(() if change.booking else GRANTED))
        self._must_judge(change, caller)
        step.on_trust = approves_on_trust(caller, change, self._engine.policy)
        if change.state in OPEN:
            self._grant(change)
        else:
            self._must_not_flood(change.team, caller)
            step.action = "review"
        change.review_by = None if change.booking else review_by or self._next_review()
        self._record(change, step, caller)

    def reject(self, change: Change, caller: Caller, step: Step) -> None:
        self._must_be(change, "rejected", *OPEN)
        self._must_judge(change, caller)
        for earlier in change.steps("reject", "revoke"):
            if same := people_behind(earlier) & people_behind(caller):
                raise Forbidden(
                    f"This appeal is against a decision of {min(same)}'s, or of a token that they "
                    "issued, so somebody else must reject it."
                )
        change.state = "rejected"
        self._record(change, step, caller)

    def appeal(self, change: Change, caller: Caller, step: Step) -> None:
        require(caller, "book" if change.booking else "request", change.team, self._engine.policy)
        self._must_be(change, "appealed", "rejected", "revoked")
        if change.parent or change.steps("appeal") or (change.booking and change.was_granted()):
            what = "has had its appeal" if change.steps("appeal") else "cannot be opened again"
            what = "is a delegation" if change.parent else what
            raise MusterError(f"Request {change.id} {what}. Make a new request.")
        change.state = "appealed"
        self._record(change, step, caller)

    def revoke(self, change: Change, caller: Caller, step: Step) -> None:
        """An asker may withdraw a request or give back a gain. All else takes the power."""
        policy, own = self._engine.policy, caller.user in change.askers()
        own = own or bool(change.booking and change.team in caller.owns)
        giving_back = own and not change.parent and (change.state in OPEN or change.only_adds())
        if not (giving_back or (change.parent and may(caller, "delegate", change.team, policy))):
            require(caller, "revoke", change.team, policy)
        self._must_be(change, "revoked", *GRANTED, *(OPEN if own else ()))
        change.state = "withdrawn" if giving_back else "revoked"
        self._record(change, step, caller)

    def _follow_clock(self) -> None:
        now = self._engine.now()
        if any(self._due(change, now) for change in self.in_state(*OPEN, *GRANTED)):
            self._policies.apply()

    def _follow_bookings(self) -> None:
        """Note that a job has come, so that a restart does not release its booking."""
        if any(c.booking and not c.booking.attended for c in self.in_state("active")):
            for view in self._engine.scheduler.bookings(now := self._engine.now()):
                change = self.changes[int(view.booking.id)]
                if change.booking and view.booking.attended > change.booking.attended:
                    change.booking.attended = True
                    self._note(change, Step(time=now, user="", action="attend"))

    def _observe(self, _: object, instruction: Instruction) -> None:
        if isinstance(reason := instruction.reason, BookingReleased):
            change, now = self.changes[int(reason.booking)], self._engine.now()
            change.state = "released"
            self._note(change, Step(time=now, user="", action="release", reason=reason.sentence()))

    def _tell_core(self) -> None:
        engine = self._engine
        promised = bookings.promises(self._policies.written, self.changes.values(), engine.now())
        if promised != self._promised:
            self._promised = promised
            engine.post(promised)

    def _amend(self, written: Policy) -> Policy:
        """Bring the changes up to date with the clock and the file, and lay them over it."""
        now = self._engine.now()
        for change in self.in_state(*OPEN, *GRANTED):
            if due := self._due(change, now):
                change.state = "active" if due == "take-effect" else "expired"
                self._note(change, Step(time=now, user="", action=due))
            if change.state in GRANTED and (edited := change.notice_edits(written)):
                reason = f"The policy file has changed: {', '.join(edited)}."
                self._note(change, Step(time=now, user="", action="supersede", reason=reason))
        policy = amended(written, self.in_state("active"))
        for change in self.in_state(*OPEN):  # So that an approver sees what they would replace.
            change.compare_with(policy)
        return policy

    @staticmethod
    def _due(change: Change, now: float) -> str:
        """Return the action that the clock calls for, or an empty string."""
        if change.expires is not None and change.expires <= now:
            return "expire"
        started = change.state == "scheduled" and (change.effective or 0) <= now
        return "take-effect" if started else ""

    def _must_not_flood(self, team: str, caller: Caller) -> None:
        since = self._engine.now() - DAY
        steps = (step for c in self.changes.values() if c.team == team for step in c.history)
        if sum(s.user == caller.user and s.time > since for s in steps) >= MOST_STEPS_A_DAY:
            raise TooMany(
                f"{caller.user} has acted on team {team}'s requests and bookings "
                f"{MOST_STEPS_A_DAY} times within a day, which is the limit."
            )

    def _must_be(self, change: Change, done: str, *states: str) -> None:
        self._follow_clock()
        if change.state not in states:
            raise MusterError(f"Request {change.id} is {change.state}, so it cannot be {done}.")

    def _must_judge(self, change: Change, caller: Caller) -> None:
        if why := interest(caller, change, self._engine.policy):
            raise Forbidden(why)
        require(caller, "approve", change.team, self._engine.policy)

    def _next_review(self) -> float:
        return self._engine.now() + self._engine.policy.governance.review_every

    def _grant(self, change: Change) -> None:
        self._check(change, against_capacity=True)
        now, written = self._engine.now(), self._policies.written
        change.effective = max(now, change.effective or now)
        change.state = "active" if change.effective <= now else "scheduled"
        change.review_by = None if change.booking else self._next_review()
        for amount in change.amounts:
            amount.written = amount.in_file(written, change.team, change.parent)

    def _check(self, change: Change, against_capacity: bool) -> None:
        """Refuse what would, at any time while it lasts, promise more than can be kept."""
        written, now = self._policies.written, self._engine.now()
        if not change.fits(written):
            raise MusterError("The policy no longer has the team or the limit that this names.")
        start, end = max(now, change.effective or now), change.expires or float("inf")
        if end <= start:
            raise InvalidInput("The change would expire before it took effect. Give a later end.")
        if change.booking:
            bookings.must_be_keepable(self._engine, change)
            return
        trial = change.model_copy(update={"effective": start, "state": "scheduled"})
        granted = self.in_state(*GRANTED)
        edges = {t for other in granted for t in (other.effective, other.expires) if t}
        for time in sorted({start, *(edge for edge in edges if start < edge < end)}):
            others = [c for c in granted if (c.effective or 0) <= time < (c.expires or end)]
            before, after = amended(written, others), amended(written, [*others, trial])
            for problem in set(unclaimable(after)) - set(unclaimable(before)):
                raise MusterError(f"That could not be kept. {problem}")
            for amount in change.amounts:
                if change.parent and time == start:
                    _check_delegation(before, change.parent, amount.gpu_class, amount.gpus)
                if against_capacity:
                    self._check_capacity(before, after, amount.gpu_class)
        if against_capacity:
            to_come = bookings.future_guarantees(written, [*granted, trial], now)
            if broken := self._engine.scheduler.judge(to_come, now):
                raise MusterError(f"That could not be kept. {broken.sentence()}")

    def _check_capacity(self, before: Policy, after: Policy, gpu_class: str) -> None:
        views = self._engine.scheduler.overview(self._engine.now()).classes
        installed = sum(view.installed for view in views if view.gpu_class == gpu_class)
        room = installed - after.spares.get(gpu_class, 0)
        total = peak_guarantee(after.teams.values(), gpu_class)
        if total > max(room, peak_guarantee(before.teams.values(), gpu_class)):
            raise MusterError(
                f"The guarantees of {gpu_class} would add up to {total}, but the cluster has "
                f"{room} beside its spares. Lower another team's first."
            )

    def _record(self, change: Change, step: Step, by: Caller) -> None:
        self._note(change, step, by)
        self._policies.apply(by)

    def _note(self, change: Change, step: Step, by: Caller | None = None) -> None:
        change.history.append(step)
        engine = self._engine
        engine.journal.put(
            tables.quota_requests,
            change.id,
            lambda: {"id": change.id, "request": change.model_dump()},
        )
        facts = change.model_dump(include={"summary", "owner", "effective", "expires", "review_by"})
        facts.update(reason=step.reason, evidence=step.evidence)
        facts |= step.model_dump(include={"login", "on_trust"}, exclude_defaults=True)
        kind = "booking" if change.booking else "quota"
        engine.audit(by, f"{kind}-{step.action}", str(change.id), change.team, **facts)


def _check_delegation(policy: Policy, parent: str, gpu_class: str, gpus: int) -> None:
    if (left := policy.teams[parent].guarantee.get(gpu_class, 0)) < gpus:
        raise MusterError(f"Team {parent} has a guarantee of only {left} {gpu_class} to delegate.")
