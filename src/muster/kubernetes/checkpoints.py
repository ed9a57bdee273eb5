"""Lets a pod report a checkpoint with nothing but the token that Kubernetes gives every pod.

RBAC cannot let a pod annotate itself alone. But its token names it, so Muster does that for it.
"""

import asyncio
from collections.abc import Callable, Container
from contextlib import suppress
from datetime import UTC, datetime

from aiohttp import web

from muster.formats.kubernetes.options import CHECKPOINT, READY
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.identity import user_of
from muster.kubernetes.workloads.reader import PODS

_CLAIM = "authentication.kubernetes.io/pod-"
_LONGEST_TOKEN = 2**14
_AT_ONCE = 4  # So that no flood of reports takes up Muster's share of the API server.
_MOST_WAITING = 2_000
_READ_SECONDS = 10


class CheckpointReports:
    def __init__(self, api: Api, namespaces: Callable[[], Container[str]]) -> None:
        self._api, self._namespaces = api, namespaces
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._waiting = 0

    async def answer(self, call: web.Request) -> web.Response:
        """The token is the body, because the API server's proxy removes the header."""
        if self._waiting >= _MOST_WAITING:
            raise web.HTTPTooManyRequests(text="Too many reports are waiting to be noted.\n")
        self._waiting += 1
        try:
            token = await _token_in(call)
            async with self._turns:
                pod = await self._note(token, ready="ready" in call.query)
                return web.Response(text=f"Noted a checkpoint of {pod}.\n")
        except ApiError as error:
            raise web.HTTPServiceUnavailable(text=f"It was not noted. {error}\n") from None
        finally:
            self._waiting -= 1

    async def _note(self, token: str, ready: bool) -> str:
        user = await user_of(self._api, token) or {}
        names, uids = (user.get("extra", {}).get(_CLAIM + key) for key in ("name", "uid"))
        if not (names and uids):
            raise web.HTTPForbidden(text="That is not the token of a pod that exists.\n")
        namespace = user["username"].removeprefix("system:serviceaccount:").partition(":")[0]
        if namespace not in self._namespaces():
            raise web.HTTPForbidden(text=f"Muster does not manage the namespace {namespace}.\n")
        value = datetime.now(UTC).isoformat() + READY * ready
        metadata = {"uid": uids[0], "annotations": {CHECKPOINT: value}}
        # Any replica may write this, and the leader sees it as if the pod had.
        path = PODS.path(namespace, names[0])
        await self._api.request("PATCH", path, {"metadata": metadata}, tries=2, fenced=False)
        return f"pod {namespace}/{names[0]}"


async def _token_in(call: web.Request) -> str:
    with suppress(TimeoutError, UnicodeError, ConnectionError, web.HTTPRequestEntityTooLarge):
        async with asyncio.timeout(_READ_SECONDS):
            body = await call.clone(client_max_size=_LONGEST_TOKEN).read()
        if token := body.decode().strip():
            return token
    raise web.HTTPBadRequest(text="Send the pod's service account token as the body.\n")
