"""Follows one collection: lists it, watches it, and lists it again when the thread is lost."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Generic, Protocol, TypeVar

import msgspec

from muster.errors import InvalidInput
from muster.formats.kubernetes.objects import Metadata, Object
from muster.kubernetes.connection.api import Api, ApiError

log = logging.getLogger(__name__)
_ABSENT_SECONDS = 10
_STEADY_SECONDS = 15
_BUSY = 50  # Changes in a second. Beyond it they are taken in batches, which costs far less CPU.
_BATCH_SECONDS, _BATCH_BYTES = 0.1, 2**19
_REPORTED_AT_ONCE = 500


class HasMetadata(Protocol):
    @property
    def metadata(self) -> Metadata: ...


T = TypeVar("T", bound=HasMetadata)


class _Change(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode_change = msgspec.json.Decoder(_Change).decode
_decode_object = msgspec.json.Decoder(Object).decode


class Watch(Generic[T]):
    """Reports every object's versions in order, and its removal by UID.

    An `optional` collection is empty while its kind is not installed or may not be read.
    `caught_up` is called after each batch of reports, before any other task runs.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        decode: Callable[[msgspec.Raw], T],
        changed: Callable[[T], None],
        removed: Callable[[str], None],
        *,
        unreadable: Callable[[Metadata, str], None] | None = None,
        optional: bool = False,
        caught_up: Callable[[], None] = lambda: None,
    ) -> None:
        self.path = path
        self.trouble = ""
        """Why what was reported may be out of date, while it may be."""
        self._api, self._decode, self._optional = api, decode, optional
        self._changed, self._removed, self._unreadable = changed, removed, unreadable
        self._caught_up = caught_up
        self._known: dict[str, str] = {}  # Each object's version, by UID.
        self._version = ""
        self.absent = False
        """Whether its kind is not installed, or may not be read."""

    @property
    def behind(self) -> bool:
        """Whether it is in trouble, other than over a kind that it has never been let see."""
        return bool(self.trouble and (self._known or not self.absent))

    async def load(self, only_changes: bool = False) -> None:
        """Report all that exists now, and the removal of whatever was known and is missing."""
        self._version = ""
        try:
            items, version = await self._api.snapshot(self.path, self._read)
            self.trouble, self.absent = "", False
        except ApiError as error:
            if not self._optional or error.status not in (403, 404):
                raise
            self.absent = True
            if error.status == 403 and not self.trouble:
                log.warning("Going on without %s: %s", self.path, error)
            self.trouble = str(error) if error.status == 403 else ""
            if error.status == 403 and self._known:
                return  # Losing the right to read is not the objects' deletion.
            items, version = [], ""
        before, self._known = self._known, {each.uid: each.resource_version for each, _ in items}
        for uid in before.keys() - self._known.keys():
            self._removed(uid)
        items.sort(key=lambda pair: pair[0].created)
        for count, (metadata, item) in enumerate(items, 1):
            if not (only_changes and before.get(metadata.uid) == metadata.resource_version):
                self._report(metadata, item)
            if not before and count % _REPORTED_AT_ONCE == 0:
                self._caught_up()
                await asyncio.sleep(0)
        self._caught_up()
        self._version = version

    async def run(self) -> None:
        """Follow the collection, after `load`, until cancelled."""
        failures = 0
        while True:
            began = time.monotonic()
            try:
                if self._version:
                    await self._follow()
                    await asyncio.sleep(0.05)  # In case something between closes every watch.
                else:
                    await asyncio.sleep(_ABSENT_SECONDS if self.absent else 0)
                    await self.load(only_changes=True)
            except ApiError as error:
                failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
                # If watches keep failing but lists work, lists at least keep the picture fresh.
                if error.status in (403, 404, 410, 504) or failures % 5 == 0:
                    self._version = ""
                if error.status != 410:
                    if not self.trouble:
                        log.warning("Lost sight of %s: %s", self.path, error)
                    self.trouble = str(error)
                await asyncio.sleep(error.pause(failures))

    async def _follow(self) -> None:
        seconds = random.randint(60, 120)  # Bounds how long a dead connection goes unnoticed.
        query = {
            "watch": "1",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        rest, recent, last = b"", 0.0, time.monotonic()
        async with aclosing(self._api.stream(self.path, query, seconds + 15)) as chunks:
            async for chunk in chunks:
                self.trouble = ""
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self._apply(line)
                self._caught_up()
                now = time.monotonic()
                recent, last = recent * math.exp(last - now) + len(lines), now
                gather = recent > _BUSY and len(chunk) < _BATCH_BYTES
                # Even with no pause, a flood on one watch must not starve the others.
                await asyncio.sleep(_BATCH_SECONDS * gather)

    def _apply(self, line: bytes) -> None:
        try:
            change = _decode_change(line)
        except msgspec.DecodeError as error:
            raise ApiError(0, f"The watch was garbled: {error}") from None
        if change.type == "ERROR":
            status = msgspec.json.decode(change.object)
            self._version = ""
            raise ApiError(status.get("code", 410), status.get("message", "The watch failed."))
        if change.type == "BOOKMARK":
            self._version = _decode_object(change.object).metadata.resource_version
            return
        metadata, item = self._read(change.object)
        self._version = self._known[metadata.uid] = metadata.resource_version
        self._report(metadata, item)  # A deleted object's last state can hold its outcome.
        if change.type == "DELETED":
            del self._known[metadata.uid]
            self._removed(metadata.uid)

    def _read(self, raw: msgspec.Raw) -> tuple[Metadata, T | None]:
        try:
            item = self._decode(raw)
        except (msgspec.ValidationError, InvalidInput) as error:
            metadata = _decode_object(raw).metadata
            self._pass_over(metadata, error)
            return metadata, None
        return item.metadata, item

    def _report(self, metadata: Metadata, item: T | None) -> None:
        try:
            if item is not None:
                self._changed(item)
        except InvalidInput as error:
            self._pass_over(metadata, error)

    def _pass_over(self, metadata: Metadata, error: Exception) -> None:
        log.warning("Cannot read %s in %s: %s", metadata.name, self.path, error)
        if self._unreadable:
            self._unreadable(metadata, str(error))
