"""Facts that drivers report. Stale and repeated ones are harmless."""

from typing import Any

from msgspec import Struct

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, NodeSpec, Past, Placement, Resources, Seconds
from muster.core.api.policy import SchedulingPolicy
from muster.core.api.policy.site import Window


class Event(Struct, frozen=True):
    pass


class PolicyChanged(Event, frozen=True):
    policy: SchedulingPolicy


class Remembered(Event, frozen=True):
    """What `Scheduler.memory` returned before a restart: past use and learned run times."""

    memory: dict[str, Any]


class PauseChanged(Event, frozen=True):
    """An operator paused or resumed starts or stops, for one team or (with none) for everyone."""

    team: str = ""
    admission: bool = False  # True while paused.
    preemption: bool = False


class NodeUpdated(Event, frozen=True):
    """A node appeared or changed. When it is down, the core stops or repairs the jobs on it."""

    node: NodeSpec


class NodeRemoved(Event, frozen=True):
    node: str


class NodesMayBeAdded(Event, frozen=True):
    """The nodes that are reported need not be all, as they are in a scenario or on one machine."""


class OutsideUseChanged(Event, frozen=True):
    """The total that pods or processes which Muster does not manage now take from a node."""

    node: str
    use: Resources


class JobSubmitted(Event, frozen=True):
    job: JobSpec
    past: Past = Past()
    ended: dict[str, JobState] = {}  # Those of the jobs it waits for that have ended already.
    accepted: bool = False  # By an earlier server. If it is ruled out now, it waits, as it did.


class JobEdited(Event, frozen=True):
    """A waiting job keeps its place, unless its new terms would have it jump the queue.

    A running job whose pods changed is stopped and requeued. A hold counts from its next wait.
    """

    job: JobSpec


class JobAdopted(Event, frozen=True):
    """A job was found running. It is charged where it is, whatever the rules say.

    A job that the core knows already is charged afresh, with no stop.
    """

    job: JobSpec
    placement: Placement
    started: Seconds
    past: Past = Past(runs=1)
    ready: bool = True
    stopping: bool = False  # Its pods are on their way out, and it is then requeued.


class JobCancelled(Event, frozen=True):
    job: str
    by: str = ""


class JobRequeued(Event, frozen=True):
    """Someone wants a running job stopped and queued again, however its run then ends."""

    job: str
    by: str = ""


class PodsReady(Event, frozen=True):
    """All of a starting job's pods run."""

    job: str


class PodsMoved(Event, frozen=True):
    """A job's pods are not where the core put them."""

    job: str
    nodes: tuple[str, ...]


class PodsGone(Event, frozen=True):
    """None of a job's pods hold anything now.

    `outcome` is SUCCEEDED or FAILED if the job ended by itself. It is None if the job was stopped
    or left early after a warning, and then the reason for that decides whether it is requeued.
    """

    job: str
    outcome: JobState | None = None
    detail: str = ""  # Such as "exit status 3".
    final: bool = False  # Nothing can start it again, so a stop ends it.
    untouched: bool = False  # Its pods were never started, so even an unrestartable job can wait.


class StartFailed(Event, frozen=True):
    """The world refused a job's pods for now. The job is taken back whole and tried later."""

    job: str
    detail: str


class StartDelayed(Event, frozen=True):
    """What keeps a starting job's pods from running, or "" once nothing is known to."""

    job: str
    detail: str


class ActivityMeasured(Event, frozen=True):
    """How busy each job's busiest GPU was, from 0 to 1. Of a job left out, nothing is known."""

    busiest: dict[str, float]


class CheckpointSaved(Event, frozen=True):
    job: str
    ready: bool = False  # It saved on a warning, and has no use for the rest of its notice.


class ReplicaSeen(Event, frozen=True):
    """A job is a replica of something that is updated by replacing its replicas one by one."""

    job: str
    rollout: str
    revision: str
    outdates: tuple[str, ...] = ()  # Earlier revisions, which will not leave until this one runs.
    patience: Seconds = 0  # How long it should wait for room before it takes one of theirs.


class DrainsChanged(Event, frozen=True):
    """All the maintenance windows that operators have added to the policy's."""

    windows: tuple[Window, ...]


class HeatMeasured(Event, frozen=True):
    """The hottest GPU of a node, and whether heat or a power brake slows any of them.

    A hot node is forgiven if no reading follows within a quarter of an hour.
    """

    node: str
    celsius: float | None = None
    throttled: bool = False
