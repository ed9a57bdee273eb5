"""What every request passes before it reaches a route: identity, rate and size."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muster.driver import Identity
from muster.errors import InvalidInput, MusterError
from muster.server import tokens
from muster.server.api import measuring
from muster.server.api.allowances import MAX_REMEMBERED, Allowances
from muster.server.api.connections import Connection
from muster.server.callers import (
    Caller,
    caller_in_cluster,
    caller_on_machine,
    with_login,
    with_subteams,
)
from muster.server.errors import TooLarge, Unavailable, Unidentified
from muster.server.service import Service
from muster.server.store.columns import storable

START_SECONDS = 10  # How long a request waits for a server that is starting.
IDENTITY_SECONDS = 60  # How long the driver's word on a token is trusted.
LONGEST_ERROR = 2_000  # Characters, whatever input it names.

_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]


class Gate:
    """Anything that is not declared public needs an identity, whether or not a route exists."""

    def __init__(self, app: ASGIApp, service: Service, is_public: Callable[[str], bool]) -> None:
        self._app, self._service, self._is_public = app, service, is_public
        self._allowances = Allowances(lambda: service.engine.policy.server.limits)
        self._identities: dict[str, tuple[float, Identity | None]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        connection: Connection | None = state.get("connection")
        if connection:
            connection.renew()
        if scope["method"] in ("GET", "HEAD") and self._is_public(scope["path"]):
            # Some probers send HEAD. The HTTP server leaves out the body by itself.
            return await self._app({**scope, "method": "GET"}, receive, send)

        is_made = False  # Unlike a log, an answer of known length waits only for its client.

        async def send_guarded(message: Message) -> None:
            nonlocal is_made
            if message["type"] == "http.response.start":
                is_made = b"content-length" in dict(message["headers"])
                message["headers"] = [*message["headers"], *_HEADERS]
                # `status` has it among its notes.
                if (stale := self._service.staleness()) and scope["path"] != "/api/v1/status":
                    message["headers"].append((b"muster-warning", stale.encode()))
            await send(message)
            if connection and is_made:
                connection.renew()

        async def replay() -> Message:
            return body.pop() if body else await receive()

        with ExitStack() as stack:
            try:
                caller = with_login(await self._identify(scope), state.get("peer_login"))
                grow = stack.enter_context(self._allowances.request(caller.user))
                measuring.check_query(scope["query_string"])
                body = await self._read_body(scope, receive, grow)
            except MusterError as error:
                return await refusal(error)(scope, receive, send_guarded)
            if connection:
                stack.enter_context(connection.busy())
            # Route on the path as it was sent, since a job's id may hold an encoded slash.
            scope["path"] = scope["raw_path"].decode("latin-1")
            state["caller"] = caller
            return await self._app(scope, replay, send_guarded)

    async def _identify(self, scope: Scope) -> Caller:
        engine = self._service.engine
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        token, uid = token.strip(), scope.get("state", {}).get("peer_uid")
        if (scheme or uid is None) and not (scheme.lower() == "bearer" and token):
            raise Unidentified(
                "This request needs a token. Set MUSTER_TOKEN; the administrator's is in "
                "admin.token in the server's state folder."
            )
        if self._service.standing_by:
            raise Unavailable("This replica is standing by. Ask the one that holds the lease.")
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                await engine.started.wait()
        if not engine.running:
            raise Unavailable("The server is starting or stopping. Try again in a moment.")
        if not token:
            return caller_on_machine(uid, engine.policy)
        if not token.startswith(tokens.PREFIX):
            address = (scope.get("client") or (uid,))[0]
            if identity := await self._ask_driver(token, f"address {address}"):
                return caller_in_cluster(identity, engine.policy)
        return with_subteams(self._service.tokens.caller(token), engine.policy)

    async def _ask_driver(self, token: str, asker: str) -> Identity | None:
        digest = tokens.digest_of(token)
        until, identity = self._identities.get(digest, (0, None))
        if until < time.monotonic():
            if stale := self._service.staleness():  # Asking would only hang.
                raise Unavailable(f"{stale} Until then, only Muster's own tokens can be checked.")
            self._allowances.charge(asker, cost=20)  # Each is a request to the cluster.
            identity = await self._service.engine.driver.identify(token)
            if len(self._identities) >= MAX_REMEMBERED:
                self._identities.clear()
            trusted = IDENTITY_SECONDS if identity else 2
            self._identities[digest] = (time.monotonic() + trusted, identity)
        return identity

    async def _read_body(
        self, scope: Scope, receive: Receive, grow: Callable[[int], None]
    ) -> list[Message]:
        mib = self._service.engine.policy.server.limits.request_mib
        declared = Headers(scope=scope).get("content-length", "0")
        body = bytearray()
        while max(int(declared), len(body)) <= mib * 2**20:
            message = await receive()
            if message["type"] != "http.request":
                raise InvalidInput("The request was cut short.")
            body += message.get("body", b"")
            grow(len(body))
            if not message.get("more_body") and len(body) <= mib * 2**20:
                grow(measuring.weigh(whole := bytes(body)))
                return [{"type": "http.request", "body": whole}]
        raise TooLarge(
            f"The request is over the limit of {mib:g} MiB. Make the command or its environment "
            "smaller, or raise server.limits.request_mib in the policy."
        )


def refusal(error: MusterError) -> JSONResponse:
    status = getattr(error, "status", 400 if isinstance(error, InvalidInput) else 409)
    retry = {"Retry-After": "1"}
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: retry, 503: retry}.get(status)
    code = {"code": error.code} if hasattr(error, "code") else {}
    return JSONResponse({"error": storable(str(error)[:LONGEST_ERROR])} | code, status, headers)
