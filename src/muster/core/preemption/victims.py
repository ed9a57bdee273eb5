"""Find the cheapest running jobs to be rid of so that a shape fits, at the caller's prices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from operator import attrgetter, itemgetter

from muster.core import tuning
from muster.core.placement.fit import by_difficulty, choices, in_rank_order, slots
from muster.core.placement.parts import slot_for
from muster.core.preemption.holds import overbooked, swap
from muster.core.preemption.sharing import SharedSearch, Victims
from muster.core.state import Cluster, Job, Load, Need, Node, Shape
from muster.core.state.cluster import NodeIndex
from muster.core.state.loads import Binding, Bindings, loads_held_by, loads_of, mask, pod_load

_GPUS = itemgetter(1)  # Of a load.


class Prices(dict[Job, float | None]):
    """What it costs to be rid of each job, or None if it must stay. Worked out when first asked."""

    def __init__(self, price: Callable[[Job], float | None]) -> None:
        self.work_out = price

    def __missing__(self, job: Job) -> float | None:
        price = self[job] = self.work_out(job)
        return price


@dataclass(slots=True)
class Candidate:
    cost: float
    nodes: list[Node]
    victims: list[Job]

    def extent(self) -> int:
        """The nodes to set aside: its own, and all under a cap that jobs elsewhere use up."""
        own = nodes = mask(self.nodes)
        if counters := {counter for node in self.nodes for counter in node.counters}:
            for victim in self.victims:
                theirs = mask([load[0] for load in loads_held_by(victim)])
                shared = [c.nodes for c in counters if c.nodes & theirs and not own & theirs]
                nodes |= min(shared, key=lambda bits: (bits.bit_count(), bits), default=0)
        return nodes


class VictimSearch:
    def __init__(
        self,
        cluster: Cluster,
        prices: Prices,
        indexes: Sequence[NodeIndex],
        first: int = 0,
        compared: int = tuning.NODES_COMPARED,
        fixed: int = 0,
        thorough: bool = True,
    ) -> None:
        """`indexes` lead to ever less promising nodes, after those in `first`.

        The last one must be an upper bound on the GPUs that each node could have free. No job on
        the `fixed` nodes has a price. Unless it is `thorough`, the search gives up on a large
        cluster before it has seen every node, and the next one goes on from there.
        """
        self._cluster, self._prices, self._indexes, self._first = cluster, prices, indexes, first
        self._compared, self._fixed, self._thorough = compared, fixed, thorough
        self._tired_at = 0
        self._capped: Node | None = None  # The last one whose cap needed more victims.
        shares = cluster.shared or cluster.counters
        self._shared = SharedSearch(cluster, prices, fixed) if shares else None

    def candidates(self, shape: Shape, usable: int) -> list[Candidate]:
        """Some ways to make room, cheapest first."""
        self._tired_at = self._cluster.searched + tuning.MOST_NODES + 2 * shape.pods
        if shape.parts and not self._shared:
            self._shared = SharedSearch(self._cluster, self._prices, self._fixed)
        if not (shape.wishes or self._cluster.last_resort):
            return self._candidates(shape, usable)
        found = (self._candidates(shape, nodes) for nodes in choices(self._cluster, shape, usable))
        return next(filter(None, found), [])

    def _candidates(self, shape: Shape, usable: int) -> list[Candidate]:
        cluster, lead = self._cluster, shape.lead
        if shape.pods == 1:
            found = self._sample(lead, usable, self._compared, set(), 1)
            rooms = [Candidate(cost, [node], victims) for cost, _, node, victims in found]
            if rooms and (rooms[0].nodes[0].room or self._shared):
                rooms = [self._bind_one(shape, room) for room in rooms]
            return sorted(rooms, key=attrgetter("cost"))
        required = cluster.depth(shape.spec.within)
        preferred = max(required, cluster.depth(shape.spec.prefer_within))
        for depth in dict.fromkeys((preferred, required)):
            rooms = []
            for nodes in self._promising(lead, usable, depth):
                if room := self._clear(shape, nodes):
                    rooms.append(room)
                if len(rooms) == tuning.DOMAINS_COMPARED or self._has_seen_enough(bool(rooms)):
                    break
            if rooms:
                return sorted(rooms, key=attrgetter("cost"))
        return []

    def _has_seen_enough(self, found: bool) -> bool:
        return self._cluster.searched > self._tired_at and (found or not self._thorough)

    def _promising(self, lead: Need, usable: int, depth: int) -> Iterator[int]:
        """Of very many domains, only a part is ranked at a time. Each search begins elsewhere."""
        cluster, step, most = self._cluster, lead.gpus, tuning.DOMAINS_RANKED
        domains = cluster.domains(depth)
        if len(domains) > most:
            turn = cluster.searched % len(domains)
            domains = domains[turn:] + domains[:turn]
            if self._first:
                domains.sort(key=lambda domain: not domain.nodes & self._first)
        for start in range(0, len(domains), most):
            part = [
                d.nodes & usable for d in domains[start : start + most] if d.nodes & lead.allowed
            ]
            if step:
                layers = [bits & lead.allowed for bits in self._indexes[-1].masks[step::step]]
                part = [nodes for nodes in part if slots(layers, nodes) >= lead.pods]
            if step and len(part) > tuning.DOMAINS_COMPARED:
                masks = [self._first, *(each.at_least(step) for each in self._indexes)]
                part.sort(key=lambda nodes: -slots(masks, nodes))
            yield from part

    def _sample(
        self, need: Need, usable: int, wanted: int, gone: set[Job], pods: int
    ) -> list[tuple[float, int, Node, list[Job]]]:
        cluster = self._cluster
        found: list[tuple[float, int, Node, list[Job]]] = []
        if self._has_seen_enough(False):
            return found
        usable &= need.allowed & (~self._fixed | cluster.free.at_least(need.gpus) | cluster.shared)
        cheapest = self._cheapest if self._shared else self._cheapest_whole
        # Each search begins where the last one ended, so that all nodes get their turn.
        earlier = (1 << cluster.cursor) - 1
        for promising in (self._first, *(each.at_least(need.gpus) for each in self._indexes)):
            nodes = promising & usable
            usable ^= nodes
            for part in (nodes & earlier, nodes & ~earlier):
                while part:
                    index = part.bit_length() - 1
                    node = cluster.by_bit[index]
                    part ^= node.bit
                    if option := cheapest(node, need, gone, pods):
                        found.append((option[0], len(found), node, option[1]))
                        if self._capped is node:
                            wanted = max(pods, len(found), wanted + 1 - tuning.CAPPED_NODE)
                    cluster.searched += 1
                    if len(found) == wanted or (
                        cluster.searched > self._tired_at
                        and self._has_seen_enough(len(found) >= pods)
                    ):
                        cluster.cursor = index
                        return found
        return found

    def _cheapest(self, node: Node, need: Need, gone: set[Job], pods: int) -> Victims | None:
        """The cheapest way to fit one more pod on a node."""
        if self._shared and (need.part or node.devices):
            return self._shared.cheapest(node, need, gone, [])
        option = self._cheapest_whole(node, need, gone, pods)
        if self._shared and option and node.counters:
            more = need.gpus - sum([node.jobs[job][1] for job in option[1]])
            for counter in node.counters:
                if counter.cap - counter.drawn < more * node.draw:
                    self._capped = node
                    return self._shared.cheapest(node, need, gone, option[1])
        return option

    def _cheapest_whole(self, node: Node, need: Need, gone: set[Job], pods: int) -> Victims | None:
        short = need.gpus - node.free if need.gpus else 0
        lacking = node.lacks(need) if node.room else {}
        if short <= 0 and not lacking:
            return 0, []
        options, total, prices = [], sum(map(_GPUS, node.jobs.values())), self._prices
        for job, load in node.jobs.items():
            if total < short:
                return None
            if job not in prices:  # Faster than `__missing__`, in the core's hottest loop.
                prices[job] = prices.work_out(job)
            if (price := prices[job]) is None or job in gone:
                total -= load[1]
                continue
            if pods > 1 and job.run:  # One victim may open room on several nodes.
                price /= min(pods, len(job.run.loads))
            options.append((price, job.order, load[1], job))
        if total < short or not options:
            return None
        if lacking:
            return _cover_greedily(node, sorted(options), short, lacking)
        if len(options) == 1:
            return options[0][0], [options[0][3]]
        if total == short:
            return sum([option[0] for option in options]), [option[3] for option in options]
        if short == 1:
            price, _, _, job = min(filter(itemgetter(2), options), key=itemgetter(0))
            return price, [job]
        # The cheapest set of jobs that frees each number of GPUs, up to the shortage.
        best: dict[int, Victims] = {0: (0, [])}
        for price, _, gpus, job in options:
            for freed, (cost, victims) in list(best.items()):
                if freed < short:
                    more = freed + gpus if freed + gpus < short else short
                    if more not in best or cost + price < best[more][0]:
                        best[more] = cost + price, [*victims, job]
        return best[short]

    def _clear(self, shape: Shape, usable: int) -> Candidate | None:
        victims: list[Job] = []
        taken: list[Load] = []
        chosen: dict[Need, list[Binding]] = {}
        with self._cluster.what_if():
            for need in by_difficulty(shape):
                nodes = self._cheapest_domain(need, usable, victims) if need.within else usable
                bindings = self._clear_group(need, nodes, victims, taken)
                if len(bindings) < need.pods:
                    return None
                chosen[need] = sorted(bindings, key=lambda binding: self._cluster.path(binding[0]))
        return self._spare(Candidate(0, in_rank_order(shape, chosen), victims), taken)

    def _cheapest_domain(self, need: Need, usable: int, gone: list[Job]) -> int:
        """Where a segment should go, given the victims of the segments before it."""
        found: list[tuple[float, int]] = []
        for nodes in self._promising(need, usable, self._cluster.depth(need.within)):
            victims = list(gone)
            with self._cluster.what_if():
                fits = len(self._clear_group(need, nodes, victims, [])) == need.pods
            if fits:
                found.append((sum(self._prices[job] or 0 for job in victims[len(gone) :]), nodes))
                if len(found) == tuning.DOMAINS_COMPARED or not found[-1][0]:
                    break
        return min(found, key=lambda pair: pair[0])[1] if found else 0

    def _clear_group(
        self, need: Need, usable: int, victims: list[Job], taken: list[Load]
    ) -> list[Binding]:
        """In a trial, add pods one by one where that is cheapest, and note who and what it took."""
        cluster, gone = self._cluster, set(victims)
        wanted = need.pods + tuning.NODES_COMPARED
        heap = self._sample(need, usable, wanted, gone, need.pods)
        heapify(heap)
        latest = {node: number for _, number, node, _ in heap}
        number, last_bound, sampled = 0, len(heap), len(heap)
        bindings: list[Binding] = []
        while len(bindings) < need.pods:
            if not heap and cluster.counters and sampled:
                # The nodes of a sample can share a cap that lets only some of them be used.
                more = self._sample(need, usable & ~mask([*latest]), wanted, gone, need.pods)
                for price, _, node, leaving in more:
                    latest[node] = number = number - 1
                    heappush(heap, (price, number, node, leaving))
                sampled = len(more)
            if not heap:
                break
            _, offered, node, leaving = heappop(heap)
            if latest[node] != offered:
                continue
            touched = {node: None}
            # A pod on one node changes what the others under its counters would cost.
            if not node.counters or offered <= last_bound:
                last_bound = number - 1
                for victim in leaving:
                    cluster.give(loads_held_by(victim))
                    touched |= {load[0]: None for load in loads_held_by(victim)}
                victims += leaving
                gone.update(leaving)
                bindings.append((node, slot_for(cluster, need, node)))
                taken.append(pod_load(need, *bindings[-1]))
                cluster.take(taken[-1:])
            for other in touched:
                latest[other] = number = number - 1
                if other.bit & usable & need.allowed and (
                    option := self._cheapest(other, need, gone, need.pods)
                ):
                    heappush(heap, (option[0], number, other, option[1]))
        return bindings

    def _bind_one(self, shape: Shape, room: Candidate) -> Candidate:
        cluster, node = self._cluster, room.nodes[0]
        if shape.parts:
            with cluster.what_if():
                swap(cluster, room.victims)
                room.nodes = Bindings([node], [slot_for(cluster, shape.lead, node)])
        return self._spare(room, loads_of(shape, room.nodes))

    def _spare(self, room: Candidate, loads: list[Load]) -> Candidate:
        victims = sorted(room.victims, key=lambda job: -(self._prices[job] or 0))
        needed = spare(self._cluster, loads, victims) if len(victims) > 1 else victims
        return Candidate(sum([self._prices[job] or 0 for job in needed]), room.nodes, needed)


def spare(
    cluster: Cluster,
    loads: list[Load],
    victims: list[Job],
    lacks: Callable[[list[Job]], object] | None = None,
) -> list[Job]:
    """Put back, in this order, each victim without which the loads still fit."""
    needed = list(victims)
    with cluster.what_if():
        swap(cluster, victims, loads)
        for victim in victims:
            cluster.take(loads_held_by(victim))
            rest = [job for job in needed if job is not victim]
            if overbooked(loads) or (lacks and lacks(rest)):
                cluster.give(loads_held_by(victim))
            else:
                needed = rest
    return needed


def _cover_greedily(
    node: Node, options: list[tuple[float, int, int, Job]], short: int, lacking: dict[str, int]
) -> Victims | None:
    cost, victims = 0.0, []
    for price, _, gpus, job in options:
        helps = [(name, amount) for name, amount in node.jobs[job][2] if lacking.get(name, 0) > 0]
        if helps or (short > 0 and gpus):
            cost += price
            victims.append(job)
            short -= gpus
            for name, amount in helps:
                lacking[name] -= amount
    return (cost, victims) if short <= 0 and max(lacking.values()) <= 0 else None
