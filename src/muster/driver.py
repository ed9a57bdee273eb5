"""What a live driver and the server that runs it ask of each other. Both live on one event loop."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from muster.core.api.events import Event, JobEdited, JobRequeued
from muster.core.api.instructions import Instruction
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Past, Placement, Seconds
from muster.core.scheduler import Scheduler
from muster.errors import MusterError
from muster.policy import Policy

MOST_PODS_FOLLOWED = 64
"""How many pods' logs a driver reads at once for one client."""


def uptime() -> float:
    """Unlike `time.monotonic` on Linux, this goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Launch(Struct, frozen=True, kw_only=True):
    """How to run a job that was submitted to the server."""

    command: tuple[str, ...]
    directory: str
    environment: dict[str, str]
    uid: int  # Established by the server, never taken from the request.
    array_index: int | None = None
    script: str = ""  # Runs in place of the command's first word.
    slurm: bool = False  # It came as a Slurm job, and expects Slurm's variables.
    number: int = 0  # What stands for its id where that must be a number.
    settings: dict[str, str] = {}  # The driver's own, from the submitter: signal, umask, ...


class RecordedRun(Struct, frozen=True):
    """A start that an earlier server recorded, and may or may not have carried out."""

    job: str
    run: int
    placement: Placement
    started: Seconds
    from_backup: bool = False  # If so, and it has left no trace, it has been and gone.


class Identity(Struct, frozen=True):
    """Someone whom the driver's world vouches for. The policy gives them their role."""

    user: str
    groups: tuple[str, ...] = ()
    teams: tuple[str, ...] = ()  # Those whose jobs that world already lets them create.


class Host(Protocol):
    """The server, as a driver sees it."""

    @property
    def scheduler(self) -> Scheduler:
        """For reading only: changes go through `post`."""

    @property
    def policy(self) -> Policy: ...

    def now(self) -> Seconds:
        """Unix time that never jumps, whatever is done to the machine's clock."""

    def post(self, event: Event) -> None:
        """Hand the core a fact at once. It decides once for each batch, a moment later."""

    def annotate(self, job: str, **facts: Any) -> None:
        """Keep JSON-able facts with an unended job's record, such as `exit_status`."""

    def restore(self) -> list[RecordedRun]:
        """Post the stored jobs: waiting ones as submitted, and the returned ones as adopted.

        A driver whose world does not keep jobs calls this in `start`, after posting its nodes.
        """

    def launch(self, job: str) -> Launch:
        """Return the details of a submitted job, until its `End` has been carried out."""

    def past(self, job: str) -> Past | None:
        """In `start`: what the record says of a job that it last saw unended."""

    def ended_meanwhile(self, job: str, state: JobState) -> None:
        """In `start`: close such a job's record. Any neither posted nor closed was cancelled."""


class Driver(Protocol):
    host: Host
    """From `start` on."""
    keeps_jobs: bool
    """Whether its world is the truth about jobs. If not, the server takes submissions, and commits
    each decision to the store before `carry_out` sees it."""

    async def start(self, host: Host) -> None:
        """Post all that exists already. Nothing is decided until this returns."""

    async def run(self) -> None:
        """Follow the world until cancelled. Running jobs outlive that."""

    def carry_out(self, instructions: Sequence[Instruction]) -> None:
        """Begin the work, in order for each job, without blocking."""

    async def cancel(self, job: str, by: str) -> None:
        """See that `JobCancelled` is posted. The caller's right to it has been checked."""

    def logs(self, job: str, follow: bool) -> AsyncIterator[bytes]:
        """Yield a job's output. With `follow`, wait for more until the job has ended.

        Raise `MusterError` if an ended job has no log.
        """

    # A driver that inherits from this class need only override those below that apply to it.

    async def edit(self, before: JobSpec, after: JobSpec) -> None:
        """See that the job is known by its new terms, which have been checked, or raise."""
        self.host.post(JobEdited(after))

    def requeue(self, job: str, by: str) -> None:
        self.host.post(JobRequeued(job, by))

    async def last_output(self, job: str) -> AsyncIterator[bytes]:
        """As a run is stopped: yield the end of whatever output `logs` is about to lose."""
        return
        yield

    def stale_for(self) -> Seconds:
        """Return how long it has been out of touch with its world, or 0 if it is not."""
        return 0

    def policy_changed(self) -> None:
        return None

    def check(self, launch: Launch) -> None:
        """Raise `InvalidInput` if a submission could never be launched."""
        return

    async def signal(self, job: str, name: str) -> None:
        """Pass a signal, such as "INT", to a running job."""
        raise MusterError("Jobs cannot be signalled here. Cancel the job instead.")

    async def identify(self, token: str) -> Identity | None:
        """Recognise a token that is not one of Muster's own. The server caches the answer."""
        return None

    async def activity(self) -> dict[str, list[float]]:
        """Return how busy each GPU of each running job is, from 0 to 1, as far as is known."""
        return {}

    async def shrink(self, job: str, wanted: dict[str, int]) -> bool:
        """Lower a running job's "cpu" and "memory" in place. Return whether it now takes less."""
        return False

    def job_of_pod(self, namespace: str, pod: str) -> str | None:
        return None

    async def namespaces(self) -> dict[str, int] | None:
        """Return the GPUs that each namespace's pods ask for, if this world has namespaces."""
        return None

    def notes(self) -> list[str]:
        """Return sentences for `muster status`, such as who holds a GPU outside the queue."""
        return []

    def highest_id(self) -> int:
        """Return the latest job's number that its world has a trace of. New jobs come after it."""
        return 0

    def forget(self, ended_before: Seconds) -> None:
        """Delete the logs of jobs that ended before then. Called hourly, on another thread."""
        return


class Lease(Protocol):
    """The right to decide, which one replica holds at a time. Its driver fences its own writes."""

    async def acquire(self) -> None:
        """Return once this replica leads. Until then it stands by and its driver is not started."""

    async def keep(self) -> None:
        """Renew until cancelled, then hand over. Raise `MusterError` when the lease is lost."""
