"""The free room of each node, and indexes over it.

A set of nodes is an integer with one bit for each, so that "up, of this class, in this rack and
with eight GPUs free" is three ANDs whatever the size of the cluster.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from muster.core.api.model import NODE_LEVEL, Health, NodeSpec
from muster.core.api.policy.site import Selection
from muster.core.state.journal import UndoLog
from muster.core.state.loads import slot_of
from muster.core.state.records import Job, Load, Node, Run, SharedCounter
from muster.core.state.shape import COUNTER, DEVICE, SINGLE, Extras, Need, Shape, extras_of


@dataclass(slots=True, eq=False)
class Domain:
    nodes: int = 0
    children: dict[str, Domain] = field(default_factory=dict)


class NodeIndex:
    """For each count, the nodes that have at least that many of something."""

    def __init__(self) -> None:
        self.masks = [0, 0]
        self._heights: dict[Node, int] = {}

    def set(self, node: Node, height: int) -> None:
        """A height of -1 takes the node out of every mask."""
        before = self._heights.get(node, -1)
        if height != before:
            self._heights[node] = height
            masks, bit = self.masks, node.bit
            low, high = (before, height) if before < height else (height, before)
            if high + 2 > len(masks):
                masks += [0] * (high + 2 - len(masks))
            for count in range(low + 1, high + 1):
                masks[count] ^= bit

    def forget(self, node: Node) -> None:
        self.set(node, -1)
        self._heights.pop(node, None)

    def at_least(self, count: int) -> int:
        return self.masks[count] if count < len(self.masks) else 0

    def total(self, nodes: int, step: int = 1) -> int:
        """How many lots of `step` these nodes have between them."""
        return sum([(bits & nodes).bit_count() for bits in self.masks[step::step]])


class Scorer(Protocol):
    """Places single pods by a measure of its own, in place of the tightest fit."""

    stale: int  # Nodes whose free room has changed since it last looked.

    @property
    def wanted(self) -> bool: ...

    def best(self, gpu_class: str, need: Need, usable: int) -> tuple[int, int] | None:
        """The equally best nodes, and how much is used of the shared GPU to join there, or 0."""


class Cluster:
    def __init__(self, levels: tuple[str, ...], journal: UndoLog) -> None:
        self.levels, self.journal = levels, journal
        self.nodes: dict[str, Node] = {}
        self.by_bit: list[Node] = []
        self._spare_bits: list[int] = []
        self.classes: dict[str, int] = {}
        self.free = NodeIndex()  # Of nodes that are up.
        self.owned = 0
        self.pinned = 0  # Nodes with a job that is not interruptible.
        self.changed = 0  # Nodes that changed since `Clearable` last looked.
        self.freed = 0  # Nodes that may have room that the queue has not been offered.
        self.cursor = 0  # Where the last search for victims ended.
        self.searched = 0  # The nodes that all such searches have looked at: a measure of effort.
        self.version = 0  # Counts changes to what is installed.
        self.shared = 0  # Nodes with a GPU that is shared.
        self.reserved = 0  # The nodes of all reservations.
        self.removed: dict[Node, None] = {}  # Gone, but something is still held on them.
        # Plugins set these.
        self.last_resort = 0  # Nodes to use last.
        self.closed = 0  # Nodes that count as cordoned, whatever they report.
        self.withheld = 0  # Likewise, for a fault of their own.
        self.counters: dict[str, SharedCounter] = {}
        self.credits: dict[str, int] = {}  # By counter: what claims' victims will free.
        self.scorer: Scorer | None = None
        self._memory: dict[str, int] | None = None
        self._domains: list[list[Domain]] = []
        self._allowed: dict[object, int] = {}

    def what_if(self) -> UndoLog:
        """Use `with`. Whatever is taken or given inside is undone."""
        return self.journal

    @property
    def available(self) -> int:
        """The owned nodes that are up."""
        return self.owned & self.free.masks[0]

    def of_class(self, gpu_class: str) -> int:
        """Its owned nodes."""
        return self.classes.get(gpu_class, 0) & self.owned

    def free_in(self, gpu_class: str) -> int:
        return self.free.total(self.of_class(gpu_class))

    def running(self, nodes: Iterable[Node] | None = None) -> dict[Job, Run]:
        nodes = self.nodes.values() if nodes is None else nodes
        return {job: job.run for node in nodes for job in node.jobs if job.run}

    def select(self, selection: Selection) -> int:
        return sum(n.bit for n in self.nodes.values() if selection.matches(n.spec, self.levels))

    def put(self, spec: NodeSpec) -> Node:
        node = self.nodes.get(spec.name)
        if node is None:
            index = self._spare_bits.pop() if self._spare_bits else len(self.by_bit)
            node = self.nodes[spec.name] = Node(NodeSpec(name=""), spec.name, 1 << index)
            self.by_bit[index : index + 1] = [node]
        before, node.spec = node.spec, spec
        installed = dict(extras_of(before, before.pods))
        used = {name: installed.get(name, 1) - left for name, left in node.room.items()}
        for name, _ in extras_of(spec, spec.pods):
            if name not in used:
                loads = [node.outside[1], *(load[2] for load in node.jobs.values())]
                used[name] = sum(dict(extras).get(name, 0) for extras in loads)
        node.room = {name: left for name, left in node.room.items() if name.startswith(SINGLE)}
        node.room |= {name: amount - used[name] for name, amount in extras_of(spec, spec.pods)}
        self._unlist(node, before)
        if not spec.rental:
            self.owned |= node.bit
        if spec.gpu_class:
            self.classes[spec.gpu_class] = self.classes.get(spec.gpu_class, 0) | node.bit
        self.add(node, spec.gpus - before.gpus, ())
        return node

    def remove(self, node: Node) -> None:
        """Its bit is used again, so nothing may still run or be held on it."""
        self._unlist(node, node.spec)
        self.free.forget(node)
        del self.nodes[node.name]
        self._spare_bits.append(node.bit.bit_length() - 1)

    def _unlist(self, node: Node, spec: NodeSpec) -> None:
        self.owned &= ~node.bit
        if rest := self.classes.pop(spec.gpu_class, 0) & ~node.bit:
            self.classes[spec.gpu_class] = rest
        self.set_levels(self.levels)

    def set_levels(self, levels: tuple[str, ...]) -> None:
        self.levels = levels
        self.version += 1
        self._domains, self._memory = [], None
        self._allowed.clear()

    def add(self, node: Node, gpus: int, extras: Extras, sign: int = 1) -> None:
        """Add to a node's free room, or with a sign of -1 take from it."""
        gpus *= sign
        room = node.room
        for name, amount in extras:
            if name in room:
                room[name] += sign * amount
            elif ":" in name:
                gpus += self._add_unlisted(node, name, sign * amount)
        node.free = free = node.free + gpus
        self.free.set(node, (free if free > 0 else 0) if node.health is Health.UP else -1)
        self.changed |= node.bit
        for counter in node.counters:
            counter.drawn -= gpus * node.draw
        if self.scorer:
            self.scorer.stale |= node.bit

    def _add_unlisted(self, node: Node, name: str, amount: int) -> int:
        """Returns the whole GPUs that this frees."""
        if name.startswith(SINGLE):
            self.journal.insert(node.room, name, 1 + amount)
        elif name.startswith(COUNTER):
            self.credits[name] = self.credits.get(name, 0) - amount
            if counter := self.counters.get(name):
                counter.drawn += amount
        elif name.startswith(DEVICE):
            shared, used = len(node.devices), {**node.devices}
            used[name] = used.get(name, 0) - amount
            # In the order of their slots, so that undoing a trial restores the order too.
            node.devices = {each: used[each] for each in sorted(used, key=slot_of) if used[each]}
            self.journal.keep(node, "next_slot")
            node.next_slot = max(node.next_slot, slot_of(name) + 1)
            self.shared = self.shared | node.bit if node.devices else self.shared & ~node.bit
            return shared - len(node.devices)
        return 0

    def take(self, loads: Sequence[Load]) -> None:
        for node, gpus, extras in loads:
            self.add(node, gpus, extras, -1)
        if self.journal.trials:
            self.journal.on_undo(self.give, tuple(loads))

    def give(self, loads: Sequence[Load]) -> None:
        for node, gpus, extras in loads:
            self.add(node, gpus, extras)
        if self.journal.trials:
            self.journal.on_undo(self.take, tuple(loads))

    def each(self, nodes: int) -> Iterator[Node]:
        while nodes:
            node = self.by_bit[nodes.bit_length() - 1]
            nodes ^= node.bit
            yield node

    def allowed(self, shape: Shape, need: Need) -> int:
        part = need.group.gpu_memory_mib if need.part else None
        key = (shape.gpu_class, need.gpus, need.extras, need.group.where, part, shape.spec.rules)
        if key not in self._allowed:
            if len(self._allowed) > 10_000:
                self._allowed.clear()
            of_class = self.classes.get(shape.gpu_class, 0)
            nodes = self.each(of_class) if need.gpus or need.part else self.nodes.values()
            self._allowed[key] = sum(n.bit for n in nodes if not shape.rules_out(need, n.spec))
        return self._allowed[key] & shape.confined & need.confined

    def memory(self) -> dict[str, int]:
        """The MiB of the smallest GPU of each class, where that is known."""
        if self._memory is None:
            self._memory = {}
            for spec in (node.spec for node in self.nodes.values()):
                if size := spec.gpu_memory_mib:
                    self._memory[spec.gpu_class] = min(size, self._memory.get(spec.gpu_class, size))
        return self._memory

    def depth(self, level: str) -> int:
        """0 for the whole cluster, 1 for the widest level, and so on down to the node."""
        if level == NODE_LEVEL:
            return len(self.levels) + 1
        return self.levels.index(level) + 1 if level in self.levels else 0

    def domains(self, depth: int) -> list[Domain]:
        if not self._domains:
            self._domains = [[Domain()], *([] for _ in range(len(self.levels) + 1))]
            for node in self.nodes.values():
                domain = self._domains[0][0]
                domain.nodes |= node.bit
                for below, name in enumerate(self.path(node), 1):
                    if name not in domain.children:
                        domain.children[name] = Domain()
                        self._domains[below].append(domain.children[name])
                    domain = domain.children[name]
                    domain.nodes |= node.bit
        return self._domains[depth]

    def path(self, node: Node) -> tuple[str, ...]:
        """A node that does not name its domain at some level is alone in one."""
        named = (*node.spec.path, *[""] * len(self.levels))[: len(self.levels)]
        return (*(name or f"~{node.name}" for name in named), node.name)
