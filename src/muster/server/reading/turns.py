"""Users take turns: at the event loop, a millisecond at a time, and at whatever else is scarce."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

SLICE_SECONDS = 0.001
FEW_JOBS = 500
AT_ONE_INSTANT = 100  # Of a few jobs, so many are shown as they all stood at one moment.
MORE_RESTS = 6
DECISION_RESTS = (1 / 4, 3)  # Times its length: as a rule, and while a submission is under way.
LEAST_SHARE = 1 / 8
LONGEST_SLICE = 50  # Times the usual.

reader: ContextVar[object] = ContextVar("reader", default="")
"""For whom the present task works: a user or a chore. Those who show no token count as one."""


class Places:
    """So many for each reader. The others who ask wait, in order."""

    def __init__(self, each: int) -> None:
        self._each = each
        self._of: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    def own(self) -> asyncio.Semaphore:
        return self._of.setdefault(reader.get(), asyncio.Semaphore(self._each))


class Turns:
    """So many at once in all, and one for each reader, who then goes behind the others."""

    def __init__(self, at_once: int) -> None:
        self._line, self._free = Places(1), asyncio.Semaphore(at_once)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._line.own(), self._free:
            yield


class Slices:
    """Shares out the event loop among reads of the live state, which only the loop may touch.

    Each slice is followed by a rest as long as it took. That leaves half of the loop's time, and
    of the interpreter's, for deciding, for the driver and for writing to the database. While a
    submission is under way, the rest goes on for a few more slices' time. But a loop that is always
    busy must not starve reads, so after a long wait a slice is longer.
    """

    def __init__(self, unended_jobs: Callable[[], int]) -> None:
        self._unended_jobs = unended_jobs
        self._line, self._free = Places(1), asyncio.Lock()
        self._ends = self._ended = 0.0
        self._submissions = 0

    @property
    def few_jobs(self) -> bool:
        """If so, any answer about them is cheap, and so is worked out afresh and in one piece."""
        return self._unended_jobs() <= FEW_JOBS

    async def turn(self) -> None:
        """Go on with the present slice, or wait for the next. It ends when the caller awaits."""
        if (asked := time.perf_counter()) < self._ends:
            return
        async with self._line.own():
            await self._free.acquire()
        now = time.perf_counter()
        owed = LEAST_SHARE * (now - max(asked, self._ended))
        self._ends = now + min(max(SLICE_SECONDS, owed), LONGEST_SLICE * SLICE_SECONDS)
        asyncio.get_running_loop().call_soon(self._end, time.thread_time())

    async def each(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Go through items in slices. Anything may change between two of them."""
        together = AT_ONE_INSTANT if self.few_jobs else 0
        for number, item in enumerate(items):
            if number >= together and time.perf_counter() >= self._ends:
                await self.turn()
            yield item

    def rest_after(self, began: float, ended: float) -> float:
        """Return what is left of the rest after a decision.

        A pass over a long queue takes many decisions, and a request takes many turns of the loop.
        With no rest between those decisions, the request would wait for one at each turn.
        """
        rest = (ended - began) * DECISION_RESTS[self._submissions > 0]
        left = ended + min(rest, LONGEST_SLICE * SLICE_SECONDS) - time.perf_counter()
        return 0 if self.few_jobs else max(left, 0)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        self._submissions += 1
        try:
            yield
        finally:
            self._submissions -= 1

    def _end(self, began: float) -> None:
        self._ends, self._ended = 0, time.perf_counter()
        # A long decision may have fallen in the slice, and is no reason for as long a rest.
        rest = min(time.thread_time() - began, LONGEST_SLICE * SLICE_SECONDS)
        asyncio.get_running_loop().call_later(rest, self._rested, MORE_RESTS)

    def _rested(self, more: int) -> None:
        if self._submissions and more:
            asyncio.get_running_loop().call_later(SLICE_SECONDS, self._rested, more - 1)
        else:
            self._free.release()
