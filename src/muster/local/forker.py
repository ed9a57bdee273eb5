"""Where supervisors come from. Starting Python for each would cost far more than a short job does.

One process, the forker, forks them. It holds no state, and each supervisor leaves its session at
once, so it may die at any moment. It exits when its server has, once it has served every request.
A supervisor whose run is over offers itself for the next, and exits if that does not come soon.

A request is a run's folder, with descriptors for its orders and its log. Those stay open while the
request is on its way, and are closed if the process that it was sent to dies.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from muster import descriptors
from muster.local.records import RunFolder
from muster.local.supervisor import supervise

_PATIENCE_SECONDS = 5  # For room among the requests that wait.
_OFFER_SECONDS = 0.5
_LONGEST_PATH = 4096


class Forker:
    """The server's end. The process is started for the first run, and again after its death."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def send(self, folder: RunFolder, orders: int, log: int) -> int:
        """Return the supervisor's process id, or 0 if it is yet to be forked."""
        request = [os.fsencode(folder.path)], [orders, log]
        if not self._process or self._process.poll() is not None:
            self._start()
        with contextlib.suppress(BlockingIOError):
            while (offer := socket.recv_fds(self._offers, 32, 1))[1]:
                pid, (descriptor,), _, _ = offer
                with socket.socket(fileno=descriptor) as idle, contextlib.suppress(ConnectionError):
                    socket.send_fds(idle, *request)
                    return int(pid)
        try:
            socket.send_fds(self._requests, *request)
        except OSError:
            self._signal(signal.SIGKILL)
            self.close()
            raise
        return 0

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def close(self) -> None:
        if self._process:
            self._requests.close()
            self._offers.close()
            self._process = None

    def _signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def _start(self) -> None:
        self.close()
        (self._requests, requests), (self._offers, offers) = _pair(), _pair()
        self._requests.settimeout(_PATIENCE_SECONDS)
        self._offers.setblocking(False)
        with requests, offers:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, str(descriptors.STARTED_WITH)],
                stdin=requests.fileno(),
                stdout=offers.fileno(),
                start_new_session=True,
            )


def _pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _receive(requests: socket.socket) -> tuple[RunFolder, int, int] | None:
    path, passed, _, _ = socket.recv_fds(requests, _LONGEST_PATH, 2)
    return (RunFolder(Path(os.fsdecode(path))), passed[0], passed[1]) if path else None


def _serve(requests: socket.socket, offers: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then collects those that exit.
    offers.setblocking(False)
    gc.freeze()  # Or each supervisor's first collection would copy the pages that they all share.
    while request := _receive(requests):
        try:
            if os.fork() == 0:
                _be_a_supervisor(request, offers)
        except OSError as error:
            print(f"muster: cannot start a supervisor: {error.strerror}", file=sys.stderr)
        for descriptor in request[1:]:
            os.close(descriptor)


def _be_a_supervisor(request: tuple[RunFolder, int, int] | None, offers: socket.socket) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        while request:
            folder, orders, log = request
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
            supervise(folder, orders)
            # The server may yet kill it after a stop or with no result on disk, and a thread may
            # hang on a file of the job's.
            if folder.stop() or not folder.status().done or threading.active_count() > 1:
                break
            request = _offer(offers, orders)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _offer(offers: socket.socket, orders: int) -> tuple[RunFolder, int, int] | None:
    """Close the pipe of a run that is over, and return the next request, if any."""
    ours, theirs = _pair()
    with ours:
        with theirs, contextlib.suppress(OSError):  # The server has gone, or has offers enough.
            socket.send_fds(offers, [b"%d" % os.getpid()], [theirs.fileno()])
        os.close(orders)
        select.select([ours], [], [], _OFFER_SECONDS)
        ours.shutdown(socket.SHUT_RD)  # From now on, the server is refused and asks another.
        return _receive(ours)


if __name__ == "__main__":
    descriptors.set_limit(int(sys.argv[1]))
    _serve(socket.socket(fileno=0), socket.socket(fileno=os.dup(1)))
