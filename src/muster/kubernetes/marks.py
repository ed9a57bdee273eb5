"""All that Muster writes on workloads and pods, and how to take it off again."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Annotated

import msgspec

from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.formats.kubernetes.filters import REQUIRED, required_terms
from muster.formats.kubernetes.objects import Json, Metadata, PodSpec
from muster.formats.kubernetes.options import KUEUE
from muster.formats.values import MAX_COUNT, format_timestamp

GATE = "muster/admission"
"""The scheduling gate that holds a pod until Muster has given it a node."""

GKE_GATE = "gke.io/topology-aware-auto-"
"""Begins the gates of GKE's topology scheduler, which would overwrite Muster's choice of node."""

PREFIX = "status.muster/"
"""Of every annotation that Muster writes. It writes no labels."""

ADMISSION = PREFIX + "admission"  # On a workload: an `Admission`, as JSON.
STOP_AT = PREFIX + "stop-at"  # On a workload and its pods while a warning stands.
STOP_REASON = PREFIX + "stop-reason"
NOTICE = PREFIX + "notice"  # Those two as JSON, as in a single machine's notice file.
USER = PREFIX + "user"  # On a workload, from the webhook: who created it.
PINNED = PREFIX + "node"  # On a pod or a template: the node that Muster added to its affinity.
WORKLOAD = PREFIX + "workload"  # On a custom kind's templates: its UID.
GROUP = PREFIX + "group"  # On a custom kind's templates: which of them this is.

# A workload's owner can write any admission, and what it says is stored.
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
_Seconds = Annotated[Seconds, msgspec.Meta(ge=0, le=1e11)]
_Name = Annotated[str, msgspec.Meta(max_length=512)]


class Admission(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A workload's latest run. With the pods, it is all that a restart needs."""

    uid: str  # So that it means nothing on a copy of the workload.
    run: _Count = 0
    started: _Seconds = 0
    ran: _Seconds = 0  # In runs that are over.
    gpu_class: _Name = ""
    groups: dict[str, tuple[tuple[_Name, int], ...]] = {}  # Nodes in rank order, with pods on each.
    done: dict[str, _Count] = {}  # By group, the places that it gave up as their pods succeeded.
    stopped: bool = False
    parked: bool = False  # A stop may leave it unsuspended, as long as all its pods are gated.
    ended: JobState | None = None  # Muster ended it for good.

    def nodes(self, group: str) -> list[str]:
        return [node for node, pods in self.groups.get(group, ()) for _ in range(pods)]

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def warning(stop_at: Seconds, reason: str) -> dict[str, str]:
    notice = msgspec.json.encode({"stop_at": stop_at, "reason": reason}).decode() + "\n"
    return {STOP_AT: format_timestamp(int(stop_at)), STOP_REASON: reason, NOTICE: notice}


def runs_of(nodes: tuple[str, ...]) -> tuple[tuple[str, int], ...]:
    return tuple((node, len(list(run))) for node, run in groupby(nodes))


def read_admission(metadata: Metadata) -> Admission | None:
    if not (text := metadata.annotations.get(ADMISSION)):
        return None
    try:
        admission = msgspec.json.decode(text, type=Admission)
    except (msgspec.DecodeError, RecursionError):
        return None
    return admission if admission.uid == metadata.uid else None


def gated(spec: PodSpec) -> bool:
    return any(gate.name == GATE for gate in spec.scheduling_gates)


def queue_gates(spec: PodSpec) -> list[str]:
    """Muster's gate, and those of the queue and the placer whose work it takes over."""
    names = (gate.name for gate in spec.scheduling_gates)
    return [name for name in names if name == GATE or name.startswith((KUEUE, GKE_GATE))]


def other_gates(specs: Iterable[PodSpec], later: tuple[str, ...]) -> list[str]:
    """Those that another controller is to remove, unless they match a pattern in `later`."""
    names = {g.name for s in specs for g in s.scheduling_gates if g.name not in queue_gates(s)}
    return sorted(name for name in names if not any(fnmatchcase(name, each) for each in later))


def behind(gates: list[str]) -> str:
    """Other controllers' gates, as the cause of a wait."""
    return f"its pods wait behind the scheduling gate {' and '.join(gates[:5])}" if gates else ""


def pinned(affinity: Json | None, node: str) -> Json:
    """Confine an affinity to one node. Its terms are alternatives, so each gets the restriction."""
    terms = required_terms(affinity) or [{}]
    narrowed = [
        term | {"matchFields": [*(term.get("matchFields") or ()), _pin(node)]} for term in terms
    ]
    return _with_terms(affinity, narrowed)


def unpinned(affinity: Json | None, node: str | None) -> Json | None:
    """Undo `pinned`, given the value of the `PINNED` annotation, if there is one."""
    if not node:
        return affinity
    terms = []
    for term in required_terms(affinity):
        fields = list(term.get("matchFields") or ())
        if fields[-1:] == [_pin(node)]:
            term = {key: v for key, v in (term | {"matchFields": fields[:-1]}).items() if v}
        terms.append(term)
    return _with_terms(affinity, terms if any(terms) else []) or None


def _pin(node: str) -> Json:
    # By name, since the hostname label can differ. It also spares kube-scheduler every other node.
    return {"key": "metadata.name", "operator": "In", "values": [node]}


def _with_terms(affinity: Json | None, terms: list[Json]) -> Json:
    rest = dict(affinity or {})
    nodes = {k: v for k, v in (rest.pop("nodeAffinity", None) or {}).items() if k != REQUIRED}
    if terms:
        nodes[REQUIRED] = {"nodeSelectorTerms": terms}
    return rest | ({"nodeAffinity": nodes} if nodes else {})
