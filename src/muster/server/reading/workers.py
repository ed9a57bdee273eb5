"""Processes that work for the server, so that its interpreter and its memory stay its own.

They start when first needed, and end when the server does, however it ends. The standard library's
pools outlive a server that is killed, and import from the directory in which it was started.
"""

import asyncio
import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from muster.errors import MusterError
from muster.server.errors import Unavailable

T = TypeVar("T")

NICENESS = 5  # No lower a priority, since a single machine's jobs may keep every core busy.
MOST_BYTES = 2**30

_idle: list[subprocess.Popen[bytes]] = []


async def run(work: Callable[[], T]) -> T:
    """If `work` raises, its process ends with the traceback in the server's log."""
    worker = _worker()
    try:
        result = await asyncio.to_thread(_ask, worker, work)
    except BaseException:
        worker.kill()
        raise
    _idle.append(worker)
    return cast(T, result)


def _worker() -> subprocess.Popen[bytes]:
    while _idle:
        if (worker := _idle.pop()).poll() is None:
            return worker
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the server. A new session could undo its niceness.
        )
    except OSError as error:
        raise Unavailable(f"The server cannot start a worker process: {error.strerror}.") from None


def _ask(worker: subprocess.Popen[bytes], work: Callable[[], object]) -> Any:
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(work, worker.stdin)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        worker.communicate()
        if worker.returncode == 1:
            raise RuntimeError("A worker failed, with the traceback above.") from None
        raise MusterError(
            f"The answer needs more memory than its process has, which is at most "
            f"{MOST_BYTES >> 20:,} MiB. Ask for less, such as a shorter period."
        ) from None


def _serve() -> None:
    os.nice(NICENESS)
    with suppress(ValueError):  # The server's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with suppress(EOFError, BrokenPipeError, MemoryError), sys.stdout.buffer as answers:
        while True:
            pickle.dump(pickle.load(sys.stdin.buffer)(), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
