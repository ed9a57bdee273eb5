"""`muster`, with faults that a test can cause through the folder named by RIG.

`cards.json` is what NVML reports. `clock` holds seconds to add to the machine's time. While
`immortal-PID` exists, the server's SIGKILL does not end that process, as if it hung in a driver.
With CRASH_AFTER=N, the process kills itself at the Nth line that it runs while starting or settling
a run, which reaches moments too brief for a timer to hit.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pynvml

from muster.cli import main
from tests.local.fake_nvml import FakeLibrary

CRITICAL = {"_begin", "_carry_out", "_hold", "_settle", "create", "find", "remove", "spawn", "tell"}
CRITICAL |= {"send", "note_stop", "_kill_leftovers"}


def kill_unless_immortal(rig, real=psutil.Process.kill):
    return lambda process: (rig / f"immortal-{process.pid}").exists() or real(process)


def shifted_clock(path, real=time.time):
    def now():
        with contextlib.suppress(OSError, ValueError):
            return real() + float(path.read_text())
        return real()

    return now


def crash_after(lines):
    def count(frame, event, _):
        nonlocal lines
        lines -= 1
        if lines <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    def watch(frame, event, _):
        code = frame.f_code
        return count if code.co_name in CRITICAL and "muster/local" in code.co_filename else None

    sys.settrace(watch)


def rigged():
    rig = Path(os.environ["RIG"])
    pynvml.nvmlLib = FakeLibrary(rig / "cards.json")
    time.time = shifted_clock(rig / "clock")
    psutil.Process.kill = kill_unless_immortal(rig)
    if lines := os.environ.get("CRASH_AFTER"):
        crash_after(int(lines))
    main()


if __name__ == "__main__":
    rigged()
