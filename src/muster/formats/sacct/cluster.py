"""Works out a cluster's nodes from where and when its jobs ran."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from muster.core.api.model import NodeSpec
from muster.errors import InvalidInput
from muster.formats.columns import MAX_GPUS_PER_NODE
from muster.formats.sacct.record import Record
from muster.formats.sbatch import spellings

MAX_NODES = 200_000
MAX_NODES_OF_ALL_JOBS = 50_000_000

_NODE_LIST = re.compile(r"[][\w.,-]+")
Use = tuple[float, float, int]  # Start, end and GPUs.


def infer_cluster(records: Sequence[Record], untyped: str) -> tuple[list[NodeSpec], list[str]]:
    """The nodes, and each record's class: its GPUs' type, or else that seen on its first node."""
    if sum(record.nodes for record in records) > MAX_NODES_OF_ALL_JOBS:
        raise InvalidInput(
            f"These jobs' nodes add up to over the limit of {MAX_NODES_OF_ALL_JOBS:,}. "
            "Import a shorter period."
        )
    types: dict[str, str] = {}
    for record in (record for record in records if record.gpu_type):
        types |= dict.fromkeys(_hosts(record.node_list, record.nodes), record.gpu_type)
        _require_few(len(types))
    classes = []
    on_host: dict[str, dict[str, list[Use]]] = defaultdict(lambda: defaultdict(list))
    in_class: dict[str, list[Use]] = defaultdict(list)
    widest: Counter[str] = Counter()
    for record in records:
        hosts, start = _hosts(record.node_list, record.nodes), record.start or 0
        gpu_class = record.gpu_type or types.get(hosts[0] if hosts else "", untyped)
        classes.append(gpu_class := re.sub(r"[\s,;|]+", "-", gpu_class))
        end, per_node = start + max(record.elapsed or 0, 0.5), -(-record.gpus // record.nodes)
        in_class[gpu_class].append((start, end, record.gpus))
        widest[gpu_class] = max(widest[gpu_class], per_node)
        use = (start, end, per_node)
        for host in hosts if len(hosts) == record.nodes else ():
            on_host[gpu_class][host].append(use)
        _require_few(len(on_host[gpu_class]))
    shared = Counter(host for hosts in on_host.values() for host in hosts)
    nodes = []
    for gpu_class in sorted(in_class):
        sizes = _sizes(on_host[gpu_class], widest[gpu_class], _peak(in_class[gpu_class]))
        for host, gpus in sizes.items():
            # A node has one class, so a machine with several types of GPU becomes several nodes.
            name = (
                host if shared[host] == 1 and host in on_host[gpu_class] else f"{host}-{gpu_class}"
            )
            nodes.append(NodeSpec(name=name, gpu_class=gpu_class, gpus=gpus))
    return nodes, classes


@lru_cache(64)
def _hosts(node_list: str, nodes: int) -> list[str]:
    """None, if the list is malformed or names more than the job had."""
    try:
        return spellings.hosts(node_list, nodes) if _NODE_LIST.fullmatch(node_list) else []
    except InvalidInput:
        return []


def _sizes(uses: dict[str, list[Use]], widest: int, peak: int) -> dict[str, int]:
    """Each node has what it was seen to hold at once, or what its class's nodes commonly hold.

    Records with no node list get as many more nodes as the busiest moment needs.
    """
    sizes = {host: min(_peak(uses[host]), MAX_GPUS_PER_NODE) for host in sorted(uses)}
    common = Counter(sizes.values())
    usual = max(common, key=lambda gpus: (common[gpus], gpus), default=0)
    sizes = {host: max(gpus, usual) for host, gpus in sizes.items()}
    size = max(widest, usual)
    missing = max(math.ceil((peak - sum(sizes.values())) / size), widest > max(common, default=0))
    _require_few(missing)
    return sizes | {f"unnamed{number + 1}": size for number in range(missing)}


def _peak(uses: list[Use]) -> int:
    steps = sorted(
        [(start, gpus) for start, _, gpus in uses] + [(end, -gpus) for _, end, gpus in uses]
    )
    return max(accumulate(change for _, change in steps))


def _require_few(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise InvalidInput(f"These jobs ran on more than the limit of {MAX_NODES:,} nodes.")
