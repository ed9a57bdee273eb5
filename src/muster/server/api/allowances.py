"""How much each caller may ask: how often, and how much at one time."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from muster import descriptors
from muster.policy.server import RequestLimits
from muster.server.errors import TooMany

BURST_SECONDS = 10
MAX_REMEMBERED = 10_000
MAX_IN_PROGRESS = 4096  # Requests of one user.
LARGEST_AT_ONCE = 16  # Their bodies together may take as much as so many of the largest.
BYTES_A_REQUEST = 2**17  # A body counts against the rate as one more request for each so many.


class Allowances:
    def __init__(self, limits: Callable[[], RequestLimits]) -> None:
        self._limits = limits
        self._left: dict[str, tuple[float, float]] = {}
        self._requests, self._bytes = Counter[str](), Counter[str]()  # In progress, by user.
        self._in_progress = 0

    def charge(self, who: str, cost: int = 1) -> None:
        """Take from an allowance that refills at the policy's rate, or refuse the request."""
        rate = self._limits().requests_per_second
        now, most = time.monotonic(), max(rate * BURST_SECONDS, cost)
        left, then = self._left.get(who, (most, now))
        left = min(left + (now - then) * rate, most)
        if left < cost:
            raise TooMany(
                f"Too many requests: the limit is {rate:g} a second. Slow down, or submit an array."
            )
        if len(self._left) >= MAX_REMEMBERED:
            self._left.clear()
        self._left[who] = (left - cost, now)

    @contextmanager
    def request(self, user: str) -> Iterator[Callable[[int], None]]:
        """Count a request while it is in progress. Yield what to tell of the memory it takes."""
        self.charge(who := f"user {user}")
        files, held = descriptors.limit(), 0
        if self._requests[user] >= (most := min(MAX_IN_PROGRESS, files // 4)):
            raise TooMany(f"{user} has {most:,} requests in progress, which is the limit.")
        if self._in_progress >= files // 2:
            raise TooMany("The server has too many requests in progress. Try again in a moment.")

        def grow(size: int) -> None:
            nonlocal held
            more, cost = size - held, size // BYTES_A_REQUEST - held // BYTES_A_REQUEST
            self._bytes[user] += more
            held = size
            if cost:  # As a debt, so that the largest request gets in at the lowest rate.
                left, then = self._left.get(who, (0, time.monotonic()))
                self._left[who] = left - cost, then
            mib = LARGEST_AT_ONCE * self._limits().request_mib
            if self._bytes[user] > mib * 2**20 and self._bytes[user] > held:
                raise TooMany(f"The requests that {user} has in progress take over {mib:g} MiB.")

        self._requests[user] += 1
        self._in_progress += 1
        try:
            yield grow
        finally:
            self._in_progress -= 1
            self._requests[user] -= 1
            self._bytes[user] -= held
