"""Reads a cluster under one policy: which workloads are Muster's, and what job each one is."""

from collections.abc import Collection
from functools import reduce

import msgspec
from msgspec.structs import replace

from muster.core.api.model import JobSpec, PodGroup
from muster.core.api.policy.teams import ResourceQuota, lineage
from muster.errors import InvalidInput
from muster.formats.job_options import MAX_PODS
from muster.formats.kubernetes.filters import REQUIRED, pod_filter, selects
from muster.formats.kubernetes.launches import RESTARTS
from muster.formats.kubernetes.nodes import HOSTNAME_LABEL
from muster.formats.kubernetes.objects import Json, Metadata, Pod
from muster.formats.kubernetes.options import (
    KUEUE,
    MIN_PODS,
    PREFIX,
    level_of,
    namespace_teams,
    read_options,
    team_of,
)
from muster.formats.kubernetes.requests import (
    Amounts,
    as_resources,
    gpu_resources,
    larger,
    template_request,
)
from muster.formats.kubernetes.sizes import check_size
from muster.kubernetes import marks
from muster.kubernetes.dra.jobs import may_claim_gpus, with_claims
from muster.kubernetes.workloads.custom import CustomKind, PyTorchJobKind
from muster.kubernetes.workloads.elastic import written_on
from muster.kubernetes.workloads.job import JobKind
from muster.kubernetes.workloads.jobset import JobSetKind
from muster.kubernetes.workloads.kind import KubeKind, KubeWorkload, WorkloadGroup, uid_key
from muster.kubernetes.workloads.leader_workers import LeaderWorkersKind, in_set
from muster.kubernetes.workloads.parents import inheriting
from muster.kubernetes.workloads.pods import PodKind, is_outdated
from muster.kubernetes.workloads.probes import startup_seconds
from muster.kubernetes.workloads.ray import AddedWorkersKind, RayKind
from muster.kubernetes.workloads.surroundings import Surroundings
from muster.kubernetes.workloads.trainjob import TrainJobKind
from muster.policy import Policy

JOBS, PODS = JobKind(), PodKind()
LEADER_WORKERS, ADDED_WORKERS = LeaderWorkersKind(), AddedWorkersKind()
NODE_OWNERS = ("DaemonSet", "Node")
"""Their pods belong to a node, not to a team."""


class Reader:
    def __init__(self, policy: Policy, surroundings: Surroundings | None = None) -> None:
        self.policy = policy
        self.teams = namespace_teams(policy)
        """By managed namespace."""
        self.gpu_resources = policy.kubernetes.gpu_resources
        self.surroundings = surroundings or Surroundings()
        # A TrainJob is listed after the JobSet that has its shape.
        built_in = (JobSetKind(), TrainJobKind(self.surroundings.parents), PyTorchJobKind())
        self._custom: dict[str, CustomKind] = {
            k.name: k for k in (*built_in, RayKind("RayJob"), RayKind("RayCluster"))
        }
        for name, shape in policy.kubernetes.kinds.items():
            self._custom[name] = CustomKind(name, shape)
        self.kinds: dict[str, KubeKind] = {"Job": JOBS, **self._custom, "Pod": PODS}

    def read(self, kind: str, document: Json) -> KubeWorkload:
        try:
            return self.kinds[kind].decode(msgspec.json.encode(document))
        except msgspec.ValidationError as error:
            raise InvalidInput(f"This {kind} cannot be understood: {error}.") from None

    def gather(self, pods: Collection[Pod]) -> KubeWorkload | None:
        """Make one workload of the pods that share a key, unless they have lost their leader."""
        parents = self.surroundings.parents
        if in_set(first := next(iter(pods)).metadata):
            return LEADER_WORKERS.gather_group(pods, parents)
        workload = PODS.gather(pods, parents.set_of(first))
        workload.outdated = is_outdated(workload.metadata, parents)
        return workload

    def owner(self, pod: Metadata) -> str | None:
        """The key of the workload that a pod says it belongs to, or None for a plain pod."""
        if uid := pod.annotations.get(marks.WORKLOAD):
            return uid_key(pod.namespace, uid)
        for kind in self._custom.values():
            if value := pod.labels.get(kind.shape.pod_label):
                return kind.label_key(pod.namespace, value)
        owner = pod.controller
        if owner and (self.owner_kind(pod) or owner.kind in NODE_OWNERS):
            return uid_key(pod.namespace, owner.uid)
        return None

    def owner_kind(self, metadata: Metadata) -> KubeKind | None:
        """That of its controller, if Muster queues that kind."""
        owner = metadata.controller
        kind = self.kinds.get(owner.kind) if owner else None
        return kind if owner and kind and kind is not PODS and kind.group == owner.group else None

    def is_child(self, workload: KubeWorkload) -> bool:
        """Whether it says that it is part of another workload, which is then the one to manage."""
        if workload.kind is PODS:
            return self.owner(workload.metadata) is not None
        return self.owner_kind(workload.metadata) not in (None, JOBS)

    def uses_gpus(self, workload: KubeWorkload) -> bool:
        requests = (self.request(workload, group) for group in workload.groups)
        found = any(gpu_resources(request, self.gpu_resources) for request in requests)
        found = found or any(RESTARTS in group.annotations for group in workload.groups)
        templates = (group.template.spec for group in workload.groups)
        claims = self.surroundings.claims
        return found or may_claim_gpus(workload.metadata, templates, claims, self.policy)

    def asks_to_queue(self, workload: KubeWorkload) -> bool:
        """Whether it is labelled for the queue, and its team has quota of what is not a GPU."""
        metadata, teams = workload.metadata, self.policy.teams
        labelled = any(k.startswith((PREFIX, f"{KUEUE}queue-name")) for k in metadata.labels)
        if not (labelled and workload.kind.suspend_path and metadata.namespace in self.teams):
            return False
        try:
            names = lineage(teams, team_of(metadata, self.policy, self.teams))
        except InvalidInput:
            return False
        return any(teams[name].resources != ResourceQuota() for name in names)

    def manages(self, workload: KubeWorkload) -> bool:
        return (
            workload.metadata.namespace in self.teams
            and not self.is_child(workload)
            and (workload.held or self.uses_gpus(workload) or self.asks_to_queue(workload))
        )

    def request(self, workload: KubeWorkload, group: WorkloadGroup) -> Amounts:
        """What each of a group's pods will ask for, once the API server has filled it in."""
        spec = self.surroundings.with_runtime_class(group.template.spec)
        namespace = workload.metadata.namespace
        request = template_request(spec, self.surroundings.container_defaults(namespace))
        request |= self.surroundings.claims.request(namespace, spec, self.policy.kubernetes)
        return reduce(larger, (self.request(workload, stage) for stage in group.stages), request)

    def requests(self, workload: KubeWorkload, observed: dict[str, Amounts]) -> dict[str, Amounts]:
        """By group. `observed` is as for `spec`."""
        return {
            group.name: larger(self.request(workload, group), observed.get(group.name, {}))
            for group in workload.groups
        }

    def spec(
        self,
        workload: KubeWorkload,
        ran: float = 0,
        observed: dict[str, Amounts] | None = None,
        options: bool = True,
        running: bool = False,
    ) -> JobSpec:
        """Raise `InvalidInput` if it cannot be a job.

        `ran` is the time of its earlier runs. `observed` is what their pods really asked for, by
        group, which is more than the template if a webhook adds containers. One that is `running`
        is counted even if its claims would be refused.
        """
        metadata = self._inherited(workload)
        if options and workload.unsupported:
            raise InvalidInput(workload.unsupported)
        groups = [group for group in workload.groups if group.pods]
        if (pods := sum(group.pods for group in groups)) > MAX_PODS:
            raise InvalidInput(f"{pods:,} pods are over the limit of {MAX_PODS:,} in a job.")
        templates = [group.template for group in workload.templates]
        fields: Json = {"name": metadata.name} | workload.defaults
        if options:
            fields |= read_options(metadata, templates, self.policy, ran)
        if fields.get("retries"):
            raise InvalidInput("muster/retries: on Kubernetes, use the Job's backoffLimit.")
        # Names that users choose are their namespace's alone.
        prefix = f"{metadata.namespace}/"
        for field in fields.keys() & {"array", "service"}:
            fields[field] = prefix + fields[field]
        for field in fields.keys() & {"after_ok", "after_any"}:
            fields[field] = tuple(prefix + name.removeprefix(prefix) for name in fields[field])
        if options and workload.exclusive:
            fields["within"] = self._exclusive_level(workload.exclusive)
        fields |= {"startup": startup_seconds(workload)} | workload.fixed
        if sizes := workload.elastic:
            more = max(0, min(sizes.most, sizes.useful) - workload.groups[-1].pods)
            fields["max_pods"] = min(MAX_PODS, pods + more)
        sources = metadata, *(template.metadata for template in templates)
        if options and workload.kind is not JOBS and MIN_PODS in written_on(*sources):
            raise InvalidInput(f"{MIN_PODS}: only a Job can have that. Remove it.")
        requests = self.requests(workload, observed or {})
        if any("/mig-" in name for request in requests.values() for name in request):
            fields.setdefault("min_gpu_memory_mib", 1)  # With no size, only whole GPUs are tried.
        containers = (c for t in templates for c in t.spec.init_containers + t.spec.containers)
        spec = JobSpec(
            id=workload.id,
            team=team_of(metadata, self.policy, self.teams),
            submitted=metadata.created,
            groups=tuple(
                self._pod_group(workload, group, requests[group.name]) for group in groups
            ),
            user=metadata.annotations.get(marks.USER, ""),
            images=tuple(dict.fromkeys(filter(None, (each.image for each in containers)))),
            **fields,
        )
        check_size(spec, running)
        specs = {group.name: group.template.spec for group in groups}
        claims, namespace = self.surroundings.claims, metadata.namespace
        return with_claims(spec, specs, namespace, claims, self.policy, running)

    def _inherited(self, workload: KubeWorkload) -> Metadata:
        metadata, parent = workload.metadata, workload.parent
        if not parent and workload.kind is PODS and (own := self.surroundings.parents.of(metadata)):
            parent = own.metadata
        return inheriting(metadata, parent) if parent else metadata

    def _exclusive_level(self, label: str) -> str:
        if level := level_of(label, self.policy):
            return level
        raise InvalidInput(
            f"exclusive-topology: {label} is the label of no topology level. "
            "Name it under kubernetes.levels in the policy."
        )

    def _pod_group(
        self, workload: KubeWorkload, group: WorkloadGroup, request: Amounts
    ) -> PodGroup:
        namespace = workload.metadata.namespace
        if len(resources := gpu_resources(request, self.gpu_resources)) > 1:
            raise InvalidInput(f"A pod can use one kind of GPU, not {' and '.join(resources)}.")
        spec = self.surroundings.with_runtime_class(group.template.spec)
        if spec.node_name and workload.kind.suspend_path and workload.suspended:
            raise InvalidInput("nodeName goes around the queue. Use a nodeSelector instead.")
        own = marks.unpinned(spec.affinity, group.annotations.get(marks.PINNED))
        where = pod_filter(replace(spec, affinity=own), "".join(resources), self.policy.kubernetes)
        for each in (group, *group.stages):
            if volumes := self.surroundings.volume_affinities(namespace, each.template.spec):
                where = replace(where, affinities=(*where.affinities, *volumes))
        amounts = as_resources(request | _one_to_a_node(namespace, group), self.gpu_resources)
        return PodGroup(
            name=group.name,
            pods=group.pods,
            gpus=amounts.gpus,
            cpu_millis=amounts.cpu_millis,
            memory_bytes=amounts.memory_bytes,
            other=amounts.other,
            where=where,
        )


def _one_to_a_node(namespace: str, group: WorkloadGroup) -> Amounts:
    """Pods that shun their own kind each take a resource of which a node has only one."""
    labels = group.template.metadata.labels if group.template.metadata else {}
    terms = ((group.template.spec.affinity or {}).get("podAntiAffinity") or {}).get(REQUIRED) or ()
    return {
        f"one:anti-affinity {namespace} {msgspec.json.encode(selector).decode()}": 1
        for term in terms
        if term.get("topologyKey") == HOSTNAME_LABEL
        and selects(selector := term.get("labelSelector"), labels)
    }
