"""Counts the requests that stay open, which read a log or wait for a job, and limits them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from muster import descriptors
from muster.errors import TooManyStreams
from muster.server.scheduling.engine import Engine

_SHARE = 4  # They may take one descriptor in so many. The rest are for jobs, the store and the API.


class Streams:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open = Counter[str]()  # By user.
        self._connections = Counter[str]()

    @contextmanager
    def hold(self, user: str, pods: int = 0) -> Iterator[None]:
        """`pods` is how many connections it may open to the cluster, beside its client's."""
        self._check(user, 1 + pods)
        stream, connections = Counter({user: 1}), Counter({user: 1 + pods})
        self._open += stream
        self._connections += connections
        try:
            yield
        finally:
            self._open -= stream
            self._connections -= connections

    def _check(self, user: str, connections: int) -> None:
        limits, files = self._engine.policy.server.limits, descriptors.limit()
        own, total = (f"from {user}", self._open[user]), ("in all", self._open.total())
        for_files = f"raise the server's limit of {files:,} open files (ulimit -n)"
        if self._open[user] >= limits.streams_per_user:
            full, remedy = own, "raise server.limits.streams_per_user in the policy"
        elif self._open.total() >= limits.streams:
            full, remedy = total, "raise server.limits.streams in the policy"
        elif self._connections[user] + connections > files // _SHARE // 2:
            full, remedy = own, for_files
        elif self._connections.total() + connections > files // _SHARE:
            full, remedy = total, for_files
        else:
            return
        raise TooManyStreams(
            f"Too many requests are reading logs or waiting for jobs: {full[1]:,} {full[0]}. "
            f"Close some, or {remedy}."
        )
