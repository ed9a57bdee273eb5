"""Connections that say nothing, trickle or never read cannot keep others out."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from muster.server.api import connections, listeners, tls
from tests.server.harness import PATIENCE, bearer, eventually, soon

pytestmark = pytest.mark.anyio

ANSWER_BYTES = 2**24  # More than the kernel buffers.


@asynccontextmanager
async def listening(app, certificate=None):
    """Yield what opens a connection and sends it some bytes."""
    listener, writers = listeners.bind_tcp("127.0.0.1:0"), []
    task = asyncio.create_task(listeners.listen(app, [listener], certificate))

    async def connect(sent=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(sent)
        writers.append(writer)
        return reader

    connect.port = listener.getsockname()[1]
    try:
        async with asyncio.timeout(PATIENCE):
            yield connect
    finally:
        for writer in writers:
            writer.close()
        task.cancel()
        await asyncio.wait([task])


async def until_dropped(reader):
    received = 0
    with suppress(ConnectionError):
        while chunk := await reader.read(2**20):
            received += len(chunk)
    return received


async def test_a_request_that_never_ends_is_dropped_and_one_in_progress_is_not(
    server, tmp_path, monkeypatch
):
    token = (tmp_path / "admin.token").read_text().strip()
    head = f" HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n".encode()
    job = await server.submit()
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.05)
    async with listening(server.app) as connect:
        waiting = await connect(f"GET /api/v1/jobs/{job}/wait?timeout=60".encode() + head + b"\r\n")
        await soon(lambda: server.app._allowances._in_progress)
        monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)
        body = b"POST /api/v1/jobs" + head + b"Content-Length: 99\r\n\r\n{"
        for reader in [await connect(sent) for sent in (b"", b"GET /hea", body)]:
            await until_dropped(reader)
        await server.world.finish(job)
        assert b"200 OK" in await waiting.readline()


@pytest.mark.parametrize("secure", [False, True])
async def test_idle_connections_make_way_for_a_new_one(server, tmp_path, monkeypatch, secure):
    monkeypatch.setattr(connections, "MAX_IDLE", 8)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 10 * PATIENCE)
    certificate = tls.own_certificate(tmp_path, "localhost") if secure else None
    trusted = ssl.create_default_context(cafile=tmp_path / "tls.crt") if secure else False
    token = (tmp_path / "admin.token").read_text().strip()
    async with listening(server.app, certificate) as connect:
        silent = [await connect() for _ in range(12)]
        async with httpx.AsyncClient(verify=trusted, trust_env=False, timeout=PATIENCE) as client:
            url = f"http{'s' * secure}://127.0.0.1:{connect.port}/api/v1/whoami"
            assert (await client.get(url, headers=bearer(token))).status_code == 200
        await until_dropped(silent[0])


async def test_answers_that_nobody_reads_take_only_so_much_memory(monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", 1)
    answered = []

    async def app(scope, receive, send):
        with scope["state"]["connection"].busy():
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": bytes(ANSWER_BYTES)})
        answered.append(scope)

    async with listening(app) as connect:
        request = b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
        first = await connect(request)
        await soon(lambda: answered)
        second = await connect(request)
        await soon(lambda: len(answered) == 2)
        assert await until_dropped(first) < ANSWER_BYTES < await until_dropped(second)


async def test_a_long_answer_that_nobody_reads_is_dropped(server, tmp_path, monkeypatch):
    token = (tmp_path / "admin.token").read_text().strip()
    await server.submit(array="0-19", command=["train", "x" * 2**20], hold=True)
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.05)
    allowances = server.app._allowances
    async with listening(server.app) as connect:
        request = f"GET /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n"
        reader = await connect(request.encode())
        assert b"200 OK" in await reader.readline() and allowances._in_progress
        monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
        await soon(lambda: not allowances._in_progress)
        assert await until_dropped(reader) < ANSWER_BYTES


async def test_the_listener_outlives_a_malformed_request_over_tls(server, tmp_path, monkeypatch):
    """Its connection is closed twice, and stays open since the client does not answer that."""
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.05)
    certificate = tls.own_certificate(tmp_path, "localhost")
    trusted = ssl.create_default_context(cafile=tmp_path / "tls.crt")

    def ask(port):
        peer = socket.create_connection(("127.0.0.1", port), PATIENCE)
        with trusted.wrap_socket(peer, server_hostname="localhost") as secure:
            secure.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n")
            assert b"400" in secure.recv(100)
            with socket.socket(fileno=secure.detach()) as plain:
                plain.settimeout(PATIENCE)
                sweeps.clear()
                eventually(lambda: len(sweeps) >= 3)

    sweeps, sweep = [], connections.Connections._drop_stale
    monkeypatch.setattr(connections.Connections, "_drop_stale", lambda c: sweeps.append(sweep(c)))
    async with listening(server.app, certificate) as connect:
        await asyncio.to_thread(ask, connect.port)
