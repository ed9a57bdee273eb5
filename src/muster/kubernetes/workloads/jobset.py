"""The adapter for JobSets. Muster manages the parent, whose controller passes changes down."""

from typing import Any

from muster.formats.kubernetes.objects import Json, Pod
from muster.formats.kubernetes.requests import template_request
from muster.kubernetes.workloads.custom import CustomKind, count_at, typed_at, value_at
from muster.kubernetes.workloads.kind import INDEX_LABEL, KubeWorkload, WorkloadGroup, number
from muster.policy.kubernetes import Pods, WorkloadKind

_LABELS = "jobset.sigs.k8s.io/"
SHAPE = WorkloadKind(
    api_version="jobset.x-k8s.io/v1alpha2",
    plural="jobsets",
    pods=(Pods(at="spec.replicatedJobs.*", template="template.spec.template"),),
    succeeded="Completed",
    pod_label=_LABELS + "jobset-name",
)


class JobSetKind(CustomKind):
    def __init__(self, name: str = "JobSet", shape: WorkloadKind = SHAPE) -> None:
        super().__init__(name, shape)

    def read_group(self, item: Any, path: tuple[str, ...], pods: Pods) -> WorkloadGroup:
        group = super().read_group(item, path, pods)
        parallelism = count_at(item, "template.spec.parallelism")
        completions = count_at(item, "template.spec.completions", parallelism)
        group.name = str(value_at(item, "name") or group.name)
        group.pods_per_job = min(parallelism, completions)
        group.pods *= group.pods_per_job
        group.later = group.pods if value_at(item, "dependsOn") else 0
        group.once = completions <= parallelism
        return group

    def refine(self, workload: KubeWorkload, document: Json) -> None:
        """A stage that begins only once others are complete takes over their places."""
        restarts = value_at(document, "spec.failurePolicy")
        after: dict[str, set[str]] = {}
        for item in typed_at(document, "spec.replicatedJobs", list):
            own = after[str(value_at(item, "name"))] = set()
            for other in typed_at(item, "dependsOn", list):
                own |= after.get(name := str(value_at(other, "name")), set())
                own |= {name} if value_at(other, "status") == "Complete" else set()
        groups: list[WorkloadGroup] = []
        for group in workload.groups:
            group.once &= not (value_at(restarts, "maxRestarts") or value_at(restarts, "rules"))
            done = after.get(group.name, set())
            before = (g for g in groups if {g.name, *(s.name for s in g.stages)} <= done)
            if first := next((each for each in before if _can_share(each, group)), None):
                first.later += max(0, group.pods - first.pods)
                first.pods, first.once = max(first.pods, group.pods), False
                first.stages += (group,)
            else:
                groups.append(group)
        workload.groups = tuple(groups)

    def group_of(self, pod: Pod) -> str:
        return super().group_of(pod) or pod.metadata.labels.get(_LABELS + "replicatedjob-name", "")

    def rank(self, pod: Pod, group: WorkloadGroup) -> int | None:
        job, index = number(pod.metadata, _LABELS + "job-index"), number(pod.metadata, INDEX_LABEL)
        per_job = {s.name: s.pods_per_job for s in group.stages}.get(self.group_of(pod))
        return (
            None if job is None or index is None else job * (per_job or group.pods_per_job) + index
        )


def _can_share(first: WorkloadGroup, second: WorkloadGroup) -> bool:
    """Whether they want the same nodes and devices, and places that suit both take fewer."""
    a, b = (
        (s.node_selector, s.affinity, s.tolerations, s.runtime_class_name, s.resource_claims)
        for s in (first.template.spec, second.template.spec)
    )
    x, y = (
        {name: n for name, n in template_request(group.template.spec).items() if "/" in name}
        for group in (first, second)
    )
    if a != b or x.keys() != y.keys() or not (x or first.template.spec.resource_claims):
        return False
    pods = max(first.pods, second.pods)
    return all(pods * max(x[n], y[n]) < first.pods * x[n] + second.pods * y[n] for n in x)
