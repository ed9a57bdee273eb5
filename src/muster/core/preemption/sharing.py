"""Whom to be rid of for one pod, where GPUs or counters are shared.

The choices are greedy, so the caller puts back the victims that turn out not to be needed.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from muster.core import tuning
from muster.core.state import Cluster, Job, Need, Node
from muster.core.state.loads import gpus_in, loads_held_by
from muster.core.state.records import SharedCounter
from muster.core.state.shape import WHOLE

Victims = tuple[float, list[Job]]


@dataclass(slots=True)
class Drawing:
    """The jobs that draw on a counter and may be stopped, as far as its nodes have been seen."""

    unseen: int
    draws: dict[Job, float] = field(default_factory=dict)
    ranked: list[Job] = field(default_factory=list)  # By their price for what they draw.
    most: int = 0  # That their stops could free.


class SharedSearch:
    def __init__(self, cluster: Cluster, prices: Mapping[Job, float | None], fixed: int) -> None:
        self._cluster, self._prices, self._fixed = cluster, prices, fixed
        self._drawing: dict[SharedCounter, Drawing] = {}
        self._leaving: dict[Job, None] = {}
        self._gone: set[Job] = set()

    def cheapest(self, node: Node, need: Need, gone: set[Job], first: list[Job]) -> Victims | None:
        """`gone` have freed their room already, and `first` are victims in any case."""
        self._gone, options = gone, []
        for device in (None, *node.devices) if need.part else (None,):
            self._leaving = {}
            with self._cluster.what_if():
                self._evict(first)
                if self._make_way(node, need, device):
                    options.append((self._price(self._leaving), list(self._leaving)))
        return min(options, key=lambda option: option[0], default=None)

    def _make_way(self, node: Node, need: Need, device: str | None) -> bool:
        """For a part on this shared GPU; with None, for whole GPUs or a newly shared one."""
        if device:
            room = WHOLE - need.share_of(node.spec.gpu_memory_mib)
            self._evict_for(node, device, lambda: node.devices.get(device, 0) <= room)
        for name, amount in need.extras:
            self._evict_for(node, name, lambda: node.room.get(name, amount) >= amount)  # noqa: B023
        if node.lacks(need) or (device and not 0 < node.devices.get(device, 0) <= room):
            return False
        if not (need.gpus or need.part):
            return True
        gpus = 0 if device else need.gpus or 1
        return self._free_gpus(node, gpus) and all(
            self._free_counter(counter, node, gpus * node.draw) for counter in node.counters
        )

    def _may_go(self, job: Job) -> bool:
        return job not in self._leaving and job not in self._gone and self._prices[job] is not None

    def _price(self, jobs: Iterable[Job]) -> float:
        return sum(self._prices[job] or 0 for job in jobs)

    def _evict(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._leaving[job] = None
            self._cluster.give(loads_held_by(job))

    def _holders(self, node: Node, extra: str) -> dict[Job, int]:
        amounts = {job: dict(load[2]).get(extra, 0) for job, load in node.jobs.items()}
        return {job: amount for job, amount in amounts.items() if amount and self._may_go(job)}

    def _evict_for(self, node: Node, extra: str, enough: Callable[[], bool]) -> None:
        holders = {} if enough() else self._holders(node, extra)
        for job in sorted(holders, key=lambda job: self._price([job]) / holders[job]):
            if not enough():
                self._evict([job])

    def _free_gpus(self, node: Node, gpus: int) -> bool:
        while (short := gpus - node.free) > 0:
            whole = [(job, load[1]) for job, load in node.jobs.items() if load[1]]
            lots = [([job], min(short, count)) for job, count in whole if self._may_go(job)]
            for device, used in node.devices.items():
                if sum((holders := self._holders(node, device)).values()) == used:
                    lots.append((list(holders), 1))
            if not lots:
                return False
            self._evict(min(lots, key=lambda lot: self._price(lot[0]) / lot[1])[0])
        return True

    def _free_counter(self, counter: SharedCounter, node: Node, draw: int) -> bool:
        if counter.left >= draw:
            return True
        if counter not in self._drawing:
            self._drawing[counter] = Drawing(counter.nodes & ~self._fixed)
        drawing = self._drawing[counter]
        while True:
            self._look_further(drawing, node)
            hopeless = not drawing.unseen and counter.left + drawing.most < draw
            for job in () if hopeless else drawing.ranked:
                if self._may_go(job):
                    self._evict([job])
                    if counter.left >= draw:
                        return True
                    if drawing.unseen:
                        break
            if not drawing.unseen:
                return False

    def _look_further(self, drawing: Drawing, near: Node) -> None:
        """Price the jobs on more nodes, until there is a fair choice beside those that go."""
        going = sum(job in drawing.draws for job in chain(self._gone, self._leaving))
        wanted, cluster = tuning.VICTIM_NODES + 3 * going, self._cluster
        if len(drawing.draws) >= tuning.VICTIM_NODES / 2 + 2 * going or not drawing.unseen:
            return
        earlier = drawing.unseen & (2 * near.bit - 1)
        for node in chain(cluster.each(earlier), cluster.each(drawing.unseen ^ earlier)):
            drawing.unseen ^= node.bit
            cluster.searched += 1
            for job, load in node.jobs.items():
                if self._prices[job] is not None and (drawn := gpus_in(load) * node.draw):
                    drawing.draws[job] = drawing.draws.get(job, 0) + drawn
                    drawing.most += node.draw * (load[1] + len(node.devices))
            if len(drawing.draws) >= wanted:
                break
        prices, draws = self._prices, drawing.draws
        drawing.ranked = sorted(draws, key=lambda job: (prices[job] or 0) / draws[job])
