"""Reading and retiring jobs' logs."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from muster import polling

_CHUNK_BYTES = 1 << 18


async def read(path: Path, may_grow: Callable[[], bool]) -> AsyncIterator[bytes]:
    offset = 0
    while True:
        more = may_grow()  # Asked before reading, or the last words could be missed.
        while chunk := _chunk(path, offset):
            offset += len(chunk)
            yield chunk
            await asyncio.sleep(0)
        if not more:
            return
        await polling.pause()


def _chunk(path: Path, offset: int) -> bytes:
    """The file is opened anew each time, so that a slow reader holds no descriptor for it."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), _CHUNK_BYTES, offset)
    return b""


def highest_id(folder: Path) -> int:
    """Return the number of the latest submission that has left a log."""
    numbers = (path.stem.partition("_")[0] for path in folder.glob("*.log"))
    return max((int(number) for number in numbers if re.fullmatch("[0-9]{1,9}", number)), default=0)


def touch(path: Path) -> None:
    """Start a log's retention now, however long ago its job last wrote."""
    with contextlib.suppress(OSError):
        os.utime(path)


def delete_older(folder: Path, moment: float, keep: Callable[[str], bool]) -> None:
    for path in folder.glob("*.log"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < moment and not keep(path.stem):
                path.unlink()
