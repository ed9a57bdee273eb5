"""The pause of a task that follows a job for a client."""

import asyncio

_SHORTEST_SECONDS = 0.05
_LOOKS_PER_SECOND = 500  # For all of them together, so that a crowd costs no more than a few do.
_pausing = 0


async def pause(looks: float = 1) -> None:
    """`looks` is how much work the task does between pauses, where that is more than a glance."""
    global _pausing
    _pausing += 1
    try:
        await asyncio.sleep(max(looks * _SHORTEST_SECONDS, _pausing / _LOOKS_PER_SECOND))
    finally:
        _pausing -= 1
