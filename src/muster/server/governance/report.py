"""Sums up a period of the history: waits, GPU time, outcomes, recalls and cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from statistics import fmean
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from pydantic import BaseModel

from muster.core.api.model import Tier, Workload
from muster.core.api.policy.hours import period_around
from muster.core.api.policy.teams import lineage
from muster.policy import Policy
from muster.server.history.record import RecordReader
from muster.server.shapes import about
from muster.server.store import tables
from muster.server.upkeep import HOUR, MINUTE, MINUTELY_USAGE_SECONDS

OF_TEAM = ("team", "organisation", "cost_centre")
OF_JOB = ("workload", "user", "job", "class", "priority")
MONTH = "month"
LABEL = "label:"
HIDDEN = "(hidden)"
TARGETS = {Workload.TRAINING: 4 * HOUR, Workload.INFERENCE: 300, Workload.INTERACTIVE: 300}

_FOR_A_BOOKING = "recalled-for-booking"
_STOPS = {
    _FOR_A_BOOKING: "stops",
    "preempted": "stops",
    "moved": "stops",
    "node-failure": "node_failures",
    "hardware-fault": "node_failures",
    "idle-reclaimed": "idle_reclaims",
}
_OWN_WAITS = ("after-others", "array-limit")


class Figures(BaseModel):
    """Events count if they fell in the period, and GPU time as far as it did."""

    submitted: int = 0
    rejected: int = 0
    started: int = about("First starts.", default=0)
    mean_wait: float | None = about("Seconds in the queue before those starts.")
    p95_wait: float | None
    within_target: float | None = about("Their share, counting jobs that wait beyond it as late.")
    requested_gpu_hours: float = about("Of jobs that waited or ran.", default=0)
    allocated_gpu_hours: float = 0
    measured_gpu_hours: float = about("The allocated time that telemetry covers.", default=0)
    useful_gpu_hours: float | None = about("Measured time, weighted by how busy the GPUs were.")
    idle_gpu_hours: float | None = about("Measured time in which a GPU did nothing.")
    unused_guarantee_gpu_hours: float = about("In the row of no workload or user.", default=0)
    lost_gpu_hours: float = about("Work that stops and failures threw away.", default=0)
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    node_failures: int = 0
    idle_reclaims: int = 0
    stops: int = about("For other jobs, moves included.", default=0)
    recalls: int = about("The stops for another team's guarantee, or a booking.", default=0)
    mean_recall: float | None = about("Seconds from their notice until the GPUs were free.")
    longest_recall: float | None
    recall_lost_gpu_hours: float = 0
    mean_wait_after_recall: float | None = about("Seconds until a recalled job ran again.")
    cost: Decimal = about("Owned GPUs at `governance.rates`, and what was rented.")


@dataclass
class _Tally:
    counts: Counter[str] = field(default_factory=Counter)
    gpu_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    times: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    cost: Decimal = Decimal(0)

    def add(self, other: "_Tally") -> None:
        self.counts += other.counts
        self.cost += other.cost
        for name, seconds in other.gpu_seconds.items():
            self.gpu_seconds[name] += seconds
        for name, times in other.times.items():
            self.times[name] += times

    def figures(self) -> Figures:
        waits, times = sorted(self.times["wait"]), self.times
        hours = {f"{name}_gpu_hours": round(s / HOUR, 6) for name, s in self.gpu_seconds.items()}
        sums: dict[str, Any] = {"useful_gpu_hours": None, "idle_gpu_hours": None, **hours}
        return Figures(
            **sums,
            **self.counts,
            mean_wait=_mean(waits),
            p95_wait=round(waits[math.ceil(0.95 * len(waits)) - 1], 3) if waits else None,
            within_target=_mean(times["on_time"]),
            mean_recall=_mean(times["recall"]),
            longest_recall=round(max(times["recall"]), 3) if times["recall"] else None,
            mean_wait_after_recall=_mean(times["after_recall"]),
            cost=self.cost.quantize(Decimal("0.01")),
        )


def _mean(values: list[float]) -> float | None:
    return round(fmean(values), 3) if values else None


@dataclass
class Survey:
    """One report. It is read in a worker process."""

    policy: Policy
    now: float
    since: float
    until: float
    by: tuple[str, ...] = ()
    team: str = ""  # With those under it.
    sees_labels_of: Callable[[str], bool] | None = None
    month: str = ""

    def total(self, connection: sa.Connection) -> Figures:
        return self.read(connection)[1]

    def read(
        self, connection: sa.Connection
    ) -> tuple[Iterator[tuple[tuple[str, ...], Figures]], Figures]:
        """Return the figures of each group, and of all together."""
        self._tallies: dict[tuple[str, ...], _Tally] = defaultdict(_Tally)
        for part in self._months(connection) if MONTH in self.by else [self]:
            part._tallies = self._tallies
            jobs = part._jobs(connection)
            part._runs(connection, jobs)
            part._activity(connection, jobs)
            part._guarantees(connection)
        total = _Tally()
        for tally in self._tallies.values():
            total.add(tally)
        groups = ((key, self._tallies.pop(key).figures()) for key in sorted(self._tallies))
        return groups, total.figures()

    def _months(self, connection: sa.Connection) -> Iterator["Survey"]:
        """The period's parts, by the calendar of the policy's time zone."""
        firsts = (sa.func.min(column) for column in (tables.jobs.c.submitted, tables.usage.c.time))
        known = (connection.scalar(sa.select(first)) for first in firsts)
        since = max(self.since, min((at for at in known if at is not None), default=self.until))
        while since < self.until:
            _, end = period_around(since, "month", self.policy.timezone)
            day = datetime.fromtimestamp(since, ZoneInfo(self.policy.timezone))
            yield replace(self, since=since, until=min(end, self.until), month=f"{day:%Y-%m}")
            since = end

    def _within(self, time: float | None) -> bool:
        return time is not None and self.since <= time < self.until

    def _overlap(self, start: float, end: float | None) -> float:
        return max(0, min(self.until, self.now if end is None else end) - max(self.since, start))

    def _of_teams(self, column: sa.Column[str]) -> sa.ColumnElement[bool]:
        teams = self.policy.teams
        under = {self.team, *(name for name in teams if self.team in lineage(teams, name))}
        return column.in_(under) if self.team else sa.true()

    def _present(self) -> sa.ColumnElement[bool]:
        jobs = tables.jobs.c
        unfinished = jobs.ended.is_(None) | (jobs.ended >= self.since)
        return (jobs.submitted < self.until) & unfinished & self._of_teams(jobs.team)

    def _tally(self, team: str, job: Any = None, gpu_class: str = "") -> _Tally:
        given = {"team": team, MONTH: self.month} | ({"class": gpu_class} if gpu_class else {})
        values = (given[n] if n in given else self._value(n, team, job) for n in self.by)
        return self._tallies[tuple(values)]

    def _value(self, name: str, team: str, job: Any) -> str:
        if name in OF_TEAM:
            names = lineage(self.policy.teams, team)
            if name == "organisation":
                return names[-1] if names else team
            return next(filter(None, (self.policy.teams[n].cost_centre for n in names)), "")
        if job is None:
            return ""
        if name == "class":  # Of its latest run, or else the one that it asks for.
            ran_on = (job.placement or {}).get("gpu_class")
            return str(ran_on or ",".join(self._reader.spec(job.spec).classes))
        if name == "priority":
            return str(self._reader.spec(job.spec).priority)
        if name in OF_JOB:
            return str(getattr(job, "id" if name == "job" else name))
        if not (self.sees_labels_of and self.sees_labels_of(team)):
            return HIDDEN
        return self._reader.spec(job.spec).labels.get(name.removeprefix(LABEL), "")

    def _jobs(self, connection: sa.Connection) -> dict[int, tuple[Any, _Tally]]:
        names = ["number", "team", "user", "workload", "state", "gpus", "submitted", "ended"]
        names += ["first_started", "code", "facts", "id"] + ["placement"] * ("class" in self.by)
        names += ["spec"] * any(n.startswith(LABEL) or n in ("class", "priority") for n in self.by)
        query = sa.select(*(tables.jobs.c[name] for name in names)).where(self._present())
        found, self._reader = {}, RecordReader(connection)
        for job in connection.execute(query):
            tally = self._tally(job.team, job)
            found[job.number] = job, tally
            tally.counts["submitted"] += self._within(job.submitted)
            if self._within(job.ended):
                tally.counts[job.state] += 1
            if job.state == "rejected" or (job.first_started is None and job.code in _OWN_WAITS):
                continue
            if job.first_started is None or job.first_started >= self.until:
                waited = min(self.until, job.ended or self.now) - job.submitted
                if waited > self._target(job):
                    tally.times["on_time"].append(0)
            tally.gpu_seconds["requested"] += job.gpus * self._overlap(job.submitted, job.ended)
        return found

    def _target(self, job: Any) -> float:
        workload = Workload(job.workload)
        return self.policy.governance.start_targets.get(workload, TARGETS[workload])

    def _runs(self, connection: sa.Connection, jobs: dict[int, tuple[Any, _Tally]]) -> None:
        runs, rates = tables.runs, self.policy.governance.rates
        recalls = self._recalls(connection)
        names = ("job", "run", "gpu_class", "gpus", "tier", "waited", "started", "warned", "ended")
        query = sa.select(*(runs.c[name] for name in (*names, "code", "lost_gpu_seconds")))
        query = query.join(tables.jobs, tables.jobs.c.number == runs.c.job).where(self._present())
        rented: dict[int, tuple[float, float]] = {}
        recalled: set[int] = set()  # Jobs whose latest run so far was ended by a recall.
        for run in connection.execute(query.order_by(runs.c.job, runs.c.run)):
            if run.job not in jobs:
                continue  # It was submitted between the two queries.
            job, tally = jobs[run.job]
            asked = tally
            if "class" in self.by:
                tally = self._tally(job.team, job, run.gpu_class)
            seconds = self._overlap(run.started, run.ended)
            tally.gpu_seconds["allocated"] += run.gpus * seconds
            if run.tier == Tier.RENTED:
                inside, whole = rented.get(run.job, (0, 0))
                rented[run.job] = inside + seconds, whole + (run.ended or self.now) - run.started
            elif rate := rates.get(run.gpu_class):
                tally.cost += rate * Decimal(run.gpus * seconds) / HOUR
            if run.run == 1:
                # Time spent waiting for other jobs was no demand for GPUs.
                held = self._overlap(job.submitted, run.started - run.waited)
                asked.gpu_seconds["requested"] -= job.gpus * held
                if self._within(run.started):
                    tally.counts["started"] += 1
                    tally.times["wait"].append(run.waited)
                    tally.times["on_time"].append(run.waited <= self._target(job))
            if run.job in recalled:
                recalled.remove(run.job)
                tally.times["after_recall"].append(run.waited)
            if (run.job, run.ended) in recalls:
                recalled.add(run.job)
            if self._within(run.ended):
                _count_end(tally, run, run.job in recalled)
        for number, (inside, whole) in rented.items():
            job, tally = jobs[number]
            tally.cost += Decimal(job.facts.get("cost", 0)) * Decimal(inside / (whole or 1))

    def _recalls(self, connection: sa.Connection) -> set[tuple[int, float]]:
        """The runs that a recall ended in the period, by job and time."""
        lines = tables.stories.c
        query = sa.select(lines.job, lines.time, lines.code, lines.details).where(
            lines.code.in_(("preempted", _FOR_A_BOOKING)),
            lines.event.in_(("requeue", "failed")),
            lines.time >= self.since,
            lines.time < self.until,
        )
        rows = connection.execute(query)
        recalls = (
            r for r in rows if r.code == _FOR_A_BOOKING or r.details.get("right") == "recall"
        )
        return {(row.job, row.time) for row in recalls}

    def _activity(self, connection: sa.Connection, jobs: dict[int, tuple[Any, _Tally]]) -> None:
        table = tables.activity
        near = table.select().where(table.c.time > self.since - HOUR, table.c.time < self.until)
        for row in connection.execute(near):
            if row.job in jobs and jobs[row.job][0].gpus:
                job, tally = jobs[row.job]
                # A row's time is rounded down, to the second.
                start, length = max(row.time, job.first_started or 0), row.measured / job.gpus
                share = self._overlap(start, start + length) / length
                for name, seconds in zip(("measured", "useful", "idle"), row[2:], strict=True):
                    tally.gpu_seconds[name] += seconds * share

    def _guarantees(self, connection: sa.Connection) -> None:
        usage = tables.usage.c
        query = sa.select(
            usage.time, usage.team, usage.gpu_class, usage.guarantee - usage.used
        ).where(
            usage.time > self.since - HOUR,
            usage.time < self.until,
            usage.guarantee > usage.used,
            self._of_teams(usage.team),
        )
        thinned_until = math.ceil((self.now - MINUTELY_USAGE_SECONDS) / HOUR) * HOUR
        for time, team, gpu_class, unused in connection.execute(query):
            length = MINUTE if time >= thinned_until else 0 if time % HOUR else HOUR
            if seconds := self._overlap(time, time + length):
                tally = self._tally(team, gpu_class=gpu_class)
                tally.gpu_seconds["unused_guarantee"] += unused * seconds


def _count_end(tally: _Tally, run: Any, recalled: bool) -> None:
    tally.gpu_seconds["lost"] += run.lost_gpu_seconds
    if run.code in _STOPS:
        tally.counts[_STOPS[run.code]] += 1
    if recalled:
        tally.counts["recalls"] += 1
        tally.gpu_seconds["recall_lost"] += run.lost_gpu_seconds
        if run.warned is not None:
            tally.times["recall"].append(run.ended - run.warned)
