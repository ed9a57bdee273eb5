"""What each JSON cell must hold. Each check raises for a value of another shape."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, NotRequired, TypedDict

import msgspec

from muster.core.api.model import Health, JobSpec, Placement

Check = Callable[[Any], object]


def _shaped(shape: Any) -> Check:
    return partial(msgspec.convert, type=shape)


class _Facts(TypedDict, total=False):
    number: int
    checkpoints: int
    resized: float
    cost: Decimal
    advice: str
    report: str | None
    slurm: dict[str, str | int | bool]
    edited: dict[str, Any]
    rightsized_from: dict[str, int | None]
    cpu_millis_used: float
    memory_bytes_used: float


class _Node(TypedDict):
    gpu_class: str
    gpus: int
    health: Health
    path: list[str]


class _Launch(TypedDict):
    command: list[str]
    directory: str
    environment: dict[str, str]
    settings: dict[str, str]
    options: dict[str, str]
    script: NotRequired[str]


class _Ticket(TypedDict):
    id: str
    array: str
    facts: _Facts


_SHARED = {"id": "", "team": "", "submitted": 0, "groups": [{}]}

words = _shaped(list[str])
mapping = _shaped(dict[str, Any])
amounts = _shaped(dict[str, float])
facts = _shaped(_Facts)
slurm = _shaped(dict[str, str | int | bool])
node = _shaped(_Node)


def spec(cell: Any) -> None:
    """That of an array's job lacks what its array's has."""
    partly = isinstance(cell, dict) and isinstance(cell.get("shared"), int)
    if not msgspec.convert(_SHARED | cell if partly else cell, JobSpec).groups:
        raise ValueError("A job has pods.")


def placement(cell: Any) -> None:
    if not msgspec.convert(cell, Placement).nodes:
        raise ValueError("A run has nodes.")


def request(cell: Any) -> None:
    with suppress(msgspec.ValidationError):
        msgspec.convert(cell, _Launch)
        return
    if msgspec.convert(cell, _Ticket).keys() != cell.keys():
        raise ValueError("A ticket has no other keys.")


def anything(cell: Any) -> None:
    """For a cell that only the part which wrote it can judge."""
