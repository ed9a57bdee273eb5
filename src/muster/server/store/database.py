"""Opens SQLite or PostgreSQL, brings the schema up to date, and runs queries off the event loop."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from muster.errors import InvalidInput, MusterError
from muster.server.errors import Unavailable
from muster.server.store import migrations, tables
from muster.server.store.files import Files

T = TypeVar("T")
Row = dict[str, Any]

FILE_NAME = "muster.db"

_SQLITE_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_POSTGRES_DAMAGE = ("42P01", "XX001", "XX002")  # No such table; corrupt data; a corrupt index.


class StoreUnavailable(Unavailable):
    """The database is down, or its disk is full. The same work may succeed later."""


class StoreDamaged(StoreUnavailable):
    """The database is corrupt, or is no longer what it was. Waiting will not mend that."""


class Database:
    def __init__(self, url: sa.URL) -> None:
        self.url = url
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.engine = _sqlite(url) if self.is_sqlite else _postgres(url)
        # One writing thread keeps writes in order, and SQLite from waiting on its own lock.
        self._writer = ThreadPoolExecutor(1, "store-write")
        self._readers = ThreadPoolExecutor(3, "store-read")
        self.damage = ""  # Once a guarded database has any, it is neither read nor written.
        self.went_back = False  # Whether it has lost commits that the server can do without.
        self._guarded = False
        self._files, self._folder = Files(), Files()
        self._anchor: sa.Connection | None = None

    def __str__(self) -> str:
        if self.is_sqlite:
            return str(self.url.database)
        return self.url.set(drivername="postgresql", query={}).render_as_string()

    @contextmanager
    def transaction(self, snapshot: bool = False) -> Iterator[sa.Connection]:
        """With `snapshot`, every query sees the same moment, as it always does on SQLite."""
        if self.damage:
            raise StoreDamaged(self.damage)
        if lost := self._files.lost() or self._folder.lost():
            raise self.damaged(lost)
        engine = self.engine
        if snapshot and not self.is_sqlite:
            engine = engine.execution_options(isolation_level="REPEATABLE READ")
        try:
            with engine.begin() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise  # Our own mistake, which waiting will not mend.
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0]
            if _is_damage(error.orig):
                raise self.damaged(cause) from error
            raise StoreUnavailable(f"The database cannot be used: {cause}.") from error

    def damaged(self, cause: str) -> StoreDamaged:
        """Return the error to raise."""
        if not self._guarded:
            return StoreDamaged(f"The database is damaged: {cause}.")
        self.damage = self.damage or (
            f"The database is damaged: {cause}. Running jobs are left alone. An administrator "
            "should stop the server, and start it again or use `muster restore`."
        )
        return StoreDamaged(self.damage)

    def guard(self, *others: Path) -> None:
        """From now on, stop at the first damage, of which the loss of these files is a kind."""
        self._guarded, self._folder = True, Files([str(path) for path in others])
        if self.is_sqlite:
            self._anchor = self.engine.connect()  # SQLite deletes its log with the last one.
            self._anchor.exec_driver_sql("PRAGMA schema_version").all()
            self._anchor.rollback()
            self._files = Files([str(self), f"{self}-wal"])

    def check_pages(self) -> None:
        """Read the whole of a SQLite file, from the disk and not from its cache."""
        if self.is_sqlite:
            with self.transaction() as connection:
                connection.exec_driver_sql("PRAGMA shrink_memory")
                found = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
            if found != "ok":
                raise self.damaged(f"it has a corrupt page ({found.splitlines()[-1]})")

    def check_whole(self) -> str | None:
        """As `check_version`, for a database that has all its pages and tables."""
        if revision := self.check_version():
            self.check_pages()
        if revision == migrations.REVISIONS[-1]:
            with self.transaction() as connection:
                there = sa.inspect(connection).get_table_names()
            if missing := [name for name in tables.metadata.tables if name not in there]:
                raise self.damaged(f"it has lost its table {missing[0]}")
        return revision

    def set_aside(self) -> str:
        """Leave an empty database in this one's place, and return where this one has gone."""
        name = time.strftime("damaged_%Y%m%d_%H%M%S")
        if self.is_sqlite:
            self.engine.dispose()
            for suffix in "", "-wal", "-shm", "-journal":
                with suppress(FileNotFoundError):
                    os.rename(f"{self}{suffix}", f"{self}.{name}{suffix}")
            return f"{self}.{name}"
        with self.transaction() as connection:
            connection.execute(sa.schema.CreateSchema(name))
            for table in *tables.metadata.tables, migrations.VERSION.name:
                connection.exec_driver_sql(f'ALTER TABLE IF EXISTS "{table}" SET SCHEMA {name}')
        return f"the schema {name}"

    def check_version(self) -> str | None:
        """Return the schema's revision, or refuse one that is unknown, without writing."""
        if self.is_sqlite and not _size(str(self)):
            # SQLite would delete the log, from which an expert could still save something.
            if _size(f"{self}-wal"):
                raise self.damaged("only its write-ahead log is left")
            return None
        try:
            with self.transaction() as connection:
                return migrations.revision_of(connection)
        except migrations.Unversioned:
            raise self.damaged("it has lost its version") from None
        except StoreDamaged:
            raise
        except MusterError as error:
            raise type(error)(f"{self}: {error}") from None

    def upgrade(self) -> None:
        with self.transaction() as connection:
            migrations.upgrade(connection)
        if self.is_sqlite:
            raw = self.engine.raw_connection()
            raw.cursor().execute("PRAGMA journal_mode = WAL")  # So that readers block nobody.
            raw.close()

    async def read(self, query: Callable[[sa.Connection], T]) -> T:
        return await asyncio.wrap_future(self._readers.submit(self._run, query))

    async def rows(self, statement: sa.Executable) -> list[Row]:
        return await self.read(lambda connection: rows_of(connection, statement))

    async def write(self, change: Callable[[sa.Connection], T]) -> T:
        """Commit a transaction, which goes ahead even if the caller is cancelled."""
        work = asyncio.wrap_future(self._writer.submit(self._change, change))
        # Or asyncio logs a traceback for a failure that a cancelled caller no longer waits for.
        work.add_done_callback(asyncio.Future.exception)
        return await asyncio.shield(work)

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown(cancel_futures=True)
        if self._anchor:
            self._anchor.close()
        self.engine.dispose()

    def _change(self, work: Callable[[sa.Connection], T]) -> T:
        if self._files.changed():  # By another program, which need not have been SQLite.
            self.check_pages()
        try:
            return self._run(work)
        finally:
            self._files.changed()

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        with self.transaction() as connection:
            return work(connection)


def locate(state: Path, address: str | None) -> sa.URL:
    """Return where the database is: at `--database`, or else in the state folder."""
    if not address:
        return sa.URL.create("sqlite", database=str(state / FILE_NAME))
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise InvalidInput(
            "--database must look like postgresql://USER:PASSWORD@HOST:PORT/NAME. "
            "Leave it out to use SQLite in the state folder."
        )
    return url.set(drivername="postgresql+psycopg")


def rows_of(connection: sa.Connection, statement: sa.Executable) -> list[Row]:
    result = connection.execute(statement)
    names = [str(name) for name in result.keys()]  # noqa: SIM118
    return [dict(zip(names, row, strict=True)) for row in result]


def upsert(connection: sa.Connection, table: sa.Table, rows: Sequence[Row]) -> None:
    if connection.dialect.name == "sqlite":
        connection.execute(table.insert().prefix_with("OR REPLACE"), rows)
        return
    from sqlalchemy.dialects.postgresql import insert

    statement = insert(table)
    values = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key}
    connection.execute(statement.on_conflict_do_update(table.primary_key, set_=values), rows)


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _is_damage(error: BaseException | None) -> bool:
    if isinstance(error, sqlite3.Error):
        name = getattr(error, "sqlite_errorname", "")
        return name.startswith(_SQLITE_DAMAGE) or str(error).startswith("no such table")
    return getattr(error, "sqlstate", None) in _POSTGRES_DAMAGE


def _sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 10}, hide_parameters=True)

    @sa.event.listens_for(engine, "do_connect")
    def create(*_: object) -> None:
        # It holds submitters' environments. SQLite gives its side files the same mode.
        with suppress(OSError):  # It exists, or SQLite will say what is wrong.
            os.close(os.open(str(url.database), os.O_CREAT | os.O_EXCL, 0o600))

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # The module would begin no transaction for DDL or reads.
        # A damaged byte then shows in its own cell, where it would have failed the whole query.
        connection.text_factory = methodcaller("decode", "utf-8", "replace")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA journal_size_limit = 16777216")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def _postgres(url: sa.URL) -> sa.Engine:
    patience = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 20_000}
    try:
        engine = sa.create_engine(
            url,
            pool_pre_ping=True,
            hide_parameters=True,
            connect_args={name: value for name, value in patience.items() if name not in url.query},
        )
    except ImportError:
        raise MusterError("PostgreSQL needs a driver: pip install 'gpu-muster[postgres]'") from None
    return engine
