"""What the jobs of an array share is stored once, and taken out of the rows that exist."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Fields = dict[str, Any]

ROWS_AT_ONCE = 200
IN_EVERY_SPEC = ("id", "team", "submitted", "groups")

jobs = sa.table("jobs", *map(sa.column, ("number", "submission", "array_index", "spec", "facts")))
encode = json.JSONEncoder(separators=(",", ":")).encode


def upgrade() -> None:
    arrays = op.create_table(
        "arrays",
        sa.Column("id", Number, primary_key=True, autoincrement=False),
        sa.Column("spec", sa.Text, nullable=False),
        sa.Column("slurm", sa.Text, nullable=False),
    )
    connection = op.get_bind()
    members = sa.select(jobs.c.submission, jobs.c.number).where(jobs.c.array_index.is_not(None))
    numbers: dict[int, list[int]] = {}
    for submission, number in connection.execute(members):
        numbers.setdefault(submission, []).append(number)
    update = jobs.update().where(jobs.c.number == sa.bindparam("job"))
    for array, theirs in numbers.items():
        spec, slurm = _shared(connection, theirs)
        if spec:
            shared = {"id": array, "spec": encode(spec), "slurm": encode(slurm)}
            connection.execute(arrays.insert(), shared)
            rows = []
            for number, own, facts in _read(connection, theirs):
                own = _beyond(own, spec) | {"shared": array}
                if details := _beyond(facts.pop("slurm", {}), slurm):
                    facts["slurm"] = details
                rows.append({"job": number, "spec": encode(own), "facts": encode(facts)})
            connection.execute(update, rows)


def _shared(connection: sa.Connection, numbers: list[int]) -> tuple[Fields, Fields]:
    """A job's spec leaves out its defaults, so only what all of them say can be shared."""
    spec: Fields = {}
    slurm: Fields = {}
    for _, own, facts in _read(connection, numbers):
        details = facts.get("slurm", {})
        if not spec:
            spec, slurm = own, details
        spec = {k: v for k, v in spec.items() if k in IN_EVERY_SPEC or own.get(k) == v}
        slurm = {k: v for k, v in slurm.items() if k in details}
    return spec, slurm


def _beyond(own: Fields, shared: Fields) -> Fields:
    return {key: value for key, value in own.items() if key not in shared or shared[key] != value}


def _read(connection: sa.Connection, numbers: list[int]) -> Iterator[tuple[int, Fields, Fields]]:
    """A damaged row is left as it is, for the server to name."""
    columns = sa.select(jobs.c.number, jobs.c.spec, jobs.c.facts)
    for start in range(0, len(numbers), ROWS_AT_ONCE):
        some = columns.where(jobs.c.number.in_(numbers[start : start + ROWS_AT_ONCE]))
        for number, *cells in connection.execute(some).all():
            with suppress(ValueError, TypeError):
                spec, facts = (dict(json.loads(cell)) for cell in cells)
                sound = "".join(cells).isascii() and isinstance(facts.get("slurm", {}), dict)
                if sound and all(key in spec for key in IN_EVERY_SPEC):
                    yield number, spec, facts
