"""The adapter for Kubeflow's TrainJobs, which have no pod template of their own.

Trainer makes a JobSet even for a suspended one, and that shows its real shape. Until then, as in
the webhook, the shape is only estimated from its runtime.
"""

from typing import Any

import msgspec

from muster.formats.kubernetes.objects import (
    Json,
    PodTemplate,
)
from muster.formats.values import format_timestamp
from muster.kubernetes import marks
from muster.kubernetes.connection.api import JSON_PATCH
from muster.kubernetes.workloads.custom import count_at, typed_at, value_at
from muster.kubernetes.workloads.jobset import SHAPE, JobSetKind
from muster.kubernetes.workloads.kind import KubeWorkload, WorkloadGroup, Write, put, unsuspend
from muster.kubernetes.workloads.parents import Parents
from muster.policy.kubernetes import Pods, WorkloadKind

_SHAPE = WorkloadKind(
    api_version="trainer.kubeflow.org/v1alpha1",
    plural="trainjobs",
    pods=(Pods(at="spec.replicatedJobs.*"),),  # It has none.
    succeeded="Complete",
    pod_label=SHAPE.pod_label,
)
_MANAGER = "muster.internal/queue"
_GATES = {"schedulingGates": [{"name": marks.GATE}]}
_FIELDS = ("runtimePatches", "podTemplateOverrides", "podSpecOverrides")
"""Where Trainer 2.2, 2.1 and 2.0 take gates. The API server drops those that it does not know."""


class TrainJobKind(JobSetKind):
    shaped_by = "JobSet"

    def __init__(self, parents: Parents) -> None:
        super().__init__("TrainJob", _SHAPE)
        self._parents = parents

    def refine(self, workload: KubeWorkload, document: Json) -> None:
        spec, metadata = value_at(document, "spec"), workload.metadata
        workload.overrides = {field: typed_at(spec, field, list[Json]) for field in _FIELDS}
        kind = typed_at(spec, "runtimeRef.kind", str) or "ClusterTrainingRuntime"
        name = typed_at(spec, "runtimeRef.name", str)
        runtime = self._parents.runtime(kind, metadata.namespace, name)
        workload.groups = (_estimate(value_at(spec, "trainer"), runtime, _is_gated(workload)),)
        workload.problem = "Kubeflow Trainer has not made its JobSet. Is Trainer running?"
        workload.held = marks.USER in metadata.annotations

    def start(self, workload: KubeWorkload, admission: marks.Admission, node: str | None) -> Write:
        if _is_gated(workload):
            return unsuspend(workload, admission, [])
        # Before 2.2, Trainer takes no override in the write that unsuspends.
        names = [each.name for each in workload.templates]
        edits = [put("/metadata/resourceVersion", workload.metadata.resource_version)]
        for field, override in zip(_FIELDS, _overrides(names, admission.started), strict=True):
            edits.append(put(f"/spec/{field}", [*workload.overrides[field], override]))
        return Write("PATCH", workload.path, edits, JSON_PATCH)

    def override_edits(self, workload: KubeWorkload, like: KubeWorkload | None) -> list[Json]:
        edits = []
        for field, given in workload.overrides.items():
            own = list(filter(_is_own, like.overrides[field])) if like else []
            if own != list(filter(_is_own, given)):
                edits.append(put(f"/spec/{field}", [e for e in given if not _is_own(e)] + own))
        return edits


def _overrides(names: list[str], now: float) -> tuple[Json, Json, Json]:
    """Given no time, Trainer's webhook would rewrite the TrainJob, which its CRD then refuses."""
    jobs = [{"name": name, "template": {"spec": {"template": {"spec": _GATES}}}} for name in names]
    targets = {"targetJobs": [{"name": name} for name in names]}
    patch = {"template": {"spec": {"replicatedJobs": jobs}}}
    return (
        {"manager": _MANAGER, "time": format_timestamp(int(now)), "trainingRuntimeSpec": patch},
        targets | {"spec": _GATES},
        targets | _GATES,
    )


def _is_own(override: Any) -> bool:
    if value_at(override, "manager") is not None:
        return bool(override["manager"] == _MANAGER)
    rest = {key: value for key, value in override.items() if key != "targetJobs"}
    return rest in (_GATES, {"spec": _GATES})


def _is_gated(workload: KubeWorkload) -> bool:
    return any(_is_own(each) for given in workload.overrides.values() for each in given)


def _estimate(trainer: Any, runtime: Json | None, gated: bool) -> WorkloadGroup:
    """Its trainers' GPUs, on any node, so that what could run is never refused."""
    limits: Json = {}
    claims = ()
    for job in value_at(runtime, "template.spec.replicatedJobs") or ():
        for container in value_at(job, "template.spec.template.spec.containers") or ():
            if container.get("name") == "node":
                limits |= value_at(container, "resources.limits") or {}
                claims = value_at(job, "template.spec.template.spec.resourceClaims") or ()
    limits |= typed_at(trainer, "resourcesPerNode.limits", dict)
    devices = {"limits": {name: amount for name, amount in limits.items() if "/" in name}}
    spec = {
        "containers": [{"image": value_at(trainer, "image") or "", "resources": devices}],
        "resourceClaims": claims,
        "tolerations": [{"operator": "Exists"}],
    }
    template = msgspec.convert({"spec": spec | (_GATES if gated else {})}, PodTemplate)
    pods = count_at(trainer, "numNodes", count_at(runtime, "mlPolicy.numNodes"))
    return WorkloadGroup(name="node", pods=pods, template=template)
