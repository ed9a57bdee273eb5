"""Versions of the schema. Each file in `versions/` is named for its revision, and never changes."""

from pathlib import Path

import sqlalchemy as sa

from muster.errors import MusterError
from muster.server.store import tables

FOLDER = Path(__file__).parent
REVISIONS = sorted(path.name[:4] for path in FOLDER.glob("versions/[0-9]*.py"))

VERSION = sa.Table(
    "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


class Unversioned(MusterError):
    """Muster's tables are there, and nothing says of which version they are."""


def revision_of(connection: sa.Connection) -> str | None:
    """Return the database's revision, or None if it is empty."""
    existing = set(sa.inspect(connection).get_table_names())
    versioned = VERSION.name in existing
    revision: str | None = connection.scalar(VERSION.select()) if versioned else None
    if revision is None:
        if existing >= {tables.kept.name, tables.stories.name}:
            raise Unversioned("This database has lost its version.")
        if versioned or existing & set(tables.metadata.tables):
            raise MusterError("This database is not Muster's. Give Muster an empty one.")
        return None
    if revision not in REVISIONS:
        raise MusterError(
            f"This database was written by a newer version of Muster (schema {revision}; this "
            f"version knows up to {REVISIONS[-1]}), and has been left untouched. "
            "Upgrade Muster, or restore a backup made before the upgrade."
        )
    return revision


def upgrade(connection: sa.Connection) -> None:
    revision = revision_of(connection)
    if revision is None:
        # Much quicker than loading Alembic, and a test holds the two to the same result.
        tables.metadata.create_all(connection)
        VERSION.create(connection)
        connection.execute(VERSION.insert().values(version_num=REVISIONS[-1]))
    elif revision != REVISIONS[-1]:
        migrate(connection)


def migrate(connection: sa.Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    command.upgrade(config, revision)
