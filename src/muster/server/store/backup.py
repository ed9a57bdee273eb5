"""Backups. Each is one SQLite file, whichever database it came from or goes back to."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from muster.errors import InvalidInput, MusterError
from muster.server.store import mark, migrations, tables
from muster.server.store.columns import Damaged
from muster.server.store.database import Database, StoreDamaged, StoreUnavailable, rows_of, upsert

ROWS_AT_ONCE = 2_000


def back_up(source: Database, target: Path) -> int:
    """Copy the database as it is at one moment, and return how many jobs it holds."""
    if source.check_whole() is None:  # Or damage would take the place of the last good backup.
        raise MusterError(f"{source} is empty: no server has used it yet.")
    if target.exists() and not _replaceable(target):
        raise InvalidInput(f"{target} exists and is not an earlier backup. Name another file.")
    with _draft(target) as copy:
        if source.is_sqlite:
            _copy_file(source, copy)
        else:
            copy.upgrade()
            with source.transaction(snapshot=True) as reading, copy.transaction() as writing:
                if migrations.revision_of(reading) != migrations.REVISIONS[-1]:
                    raise MusterError(f"{source} was not written by this version's server.")
                _copy_tables(reading, writing)
        with copy.transaction() as connection:
            jobs = connection.scalar(sa.select(sa.func.count()).select_from(tables.jobs))
        _leave_as_one_file(copy)
        os.chmod(str(copy), 0o600)
        os.replace(str(copy), target)
    return jobs or 0


def restore(
    backup: Path | None,
    target: Database,
    scratch: Path,
    replace: bool,
    say: Callable[[str], None] = print,
) -> int:
    """Fill or empty the database in one transaction. Return how many jobs could now run again."""
    with _draft(scratch / "restoring") as copy:
        if backup:
            shutil.copyfile(backup, str(copy))
            _check_whole(copy, backup)
        copy.upgrade()
        try:
            target.check_whole()
        except StoreDamaged as error:
            say(f"{error} It has been moved to {target.set_aside()}.")
        target.upgrade()
        with copy.transaction() as reading, target.transaction() as writing:
            for table in () if replace else (tables.jobs, tables.quota_requests, tables.tokens):
                if writing.scalar(sa.select(table.c.id).limit(1)) is not None:
                    what = table.name.replace("_", " ")
                    raise MusterError(f"{target} holds {what}. Add --replace to throw them away.")
            for table in tables.metadata.sorted_tables:
                writing.execute(table.delete())
            _copy_tables(reading, writing)
            # So that a server that still runs can write no more, and the next one accepts it.
            upsert(writing, tables.writer, [{"id": 1, "server": mark.RESTORED, "batch": 0}])
            return _hold_unended_jobs(writing)


def _replaceable(target: Path) -> bool:
    if not target.is_file():
        return False
    with target.open("rb") as file:
        header = file.read(19)
    # A server's own database has a 2 there, for write-ahead logging.
    return not header or (header.startswith(b"SQLite format 3\0") and header.endswith(b"\1"))


@contextmanager
def _draft(beside: Path) -> Iterator[Database]:
    with tempfile.TemporaryDirectory(dir=beside.parent, prefix=f".{beside.name}.") as folder:
        url = sa.URL.create("sqlite", database=os.path.join(folder, "copy.db"))
        with closing(Database(url)) as database:
            yield database


def _copy_file(source: Database, copy: Database) -> None:
    try:
        with (
            closing(sqlite3.connect(str(source))) as old,
            closing(sqlite3.connect(str(copy))) as new,
        ):
            old.backup(new)
    except sqlite3.Error as error:
        raise StoreUnavailable(f"The backup failed: {error}.") from None


def _leave_as_one_file(copy: Database) -> None:
    copy.engine.dispose()
    with closing(sqlite3.connect(str(copy))) as connection:
        connection.execute("PRAGMA journal_mode = DELETE")


def _check_whole(copy: Database, backup: Path) -> None:
    with suppress(StoreUnavailable):
        if copy.check_whole():
            return
    raise InvalidInput(f"{backup} is damaged, or was not made by `muster backup`.")


def _copy_tables(reading: sa.Connection, writing: sa.Connection) -> None:
    for table in tables.metadata.sorted_tables:
        rows = reading.execute(table.select().execution_options(yield_per=ROWS_AT_ONCE))
        for some in rows.mappings().partitions():
            writing.execute(table.insert(), [dict(row) for row in some])
        counter = table.autoincrement_column
        if counter is not None and writing.dialect.name == "postgresql":
            sequence = sa.func.pg_get_serial_sequence(table.name, counter.name)
            writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(counter))))


def _hold_unended_jobs(connection: sa.Connection) -> int:
    """They may have run since the backup, so nothing starts until an operator has looked."""
    jobs, kept = tables.jobs, tables.kept
    own = sa.select(tables.submissions.c.id).where(tables.submissions.c.uid != tables.NO_ACCOUNT)
    unended = jobs.c.ended.is_(None) & jobs.c.submission.in_(own)
    count = connection.scalar(sa.select(sa.func.count()).where(unended)) or 0
    for job in rows_of(connection, jobs.select().where(unended, jobs.c.state != "queued")):
        if not isinstance(facts := job["facts"], Damaged):
            upsert(connection, jobs, [job | {"facts": facts | {"restored_run": job["runs"]}}])
    if count:
        pauses = connection.scalar(sa.select(kept.c.value).where(kept.c.name == "paused")) or []
        by_team = {"": {"team": "", "preemption": False}}
        with suppress(TypeError, KeyError):  # It is damaged, which has the server pause everything.
            by_team |= {pause["team"]: pause for pause in pauses}
            by_team[""] = by_team[""] | {"admission": True}
            upsert(connection, kept, [{"name": "paused", "value": list(by_team.values())}])
    return count
