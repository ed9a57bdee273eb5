"""Requests to the Kubernetes API server, with retries. Bodies stay bytes until someone decodes."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter

from muster.errors import MusterError
from muster.formats.kubernetes.objects import Json
from muster.kubernetes.connection.credentials import Credentials, find_credentials

JSON = "application/json"
JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
TERM_PREFIX = "muster-term-"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

_PAGE = 500
AT_ONCE = 16  # Of reads, and of writes.
_REQUEST_SECONDS = 70  # A little over the server's own limit.
Query = Mapping[str, str | int]
T = TypeVar("T")


class ApiError(MusterError):
    """`status` is the HTTP status, or 0 if no answer came: the request may still have counted."""

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    @property
    def passing(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500

    def pause(self, failures: int) -> float:
        """How long to wait before the next try."""
        backoff = min(5, 0.1 * 2.0 ** min(failures, 10)) * random.uniform(0.5, 1)
        return max(backoff, self.retry_after or 0)


class _ListMetadata(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion", default="")
    more: str = msgspec.field(name="continue", default="")


class _Page(msgspec.Struct):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class _FencedBody(aiohttp.Payload):
    """A request's body that asks for leave once more, with no `await` between that and sending.

    Connecting takes several turns of the event loop, and a leader can be frozen during any.
    """

    def __init__(self, data: bytes, check: Callable[[], None]) -> None:
        super().__init__(data)
        self._size, self._check = len(data), check

    async def write(self, writer: AbstractStreamWriter) -> None:
        self._check()
        await writer.write(self._value)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)


@asynccontextmanager
async def connect(kubeconfig: Path | None = None) -> AsyncIterator["Api"]:
    credentials = find_credentials(kubeconfig)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "muster", "Accept": f"{JSON}, */*"},
        read_bufsize=2**20,
    ) as session:
        yield Api(session, credentials)


class Api:
    def __init__(self, session: aiohttp.ClientSession, credentials: Credentials) -> None:
        self.credentials = credentials
        self.may_write: Callable[[], bool] = lambda: True
        """Asked just before each try of each fenced write."""
        self.term: int | None = None
        """This leader's number in the Lease's count. Each fenced patch carries it."""
        self._session = session
        self._reads, self._writes = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)

    async def json(self, method: str, path: str, body: Any = None, **options: Any) -> Json:
        """Make a `request` and decode all of its answer."""
        return self._decode(await self.request(method, path, body, **options), dict)

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        content_type: str = "",
        query: Query | None = None,
        tries: int = 5,
        fenced: bool = True,
    ) -> bytes:
        """Raise `ApiError` unless the request succeeds. A PATCH is a merge patch by default.

        A request that is not `fenced` ignores `may_write` and does not wait behind others.
        """
        turn = (self._reads if method == "GET" else self._writes) if fenced else nullcontext()
        fenced = fenced and method != "GET"
        content_type = content_type or (MERGE_PATCH if method == "PATCH" else JSON)
        if fenced and method == "PATCH" and self.term is not None:
            query = {**(query or {}), "fieldManager": f"{TERM_PREFIX}{self.term}"}
        data = None if body is None else msgspec.json.encode(body)
        timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
        failures = 0
        while True:
            try:
                async with (
                    turn,
                    self._open(method, path, query, timeout, data, content_type, fenced) as reply,
                ):
                    return await reply.read()
            except ApiError as error:
                failures += 1
                if failures >= tries or not error.passing:
                    raise
                await asyncio.sleep(error.pause(failures))

    async def stream(
        self, path: str, query: Query, silence: float | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yield an empty chunk once the response begins, and then its body as it arrives.

        More than `silence` seconds without a byte is an error.
        """
        timeout = aiohttp.ClientTimeout(sock_connect=_REQUEST_SECONDS, sock_read=silence)
        async with self._open("GET", path, query, timeout) as reply:
            yield b""
            async for chunk in reply.content.iter_any():
                yield chunk

    async def items(self, path: str, **query: str) -> list[Json]:
        """List a collection, fully decoded. Its items carry no `kind`."""
        items, _ = await self.snapshot(path, lambda raw: msgspec.json.decode(raw, type=Json), query)
        return items

    async def snapshot(
        self, path: str, decode: Callable[[msgspec.Raw], Any], query: Query | None = None
    ) -> tuple[list[Any], str]:
        """List a collection page by page. Return its items, and the version to watch from."""
        items: list[Any] = []
        more = ""
        while True:
            paging: Query = {**(query or {}), "limit": _PAGE, "continue": more}
            try:
                page = self._decode(await self.request("GET", path, query=paging), _Page)
            except ApiError as error:
                if error.status != 410 or not more:
                    raise
                items, more = [], ""
                continue
            items += map(decode, page.items or ())
            if not (more := page.metadata.more):
                return items, page.metadata.version

    def _decode(self, answer: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(answer, type=kind)
        except msgspec.DecodeError as error:
            server = self.credentials.server
            raise ApiError(0, f"{server} does not answer as Kubernetes does: {error}") from None

    def _check_fence(self) -> None:
        if not self.may_write():
            raise ApiError(0, "This server may not write to the cluster now.")

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Query | None,
        timeout: aiohttp.ClientTimeout,
        data: bytes | None = None,
        content_type: str = JSON,
        fenced: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = self.credentials
        try:
            headers = [*await credentials.headers(), ("Content-Type", content_type)]
        except MusterError as error:
            raise ApiError(401, str(error)) from None
        if fenced:
            self._check_fence()
        try:
            async with self._session.request(
                method,
                credentials.server + path,
                params=query,
                data=_FencedBody(data or b"{}", self._check_fence) if fenced else data,
                headers=headers,
                timeout=timeout,
                ssl=credentials.tls,
                server_hostname=credentials.server_name,
                proxy=credentials.proxy,
                allow_redirects=False,
            ) as reply:
                if reply.status == 401:
                    credentials.expire()
                if reply.status >= 300:
                    raise _refusal(reply, await reply.read())
                yield reply
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "it took too long"
            raise ApiError(
                0, f"Kubernetes at {credentials.server} did not answer: {cause}"
            ) from None


def _refusal(reply: aiohttp.ClientResponse, body: bytes) -> ApiError:
    try:
        message = str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = body[:200].decode(errors="backslashreplace").strip() or str(reply.reason)
    wait = reply.headers.get("Retry-After", "")
    return ApiError(
        reply.status,
        f"Kubernetes answered {reply.status}: {message}",
        float(wait) if wait.isdecimal() else None,
    )
