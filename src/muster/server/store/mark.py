"""The state folder's note of how far its database has come, by which a loss is told from a start.

It is written after each commit and never synced, so it may be behind the database, but not ahead.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
import sqlalchemy as sa

from muster.server.store import tables
from muster.server.store.database import Database

log = logging.getLogger(__name__)

FILE_NAME = "database.mark"
RESTORED = "restored"
"""Stands for the writer in a database that an operator has restored, which need match no mark."""

_BYTES = 256
_PROGRESS = sa.select(
    sa.select(tables.writer.c.server).scalar_subquery(),
    sa.select(tables.writer.c.batch).scalar_subquery(),
    sa.select(sa.func.max(tables.jobs.c.number)).scalar_subquery(),
    sa.select(sa.func.max(tables.submissions.c.id)).scalar_subquery(),
)
_EMPTY = "it is missing or empty, though a server has used this state folder before"
_BEHIND = (
    "it has lost its latest changes. To go on with what is left, make a backup of it with "
    "`muster backup`, and restore that"
)


class Mark(msgspec.Struct, frozen=True):
    writer: str = ""  # The database's own name, a dot, and that of the server that writes to it.
    batch: int = 0
    job: int = 0  # The newest one's number.
    submission: int = 0  # The highest id that has been given out.

    @classmethod
    def of(cls, connection: sa.Connection) -> "Mark":
        writer, *counts = connection.execute(_PROGRESS).one()
        return cls(writer or "", *(count or 0 for count in counts))

    @classmethod
    def read(cls, state: Path) -> "Mark":
        try:
            return msgspec.json.decode((state / FILE_NAME).read_bytes(), type=cls)
        except FileNotFoundError:
            pass
        except (ValueError, msgspec.DecodeError):
            log.warning("%s is damaged, and will be written anew.", state / FILE_NAME)
        return cls()

    def write(self, state: Path, create: bool = False) -> None:
        """Overwrite in place, which needs no new block."""
        with suppress(OSError):
            file = os.open(state / FILE_NAME, os.O_WRONLY | os.O_CREAT * create, 0o600)
            try:
                os.write(file, msgspec.json.encode(self).ljust(_BYTES))
                if create:
                    os.truncate(file, _BYTES)
            finally:
                os.close(file)

    @property
    def database(self) -> str:
        return self.writer.rpartition(".")[0]

    def lacks(self, earlier: "Mark") -> str:
        """Say how this fails to follow from an earlier mark, if it does."""
        if not self.writer:
            return _EMPTY
        if self.database != earlier.database:
            return "it is not the one that this state folder's server has been using"
        # Only a batch may delete the newest job, that of a submission which was refused.
        return _BEHIND if (self.batch, self.job) < (earlier.batch, earlier.job) else ""


def loss(database: Database, state: Path, highest_id: int) -> str:
    """Say what a sound database has lost since the folder's last server, which gave that id."""
    found, used = Mark(), False
    if database.check_version():
        with database.transaction() as connection:
            found = Mark.of(connection)
            used = connection.scalar(sa.select(tables.policies.c.id).limit(1)) is not None
    if found.writer == RESTORED:
        return ""
    mark = Mark.read(state)
    # The first release gives its database no name. If it has taken newer jobs, it was gone back to.
    if mark.writer and (found.database or found.submission <= mark.submission):
        return found.lacks(mark)
    # The first release left no mark, but its jobs left their traces. Its restore left no writer.
    if not used:
        return _EMPTY if (state / "runs").is_dir() else ""
    return _BEHIND if found.writer and found.submission < highest_id else ""
