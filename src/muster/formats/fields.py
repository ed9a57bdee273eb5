"""Other programs' YAML, read key by key, with errors that name the file, the line and the key."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from muster.errors import InvalidInput
from muster.formats.documents import DocumentNode, parse_documents
from muster.formats.schema import SchemaReader
from muster.formats.values import quote

T = TypeVar("T")


def documents(text: str, source: str) -> list["Field"]:
    return [Field(node, SchemaReader(source)) for node in parse_documents(text, source)]


@dataclass
class Field:
    """A place in an object, which may be empty. Asking for a key counts as understanding it."""

    node: DocumentNode
    reader: SchemaReader
    path: str = ""
    _asked: dict[str, "Field"] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.node.value is not None

    def __getitem__(self, key: str) -> "Field":
        entry = self.reader.entries(self.node, self.path, key).get(key)
        return self._child(key, entry, f"{self.path}.{key}".lstrip("."))

    def __iter__(self) -> Iterator["Field"]:
        if not isinstance(self.node.value, list | None):
            raise self.error("expected a list, with a dash before each item.")
        for n, item in enumerate(self.node.value or ()):
            yield self._child(str(n), item, f"{self.path}[{n}]")

    def _child(self, key: str, node: DocumentNode | None, path: str) -> "Field":
        child = Field(node or DocumentNode(None, self.node.line), self.reader, path)
        return self._asked.setdefault(key, child)

    def read(self, kind: Any, default: Any = None) -> Any:
        return self.reader.read(kind, self.node, self.path) if self else default

    def text(self, default: str = "") -> str:
        return str(self.read(str, default))

    def required(self) -> str:
        if not (text := self.text()).strip():
            raise self.error("this is missing; add it.")
        if not text.isprintable():
            raise self.error(f"{quote(text)} cannot be a name.")
        return text

    def parse(self, parse: Callable[[str], T]) -> T | None:
        text = self.text()
        try:
            return parse(text) if self else None
        except (InvalidInput, ValueError) as error:
            raise self.error(str(error)) from None

    def skip(self, *keys: str) -> None:
        for key in keys:
            self[key]

    def error(self, message: str) -> InvalidInput:
        return self.reader.error(self.node, self.path, message)

    def unread(self) -> Iterator[str]:
        """The paths of keys that nobody asked for, beside those that somebody did."""
        if self._asked and isinstance(self.node.value, dict):
            left = (k for k, v in self.node.value.items() if k not in self._asked and v.value)
            yield from (f"{self.path}.{key}".lstrip(".") for key in left)
        for child in self._asked.values():
            yield from child.unread()
