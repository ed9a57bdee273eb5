"""Builds long answers item by item, and keeps each to a size, whatever was stored."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from muster.errors import InvalidInput
from muster.server.reading.turns import Slices

PAGE_BYTES = 16 * 2**20
REPORT_BYTES = 256 * 2**20
SENT_AT_ONCE = 2**18

_JSON = "application/json"


class Items:
    """A JSON list in the making. Unlike objects, bytes give the garbage collector no work."""

    def __init__(self) -> None:
        self._text = bytearray()

    def add(self, item: object) -> int:
        """Return the size so far."""
        self._text += (b"," if self._text else b"") + to_json(item, inf_nan_mode="null")
        return len(self._text)

    def within(self, name: str, **others: Any) -> bytearray:
        """Finish it as one field of an object."""
        self._text[:0] = b'{"%s":[' % name.encode()
        self._text += b"]," + to_json(others, inf_nan_mode="null")[1:]
        return self._text


def send(body: bytes | bytearray) -> Response:
    if len(body) <= SENT_AT_ONCE:
        return Response(bytes(body), media_type=_JSON)

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), SENT_AT_ONCE):
            yield bytes(body[start : start + SENT_AT_ONCE])

    return StreamingResponse(pieces(), headers={"Content-Length": str(len(body))}, media_type=_JSON)


async def page(name: str, found: AsyncIterable[tuple[int, object]], last: int | None) -> Response:
    """Each item comes with the cursor that follows it. `last` is the `next` of a whole page."""
    items = Items()
    async for cursor, item in found:
        if items.add(item) >= PAGE_BYTES:
            return send(items.within(name, next=cursor))
    return send(items.within(name, next=last))


async def listing(slices: Slices, name: str, found: Iterable[object], **others: Any) -> bytearray:
    """For what only the number of nodes or of teams makes long."""
    items = Items()
    async for item in slices.each(found):
        items.add(item)
    return items.within(name, **others)


async def latest(slices: Slices, found: Sequence[object]) -> Response:
    """For a list that has no pages. If it is too long, its beginning is left out."""
    kept, size = [], 0
    async for item in slices.each(reversed(found)):
        kept.append(to_json(item, inf_nan_mode="null"))
        if (size := size + len(kept[-1])) >= PAGE_BYTES:
            break
    answer = send(b"[%s]" % b",".join(reversed(kept)))
    if left_out := len(found) - len(kept):
        warning = f"The list is too long, so its first {left_out:,} entries are left out."
        answer.headers["Muster-Warning"] = warning
    return answer


def whole(name: str, found: Iterable[object], **others: Any) -> bytearray:
    """For a report or an export, which is of no use in part. This runs in a worker."""
    items = Items()
    for item in found:
        if items.add(item) > REPORT_BYTES:
            raise InvalidInput(
                f"The answer would be over {REPORT_BYTES >> 20} MiB. Ask for a shorter period."
            )
    return items.within(name, **others)
