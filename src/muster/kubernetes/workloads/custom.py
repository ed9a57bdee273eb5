"""The adapter for suspendable custom resources, which a few lines of policy describe."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from muster.core.api.lifecycle import JobState
from muster.errors import InvalidInput
from muster.formats.kubernetes.objects import Json, Metadata, Pod, PodTemplate
from muster.kubernetes import marks
from muster.kubernetes.workloads import elastic
from muster.kubernetes.workloads.kind import (
    KubeKind,
    KubeWorkload,
    WorkloadGroup,
    Write,
    number,
    pointer,
    stop_with,
    template_edits,
    uid_key,
    unsuspend,
)
from muster.policy.kubernetes import Pods, WorkloadKind

_MULTIKUEUE = "kueue.x-k8s.io/multikueue"


class CustomKind(KubeKind):
    def __init__(self, name: str, shape: WorkloadKind) -> None:
        self.name, self.api_version, self.plural = name, shape.api_version, shape.plural
        self.suspend_path, self.shape = shape.suspend, shape

    def decode(self, raw: bytes | msgspec.Raw) -> KubeWorkload:
        document = msgspec.json.decode(raw, type=Json)
        metadata = msgspec.convert(document.get("metadata"), Metadata)
        keys = [uid_key(metadata.namespace, metadata.uid)]
        if self.shape.pod_label and (label := value_at(document, self.shape.pod_label_from)):
            keys.append(self.label_key(metadata.namespace, label))
        success = JobState.SUCCEEDED if _holds(document, self.shape.succeeded) else None
        workload = KubeWorkload(
            kind=self,
            metadata=metadata,
            id=f"{metadata.namespace}/{self.name.lower()}/{metadata.name}",
            keys=tuple(keys),
            groups=tuple(
                self.read_group(item, path, pods)
                for pods in self.shape.pods
                for path, item in _find(document, pods.at.split("."))
            ),
            suspended=value_at(document, self.suspend_path) is True,
            outcome=JobState.FAILED if _holds(document, self.shape.failed) else success,
        )
        for path in ("spec.managedBy", "spec.runPolicy.managedBy"):
            if value_at(document, path) == _MULTIKUEUE:
                workload.unsupported = f"{path}: Muster does not work with MultiKueue. Remove it."
        self.refine(workload, document)
        return workload

    def refine(self, workload: KubeWorkload, document: Json) -> None:
        """Add what a few lines of policy cannot say."""

    def read_group(self, item: Any, path: tuple[str, ...], pods: Pods) -> WorkloadGroup:
        where = ".".join((*path, pods.template))
        try:
            template = msgspec.convert(value_at(item, pods.template), PodTemplate)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"{where} is not a pod template: {error}.") from None
        return WorkloadGroup(
            name=".".join(path[-2:]),
            pods=math.prod(count_at(item, key) for key in pods.count),
            template=template,
            pointer=pointer(*path, *pods.template.split(".")),
        )

    def label_key(self, namespace: str, value: str) -> str:
        return f"{namespace}/{self.shape.pod_label}/{value}"

    def start(self, workload: KubeWorkload, admission: marks.Admission, node: str | None) -> Write:
        # Always by gate: JobSet, for one, accepts no change to a template's affinity.
        edits = []
        for group in workload.templates:
            own = {marks.WORKLOAD: workload.metadata.uid, marks.GROUP: group.name}
            drop = marks.queue_gates(group.template.spec)
            edits += template_edits(group, group.annotations | own, True, drop)
        return unsuspend(workload, admission, edits)

    def stop(self, workload: KubeWorkload, admission: marks.Admission) -> Write:
        return stop_with(workload, admission, self.suspend_path, True)

    def rank(self, pod: Pod, group: WorkloadGroup) -> int | None:
        return number(pod.metadata, self.shape.rank_label)


class PyTorchJobKind(CustomKind):
    def __init__(self) -> None:
        shape = WorkloadKind(
            api_version="kubeflow.org/v1",
            plural="pytorchjobs",
            suspend="spec.runPolicy.suspend",
            pods=(Pods(at="spec.pytorchReplicaSpecs.*"),),
            rank_label="training.kubeflow.org/replica-index",
        )
        super().__init__("PyTorchJob", shape)

    def refine(self, workload: KubeWorkload, document: Json) -> None:
        for group in workload.groups:
            group.once = True
        workers = [group for group in workload.groups if group.name.endswith(".Worker")]
        others = [group for group in workload.groups if group not in workers]
        if workers and (policy := typed_at(document, "spec.elasticPolicy", dict)):
            status = typed_at(document, "status.replicaStatuses.Worker", dict)
            workload.groups, masters = (*others, *workers), sum(group.pods for group in others)
            sizes = workload.metadata, workers[0].pods, masters
            workload.stretch(lambda: elastic.of_pytorch_job(policy, status, *sizes))


def value_at(document: Any, path: str) -> Any:
    return next((value for _, value in _find(document, path.split("."))), None)


def typed_at(document: Any, path: str, kind: Any) -> Any:
    """A text, a list or a mapping, which is empty if it is absent."""
    try:
        return msgspec.convert(value_at(document, path) or kind(), kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{path}: {error}.") from None


def count_at(document: Any, path: str, default: int = 1) -> int:
    count = value_at(document, path)
    if count is not None and (type(count) is not int or count < 0):
        raise InvalidInput(f"{path} must be a whole number of pods.")
    return default if count is None else count


def _find(
    value: Any, keys: list[str], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not keys:
        yield path, value
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            if child is not None and keys[0] in ("*", str(key)):
                yield from _find(child, keys[1:], (*path, str(key)))


def _holds(document: Json, test: str) -> bool:
    path, by_field, wanted = test.partition("=")
    if by_field:
        return str(value_at(document, path)) == wanted
    return any(
        (value_at(condition, "type"), value_at(condition, "status")) == (test, "True")
        for _, condition in _find(document, ["status", "conditions", "*"])
    )
