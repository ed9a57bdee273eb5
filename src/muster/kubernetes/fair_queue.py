"""A queue of work in which namespaces take turns, so that a flood from one delays no other."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

SLICE_SECONDS = 0.05
"""For so long may work keep the event loop from the lease, the webhook and the API."""


class FairQueue(Generic[T]):
    """An item that is added again keeps its place."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, OrderedDict[T, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def count(self, namespace: str) -> int:
        return len(self._lines.get(namespace, ()))

    def add(self, namespace: str, item: T) -> None:
        self._lines.setdefault(namespace, OrderedDict())[item] = None

    def discard(self, namespace: str, item: T) -> bool:
        """Return whether it was there."""
        line = self._lines.get(namespace)
        if not line or item not in line:
            return False
        del line[item]
        if not line:
            del self._lines[namespace]
        return True

    def pop(self) -> T:
        namespace, line = self._lines.popitem(last=False)
        item, _ = line.popitem(last=False)
        if line:
            self._lines[namespace] = line
        return item

    def take(self, seconds: float = SLICE_SECONDS) -> Iterator[T]:
        """Pop as many as there are now, or fewer if the caller has spent so long on them."""
        deadline = time.monotonic() + seconds
        for _ in range(sum(map(len, self._lines.values()))):
            if self._lines:
                yield self.pop()
            if time.monotonic() > deadline:
                return
