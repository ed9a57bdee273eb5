"""Files in place of a job's standard streams. What it writes to them is copied to its log.

The job's process opens them, so with its user's rights, and sends the supervisor a descriptor to
read from. The job writes to them directly, and other processes may append to them too.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from muster.local.records import RunPlan

_POLL_SECONDS = 0.1
_LAST_COPY_SECONDS = 5


class Files:
    def __init__(self, plan: RunPlan) -> None:
        self._plan = plan
        self._supervisor, self._job = socket.socketpair(type=socket.SOCK_DGRAM)
        self._ended = threading.Event()
        self._copier: threading.Thread | None = None

    def redirect(self, stream: int, path: str) -> None:
        """The job's part. Standard error goes with the output unless it has a file of its own."""
        if stream == 0:
            os.dup2(os.open(path, os.O_RDONLY), 0)
            return
        if stream == 2 and os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(1)):
            os.dup2(1, 2)
            return
        os.dup2(file := open_output(path, self._plan.append), stream)
        if stream == 1 and 2 not in self._plan.files:
            os.dup2(file, 2)
        if os.path.isfile(path):
            with contextlib.suppress(OSError):
                os.lseek(reader := os.open(path, os.O_RDONLY), 0, os.SEEK_END)
                socket.send_fds(self._job, [b"!"], [reader])

    def follow(self, log: Callable[[bytes], None]) -> None:
        """The supervisor's part, on a thread, so that a hung file system delays no order."""
        if self._plan.files:
            self._copier = threading.Thread(target=self._copy, args=[log], daemon=True)
            self._copier.start()

    def finish(self) -> None:
        self._ended.set()
        if self._copier:
            self._copier.join(_LAST_COPY_SECONDS)

    def _copy(self, log: Callable[[bytes], None]) -> None:
        self._supervisor.setblocking(False)
        readers, last, room = [], False, self._plan.log_limit_bytes
        while not last:
            last = self._ended.wait(_POLL_SECONDS)
            with contextlib.suppress(BlockingIOError):
                while True:
                    readers += socket.recv_fds(self._supervisor, 1, 1)[1]
            for reader in readers:
                with contextlib.suppress(OSError):
                    while room > 0 and (data := os.read(reader, 1 << 16)):
                        room -= len(data)
                        log(data)
        for reader in readers:
            os.close(reader)


def open_output(path: str, append: bool) -> int:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
    return os.open(path, flags, 0o666)
