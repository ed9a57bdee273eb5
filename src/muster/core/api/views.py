"""Read-only answers that the core gives about its state."""

from msgspec import Struct

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, NodeSpec, Past, Placement, Seconds, Tier
from muster.core.api.reasons import Reason


class Estimate(Struct, frozen=True):
    """When a waiting job is expected to start."""

    likely: Seconds
    earliest: Seconds
    latest: Seconds


class Rank(Struct, frozen=True):
    """The place in the queue of some waiting jobs that are alike."""

    key: tuple[float, ...]  # Lower goes first.
    jobs: int
    first: tuple[str, ...]  # The ids of a few.


class Forecast(Struct):
    """The queue as `Scheduler.play` played it forward, to hand back with questions about jobs."""

    made: Seconds
    starts: dict[str, Seconds] = {}  # By job, as yet uncorrected.
    first_ends: dict[str, Seconds] = {}  # Of a running job, by class.
    ranks: dict[str, dict[int, Rank]] = {}  # By class and bucket, in order.


class JobView(Struct, frozen=True):
    spec: JobSpec
    state: JobState
    since: Seconds  # When it was last queued or started.
    gpus: float
    interruptible: bool
    past: Past
    reason: Reason  # Why it waits, runs or is being stopped.
    placement: Placement | None
    tier: Tier | None
    stop_at: Seconds | None  # While a warning stands.
    time_limit: Seconds | None = None  # Its own, or the policy's if that is shorter.


class Explanation(Struct, frozen=True):
    reason: Reason
    rejected: bool = False  # Only a preview can say this.
    estimate: Estimate | None = None
    ahead: int = 0
    first_ahead: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # Facts beside the reason, such as how its service stands.


class EditVerdict(Struct, frozen=True):
    refusal: Reason | None = None
    keeps_place: bool = True  # If not, its wait counts from the edit.


class NodeView(Struct, frozen=True):
    spec: NodeSpec
    free: int
    outside: int
    jobs: dict[str, float]  # GPUs by job.
    held_for: tuple[str, ...]  # Waiting jobs that have claimed or reserved room here.
    quarantined: bool = False


class ReservationView(Struct, frozen=True):
    """Room that is being gathered for a blocked job."""

    job: str
    team: str
    gpu_class: str
    gpus: float
    nodes: tuple[str, ...]
    since: Seconds
    due: Seconds  # It is unlikely to be whole before this.


class ClassView(Struct, frozen=True):
    gpu_class: str
    installed: int
    down: int
    used: float
    free: int
    guaranteed: int
    spares: int
    shared_pool: int
    shared_used: float
    fragmentation: float  # The share of free GPUs that are on partly used nodes.


class TeamView(Struct, frozen=True):
    """One team's standing on one class."""

    team: str
    gpu_class: str
    guarantee: int
    ceiling: int | None
    used: float
    by_tier: dict[Tier, float]
    waiting_jobs: int
    waiting_gpus: float
    fair_share: float  # Its weight, as a share of all weights.
    recent_share: float  # Its decayed GPU time, as a share of everyone's.


class ResourceView(Struct, frozen=True):
    """One team's standing on a resource other than GPUs, in cores, bytes or units."""

    team: str
    resource: str
    guarantee: float
    ceiling: float | None
    used: float
    borrowed: float
    waiting: float


class Overview(Struct, frozen=True):
    classes: list[ClassView]
    teams: list[TeamView]
    resources: list[ResourceView] = []
