"""Kueue's objects as they were written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from muster.errors import InvalidInput
from muster.formats.fields import Field, documents
from muster.formats.kubernetes.requests import parse_quantity
from muster.formats.text import MIB, read_text
from muster.formats.values import MAX_COUNT, quote

MAX_FILE_BYTES = 16 * MIB
VERSIONS = ("v1alpha1", "v1beta1", "v1beta2")  # Beside v1beta1, Cohort and Topology were alpha.
_CONFIGURATION_KEY = "controller_manager_config.yaml"


Objects = dict[str, dict[str, Field]]
"""By kind, then by name, or `NAMESPACE/NAME` for a LocalQueue."""


def read_objects(paths: Sequence[Path]) -> Objects:
    found: Objects = defaultdict(dict)
    for path in paths:
        if not (written := documents(read_text(path, MAX_FILE_BYTES), str(path))):
            raise InvalidInput(f"{path}: this file is empty.")
        for document in written:
            for kind, item in _objects(document):
                name = _name(kind, item)
                first = found[kind].setdefault(name, item)
                if first is not item and _content(first) != _content(item):
                    where = f"{first.reader.source}, line {first.node.line}"
                    raise item.error(f"{kind} {name} differs from the one in {where}. Keep one.")
    return found


def amount(text: str, scale: int = 1) -> int:
    if (number := parse_quantity(text, scale)) < 0:
        raise InvalidInput(f"{quote(text)} is negative.")
    return number


def count(text: str, scale: int = 1) -> int:
    """Of GPUs, or with a `scale` of 1,000, of the thousandths of a weight."""
    if scale == 1 and parse_quantity(text, 1000) % 1000:
        raise InvalidInput(f"{quote(text)} is not a whole number of GPUs.")
    if (number := amount(text, scale)) > MAX_COUNT:
        raise InvalidInput(f"{quote(text)} is too large.")
    return number


def _objects(item: Field, implied: str = "") -> Iterator[tuple[str, Field]]:
    kind = item["kind"].text(implied) or item["kind"].required()
    group, _, version = item["apiVersion"].text().partition("/")
    item.skip("status")
    if kind.endswith("List"):
        for member in item["items"]:
            yield from _objects(member, kind.removesuffix("List"))
    elif kind == "ConfigMap" and (text := item["data"][_CONFIGURATION_KEY].text()):
        if (source := item.reader.source).endswith(f": {_CONFIGURATION_KEY}"):
            raise item.error("a ConfigMap cannot hold another.")
        for document in documents(text, f"{source}: {_CONFIGURATION_KEY}"):
            yield from _objects(document)
    elif group.endswith("kueue.x-k8s.io") and version not in VERSIONS:
        raise item["apiVersion"].error(f"{quote(version)} is not v1beta1 or v1beta2.")
    else:
        yield kind, item


def _name(kind: str, item: Field) -> str:
    metadata = Field(item["metadata"].node, item.reader, "metadata")  # The rest of it is noise.
    if kind == "LocalQueue":
        return f"{metadata['namespace'].text('default')}/{metadata['name'].required()}"
    if kind in ("ClusterQueue", "ResourceFlavor", "Cohort") or kind.endswith("PriorityClass"):
        return metadata["name"].required()
    if kind in ("Configuration", "Topology", "Namespace"):
        return metadata["name"].text()
    return f"{item.reader.source}:{item.node.line}"


def _content(item: Field) -> Any:
    return {k: v for k, v in item.node.plain().items() if k not in ("metadata", "status")}
