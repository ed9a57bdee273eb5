"""Reads of the database whose cost grows with the history. They see all that was done before."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from muster.errors import MusterError
from muster.server.reading import workers
from muster.server.reading.turns import Turns
from muster.server.store.columns import Json
from muster.server.store.database import Database, Row, StoreDamaged, rows_of
from muster.server.store.journal import Journal

T = TypeVar("T")

ROWS_AT_ONCE = 100  # A thread that decodes them keeps the interpreter from the loop meanwhile.


def batches(items: list[T], size: int = ROWS_AT_ONCE) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Queries:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._database = journal, journal.database
        # One of the database's three threads stays free for what a submission looks up.
        self._threads, self._workers = Turns(2), Turns(2)

    async def read(self, query: Callable[[sa.Connection], T]) -> T:
        """For a query that the database works hard at, and that gives few rows or narrow ones."""
        await self._journal.committed()
        return await self.fetch(query)

    async def rows(self, statement: sa.Executable) -> list[Row]:
        return await self.read(lambda connection: rows_of(connection, statement))

    async def fetch(self, query: Callable[[sa.Connection], T]) -> T:
        """For what needs no commit first, such as a batch of the rows that a query has found."""
        async with self._threads.take():
            return await self._database.read(query)

    async def survey(self, query: Callable[[sa.Connection], T]) -> T:
        """For one that goes through many rows in Python, which no thread could do unnoticed."""
        await self.read(lambda connection: None)  # Which refuses if the database is unusable.
        answer, misreads = await self.apart(partial(_survey, self._database.url, query))
        Json.misreads += misreads  # So the server learns of damage as if it had met that itself.
        if isinstance(answer, StoreDamaged):
            raise self._database.damaged(str(answer).partition(": ")[2].removesuffix("."))
        if isinstance(answer, MusterError):
            raise answer
        return answer

    async def apart(self, work: Callable[[], T]) -> T:
        """Work something out in another process. `work` and its result are pickled."""
        async with self._workers.take():
            return await workers.run(work)


def _survey(url: sa.URL, query: Callable[[sa.Connection], T]) -> tuple[T | MusterError, int]:
    Json.misreads = 0
    try:
        with closing(Database(url)) as database, database.transaction(snapshot=True) as connection:
            return query(connection.execution_options(yield_per=1000)), Json.misreads
    except MusterError as refusal:
        return refusal, Json.misreads
