"""A scenario's nodes and jobs as Kubernetes objects."""

from dataclasses import replace
from typing import Any

from benchmarks.race.contenders import CLASS_LABEL, GPU, level_label
from tests.referee.scenario import Job, Node, Scenario

Object = dict[str, Any]


def side_by_side(scenario: Scenario, copies: int) -> Scenario:
    """Each copy has its own topology domains. The teams and their quotas stay as they are."""

    def copy_of(node: Node, prefix: str) -> Node:
        domains = {level: prefix + path for level, path in node.domains.items()}
        return replace(node, name=prefix + node.name, domains=domains)

    prefixes = ["", *(f"c{number}-" for number in range(1, copies))]
    nodes = [copy_of(node, prefix) for prefix in prefixes for node in scenario.nodes.values()]
    jobs = [replace(job, name=p + job.name) for job in scenario.jobs.values() for p in prefixes]
    return replace(scenario, nodes={n.name: n for n in nodes}, jobs={j.name: j for j in jobs})


def node_manifest(node: Node) -> Object:
    labels = {level_label(level): path.replace("/", ".") for level, path in node.domains.items()}
    room = {"cpu": "208", "memory": "1872Gi", "pods": "110", GPU: str(node.gpus)}
    ready = [{"type": "Ready", "status": "True"}]
    return {
        "metadata": {"name": node.name, "labels": labels | {CLASS_LABEL: node.gpu_class}},
        "status": {"capacity": room, "allocatable": room, "conditions": ready},
    }


def job_manifest(job: Job, suspend: bool) -> Object:
    labels = {
        "muster/priority": job.priority,
        "muster/interruptible": str(job.interruptible).lower(),
        CLASS_LABEL: job.gpu_class,
        "kueue.x-k8s.io/queue-name": "main",
        "kueue.x-k8s.io/priority-class": job.priority,
    }
    annotations = {"muster/time-limit": f"{job.time_limit:g}s"} if job.time_limit else {}
    pod_annotations = {}
    if job.within:
        annotations["muster/within"] = job.within
        pod_annotations["kueue.x-k8s.io/podset-required-topology"] = level_label(job.within)
    container = {"name": "main", "image": "none", "resources": {"limits": {GPU: job.gpus_per_pod}}}
    pod = {"restartPolicy": "Never", "containers": [container]}
    return {
        "metadata": {"name": job.name, "labels": labels, "annotations": annotations},
        "spec": {
            "suspend": suspend,
            "parallelism": job.pods,
            "completions": job.pods,
            "completionMode": "Indexed",
            "template": {"metadata": {"annotations": pod_annotations}, "spec": pod},
        },
    }
