"""Column types that accept whatever users can send, on SQLite and PostgreSQL alike."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import sqlalchemy as sa

from muster.errors import MusterError


def storable(text: str) -> str:
    """Spell out what no database takes: NUL, and bytes that were not UTF-8."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\0", "\\x00")


class Text(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else storable(value)


class Damaged:
    """What a damaged JSON cell reads as: an empty value, which is written back as it was found."""

    text: str


class DamagedList(Damaged, list[Any]):
    pass


class DamagedMapping(Damaged, dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise MusterError("That needs a record which is damaged. `muster status` names it.")


class Json(sa.TypeDecorator[Any]):
    """JSON as ASCII text, which also keeps a command line that is not UTF-8 exactly."""

    impl = sa.Text
    cache_ok = True
    _encode = json.JSONEncoder(separators=(",", ":"), default=str).encode
    misreads = 0  # How often this process has read a damaged cell.

    def __init__(
        self, check: Callable[[Any], object], empty: type[Damaged] = DamagedMapping
    ) -> None:
        super().__init__()
        self.check, self.empty = check, empty

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        if isinstance(value, Damaged):
            return value.text
        return None if value is None else self._encode(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        if value is None:
            return None
        try:
            if "\ufffd" not in value:  # It stands for a byte that is not UTF-8.
                self.check(decoded := _decode(value))
                return decoded
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError):
            pass
        Json.misreads += 1
        damaged = self.empty()
        damaged.text = value if isinstance(value, str) else repr(value)
        return damaged


_decode = json.JSONDecoder().decode


# SQLite counts up by itself only in a column that is spelt INTEGER, which there has 64 bits.
Number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
