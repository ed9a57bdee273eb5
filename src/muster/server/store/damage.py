"""Finds what is damaged in the store, at a start and afterwards, and names it to operators."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from muster.driver import Driver
from muster.errors import MusterError
from muster.server.store import mark, tables
from muster.server.store.columns import Damaged, Json
from muster.server.store.database import Database, StoreDamaged, StoreUnavailable

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
PAGES_EVERY_SECONDS = 3600
REST = 100  # Times as long as a search for damaged cells took.
MOST_NAMED = 20  # In the status. The log has all.

_WAYS_OUT = (
    "The server has not started, since jobs would be lost or run twice. Put the right database "
    "back, or run `muster restore FILE` with a backup. To start afresh with no jobs, run `muster "
    "restore --empty`. Both take this server's --state and --database."
)
_MAY_BE_LOST = (
    "The cluster's jobs are not affected, but history, tokens, quota requests, bookings and pauses "
    "may be lost."
)


class Damage:
    def __init__(self, database: Database) -> None:
        self.found: dict[str, str] = {}  # A sentence for each thing that is damaged.
        self._database = database
        self._misreads = Json.misreads

    def examine(self, state: Path, driver: Driver) -> None:
        """Refuse a database that has lost anything, unless the driver's world has the jobs."""
        database, sound = self._database, False
        try:
            database.check_whole()
            sound = True
            if lost := mark.loss(database, state, driver.highest_id()):
                raise database.damaged(lost)
        except StoreDamaged as error:
            if not driver.keeps_jobs:
                raise MusterError(f"{database}: {error} {_WAYS_OUT}") from None
            moved = "" if sound else f" It has been moved to {database.set_aside()}."
            way_back = "`muster restore` brings back a backup."
            self.note("database", f"{error}{moved} {_MAY_BE_LOST} {way_back}")

    def note(self, subject: str, sentence: str) -> None:
        if subject not in self.found:
            self.found[subject] = sentence
            log.error("%s", sentence)

    def note_row(self, table: sa.Table, key: object, consequence: str, column: str = "") -> None:
        what = f"The {column} of row" if column else "Row"
        sentence = f"{what} {key} in the database's table {table.name} is damaged. {consequence}"
        self.note(f"{table.name} {key}", sentence)

    def notes(self) -> list[str]:
        notes = list(self.found.values())
        if (more := len(notes) - MOST_NAMED) > 0:
            notes[MOST_NAMED:] = [f"The server's log names {more:,} more that are damaged."]
        return notes

    async def run(self) -> None:
        """Read all pages now and then. Once a query has met a damaged cell, find all of those."""
        checked = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._database.went_back:
                cause = "The database has lost its latest changes, as it may in a failover."
                self.note("went back", f"{cause} {_MAY_BE_LOST}")
            with suppress(StoreUnavailable):  # The journal reports that.
                if (began := time.monotonic()) > checked + PAGES_EVERY_SECONDS:
                    checked = began
                    await asyncio.to_thread(self._database.check_pages)
                elif Json.misreads != self._misreads:
                    cost, cells = await self._database.read(_damaged_cells)
                    self._misreads = Json.misreads
                    for table, key, column in cells:
                        self.note_row(table, key, "Answers leave it out.", column)
                    await asyncio.sleep(REST * cost)


def flaws(table: sa.Table, row: Mapping[Any, Any]) -> list[str]:
    """Name the damaged cells of a whole row. SQLite keeps text even in a column of numbers."""
    return [name for name, wrong in _wrong_types(table) if isinstance(row[name], wrong)]


@cache
def _wrong_types(table: sa.Table) -> list[tuple[str, tuple[type, ...]]]:
    def wrong(kind: Any) -> tuple[type, ...]:
        if isinstance(kind, Json):
            return (Damaged,)
        return (str, bytes) if isinstance(kind, sa.Integer | sa.Float) else (bytes,)

    return [(column.name, wrong(column.type)) for column in table.c]


def _damaged_cells(connection: sa.Connection) -> tuple[float, list[tuple[sa.Table, str, str]]]:
    """Return the CPU time that it took, and each one's table, key and column."""
    began, found = time.thread_time(), []
    for table in tables.metadata.sorted_tables:
        for column in (column for column in table.c if isinstance(column.type, Json)):
            query = sa.select(column, *table.primary_key).execution_options(yield_per=100)
            for cell, *key in connection.execute(query):
                if isinstance(cell, Damaged):
                    found.append((table, "/".join(map(str, key)), column.name))
    return time.thread_time() - began, found
