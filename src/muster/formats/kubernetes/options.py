"""Reads a workload's team and options from its labels and annotations, Kueue's included."""

import re
from collections.abc import Sequence
from typing import Any

from muster.core.api.model import NODE_LEVEL, Priority
from muster.errors import InvalidInput
from muster.formats.job_options import job_fields
from muster.formats.kubernetes.nodes import level_labels
from muster.formats.kubernetes.objects import Metadata, PodTemplate
from muster.formats.values import parse_bool, parse_count, parsed, quote, unknown
from muster.policy import Policy

PREFIX = "muster/"
KUEUE = "kueue.x-k8s.io/"
CHECKPOINT = "muster/checkpoint-saved"
"""A job reports a checkpoint by giving this annotation a new value, on itself or on a pod."""
READY = " ready"
"""Ends that value if the job has saved on a warning, and may be stopped at once."""
HOLD = "muster/hold"
NAME = "muster/display-name"
REQUEUE = "muster/requeue"
PODS_NOTE, GPUS_NOTE = "size.muster/pods", "size.muster/gpus-per-pod"
"""On a pod template. Variables that are read from them follow an edit, as no literal one can."""
POD_GROUP = "muster/pod-group"
POD_GROUP_SIZE = "muster/pod-group-size"
MIN_PODS = "muster/min-pods"
DNS_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
"""What the name of a namespace or a Service must match."""
LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)
_NOT_THE_OWNERS = (PREFIX, KUEUE, "batch.kubernetes.io/", "controller-uid", "job-name")
_NOT_OPTIONS = {CHECKPOINT, HOLD, MIN_PODS, NAME, POD_GROUP, POD_GROUP_SIZE, REQUEUE}


def namespace_teams(policy: Policy) -> dict[str, str]:
    """The managed namespaces, each with its team, or with "" where only a queue's name tells."""
    by_queue = {queue.partition("/")[0]: "" for queue in policy.kubernetes.kueue.queues}
    implied = {name: name for name, team in policy.teams.items() if not team.namespaces}
    named = {space: name for name, team in policy.teams.items() for space in team.namespaces}
    return by_queue | implied | named


def team_of(metadata: Metadata, policy: Policy, teams: dict[str, str]) -> str:
    """`teams` is from `namespace_teams`, and has the workload's namespace."""
    queues = policy.kubernetes.kueue.queues
    queue = f"{metadata.namespace}/{metadata.labels.get(f'{KUEUE}queue-name', 'default')}"
    if team := queues.get(queue) or teams[metadata.namespace]:
        return team
    here = [name for name in queues if name.startswith(f"{metadata.namespace}/")]
    raise InvalidInput(f"{KUEUE}queue-name: {unknown('queue', queue, here)}")


def pod_group(metadata: Metadata) -> str:
    """The gang that a plain pod belongs to, if any."""
    return _first(metadata, POD_GROUP, f"{KUEUE}pod-group-name")


def pod_group_size(metadata: Metadata) -> int:
    text = _first(metadata, POD_GROUP_SIZE, f"{KUEUE}pod-group-total-count")
    if not text.isdecimal() or len(text) > 9 or not int(text):
        raise InvalidInput(f"{POD_GROUP_SIZE}: give the number of pods in the group.")
    return int(text)


def read_options(
    metadata: Metadata, templates: Sequence[PodTemplate], policy: Policy, ran: float = 0
) -> dict[str, Any]:
    """JobSpec's keyword arguments. `ran` is the time that the job's earlier runs took.

    Muster's keys win over Kueue's, and the workload's own over those of its pod templates.
    """
    written: dict[str, str] = {}
    for source in (*(t.metadata for t in templates if t.metadata), metadata):
        written |= source.annotations | source.labels
    own = {
        key.removeprefix(PREFIX): value
        for key, value in written.items()
        if key.startswith(PREFIX) and key not in _NOT_OPTIONS
    }
    fields = job_fields(own, metadata.created, PREFIX)
    if written.get(REQUEUE) == "false":
        fields["restartable"] = False
    if name := written.get(NAME):
        fields["name"] = name[:253]
    fields["held"] = parsed(HOLD, parse_bool, written.get(HOLD) or "false")
    for field, key in _KUEUE_LEVELS.items():
        if field not in fields and (label := written.get(KUEUE + key)):
            # A preference that cannot be expressed is dropped; a requirement never is.
            if level := level_of(label, policy):
                fields[field] = level
            elif field != "prefer_within":
                raise InvalidInput(
                    f"{KUEUE}{key}: {quote(label)} is the label of no topology level. "
                    "Name it under kubernetes.levels in the policy."
                )
    if "segment_pods" not in fields and (size := _count(written, "podset-slice-size")):
        fields["segment_pods"] = size
    if "time_limit" not in fields and (limit := _count(written, "max-exec-time-seconds")):
        fields["time_limit"] = max(1.0, limit - ran)
    if "priority" not in fields:
        fields["priority"] = _priority(written, templates, policy)
    labels = {k: v for k, v in metadata.labels.items() if not k.startswith(_NOT_THE_OWNERS)}
    fields["labels"] = labels | fields.get("labels", {})
    return fields


_KUEUE_LEVELS = {
    "within": "podset-required-topology",
    "prefer_within": "podset-preferred-topology",
    "segment_within": "podset-slice-required-topology",
}


def _first(metadata: Metadata, *keys: str) -> str:
    found = (source.get(key) for key in keys for source in (metadata.labels, metadata.annotations))
    return next(filter(None, found), "")


def level_of(label: str, policy: Policy) -> str | None:
    levels = (*policy.topology, NODE_LEVEL)
    return next((level for level in levels if label in level_labels(level, policy)), None)


def _count(written: dict[str, str], key: str) -> int:
    return parsed(KUEUE + key, parse_count, written.get(KUEUE + key, "0"))


def _priority(
    written: dict[str, str], templates: Sequence[PodTemplate], policy: Policy
) -> Priority:
    known = policy.kubernetes.kueue.priorities
    if name := written.get(f"{KUEUE}priority-class"):
        return known.get(name, Priority.__members__.get(name.upper(), Priority.NORMAL))
    classes = (template.spec.priority_class_name for template in templates)
    return next((known[name] for name in classes if name in known), Priority.NORMAL)
