"""What every kind of workload looks like to the driver, and what its adapter must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Struct

from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.errors import InvalidInput
from muster.formats.kubernetes.objects import Json, Metadata, Pod, PodTemplate
from muster.kubernetes import marks
from muster.kubernetes.connection.api import JSON_PATCH, MERGE_PATCH
from muster.kubernetes.workloads.elastic import Elasticity

INDEX_LABEL = "batch.kubernetes.io/job-completion-index"


class WorkloadGroup(Struct, kw_only=True):
    """Identical pods, as many as are needed now."""

    name: str
    pods: int
    template: PodTemplate
    pointer: str = ""  # Of the template, in JSON Pointer form.
    later: int = 0  # So many of its pods appear only once others have run.
    pods_per_job: int = 1  # Where its pods come from several Jobs, or replicas of several hosts.
    once: bool = False  # A pod that succeeds is not followed by another, so its place is free.
    in_turn: bool = False  # Each of its pods may appear only once the one before is ready.
    stages: tuple["WorkloadGroup", ...] = ()  # They run after it, one by one, in its places.

    @property
    def annotations(self) -> dict[str, str]:
        return self.template.metadata.annotations if self.template.metadata else {}


class Replica(Struct, frozen=True):
    """Where a replica stands in an update that goes by ordinals."""

    revision: str
    standing: int  # It may take the room of one whose standing is lower. Old ones are below 0.


class KubeWorkload(Struct, kw_only=True):
    """One version of a Job, a custom resource, a plain pod or a group of pods."""

    kind: "KubeKind"
    metadata: Metadata
    id: str  # Of its job.
    keys: tuple[str, ...]  # What `Reader.owner` returns for its pods. The first identifies it.
    groups: tuple[WorkloadGroup, ...]
    suspended: bool
    outcome: JobState | None = None
    detail: str = ""  # About the outcome.
    started: Seconds | None = None
    settled: bool = True  # Its controller has acted on the suspension, and makes no more pods.
    resuming: bool = False  # It is unsuspended, and its controller has yet to say so in its status.
    stranded: bool = False  # Its work is done, but it must be unsuspended to be marked so.
    failing: bool = False  # Muster has told its controller to fail it.
    terminating: int = 0  # Pods that its controller is still waiting for.
    waits_for_old_pods: bool = False  # It makes no pod while an earlier one is terminating.
    problem: str = ""  # Why it cannot be queued yet.
    unsupported: str = ""  # A field with which it can never be queued, and the fix.
    held: bool = False  # It waits for Muster, even if it turns out to need no GPU.
    autoscales: bool = False  # Its groups are a minimum, and further pods are jobs of their own.
    outdated: bool = False  # It is a replica whose controller would now make another.
    exclusive: str = ""  # The node label of a domain that it shares with no other such workload.
    replica: Replica | None = None
    elastic: Elasticity | None = None
    parent: Metadata | None = None  # Its team and options count where the workload has none.
    overrides: dict[str, list[Json]] = {}  # By field, for a kind with no templates of its own.
    defaults: dict[str, Any] = {}  # Of JobSpec's fields.
    fixed: dict[str, Any] = {}  # Of those too, whatever its options say.

    def stretch(self, read: Callable[[], Elasticity | None]) -> None:
        """Give its last group the least size, if it is elastic and Muster places its pods."""
        try:
            sizes = read()
        except InvalidInput as error:
            self.unsupported = str(error)
            return
        if sizes and (self.suspended or marks.gated(self.groups[-1].template.spec)):
            self.elastic, self.groups[-1].pods = sizes, sizes.least

    @property
    def templates(self) -> list[WorkloadGroup]:
        """Its groups and their stages."""
        return [each for group in self.groups for each in (group, *group.stages)]

    @property
    def path(self) -> str:
        return self.kind.path(self.metadata.namespace, self.metadata.name)


class Write(Struct, frozen=True):
    method: str
    path: str
    body: Any
    content_type: str = ""


class KubeKind(ABC):
    name: str
    api_version: str
    plural: str
    suspend_path = ""
    """Dotted. Empty for plain pods, which are held by a gate and cannot be suspended."""
    counts_down = False
    """Whether `WorkloadGroup.pods` falls as pods succeed."""
    shaped_by = ""
    """The kind of the child that has its groups, if it has none of its own."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def collection(self) -> str:
        """The path that lists it in all namespaces."""
        return f"{self._root}/{self.plural}"

    def path(self, namespace: str, name: str) -> str:
        return f"{self._root}/namespaces/{namespace}/{self.plural}/{name}"

    @property
    def _root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else "/api/v1"

    @abstractmethod
    def decode(self, raw: bytes | msgspec.Raw) -> KubeWorkload: ...

    @abstractmethod
    def start(self, workload: KubeWorkload, admission: marks.Admission, node: str | None) -> Write:
        """The next write toward running a suspended workload. The last one carries the mark.

        `node` is given if all its pods can simply be sent there. Pods that arrive gated are given
        their nodes one by one.
        """

    @abstractmethod
    def stop(self, workload: KubeWorkload, admission: marks.Admission) -> Write | None:
        """The write that makes its controller remove its pods, if it has a controller."""

    def group_of(self, pod: Pod) -> str:
        return pod.metadata.annotations.get(marks.GROUP, "")

    def rank(self, pod: Pod, group: WorkloadGroup) -> int | None:
        """The pod's place in its group, if it has one."""
        return number(pod.metadata, INDEX_LABEL)

    def unit(self, pod: Pod) -> str:
        """Names the pods that an autoscaler adds together with this one."""
        return f"pod/{pod.metadata.name}"

    def propagation(self, pod: Pod) -> str:
        """How one of its pods is deleted."""
        return "Background"

    def override_edits(self, workload: KubeWorkload, like: KubeWorkload | None) -> list[Json]:
        """Make Muster's part of its `overrides` that of another version, or remove it."""
        return []


def number(metadata: Metadata, key: str) -> int | None:
    """The whole number in a label or an annotation, if there is one."""
    text = metadata.labels.get(key) or metadata.annotations.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def uid_key(namespace: str, uid: str) -> str:
    return f"{namespace}/{uid}"


def annotate(path: str, metadata: Metadata, changes: dict[str, str | None]) -> Write:
    return Write("PATCH", path, {"metadata": {"uid": metadata.uid, "annotations": changes}})


def delete(path: str, metadata: Metadata, **options: Any) -> Write:
    body = {"propagationPolicy": "Background", "preconditions": {"uid": metadata.uid}}
    return Write("DELETE", path, body | options)


def stop_with(workload: KubeWorkload, admission: marks.Admission, path: str, value: Any) -> Write:
    """Set the field at a dotted path, mark the run as over and drop any warning."""
    for key in reversed(path.split(".")):
        value = {key: value}
    notes = {marks.ADMISSION: admission.encode(), marks.STOP_AT: None, marks.STOP_REASON: None}
    metadata = {"resourceVersion": workload.metadata.resource_version, "annotations": notes}
    return Write("PATCH", workload.path, value | {"metadata": metadata}, MERGE_PATCH)


def unsuspend(workload: KubeWorkload, admission: marks.Admission, edits: list[Json]) -> Write:
    """Place and unsuspend in one write, unless the spec has changed since it was read.

    The condition is the generation, since the version also moves with every change of status,
    and a new workload's first one comes just as it is admitted. A stop of what is still suspended
    changes only the mark, so that is a condition too: a start that is delayed must not undo one.
    """
    metadata = workload.metadata
    patch: list[Json] = [
        {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
        {"op": "test", "path": "/metadata/generation", "value": metadata.generation},
    ]
    if metadata.annotations:
        mark = pointer("metadata", "annotations", marks.ADMISSION)
        patch.append(
            {"op": "test", "path": mark, "value": metadata.annotations.get(marks.ADMISSION)}
        )
        patch.append(put(mark, admission.encode()))
    else:
        patch.append({"op": "test", "path": "/metadata/annotations", "value": None})
        patch.append(put("/metadata/annotations", {marks.ADMISSION: admission.encode()}))
    patch += [*edits, put(pointer(*workload.kind.suspend_path.split(".")), False)]
    return Write("PATCH", workload.path, patch, JSON_PATCH)


def template_edits(
    group: WorkloadGroup, annotations: dict[str, str], gate: bool, drop: Collection[str] = ()
) -> list[Json]:
    """Give a template these annotations, and Muster's gate or not. Gates not to `drop` stay."""
    edits = []
    if group.template.metadata is None:
        edits.append(put(f"{group.pointer}/metadata", {"annotations": annotations}))
    elif had := group.annotations:  # One by one, since the driver drops long values of others'.
        at = f"{group.pointer}/metadata/annotations"
        edits += [{"op": "remove", "path": at + pointer(k)} for k in had if k not in annotations]
        edits += [put(at + pointer(k), v) for k, v in annotations.items() if had.get(k) != v]
    elif annotations:
        edits.append(put(f"{group.pointer}/metadata/annotations", annotations))
    before = [each.name for each in group.template.spec.scheduling_gates]
    others = [name for name in before if name != marks.GATE and name not in drop]
    after = [*others, marks.GATE] if gate else others
    if set(after) != set(before):
        gates = [{"name": name} for name in after]
        edits.append(put(f"{group.pointer}/spec/schedulingGates", gates))
    return edits


def put(path: str, value: Any) -> Json:
    """The JSON patch operation that sets a field, whether or not it exists."""
    return {"op": "add", "path": path, "value": value}


def pointer(*keys: str) -> str:
    """The JSON Pointer to a field."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
