"""What the driver keeps about each workload that it manages, and about each of their pods."""

from dataclasses import dataclass, field
from itertools import chain, islice

from msgspec.structs import replace

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Placement, Seconds
from muster.formats.kubernetes.objects import Pod
from muster.formats.kubernetes.options import CHECKPOINT, READY
from muster.formats.kubernetes.pools import is_absent
from muster.formats.kubernetes.requests import Amounts
from muster.kubernetes import marks
from muster.kubernetes.workloads.kind import KubeWorkload


@dataclass(slots=True, eq=False)
class Member:
    """A pod in a managed namespace."""

    pod: Pod
    key: str  # Of its workload.
    request: Amounts
    seen: Seconds  # When it first appeared.
    sent_to: str = ""  # The node of a write that may have been applied, whatever the watch says.
    unwanted: bool = False  # It is to be deleted.
    deleted: bool = False  # A delete has been accepted.
    forced: bool = False
    retired: bool = False  # It belonged to an earlier pod group of the same name.
    reported: bool = False  # The core has been told that it failed.
    attached: bool = False  # Its key was chosen for it, and does not follow from the pod.
    parent: "Tracked | None" = None  # The workload to which an autoscaler has added it.

    @property
    def gated(self) -> bool:
        return bool(self.pod.spec.scheduling_gates and marks.queue_gates(self.pod.spec))

    @property
    def leaving(self) -> bool:
        return self.deleted or self.pod.metadata.deletion_timestamp is not None

    @property
    def ready(self) -> bool:
        status = self.pod.status
        return bool(status and status.condition("Ready")) and not self.leaving

    @property
    def has_its_devices(self) -> bool:
        """Whether `request` is what its claims were given, which also names their kind with a 0."""
        return 0 in self.request.values()

    @property
    def exit_status(self) -> int | None:
        """That of the container that failed, or else 0, once one has exited."""
        containers = self.pod.status.container_statuses if self.pod.status else ()
        ends = (container.state.terminated for container in containers if container.state)
        return max((end.exit_code for end in ends if end), default=None)

    @property
    def node(self) -> str:
        """Where it is bound, or else the only place where it can be."""
        if self.pod.spec.node_name or self.gated:
            return self.pod.spec.node_name or self.sent_to
        return self.pinned

    @property
    def pinned(self) -> str:
        """The node that Muster has confined it to, if any."""
        return self.pod.metadata.annotations.get(marks.PINNED, "")


@dataclass(slots=True, eq=False)
class TrackedRun:
    """A job's hold on its nodes, from when the core allocates them until the pods are gone."""

    placement: Placement
    slots: dict[str, list[str]]  # A node for each pod, by group.
    allocated: dict[str, Amounts]  # For each pod of a group.
    asked: dict[str, int]  # The groups' sizes as the workload had them. More is an edit.
    launched: bool = False  # The cluster has shown the start.
    marked: bool = True  # False if Muster found it running and has written nothing on it.
    ready: bool = False
    stopping: bool = False
    given_up: bool = False  # The core has been asked to take it back.
    stopped: Seconds = 0
    shrinking: bool = False
    spare_since: Seconds | None = None  # Since when it has had places that it no longer needs.
    short_since: Seconds | None = None  # Since when the cluster has not created or bound a pod.
    emptied: Seconds | None = None  # When a replica's last pod went.
    refused: bool = False  # The API server will not take the writes that would start it.
    stall: str = ""  # What is known to keep its pods from running.
    stalled_since: Seconds = 0
    events_read: Seconds = 0
    last_warning: tuple[Member | None, str] = None, ""  # A kubelet's, and of which pod.
    warned: Seconds | None = None
    saved: bool = False  # A pod has answered the warning by exiting with the status for that.
    assigned: dict[int, Member] = field(default_factory=dict)  # By rank in the placement.
    dropped: set[Member] = field(default_factory=set)  # Their places went when it shrank.
    owes_size: bool = False  # The core holds those places until it hears that they are vacant.

    @property
    def lacks_nodes(self) -> bool:
        """Whether an autoscaler has yet to add some of its nodes."""
        return any(map(is_absent, self.placement.nodes))


@dataclass(slots=True, eq=False)
class Tracked:
    """A workload that Muster manages, from when it is first seen until it has been deleted."""

    workload: KubeWorkload
    inherited: bool
    """It was there before this controller managed it, so what it is found doing is accepted."""
    members: list[Member] = field(default_factory=list)
    spec: JobSpec | None = None  # As the core last heard it.
    run: TrackedRun | None = None
    admission: marks.Admission | None = None  # What its mark should say.
    mark: str | None = None  # The same, encoded.
    warning: dict[str, str] = field(default_factory=dict)  # Annotations, while one stands.
    parent: "Tracked | None" = None  # As for its members.
    added: dict["Tracked", None] = field(default_factory=dict)  # Those whose parent it is.
    finished: Seconds | None = None  # When it was first seen to have an outcome.

    fresh: bool = True  # Nothing has been made of it yet.
    edited: bool = True  # Its spec must be read again.
    awaits: str = ""  # A job that it is to follow, and that is not known yet.
    withdrawn: bool = False  # The core has been told to forget it, but it may come back.
    rejected: bool = False
    over: bool = False  # It has ended for good.
    cancelled_by: str = ""
    deleted: bool = False
    enforced: bool = True  # False once the policy no longer covers it.

    observed: dict[str, Amounts] = field(default_factory=dict)  # What its pods really asked for.
    refused_by: dict[str, Seconds] = field(default_factory=dict)  # Nodes to avoid, until when.
    meets_gates: bool = False  # Its pods have been seen with another controller's gate.
    complaint: str = ""  # The last thing that its owner was told is wrong.
    explained: tuple[str, Seconds] | None = None  # The last reason for waiting given, and when.

    @property
    def namespace(self) -> str:
        return self.workload.metadata.namespace

    @property
    def live(self) -> list[Member]:
        return [member for member in self.members if not member.pod.finished]

    def is_successor(self, member: Member) -> bool:
        """Whether a pod has come in the place of one that a stop deleted. It is the next job's."""
        if self.suspendable or not (self.run and self.run.stopping):
            return False
        return member.gated and not member.node and member.seen > self.run.stopped

    @property
    def suspendable(self) -> bool:
        return bool(self.workload.kind.suspend_path)

    @property
    def gone(self) -> bool:
        return self.deleted or self.workload.metadata.deletion_timestamp is not None

    @property
    def ending(self) -> JobState | None:
        """How it ended, if it has."""
        return self.workload.outcome or (self.admission.ended if self.admission else None)

    @property
    def parked(self) -> bool:
        """Whether it is unsuspended, and yet can take nothing until Muster ungates its pods.

        A job waits like this for another controller's gate, since that controller needs the pods.
        """
        mark, workload = self.admission, self.workload
        if not (mark and mark.parked) or mark.ended or workload.suspended or self.gone:
            return False
        pods = [member for member in self.live if not member.leaving]
        held = all(marks.gated(group.template.spec) for group in workload.groups)
        return held and bool(pods) and all(m.gated and not m.node for m in self.live)

    @property
    def untouched(self) -> bool:
        """Whether none of its run has reached the cluster, so that a stop has nothing to undo."""
        run, mark = self.run, self.admission
        if not (run and mark) or self.gone:
            return False
        if self.suspendable:
            return run.refused and not run.launched and self.workload.suspended
        gated = all(member.gated and not member.leaving for member in self.live)
        return (run.refused or not run.launched) and gated and bool(self.live) and not mark.ended

    @property
    def ready_to_stop(self) -> bool:
        reports = (member.pod.metadata.annotations.get(CHECKPOINT, "") for member in self.live)
        return any(report.endswith(READY) for report in reports)

    @property
    def shows_mark(self) -> bool:
        return self.workload.metadata.annotations.get(marks.ADMISSION) == self.mark

    def amend(self, **changes: object) -> None:
        """Change what its mark should say."""
        before = self.admission or marks.Admission(uid="")
        self.admission = replace(before, uid=self.workload.metadata.uid, **changes)
        self.mark = self.admission.encode()

    def halt(self, now: Seconds, ended: JobState | None = None) -> None:
        """Have its pods removed."""
        assert self.run and self.admission
        if not self.admission.stopped:
            self.amend(stopped=True, ran=round(self.admission.ran + now - self.admission.started))
        self.amend(ended=ended or self.admission.ended)
        self.run.stopping, self.run.stopped, self.warning = True, self.run.stopped or now, {}

    def as_running(self, spec: JobSpec, pods: int) -> JobSpec:
        """The spec of a job that has so many pods in all.

        Those beyond its least size are additions. They stay when its work runs out, since the
        places to give up then are those of the pods that have ended.
        """
        if not (sizes := self.workload.elastic) or not spec.groups:
            return spec
        *others, last = spec.groups
        most = min(pods, sizes.most + sum(group.pods for group in others))
        last = replace(last, pods=min(last.pods, max(1, sizes.least)))
        return replace(spec, groups=(*others, last), max_pods=max(most, spec.max_pods))

    def place(self, spec: JobSpec, placement: Placement) -> dict[str, list[str]]:
        """Put a placement in its mark, and return the nodes by group."""
        nodes = iter(placement.nodes)
        slots: dict[str, list[str]] = {}
        for group in spec.groups:  # Those that came of one template have its name.
            slots.setdefault(group.name, []).extend(islice(nodes, group.pods))
        slots[spec.groups[-1].name] += nodes  # What an elastic job has grown by.
        groups = {name: marks.runs_of(tuple(own)) for name, own in slots.items()}
        self.amend(gpu_class=placement.gpu_class, groups=groups)
        if self.run:
            self.run.placement, self.run.slots = placement, slots
        return slots


def placement_of(gpu_class: str, slots: dict[str, list[str]]) -> Placement:
    return Placement(gpu_class, tuple(chain.from_iterable(slots.values())))
