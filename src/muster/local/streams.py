"""How the job of `muster run` comes to use that command's standard input, output and error.

The command listens on a socket, whose name it submits with the job. Just before each run begins,
the job's process connects. It is handed the command's standard input, and hands over a pipe for
each of its outputs, which the supervisor fills beside the log. A job that finds nobody there, as
when the command runs on another machine, has only its log.
"""

import contextlib
import fcntl
import os
import select
import socket
import threading
from collections.abc import Callable, Sequence

from muster.peers import peer_uid

_CHUNK_BYTES = 1 << 16
_ONE_PIPE, _TWO_PIPES = b"1", b"2"


class Output:
    """The supervisor's part: one of the job's outputs, on its way to the log and to `muster run`.

    A reader that falls behind holds up the job, as on any pipe, and never the supervisor.
    """

    def __init__(self, log: Callable[[bytes], None]) -> None:
        self.log = log
        # `job_end` stays open here too: a job's end is told by its processes, not by its output.
        self.source, self.job_end = os.pipe()
        self.reader_end, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        os.set_blocking(self.sink, False)
        self.unsent = b""

    def advance(self) -> None:
        """Move what can be moved without waiting."""
        if not self.unsent:
            with contextlib.suppress(BlockingIOError):
                self.unsent = os.read(self.source, _CHUNK_BYTES)
                self.log(self.unsent)
        try:
            self.unsent = self.unsent[os.write(self.sink, self.unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.unsent = b""  # Nobody reads, or not any more.

    def finish(self) -> None:
        """Leave the last output in a pipe grown to hold it, so no slow reader holds the GPUs."""
        with contextlib.suppress(BlockingIOError):
            self.log(rest := os.read(self.source, 1 << 20))
            self.unsent += rest
        if self.unsent:
            with contextlib.suppress(OSError):
                needed = fcntl.fcntl(self.sink, fcntl.F_GETPIPE_SZ) + len(self.unsent)
                fcntl.fcntl(self.sink, fcntl.F_SETPIPE_SZ, needed)
            self.advance()
        for descriptor in self.source, self.job_end, self.sink:
            os.close(descriptor)


def attach(name: str, stdout: Output, stderr: Output) -> None:
    """The job's part, once it runs as its user: take the streams of the command that listens."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as command:
        command.connect(f"\0{name}")
        if not _is_same_user(command):
            return
        socket.send_fds(command, [b"!"], [stdout.reader_end, stderr.reader_end])
        answer, inputs, _, _ = socket.recv_fds(command, 1, 1)
        if answer == _TWO_PIPES:
            os.dup2(stderr.job_end, 2)
        for stdin in inputs:
            os.dup2(stdin, 0)
            os.close(stdin)


class Listener:
    """The part of `muster run`. It serves each run of its job in turn, on a thread of its own."""

    def __init__(self) -> None:
        self.name = f"muster-run-{os.urandom(16).hex()}"
        self.attached = False  # True before the job has written anything.
        self._socket = socket.create_server(f"\0{self.name}", family=socket.AF_UNIX)
        self._copying = threading.Lock()
        try:
            self._input_from: int | None = os.lseek(0, 0, os.SEEK_CUR)
        except OSError:
            self._input_from = None  # A pipe or a terminal, which cannot be read again.

    def start(self, cannot_write: Callable[[OSError], None]) -> None:
        threading.Thread(target=self._serve, args=[cannot_write], daemon=True).start()

    def drain(self) -> None:
        """Once the job has ended, wait until the last of its output is written."""
        with self._copying:
            pass

    def _serve(self, cannot_write: Callable[[OSError], None]) -> None:
        while True:
            with self._socket.accept()[0] as job, self._copying:
                if not _is_same_user(job):
                    continue
                pipes = socket.recv_fds(job, 1, 2)[1]
                self.attached = True
                # Outputs that go to one place share a pipe, which keeps their lines in order.
                answer = _ONE_PIPE if os.path.sameopenfile(1, 2) else _TWO_PIPES
                with contextlib.suppress(OSError):  # The run was stopped before it began.
                    socket.send_fds(job, [answer], self._input())
                try:
                    _copy(pipes)
                except OSError as error:
                    cannot_write(error)
                finally:
                    for pipe in pipes:
                        os.close(pipe)

    def _input(self) -> list[int]:
        if self._input_from is not None:
            os.lseek(0, self._input_from, os.SEEK_SET)  # Each run reads a file from its start.
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(0) != os.getpgrp():
                return []  # In the background, it must not take keys that are meant for the shell.
        return [0]


def _copy(pipes: Sequence[int]) -> None:
    """From the job's pipes to standard output and standard error, until the run is over."""
    targets = dict(zip(pipes, (1, 2), strict=False))
    while targets:
        for pipe in select.select(list(targets), [], [])[0]:
            if not (data := os.read(pipe, _CHUNK_BYTES)):
                del targets[pipe]
            while data:
                select.select([], [targets[pipe]], [])  # Another program may have unblocked it.
                data = data[os.write(targets[pipe], data) :]


def _is_same_user(connection: socket.socket) -> bool:
    """Any account can reach a socket that has no file, so each side checks the other."""
    return peer_uid(connection) == os.geteuid()
