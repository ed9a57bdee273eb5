"""Decayed GPU time, in closed form.

Instead of shrinking every past second as time passes, each new second counts for more. Values
are then comparable at any one moment with no decay applied, and reading one is a multiply and add.
"""

import math
from dataclasses import dataclass

from muster.core import tuning
from muster.core.api.model import Seconds
from muster.core.state.journal import UndoLog


@dataclass(slots=True, eq=False)
class Usage:
    offset: float = 0
    gpus: float = 0


class Decay:
    def __init__(self, half_life: Seconds, journal: UndoLog) -> None:
        self._journal = journal
        self._usages: list[Usage] = []
        self._now = 0.0
        self._restart(0, half_life)

    def _restart(self, now: Seconds, half_life: Seconds) -> None:
        self.epoch, self._half_life = now, half_life
        self._mean_life = half_life / math.log(2)
        self._set(now)

    def _set(self, now: Seconds) -> None:
        self._now = now
        self._growth = math.exp((now - self.epoch) / self._mean_life)
        self._area = self._growth * self._mean_life
        self.lookahead = self._growth * self._half_life * tuning.LOOKAHEAD
        self.ahead = self._area + self.lookahead

    def advance(self, now: Seconds, half_life: Seconds) -> None:
        if self._journal.trials:
            self._journal.on_undo(self._set, self._now)
        if now - self.epoch < 8 * half_life and half_life == self._half_life:
            self._set(now)
            return
        # Start again from a growth of 1, before precision suffers.
        kept = math.exp((self._now - now) / self._mean_life)
        past = [
            self.gpu_seconds(usage) * kept + usage.gpus * self._mean_life * (1 - kept)
            for usage in self._usages
        ]
        self._journal.keep(self, "epoch", "_half_life", "_mean_life")
        self._restart(now, half_life)
        for usage, gpu_seconds in zip(self._usages, past, strict=True):
            self._journal.keep(usage, "offset")
            usage.offset = gpu_seconds - usage.gpus * self._area

    def new_usage(self) -> Usage:
        self._usages.append(Usage())
        self._journal.on_undo(self._usages.pop)
        return self._usages[-1]

    def change(self, gpus: float, *usages: Usage) -> None:
        for usage in usages:
            usage.gpus += gpus
            usage.offset -= gpus * self._area

    def score(self, usage: Usage) -> float:
        """Past use and the charge ahead, for comparing with other scores of this moment."""
        return usage.offset + usage.gpus * self.ahead

    def score_of(self, gpu_seconds: float) -> float:
        return gpu_seconds * self._growth

    def gpu_seconds(self, usage: Usage) -> float:
        return max(0, usage.offset + usage.gpus * self._area) / self._growth

    def credit(self, usage: Usage, gpu_seconds: float, age: Seconds) -> None:
        usage.offset += gpu_seconds * self._growth * math.exp(-max(0, age) / self._mean_life)
