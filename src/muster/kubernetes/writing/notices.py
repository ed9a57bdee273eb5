"""Writes the Events that `kubectl describe` shows, sparingly and behind all other writes."""

import asyncio
import contextlib
import hashlib
import heapq
import itertools
import logging

import msgspec

from muster.core.api.model import Seconds
from muster.driver import Host
from muster.formats.kubernetes.objects import Metadata
from muster.formats.values import format_timestamp
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.fair_queue import FairQueue
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.workloads.kind import KubeKind

log = logging.getLogger(__name__)
_PER_SECOND = 25
_BACKLOG = 10_000  # For each namespace.
_EXPLAINING_SECONDS = 0.01  # At a time.
_REPEAT_AFTER = 3000  # Kubernetes drops an Event after an hour.
_LONGEST_BETWEEN_LOOKS = 300


class Notices:
    def __init__(self, api: Api, host: Host) -> None:
        self._api, self._host = api, host
        self._unsent = FairQueue[tuple[str, bytes]]()  # With the namespace.
        self._unexplained = FairQueue[Tracked]()
        self._waiting: list[tuple[Seconds, int, Tracked]] = []
        self._queued_at: dict[Tracked, Seconds] = {}
        self._order = itertools.count()
        self._wake = asyncio.Event()

    def tell(self, tracked: Tracked, reason: str, message: str, warning: bool = False) -> None:
        workload = tracked.workload
        occasion = str(tracked.admission.run if tracked.admission else 0)
        if not tracked.deleted:
            self.about(workload.kind, workload.metadata, reason, message, warning, occasion)

    def complain(self, tracked: Tracked, reason: str, message: str) -> None:
        """Tell of something wrong, unless it is the same as last time."""
        if message != tracked.complaint:
            tracked.complaint = message
            self.tell(tracked, reason, message, warning=True)

    def about(
        self,
        kind: KubeKind,
        metadata: Metadata,
        reason: str,
        message: str,
        warning: bool = True,
        occasion: str = "",
    ) -> None:
        # The name follows from the content, so that neither a retry nor a restart repeats it.
        digest = hashlib.sha256(f"{metadata.uid} {occasion} {reason} {message}".encode())
        now = format_timestamp(int(self._host.now()))
        subject = {"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid}
        event = {
            "metadata": {
                "namespace": metadata.namespace,
                "name": f"{metadata.name[:200].rstrip('.-')}.{digest.hexdigest()[:16]}",
            },
            "involvedObject": subject | {"apiVersion": kind.api_version, "kind": kind.name},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1000],
            "source": {"component": "muster"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        if self._unsent.count(namespace := metadata.namespace) < _BACKLOG:
            self._unsent.add(namespace, (namespace, msgspec.json.encode(event)))
        self._wake.set()

    def queued(self, tracked: Tracked) -> None:
        """Explain its wait if it goes on, and again whenever the reason changes."""
        now = self._host.now()
        if tracked not in self._queued_at:
            self._look_at(tracked, now + self._host.policy.kubernetes.explain_after + 0.1)
        self._queued_at[tracked] = now

    async def run(self) -> None:
        while True:
            self._explain()
            if self._unsent:
                await self._send(*self._unsent.pop())
                await asyncio.sleep(1 / _PER_SECOND)
                continue
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.25):  # Python 3.11's wait_for can lose a cancellation.
                    await self._wake.wait()

    def _explain(self) -> None:
        now, scheduler = self._host.now(), self._host.scheduler
        while self._waiting and self._waiting[0][0] <= now:
            *_, tracked = heapq.heappop(self._waiting)
            self._unexplained.add(tracked.namespace, tracked)
        for tracked in self._unexplained.take(_EXPLAINING_SECONDS):
            job = tracked.workload.id
            if tracked.run or tracked.over or tracked.gone or job not in scheduler:
                del self._queued_at[tracked]
                if tracked.workload.problem and not (tracked.run or tracked.over or tracked.gone):
                    self.complain(tracked, "Incomplete", tracked.workload.problem)
                continue
            reason = scheduler.reason(job)
            code, when = tracked.explained or ("", now)
            if reason.code != code or now - when > _REPEAT_AFTER:
                tracked.explained = reason.code, now
                text = " ".join(filter(None, (reason.sentence(), reason.advice())))
                workload = tracked.workload
                self.about(workload.kind, workload.metadata, "Waiting", text, False, str(now))
            waited = now - self._queued_at[tracked]
            self._look_at(tracked, now + min(max(1, waited), _LONGEST_BETWEEN_LOOKS))
            if self._unsent:
                return  # An explanation that waited in line would be out of date when it was sent.

    def _look_at(self, tracked: Tracked, when: Seconds) -> None:
        heapq.heappush(self._waiting, (when, next(self._order), tracked))

    async def _send(self, namespace: str, event: bytes) -> None:
        path = f"/api/v1/namespaces/{namespace}/events"
        while True:
            try:
                await self._api.request("POST", path, msgspec.Raw(event))
            except ApiError as error:
                # A broken webhook gives 500 for ever, and every other Event would wait for it.
                if error.passing and error.status != 500:
                    await asyncio.sleep(error.pause(5))
                    continue
                if error.status != 409:
                    log.warning("An Event was not written to %s: %s", path, error)
            return
