"""Writes behind the engine: changes gather in memory and are committed in order, in batches."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
from msgspec.structs import replace

from muster.errors import MusterError
from muster.server.store import mark, tables
from muster.server.store.database import Database, Row, StoreUnavailable, upsert
from muster.server.store.mark import Mark

log = logging.getLogger(__name__)

T = TypeVar("T")

GATHER_SECONDS = 1.0
RETRY_SECONDS = 0.5
MAX_WAITING_ROWS = 200_000

_HOLD = tables.writer.update().values(id=1)


class Superseded(MusterError):
    """Another server writes to the database now."""


class _Batch:
    def __init__(self) -> None:
        self.added: defaultdict[sa.Table, list[Row]] = defaultdict(list)
        self.put: defaultdict[sa.Table, dict[Hashable, Callable[[], Row]]] = defaultdict(dict)
        self.statements: list[sa.Executable] = []
        self.callbacks: list[Callable[[], None]] = []

    def __len__(self) -> int:
        groups = (*self.added.values(), *self.put.values(), self.statements, self.callbacks)
        return sum(map(len, groups))


class Journal:
    _state: Path

    def __init__(self, database: Database) -> None:
        self.database = database
        self.mark = Mark()  # As of this server's latest commit.
        self.dropped_rows = 0
        self._error: str | None = None
        self._number = 0
        self._next = _Batch()
        self._writing = False
        self._may_drop = False
        self._wanted = asyncio.Event()
        self._waiters: set[asyncio.Future[None]] = set()

    @property
    def error(self) -> str | None:
        """Why the database cannot be written, while that is so."""
        return self.database.damage or self._error

    def add(self, table: sa.Table, row: Row) -> None:
        self._next.added[table].append(row)

    def put(self, table: sa.Table, key: Hashable, row: Callable[[], Row]) -> None:
        """Insert or replace a row. It is built once for each batch, however often it changed."""
        self._next.put[table][key] = row

    def keep(self, name: str, value: object) -> None:
        self.put(tables.kept, name, lambda: {"name": name, "value": value})

    def execute(self, statement: sa.Executable) -> None:
        self._next.statements.append(statement)

    def then(self, callback: Callable[[], None]) -> None:
        """Commit what has gathered without delay, and call back once it is safe."""
        self._next.callbacks.append(callback)
        self._wanted.set()

    async def committed(self) -> None:
        """Wait until all changes so far are safe. If this raises, they are still being tried."""
        if self.error:
            raise StoreUnavailable(self.error)
        if not self._writing and not self._next:
            return
        waiter = asyncio.get_running_loop().create_future()
        self.then(lambda: None if waiter.done() else waiter.set_result(None))
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)

    async def take_over(self, state: Path) -> None:
        """Become the only writer: the database then refuses any earlier server's batches."""
        await self.database.write(_cut_off_other_writers)
        await asyncio.to_thread(self.database.upgrade)
        self._state, earlier = state, Mark.read(state)

        def sign(connection: sa.Connection) -> Mark:
            # A database that is accepted in another's place carries on from that one's mark.
            found = Mark.of(connection)
            name = found.database or earlier.database or secrets.token_hex(8)
            writer, batch = f"{name}.{secrets.token_hex(8)}", max(found.batch, earlier.batch) + 1
            upsert(connection, tables.writer, [{"id": 1, "server": writer, "batch": batch}])
            return Mark(writer, batch, found.job, max(found.submission, earlier.submission))

        self.mark = await self.database.write(sign)
        self._number = self.mark.batch
        self.mark.write(state, create=True)

    async def write(self, change: Callable[[sa.Connection], T]) -> T:
        """Commit a change by itself, now or never, if this server is still the writer."""

        def fenced(connection: sa.Connection) -> tuple[T, Mark]:
            self._check_writer(connection)
            return change(connection), Mark.of(connection)

        result, reached = await self.database.write(fenced)
        self._advance(reached)
        return result

    async def run(self, may_drop: bool) -> None:
        """Commit until cancelled. `may_drop` says that history may be lost rather than memory."""
        self._may_drop = may_drop
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(GATHER_SECONDS):
                        await self._wanted.wait()
                self._wanted.clear()
                if self._next:
                    await self._commit_next()
                else:
                    await self._attempt(partial(self._check_writer, hold=False))
        finally:
            self._fail("The server is stopping.")

    async def _commit_next(self) -> None:
        batch, self._next = self._next, _Batch()
        self._number += 1
        put = {table: [row() for row in rows.values()] for table, rows in batch.put.items()}
        self._writing = True
        while not await self._attempt(partial(self._write, self._number, batch, put)):
            if self._may_drop and len(self._next) > MAX_WAITING_ROWS:
                self._drop(len(self._next), "the database has been away for too long")
                self._next = _Batch()
            await asyncio.sleep(RETRY_SECONDS)
        self._writing = False
        for callback in batch.callbacks:
            callback()

    async def _attempt(self, write: Callable[[sa.Connection], Mark]) -> bool:
        try:
            self._advance(await self.database.write(write))
        except StoreUnavailable as error:
            if self.database.damage and self._error != str(error):
                log.error("%s", error)
            elif not self.error:
                log.error("%s Changes wait in memory until it is back.", error)
            self._fail(str(error))
            return False
        except (sa.exc.StatementError, OverflowError) as error:
            if not self._may_drop:
                raise
            self._drop(1, f"the database refused a batch: {error}")
        if self._error:
            log.info("The database can be written again.")
            self._error = None
        return True

    def _advance(self, reached: Mark) -> None:
        reached = replace(reached, submission=max(reached.submission, self.mark.submission))
        if reached != self.mark:
            self.mark = reached
            reached.write(self._state)

    def _fail(self, error: str) -> None:
        self._error = error
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(StoreUnavailable(error))

    def _drop(self, rows: int, why: str) -> None:
        self.dropped_rows += rows
        log.error("Some history is lost, because %s. Jobs are not affected.", why)

    def _check_writer(self, connection: sa.Connection, hold: bool = True) -> Mark:
        """See that the database is as this server left it, and hold the right to write to it."""
        if hold:
            connection.execute(_HOLD)
        known, found = self.mark, Mark.of(connection)
        if found.writer != mark.RESTORED and (lost := found.lacks(known)):
            if not hold:  # It may be a standby that is catching up, which refuses to be written.
                return self._check_writer(connection)
            if not (self._may_drop and found.database == known.database):
                raise self.database.damaged(lost)
            self.database.went_back = True
        if found.writer != known.writer:
            raise Superseded("Another server has taken over this database, so this one stops.")
        return found

    def _write(
        self, number: int, batch: _Batch, put: dict[sa.Table, list[Row]], connection: sa.Connection
    ) -> Mark:
        if (found := self._check_writer(connection)).batch == number:
            return found  # An earlier attempt was committed, and only its answer was lost.
        for table, rows in put.items():
            upsert(connection, table, rows)
        for table, rows in batch.added.items():
            connection.execute(table.insert(), rows)
        for statement in batch.statements:
            connection.execute(statement)
        connection.execute(tables.writer.update().values(batch=number))
        return Mark.of(connection)


def _cut_off_other_writers(connection: sa.Connection) -> None:
    """A leader that froze in mid-transaction would hold its locks for ever."""
    if connection.dialect.name == "postgresql":
        sessions = sa.text(
            "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) "
            "WHERE datname = current_database() AND usename = session_user "
            "AND relation = to_regclass(:table) AND mode = 'RowExclusiveLock'"
        )
        connection.execute(sessions, {"table": tables.writer.name})
