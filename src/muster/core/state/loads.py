"""What pods take from their nodes."""

from collections.abc import Iterable, Sequence

from muster.core.state.records import Job, Load, Node
from muster.core.state.shape import DEVICE, WHOLE, Need, Shape

Binding = tuple[Node, int]
"""A pod's node and slot."""


class Bindings(list[Node]):
    """The node of each pod, with the slots of those that take a part of a GPU; -1 for others."""

    def __init__(self, nodes: Iterable[Node], slots: Iterable[int]) -> None:
        super().__init__(nodes)
        self.slots = tuple(slots)


def slots_of(nodes: Sequence[Node | None]) -> tuple[int, ...]:
    return nodes.slots if isinstance(nodes, Bindings) else ()


def mask(nodes: Sequence[Node]) -> int:
    bits = 0
    for node in nodes:
        bits |= node.bit
    return bits


def slot_of(device: str) -> int:
    return int(device.removeprefix(DEVICE))


def pod_load(need: Need, node: Node, slot: int = -1) -> Load:
    if not need.part:
        return node, need.gpus, need.extras
    share = min(WHOLE, need.share_of(node.spec.gpu_memory_mib))
    return node, 0, (*need.extras, (f"{DEVICE}{slot}", share))


def loads_of(shape: Shape, nodes: Sequence[Node | None]) -> list[Load]:
    """What a job takes from each of its nodes, given the node of each pod that has one."""
    if shape.pods == 1 and not shape.parts and (only := nodes[0]):
        return [(only, shape.lead.gpus, shape.lead.extras)]
    gpus: dict[Node, int] = {}
    extras: dict[Node, dict[str, int]] = {}
    needs = (need for need in shape.needs for _ in range(need.pods))
    slots = slots_of(nodes)
    for rank, (need, node) in enumerate(zip(needs, nodes, strict=False)):
        if node:
            gpus[node] = gpus.get(node, 0) + need.gpus
            amounts = extras.setdefault(node, {})
            taken = need.extras
            if need.part:  # A part whose device nobody has named is taken to have one to itself.
                slot = slots[rank] if rank < len(slots) else node.next_slot + rank
                taken = pod_load(need, node, slot)[2]
            for name, amount in taken:
                amounts[name] = amounts.get(name, 0) + amount
    return [(node, count, tuple(extras[node].items())) for node, count in gpus.items()]


def gpus_in(load: Load) -> float:
    shared = load[2] and sum(amount for name, amount in load[2] if name.startswith(DEVICE))
    return load[1] + shared / WHOLE if shared else load[1]


def loads_held_by(job: Job) -> list[Load]:
    return job.run.loads if job.run else []
