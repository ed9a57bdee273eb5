"""What `muster submit` creates in a cluster, and creating it under the user's own identity."""

import contextlib
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from muster.errors import InvalidInput
from muster.formats import file_patterns, values
from muster.formats.arrays import parse_array
from muster.formats.job_options import OWNER_OPTIONS
from muster.formats.kubernetes.objects import Json
from muster.formats.kubernetes.options import DNS_LABEL, GPUS_NOTE, LABEL_VALUE, PODS_NOTE, PREFIX
from muster.formats.kubernetes.requests import parse_quantity
from muster.kubernetes import marks, watching_saves
from muster.kubernetes.connection.api import ApiError, connect

_PORT = 29500
_MAILBOX = "/run/muster"
_SIZES = {"PET_NNODES": PODS_NOTE, "PET_NPROC_PER_NODE": GPUS_NOTE, "MUSTER_GPUS": GPUS_NOTE}
_LABELS = ("priority", "interruptible", "spend", "gpu-class")


class JobRequest(Struct, frozen=True, kw_only=True):
    command: Sequence[str]
    image: str
    namespace: str
    gpus: int = 1
    nodes: int = 1
    gpu_resource: str = "nvidia.com/gpu"
    name: str = ""
    job_name: str = ""  # Of the Job or the array, if it has been chosen already.
    directory: str = ""
    checkpoint_dir: str = ""
    cpus: str = ""
    memory: str = ""
    array: str = ""
    environment: Mapping[str, str] = {}
    volumes: Sequence[str] = ()
    resources: Sequence[str] = ()  # Each is NAME=AMOUNT, for every pod.
    options: Mapping[str, str] = {}  # By the names of the table of job options.


class Manifests(Struct, frozen=True):
    id: str
    jobs: list[list[Json]]  # Each Job, followed by what goes when it does.


def prepare(request: JobRequest) -> Manifests:
    if request.gpus % request.nodes:
        raise InvalidInput(
            f"--gpus is the job's total, and {request.gpus} cannot be spread evenly "
            f"over {request.nodes} nodes."
        )
    if not re.fullmatch(DNS_LABEL, request.namespace):
        raise InvalidInput(f"{values.quote(request.namespace)} is no namespace; give --namespace.")
    name = request.job_name or new_name(request.name)
    job_id = f"{request.namespace}/{name}"
    if not request.array:
        return Manifests(job_id, [_objects(request, name, {}, {})])
    indices, limit = parse_array(request.array)
    options = {"array": name} | ({"array-limit": str(limit)} if limit else {})
    variables = ({"MUSTER_ARRAY_ID": job_id, "MUSTER_ARRAY_INDEX": str(i)} for i in indices)
    return Manifests(
        job_id,
        [_objects(request, f"{name}-{v['MUSTER_ARRAY_INDEX']}", options, v) for v in variables],
    )


async def create(submission: Manifests, kubeconfig: Path | None) -> None:
    """Create all of it or, as far as the cluster can still be reached, none."""
    namespace = submission.id.partition("/")[0]
    jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
    begun, owners = [], []
    async with connect(kubeconfig) as api:
        try:
            for job, *others in submission.jobs:
                begun.append(name := job["metadata"]["name"])
                uid = (await api.json("POST", jobs, job))["metadata"]["uid"]
                owners.append({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid})
                for other in others:
                    # A Secret serves all the Jobs since the last one.
                    own, owners = (
                        (owners, []) if other["kind"] == "Secret" else (owners[-1:], owners)
                    )
                    other["metadata"] = other["metadata"] | {"ownerReferences": own}
                    path = f"/api/v1/namespaces/{namespace}/{other['kind'].lower()}s"
                    await api.request("POST", path, other)
        except BaseException:
            for name in begun:
                with contextlib.suppress(ApiError):
                    cascade = {"propagationPolicy": "Background"}
                    await api.request("DELETE", f"{jobs}/{name}", cascade, tries=1)
            raise


def new_name(wanted: str) -> str:
    """A name that leaves room for an array's index and a rank in a 63-character host name."""
    plain = re.sub("[^a-z0-9]+", "-", re.sub(r"\.(py|sh)$", "", wanted).lower())
    return f"{re.sub('^[^a-z]+', '', plain)[:36].strip('-') or 'job'}-{secrets.token_hex(3)}"


def _objects(
    request: JobRequest, name: str, more_options: Mapping[str, str], variables: Mapping[str, str]
) -> list[Json]:
    options = {**request.options, **more_options}
    retries = values.parse_count(options.pop("retries", "0"))
    if "priority" in options:
        options["priority"] = str(OWNER_OPTIONS["priority"].parse(options["priority"]))
    labels = {k: v for k, v in options.items() if k in _LABELS and LABEL_VALUE.fullmatch(v)}
    identity = {"name": name, "namespace": request.namespace}
    metadata = identity | {
        "labels": {PREFIX + k: v for k, v in labels.items()},
        "annotations": {PREFIX + k: v for k, v in options.items() if k not in labels},
    }
    sizes = {PODS_NOTE: str(request.nodes), GPUS_NOTE: str(request.gpus // request.nodes)}
    spec = {
        "suspend": True,
        "completionMode": "Indexed",
        "completions": request.nodes,
        "parallelism": request.nodes,
        # When one rank fails they all do, and Kubernetes counts each.
        "backoffLimit": retries * request.nodes,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [os.EX_TEMPFAIL]}},
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
            ]
        },
        "template": {"metadata": {"annotations": sizes}, "spec": _pod(request, name, variables)},
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
    if request.nodes == 1:
        return [job]
    rendezvous = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": name},
    }
    return [job, {"apiVersion": "v1", "kind": "Service", "metadata": identity, "spec": rendezvous}]


def _pod(request: JobRequest, name: str, variables: Mapping[str, str]) -> Json:
    per_pod = request.gpus // request.nodes
    address = f"{name}-0.{name}" if request.nodes > 1 else "127.0.0.1"
    symbols = {"j": name, "x": request.name, "a": variables.get("MUSTER_ARRAY_INDEX", 0)}
    folder = file_patterns.expand(request.checkpoint_dir, symbols)
    command, watching = watching_saves.wrap(request.command, folder)
    environment = {
        "PYTHONUNBUFFERED": 1,
        **watching,
        **request.environment,
        **variables,
        "MUSTER_JOB_ID": f"{request.namespace}/{name}",
        "MUSTER_NOTICE_FILE": f"{_MAILBOX}/notice",
        "MUSTER_NOTICE_JSON": f"{_MAILBOX}/notice.json",
        "MASTER_ADDR": address,
        "MASTER_PORT": _PORT,
        # torchrun takes the default of each of its flags from such a variable.
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": _PORT,
    }
    rank = from_annotation("batch.kubernetes.io/job-completion-index")
    requests = {}
    if request.cpus:
        requests["cpu"] = f"{values.parse_cpu(request.cpus)}m"
    if request.memory:
        requests["memory"] = str(values.parse_bytes(request.memory))
    limits = ({request.gpu_resource: per_pod} if per_pod else {}) | dict(
        _resource(r, request) for r in request.resources
    )
    files = {"notice": marks.STOP_AT, "notice.json": marks.NOTICE}
    notices = [{"path": path, **from_annotation(key)} for path, key in files.items()]
    volumes: dict[str, Json] = {
        _MAILBOX: {"downwardAPI": {"items": notices}},
        # Data loaders and NCCL outgrow a container's default of 64 MiB.
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
    }
    for volume in request.volumes:
        claim, _, path = volume.partition(":")
        if not claim or not path.startswith("/"):
            raise InvalidInput(f"--volume: {values.quote(volume)} is not CLAIM:/PATH.")
        volumes[path] = {"persistentVolumeClaim": {"claimName": claim}}
    container = {
        "name": "main",
        "image": request.image,
        "command": [_literal(word) for word in command],
        "env": [{"name": k, "value": _literal(str(v))} for k, v in environment.items()]
        + [{"name": k, "valueFrom": rank} for k in ("NODE_RANK", "PET_NODE_RANK")]
        + [{"name": k, "valueFrom": from_annotation(key)} for k, key in _SIZES.items()],
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [
            {"name": f"volume-{i}", "mountPath": path} for i, path in enumerate(volumes)
        ],
    }
    return {
        "restartPolicy": "Never",
        "subdomain": name,
        "containers": [
            container | ({"workingDir": request.directory} if request.directory else {})
        ],
        "volumes": [{"name": f"volume-{i}", **source} for i, source in enumerate(volumes.values())],
    }


def _resource(text: str, request: JobRequest) -> tuple[str, str]:
    name, _, amount = text.partition("=")
    if flag := {"cpu": "--cpus", "memory": "--memory", request.gpu_resource: "--gpus"}.get(name):
        raise InvalidInput(f"--resource: ask for {name} with {flag}.")
    with contextlib.suppress(InvalidInput):
        if name and parse_quantity(amount) >= 0:
            return name, amount.strip()
    raise InvalidInput(
        f"--resource: {values.quote(text)} is not NAME=AMOUNT, as vpc.amazonaws.com/efa=4 is."
    )


def from_annotation(key: str) -> Json:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}


def _literal(text: str) -> str:
    """Keep Kubernetes from expanding `$(NAME)` and `$$`, which are the shell's."""
    return re.sub(r"\$(?=[$(])", "$$", text)
