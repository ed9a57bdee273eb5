"""Finds and kills the processes of a run whose supervisor cannot.

A daemon can leave its parent, its session and its environment behind, but it keeps its resource
limits. So each run is marked by a number of its own as its soft limit on file locks, which Linux
hands down and shows to everyone, and has not enforced since version 2.4.25.
"""

import contextlib
import os
import re
import resource
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import psutil

from muster.local.records import RunPlan

_MARK = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)


def mark(plan: RunPlan) -> None:
    """Mark this process and all that come from it, unless a hard limit is in the way."""
    if plan.mark and sys.platform == "linux":
        with contextlib.suppress(ValueError):
            hard = resource.getrlimit(psutil.RLIMIT_LOCKS)[1]
            resource.setrlimit(psutil.RLIMIT_LOCKS, (plan.mark, hard))


def kill(plan: RunPlan, session: int, known: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Send SIGKILL to what is left of a run, and return what that was.

    `known` are processes that are surely its own, and `session` is its command's, or else 0.
    """
    own, children = list(filter(_is_alive, known)), defaultdict(list)
    seen, left = {os.getpid()}, set[psutil.Process]()
    # One may fork and exit between the listing and the look at it, so none is left only once a
    # listing shows nothing new.
    while not left and (unseen := set(psutil.pids()) - seen):
        seen |= unseen
        for pid in unseen:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
                if _belongs(process, plan, session):
                    own.append(process)
        for process in own:  # The list grows meanwhile.
            own += children.pop(process.pid, [])
        left = set(filter(_is_alive, own))
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return left


def describe(process: psutil.Process) -> str:
    try:
        return f"{process.name()}, pid {process.pid}"
    except psutil.Error:
        return f"pid {process.pid}"


def _belongs(process: psutil.Process, plan: RunPlan, session: int) -> bool:
    """The runs of earlier releases have no mark, and `sudo` may reset it."""
    with contextlib.suppress(OSError):
        marked = _MARK.search(Path(f"/proc/{process.pid}/limits").read_bytes())
        if plan.mark and marked and int(marked[1]) == plan.mark:
            return True
    return (bool(session) and os.getsid(process.pid) == session) or (
        process.environ().get("MUSTER_NOTICE_FILE") == str(plan.notice_file)
    )


def _is_alive(process: psutil.Process) -> bool:
    """One whose first thread has ended looks like a zombie, and still holds its GPUs."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False
