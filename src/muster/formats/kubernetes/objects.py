"""The fields of Kubernetes objects that Muster reads. Decoding skips all the others."""

from datetime import datetime
from typing import Any

from msgspec import Struct, convert

Json = dict[str, Any]
Quantities = dict[str, str | int | float]


class Part(Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class Owner(Part):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    api_version: str = ""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


class Metadata(Part):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()

    @property
    def created(self) -> float:
        return self.creation_timestamp.timestamp() if self.creation_timestamp else 0

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    def owned_by(self, group: str, kind: str) -> bool:
        """Kinds of different API groups can have the same name."""
        return any(
            o.controller and o.kind == kind and o.group == group for o in self.owner_references
        )

    def older_than(self, other: "Metadata") -> bool:
        """Whether this is an earlier version of the same object. Versions are decimal numbers."""
        mine, theirs = self.resource_version, other.resource_version
        return (len(mine), mine) < (len(theirs), theirs)


class Object(Part):
    metadata: Metadata


class Condition(Part):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class ObjectStatus(Part):
    conditions: tuple[Condition, ...] = ()

    def condition(self, name: str, status: str = "True") -> Condition | None:
        return next((c for c in self.conditions if c.type == name and c.status == status), None)


class Requirements(Part):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Part):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"


class Probe(Part):
    initial_delay_seconds: int = 0
    period_seconds: int = 10
    failure_threshold: int = 3


class Container(Part):
    name: str = ""
    image: str = ""
    resources: Requirements | None = None
    restart_policy: str = ""
    ports: tuple[Port, ...] = ()
    startup_probe: Probe | None = None
    readiness_probe: Probe | None = None


class Named(Part):
    name: str = ""


class PodClaim(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class VolumeClaim(Part):
    claim_name: str = ""


class Volume(Part):
    persistent_volume_claim: VolumeClaim | None = None


class PodSpec(Part):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Requirements | None = None
    overhead: Quantities = {}
    runtime_class_name: str = ""
    priority_class_name: str = ""
    scheduler_name: str = "default-scheduler"
    host_network: bool = False
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Json | None = None
    tolerations: tuple[Json, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    volumes: tuple[Volume, ...] = ()


class _Expression(Part):
    key: str = ""
    operator: str = ""
    values: list[str] | None = None


class _Selector(Part):
    match_labels: dict[str, str] | None = None
    match_expressions: list[_Expression] | None = None
    match_fields: list[_Expression] | None = None


class _Terms(Part):
    node_selector_terms: list[_Selector] | None = None  # Of a node affinity.
    label_selector: _Selector | None = None  # Of a pod affinity.


class _NodeAffinity(Part):
    required_during_scheduling_ignored_during_execution: _Terms | None = None


class _PodAffinity(Part):
    required_during_scheduling_ignored_during_execution: list[_Terms] | None = None


class _Affinity(Part):
    node_affinity: _NodeAffinity | None = None
    pod_anti_affinity: _PodAffinity | None = None


class _Placing(Part):
    """The shape of what a PodSpec keeps as JSON, so that it can be written back whole."""

    affinity: _Affinity | None
    tolerations: tuple[dict[str, str | int | None], ...]


class PodTemplate(Part):
    spec: PodSpec
    metadata: Metadata | None = None

    def __post_init__(self) -> None:
        """The API server checks a pod, but not a template in a custom resource with no schema."""
        convert(self.spec, _Placing, from_attributes=True)


class Exit(Part):
    exit_code: int = 0
    message: str = ""


class Waiting(Part):
    reason: str = ""
    message: str = ""


class ContainerState(Part):
    waiting: Waiting | None = None
    terminated: Exit | None = None


class ContainerStatus(Part):
    name: str = ""
    state: ContainerState | None = None
    allocated_resources: Quantities = {}


class PodStatus(ObjectStatus):
    phase: str = "Pending"
    reason: str = ""
    start_time: datetime | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class Pod(Object):
    spec: PodSpec
    status: PodStatus | None = None

    @property
    def phase(self) -> str:
        return self.status.phase if self.status else "Pending"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class Taint(Part):
    key: str = ""
    value: str = ""
    effect: str = ""


class NodeSettings(Part):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(ObjectStatus):
    capacity: Quantities = {}
    allocatable: Quantities = {}


class Node(Object):
    spec: NodeSettings | None = None
    status: NodeStatus | None = None


class JobSettings(Part):
    template: PodTemplate
    suspend: bool = False
    parallelism: int = 1
    completions: int | None = None
    active_deadline_seconds: int | None = None
    managed_by: str | None = None
    pod_replacement_policy: str = ""
    completion_mode: str = ""


class JobStatus(ObjectStatus):
    start_time: datetime | None = None
    completion_time: datetime | None = None
    active: int = 0
    succeeded: int = 0
    terminating: int = 0
    uncounted_terminated_pods: dict[str, list[str]] = {}


class Job(Object):
    spec: JobSettings
    status: JobStatus | None = None

    @property
    def pods_needed(self) -> int:
        """Completions survive a suspend, so this shrinks as the Job goes on."""
        if self.spec.completions is None:
            return self.spec.parallelism
        left = self.spec.completions - (self.status.succeeded if self.status else 0)
        return max(0, min(self.spec.parallelism, left))
