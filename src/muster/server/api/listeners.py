"""Where the server listens: Unix sockets, which tell who is calling, and TCP."""

import asyncio
import ipaddress
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from muster import addresses
from muster.errors import InvalidInput, MusterError
from muster.peers import peer_login, peer_uid
from muster.server.api.connections import Connection, Connections
from muster.server.api.tls import ServerCertificate
from muster.server.state_folder import try_lock

log = logging.getLogger(__name__)

MAX_SOCKET_PATH = 100


def bind_tcp(address: str) -> socket.socket:
    host, port = addresses.host_and_port("--listen", address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidInput(f"--listen {address}: {host} is no name or address.") from None
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        listener = socket.create_server(place, family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise MusterError(f"Cannot listen on {address}: {cause}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


@contextmanager
def unix_sockets(state: Path, chosen: Path | None, shared: bool) -> Iterator[list[socket.socket]]:
    """Bind the server's own socket and, if it is `shared` and nobody else has, the machine's."""
    with ExitStack() as stack:
        path = chosen or state / addresses.SOCKET_NAME
        if not chosen and len(os.fsencode(path)) > MAX_SOCKET_PATH:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory("-muster")), path.name)
        sockets = [stack.enter_context(_bound(path, shared))]
        if shared and not chosen:
            try:
                sockets.append(stack.enter_context(_bound(Path(addresses.machine_socket()), True)))
            except MusterError as error:
                log.warning("%s Other accounts need --server unix:%s.", error, path)
        yield sockets


@contextmanager
def _bound(path: Path, shared: bool) -> Iterator[socket.socket]:
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
                path.parent.chmod(0o755)
            if (lock := try_lock(path.with_name(path.name + ".lock"))) is None:
                raise MusterError(f"Another server listens on {path}.")
            stack.callback(os.close, lock)
            if path.is_socket():
                path.unlink()  # Left by a server that was killed.
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o666 if shared else 0o600)
        except OSError as error:
            raise MusterError(f"Cannot listen on {path}: {error.strerror or error}.") from None
        listener.listen(1024)
        yield listener


async def listen(
    app: ASGIApp, sockets: list[socket.socket], certificate: ServerCertificate | None = None
) -> None:
    """Serve until cancelled."""
    config = uvicorn.Config(
        app,
        http=_Http,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    config.load()
    server = _Embedded(config)

    def speaker(connection: Connection) -> asyncio.Protocol:
        # Each request's state starts as a copy of this.
        state: dict[str, Any] = {"connection": connection}
        if (peer := connection.peer).family == socket.AF_UNIX and hasattr(socket, "SO_PEERCRED"):
            state |= {"peer_uid": peer_uid(peer), "peer_login": peer_login(peer)}
        return _Http(config, server.server_state, state)

    connections = Connections(speaker, certificate.context if certificate else None)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve([]))  # Which keeps the Date header up to date.
            await connections.serve(sockets)
    finally:
        for listener in sockets:
            listener.close()
        for connection in list(server.server_state.connections):
            connection.transport.close()


class _Embedded(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # They are for the whole process to handle.


class _Http(H11Protocol):
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state["connection"].forget()
