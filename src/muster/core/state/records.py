"""The records that refer to each other: nodes, jobs, their place in the queue, and their quota."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from muster.core import tuning
from muster.core.api.lifecycle import TRANSITIONS, JobState
from muster.core.api.model import (
    Health,
    JobSpec,
    NodeSpec,
    Placement,
    Priority,
    Seconds,
    Tier,
    Workload,
)
from muster.core.api.policy.hours import Hours
from muster.core.api.policy.limits import Scope
from muster.core.api.reasons import Reason, StopReason
from muster.core.api.views import Estimate
from muster.core.state.checkpoints import Checkpoints
from muster.core.state.limits import Counted, Limits, Rule
from muster.core.state.runtimes import History, work_left
from muster.core.state.shape import COUNTER, SINGLE, Extras, Need, Shape
from muster.core.state.timers import Timer
from muster.core.state.usage import Usage


@dataclass(slots=True, eq=False)
class SharedCounter:
    """Something that the GPUs in use on a set of nodes all draw on, such as a circuit's watts."""

    name: str
    nodes: int
    cap: float = math.inf
    drawn: int = 0  # By what runs, what is held for claimants, and outside use.
    by_draw: tuple[tuple[int, int], ...] = ()  # What a GPU draws, and the nodes where it does.

    @property
    def key(self) -> str:
        return COUNTER + self.name

    @property
    def left(self) -> float:
        return self.cap - self.drawn


@dataclass(slots=True, eq=False)
class Node:
    spec: NodeSpec
    name: str
    bit: int
    free: int = 0  # Less what runs, what is held for claimants, and outside use. May be negative.
    room: dict[str, int] = field(default_factory=dict)  # The same for extras that it limits.
    jobs: dict[Job, Load] = field(default_factory=dict)
    claims: dict[Claim, None] = field(default_factory=dict)
    protected_jobs: int = 0
    outside: tuple[int, Extras] = (0, ())
    health: Health = Health.UP
    timer: Timer | None = None
    devices: dict[str, int] = field(default_factory=dict)  # How much is used of each shared GPU.
    next_slot: int = 0  # No number comes twice, so none is taken while a claimant counts on it.
    counters: tuple[SharedCounter, ...] = ()
    draw: int = 0  # On each of them, for each GPU in use.

    def holds(self, need: Need, most: int) -> int:
        """How many such pods fit now, up to `most`. Shared GPUs and counters are judged apart."""
        if need.gpus:
            most = min(most, self.free // need.gpus)
        room = self.room
        for name, amount in need.extras:
            if name in room:
                most = min(most, room[name] // amount)
            elif name.startswith(SINGLE):
                most = min(most, 1)
        return max(0, most)

    def lacks(self, need: Need) -> dict[str, int]:
        """How much of each extra is missing for one more such pod."""
        room = self.room
        return {name: n - room[name] for name, n in need.extras if room.get(name, n) < n}


Load = tuple[Node, int, Extras]
"""GPUs and extras on one node."""


@dataclass(slots=True, eq=False)
class Job:
    spec: JobSpec
    id: str
    order: int  # Of submission: the last tie-break.
    priority: Priority
    interruptible: bool
    since: Seconds  # When it was last queued or started.
    shapes: list[Shape]  # One for each class that it can use, best first.
    histories: tuple[History, ...] = ()
    state: JobState = JobState.QUEUED
    runs: int = 0
    failures: int = 0
    false_starts: int = 0
    waited: Seconds = 0  # Before `since`.
    aged_from: Seconds = 0  # The part of that wait which has already won it a turn.
    saved: Seconds = 0
    lost: Seconds = 0  # Work that its stops have thrown away.
    setbacks: int = 0  # How often it has had to give its equals a turn since it last saved work.
    reported_every: Seconds | None = None  # The last interval between its checkpoints.
    timer: Timer | None = None

    # While it waits.
    gate: Reason | None = None  # Why it is kept out of the queue.
    buckets: list[Bucket] = field(default_factory=list)
    position: Seconds = 0
    bound: Seconds = math.inf  # A cautious guess at the length of its next run.
    claim: Claim | None = None
    recovering: bool = False  # It lost a node and has not restarted since.
    guesses: dict[str, tuple[Seconds, Seconds, Estimate]] | None = None  # For `Calibration`.
    overtakes: int = 0  # How often it has had others' claims withdrawn in this wait.
    old_nodes: int = 0  # Where it ran when it lost a node, and would best restart.
    parent: Job | None = None  # Set if it stands for the lost pods of a running job.

    run: Run | None = None
    added: tuple[Job, ...] = ()  # What stands for the pods that its run has grown by, in order.
    adds_to: Job | None = None  # Set in those.

    def placement(self, pods: int | None = None) -> Placement:
        """Of its run with what that has grown by, or of the first so many pods."""
        assert self.run
        own = self.run.placement
        more = tuple(name for job in self.added if job.run for name in job.run.placement.nodes)
        return Placement(own.gpu_class, (own.nodes + more)[:pods], own.slots)

    def become(self, state: JobState) -> None:
        assert state in TRANSITIONS[self.state], f"{self.id}: {self.state} cannot become {state}"
        self.state = state

    def wait(self, now: Seconds) -> Seconds:
        return self.waited + now - self.since

    def time_left(self, now: Seconds, quantile: float) -> Seconds | None:
        """How much longer its run (or its next one) will take, if anything is known."""
        if self.adds_to:
            return 0  # Whoever needs its room can have it.
        worked = now - self.run.working_from if self.run else 0
        left = work_left(self.histories, self.saved + (worked if worked > 0 else 0), quantile)
        if (limit := self.spec.time_limit) and (left is None or left > limit - worked):
            return limit - worked if limit > worked else 0
        return left

    def likely_left(self, now: Seconds) -> Seconds:
        """Run times have a long tail: past all precedent, a job will take as long again."""
        left = self.time_left(now, 0.5)
        if left is None:
            return max(tuning.UNKNOWN_RUN, self.saved + (now - self.since if self.run else 0))
        return left


@dataclass(slots=True, eq=False)
class Run(Checkpoints):
    """A job's stay on its nodes, from the start until its pods are gone."""

    shape: Shape
    account: Account
    gpus: float
    placement: Placement
    loads: list[Load]
    notice: Notice | None = None
    warning: StopWarning | None = None
    stop: StopReason | None = None
    leaving: bool = False  # Told to stop for good, so it counts as gone.
    stopped: Seconds = 0
    stuck: bool = False
    number: int = 0  # In the order of starts.
    user: str = ""  # Who is charged, whatever edits the job has had since.
    lost_ranks: tuple[int, ...] = ()
    replacement: Job | None = None
    repair_timer: Timer | None = None

    @property
    def nodes(self) -> int:
        return sum(load[0].bit for load in self.loads)

    @property
    def warned(self) -> Notice | StopWarning | None:
        """The announced stop that comes first."""
        if self.notice and self.warning and self.warning.stop_at < self.notice.stop_at:
            return self.warning
        return self.notice or self.warning


@dataclass(slots=True, eq=False)
class StopWarning:
    """Of a stop that has no claimant."""

    reason: StopReason
    stop_at: Seconds
    timer: Timer


@dataclass(slots=True, eq=False)
class Claim:
    """Room that is held for a waiting job while its victims leave."""

    job: Job
    bucket: Bucket
    nodes: list[Node]
    loads: list[Load]
    due: Seconds
    notices: list[Notice] = field(default_factory=list)  # Of victims that are still there.
    committed: bool = False  # A victim has been stopped, so starting elsewhere would waste that.
    held: list[Load] = field(default_factory=list)
    held_quota: float = 0
    timer: Timer | None = None
    surplus: int = 0  # GPUs that the victims free beyond what the claimant takes.


@dataclass(slots=True, eq=False)
class Notice:
    claim: Claim
    victim: Job
    run: Run
    reason: StopReason | None  # None for a job that was on its way out already.
    earliest: Seconds
    stop_at: Seconds
    destination: list[Node] | None = None
    timer: Timer | None = None


@dataclass(slots=True, eq=False)
class Reservation:
    """Nodes and quota set aside for the first job of a bucket, until running work ends."""

    bucket: Bucket
    number: int
    made: Seconds
    nodes: int = 0
    due: Seconds = 0  # The room is unlikely to be whole before this.
    loads: list[Load] = field(default_factory=list)
    chosen: Seconds = 0
    version: int = 0  # The state's, when it was chosen.
    blockers: list[Job] = field(default_factory=list)  # The jobs that have to leave first.


Entry = tuple[Seconds, int, Job]


@dataclass(slots=True, eq=False)
class Bucket:
    """Waiting jobs that are alike in all that matters, so that only the first need be tried."""

    key: tuple[Any, ...]
    number: int
    shape: Shape
    account: Account
    user: Usage
    gpus: float  # The quota that each job takes.
    priority: Priority
    interruptible: bool
    recovering: bool
    workload: Workload
    waiting: list[Entry] = field(default_factory=list)
    by_bound: list[Entry] = field(default_factory=list)
    claimants: dict[Job, None] = field(default_factory=dict)  # In neither list while they claim.
    latest_positions: dict[object, Seconds] = field(default_factory=dict)  # By limit, and by name.
    precedence: int = 0  # As `order.sort_key` last found it.
    reservation: Reservation | None = None
    outbid: bool = False  # Smaller parts of a GPU keep taking room as it comes free.
    searching: bool = False  # Whether it is time to look for room beyond what is free.
    reserved_in: int = 0  # The cycle in which it last chose a reservation.
    entitled: bool = False  # Whether it fitted the guarantee at its last search.
    searched: Seconds = -math.inf
    deferred: tuple[Job, list[Job], Seconds] | None = None  # Who spares which victims, until when.
    timer: Timer | None = None

    @property
    def head(self) -> Job:
        return self.waiting[0][2] if self.waiting else next(iter(self.claimants))

    @property
    def exempt(self) -> bool:
        """From what is only a courtesy to others, such as their minimum run time."""
        return self.recovering or self.priority is Priority.CRITICAL

    @property
    def urgent(self) -> bool:
        """Whether it claims its team's guarantee with notice alone."""
        account = self.account
        return self.workload in account.urgent and account.entitles(self.gpus, self.interruptible)

    def add(self, job: Job) -> None:
        insort(self.waiting, (job.position, job.order, job))
        if not job.runs and job.spec.begin is None:  # Or it may have come out of turn.
            latest = self.latest_positions
            if len(latest) > tuning.MOST_JOB_KINDS:
                latest.clear()
            for kind in (job.spec.time_limit, *job.histories[:1]):
                latest[kind] = max(job.position, latest.get(kind, job.position))
        if job.bound < math.inf:
            insort(self.by_bound, (job.bound, job.order, job))

    def remove(self, job: Job) -> None:
        if job in self.claimants:
            del self.claimants[job]
            return
        del self.waiting[bisect_left(self.waiting, (job.position, job.order))]
        if job.bound < math.inf:
            del self.by_bound[bisect_left(self.by_bound, (job.bound, job.order))]


RANKS = 8


def cover_rank(job: Job | Bucket) -> int:
    """A guarantee covers non-interruptible jobs first, then by priority, from 3 down to 0."""
    return (7 if job.interruptible else 3) - job.priority


@dataclass(slots=True)
class Cover:
    """What a number of GPUs holds of one account's work, taken in the order of cover."""

    gpus: float
    unused: float
    whole_ranks: int  # All work of a lower rank than this is held.
    others: set[Job | Claim]
    left_over: list[float]  # The GPUs that are not held, by rank.

    def holds(self, job: Job) -> bool:
        return cover_rank(job) < self.whole_ranks or job in self.others


class OtherQuota(Protocol):
    """Quota of what is not a GPU. The ledger tells it all that it counts itself."""

    def charge(self, job: Job, run: Run) -> None: ...

    def discharge(self, job: Job) -> None: ...

    def set_leaving(self, job: Job, leaving: bool) -> None: ...

    def expect(self, claim: Claim, coming: bool) -> None: ...

    def shortage(self, bucket: Bucket, gone: Sequence[Job]) -> Reason | None: ...

    def rivals(self, bucket: Bucket) -> list[Job]: ...

    def may_protect(self, run: Run) -> bool: ...

    def has_room_again(self, job: Job) -> bool: ...

    def entitles(self, bucket: Bucket) -> bool: ...

    def covers(self, job: Job, against: Bucket | None = None) -> bool: ...

    def recallable(self, bucket: Bucket) -> set[Job]: ...


@dataclass(slots=True, eq=False)
class Pool:
    """One class, across all teams."""

    gpu_class: str
    usage: Usage
    limits: Limits
    installed: int = 0
    down: int = 0
    guaranteed: int = 0
    spares: int = 0
    beyond: float = 0  # Protected usage beyond guarantees, claimants included.
    accounts: dict[str, Account] = field(default_factory=dict)
    reservations: list[Reservation] = field(default_factory=list)
    # Buckets that quota holds back: True if it is used up, False if it is only set aside.
    over_quota: dict[Bucket, bool] = field(default_factory=dict)
    claims: dict[Claim, None] = field(default_factory=dict)
    caps: dict[Counted, Cap] = field(default_factory=dict)
    lenders: list[Family] = field(default_factory=list)  # Those that do not lend all they have.
    idle: dict[Family, float] = field(default_factory=dict)  # What each of them keeps free now.
    time_of_week: Seconds = 0
    other_quota: OtherQuota | None = None  # The same for all classes.

    def teams(self) -> list[Account]:
        """One account for each team. `Account.parts` leads to the others."""
        return [account for name, account in self.accounts.items() if name == account.team]

    def buckets(self) -> list[Bucket]:
        return [bucket for account in self.accounts.values() for bucket in account.buckets]

    def shared(self, healthy: bool = False) -> int:
        held_back = self.spares if healthy else max(self.spares, self.down)
        return max(0, self.installed - self.guaranteed - held_back)


class Estate(Protocol):
    """Works out cover for the accounts that share a parent's guarantee."""

    accounts: list[Account]

    def changed(self, account: Account) -> None: ...

    def entitles(self, account: Account, gpus: float, interruptible: bool) -> bool: ...

    def covers(self, account: Account, job: Job) -> bool: ...

    def inherited(self, job: Job) -> list[Account]: ...

    def yields(self, job: Job, claimant: Account, gpus: float) -> bool: ...


@dataclass(slots=True, eq=False)
class Account:
    """One team's quota and use on one class."""

    team: str
    pool: Pool
    usage: Usage
    high_usage: Usage
    guarantee: float = 0
    firm: float = 0  # The part of it that holds at all hours.
    ceiling: float = math.inf
    weight: float = 1
    fraction: float = 1  # Of its organisation's weight.
    fair_share: float = 0
    users: dict[str, Usage] = field(default_factory=dict)
    buckets: dict[Bucket, None] = field(default_factory=dict)
    waiting_sizes: list[float] = field(default_factory=list)  # Of those buckets, in order.

    scope: Scope | None = None  # The work that the guarantee is for.
    urgent: tuple[Workload, ...] = ()
    other_work: Account | None = None  # With no guarantee, for work outside that scope.
    families: list[Family] = field(default_factory=list)  # Nearest first.
    lenders: list[Family] = field(default_factory=list)  # Those of the pool's that it is in.
    parent: Account | None = None  # The nearest above it whose guarantee it may claim.
    heirs: list[Account] = field(default_factory=list)  # Those whose `parent` it is.
    estate: Estate | None = None  # Set if it has either.
    limited: bool = False  # Whether anything in `limits` bears on its starts.
    counted: dict[Job, list[Cap]] = field(default_factory=dict)
    caps_by_kind: dict[tuple[Any, ...], list[Cap]] = field(default_factory=dict)

    used: float = 0
    held: float = 0  # What claimants need of the ceiling, beyond what their victims will free.
    protected: float = 0  # Claimants included.
    drawn: float = 0  # Its heirs' protected use beyond their own guarantees.
    # By `cover_rank`: runs, claimants, and the GPUs that will run once notices have run out.
    running: list[dict[Job, Run]] = field(default_factory=lambda: [{} for _ in range(RANKS)])
    coming: list[dict[Claim, float]] = field(default_factory=lambda: [{} for _ in range(RANKS)])
    staying: list[float] = field(default_factory=lambda: [0] * RANKS)
    staying_total: float = 0
    staying_protected: float = 0
    _coverage: Cover | None = None

    def line(self) -> list[Account]:
        """It and those whose guarantees it may claim, nearest first."""
        return [self, *self.parent.line()] if self.parent else [self]

    def firm_in_line(self) -> float:
        """What it may claim at all hours, of its own guarantee and those above it."""
        return self.firm + (self.parent.firm_in_line() if self.parent else 0)

    def guarantee_in_line(self) -> float:
        """The same at this hour."""
        return self.guarantee + (self.parent.guarantee_in_line() if self.parent else 0)

    def over(self, more: float = 0) -> float:
        """Protected use, with its heirs', beyond its own guarantee."""
        return max(0, self.protected + self.drawn + more - self.firm)

    def beyond(self, more: float = 0) -> float:
        """The part of that which no parent's guarantee holds either."""
        over = max(0, self.protected + self.drawn + more - self.firm)
        return min(over, self.parent.beyond(over - self.over())) if self.parent else over

    def protect(self, gpus: float) -> None:
        account, passed_up = self, self.over(gpus) - self.over()
        self.protected += gpus
        while parent := account.parent:
            account, drawn = parent, passed_up
            passed_up = parent.over(drawn) - parent.over()
            parent.drawn += drawn
        self.pool.beyond += passed_up

    def stay(self, job: Job | Bucket, gpus: float) -> None:
        self.staying[cover_rank(job)] += gpus
        self.staying_total += gpus
        if not job.interruptible:
            self.staying_protected += gpus
        self._coverage = None
        if self.estate:
            self.estate.changed(self)

    def staying_at(self, priority: Priority) -> float:
        return self.staying[3 - priority] + self.staying[7 - priority]

    def expect(self, claim: Claim, coming: bool) -> None:
        """Count a claimant as running, or stop doing so."""
        bucket = claim.bucket
        if coming:
            self.coming[cover_rank(bucket)][claim] = bucket.gpus
            self.pool.claims[claim] = None
        else:
            del self.coming[cover_rank(bucket)][claim], self.pool.claims[claim]
        self.stay(bucket, bucket.gpus if coming else -bucket.gpus)
        if self.pool.other_quota:
            self.pool.other_quota.expect(claim, coming)

    def family_with_room(self, gpus: float) -> int:
        """The height of the nearest family whose idle guarantees hold so many more, or 0."""
        # A victim that straddles the family's guarantees counts as beyond them.
        for family in self.families:
            if family.height and 0 < family.firm >= family.cap.used + gpus:
                return family.height
        return 0

    def entitles(self, gpus: float, interruptible: bool) -> bool:
        """Whether such a job fits the guarantee, and so may recall borrowed GPUs."""
        if self.estate:
            return gpus > 0 and self.estate.entitles(self, gpus, interruptible)
        if interruptible:
            return self.staying_total + gpus <= self.guarantee and gpus > 0
        return self.staying_protected + gpus <= self.firm and gpus > 0

    def covers(self, job: Job) -> bool:
        if job.adds_to:
            return False
        if self.estate:
            return self.estate.covers(self, job)
        if self.staying_total <= self.guarantee:
            return self.guarantee > 0
        if not self._coverage:
            self._coverage = self.cover(range(RANKS), self.guarantee)
        return self._coverage.holds(job)

    def cover(self, ranks: range, gpus: float) -> Cover:
        """Which of its runs and claimants of these ranks so many GPUs would hold."""
        room, whole_ranks, left_over = gpus, ranks.start, self.staying.copy()
        others: set[Job | Claim] = set()
        while whole_ranks < ranks.stop and self.staying[whole_ranks] <= room:
            room -= self.staying[whole_ranks]
            left_over[whole_ranks] = 0
            whole_ranks += 1
        for rank in range(whole_ranks, ranks.stop):
            if (before := room) <= 0:
                break
            for job, run in self.running[rank].items():
                if run.gpus <= room and not run.leaving:
                    room -= run.gpus
                    others.add(job)
                    if room <= 0:
                        break
            for claim, wanted in self.coming[rank].items():
                if wanted <= room:
                    room -= wanted
                    others.add(claim)
            left_over[rank] -= before - room
        return Cover(gpus, room, whole_ranks, others, left_over)

    def tier(self, job: Job) -> Tier:
        other = self.pool.other_quota
        if other.covers(job) if other and not self.pool.gpu_class else self.covers(job):
            return Tier.GUARANTEED
        return Tier.BORROWED if job.interruptible else Tier.SHARED

    def jobs(self) -> list[tuple[Job, Run]]:
        return [pair for rank in self.running for pair in rank.items()]

    def parts(self) -> list[Account]:
        return [self, self.other_work] if self.other_work else [self]


@dataclass(slots=True, eq=False)
class Cap:
    """The running GPUs of one class that some jobs may hold between them."""

    most: float
    whom: str = ""
    rule: Rule | None = None  # None for a family's ceiling.
    used: float = 0
    jobs: dict[Job, float] = field(default_factory=dict)

    @property
    def hours(self) -> Hours | None:
        return self.rule.limit.hours if self.rule else None


@dataclass(slots=True, eq=False)
class Family:
    team: str
    accounts: list[Account] = field(default_factory=list)  # Its own and all below.
    height: int = 0  # The levels of teams under it.
    firm: float = 0  # The guarantees that hold at all hours.
    peak: int = 0  # All guarantees, at the hour when they are largest.
    kept: float = 0  # What it does not lend.
    lenders: list[Family] = field(default_factory=list)  # Those below that keep some back too.
    cap: Cap = field(default_factory=lambda: Cap(math.inf))
