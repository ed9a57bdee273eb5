"""YAML as a tree that remembers its lines. Scalars stay text until a reader knows their kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from muster.errors import InvalidInput
from muster.formats.values import quote

MAX_DEPTH = 64
MAX_ALIASED_VALUES = 200_000


@dataclass(slots=True)
class DocumentNode:
    value: "str | list[DocumentNode] | dict[str, DocumentNode] | None"
    line: int  # For an entry of a mapping, the line of its key.
    bare: bool = False  # A scalar with no quotes, which may stand for a number or a boolean.

    def plain(self) -> Any:
        """As JSON would hold it."""
        match self.value:
            case list(items):
                return [item.plain() for item in items]
            case dict(entries):
                return {key: node.plain() for key, node in entries.items()}
            case str(text) if self.bare:
                return _typed(text)
        return self.value


def _typed(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    digits = text.removeprefix("-")
    if len(text) < 20 and text.isascii() and digits.replace(".", "", 1).isdigit():
        return float(text) if "." in text else int(text)
    return text


def parse_documents(text: str, source: str) -> list[DocumentNode]:
    """Each document in `text` that is not empty."""
    try:
        return _Composer(YAML(typ="safe", pure=True).parse(text), source).documents()
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        fix = "Check its indentation, quotes and brackets."
        if "'\\t'" in str(error.problem):
            fix = "Indent with spaces, not tabs."
        elif "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            fix = "This line has a no-break space, as pasted text often does; type a plain one."
        elif error.context_mark and error.context_mark.line + 1 != line:
            fix = f"Check indentation, quotes and brackets from line {error.context_mark.line + 1}."
        raise InvalidInput(f"{source}, line {line}: not YAML: {error.problem}. {fix}") from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        # The parser asserts on unknown %YAML versions and overflows on escapes beyond Unicode.
        raise InvalidInput(f"{source}: not YAML: {str(error).splitlines()[0]}.") from None


class _Composer:
    """Builds the tree from the parser's events, so that limits apply before memory is spent."""

    def __init__(self, stream: Iterator[Any], source: str) -> None:
        self.stream, self.source = stream, source
        self.anchors: dict[str, tuple[DocumentNode, int, int]] = {}  # With its size and its height.
        self.size = self.aliased = self.deepest = 0

    def documents(self) -> list[DocumentNode]:
        found = [
            self.node(next(self.stream), 0)
            for event in self.stream
            if isinstance(event, events.DocumentStartEvent)
        ]
        return [node for node in found if node.value is not None]

    def error(self, line: int, message: str) -> InvalidInput:
        return InvalidInput(f"{self.source}, line {line}: {message}")

    def reach(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self.error(line, f"nested deeper than the limit of {MAX_DEPTH} levels.")
        self.deepest = max(self.deepest, depth)

    def node(self, event: Any, depth: int) -> DocumentNode:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            return self.alias(event.anchor, line, depth)
        size_before, deepest_before, self.deepest = self.size, self.deepest, 0
        self.size += 1
        self.reach(depth, line)
        if isinstance(event, events.ScalarEvent):
            self.size += len(event.value) // 100  # A long text costs as much as many values.
            bare = not event.style and event.tag is None
            empty = bare and event.value in ("", "~", "null", "Null", "NULL")
            node = DocumentNode(None if empty else event.value, line, bare)
        elif isinstance(event, events.SequenceStartEvent):
            node = DocumentNode(list(self.children(depth)), line)
        else:
            node = DocumentNode(self.entries(depth), line)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.size - size_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, name: str, line: int, depth: int) -> DocumentNode:
        if name not in self.anchors:
            raise self.error(line, f"no anchor {quote(name)} comes before this; quote a plain *.")
        node, size, height = self.anchors[name]
        self.size += size
        self.aliased += size
        if self.aliased > MAX_ALIASED_VALUES:
            raise self.error(
                line, f"aliases repeat over the limit of {MAX_ALIASED_VALUES:,} values."
            )
        self.reach(depth + height, line)
        return DocumentNode(node.value, line, node.bare)

    def children(self, depth: int) -> Iterator[DocumentNode]:
        while not isinstance(event := next(self.stream), events.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def entries(self, depth: int) -> dict[str, DocumentNode]:
        entries: dict[str, DocumentNode] = {}
        merged: dict[str, DocumentNode] = {}
        children = self.children(depth)
        for key in children:
            node = next(children)
            if not isinstance(key.value, str):
                raise self.error(key.line, "a key must be a name; put it in quotes.")
            if key.value == "<<" and key.bare:
                for base in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(base.value, dict):
                        raise self.error(key.line, "<< takes an alias of a mapping.")
                    for name, inherited in base.value.items():
                        merged.setdefault(name, inherited)
            elif first := entries.get(key.value):
                message = f"{quote(key.value)} is given twice, first on line {first.line}."
                raise self.error(key.line, f"{message} Keep one.")
            else:
                entries[key.value] = DocumentNode(node.value, key.line, node.bare)
        return merged | entries
