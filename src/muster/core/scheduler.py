"""The core's one door: drivers report facts here, ask for decisions, and put questions."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from muster.core import reference
from muster.core.api.bookings import Booking, BookingView, FutureGuarantee
from muster.core.api.events import Event, Remembered
from muster.core.api.health import NodeHealth
from muster.core.api.instructions import Instruction
from muster.core.api.model import JobSpec, Seconds
from muster.core.api.policy import SchedulingPolicy
from muster.core.api.reasons import Reason
from muster.core.api.rentals import Spending
from muster.core.api.views import (
    ClassView,
    EditVerdict,
    Estimate,
    Explanation,
    Forecast,
    JobView,
    NodeView,
    Overview,
    ReservationView,
)
from muster.core.cycle import run_cycle
from muster.core.explain import overview, why
from muster.core.explain.estimates import estimates, forecast_now, play
from muster.core.handlers import HANDLERS, edits, nodes
from muster.core.handlers.pending import catch_up
from muster.core.jobs import validation
from muster.core.plugins import PLUGINS
from muster.core.rivals import kueue, slurm
from muster.core.state import State

CYCLES: dict[str, Callable[[State], Callable[[State], None]]] = {
    "muster": lambda _: run_cycle,
    "first-come": lambda _: reference.first_come,
    "plain": lambda _: reference.plain,
    "kueue": lambda _: kueue.cycle,
    "slurm": slurm.Slurm,
}
"""What makes each strategy's cycle, which may keep state of its own."""


class Scheduler:
    def __init__(self, policy: SchedulingPolicy, strategy: str = "muster") -> None:
        self._state = state = State(policy)
        self._plugins = [plugin(state) for plugin in PLUGINS]
        self._cycle = CYCLES[strategy](state)
        self._again = False
        self._reasons: why.Known = {}  # They stand until the next event or decision.
        state.queue.short_first = strategy == "muster"
        state.hooks.plugins += self._plugins
        state.hooks.wire(frozenset())
        state.hooks.meet_policy(policy)

    def handle(self, event: Event, now: Seconds) -> None:
        self._reasons.clear()
        self._state.advance(now)
        if handler := HANDLERS.get(type(event)):
            handler(self._state, event)
        if isinstance(event, Remembered):
            for plugin in self._plugins:
                plugin.restore(event.memory)
        for plugin in () if handler else self._plugins:
            plugin.handle(event)

    def decide(self, now: Seconds) -> list[Instruction]:
        state, pending = self._state, self._state.pending
        self._reasons.clear()
        state.advance(now)
        catch_up(state)
        # Stopped pods may be gone at once, so the driver gets a word in before anything starts.
        again, pending.stops = pending.stops or pending.nodes, False
        if not again:
            self._cycle(state)
        self._again = state.hooks.after_cycle(again or pending.unfinished)
        if state.cluster.removed:
            nodes.sweep(state)
        instructions, state.out = state.out, []
        return instructions

    @property
    def next_wakeup(self) -> Seconds | None:
        """When to call `decide` if nothing happens before."""
        state = self._state
        when = state.now if self._again else min(state.timers.next(), state.pending.review)
        return when if when < math.inf else None

    @contextmanager
    def _asking(self, now: Seconds = 0) -> Iterator[State]:
        """Every question that works something out is a trial, so that it leaves no trace."""
        state = self._state
        with state.what_if():
            state.advance(now)
            state.journal.keep(state.cluster, "cursor", "searched", "scorer")
            state.cluster.scorer = None  # It learns from what it is shown.
            yield state

    @property
    def policy(self) -> SchedulingPolicy:
        return self._state.policy

    def __contains__(self, job: str) -> bool:
        return job in self._state.jobs

    def waiting_jobs(self) -> int:
        return len(self._state.jobs) - self._state.ledger.running_jobs()

    def job(self, job: str) -> JobView | None:
        found = self._state.jobs.get(job)
        return overview.job_view(self._state, found, self.reason(job)) if found else None

    def jobs(self) -> list[JobView]:
        with self._asking() as state:
            return [
                overview.job_view(state, j, why.reason(state, j, self._reasons))
                for j in state.jobs.values()
            ]

    def reason(self, job: str) -> Reason:
        with self._asking() as state:
            return why.reason(state, state.jobs[job], self._reasons)

    def play(self, forecast: Forecast, newcomer: JobSpec | None = None) -> Iterator[None]:
        """Fill in a forecast, in short steps between which events and decisions may come.

        The questions that are given it then cost little, however long the queue. With a
        `newcomer`, it serves only for a preview of that job.
        """
        with self._asking(forecast.made) as state:
            until = why.trial_job(state, newcomer) if newcomer else None
            if isinstance(until, Reason):
                return
            steps = play(state, forecast, until)
        while True:
            with self._asking(forecast.made):
                if next(steps, "done"):
                    return
            yield

    def explain(self, job: str, now: Seconds, forecast: Forecast | None = None) -> Explanation:
        with self._asking(now) as state:
            return why.explain(state, state.jobs[job], forecast)

    def refusal(self, spec: JobSpec) -> Reason | None:
        """Why this job would be rejected, if it would."""
        with self._asking() as state:
            verdict = validation.validate(state, spec)
        return verdict if isinstance(verdict, Reason) else None

    def preview(self, spec: JobSpec, now: Seconds, forecast: Forecast | None = None) -> Explanation:
        """What would happen to this job if it were submitted now."""
        with self._asking(now) as state:
            return why.preview(state, spec, forecast)

    def preview_edit(self, spec: JobSpec, now: Seconds) -> EditVerdict:
        """What would happen if the job of this id asked for this instead."""
        with self._asking(now) as state:
            return edits.preview(state, state.jobs[spec.id], spec)

    def estimates(self, now: Seconds) -> dict[str, Estimate]:
        with self._asking(now) as state:
            return {job.id: each for job, each in estimates(state, forecast_now(state)).items()}

    def estimate(self, job: str, now: Seconds, forecast: Forecast) -> Estimate | None:
        with self._asking(now) as state:
            return estimates(state, forecast, found := state.jobs[job]).get(found)

    def overview(self, now: Seconds) -> Overview:
        with self._asking(now) as state:
            return overview.overview(state)

    def classes(self) -> list[ClassView]:
        """Those of which GPUs are installed."""
        pools = self._state.ledger.pools.values()
        return [overview.class_view(self._state, pool) for pool in pools if pool.installed]

    def spending(self, now: Seconds) -> Spending:
        with self._asking(now) as state:
            return state.hooks.spending() or Spending([], [], [])

    def nodes(self, *names: str) -> list[NodeView]:
        """These, or by default all."""
        known = self._state.cluster.nodes
        return [*overview.node_views(self._state, [known[name] for name in names or known])]

    def each_node(self) -> Iterator[NodeView]:
        """All, each as it is when it is reached. Events and decisions may come in between."""
        return overview.node_views(self._state, self._state.cluster.nodes.values())

    def health(self, now: Seconds) -> list[NodeHealth]:
        with self._asking(now) as state:
            return sorted(state.hooks.health(), key=lambda each: each.node)

    def reservations(self) -> list[ReservationView]:
        return sorted(overview.reservation_views(self._state), key=lambda view: view.since)

    def bookings(self, now: Seconds) -> list[BookingView]:
        """Those that are not over, by start."""
        with self._asking(now) as state:
            return sorted(state.hooks.bookings(), key=lambda view: view.booking.start)

    def judge(self, proposal: Booking | Sequence[FutureGuarantee], now: Seconds) -> Reason | None:
        """Why a new booking could not be kept, or which ones these guarantees would break."""
        with self._asking(now):
            # The plugin that answers may not have been needed yet.
            return next(filter(None, (plugin.judge(proposal) for plugin in self._plugins)), None)

    def rests(self, node: str) -> bool:
        """Whether a node is known to be slow to start pods."""
        return bool(self._state.hooks.rests(node))

    def memory(self, now: Seconds) -> dict[str, Any]:
        """What has been learned, to hand back in `Remembered` after a restart."""
        with self._asking(now) as state:
            return {
                "at": state.now,
                "usage": state.ledger.memory(),
                "runs": state.run_times.memory(),
                "estimates": state.calibration.memory(),
                **{key: value for plugin in self._plugins for key, value in plugin.save().items()},
            }
