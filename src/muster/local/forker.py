"""The process from which supervisors are forked, since starting Python costs far more than a fork.

It holds no state, and each supervisor leaves its session at once. So it may die at any moment, and
it exits when its server has, once it has served every request that was sent.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from muster import descriptors
from muster.local.records import RunFolder
from muster.local.supervisor import supervise

_PATIENCE_SECONDS = 5  # For room among the requests that wait.
_LONGEST_PATH = 4096


class Forker:
    """The server's end. The process is started for the first run, and again after its death."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self, folder: RunFolder, orders: int, log: int) -> None:
        """A descriptor stays open while it is on its way, and is closed if the forker dies."""
        if self._running and self._running[0].poll() is not None:
            self.close()
        process, requests = self._running = self._running or _start()
        try:
            socket.send_fds(requests, [os.fsencode(folder.path)], [orders, log])
        except OSError:
            process.kill()
            self.close()
            raise

    def resume(self) -> None:
        if self._running:
            self._running[0].send_signal(signal.SIGCONT)

    def close(self) -> None:
        if self._running:
            self._running[1].close()
            self._running = None


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(_PATIENCE_SECONDS)
    command = [sys.executable, "-Pm", __name__, str(descriptors.STARTED_WITH)]
    with theirs:
        return subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True), ours


def _serve(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then collects those that exit.
    gc.freeze()  # Or each supervisor's first collection would copy the pages that they all share.
    while True:
        path, passed, _, _ = socket.recv_fds(requests, _LONGEST_PATH, 2)
        if not path:
            return
        try:
            if os.fork() == 0:
                _become_supervisor(RunFolder(Path(os.fsdecode(path))), *passed)
        except OSError as error:
            print(f"muster: cannot start a supervisor: {error.strerror}", file=sys.stderr)
        for descriptor in passed:
            os.close(descriptor)


def _become_supervisor(folder: RunFolder, orders: int, log: int) -> NoReturn:
    try:
        os.setsid()
        for source, stream in (null := os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2):
            os.dup2(source, stream)
        os.close(null)
        os.close(log)
        supervise(folder, orders)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    descriptors.set_limit(int(sys.argv[1]))
    _serve(socket.socket(fileno=0))
