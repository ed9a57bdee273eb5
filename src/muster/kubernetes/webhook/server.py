"""Serves the webhook over TLS. Every replica does, whether or not it leads."""

import asyncio
import base64
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import msgspec
from aiohttp import web

from muster.driver import Host
from muster.errors import MusterError
from muster.formats.kubernetes.objects import Json
from muster.kubernetes.checkpoints import CheckpointReports
from muster.kubernetes.connection.api import JSON, Api, ApiError
from muster.kubernetes.installation import Installation
from muster.kubernetes.webhook.feasibility import Feasibility
from muster.kubernetes.webhook.rules import AdmissionRequest, Rules
from muster.kubernetes.webhook.upkeep import Upkeep
from muster.kubernetes.workloads.reader import Reader
from muster.kubernetes.workloads.surroundings import Surroundings

log = logging.getLogger(__name__)

_MAX_REVIEW_BYTES = 8 * 2**20  # Two objects of the largest size that the API server takes.
_UPKEEP_SECONDS = 30
_RETRY_SECONDS = 5
_LOOK_SECONDS = 0.25


class _Review(msgspec.Struct):
    request: AdmissionRequest


class Webhook:
    def __init__(self, api: Api, host: Host, installation: Installation) -> None:
        self._api, self._host = api, host
        self._upkeep = Upkeep(api, installation)
        self._surroundings = Surroundings()
        self._feasibility = Feasibility(host, self._surroundings.claims.inventory)
        self._reader = Reader(host.policy, self._surroundings)
        self._rules = Rules(self._reader, self._feasibility.refusal)

    @asynccontextmanager
    async def serving(self, address: str, port: int) -> AsyncIterator[None]:
        watches = [self._feasibility.watch(self._api)]
        watches += self._surroundings.watches(self._api, lambda topic: None)
        try:
            await self._upkeep.load_certificate()
        except ApiError as error:
            fix = "The Helm chart makes it, and grants the right to it."
            raise MusterError(f"Cannot use the webhook's Secret. {error}. {fix}") from None
        for watch in watches:
            await watch.load()
        app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
        app.router.add_post("/{step:hold|check|fence}", self._answer)
        reports = CheckpointReports(self._api, lambda: self._reader.teams)
        app.router.add_post("/checkpoint", reports.answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        async with AsyncExitStack() as stack:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            try:
                await web.TCPSite(runner, address, port, ssl_context=self._upkeep.tls).start()
            except OSError as error:
                raise MusterError(f"--webhook: cannot listen there: {error.strerror}.") from None
            for work in (self._keep_up(port), *(watch.run() for watch in watches)):
                stack.callback(asyncio.create_task(work).cancel)
            yield

    def _follow_policy(self) -> None:
        if self._reader.policy is not self._host.policy:
            self._reader = Reader(self._host.policy, self._surroundings)
            self._rules = Rules(self._reader, self._feasibility.refusal)

    async def _keep_up(self, port: int) -> None:
        """Only the leader registers, so that replicas whose policies differ do not take turns."""
        done, due = None, 0.0
        while True:
            self._follow_policy()
            leading = self._api.may_write()
            wanted = self._reader, leading, self._api.term
            if done != wanted or time.monotonic() > due:
                done, due = wanted, time.monotonic() + _UPKEEP_SECONDS
                chores: list[Callable[[], Awaitable[None]]] = [self._upkeep.load_certificate]
                if leading:
                    chores.append(partial(self._upkeep.register, self._reader, port))
                for chore in chores:
                    try:
                        await chore()
                    except ApiError as error:
                        log.warning("Cannot keep the webhook up to date. %s", error)
                        due = time.monotonic() + _RETRY_SECONDS
            await asyncio.sleep(_LOOK_SECONDS)

    async def _answer(self, call: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await call.read(), type=_Review).request
        except (msgspec.DecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"This is not an AdmissionReview: {error}\n") from None
        self._follow_policy()
        steps = {"hold": self._rules.hold, "check": self._rules.check, "fence": _refuse_stale}
        step = steps[call.match_info["step"]]
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = msgspec.json.encode(review | {"response": _verdict(step, request)})
        return web.Response(body=body, content_type=JSON)


def _refuse_stale(request: AdmissionRequest) -> list[Json]:
    """The API server sends here only what an earlier leader writes."""
    raise MusterError("Another replica of Muster has led since this write was decided.")


def _verdict(step: Callable[[AdmissionRequest], list[Json]], request: AdmissionRequest) -> Json:
    try:
        patch = step(request)
    except MusterError as error:
        status = {"code": 403, "reason": "Forbidden", "message": str(error)}
        return {"uid": request.uid, "allowed": False, "status": status}
    encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
    edits = {"patchType": "JSONPatch", "patch": encoded} if patch else {}
    return {"uid": request.uid, "allowed": True, **edits}
