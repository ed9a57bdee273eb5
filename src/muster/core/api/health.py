"""What drivers and the core tell each other about faulty hardware."""

from msgspec import Struct

from muster.core.api.events import Event
from muster.core.api.instructions import Instruction
from muster.core.api.model import Seconds
from muster.core.api.reasons import Reason, StopReason

BLAME: Seconds = 3600
"""For how long a fault explains a failure. A collective can hang for half of that."""


class FaultsMeasured(Event, frozen=True):
    """All the faults that a node's GPUs now report, each with the jobs that use that GPU."""

    node: str
    faults: dict[str, tuple[str, ...] | None]  # None if it is not known which jobs do.


class PodFailed(Event, frozen=True):
    """One of a running job's pods has failed, and its own controller may replace it."""

    job: str
    node: str
    refusal: str = ""  # What the node said, if it would not even start the pod.


class NodeChecked(Event, frozen=True):
    node: str
    passed: bool
    detail: str = ""


class NodeReleased(Event, frozen=True):
    """An operator has ended a node's quarantine."""

    node: str


class CheckNode(Instruction, frozen=True):
    """Run the policy's check job on an empty node. Answer with `NodeChecked`."""

    node: str


class NodeHealth(Struct, frozen=True):
    """A node that is faulty, in quarantine or lately repaired."""

    node: str
    gpu_class: str
    gpus: int
    unhealthy_gpus: int
    faults: tuple[str, ...]  # Those that stand now.
    last_fault: str
    last_fault_at: Seconds | None
    quarantined: bool
    outlook: str  # What will end its quarantine.


class HardwareFault(StopReason, frozen=True):
    node: str
    fault: str
    says = "It failed after a hardware fault on node {node} ({fault})."


class HealthNews(Reason, frozen=True):
    """A change to a node's standing, which belongs in the audit trail."""

    node: str
