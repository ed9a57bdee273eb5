"""Makes the writes, workloads side by side and each one's in order, until none is needed."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec

from muster.errors import InvalidInput
from muster.kubernetes.connection.api import AT_ONCE, Api, ApiError
from muster.kubernetes.state.index import Index
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.workloads.lean import lean_pod, lean_workload
from muster.kubernetes.writing.writes import Step, next_steps

log = logging.getLogger(__name__)
_REFUSALS = 6  # In a row. Fewer are conflicts, or a new Job that is not editable just yet.


class Writer:
    def __init__(self, api: Api, index: Index, refused: Callable[[Tracked, str], None]) -> None:
        self._api, self._index, self._refused = api, index, refused
        self._busy: set[Tracked] = set()
        # So that few of one namespace's writes are ever in line ahead of another's.
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(AT_ONCE))
        self._tasks: set[asyncio.Task[None]] = set()

    def reconcile(self, tracked: Tracked) -> None:
        if tracked not in self._busy and self._steps(tracked):
            self._busy.add(tracked)
            self.spawn(self._work_on(tracked))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A write to the cluster failed unexpectedly.", exc_info=error)

    def _steps(self, tracked: Tracked) -> list[Step]:
        return next_steps(tracked, self._index.room, self._index.reader.policy.kubernetes)

    async def _work_on(self, tracked: Tracked) -> None:
        failures = refusals = 0
        try:
            self._index.catch_up(tracked)
            steps = self._steps(tracked)
            while steps:
                if len(steps) == 1:
                    results = [await self._take(tracked, steps[0])]
                else:
                    results = await asyncio.gather(*(self._take(tracked, step) for step in steps))
                self._index.touch(tracked)
                self._index.catch_up(tracked)
                error = next(filter(None, results), None)
                taken, steps = steps, self._steps(tracked)
                if not error and steps == taken:
                    error = ApiError(409, "Something in the cluster undoes Muster's change.")
                if not error:
                    failures = refusals = 0
                    continue
                failures += 1
                refusals += not error.passing and error.status != 404
                if refusals == _REFUSALS:
                    refusals = 0
                    log.warning("%s: %s", tracked.workload.id, error)
                    self._refused(tracked, str(error))
                if failures > 1 or error.passing:
                    await asyncio.sleep(error.pause(failures - 1))
                self._index.catch_up(tracked)
                steps = self._steps(tracked)
        finally:
            self._busy.discard(tracked)

    async def _take(self, tracked: Tracked, step: Step) -> ApiError | None:
        write, member = step
        try:
            async with self._turns[tracked.namespace]:
                answer = await self._api.request(
                    write.method, write.path, write.body, content_type=write.content_type, tries=1
                )
        except ApiError as error:
            if error.status in (409, 422):
                with suppress(ApiError):
                    path = write.path if member else tracked.workload.path
                    self._absorb(tracked, step, await self._api.request("GET", path, tries=1))
            return error
        if write.method != "DELETE":
            self._absorb(tracked, step, answer)
        elif member:
            member.forced, member.deleted = "gracePeriodSeconds" in write.body, True
        return None

    def _absorb(self, tracked: Tracked, step: Step, answer: bytes) -> None:
        """Use an answer without waiting for the watch, which alone adds and removes objects."""
        with suppress(msgspec.ValidationError, InvalidInput):
            if step[1] or not tracked.suspendable:
                if self._index.knows((pod := lean_pod(answer)).metadata.uid):
                    self._index.pod_changed(pod)
            else:
                workload = lean_workload(tracked.workload.kind, answer)
                if self._index.knows(workload.metadata.uid):
                    self._index.workload_changed(workload)
