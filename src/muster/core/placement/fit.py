"""Choose nodes from the free room: the fullest nodes and the tightest domain that fit."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from operator import itemgetter

from muster.core import tuning
from muster.core.placement import counters, parts
from muster.core.state import Cluster, Need, Node, Shape
from muster.core.state.cluster import Domain
from muster.core.state.loads import Binding, Bindings, pod_load

Layers = list[int]
"""The nodes that can hold at least one pod, at least two, and so on."""


def place(
    cluster: Cluster, shape: Shape, usable: int, protected: bool | None = None, keep: int = 0
) -> list[Node] | None:
    """A node for each pod, in rank order. Nodes in `keep` are used before any others."""
    lead = shape.lead
    if not cluster.free.at_least(lead.gpus) & lead.allowed & usable:
        return None
    if not (shape.wishes or cluster.last_resort):
        if shape.pods == 1 and not (cluster.scorer or cluster.counters or shape.parts):
            node = _place_pod(cluster, lead, usable, protected)
            return [node] if node else None
        return _place(cluster, shape, usable, protected, keep)
    for nodes in choices(cluster, shape, usable):
        if found := _place(cluster, shape, nodes, protected, keep):
            return found
    return None


def choices(cluster: Cluster, shape: Shape, usable: int) -> Iterator[int]:
    """Ever less wished-for sets of nodes to try, down to all that are usable."""
    tried = {0}
    tiers = [[*wish(), -1] for wish in shape.wishes]
    for masks in product(*tiers, (~cluster.last_resort, -1)):
        nodes = usable
        for wished in masks:
            nodes &= wished
        if nodes not in tried:
            tried.add(nodes)
            yield nodes


def _place(
    cluster: Cluster, shape: Shape, usable: int, protected: bool | None, keep: int
) -> list[Node] | None:
    lead = shape.lead
    if shape.pods == 1:
        return _place_one(cluster, shape, usable, protected)
    if len(shape.needs) == 1 and not shape.parts:
        depth = cluster.depth(shape.spec.within)
        return _place_group(cluster, lead, usable, max(depth, cluster.depth(lead.within)), keep)
    least = shape.whole_gpus + sum(n.pods * n.group.gpu_thousandths for n in shape.needs) // 1000
    for depth in range(len(cluster.levels) + 1, cluster.depth(shape.spec.within) - 1, -1):
        inside = [domain.nodes & usable for domain in cluster.domains(depth)]
        sized = [(cluster.free.total(nodes), nodes) for nodes in inside if nodes & lead.allowed]
        for free, nodes in sorted(sized, key=lambda pair: (-(pair[1] & keep).bit_count(), pair[0])):
            shared = cluster.each(nodes & cluster.shared) if shape.parts else ()
            most = free + sum(len(node.devices) for node in shared)
            if most >= least and (found := _place_groups(cluster, shape, nodes, keep)):
                return found
    return None


def _place_one(
    cluster: Cluster, shape: Shape, usable: int, protected: bool | None
) -> list[Node] | None:
    need, scorer = shape.lead, cluster.scorer
    capped = usable & ~counters.too_low(cluster, need.gpus or need.part)
    if scorer and scorer.wanted:
        if best := scorer.best(shape.gpu_class, need, capped):
            return _among_alike(cluster, need, best[0] & capped, best[1], protected)
        if capped == usable:
            return None
    if need.part:
        binding = _place_part(cluster, need, usable, protected)
        return Bindings([binding[0]], [binding[1]]) if binding else None
    node = _place_pod(cluster, need, capped, protected)
    return [node] if node else None


def _among_alike(
    cluster: Cluster, need: Need, nodes: int, used: int, protected: bool | None
) -> list[Node]:
    """Of nodes with the same free room, take one that keeps racks whole and recall cheap."""
    node = cluster.levels and _place_pod(cluster, need, nodes, protected)
    node = node or next(cluster.each(nodes & need.allowed))
    return Bindings([node], [parts.slot_using(node, used)]) if need.part else [node]


def _place_part(
    cluster: Cluster, need: Need, usable: int, protected: bool | None = None
) -> Binding | None:
    """Join the fullest shared GPU that has room, or else begin to share another."""
    if binding := parts.tightest(cluster, need, usable):
        return binding
    whole = Need(need.group, 1, 1, need.extras, allowed=need.allowed)
    node = _place_pod(cluster, whole, usable & ~counters.too_low(cluster, 1), protected)
    return (node, node.next_slot) if node else None


def _place_pod(cluster: Cluster, need: Need, usable: int, protected: bool | None) -> Node | None:
    masks = cluster.free.masks
    fitting = cluster.free.at_least(need.gpus) & need.allowed & usable
    # Protected and recallable jobs keep to their own nodes, so that a recall frees whole ones.
    alike = fitting
    if protected is not None:
        alike &= cluster.pinned if protected else ~cluster.pinned
    idle: list[int] = []
    for nodes in (alike, fitting ^ alike):
        for free in range(need.gpus, len(masks) - 1):
            if not nodes:
                break
            tightest = nodes & ~masks[free + 1]
            nodes ^= tightest
            for node in cluster.each(tightest):
                if free == node.spec.gpus and free:
                    idle.append(tightest)
                    break
                if not node.room or node.holds(need, 1):
                    return node
    for nodes in idle:
        if found := _place_group(cluster, need, nodes, 0, 0, pods=1):
            return found[0]
    return None


def by_difficulty(shape: Shape) -> list[Need]:
    return sorted(shape.needs, key=lambda need: (-need.gpus, -need.part, need.allowed.bit_count()))


def _place_groups(cluster: Cluster, shape: Shape, usable: int, keep: int) -> list[Node] | None:
    """Try the largest pods first, and failing that those with the fewest nodes to choose from."""
    largest = by_difficulty(shape)
    for needs in (largest, sorted(largest, key=lambda need: need.allowed.bit_count())):
        chosen: dict[Need, list[Binding]] = {}
        with cluster.what_if():
            for need in needs:
                if not (bindings := _take_group(cluster, need, usable, keep)):
                    break
                chosen[need] = bindings
        if len(chosen) == len(needs):
            return in_rank_order(shape, chosen)
    return None


def in_rank_order(shape: Shape, chosen: dict[Need, list[Binding]]) -> list[Node]:
    bindings = [binding for need in shape.needs for binding in chosen[need]]
    nodes = [node for node, _ in bindings]
    return Bindings(nodes, [slot for _, slot in bindings]) if shape.parts else nodes


def _take_group(cluster: Cluster, need: Need, usable: int, keep: int) -> list[Binding]:
    """Take the room for a group's pods, if all of them fit."""
    depth = cluster.depth(need.within)
    if not need.part:
        nodes = _place_group(cluster, need, usable, depth, keep) or []
        cluster.take([pod_load(need, node) for node in nodes])
        return [(node, -1) for node in nodes]
    for domain in cluster.domains(depth):
        bindings: list[Binding] = []
        loads = []
        while len(bindings) < need.pods and (
            binding := _place_part(cluster, need, usable & domain.nodes)
        ):
            bindings.append(binding)
            loads.append(pod_load(need, *binding))
            cluster.take(loads[-1:])
        if len(bindings) == need.pods:
            return sorted(bindings, key=lambda binding: cluster.path(binding[0]))
        cluster.give(loads)
    return []


def _place_group(
    cluster: Cluster, need: Need, usable: int, depth: int, keep: int, pods: int = 0
) -> list[Node] | None:
    """Go by GPUs alone, and count other resources node by node only if that choice fails."""
    pods = pods or need.pods
    usable &= need.allowed & cluster.free.at_least(need.gpus)
    if need.gpus:
        layers = [bits & usable for bits in cluster.free.masks[need.gpus :: need.gpus]]
        if cluster.counters:
            layers = counters.within_caps(cluster, layers, need.gpus, pods, keep)
        nodes = _fill(cluster, [layer for layer in layers if layer], pods, depth, keep)
        if not nodes or all(n.holds(need, pods) >= held for n, held in Counter(nodes).items()):
            return nodes
    layers = []
    for node in cluster.each(usable):
        held = node.holds(need, pods)
        layers += [0] * (held - len(layers))
        for layer in range(held):
            layers[layer] |= node.bit
    if need.gpus and cluster.counters:
        layers = counters.within_caps(cluster, layers, need.gpus, pods, keep)
    return _fill(cluster, layers, pods, depth, keep)


def slots(layers: Layers, nodes: int) -> int:
    """How many pods these nodes hold between them."""
    if len(layers) == 1:
        return (layers[0] & nodes).bit_count()
    return sum([(layer & nodes).bit_count() for layer in layers])


def _fill(cluster: Cluster, layers: Layers, pods: int, depth: int, keep: int) -> list[Node] | None:
    if slots(layers, -1) < pods:
        return None
    if keep := keep & layers[0]:
        for domain in cluster.domains(depth):
            if domain.nodes & keep and slots(layers, domain.nodes) >= pods:
                kept = min(pods, slots(layers, domain.nodes & keep))
                nodes = _spread(cluster, domain, depth, [layer & keep for layer in layers], kept)
                others = [layer & ~keep for layer in layers]
                nodes += _spread(cluster, domain, depth, others, pods - kept)
                return sorted(nodes, key=cluster.path)
    # Go down for as long as some domain holds them all, and take the fullest of the last.
    if 1 < pods <= len(layers):
        return _on_nodes(cluster, layers, layers[pods - 1], pods)
    alike = len(layers) if layers[0] == layers[-1] else 1  # Idle nodes need be counted only once.
    counted = layers[:1] if alike > 1 else layers
    fitting, reached = [(0, cluster.domains(0)[0])], 0
    while reached < len(cluster.levels):
        if len(fitting) > tuning.DOMAINS_OPENED:
            fitting.sort(key=itemgetter(0))
        below: list[tuple[int, Domain]] = []
        for opened, (_, domain) in enumerate(fitting):
            # The lowest level needs no way further down, so the fullest domains above it will do.
            if below and opened >= tuning.DOMAINS_OPENED and reached == len(cluster.levels) - 1:
                break
            for child in domain.children.values():
                if (
                    child.nodes & layers[0]
                    and (held := alike * slots(counted, child.nodes)) >= pods
                ):
                    below.append((held, child))
        if not below:
            break
        fitting, reached = below, reached + 1
    if reached < depth and pods > 1:
        return None
    nodes = _spread(cluster, min(fitting, key=itemgetter(0))[1], reached, layers, pods)
    return sorted(nodes, key=cluster.path) if pods > 1 else nodes


def _spread(cluster: Cluster, domain: Domain, depth: int, layers: Layers, pods: int) -> list[Node]:
    """Use as few of the domain's parts as possible, and the tightest fit for the last pods."""
    if not pods:
        return []
    inside = domain.nodes & layers[0]
    if depth >= len(cluster.levels):
        return _on_nodes(cluster, layers, inside, pods)
    parts = [(slots(layers, c.nodes), c) for c in domain.children.values() if c.nodes & inside]
    parts.sort(key=lambda part: part[0])
    nodes: list[Node] = []
    while parts[-1][0] < pods:
        held, child = parts.pop()
        nodes += _spread(cluster, child, depth + 1, layers, held)
        pods -= held
    last = next(child for held, child in parts if held >= pods)
    return nodes + _spread(cluster, last, depth + 1, layers, pods)


def _on_nodes(cluster: Cluster, layers: Layers, inside: int, pods: int) -> list[Node]:
    """The same among nodes, where the layers say at once which are roomiest and tightest."""
    nodes: list[Node] = []
    held = len(layers)
    while held < pods or not layers[pods - 1] & inside:
        while not (roomiest := layers[held - 1] & inside):
            held -= 1
        node = cluster.by_bit[roomiest.bit_length() - 1]
        nodes += [node] * held
        inside, pods = inside ^ node.bit, pods - held
    tightest = layers[pods - 1] & inside
    for layer in layers[pods:]:
        if tightest & ~layer:
            tightest &= ~layer
            break
    return nodes + [cluster.by_bit[(tightest & -tightest).bit_length() - 1]] * pods
