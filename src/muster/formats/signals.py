"""The signals that a job can be sent, as people name them."""

import signal

from muster.errors import InvalidInput
from muster.formats.values import quote, unknown

SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "WINCH", "XCPU")


def signal_order(name: str) -> tuple[int, str]:
    """The signal and who gets it, from `USR1`, `batch:USR1` or `steps:USR1`."""
    to, _, name = name.rpartition(":")
    if to not in ("", "batch", "steps"):
        raise InvalidInput(f"{quote(to)} cannot be signalled; write USR1 or steps:USR1.")
    short = name.upper().removeprefix("SIG")
    for known in SIGNALS:
        number = int(signal.Signals[f"SIG{known}"])
        if short in (known, str(number)):
            return number, to
    raise InvalidInput(unknown("signal for a job", short, SIGNALS))


def exit_status(code: int) -> int:
    """A process's end as a shell tells it, from Python's return code: negative for a signal."""
    return 128 - code if code < 0 else code
