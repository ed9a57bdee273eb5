"""Everything that the base knows, in one place."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from muster.core.api.events import Event
from muster.core.api.instructions import Instruction
from muster.core.api.model import Seconds
from muster.core.api.policy import SchedulingPolicy
from muster.core.state.calibration import Calibration
from muster.core.state.checkpoints import Drift
from muster.core.state.clearable import Clearable
from muster.core.state.cluster import Cluster
from muster.core.state.dependencies import Dependencies
from muster.core.state.hooks import HookRegistry, Hooks
from muster.core.state.journal import UndoLog
from muster.core.state.ledger import Ledger
from muster.core.state.queue import Queue
from muster.core.state.records import Account, Bucket, Claim, Job, Load, Pool, Reservation
from muster.core.state.runtimes import RunTimes
from muster.core.state.shape import Shape, ShapeSpec
from muster.core.state.timers import Timers, cancel


@dataclass(slots=True)
class Pending:
    """What the next decision has to catch up with."""

    claims: dict[Claim, None] = field(default_factory=dict)  # Those that an event has touched.
    released: dict[Account, None] = field(default_factory=dict)  # They have given quota back.
    vacancies: dict[Pool, None] = field(default_factory=dict)  # A reservation has ended there.
    nodes: bool = False  # What is installed, up or allowed has changed, so all buckets search.
    validation: bool = False  # The policy or the set of classes has changed.
    stops: bool = False  # Pods have just been told to stop.
    unfinished: bool = False  # The last cycle was cut short.
    review: Seconds = math.inf  # When plugins must next catch up with the clock.
    filters_expire: Seconds = math.inf  # Until when all shapes' masks are true.


@dataclass(slots=True)
class Brakes:
    """What holds starts and stops back. The team "" stands for all."""

    paused_starts: set[str] = field(default_factory=set)
    paused_stops: set[str] = field(default_factory=set)
    recent_stops: list[Seconds] = field(default_factory=list)
    no_notices_until: Seconds = 0

    def stops_paused(self, team: str) -> bool:
        return "" in self.paused_stops or team in self.paused_stops


class State:
    def __init__(self, policy: SchedulingPolicy) -> None:
        self.policy = policy
        self.now: Seconds = 0
        self.out: list[Instruction] = []
        self.journal = journal = UndoLog()
        self.hooks = HookRegistry(journal)
        self.timers, self.pending, self.brakes = Timers(), Pending(), Brakes()

        self.cluster = Cluster(policy.topology, journal)
        self.empty = Cluster(policy.topology, journal)  # The same nodes, all up and all free.
        self.clearable = Clearable(self.cluster)
        self.shapes: WeakValueDictionary[ShapeSpec, Shape] = WeakValueDictionary()

        self.jobs: dict[str, Job] = {}
        self.ledger = Ledger(policy, journal)
        self.queue = Queue(self.ledger, journal)
        self.dependencies = Dependencies()
        self.claims: dict[Claim, None] = {}
        self.run_times, self.calibration = RunTimes(journal), Calibration()
        self.drift = Drift()
        self._surveyed: tuple[int, SchedulingPolicy | None] = (-1, None)

    def what_if(self) -> UndoLog:
        """Use `with`. All that is noted in the journal meanwhile is undone."""
        return self.journal

    def advance(self, now: Seconds) -> None:
        """A clock that steps back is taken to stand still."""
        if now > self.now:
            if self.journal.trials:
                self.journal.keep(self, "now")
            self.now = now
            self.ledger.decay.advance(now, self.policy.fair_share.half_life)

    def survey(self) -> None:
        if self._surveyed[0] != self.empty.version or self._surveyed[1] is not self.policy:
            self.journal.keep(self, "_surveyed")
            self._surveyed = self.empty.version, self.policy
            self.hooks.survey()
            self.review_by(self.now)

    def review_by(self, when: Seconds) -> None:
        self.journal.keep(self.pending, "review")
        self.pending.review = min(self.pending.review, when)

    def filters_changed(self) -> None:
        """The nodes that shapes may use are no longer as they were worked out."""
        self.cluster.version += 1
        self.pending.filters_expire, self.pending.nodes = math.inf, True
        self.pending.claims.update(self.claims)

    def touch(self, loads: list[Load]) -> None:
        """Note that the job with these loads has become more or less stoppable."""
        for node, _, _ in loads:
            self.cluster.changed |= node.bit

    def search_at(self, bucket: Bucket, when: Seconds) -> None:
        """End a bucket's search for room, and set the time of its next."""
        bucket.searching, bucket.searched = False, self.now
        bucket.entitled = bucket.account.entitles(bucket.gpus, bucket.interruptible)
        cancel(bucket.timer)
        bucket.timer = self.timers.set(when, self.queue.search, bucket)

    def reservations(self) -> list[Reservation]:
        """Of all classes, since pods that need no GPU can reserve any node."""
        return [each for pool in self.ledger.pools.values() for each in pool.reservations]


class Plugin(Hooks):
    """An optional capability. Until it calls `enable`, only these methods and `meet_` hooks run."""

    def __init__(self, state: State) -> None:
        self.state = state

    def enable(self) -> None:
        self.state.hooks.enable(self)

    def handle(self, event: Event) -> None:
        """Take in an event that the base has no handler for."""

    def save(self) -> dict[str, Any]:
        """What to remember across a restart, under keys of its own."""
        return {}

    def restore(self, memory: dict[str, Any]) -> None: ...
