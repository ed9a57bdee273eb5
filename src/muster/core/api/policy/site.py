"""The `site` section of a policy: data, power, heat, health, maintenance and headroom."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from muster.core.api.model import NODE_LEVEL, NodeSpec
from muster.core.api.policy.hours import Hours
from muster.core.api.policy.values import (
    Count,
    Duration,
    Fraction,
    Moment,
    Positive,
    PositiveDuration,
)

HOUR = 3600.0


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The nodes that meet every condition given. With no condition, all nodes."""

    nodes: tuple[str, ...] = ()
    """Node names, or patterns such as `gpu-1*`."""
    domain: dict[str, str] = field(default_factory=dict)
    """The nodes' domain at these levels, such as `{block: a, rack: r1}`."""
    labels: dict[str, str] = field(default_factory=dict)
    """Labels that the nodes have."""

    def __str__(self) -> str:
        pairs = [f"{key}={value}" for key, value in (*self.domain.items(), *self.labels.items())]
        return ", ".join([*self.nodes, *pairs]) or "all nodes"

    @staticmethod
    def is_pattern(name: str) -> bool:
        return "*" in name or "?" in name or "[" in name

    @cached_property
    def _names_and_patterns(self) -> tuple[frozenset[str], list[str]]:
        """A drain may name every node, and is tried on every node."""
        return frozenset(self.nodes), list(filter(self.is_pattern, self.nodes))

    def matches(self, node: NodeSpec, levels: tuple[str, ...]) -> bool:
        place = dict(zip(levels, node.path, strict=False)) | {NODE_LEVEL: node.name}
        names, patterns = self._names_and_patterns
        return (
            self.domain.items() <= place.items()
            and self.labels.items() <= node.labels.items()
            and (
                not names or node.name in names or any(fnmatchcase(node.name, n) for n in patterns)
            )
        )


@dataclass(frozen=True, kw_only=True)
class Window(Selection):
    start: Moment
    """When the nodes must be empty."""
    duration: PositiveDuration | None = None
    """How long they stay out of use. By default, until the window is removed."""
    every: PositiveDuration | None = None
    """Repeat the window at this interval, such as `7d`."""
    stop_jobs: bool = True
    """If false, the nodes only take no new work, and the jobs on them run to their end."""
    reason: str = ""
    """What the owners of jobs are told."""

    def __post_init__(self) -> None:
        if self.every and (self.duration or self.every) >= self.every:
            raise ValueError("a window that repeats needs a `duration` shorter than `every`.")

    def occurrence(self, now: float) -> tuple[float, float]:
        """The start and end of the first occurrence that is not over, or else of the last."""
        start, length = self.start, self.duration or math.inf
        if self.every and now >= start + length:
            start += ((now - start - length) // self.every + 1) * self.every
            start += self.every if start + length <= now else 0  # Rounding.
        return start, start + length


@dataclass(frozen=True)
class MaintenanceRules:
    windows: tuple[Window, ...] = ()
    """Times at which nodes are out of use. `muster drain` adds more."""
    warn_before: Duration = HOUR
    """How long before a window the jobs that will not finish in time are warned."""
    horizon: Duration = 24 * HOUR
    """How long before a window its nodes refuse jobs that have no time limit and cannot resume."""


@dataclass(frozen=True, kw_only=True)
class CircuitCap(Selection):
    watts: Count
    """The most that the GPUs in use may draw."""
    per: str = ""
    """A level, such as `rack`, each of whose domains has this cap. By default, one cap for all."""
    hours: Hours | None = None
    """When the cap holds. By default, always. Where several hold, the lowest counts."""


@dataclass(frozen=True)
class PowerRules:
    gpu_watts: dict[str, Count] = field(default_factory=dict)
    """What a GPU in use draws, by class. A class that is not listed counts as the highest."""
    caps: tuple[CircuitCap, ...] = ()
    """No job starts if that would take its nodes over a cap."""
    shed: bool = False
    """Whether borrowed work is stopped, with notice, when a cap falls below what is drawn."""

    def __post_init__(self) -> None:
        if self.caps and not any(self.gpu_watts.values()):
            raise ValueError("caps need `gpu_watts`, such as {h100: 700}.")


@dataclass(frozen=True)
class Heat:
    limit_celsius: Positive = 85
    """A node is hot while one of its GPUs is throttled, or is at this temperature or above."""
    hot_nodes: Literal["last", "never"] = "last"
    """Whether hot nodes take new work when no other node has room, or take none."""


@dataclass(frozen=True, kw_only=True)
class NodeCheck:
    image: str
    """The check job's image. It gets all of the node's healthy GPUs."""
    command: tuple[str, ...] = ()
    """Its command, such as `[dcgmi, diag, -r, "2"]`. The node passes if this exits with 0."""
    timeout: PositiveDuration = 1800
    """How long it may take, pulling the image included."""


@dataclass(frozen=True)
class HealthRules:
    faults: Count = 1
    """How many faults within `window` put a node in quarantine. With 0, none do."""
    failed_jobs: Count = 3
    """How many different jobs must fail on it in a row, within `window`. With 0, none count."""
    window: PositiveDuration = 24 * HOUR
    """How long a fault or a failed job counts towards those numbers."""
    quarantine: Duration = 12 * HOUR
    """How long a node must go without a fault before it is checked, or with no check comes back."""
    check: NodeCheck | None = None
    """A job that a node must pass to leave quarantine."""
    max_share: Fraction = 0.05
    """The largest share of a class's nodes that may be in quarantine. With 0, none is."""
    probation: Duration = 14 * 24 * HOUR
    """For how long after a fault long and multi-node jobs use a node last."""
    xids: tuple[Count, ...] = (48, 62, 64, 74, 79, 94, 95, 119, 120, 140)
    """The Xid errors that count as faults. Those that a program's own bug causes are left out."""
    conditions: tuple[str, ...] = (
        "KernelDeadlock",
        "ReadonlyFilesystem",
        "GPUMissing",
        "NVLinkStatusInactive",
        "XIDError*",
        "IBLinkFlapping",
        "AcceleratedHardwareReady",
    )
    """The node conditions, or patterns, that count as faults when they are true. One whose name
    ends in `Ready` counts when it is false."""


@dataclass(frozen=True)
class Headroom:
    gpus: Count
    """GPUs of the shared pool that training may only borrow."""
    idle: Count = 0
    """How many of them are not lent either, so that a start waits for no notice."""

    def __post_init__(self) -> None:
        if self.idle > self.gpus:
            raise ValueError(f"`idle` is a part of `gpus`, so it can be {self.gpus} at most.")


@dataclass(frozen=True)
class Site:
    """What the machines and their surroundings allow."""

    data_sets: dict[str, Selection] = field(default_factory=dict)
    """The nodes that hold each data set, beside those labelled `data.muster/NAME: "true"`."""
    power: PowerRules = field(default_factory=PowerRules)
    heat: Heat = Heat()
    health: HealthRules = HealthRules()
    maintenance: MaintenanceRules = MaintenanceRules()
    headroom: dict[str, Headroom] = field(default_factory=dict)
    """GPUs of each class that are held for inference and interactive work."""
    spill_after: Duration = HOUR
    """How long a job that fits smaller GPUs waits before it takes large ones in usual demand."""

    def check(self, topology: tuple[str, ...]) -> None:
        known = (*topology, NODE_LEVEL)
        for key, level in self._levels():
            if level not in known:
                raise ValueError(
                    f"site.{key}: the topology has no level {level!r}. "
                    f"Choose from: {', '.join(known)}."
                )

    def _levels(self) -> Iterator[tuple[str, str]]:
        for name, selection in self.data_sets.items():
            yield from ((f"data_sets.{name}", level) for level in selection.domain)
        for index, window in enumerate(self.maintenance.windows):
            yield from ((f"maintenance.windows[{index}]", level) for level in window.domain)
        for index, cap in enumerate(self.power.caps):
            yield from (
                (f"power.caps[{index}]", level) for level in (*cap.domain, cap.per) if level
            )
