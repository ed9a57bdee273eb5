"""Elects the replica that decides, through a Lease.

A Lease does not fence, so a leader that is late in renewing stops writing well before it expires,
and the webhook refuses what a frozen one still sends.
Each replica measures time on its own clock and never compares it with the Lease's timestamps.
"""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime

from muster.driver import uptime
from muster.errors import MusterError
from muster.formats.kubernetes.objects import Json
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.installation import LABELS, LEADER_LABEL, Installation

log = logging.getLogger(__name__)

LEASE_SECONDS = 12  # With the time to notice and to list the cluster, a takeover is under 20.
RENEW_WITHIN_SECONDS = 8
RENEW_EVERY_SECONDS = 2
LOOK_EVERY_SECONDS = 0.5
_REQUEST_SECONDS = 8
_GIVE_UP_SECONDS = 120
_HANDOVER_SECONDS = 1  # For writes that were on their way when the leader stepped down.
_AT_ONCE: Json = {"tries": 1, "fenced": False}


def holder(lease: Json) -> str:
    return str(lease["spec"].get("holderIdentity") or "")


class ClusterLease:
    """`pod` is the replica's own, if it runs in one. It is labelled while the replica leads."""

    def __init__(self, api: Api, installation: Installation, pod: str = "") -> None:
        self._api, self._installation, self._pod = api, installation, pod
        self._path = f"{installation.leases}/{installation.name}"
        self._identity = f"{pod or socket.gethostname()}_{secrets.token_hex(4)}"
        self._held_until = 0.0
        self._labelled: bool | None = None  # A restarted container may find its pod labelled.
        self._renewing: asyncio.Task[str] | None = None

    def held(self) -> bool:
        return uptime() < self._held_until

    async def acquire(self) -> None:
        seen: Json = {}
        seen_at, said = 0.0, ""
        while True:
            try:
                async with asyncio.timeout(_REQUEST_SECONDS):
                    lease = await self._read()
                    # A Lease that was deleted still binds until its holder can have noticed.
                    if lease["spec"] != seen and "resourceVersion" in lease["metadata"]:
                        seen, seen_at = lease["spec"], uptime()
                    leader = holder({"spec": seen})
                    expired = uptime() - seen_at > seen.get("leaseDurationSeconds", LEASE_SECONDS)
                    if expired or leader in ("", self._identity):
                        lease = await self._claim(lease)
                        break
                    news = f"{leader} leads."
                    await self._label(leading=False)
            except ApiError as error:
                if not error.passing and error.status != 409:
                    raise MusterError(f"Cannot use Lease {self._installation}. {error}") from None
                news = said if error.status == 409 else str(error)
            except TimeoutError:
                news = "Kubernetes takes too long to answer."
            if news != said:
                log.info("Standing by: %s", said := news)
            await asyncio.sleep(LOOK_EVERY_SECONDS)
        log.info("Leading as %s.", self._identity)
        # At once, because listing a large cluster can take longer than the Lease lasts.
        self._renewing = asyncio.create_task(self._renew(lease))

    async def keep(self) -> None:
        assert self._renewing
        cause = await asyncio.shield(self._renewing)
        raise MusterError(f"Lost Lease {self._installation}, so this server stops. {cause}")

    async def step_down(self) -> None:
        """Let another replica take over without waiting for the Lease to run out."""
        held, self._held_until = self.held(), 0
        if self._renewing:
            self._renewing.cancel()
        if held:
            await asyncio.sleep(_HANDOVER_SECONDS)
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_REQUEST_SECONDS):
                    if holder(lease := await self._read()) == self._identity:
                        lease["spec"]["holderIdentity"] = ""
                        await self._api.request("PUT", self._path, lease, **_AT_ONCE)

    async def _renew(self, lease: Json | None) -> str:
        """Return why the Lease was lost. Being late is not enough, if nobody has taken it.

        Nor is an API server that is away: a restart would only take the webhook and `status` too.
        """
        warned_at = 0.0
        while True:
            try:
                async with asyncio.timeout(_REQUEST_SECONDS):
                    lease = lease or await self._read()
                    if (other := holder(lease)) != self._identity and (other or not self.held()):
                        self._held_until = 0
                        return f"{other} holds it now." if other else "It has changed hands."
                    lease = await self._claim(lease)
                    await self._label(leading=True)
            except (ApiError, TimeoutError) as error:
                lease, cause = None, str(error) or "Kubernetes takes too long to answer."
                refused = isinstance(error, ApiError) and error.status in (401, 403, 404)
                if refused and uptime() > self._held_until + _GIVE_UP_SECONDS:
                    return f"It could not be renewed for {_GIVE_UP_SECONDS} s. {cause}"
                if not self.held() and warned_at != self._held_until:
                    warned_at = self._held_until
                    log.warning("Writing nothing until the Lease is renewed. %s", cause)
            await asyncio.sleep(RENEW_EVERY_SECONDS if lease else LOOK_EVERY_SECONDS)

    async def _read(self) -> Json:
        try:
            return await self._api.json("GET", self._path, tries=1)
        except ApiError as error:
            if error.status != 404:
                raise
            return {"metadata": {"name": self._installation.name, "labels": LABELS}, "spec": {}}

    async def _claim(self, lease: Json) -> Json:
        """Write the Lease, unless it has changed since it was read, and return it as stored."""
        sent = uptime()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = lease["spec"] | {"renewTime": now, "leaseDurationSeconds": LEASE_SECONDS}
        if holder(lease) != self._identity:
            terms = spec.get("leaseTransitions", -1) + 1
            spec |= {
                "holderIdentity": self._identity,
                "acquireTime": now,
                "leaseTransitions": terms,
            }
        exists = "resourceVersion" in lease["metadata"]
        method, path = ("PUT", self._path) if exists else ("POST", self._installation.leases)
        stored = await self._api.json(method, path, lease | {"spec": spec}, **_AT_ONCE)
        self._api.term = spec.get("leaseTransitions", 0)
        self._held_until = sent + RENEW_WITHIN_SECONDS
        return stored

    async def _label(self, leading: bool) -> None:
        """Point the API's Service at the leader alone. A frozen one cannot unlabel itself."""
        if not self._pod or self._labelled == leading:
            return
        name, pods = self._installation.name, self._installation.pods
        values: dict[str, str | None] = {}
        if leading:
            former = await self._api.items(pods, labelSelector=f"{LEADER_LABEL}={name}")
            values = {pod["metadata"]["name"]: None for pod in former}
        for pod, value in (values | {self._pod: name if leading else None}).items():
            patch = {"metadata": {"labels": {LEADER_LABEL: value}}}
            await self._api.request("PATCH", f"{pods}/{pod}", patch, **_AT_ONCE)
        self._labelled = leading
