"""HTTP to a server, over TCP, TLS or a Unix socket, with failures turned into sentences."""

import contextlib
import http.client
import json
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode, urlsplit

from muster.addresses import local_socket
from muster.errors import CreatedInCluster, InvalidInput, MusterError, TooManyStreams

_TIMEOUT_SECONDS = 90


class Unreachable(MusterError):
    """The server is down, starting or cut off. The same request may succeed later."""


class NotConnected(Unreachable):
    """The request was not even sent."""


class NoAnswer(Unreachable):
    """The request may or may not have been carried out."""


class Transport:
    def __init__(self, server: str | None, token: str | None) -> None:
        self.address = server or os.environ.get("MUSTER_SERVER") or _own_server()
        self.token = (os.environ.get("MUSTER_TOKEN", "") if token is None else token).strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise InvalidInput("The token holds characters that no token has. Check MUSTER_TOKEN.")
        self.warning = ""
        bare = "://" not in self.address and not self.address.startswith("unix:")
        try:
            self.url = urlsplit(f"http://{self.address}" if bare else self.address)
            self.port = self.url.port
            valid = self.url.scheme == "unix" or (
                self.url.scheme in ("http", "https")
                and (self.url.hostname or "").encode("idna")
                and self.url.path.isascii()
                and not (bare and self.url.path.endswith(".sock"))  # A path, not a host's name.
            )
        except ValueError:
            valid = False
        if not valid:
            raise InvalidInput(
                f"{self.address!r} is not a server's address. "
                "Write http://HOST:PORT, https://HOST:PORT or unix:PATH."
            )

    def request(self, method: str, path: str, body: object, query: Mapping[str, Any]) -> Any:
        with self._exchange(method, path, body, query, _TIMEOUT_SECONDS) as response:
            content = response.read()
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise MusterError(f"{self.address} does not answer as a Muster server does.") from None

    def stream(self, path: str, query: Mapping[str, Any]) -> Iterator[bytes]:
        with self._exchange("GET", path, None, query, None) as response:
            while chunk := response.read1(1 << 16):
                yield chunk

    @contextlib.contextmanager
    def _exchange(
        self, method: str, path: str, body: object, query: Mapping[str, Any], timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if body is not None:
            headers["Content-Type"] = "application/json"
        given = {k: str(v).lower() if isinstance(v, bool) else v for k, v in query.items()}
        search = urlencode(
            {k: v for k, v in given.items() if v is not None}, doseq=True, errors="backslashreplace"
        )
        prefix = "" if self.url.scheme == "unix" else self.url.path.rstrip("/")
        target = f"{prefix}/api/v1{path}" + (f"?{search}" if search else "")
        failure: type[Unreachable] = NotConnected
        try:
            with contextlib.closing(self._connect()) as connection:
                failure = NoAnswer
                connection.sock.settimeout(timeout)
                # A server that refuses a request may hang up before it has read all of it.
                with contextlib.suppress(BrokenPipeError):
                    content = None if body is None else json.dumps(body).encode()
                    connection.request(method, target, content, headers)
                with connection.getresponse() as response:
                    if response.status >= 300:
                        raise self._refusal(response)
                    self.warning = response.getheader("Muster-Warning", "")
                    yield response
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error) or "no answer"
            message = f"Cannot reach the server at {self.address}: {cause.rstrip('.')}."
            if hasattr(error, "verify_code"):
                raise MusterError(f"{message} Set MUSTER_CA_FILE to its certificate.") from None
            if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise MusterError(f"{self.address} does not use TLS. Write http://.") from None
            raise failure(f"{message} Is `muster serve` running?") from None

    def _connect(self) -> http.client.HTTPConnection:
        host = self.url.hostname or "localhost"
        if self.url.scheme == "https":
            import ssl

            authority = os.environ.get("MUSTER_CA_FILE") or None
            try:
                context = ssl.create_default_context(cafile=authority)
            except OSError as error:
                raise InvalidInput(f"MUSTER_CA_FILE: {authority}: {error.strerror}.") from None
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                host, self.port, timeout=10, context=context
            )
        else:
            connection = http.client.HTTPConnection(host, self.port, timeout=10)
        if self.url.scheme != "unix":
            connection.connect()
            return connection
        with socket.socket(socket.AF_UNIX) as unix:
            unix.connect(self.address.removeprefix("unix:"))
            connection.sock = unix.dup()
        return connection

    def _refusal(self, response: http.client.HTTPResponse) -> MusterError:
        try:
            message = str((answer := json.loads(response.read()))["error"])
            for kind in CreatedInCluster, TooManyStreams:
                if answer.get("code") == kind.code:
                    return kind(message)
        except (ValueError, KeyError, TypeError):
            message = f"{self.address} answered {response.status} {response.reason}."
        if response.status in (400, 413, 422):
            return InvalidInput(message)
        return (Unreachable if response.status in (429, 502, 503, 504) else MusterError)(message)


def _own_server() -> str:
    if path := local_socket():
        return f"unix:{path}"
    raise NotConnected(
        "No server is running on this machine. "
        "Start one with `muster serve`, or name one with --server or MUSTER_SERVER."
    )
