"""Keeps Python's garbage collector from walking every job, which takes half a second for 50,000.

Python does that whenever enough objects have lived for a while, even if they are gone again, so
reads alone would keep setting it off. Here it takes memory that has really doubled.
"""

import gc
import sys

FULL = 2  # The generation whose collection covers all that is not frozen.


class Freezer:
    """For `gc.callbacks`. What survives a full collection is left out of the next ones."""

    def __init__(self) -> None:
        self._blocks, self._thawed = sys.getallocatedblocks(), False

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != FULL:
            return
        if phase == "stop":
            gc.freeze()
            if self._thawed:
                self._blocks, self._thawed = sys.getallocatedblocks(), False
        elif sys.getallocatedblocks() > 2 * self._blocks:
            self._thawed = True
            gc.unfreeze()
