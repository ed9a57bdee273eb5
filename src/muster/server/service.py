"""The parts of a running server, as routes and background tasks reach them."""

from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, Literal

from muster.core.api.reasons.words import span
from muster.server import upkeep
from muster.server.dashboard.cluster_map import encode_map
from muster.server.governance.quota_requests import QuotaRequests
from muster.server.jobs.outputs import Outputs
from muster.server.jobs.rightsizer import Rightsizer
from muster.server.jobs.streams import Streams
from muster.server.jobs.submission import Submitter
from muster.server.monitoring.metrics import Metrics
from muster.server.monitoring.node_health import HealthWatch
from muster.server.monitoring.notifications import Notifier
from muster.server.reading.reused import Reused
from muster.server.reading.turns import Places
from muster.server.scheduling.charges import Charges
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.policy_source import PolicySource
from muster.server.scheduling.power_hook import PowerHook
from muster.server.store.database import Database
from muster.server.telemetry import hardware
from muster.server.telemetry.activity import Activity
from muster.server.tokens import Tokens

LONG_ANSWERS = 4  # That one user may have under way, which bounds the memory that they take.


class Service:
    def __init__(self, engine: Engine, state: Path, policy_file: Path | None = None) -> None:
        self.engine = engine
        self.state = state
        self.database: Database = engine.journal.database
        self.policies = PolicySource(engine, policy_file)
        self.tokens = Tokens(engine, state)
        self.quota_requests = QuotaRequests(engine, self.policies)
        self.activity = Activity(engine)
        self.outputs = Outputs(engine)
        self.streams = Streams(engine)
        self.rightsizer = Rightsizer(engine)
        self.submitter = Submitter(engine, self.rightsizer.fit)
        self.array_turns = Places(1)
        self.metrics = Metrics(engine, self.policies)
        self.health = HealthWatch(engine)
        self.metrics.registry.register(self.health)
        self.cluster_map = Reused(engine.slices, partial(encode_map, engine))
        self.long_answers = Places(LONG_ANSWERS)
        self.standing_by = False
        self._notifier = Notifier(engine)
        engine.observers += [Charges(engine).observe, PowerHook(engine).observe]

    @property
    def driver_name(self) -> Literal["local", "kubernetes"]:
        return "kubernetes" if self.engine.driver.keeps_jobs else "local"

    async def load(self) -> None:
        """Read what the parts keep in the database, and put the policy in force."""
        await self.tokens.load()
        await self.quota_requests.load()
        await self.policies.load()
        self.policies.apply()

    def staleness(self) -> str:
        """Return a warning if the driver is out of touch with the cluster."""
        if not (self.engine.running and (seconds := self.engine.driver.stale_for())):
            return ""
        return (
            f"This view is stale: Muster has been out of touch with the cluster for "
            f"{span(seconds)}. Jobs run on, but may not start or stop until it is back."
        )

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        """Return the work that goes on for as long as this server decides."""
        return [
            upkeep.keep_up(self.engine, self.tokens),
            upkeep.forget_hourly(self.engine, self.tokens),
            self.engine.damage.run(),
            self._notifier.run(),
            self.quota_requests.run(),
            self.activity.run(),
            self.outputs.run(),
            self.rightsizer.run(),
            hardware.watch(self.engine),
        ]
