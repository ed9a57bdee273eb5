"""Accepts connections, and drops those that would hold a descriptor or memory for nothing.

A connection is idle unless the gate has let a request of it in. So it is idle during a TLS
handshake, while a request trickles in, and while an answer waits for its client to read it.
"""

import asyncio
import itertools
import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from muster import descriptors

log = logging.getLogger(__name__)

IDLE_SECONDS = 60
SWEEP_SECONDS = 3
MAX_IDLE = 1024
GRACE_SECONDS = 1  # A newcomer has this long to ask, however many come behind it.
MAX_UNREAD_BYTES = 256 * 2**20
_ACCEPTED_AT_ONCE = 16
_PAUSE_SECONDS = 0.05


class Connection:
    def __init__(self, peer: socket.socket, idle: dict["Connection", float]) -> None:
        """`idle` has the idle ones, with since when, the longest idle first."""
        self.peer, self._idle = peer, idle
        self.transport: asyncio.WriteTransport | None = None
        self.unread = 0  # Bytes of its answers, when it was last looked at.
        self.renew()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._idle.pop(self, None)
        try:
            yield
        finally:
            self.renew()

    def renew(self) -> None:
        """Begin its idle time anew."""
        self._idle.pop(self, None)
        if self.peer.fileno() >= 0:
            self._idle[self], self.unread = time.monotonic(), self.still_unread()
            if self.unread:
                self._make_room()

    def still_unread(self) -> int:
        if self.transport and self.peer.fileno() >= 0:
            with suppress(AttributeError):  # From a TLS transport that has been closed twice.
                return self.transport.get_write_buffer_size()
        return 0

    def drop(self) -> None:
        """Whatever owns the socket at this moment sees it end, and closes it."""
        self.forget()
        with suppress(OSError):
            self.peer.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        self._idle.pop(self, None)

    def _make_room(self) -> None:
        total = 0
        for other in reversed(list(self._idle)):
            if other.unread and other is not self:
                total += other.still_unread()
                if total > MAX_UNREAD_BYTES:
                    other.drop()


Speaker = Callable[[Connection], asyncio.Protocol]


class Connections:
    def __init__(self, speaker: Speaker, tls: ssl.SSLContext | None) -> None:
        """`speaker` makes a connection's protocol, which must call `forget` once it is lost."""
        self._speaker, self._tls = speaker, tls
        self._idle: dict[Connection, float] = {}

    async def serve(self, listeners: list[socket.socket]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                tasks.create_task(self._accept(listener, tasks))
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self._drop_stale()

    def _drop_stale(self) -> None:
        for connection, since in list(self._idle.items()):
            if connection.still_unread() < connection.unread:
                connection.renew()  # Its client reads, if slowly.
            elif since < time.monotonic() - IDLE_SECONDS:
                connection.drop()

    async def _accept(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        listener.setblocking(False)
        trouble = ""
        for count in itertools.count():
            await self._make_room()
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                if str(error) != trouble:
                    log.warning("A connection could not be accepted: %s.", error.strerror)
                trouble = str(error)
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            tasks.create_task(self._open(Connection(peer, self._idle)))
            if not count % _ACCEPTED_AT_ONCE:
                await asyncio.sleep(0)

    async def _make_room(self) -> None:
        while len(self._idle) >= min(MAX_IDLE, descriptors.limit() // 8):
            oldest, since = next(iter(self._idle.items()))
            if since < time.monotonic() - GRACE_SECONDS:
                oldest.drop()
            else:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _open(self, connection: Connection) -> None:
        try:
            connection.transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: self._speaker(connection), connection.peer, ssl=self._tls
            )
        except OSError:  # It hung up, or does not speak TLS.
            connection.forget()
            connection.peer.close()
