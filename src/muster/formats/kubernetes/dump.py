"""Turns what `kubectl get nodes,jobs --all-namespaces` printed into a scenario."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from muster.core.api.model import Health, JobSpec, NodeSpec, PodGroup
from muster.errors import InvalidInput
from muster.formats.columns import MAX_GPUS_PER_NODE
from muster.formats.documents import parse_documents
from muster.formats.imported import (
    MAX_IMPORT_BYTES,
    ImportAccount,
    Skip,
    assemble,
    require_jobs,
    require_level,
)
from muster.formats.job_options import MAX_PODS
from muster.formats.kubernetes.filters import PodFilter, pod_filter
from muster.formats.kubernetes.nodes import level_labels, node_specs
from muster.formats.kubernetes.objects import Job, JobStatus, Node, NodeStatus
from muster.formats.kubernetes.options import namespace_teams, read_options, team_of
from muster.formats.kubernetes.requests import (
    GPU_RESOURCE,
    as_resources,
    gpu_resources,
    template_request,
)
from muster.formats.scenario import Scenario, ScenarioJob
from muster.formats.text import MIB, decode_json, read_text
from muster.formats.values import MAX_COUNT, MAX_SECONDS, quote
from muster.policy import Policy
from muster.policy.kubernetes import Kubernetes

COMMAND = "kubectl get nodes,jobs --all-namespaces --output json"
MAX_YAML_BYTES = 16 * MIB

_LEVELS = ("zone", "spine", "block", "rack", "nvlink")
_UNREADABLE = "cannot be understood"


class _Envelope(msgspec.Struct):
    kind: str = ""
    items: list[msgspec.Raw] | None = None


def import_kubectl(paths: Sequence[Path], policy: Policy | None) -> tuple[Scenario, ImportAccount]:
    """With no policy, namespaces are teams and the nodes show the topology and GPU resources."""
    account, source = ImportAccount(), ", ".join(map(str, paths))
    nodes, jobs = _read(paths, account)
    rules = policy or Policy(topology=_topology(nodes), kubernetes=Kubernetes(_offered(nodes)))
    cluster = _cluster(nodes, rules, account)
    if not cluster:
        problem = f"{source}: no node with GPUs. Make the dump with: {COMMAND}"
        raise InvalidInput("\n  ".join([problem, *account.skip_lines()]))
    reader, replayed = _JobReader(rules, cluster, jobs, account), []
    for name, job in jobs.items():
        try:
            replayed.append(reader.read(name, job))
        except Skip as skip:
            account.skip(f"Job {name}", skip)
        except InvalidInput as error:
            account.skip(f"Job {name}", Skip(_UNREADABLE, str(error)))
    require_jobs(replayed, account, source)
    healthy = [
        msgspec.structs.replace(node, health=Health.UP, labels=node.labels if policy else {})
        for node in cluster
    ]
    return assemble(rules, healthy, replayed, account), account


def _read(paths: Sequence[Path], account: ImportAccount) -> tuple[dict[str, Node], dict[str, Job]]:
    found: dict[str, dict[str, Any]] = {"Node": {}, "Job": {}}
    for path in paths:
        for number, (listed_kind, raw) in enumerate(_items(path), 1):
            account.rows += 1
            where = f"{path.name}, object {number}"
            try:
                kind = msgspec.json.decode(raw, type=_Envelope).kind or listed_kind
                if kind not in found:
                    raise Skip("is neither a Node nor a Job", quote(kind))
                item: Any = msgspec.json.decode(raw, type=Node if kind == "Node" else Job)
                name = "/".join(filter(None, (item.metadata.namespace, item.metadata.name)))
                if not re.fullmatch(r"[\w./-]+", name):
                    raise Skip(_UNREADABLE, f"{quote(name)} is not a name")
                earlier = found[kind].get(name)
                if kind == "Job" and earlier and earlier.metadata.created != item.metadata.created:
                    name, earlier = f"{name}.{item.metadata.created:.0f}", None  # Made again.
                found[kind][name] = item
                if earlier:
                    raise Skip("repeats another object, and replaces it")
            except (msgspec.DecodeError, RecursionError) as error:
                account.skip(where, Skip(_UNREADABLE, str(error)))
            except Skip as skip:
                account.skip(where, skip)
    return found["Node"], found["Job"]


def _items(path: Path) -> Iterator[tuple[str, bytes | msgspec.Raw]]:
    """Each object, as JSON, with the kind that its list implies."""
    text = read_text(path, MAX_IMPORT_BYTES)
    if text[:1000].lstrip().startswith("{"):
        documents = re.split(r"(?<=\})\n+(?=\{)", text)  # Several dumps may share a file.
    elif len(text) > MAX_YAML_BYTES:
        limit = f"the limit of {MAX_YAML_BYTES // MIB} MiB for YAML"
        raise InvalidInput(f"{path}: larger than {limit}. Use JSON: {COMMAND}")
    else:
        trees = parse_documents(text, str(path))
        documents = [json.dumps(tree.plain()) for tree in trees]
    for document in documents:
        try:
            envelope = decode_json(document, _Envelope, str(path))
        except msgspec.ValidationError:
            raise InvalidInput(f"{path}: not a dump of objects. Make one with: {COMMAND}") from None
        if envelope.items is None:
            yield "", document.encode()
        for item in envelope.items or ():
            yield envelope.kind.removesuffix("List"), item


def _topology(nodes: dict[str, Node]) -> tuple[str, ...]:
    labels = {label for node in nodes.values() for label in node.metadata.labels}
    return tuple(level for level in _LEVELS if labels.intersection(level_labels(level, Policy())))


def _offered(nodes: dict[str, Node]) -> tuple[str, ...]:
    statuses = (node.status or NodeStatus() for node in nodes.values())
    names = {name for status in statuses for name in status.capacity | status.allocatable}
    found = sorted(filter(GPU_RESOURCE.fullmatch, names))
    return tuple(dict.fromkeys((*Kubernetes.gpu_resources, *found)))


def _cluster(nodes: dict[str, Node], policy: Policy, account: ImportAccount) -> list[NodeSpec]:
    cluster: list[NodeSpec] = []
    for name, node in nodes.items():
        try:
            parts = [
                part for part in node_specs(node, policy) if 0 < part.gpus <= MAX_GPUS_PER_NODE
            ]
            for part in parts:
                _require_in_range(part.pods, part.cpu_millis, part.memory_bytes)
        except InvalidInput as error:
            account.skip(f"Node {name}", Skip(_UNREADABLE, str(error)))
            continue
        if not parts:
            account.skip(f"Node {name}", Skip("is a node with no GPU"))
        # A dump that leaves out a node's CPU, memory or pods does not mean that it has none.
        cluster += (
            msgspec.structs.replace(
                part,
                cpu_millis=part.cpu_millis or None,
                memory_bytes=part.memory_bytes or None,
                pods=part.pods or None,
            )
            for part in parts
        )
    return cluster


def _require_in_range(count: int | None, cpu_millis: int | None, memory_bytes: int | None) -> None:
    """That of a scenario's tables."""
    limits = (count, MAX_COUNT), (cpu_millis, 1000 * MAX_COUNT), (memory_bytes, 2**62 - 1)
    if not all(0 <= (amount or 0) <= most for amount, most in limits):
        raise InvalidInput("an amount of a resource is negative or too large.")


class _JobReader:
    def __init__(
        self, policy: Policy, cluster: list[NodeSpec], jobs: dict[str, Job], account: ImportAccount
    ) -> None:
        self.policy, self.cluster, self.account = policy, cluster, account
        self.teams = namespace_teams(policy)
        self.classes: dict[PodFilter, tuple[str, ...]] = {}
        # A dump does not say when it was made, but that was no earlier than anything in it.
        self.dumped = max((t for job in jobs.values() for t in _times(job) if t), default=0)

    def read(self, name: str, job: Job) -> ScenarioJob:
        policy, metadata, template = self.policy, job.metadata, job.spec.template
        request, patterns = template_request(template.spec), policy.kubernetes.gpu_resources
        if not (resources := gpu_resources(request, patterns)):
            raise Skip("uses no GPU")
        created, start, end = _times(job)
        if start is None or (job.spec.suspend and end is None):
            raise Skip("has not started or is suspended, so its length is unknown")
        if policy.teams and metadata.namespace not in self.teams:
            raise Skip("is in a namespace that no team has")
        pods = min(job.spec.parallelism, job.spec.completions or job.spec.parallelism)
        if not 0 < pods <= MAX_PODS or not created or (end or self.dumped) - start > MAX_SECONDS:
            raise Skip("a time or a size is out of range")
        fields = read_options(metadata, [template], policy)
        if bad := [k for k, v in fields["labels"].items() if not k or re.search("[,;|=]", k + v)]:
            raise InvalidInput(f"{quote(bad[0])} or its value cannot be in a label.")
        where = pod_filter(template.spec, resources[0], policy.kubernetes)
        fields.setdefault("classes", self.classes_for(where))
        if 0 < (job.spec.active_deadline_seconds or 0) <= MAX_SECONDS:  # More means never.
            fields.setdefault("time_limit", job.spec.active_deadline_seconds)
        for key in ("after_ok", "after_any"):
            fields[key] = tuple(f"{metadata.namespace}/{other}" for other in fields.get(key, ()))
        takes = as_resources(request, patterns)
        _require_in_range(takes.gpus, takes.cpu_millis, takes.memory_bytes)
        group = PodGroup(
            pods=pods, gpus=takes.gpus, cpu_millis=takes.cpu_millis, memory_bytes=takes.memory_bytes
        )
        team = team_of(metadata, policy, self.teams) if policy.teams else metadata.namespace
        if end is None:
            self.account.changed["Jobs still running, kept with their length so far"] += 1
        spec = JobSpec(
            id=name, team=team or "default", submitted=created, groups=(group,), **fields
        )
        require_level(spec, policy)
        return ScenarioJob(
            spec, max((end or self.dumped) - start, 0), recorded_wait=start - created
        )

    def classes_for(self, where: PodFilter) -> tuple[str, ...]:
        """A scenario has no selectors or taints, so they become the classes that they allow."""
        if where not in self.classes:
            allowed: set[str] = set()
            for node in self.cluster:
                if node.gpu_class not in allowed and not where.rules_out(node):
                    allowed.add(node.gpu_class)
            self.classes[where] = tuple(sorted(allowed))
        if not self.classes[where]:
            self.account.changed["Jobs whose selectors match no node, let run on any class"] += 1
        return self.classes[where]


def _times(job: Job) -> tuple[float, float | None, float | None]:
    """When it was created, started and ended."""
    status = job.status or JobStatus()
    ended = status.condition("Failed") or status.condition("Complete")
    start, end = status.start_time, status.completion_time or (ended and ended.last_transition_time)
    return (
        job.metadata.created,
        start.timestamp() if start else None,
        end.timestamp() if end else None,
    )
