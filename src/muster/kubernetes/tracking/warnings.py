"""Reads a namespace's warning Events once for all the workloads that want them.

When a burst of jobs is slow to start, a list for each would slow the API server further.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from muster.formats.kubernetes.objects import Json
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.writing.writer import Writer

BySubject = dict[str, list[Json]]
"""Events by the UID of the object that they are about."""

_LEAST_PAUSE, _MOST_PAUSE = 1, 10
_PAUSE_FOR_EACH_SECOND = 20  # That the last list took.


class Warnings:
    def __init__(self, api: Api, writer: Writer) -> None:
        self._api, self._writer = api, writer
        self._asked: dict[str, dict[Tracked, Callable[[BySubject], Awaitable[None]]]] = {}
        self._reading = False

    def ask(self, tracked: Tracked, hear: Callable[[BySubject], Awaitable[None]]) -> None:
        """`hear` may never be called, so ask again for as long as it matters."""
        self._asked.setdefault(tracked.namespace, {})[tracked] = hear
        if not self._reading:
            self._reading = True
            self._writer.spawn(self._read())

    async def _read(self) -> None:
        took = 0.0
        try:
            while self._asked:
                await asyncio.sleep(min(_LEAST_PAUSE + _PAUSE_FOR_EACH_SECOND * took, _MOST_PAUSE))
                namespace, began = next(iter(self._asked)), time.monotonic()
                hearers, path = self._asked.pop(namespace), f"/api/v1/namespaces/{namespace}/events"
                with suppress(ApiError, TimeoutError):
                    found: BySubject = {}
                    for event in await self._api.items(path, fieldSelector="type=Warning"):
                        found.setdefault(event["involvedObject"].get("uid", ""), []).append(event)
                    async with asyncio.timeout(_MOST_PAUSE):  # Other namespaces may be waiting.
                        for hear in hearers.values():
                            await hear(found)
                took = time.monotonic() - began
        finally:
            self._reading = False
