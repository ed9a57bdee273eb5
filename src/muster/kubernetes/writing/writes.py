"""Works out the writes that would next bring a workload closer to what the core has decided.

They follow from the state alone, so a crash or a lost answer between any two does no harm.
"""

from dataclasses import asdict

from muster.core.api.lifecycle import JobState
from muster.formats.kubernetes.filters import PodFilter
from muster.formats.kubernetes.nodes import real_name
from muster.formats.kubernetes.objects import Json, Metadata
from muster.formats.kubernetes.options import KUEUE
from muster.formats.kubernetes.pools import is_absent
from muster.kubernetes import marks
from muster.kubernetes.connection.api import STRATEGIC_PATCH
from muster.kubernetes.state.room import Room
from muster.kubernetes.state.tracked import Member, Tracked, TrackedRun
from muster.kubernetes.workloads.kind import Write, annotate, delete
from muster.kubernetes.workloads.reader import PODS
from muster.kubernetes.writing import sizing
from muster.policy.kubernetes import Kubernetes

Step = tuple[Write, Member | None]
"""A write, and the pod that it is to, unless it is to the workload."""


def next_steps(tracked: Tracked, room: Room, settings: Kubernetes) -> list[Step]:
    """The steps of one call may be taken at once."""
    run = tracked.run
    steps = _removals(tracked, room, settings)
    if tracked.workload.stranded and tracked.enforced and not tracked.gone:
        # Only once it is unsuspended can the Job controller mark it as complete.
        version = {"resourceVersion": tracked.workload.metadata.resource_version}
        body = {"metadata": version, "spec": {"suspend": False}}
        return [(Write("PATCH", tracked.workload.path, body), None)]
    if tracked.gone or tracked.workload.outcome or not (run or tracked.enforced):
        return steps
    if run and not run.stopping:
        if write := _start(tracked, run, room, settings) if not run.launched else _remark(tracked):
            return [*steps, (write, None)]
        if run.launched:
            steps += sizing.steps(tracked, run) + _pod_steps(tracked, run, room, settings)
        return steps
    if write := _stop(tracked) if tracked.suspendable and not tracked.untouched else None:
        return [*steps, (write, None)]
    return steps


def blockers(tracked: Tracked, room: Room) -> list[Member]:
    """The pods that keep a run from being over. Those that hang on a failed node may not."""
    if tracked.parked:
        return []
    patient = tracked.workload.waits_for_old_pods and not (tracked.gone or tracked.workload.outcome)
    over = tracked.suspendable and tracked.workload.outcome  # Its gated pods will never run.
    waiting = (m for m in tracked.live if not ((over and m.gated) or tracked.is_successor(m)))
    holding = (m for m in waiting if m.pod.spec.node_name or not m.leaving)
    return [member for member in holding if patient or not _abandoned(member, room)]


def halted(tracked: Tracked) -> bool:
    """Whether its controller has been told to remove its pods, or need not be."""
    failed = tracked.admission and tracked.admission.ended is JobState.FAILED
    return tracked.workload.suspended or bool(tracked.workload.failing and failed) or tracked.parked


def _abandoned(member: Member, room: Room) -> bool:
    node = member.pod.spec.node_name
    return member.leaving and bool(node) and room.lost(node)


def _removals(tracked: Tracked, room: Room, settings: Kubernetes) -> list[Step]:
    steps: list[Step] = []
    stopping = tracked.run is not None and tracked.run.stopping and not tracked.untouched
    for member in tracked.live:
        metadata = member.pod.metadata
        stopped = stopping and not (tracked.suspendable or tracked.is_successor(member))
        if not member.leaving and (member.unwanted or stopped):
            how = tracked.workload.kind.propagation(member.pod)
            steps.append((delete(pod_path(metadata), metadata, propagationPolicy=how), member))
        elif settings.force_delete and not member.forced and _abandoned(member, room):
            steps.append((delete(pod_path(metadata), metadata, gracePeriodSeconds=0), member))
    return steps


def _start(tracked: Tracked, run: TrackedRun, room: Room, settings: Kubernetes) -> Write | None:
    """The next write toward a start, or None while it waits for nodes or for old pods to go."""
    workload = tracked.workload
    assert tracked.admission
    if run.lacks_nodes and (workload.suspended or tracked.parked):
        return None
    if write := sizing.count(tracked, run):
        return write
    if tracked.parked:
        return annotate(workload.path, workload.metadata, {marks.ADMISSION: tracked.mark})
    if tracked.suspendable:
        if not workload.suspended:  # Someone else did that, so its pods have no places.
            return workload.kind.stop(workload, marks.Admission(uid=workload.metadata.uid))
        if not workload.settled or blockers(tracked, room):
            return None
    templates = (group.template.spec for group in workload.groups)
    by_gate = tracked.meets_gates or marks.other_gates(templates, settings.later_gates)
    node = None if by_gate else _only_node(tracked, run, room)
    return workload.kind.start(workload, tracked.admission, node)


def _only_node(tracked: Tracked, run: TrackedRun, room: Room) -> str | None:
    """The node to write into the template, which saves a write for each pod."""
    assert tracked.spec
    node, *others = set(run.placement.nodes)
    if others or tracked.spec.tolerates_pod_loss or tracked.spec.max_pods or len(run.slots) > 1:
        return None
    if room.pod_annotations(tracked.workload.metadata.namespace, node):
        return None
    return None if _tolerations(tracked, next(iter(run.slots)), node, room) else real_name(node)


def _stop(tracked: Tracked) -> Write | None:
    workload = tracked.workload
    if tracked.run and workload.resuming:
        # Suspended now, its status would pass for proof that no pods are left, while its controller
        # may be making them. Only a status that has shown the start can show the stop.
        return None
    if tracked.parked or (halted(tracked) and (tracked.shows_mark or not tracked.admission)):
        return _remark(tracked)
    admission = tracked.admission or marks.Admission(uid=workload.metadata.uid, stopped=True)
    return workload.kind.stop(workload, admission)


def _remark(tracked: Tracked) -> Write | None:
    """Put right the workload's annotations, whether they are out of date, stripped or forged."""
    metadata = tracked.workload.metadata
    changes = _warning_changes(tracked, metadata)
    if tracked.admission and not tracked.shows_mark and (not tracked.run or tracked.run.marked):
        changes[marks.ADMISSION] = tracked.mark
    elif not tracked.admission and marks.read_admission(metadata):
        changes[marks.ADMISSION] = None
    return annotate(tracked.workload.path, metadata, changes) if changes else None


def _warning_changes(tracked: Tracked, metadata: Metadata) -> dict[str, str | None]:
    keys = (marks.STOP_AT, marks.STOP_REASON, marks.NOTICE)
    if not tracked.warning and metadata.annotations.keys().isdisjoint(keys):
        return {}
    wanted, shown = tracked.warning.get, metadata.annotations.get
    return {key: wanted(key) for key in keys if wanted(key) != shown(key)}


def _pod_steps(tracked: Tracked, run: TrackedRun, room: Room, settings: Kubernetes) -> list[Step]:
    """Send gated pods to their nodes, and keep the others' warnings up to date."""
    steps: list[Step] = []
    # No part of a gang starts while another controller holds any of it back.
    specs = (member.pod.spec for member in run.assigned.values())
    held = not run.ready and marks.other_gates(specs, settings.later_gates)
    groups = [name for name, nodes in run.slots.items() for _ in nodes] if run.assigned else []
    for place, member in run.assigned.items():
        metadata = member.pod.metadata
        if member.leaving or member.unwanted:
            continue
        if member.gated and not held and not is_absent(run.placement.nodes[place]):
            node = run.placement.nodes[place]
            extra = _tolerations(tracked, groups[place], node, room)
            notes = room.pod_annotations(metadata.namespace, node)
            steps.append((_ungate(member, real_name(node), extra, notes), member))
        elif changes := _warning_changes(tracked, metadata):
            steps.append((annotate(pod_path(metadata), metadata, changes), member))
    return steps


def _ungate(member: Member, node: str, tolerations: list[Json], notes: dict[str, str]) -> Write:
    """The API server lets a gated pod's affinity only narrow, so a stale copy of it is refused."""
    metadata, spec = member.pod.metadata, member.pod.spec
    member.sent_to = node
    change: Json = {
        "schedulingGates": [{"name": gate, "$patch": "delete"} for gate in marks.queue_gates(spec)],
        "affinity": {"nodeAffinity": marks.pinned(spec.affinity, node)["nodeAffinity"]},
    }
    if missing := [toleration for toleration in tolerations if toleration not in spec.tolerations]:
        change["tolerations"] = [*spec.tolerations, *missing]
    added = {key: value for key, value in notes.items() if key not in metadata.annotations}
    about: Json = {"uid": metadata.uid, "annotations": added | {marks.PINNED: node}}
    if any(gate.startswith(KUEUE) for gate in marks.queue_gates(spec)):
        about["$deleteFromPrimitiveList/finalizers"] = [f"{KUEUE}managed"]
    body = {"metadata": about, "spec": change}
    return Write("PATCH", pod_path(metadata), body, STRATEGIC_PATCH)


def _tolerations(tracked: Tracked, group: str, node: str, room: Room) -> list[Json]:
    spec = room.spec(node)
    if not (spec and spec.taints and tracked.spec):
        return []
    where = next((each.where for each in tracked.spec.groups if each.name == group), None)
    needed = where.tolerations_to_add(spec) if isinstance(where, PodFilter) else []
    return [{key: value for key, value in asdict(each).items() if value} for each in needed]


def pod_path(pod: Metadata) -> str:
    return PODS.path(pod.namespace, pod.name)
