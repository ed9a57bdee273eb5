"""Keeps faulty hardware from using up a Job's retries.

The Job controller counts every failed pod, and no count can be lowered, so the limit is raised. A
Job that has passed its limit never runs again, so retries are lent as soon as a fault is known.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from muster.core.api.health import BLAME, HardwareFault, HealthNews
from muster.core.api.instructions import Instruction, StopPods
from muster.core.api.model import Seconds
from muster.driver import Host
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.state.tracked import Tracked

log = logging.getLogger(__name__)


class Retries:
    def __init__(
        self,
        api: Api,
        host: Host,
        jobs: dict[str, Tracked],
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._api, self._host, self._jobs, self._spawn = api, host, jobs, spawn
        self._lent: dict[Tracked, tuple[int, Seconds]] = {}  # How many, and until when.
        self._writing = asyncio.Lock()

    def apply(self, instruction: Instruction) -> None:
        if not isinstance(instruction.reason, HardwareFault | HealthNews):
            return
        tracked = self._jobs.get(instruction.job)
        if not (tracked and tracked.workload.kind.name == "Job"):
            return
        if isinstance(instruction, StopPods):
            failed = [m for m in tracked.members if m.pod.phase == "Failed" and not m.leaving]
            began = tracked.admission.started - 1 if tracked.admission else 0
            self._settle(tracked, max(1, sum(member.seen >= began for member in failed)))
        elif isinstance(instruction.reason, HealthNews) and tracked.run and tracked.spec:
            pods = len(tracked.run.placement.nodes) * tracked.spec.restartable
            self._settle(tracked, pods)
            self._lent[tracked] = pods, self._host.now() + BLAME

    def tick(self) -> None:
        for tracked, (_, until) in list(self._lent.items()):
            if self._host.now() >= until or not tracked.run:
                self._settle(tracked, 0)

    def _settle(self, tracked: Tracked, retries: int) -> None:
        """Give it so many, in place of any that it was lent."""
        more = retries - self._lent.pop(tracked, (0, 0))[0]
        if more and not (tracked.gone or tracked.workload.outcome):
            self._spawn(self._raise_limit(tracked, more))

    async def _raise_limit(self, tracked: Tracked, more: int) -> None:
        path = tracked.workload.path
        try:
            async with self._writing:
                limit = (await self._api.json("GET", path))["spec"].get("backoffLimit", 0)
                raised = min(max(0, limit + more), 2**31 - 1)
                await self._api.request("PATCH", path, {"spec": {"backoffLimit": raised}})
        except ApiError as error:
            log.warning("The backoffLimit of %s was not changed: %s", tracked.workload.id, error)
