"""`muster serve` from start to finish: the folder, the database, the listeners and the driver."""

import asyncio
import gc
import itertools
import json
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster import addresses, descriptors
from muster.driver import Driver, Host, Lease
from muster.errors import MusterError
from muster.server.api import listeners, tls
from muster.server.api.app import create_app
from muster.server.garbage import Freezer
from muster.server.log import log_to_standard_error
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.policy_source import read_policy
from muster.server.service import Service
from muster.server.state_folder import occupy, write_private
from muster.server.store.database import Database, StoreDamaged, StoreUnavailable, locate
from muster.server.store.journal import RETRY_SECONDS

log = logging.getLogger(__name__)

Assemble = Callable[[Host], AbstractAsyncContextManager[tuple[Driver, Lease | None]]]

LAST_WRITE_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    state: Path
    policy: Path | None = None
    database: str | None = None
    listen: str | None = None
    socket: Path | None = None
    tls: tuple[Path, Path] | None = None  # The certificate and its key.
    replica: bool = False  # If so it serves the webhook meanwhile, so it waits for its database.
    local: bool = True  # Whether it serves this machine, and so is the one that clients here find.


def serve(settings: Settings, assemble: Assemble) -> None:
    """Run until SIGTERM or SIGINT. Jobs carry on afterwards."""
    log_to_standard_error()
    descriptors.raise_limit()
    policy = read_policy(settings.policy)
    url = locate(settings.state, settings.database)
    with ExitStack() as stack:
        stack.enter_context(occupy(settings.state, runs_commands=settings.local))
        tcp = stack.enter_context(listeners.bind_tcp(settings.listen)) if settings.listen else None
        shared = settings.local and os.geteuid() == 0
        unix = stack.enter_context(listeners.unix_sockets(settings.state, settings.socket, shared))
        try:
            database = Database(url)
            stack.callback(database.close)
            if not settings.replica:
                _check_version(database)
            service = Service(Engine(policy, database), settings.state, settings.policy)
            certificate = _certificate(settings, tcp)
        except OSError as error:
            raise MusterError(f"Cannot write in {settings.state}: {error.strerror}.") from None
        where = {"url": _url(tcp, certificate), "socket": unix[0].getsockname(), "pid": os.getpid()}
        places = filter(None, [where["url"], f"unix:{where['socket']}"])
        ready_file = settings.state / "server.json"

        async def run() -> None:
            app = create_app(service)
            gc.freeze()  # Or every collection would walk all the imported libraries.
            gc.callbacks.append(Freezer())
            gc.enable()
            async with assemble(service.engine) as (driver, lease), _tasks() as start:
                start(listeners.listen(app, unix))
                if tcp:
                    start(listeners.listen(app, [tcp], certificate))
                if certificate:
                    start(certificate.keep_fresh())
                start(service.policies.watch())
                async with lead(service, driver, lease):
                    stack.enter_context(_signpost(ready_file, json.dumps(where)))
                    log.info("Ready on %s.", " and ".join(places))
                    await asyncio.Future()

        ready_file.unlink(missing_ok=True)
        if settings.local:
            stack.enter_context(_own_server(where["socket"]))
        asyncio.run(_until_signalled(run(), on_hangup=service.policies.reload))


@asynccontextmanager
async def lead(service: Service, driver: Driver, lease: Lease | None = None) -> AsyncIterator[None]:
    """Wait for the lease, then run the driver and decide for as long as the context lasts."""
    engine = service.engine
    if lease:
        log.info("Standing by for the lease.")
        service.standing_by = True
        async with _tasks() as start:
            start(service.policies.follow_leader())
            await _reachable(service.database)
            await lease.acquire()
        service.standing_by = False
    async with _tasks() as start:
        if lease:
            start(lease.keep())
        await engine.load(driver, service.state)
        start(engine.journal.run(may_drop=driver.keeps_jobs))
        await service.load()
        await engine.start()
        try:
            async with _tasks() as work:
                for task in engine.run(), driver.run(), *service.chores():
                    work(task)
                yield
        finally:
            engine.running = False
            engine.remember()
            with suppress(MusterError, TimeoutError):
                await asyncio.wait_for(engine.journal.committed(), LAST_WRITE_SECONDS)


def _check_version(database: Database) -> None:
    with suppress(StoreDamaged):  # That is judged by the server that comes to lead.
        database.check_version()


async def _reachable(database: Database) -> None:
    for attempt in itertools.count():
        try:
            await asyncio.to_thread(_check_version, database)
            return
        except StoreUnavailable as error:
            if attempt == 0:
                log.error("%s Waiting for it.", error)
            await asyncio.sleep(RETRY_SECONDS)


@asynccontextmanager
async def _tasks() -> AsyncIterator[Callable[[Coroutine[Any, Any, None]], None]]:
    """Run tasks for as long as the context lasts, and end it with the first that fails."""
    started: list[asyncio.Task[None]] = []
    try:
        async with asyncio.TaskGroup() as group:
            yield lambda work: started.append(group.create_task(work))
            for task in started:
                task.cancel()
    except BaseExceptionGroup as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


async def _until_signalled(work: Coroutine[Any, Any, None], on_hangup: Callable[[], None]) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    loop.add_signal_handler(signal.SIGINT, task.cancel)
    loop.add_signal_handler(signal.SIGHUP, on_hangup)
    with suppress(asyncio.CancelledError):
        await task
    log.info("Stopped. Running jobs carry on, and the next server adopts them.")


def _certificate(settings: Settings, tcp: socket.socket | None) -> tls.ServerCertificate | None:
    if settings.tls:
        return tls.ServerCertificate(*settings.tls)
    if tcp is None or listeners.on_loopback(tcp):
        return None
    return tls.own_certificate(
        settings.state, (settings.listen or "").rpartition(":")[0].strip("[]")
    )


def _url(tcp: socket.socket | None, certificate: tls.ServerCertificate | None) -> str | None:
    if tcp is None:
        return None
    host, port = tcp.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http{'s' if certificate else ''}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def _own_server(address: str) -> Iterator[None]:
    """Be the server that this user's commands find, and then hand back to one that still runs."""
    pointer, earlier = Path(addresses.own_pointer()), ""
    with suppress(OSError, ValueError):
        earlier = pointer.read_text()
    try:
        with _signpost(pointer, address):
            yield
    finally:
        if earlier.strip() not in ("", address):
            with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                probe.connect(earlier.strip())
                if not pointer.exists():
                    write_private(pointer, earlier)


@contextmanager
def _signpost(path: Path, text: str) -> Iterator[None]:
    """Leave a file that tells clients where the server is, and take it away unless replaced."""
    try:
        path.parent.mkdir(mode=0o711, parents=True, exist_ok=True)
        write_private(path, text + "\n")
    except OSError as error:
        log.warning("Cannot write %s: %s. Clients need --server.", path, error.strerror)
    try:
        yield
    finally:
        with suppress(OSError):
            if path.read_text() == text + "\n":
                path.unlink()
