"""Spreads the work on a large array over many turns of the event loop.

Unlike a read, it does not queue for its slices, since other submissions may be waiting for it.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

WORK_SECONDS = 0.01
REST_SECONDS = 0.002  # A request needs several turns, and should get them in one rest.


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Anything may have changed between one item and the next."""
    began = time.thread_time()
    for item in items:
        if time.thread_time() - began > WORK_SECONDS:
            await asyncio.sleep(REST_SECONDS)
            began = time.thread_time()
        yield item
