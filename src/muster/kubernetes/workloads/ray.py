"""The adapters for RayClusters and RayJobs, and for the workers that Ray's autoscaler adds."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec

from muster.core.api.lifecycle import JobState
from muster.formats.kubernetes.objects import Container, Json, Pod, PodTemplate, Requirements
from muster.kubernetes import marks
from muster.kubernetes.workloads.custom import CustomKind, count_at, typed_at, value_at
from muster.kubernetes.workloads.kind import KubeWorkload, WorkloadGroup
from muster.kubernetes.workloads.pods import PodKind
from muster.policy.kubernetes import Pods, WorkloadKind

_REPLICA_LABEL = "ray.io/worker-group-replica-name"
_CLUSTER = WorkloadKind(
    api_version="ray.io/v1",
    plural="rayclusters",
    pods=(Pods(at="spec.headGroupSpec", count=()), Pods(at="spec.workerGroupSpecs.*")),
    pod_label="ray.io/cluster",
)
_JOB = replace(
    _CLUSTER,
    plural="rayjobs",
    pods=tuple(replace(p, at=p.at.replace("spec", "spec.rayClusterSpec")) for p in _CLUSTER.pods),
    succeeded="status.jobDeploymentStatus=Complete",
    failed="status.jobDeploymentStatus=Failed",
    pod_label_from="status.rayClusterName",
)
_AUTOSCALER = {"requests": {"cpu": "500m", "memory": "512Mi"}}
_SUBMITTER = {"requests": {"cpu": "500m", "memory": "200Mi"}}


class RayKind(CustomKind):
    def __init__(self, name: str) -> None:
        super().__init__(name, _JOB if name == "RayJob" else _CLUSTER)
        self._cluster = "spec.rayClusterSpec" if name == "RayJob" else "spec"

    def refine(self, workload: KubeWorkload, document: Json) -> None:
        cluster = value_at(document, self._cluster)
        workload.autoscales = value_at(cluster, "enableInTreeAutoscaling") is True
        groups = {group.name: group for group in workload.groups}
        for index, item in enumerate(typed_at(cluster, "workerGroupSpecs", list)):
            if group := groups.get(f"workerGroupSpecs.{index}"):
                group.pods_per_job = count_at(item, "numOfHosts") or 1
                group.pods = _replicas(item, workload.autoscales) * group.pods_per_job
        sidecars = []  # KubeRay adds these to the head.
        if workload.autoscales:
            sidecars.append(value_at(cluster, "autoscalerOptions.resources") or _AUTOSCALER)
        if value_at(document, "spec.submissionMode") == "SidecarMode":
            sidecars.append(_SUBMITTER)
        for head in (group for group in workload.groups if group.name.endswith("headGroupSpec")):
            spec = head.template.spec
            for resources in sidecars:
                added = Container(
                    image=spec.containers[0].image if spec.containers else "",
                    resources=msgspec.convert(resources, Requirements),
                )
                spec.containers += (added,)
        if self.shape is _JOB:
            _refine_job(workload, document)

    def unit(self, pod: Pod) -> str:
        if replica := pod.metadata.labels.get(_REPLICA_LABEL):
            return f"pods/{pod.metadata.labels.get(_CLUSTER.pod_label)}-{replica}"
        return super().unit(pod)


def _replicas(item: Any, autoscales: bool) -> int:
    """What the autoscaler adds to the minimum is queued by itself."""
    least = count_at(item, "minReplicas", 0)
    if value_at(item, "suspend") is True:
        return 0
    wanted = count_at(item, "replicas", 0)
    return least if autoscales else max(least, min(wanted, count_at(item, "maxReplicas", wanted)))


def _refine_job(workload: KubeWorkload, document: Json) -> None:
    if value_at(document, "status.jobDeploymentStatus") == "ValidationFailed":
        workload.outcome = JobState.FAILED
    if workload.outcome is JobState.FAILED:
        workload.detail = str(value_at(document, "status.message") or "")
    if value_at(document, "spec.submissionMode") == "InteractiveMode":
        workload.unsupported = (
            "spec.submissionMode: KubeRay cannot suspend a RayJob that waits in InteractiveMode. "
            "Use another mode, or a RayCluster."
        )
    elif value_at(document, "spec.shutdownAfterJobFinishes") is not True:
        workload.unsupported = (
            "spec.shutdownAfterJobFinishes: set it to true, or KubeRay cannot suspend the RayJob."
        )


class AddedWorkersKind(PodKind):
    """One worker, or one replica of several hosts, that its cluster can do without."""

    def gather_added(
        self, pods: Collection[Pod], key: str, size: int, parent: KubeWorkload
    ) -> KubeWorkload:
        first = min(pods, key=lambda pod: (pod.metadata.created, pod.metadata.name))
        template = PodTemplate(first.spec, first.metadata)
        unit = parent.kind.unit(first)
        return KubeWorkload(
            kind=self,
            metadata=first.metadata,
            id=f"{first.metadata.namespace}/{unit}",
            keys=(key,),
            groups=(WorkloadGroup(name="", pods=max(size, len(pods)), template=template),),
            suspended=any(marks.queue_gates(pod.spec) for pod in pods),
            problem=f"It has {len(pods)} of its {size} hosts." if len(pods) < size else "",
            parent=parent.metadata,
            defaults={"name": unit.partition("/")[2]},
            fixed=_ADDED | {"part_of": parent.id},
        )

    def group_of(self, pod: Pod) -> str:
        return ""


_ADDED: Json = {"interruptible": True, "restartable": False, "time_limit": None}
_ADDED |= {"after_ok": (), "after_any": (), "array": "", "segment_pods": 0, "segment_within": ""}
