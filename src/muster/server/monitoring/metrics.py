"""What `/metrics` shows. Labels name teams, classes and kinds of thing, and never a job."""

from collections import Counter as Tally
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from muster.core.api.bookings import BookingView
from muster.core.api.instructions import End, Instruction, Requeue, StartPods, StopPods, Warn
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Tier
from muster.core.api.rentals import Spending
from muster.core.api.views import ClassView, ResourceView, TeamView
from muster.policy import Policy
from muster.server.history.record import JobRecord
from muster.server.reading.reused import Reused
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.policy_source import PolicySource

_CLASS_GAUGES = {
    "installed": ("gpus_installed", "GPUs in the cluster."),
    "down": ("gpus_down", "Unused GPUs that are unhealthy, or on nodes that are not up."),
    "free": ("gpus_free", "GPUs that nothing holds."),
    "shared_pool": ("gpus_shared_pool", "GPUs beyond all guarantees and the spares."),
    "fragmentation": ("gpu_fragmentation_ratio", "The share of free GPUs on partly used nodes."),
}
_TEAM_GAUGES = {
    "guarantee": ("team_guarantee_gpus", "The team's guarantee."),
    "ceiling": ("team_ceiling_gpus", "The team's ceiling, if it has one."),
    "waiting_gpus": ("pending_gpus", "GPUs that waiting jobs ask for."),
    "fair_share": ("team_fair_share_ratio", "The team's weight, as a share of all weights."),
    "recent_share": ("team_recent_share_ratio", "The team's share of recent GPU time."),
}
_RESOURCE_GAUGES = {
    "guarantee": ("team_resource_guarantee", "The team's guarantee, in cores, bytes or units."),
    "ceiling": ("team_resource_ceiling", "The team's ceiling, if it has one."),
    "used": ("team_resource_used", "What its jobs hold."),
    "borrowed": ("team_resource_borrowed", "What interruptible jobs hold beyond the guarantee."),
    "waiting": ("team_resource_pending", "What its waiting jobs ask for."),
}
_USUAL_STOPS = ("preempted", "moved", "node-failure", "recalled-for-booking", "timeout")
_DECISION_BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5)
_WAIT_BUCKETS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400)


class Metrics(Collector):
    def __init__(self, engine: Engine, policies: PolicySource) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._engine, self._policies = engine, policies

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"muster_{name}", meaning, ("team", *labels), registry=registry)

        self._notices = counter("notices", "Warnings of a stop.", "reason")
        self._stops = counter("stops", "Jobs told to stop.", "reason")
        self._ended = counter("jobs_ended", "Jobs that have ended.", "state")
        self._lost = counter("lost_gpu_seconds", "Work that stops have thrown away.")
        self._waits = Histogram(
            "muster_wait_seconds",
            "The wait before each start.",
            ("team", "priority"),
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )
        engine.on_decision = Histogram(
            "muster_decision_seconds",
            "The time taken to decide on a batch of events.",
            buckets=_DECISION_BUCKETS,
            registry=registry,
        ).observe
        engine.observers.append(self._count)
        ProcessCollector(registry=registry)
        registry.register(self)
        self.text = Reused(engine.slices, self._text)

    async def _text(self) -> bytes:
        """Counts are shown from 0, since Prometheus sees no increase in a series' first value."""
        slices = self._engine.slices
        await slices.turn()
        for team in self._engine.policy.teams:
            self._lost.labels(team)
            for state in (state for state in JobState if state.ended):
                self._ended.labels(team, state)
            for reason in _USUAL_STOPS:
                self._stops.labels(team, reason)
        families = [family async for family in slices.each(self.registry.collect())]
        if self._engine.running:
            families += await self._cluster()
        return b"".join([generate_latest(_Only(each)) async for each in slices.each(families)])

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        stale = engine.driver.stale_for() if engine.running else 0
        for name, meaning, value in (
            ("leader", "1 on the server that decides.", engine.running),
            ("stalled_seconds", "The age of the oldest work not acted on.", engine.stalled_for()),
            ("stale_seconds", "How long the cluster has been out of reach.", stale),
            ("store_up", "1 while the database can be written.", not engine.journal.error),
            ("store_damaged", "What is damaged in the database.", len(engine.damage.found)),
            ("policy_valid", "1 while the policy file is in force.", not self._policies.error),
        ):
            yield GaugeMetricFamily(f"muster_{name}", meaning, value)
        dropped = engine.journal.dropped_rows
        yield CounterMetricFamily("muster_store_dropped_rows", "History that was lost.", dropped)

    async def _cluster(self) -> list[Metric]:
        scheduler, now = self._engine.scheduler, self._engine.now()
        overview = scheduler.overview(now)
        return [
            *_spend(scheduler.spending(now)),
            *_view_gauges(_CLASS_GAUGES, overview.classes, "gpu_class"),
            *_view_gauges(_TEAM_GAUGES, overview.teams, "team", "gpu_class"),
            *_view_gauges(_RESOURCE_GAUGES, overview.resources, "team", "resource"),
            *self._use(overview.teams),
            *_bookings(scheduler.bookings(now)),
            *[family async for family in self._queue(overview.teams)],
        ]

    def _use(self, teams: list[TeamView]) -> Iterator[Metric]:
        used = {(t.team, t.gpu_class, tier): t.by_tier.get(tier, 0) for t in teams for tier in Tier}
        yield gauge_of("gpus_used", "GPUs held by jobs.", used, "team", "gpu_class", "tier")
        paused = {
            (pause["team"], kind): 1
            for pause in self._engine.kept.get("paused", ())
            for kind in ("admission", "preemption")
            if pause[kind]
        }
        yield gauge_of("paused", "1 for each pause; no team means all.", paused, "team", "kind")

    async def _queue(self, teams: list[TeamView]) -> AsyncIterator[Metric]:
        engine, policy, now = self._engine, self._engine.policy, self._engine.now()
        zeros = {(team,): 0 for team in policy.teams}
        pending, running = Tally(zeros), Tally(zeros)
        oldest: dict[tuple[str, ...], float] = dict(zeros.items())
        unclaimed: dict[str, dict[str, float]] = {}
        for view in teams:
            if view.guarantee:
                unclaimed.setdefault(view.team, {})[view.gpu_class] = view.guarantee - view.used
        owed = {(team, gpu_class): 0.0 for team in unclaimed for gpu_class in unclaimed[team]}
        async for record in engine.slices.each(list(engine.recorder.live.values())):
            spec = record.spec
            if record.state is not JobState.QUEUED:
                running[spec.team,] += not record.state.ended
                continue
            pending[spec.team,] += 1
            if spec.array_limit or any(
                j in engine.scheduler for j in spec.after_ok + spec.after_any
            ):
                continue  # Its owner asked for this wait.
            longest = oldest.get((spec.team,), 0)
            if now - record.waiting_since > longest and (job := engine.scheduler.job(spec.id)):
                oldest[spec.team,] = max(longest, record.present_wait(now, now - job.since))
            for gpu_class, room in unclaimed.get(spec.team, {}).items():
                if 0 < record.gpus <= room and _may_claim(policy, spec, gpu_class):
                    unclaimed[spec.team][gpu_class] -= record.gpus
                    owed[spec.team, gpu_class] += record.gpus
                    break
        yield gauge_of("pending_jobs", "Jobs that wait.", pending, "team")
        yield gauge_of("running_jobs", "Jobs that hold GPUs.", running, "team")
        yield gauge_of(
            "oldest_pending_seconds", "The longest wait for room so far.", oldest, "team"
        )
        meaning = "GPUs of waiting jobs that would fit the team's guarantee."
        yield gauge_of("guarantee_unmet_gpus", meaning, owed, "team", "gpu_class")

    def _count(self, record: JobRecord | None, instruction: Instruction) -> None:
        if record is None:
            return
        team = record.spec.team if record.spec.team in self._engine.policy.teams else ""
        match instruction:
            case StartPods():
                waited = record.present_wait(self._engine.now(), instruction.waited)
                self._waits.labels(team, str(record.spec.priority)).observe(waited)
            case Warn():
                self._notices.labels(team, instruction.reason.code).inc()
            case StopPods():
                self._stops.labels(team, instruction.reason.code).inc()
            case Requeue():
                self._lost.labels(team).inc(max(instruction.lost_gpu_seconds, 0))
            case End():
                self._ended.labels(team, instruction.state).inc()


class _Only(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]


def _spend(view: Spending) -> Iterator[Metric]:
    spend = CounterMetricFamily("muster_spend", "Money spent on renting.", labels=["team"])
    for team in view.teams:
        spend.add_metric([team.team], float(team.total))
    yield spend
    left = {(t.team,): float(t.budget - t.forecast) for t in view.teams if t.budget is not None}
    yield gauge_of("budget_left", "A team's budget, less its forecast spend.", left, "team")
    machines: Tally[tuple[str, str]] = Tally()
    for rental in view.rentals:
        machines[rental.order.offer, rental.order.market] += rental.order.machines
    yield gauge_of("rented_machines", "Machines rented or asked for.", machines, "offer", "market")


def _bookings(views: list[BookingView]) -> Iterator[Metric]:
    booked, short = Tally[tuple[str, ...]](), Tally[tuple[str, ...]]()
    for view in views:
        booking = view.booking
        booked[booking.team, booking.gpu_class, view.stage] += booking.gpus
        short[booking.team, booking.gpu_class] += view.short
    yield gauge_of("booked_gpus", "GPUs in bookings.", booked, "team", "gpu_class", "stage")
    meaning = "Booked GPUs that could not be had as things stand."
    yield gauge_of("booking_short_gpus", meaning, short, "team", "gpu_class")


def _may_claim(policy: Policy, spec: JobSpec, gpu_class: str) -> bool:
    scope = policy.teams[spec.team].guarantee_for
    accepts = not spec.classes or gpu_class in spec.classes
    return accepts and (not scope or scope.includes(spec, gpu_class))


def gauge_of(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(f"muster_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _view_gauges(
    gauges: dict[str, tuple[str, str]],
    views: Iterable[ClassView | TeamView | ResourceView],
    *labels: str,
) -> Iterator[Metric]:
    for field, (name, meaning) in gauges.items():
        values = {
            tuple(getattr(view, label) for label in labels): value
            for view in views
            if (value := getattr(view, field)) is not None
        }
        yield gauge_of(name, meaning, values, *labels)
