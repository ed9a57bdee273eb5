"""Unix time that never jumps, so that setting the machine's clock stops no job and hangs none."""

import time
from collections.abc import Callable

from muster.driver import uptime

SLEW = 0.05
"""How much faster or slower it runs while it catches up with a clock that was set."""

MOST_AHEAD = 86400


class Clock:
    def __init__(
        self, wall: Callable[[], float] = time.time, steady: Callable[[], float] = uptime
    ) -> None:
        self._wall, self._steady = wall, steady
        self._read_at = steady()
        self._offset = wall() - self._read_at

    def __call__(self) -> float:
        steady = self._steady()
        room = (steady - self._read_at) * SLEW
        error = self._wall() - steady - self._offset
        self._offset += max(-room, min(room, error))
        self._read_at = steady
        return steady + self._offset

    def not_before(self, moment: float) -> None:
        """Carry on from an earlier server's time, unless that was plainly the wrong one."""
        if (behind := moment - self()) > 0 and moment - self._wall() <= MOST_AHEAD:
            self._offset += behind
