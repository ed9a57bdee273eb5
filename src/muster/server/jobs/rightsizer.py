"""Measures pods' CPU and memory, and applies recommendations for the teams that want that."""

import asyncio
import logging
import math
from functools import partial

import sqlalchemy as sa
from msgspec.structs import replace

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec
from muster.errors import MusterError
from muster.policy import Rightsizing
from muster.server.history.record import JobRecord, RecordReader
from muster.server.jobs.recommendations import MeasuredRun, Sizing, WorkKey, recommend, work_of
from muster.server.scheduling.engine import Engine
from muster.server.store import tables
from muster.server.telemetry.prometheus import query

log = logging.getLogger(__name__)

HISTORY = 20_000
"""How many of the latest jobs are read."""
RATE_WINDOW = 5
"""CPU use is the highest mean over this many readings."""


async def recommendations(engine: Engine, teams: tuple[str, ...]) -> dict[WorkKey, Sizing]:
    """For these teams, or with none for all."""
    return await engine.queries.survey(partial(_read, teams, engine.policy.rightsizing))


def _read(
    teams: tuple[str, ...], rules: Rightsizing, connection: sa.Connection
) -> dict[WorkKey, Sizing]:
    jobs = tables.jobs.c
    ended = sa.select(jobs.spec, jobs.facts, jobs.state).where(
        jobs.state.in_((JobState.SUCCEEDED, JobState.FAILED)),
        jobs.team.in_(teams) if teams else sa.true(),
    )
    rows = connection.execute(ended.order_by(jobs.ended.desc()).limit(HISTORY))
    reader = RecordReader(connection)
    runs = (
        MeasuredRun(reader.spec(row.spec), row.facts, row.state == JobState.SUCCEEDED)
        for row in rows
    )
    return recommend(runs, rules)


class Rightsizer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[WorkKey, Sizing] = {}
        self._tried: set[tuple[int, int]] = set()  # Runs of jobs.

    def fit(self, record: JobRecord) -> None:
        """Give a job that is being submitted its recommended size."""
        if found := self._for(record.spec, record):
            work, advice = found
            group = replace(record.spec.groups[0], **advice.size._asdict())
            record.spec = replace(record.spec, groups=(group,))
            record.gpus = group.gpus * group.pods or record.gpus
            record.facts = {**record.facts, "rightsized_from": work.asked._asdict()}

    async def run(self) -> None:
        engine, trouble = self._engine, ""
        while True:
            try:
                teams = engine.policy.rightsizing.apply
                self._known = await recommendations(engine, teams) if teams else {}
                if engine.driver.keeps_jobs:
                    await self._shrink_running()
                    await self._measure()
                trouble = ""
            except MusterError as error:
                if str(error) != trouble:
                    log.warning("Rightsizing is held up. %s", error)
                trouble = str(error)
            await asyncio.sleep(engine.policy.governance.telemetry.every)

    def _for(self, spec: JobSpec, record: JobRecord) -> tuple[WorkKey, Sizing] | None:
        work = work_of(spec, record.facts)
        if work and work in self._known and spec.team in self._engine.policy.rightsizing.apply:
            return work, self._known[work]
        return None

    def _running(self) -> list[JobRecord]:
        return [r for r in self._engine.recorder.live.values() if r.state is JobState.RUNNING]

    async def _shrink_running(self) -> None:
        if not self._known:
            return
        engine, running = self._engine, self._running()
        self._tried &= {(record.number, record.runs) for record in running}
        for record in running:
            found = self._for(record.spec, record)
            if not found or (record.number, record.runs) in self._tried or record.spec.planned:
                continue
            work, (_, _, size) = found
            self._tried.add((record.number, record.runs))
            # A run that has already used more than its forerunners keeps what it asked for.
            wanted = {
                name: amount
                for name, field in (("cpu", "cpu_millis"), ("memory", "memory_bytes"))
                if (amount := getattr(size, field)) > record.facts.get(f"{field}_used", 0)
            }
            if await engine.driver.shrink(record.id, wanted):
                engine.annotate(record.id, rightsized_from=work.asked._asdict())

    async def _measure(self) -> None:
        """Read the kubelets' series, and keep for each job the highest use of any of its pods."""
        engine, telemetry = self._engine, self._engine.policy.governance.telemetry
        if not telemetry.prometheus or not self._running():
            return
        matchers = ",".join(filter(None, ('container!=""', telemetry.selector)))
        window = f"{{{matchers}}}[{math.ceil(telemetry.every * RATE_WINDOW * 1000)}ms]"
        for fact, series in (
            ("cpu_millis_used", f"1000 * rate(container_cpu_usage_seconds_total{window})"),
            ("memory_bytes_used", f"max_over_time(container_memory_working_set_bytes{window})"),
        ):
            for labels, value in await query(telemetry, f"sum by (namespace, pod) ({series})"):
                job = engine.driver.job_of_pod(labels.get("namespace", ""), labels.get("pod", ""))
                record = engine.recorder.live.get(job or "")
                if record and record.facts.get(fact, -1) < value < math.inf:
                    engine.annotate(record.id, **{fact: math.ceil(value)})
