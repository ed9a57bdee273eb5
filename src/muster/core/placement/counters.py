"""Keep placements under the caps of shared counters."""

from muster.core.state import Cluster


def too_low(cluster: Cluster, gpus: int) -> int:
    """The nodes on which this many more GPUs in use would break a cap."""
    weak = 0
    for counter in cluster.counters.values() if gpus else ():
        for draw, nodes in counter.by_draw:
            if gpus * draw > counter.cap - counter.drawn:
                weak |= nodes
    return weak


def room_for(cluster: Cluster, gpus: int, nodes: int) -> int:
    """Those of these nodes that have so many GPUs free, and could use them."""
    nodes &= cluster.free.at_least(gpus)
    return nodes & ~too_low(cluster, gpus) if nodes and cluster.counters else nodes


def most_room(cluster: Cluster, nodes: int) -> int:
    """The most GPUs that one of these nodes has free and could use, or -1 if none is up."""
    gpus = -1
    while nodes := room_for(cluster, gpus + 1, nodes):
        gpus += 1
    return gpus


def affordable(cluster: Cluster, nodes: int) -> float:
    """At most so many of these nodes' free GPUs could be used at once."""
    gpus, rest = 0.0, room_for(cluster, 1, nodes)
    for counter in reversed(cluster.counters.values()):  # The widest first.
        if (inside := counter.nodes & rest) and (draw := min(counter.by_draw)[0]):
            gpus += min(cluster.free.total(inside), max(0, counter.left) / draw)
            rest ^= inside
    return gpus + cluster.free.total(rest)


def within_caps(cluster: Cluster, layers: list[int], gpus: int, pods: int, keep: int) -> list[int]:
    """Cut down the pods that each node could hold, until no choice among them breaks a cap."""
    weak = too_low(cluster, gpus)
    layers = [layer & ~weak for layer in layers]
    tight = too_low(cluster, pods * gpus) & layers[0] if layers and pods > 1 else 0
    for counter in cluster.counters.values() if tight else ():  # The narrowest first.
        if not (inside := counter.nodes & tight and counter.nodes & layers[0]):
            continue
        draw = max(draw for draw, nodes in counter.by_draw if nodes & inside)
        if counter.left >= pods * gpus * draw:
            continue
        allowed = int(max(0, counter.left) // (gpus * draw)) if draw else 0
        held = [(sum(bool(layer & n.bit) for layer in layers), n) for n in cluster.each(inside)]
        for count, node in sorted(held, key=lambda pair: (not pair[1].bit & keep, -pair[0])):
            for layer in range(allowed, count):
                layers[layer] &= ~node.bit
            allowed = max(0, allowed - count)
    return [layer for layer in layers if layer]


def sharing_a_cap(cluster: Cluster, nodes: int) -> int:
    """These nodes, and those to which what they give back to a counter could be of use."""
    wider = nodes
    for counter in cluster.counters.values():
        if counter.nodes & nodes:
            wider |= counter.nodes
    return wider
