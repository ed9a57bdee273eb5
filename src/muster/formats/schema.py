"""Maps YAML to the policy's dataclasses and back, by their type hints alone.

pydantic and msgspec would need this same walk before theirs: only a key's type says whether its
letter case counts, whether an empty value is a section, and whether one value is a list.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from datetime import UTC, tzinfo
from decimal import Decimal
from enum import Enum
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from muster.core.api.policy.values import Mark
from muster.errors import InvalidInput
from muster.formats import values
from muster.formats.documents import DocumentNode
from muster.formats.values import quote, unknown

_SCALARS: dict[Any, Callable[[str], Any]] = {
    str: str,
    bool: values.parse_bool,
    int: values.parse_integer,
    Mark.DURATION: values.parse_duration,
    Mark.POSITIVE_DURATION: values.parse_positive_duration,
    Mark.TIME_OF_DAY: values.parse_time_of_day,
    Mark.COUNT: values.parse_count,
    Mark.POSITIVE: values.parse_positive,
    Mark.FRACTION: values.parse_fraction,
    Mark.MONEY: values.parse_money,
    Mark.AMOUNT: values.parse_amount,
}


class Key(NamedTuple):
    field: str
    kind: Any
    default: Any  # `dataclasses.MISSING` if the key is required.


@cache
def keys_of(section: type) -> dict[str, Key]:
    """A dataclass's keys. The field `from_` is the key `from`."""
    hints = get_type_hints(section, include_extras=True)
    return {
        field.name.rstrip("_"): Key(
            field.name,
            hints[field.name],
            field.default_factory() if callable(field.default_factory) else field.default,
        )
        for field in dataclasses.fields(section)
        if field.init and field.metadata.get("in_file", True)
    }


def if_given(kind: Any) -> Any:
    """`X`, of `X | None`. A key has no other union."""
    return get_args(kind)[0] if NoneType in get_args(kind) else kind


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


@dataclasses.dataclass
class SchemaReader:
    source: str
    zone: tzinfo = UTC  # Of times that give no offset.
    origin: float = 0  # The Unix time at which a simulation begins.

    def error(self, node: DocumentNode, path: str, message: str) -> InvalidInput:
        at = f"{path if path.isprintable() else quote(path)}: " if path else ""
        return InvalidInput(f"{self.source}, line {node.line}: {at}{message}")

    def read(self, kind: Any, node: DocumentNode, path: str = "") -> Any:
        if node.value is None and if_given(kind) is not kind:
            return None
        if is_section(kind := if_given(kind)):
            return self.section(kind, node, path)
        if get_origin(kind) is dict:
            return self.mapping(kind, node, path)
        if get_origin(kind) is tuple:
            return self.sequence(kind, node, path)
        if not isinstance(node.value, str):
            problem = "has no value" if node.value is None else "takes a single value"
            raise self.error(node, path, f"this key {problem}; give one, or remove it.")
        try:
            return self.scalar(kind, node.value)
        except InvalidInput as error:
            raise self.error(node, path, str(error)) from None

    def entries(self, node: DocumentNode, path: str, example: str) -> dict[str, DocumentNode]:
        if not isinstance(node.value, dict | None):
            raise self.error(node, path, f"expected keys and values, such as {{{example}: ...}}.")
        return node.value or {}

    def section(self, kind: type, node: DocumentNode, path: str) -> Any:
        keys, given = keys_of(kind), {}
        for written, child in self.entries(node, path, next(iter(keys), "KEY")).items():
            name = re.sub("[ -]", "_", written.strip().lower())
            if name not in keys:
                spaced = " Put a space after the colon." if ":" in name else ""
                raise self.error(child, path, unknown("key", written, keys) + spaced)
            key = keys[name]
            if key.field in given:
                raise self.error(child, path, f"{quote(name)} is given twice. Keep one.")
            given[key.field] = self.read(key.kind, child, f"{path}.{name}".lstrip("."))
        for name, key in keys.items():
            if key.default is dataclasses.MISSING and key.field not in given:
                raise self.error(node, path, f"the key {quote(name)} is missing; add it.")
        try:
            return kind(**given)
        except (ValueError, InvalidInput) as error:
            raise self.error(node, path, str(error)) from None

    def mapping(self, kind: Any, node: DocumentNode, path: str) -> dict[Any, Any]:
        key_kind, value_kind = get_args(kind)
        found = {}
        for name, child in self.entries(node, path, "NAME").items():
            if not name.strip() or not name.isprintable():
                raise self.error(child, path, f"{quote(name)} cannot be a name.")
            if (key := self.read(key_kind, DocumentNode(name, child.line), path)) in found:
                raise self.error(child, path, f"{quote(name)} is given twice. Keep one.")
            found[key] = self.read(value_kind, child, f"{path}.{name}")
        return found

    def sequence(self, kind: Any, node: DocumentNode, path: str) -> Any:
        if isinstance(node.value, str) and "," in node.value:
            raise self.error(node, path, "expected a list; put it in brackets, as in [a, b].")
        items = node.value if isinstance(node.value, list) else [node] if node.value else []
        each = get_args(kind)[0]
        return tuple(self.read(each, item, f"{path}[{i}]") for i, item in enumerate(items))

    def scalar(self, kind: Any, text: str) -> Any:
        if get_origin(kind) is Annotated:
            kind = get_args(kind)[1]
        if kind is Mark.MOMENT:
            moment = values.parse_moment(text, zone=self.zone)
            return moment - self.origin if values.is_timestamp(text) else moment
        if get_origin(kind) is Literal:
            choices = {str(choice).lower(): choice for choice in get_args(kind)}
            if text.lower() not in choices:
                raise InvalidInput(f"{quote(text)} is not {' or '.join(choices)}.")
            return choices[text.lower()]
        if isinstance(kind, type) and issubclass(kind, Enum):
            return values.parse_member(kind, text)
        return _SCALARS[kind](text)


def to_data(value: Any, kind: Any = Any, origin: float = 0) -> Any:
    """What a file would say for `value`, in JSON's types, without keys left at their default."""
    section: type = type(value)
    if is_section(section):
        return {
            name: to_data(held, key.kind, origin)
            for name, key in keys_of(section).items()
            if (held := getattr(value, key.field)) != key.default
        }
    inner = get_args(kind := if_given(kind)) or (Any, Any)
    if isinstance(value, Mapping):
        return {to_data(k, inner[0]): to_data(v, inner[1], origin) for k, v in value.items()}
    if isinstance(value, tuple | list):
        return [to_data(item, inner[0], origin) for item in value]
    mark = inner[1] if get_origin(kind) is Annotated else None
    return _spell(value + origin if mark is Mark.MOMENT and value is not None else value, mark)


def _spell(value: Any, mark: Mark | None) -> Any:
    if isinstance(value, Enum):
        return values.member_name(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if mark is Mark.MOMENT and not 0 <= value < values.MAX_SECONDS / 10:
        return values.format_timestamp(value)
    if mark in (Mark.DURATION, Mark.POSITIVE_DURATION, Mark.MOMENT):
        return values.format_duration(value)
    if mark is Mark.AMOUNT:
        return values.format_amount(value)
    if mark is Mark.TIME_OF_DAY:
        minutes, seconds = divmod(int(value), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}" + (f":{seconds:02}" if seconds else "")
    return int(value) if value == int(value) else value
