"""The `kubernetes` section of a policy."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from muster.core.api.model import Priority
from muster.core.api.policy.values import Count, Duration, PositiveDuration

MAX_POOL_NODES = 5000  # The most that Kubernetes supports in a cluster.


@dataclass(frozen=True)
class Toleration:
    key: str = ""
    """The taint's key. Empty, with `Exists`, for every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value must match."""
    value: str = ""
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    """The taint's effect. Empty for any."""

    def matches(self, key: str, value: str, effect: str) -> bool:
        return (
            self.effect in ("", effect)
            and self.key in ("", key)
            and (self.operator == "Exists" or self.value == value)
        )


@dataclass(frozen=True)
class GpuClass:
    node_labels: dict[str, str] = field(default_factory=dict)
    """A node with all these labels, and no `muster/gpu-class` label, is of this class."""
    node_taints: tuple[Toleration, ...] = ()
    """If any are given, such a node must also have a taint that one of these matches."""
    tolerations: tuple[Toleration, ...] = ()
    """Added to pods that are placed on this class's nodes."""


@dataclass(frozen=True)
class PoolTaint:
    key: str
    """The taint's key."""
    value: str = ""
    """The taint's value."""
    effect: Literal["NoSchedule", "NoExecute"] = "NoSchedule"
    """The taint's effect."""


@dataclass(frozen=True)
class NodePool:
    gpu_class: str
    """The class of its nodes, whatever their labels say."""
    gpus: Count
    """The GPUs in each node."""
    max_nodes: Count
    """The most nodes that the autoscaler may give it."""
    node_labels: dict[str, str]
    """Labels that all its nodes have, and no others together. List any that jobs select."""
    taints: tuple[PoolTaint, ...] = ()
    """The lasting taints of its nodes."""
    within: str = ""
    """The narrowest topology level that all its nodes are sure to share."""
    cpus: Count | None = None
    """The cores that jobs can have on each node. By default they count once the node is there."""
    memory_gib: Count | None = None
    """The memory that jobs can have on each node. By default it counts once the node is there."""
    gpu_memory_gib: Count | None = None
    """The memory of each GPU, for jobs that ask for a minimum."""
    gpu_resource: str = ""
    """The resource name of its GPUs. By default, the first of `gpu_resources`."""
    resources: dict[str, Count] = field(default_factory=dict)
    """Further resources of each node that jobs ask for, such as `vpc.amazonaws.com/efa`."""
    startup: PositiveDuration = 900
    """How long a job waits for new nodes before it gives back all its room."""
    retry: PositiveDuration = 300
    """How long after that no more nodes are asked of this pool."""

    def __post_init__(self) -> None:
        if not self.gpu_class or not self.gpus:
            raise ValueError("a pool needs a gpu_class and at least 1 GPU in each node.")
        if not self.node_labels:
            raise ValueError("a pool needs node_labels, by which its nodes are known.")
        if self.max_nodes > MAX_POOL_NODES:
            raise ValueError(f"max_nodes is over the limit of {MAX_POOL_NODES:,}.")


@dataclass(frozen=True)
class Kueue:
    queues: dict[str, str] = field(default_factory=dict)
    """The team for each `NAMESPACE/LOCALQUEUE`. A job that names no queue takes `default`."""
    priorities: dict[str, Priority] = field(default_factory=dict)
    """The priority for each WorkloadPriorityClass or PriorityClass."""


@dataclass(frozen=True)
class Pods:
    at: str
    """The dotted path of a group of pods. `*` stands for every item of a list or a map."""
    template: str = "template"
    """The path of the pod template inside the group."""
    count: tuple[str, ...] = ("replicas",)
    """Paths inside the group whose values, multiplied, give its pods. An absent one counts as 1."""


@dataclass(frozen=True)
class WorkloadKind:
    api_version: str
    """The kind's group and version, such as `kubeflow.org/v1`."""
    plural: str
    """Its name in the API's paths, such as `pytorchjobs`."""
    pods: tuple[Pods, ...]
    """Where its pod templates are."""
    suspend: str = "spec.suspend"
    """The dotted path of the switch that makes its controller remove its pods."""
    succeeded: str = "Succeeded"
    """The condition that is true once it has succeeded, or else `PATH=VALUE`."""
    failed: str = "Failed"
    """The condition that is true once it has failed, or else `PATH=VALUE`."""
    rank_label: str = ""
    """The pod label that holds a pod's rank in its group."""
    pod_label: str = ""
    """A label that names the workload on pods that it does not own directly."""
    pod_label_from: str = "metadata.name"
    """The path of the value that `pod_label` has."""

    def __post_init__(self) -> None:
        if "/" not in self.api_version:
            raise ValueError("api_version needs a group and a version, such as kubeflow.org/v1.")
        if not self.pods:
            raise ValueError("pods must say where at least one pod template is.")


@dataclass(frozen=True)
class SharedFolder:
    claim: str = ""
    """A PersistentVolumeClaim in each team's namespace. By default, the node's own folder."""
    read_only: bool = False
    """Whether jobs may only read it."""


@dataclass(frozen=True)
class Kubernetes:
    """How Muster reads and manages a cluster."""

    gpu_resources: tuple[str, ...] = ("nvidia.com/gpu",)
    """The resources that are GPUs. `nvidia.com/mig-*` makes each MIG profile a class of its own."""
    gpu_drivers: tuple[str, ...] = ("gpu.nvidia.com",)
    """The DRA drivers whose devices are GPUs."""
    levels: dict[str, str] = field(default_factory=dict)
    """The node label for each topology level, where it is not `muster/LEVEL` or a cloud's own."""
    classes: dict[str, GpuClass] = field(default_factory=dict)
    """GPU classes that are told by other node labels, or whose nodes are tainted."""
    pools: dict[str, NodePool] = field(default_factory=dict)
    """Node pools that an autoscaler grows and shrinks, by a name of your choice."""
    default_image: str = ""
    """The image in which commands and batch scripts run when they name none."""
    shared_folders: dict[str, SharedFolder] = field(default_factory=dict)
    """By path, the folders that such jobs see just as their submitters do."""
    runtime_class: str = ""
    """The RuntimeClass of their pods, such as `nvidia` on k3s."""
    placeholder_image: str = "registry.k8s.io/pause:3.10"
    """The image of the pods with which Muster asks for nodes and holds them."""
    temporary_taints: tuple[str, ...] = ()
    """Patterns of further taint keys that go by themselves. Jobs wait for such nodes."""
    kinds: dict[str, WorkloadKind] = field(default_factory=dict)
    """Further suspendable kinds, by name. One named like a built-in kind replaces it."""
    kueue: Kueue = field(default_factory=Kueue)
    """What Kueue's labels on jobs mean."""
    controllers: tuple[str, ...] = (
        "system:kube-controller-manager",
        "system:serviceaccount:kube-system:*",
        "system:serviceaccount:*:jobset-controller-manager",
        "system:serviceaccount:*:jobset-controller",
        "system:serviceaccount:*:training-operator",
        "system:serviceaccount:*:kubeflow-training-operator",
        "system:serviceaccount:*:kubeflow-trainer-controller-manager",
        "system:serviceaccount:*:mpi-operator",
        "system:serviceaccount:*:kuberay-operator",
    )
    """Patterns of the users that may create and unsuspend a managed workload's children."""
    appliers: tuple[str, ...] = ("kubectl-client-side-apply", "argocd-controller", "helm*")
    """Patterns of the field managers that apply manifests, besides all that do so server-side."""
    later_gates: tuple[str, ...] = ()
    """Patterns of scheduling gates that go only after Muster's, which then does not wait."""
    jobs_per_namespace: Count = 20_000
    """The most unended jobs that Muster takes from one namespace. Further ones wait outside."""
    explain_after: Duration = 3
    """How long a job waits before an Event says why."""
    refused_after: PositiveDuration = 30
    """How long the cluster may refuse to create or bind a pod before its job is taken back."""
    stalled_after: PositiveDuration = 120
    """How long a volume, an image or the like may keep a pod from starting before the same."""
    rollout_wait: Duration = 30
    """How long a Deployment's new replica waits for room before it takes an old replica's."""
    leftovers_after: Duration = 30
    """How long a finished workload's pods may go on running before Muster deletes them."""
    unqueued_pods: Literal["adopt", "delete"] = "adopt"
    """What becomes of a GPU pod that was created in a team's namespace without Muster's gate."""
    force_delete: bool = False
    """Whether to remove pods that hang on a failed node, with no proof that they have stopped."""

    def __post_init__(self) -> None:
        if self.default_image and not self.shared_folders:
            raise ValueError("default_image needs shared_folders, in which its jobs run.")
        for path in self.shared_folders:
            if not re.fullmatch(r"(/(?!\.\.?(/|$))[^/:]+)+/?", path):
                raise ValueError(f"shared folder {path} must be a full path, such as /home.")
        for name, pool in self.pools.items():
            if "/" in name:
                raise ValueError(f"the name of pool {name} may not have a slash.")
            resource = pool.gpu_resource or next(iter(self.gpu_resources), "*")
            if "*" in resource or not any(fnmatchcase(resource, p) for p in self.gpu_resources):
                raise ValueError(f"pool {name} needs a gpu_resource that is in gpu_resources.")
            for other, theirs in self.pools.items():
                if other != name and theirs.node_labels.items() <= pool.node_labels.items():
                    raise ValueError(f"the nodes of pool {name} would be pool {other}'s too.")
