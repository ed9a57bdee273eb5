"""Writes an edit or a hold on the workload itself, so that the cluster stays the truth about it."""

from collections.abc import Callable
from typing import Any

from muster.core.api.model import JobSpec, PodGroup
from muster.errors import MusterError
from muster.formats.kubernetes.objects import Json, Metadata
from muster.formats.kubernetes.options import GPUS_NOTE, HOLD, LABEL_VALUE, NAME, PODS_NOTE, PREFIX
from muster.formats.kubernetes.requests import CLAIMED, gpu_resources
from muster.formats.values import format_duration, format_timestamp
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.state.index import Index
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.workloads.lean import lean_pod
from muster.kubernetes.workloads.reader import JOBS
from muster.kubernetes.writing.writes import pod_path

_KEYS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": (NAME, str),
    "held": (HOLD, lambda held: str(held).lower()),
    "priority": (f"{PREFIX}priority", str),
    "interruptible": (f"{PREFIX}interruptible", lambda given: str(given).lower()),
    "classes": (f"{PREFIX}gpu-class", ",".join),
    "time_limit": (f"{PREFIX}time-limit", format_duration),
    "begin": (f"{PREFIX}begin", format_timestamp),
}
_SIZE_VARIABLES = {
    "pods": ("MUSTER_POD_HOSTS", "PET_NNODES", "NNODES", "WORLD_SIZE"),
    "gpus": ("PET_NPROC_PER_NODE", "NPROC_PER_NODE", "WORLD_SIZE"),
}
_AMOUNTS = ("gpus", "cpu_millis", "memory_bytes")


async def edit(api: Api, index: Index, before: JobSpec, after: JobSpec) -> None:
    """Return once the core has heard of the change from the workload."""
    if not (tracked := index.by_id.get(before.id)) or tracked.gone:
        raise MusterError(f"{before.id} is no longer in the cluster.")
    options = {
        key: "" if (value := getattr(after, field)) is None else spell(value)
        for field, (key, spell) in _KEYS.items()
        if getattr(after, field) != getattr(before, field)
    }
    workload, spec = tracked.workload, {}
    try:
        if after.groups != before.groups:
            spec = await _resizing(api, index, tracked, before.groups[0], after.groups[0])
        if tracked.suspendable:
            body = {"metadata": _metadata(workload.metadata, options)} | spec
            answer = workload.kind.decode(await api.request("PATCH", workload.path, body))
            if index.knows(answer.metadata.uid):
                index.workload_changed(answer)
        for metadata in () if tracked.suspendable else [m.pod.metadata for m in tracked.live]:
            body = {"metadata": _metadata(metadata, options)}
            pod = lean_pod(await api.request("PATCH", pod_path(metadata), body))
            if index.knows(pod.metadata.uid):
                index.pod_changed(pod)
    except ApiError as error:
        if error.status == 422 and "template" in spec.get("spec", ()):
            raise _fixed_size(
                before.id, "Kubernetes before 1.36 cannot change what a Job's pods ask for"
            ) from None
        raise MusterError(f"Job {before.id} was not changed. {error}") from None
    index.catch_up(tracked)


def _metadata(metadata: Metadata, options: dict[str, str]) -> Json:
    """An annotation can hold any value, but a label of its name would win over it."""
    labels = {
        key: value if LABEL_VALUE.fullmatch(value) else None
        for key, value in options.items()
        if key in metadata.labels
    }
    annotations = {key: None if labels.get(key) else value for key, value in options.items()}
    return {"uid": metadata.uid, "labels": labels, "annotations": annotations}


async def _resizing(api: Api, index: Index, tracked: Tracked, old: PodGroup, new: PodGroup) -> Json:
    """The part of a merge patch that gives a Job another size."""
    workload = tracked.workload
    if workload.kind is not JOBS:
        raise MusterError(f"Muster resizes only Jobs. Resize {workload.id} in its manifest.")
    if not new.gpus:
        raise MusterError("On Kubernetes, ask for one or more whole GPUs for each pod.")
    present = (await api.json("GET", workload.path))["spec"]
    containers = present["template"]["spec"]["containers"]
    noted = present["template"].get("metadata", {}).get("annotations", {})
    literal = {e["name"]: e["value"] for c in containers for e in c.get("env", ()) if "value" in e}
    if new.pods > old.pods == 1 and literal.get("MASTER_ADDR") == "127.0.0.1":
        raise _fixed_size(workload.id, "It was made for one node, so more pods could not meet")
    spec: Json = {}
    for field, annotation in ("pods", PODS_NOTE), ("gpus", GPUS_NOTE):
        if (value := getattr(new, field)) == getattr(old, field):
            continue
        if stale := sorted(literal.keys() & _SIZE_VARIABLES[field]):
            raise _fixed_size(workload.id, f"Its variable {stale[0]} would keep the old size")
        if annotation in noted:
            noted = noted | {annotation: str(value)}
            spec["template"] = {"metadata": {"annotations": noted}}
    if new.pods != old.pods:
        spec["parallelism"] = new.pods
        # A Job with more completions than pods is a sweep, whose length stays.
        if present.get("completions") == present.get("parallelism"):
            if present.get("completionMode") != "Indexed":
                raise _fixed_size(workload.id, "Only an Indexed Job's completions can change")
            spec["completions"] = new.pods
    if any(getattr(new, name) != getattr(old, name) for name in _AMOUNTS):
        request = index.reader.request(workload, workload.groups[0])
        resources = gpu_resources(request, index.reader.gpu_resources)
        if CLAIMED in resources and new.gpus != old.gpus:
            raise _fixed_size(workload.id, "Its GPUs are in its resourceClaims")
        if len(containers) > 1 or not resources:
            raise _fixed_size(workload.id, "Muster cannot tell which of its containers to change")
        names = (next(iter(resources)), "{}"), ("cpu", "{}m"), ("memory", "{}")
        asked = containers[0]["resources"]
        for (name, form), field in zip(names, _AMOUNTS, strict=True):
            if (amount := getattr(new, field)) != getattr(old, field):
                parts = [part for part in ("requests", "limits") if name in asked.get(part, ())]
                for part in parts or ["requests"]:
                    asked.setdefault(part, {})[name] = form.format(amount)
        spec.setdefault("template", {})["spec"] = {"containers": containers}
    if "template" in spec and tracked.workload.started is not None and not tracked.run:
        # Before 1.36, a Job that has run keeps its start time, which locks its template.
        version = {"resourceVersion": tracked.workload.metadata.resource_version}
        unlock = {"metadata": version, "status": {"startTime": None}}
        await api.request("PATCH", f"{workload.path}/status", unlock)
    return {"spec": spec}


def _fixed_size(job: str, cause: str) -> MusterError:
    return MusterError(f"Job {job} was not changed. {cause}. Cancel it and submit it again.")
