"""Reads a Node: its GPU class, its place in the topology, its room and its health."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec.structs import replace

from muster.core.api.model import NODE_LEVEL, Health, NodeSpec
from muster.formats.gpu_names import SOLD_IN_TWO_SIZES, class_of_product
from muster.formats.kubernetes.conditions import faults_of
from muster.formats.kubernetes.dra.devices import GpuOffer, NodeDevices
from muster.formats.kubernetes.objects import Node, NodeSettings, NodeStatus, Taint
from muster.formats.kubernetes.requests import amounts, as_resources, gpu_resources, larger
from muster.policy import Policy

CLASS_LABEL = "muster/gpu-class"
HOSTNAME_LABEL = "kubernetes.io/hostname"
RESOURCE_LABEL = "muster/gpu-resource"
"""Set on a NodeSpec, never on a Node: the resource name under which it offers its GPUs."""
CLIQUE_LABEL = "nvidia.com/gpu.clique"
_DEVICES_LABEL = "muster/devices"
"""Likewise: a digest of its devices, so that its description changes whenever they do."""

_DETECTED = "nvidia.com/gpu.product"
PRODUCT_LABELS = (
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    _DETECTED,
)
LEVEL_LABELS = {
    "region": ("topology.kubernetes.io/region",),
    "zone": ("topology.kubernetes.io/zone",),
    "spine": ("topology.k8s.aws/network-node-layer-1",),
    "block": ("cloud.google.com/gce-topology-block", "topology.k8s.aws/network-node-layer-2"),
    "subblock": ("cloud.google.com/gce-topology-subblock",),
    "rack": (
        "cloud.google.com/gce-topology-subblock",
        "topology.k8s.aws/network-node-layer-4",
        "topology.k8s.aws/network-node-layer-3",
    ),
    "host": ("cloud.google.com/gce-topology-host",),
    "nvlink": (CLIQUE_LABEL,),
}
"""The labels that serve for a level of this name when a node has no `muster/LEVEL`."""

_AWS_MEMORY = ("karpenter.k8s.aws/instance-gpu-memory", "eks.amazonaws.com/instance-gpu-memory")
_SIZE = re.compile("[0-9]{1,9}")
_MEMORY_LABELS = ("nvidia.com/gpu.memory", *_AWS_MEMORY)
# Taints that say how a node is now, not whom it is for. They must never get a job rejected.
_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/unregistered",
    "cloud.google.com/impending-node-termination",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "status-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
    "readiness.k8s.io/",
    "node.cilium.io/agent-not-ready",
    "ebs.csi.aws.com/agent-not-ready",
    "efs.csi.aws.com/agent-not-ready",
)
UNKNOWN_CLASS = "gpu"


def node_specs(node: Node, policy: Policy, dra: NodeDevices | None = None) -> list[NodeSpec]:
    """Describe a node to the core, which knows one class to a node.

    A node that offers several GPU resources, as MIG's mixed strategy does, becomes one part for
    each: `NODE`, then `NODE/RESOURCE`. Its CPU, memory and pods are divided by number of devices.
    """
    labels, status = node.metadata.labels, node.status or NodeStatus()
    patterns = policy.kubernetes.gpu_resources
    allocatable = amounts(status.allocatable)
    installed = larger(allocatable, amounts(status.capacity))
    offers = {offer.resource: offer for offer in dra.offers} if dra else {}
    devices = {resource: len(offer.devices) for resource, offer in offers.items()}
    devices = devices or {n: installed[n] for n in gpu_resources(installed, patterns)} or {"": 0}
    room = as_resources(allocatable, patterns)
    settings = node.spec or NodeSettings()
    blocking = [taint for taint in settings.taints if taint.effect != "PreferNoSchedule"]
    lasting = [taint for taint in blocking if not _passes(taint.key, policy)]
    if any(taint.key == "node.kubernetes.io/out-of-service" for taint in blocking):
        health = Health.DOWN
    elif not status.condition("Ready"):
        health = Health.SILENT
    elif settings.unschedulable or lasting != blocking or (dra and dra.silent):
        health = Health.CORDONED
    else:
        health = Health.UP

    # A kubelet that has restarted posts 0, and a new one nothing, until the device plugin is up.
    silent = gpu_resources(dict.fromkeys(installed, 1), patterns) if "" in devices else []
    if "" in devices and not silent and any(map(labels.get, (CLASS_LABEL, *PRODUCT_LABELS))):
        silent = list(patterns)

    def part(resource: str, first: bool) -> NodeSpec:
        def share(amount: int) -> int:
            return amount * devices[resource] // sum(devices.values()) if resource else amount

        if offer := offers.get(resource):
            short, unhealthy = offer.name, offer.unhealthy
            gpu_class = _offered_class(labels, lasting, offer, offers.values(), policy)
            memory = offer.memory_mib
        else:
            short, unhealthy = _short(resource), devices[resource] - allocatable.get(resource, 0)
            gpu_class = _gpu_class(labels, lasting, resource, policy) if resource else ""
            memory = _gpu_memory(labels, resource) if resource else None
        own = {RESOURCE_LABEL: resource or next(iter(silent), "")}
        return NodeSpec(
            name=node.metadata.name if first else f"{node.metadata.name}/{short}",
            gpu_class=gpu_class,
            gpus=devices[resource],
            path=tuple(_domain(node, level, policy) for level in policy.topology),
            health=health,
            unhealthy_gpus=unhealthy,
            faults=faults_of(node, policy),
            cpu_millis=share(room.cpu_millis),
            memory_bytes=share(room.memory_bytes),
            pods=share(room.pods),
            other=tuple((name, share(amount)) for name, amount in room.other),
            gpu_memory_mib=memory,
            unreported_class=_gpu_class(labels, lasting, silent[0], policy) if silent else "",
            labels=labels | own | ({_DEVICES_LABEL: dra.digest} if dra else {}),
            taints=tuple((taint.key, taint.value, taint.effect) for taint in lasting),
        )

    return [part(resource, n == 0) for n, resource in enumerate(devices)]


def with_last_gpus(node: Node, before: Node | None, policy: Policy) -> Node:
    """Keep the GPUs that a node has stopped reporting, and cordon it until they are back.

    `before` is what this returned last time. GPUs that were sliced anew have not gone missing.
    """
    if not (before and before.status and node.status):
        return node
    now, then = (
        {name: found[name] for name in gpu_resources(found, policy.kubernetes.gpu_resources)}
        for found in (amounts(node.status.capacity), amounts(before.status.capacity))
    )
    if not now.items() < then.items():
        return node
    lost = {name: then[name] for name in then.keys() - now.keys()}
    status = replace(
        node.status,
        capacity=node.status.capacity | lost,
        allocatable=node.status.allocatable | lost,
    )
    return replace(
        node, spec=replace(node.spec or NodeSettings(), unschedulable=True), status=status
    )


def pool_of(labels: dict[str, str], policy: Policy) -> str:
    """The name of the autoscaled pool that a node with these labels is in, if any."""
    pools = policy.kubernetes.pools.items()
    return next((name for name, pool in pools if pool.node_labels.items() <= labels.items()), "")


def real_name(part: str) -> str:
    """The name of the Node that a NodeSpec is, or is a part of."""
    return part.partition("/")[0]


def offers_gpus(node: Node, policy: Policy) -> bool:
    """Whether a device plugin offers any."""
    allocatable = amounts(node.status.allocatable) if node.status else {}
    return bool(gpu_resources(allocatable, policy.kubernetes.gpu_resources))


def level_labels(level: str, policy: Policy) -> tuple[str, ...]:
    """The node labels that can name a domain at this level. The first that a node has counts."""
    if level == NODE_LEVEL:
        return (HOSTNAME_LABEL,)
    if level in policy.kubernetes.levels:
        return (policy.kubernetes.levels[level],)
    return (f"muster/{level}", *LEVEL_LABELS.get(level, ()))


def _passes(taint: str, policy: Policy) -> bool:
    named = policy.kubernetes.temporary_taints
    return taint.startswith(_PASSING_TAINTS) or any(fnmatchcase(taint, each) for each in named)


def _domain(node: Node, level: str, policy: Policy) -> str:
    # A node whose domain is unknown gets one of its own, so that `within` stays a promise.
    found = (node.metadata.labels.get(label) for label in level_labels(level, policy))
    return next(filter(None, found), f"({node.metadata.name})")


def _short(resource: str) -> str:
    return resource.rpartition("/")[2]


def _gpu_class(labels: dict[str, str], taints: list[Taint], resource: str, policy: Policy) -> str:
    if pool := pool_of(labels, policy):
        return policy.kubernetes.pools[pool].gpu_class
    named = (
        name
        for name, rules in policy.kubernetes.classes.items()
        if (rules.node_labels or rules.node_taints) and rules.node_labels.items() <= labels.items()
        if not rules.node_taints
        or any(own.matches(t.key, t.value, t.effect) for own in rules.node_taints for t in taints)
    )
    whole = labels.get(CLASS_LABEL) or next(named, None) or _product(labels, policy)
    if (short := _short(resource)).startswith("mig-"):
        return f"{whole}-{short.removeprefix('mig-')}"
    if short.endswith(".shared") and not whole.endswith("-shared"):
        return f"{whole}-shared"
    return whole


def _offered_class(
    labels: dict[str, str],
    taints: list[Taint],
    offer: GpuOffer,
    others: Iterable[GpuOffer],
    policy: Policy,
) -> str:
    """A node's labels tell the class, unless it has GPUs of several products."""
    if any(other.product != offer.product for other in others):
        labels = {}
    if offer.product:
        labels = labels | {_DETECTED: offer.product}
    return _gpu_class(labels, taints, f"mig-{offer.profile}" if offer.profile else "", policy)


def _product(labels: dict[str, str], policy: Policy) -> str:
    product = _product_name(labels)
    mib = next(filter(None, map(labels.get, _AWS_MEMORY)), "")
    # AWS gives both sizes one name. A policy whose quotas are in that name keeps it.
    if product in SOLD_IN_TWO_SIZES and _SIZE.fullmatch(mib):
        quotas = (q for team in policy.teams.values() for q in (team.guarantee, team.ceiling))
        product += "" if any(product in q for q in quotas) else f"-{round(int(mib) / 1024)}gb"
    shared = labels.get(_DETECTED, "").lower().endswith("-shared")
    shared |= "cloud.google.com/gke-gpu-sharing-strategy" in labels
    return (class_of_product(product) if product else UNKNOWN_CLASS) + "-shared" * shared


def _product_name(labels: dict[str, str]) -> str:
    # A slice is not a whole GPU, whatever the cloud's label calls the node.
    if "-mig-" in (detected := labels.get(_DETECTED, "").lower()):
        return detected
    product = next(filter(None, map(labels.get, PRODUCT_LABELS)), "").lower()
    size = labels.get("cloud.google.com/gke-gpu-partition-size")
    return f"{product}-mig-{size}" if size else product


def _gpu_memory(labels: dict[str, str], resource: str) -> int | None:
    sliced = _short(resource).startswith("mig-")
    for label in (f"{resource}.memory", *(() if sliced else _MEMORY_LABELS)):
        if _SIZE.fullmatch(labels.get(label, "")):
            return int(labels[label])
    named = resource if sliced else _product_name(labels)
    sizes = re.findall("(?<![0-9])([0-9]{1,5})gb", named)
    return int(sizes[-1]) * 1024 if sizes else None
