"""An answer that costs time for every job, and is the same for all who ask."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from muster.server.reading.turns import Slices, reader

T = TypeVar("T")

REST_FACTOR = 10
LONGEST_SECONDS = 30


class Reused(Generic[T]):
    """With few jobs it is always fresh. With many, it is kept for ten times as long as it took."""

    _value: T

    def __init__(self, slices: Slices, compute: Callable[[], Awaitable[T]]) -> None:
        self._slices, self._compute = slices, compute
        self._computing = asyncio.Lock()
        self._made = self._good_until = -math.inf

    async def get(self, will_do: Callable[[T], bool] = lambda value: True) -> T:
        if self._slices.few_jobs:
            return await self._compute()

        def is_kept(until: float) -> bool:
            return time.monotonic() < until and will_do(self._value)

        if self._computing.locked() and is_kept(self._made + 2 * LONGEST_SECONDS):
            return self._value
        async with self._computing:
            if not is_kept(self._good_until):
                await self._renew()
            return self._value

    async def _renew(self) -> None:
        # All wait for it, so it must not queue behind the other requests of whoever asked first.
        began, asker = time.monotonic(), reader.set(self)
        try:
            self._value = await self._compute()
        finally:
            reader.reset(asker)
        self._made = now = time.monotonic()
        self._good_until = now + min(REST_FACTOR * (now - began), LONGEST_SECONDS)
