"""What the server and a run's supervisor tell each other.

A supervisor outlives the server that started it, upgrades included, so these shapes only grow.
"""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from muster.core.api.lifecycle import JobState
from muster.core.api.model import Placement, Seconds
from muster.core.api.reasons import StopReason
from muster.errors import MusterError

_STATUS_BYTES = 4096
_SENTENCE_LENGTH = 300  # Two of these fit in a status, however they are escaped.


class RunPlan(Struct, frozen=True, kw_only=True):
    """One run of a job. It is written once, before the supervisor starts."""

    command: tuple[str, ...]
    directory: str
    environment: dict[str, str]
    uid: int
    umask: int
    notice_signal: int
    mailbox: str  # A folder that the job's user can reach, as the state folder may not be.
    log: str
    log_limit_bytes: int
    grace_seconds: float
    placement: Placement
    devices: tuple[str, ...]
    port: int
    booted: str  # The boot id, by which a later server knows that the machine has restarted.
    attach: str = ""  # The socket of a `muster run` that waits for the job's streams.
    script: str = ""  # The text of `script_file`, which the command runs.
    slurm: bool = False  # Whether Slurm's commands are put in the mailbox.
    notice_to: str = ""  # Who gets the signal, as in `SendSignal`. By default, the command.
    files: dict[int, str] = {}  # In place of the standard streams, by their numbers.
    append: bool = False
    checkpoint_dir: str = ""  # Where to notice the job's saves.
    mark: int = 0  # By which its processes are known if its supervisor dies.

    @property
    def job(self) -> str:
        return self.environment["MUSTER_JOB_ID"]

    @property
    def notice_file(self) -> Path:
        return Path(self.mailbox, "notice")

    @property
    def checkpoint_file(self) -> Path:
        return Path(self.mailbox, "checkpoint")

    @property
    def script_file(self) -> Path:
        return Path(self.mailbox, "slurm_script")

    @property
    def commands_folder(self) -> Path:
        return Path(self.mailbox, "bin")

    def remove_mailbox(self) -> None:
        shutil.rmtree(self.mailbox, ignore_errors=True)


class Cause(Struct, frozen=True):
    """Why a job is told to go, for a later server that has not heard of it."""

    then: JobState
    sentence: str

    @classmethod
    def of(cls, reason: StopReason) -> "Cause":
        # A name that is not UTF-8 cannot go into JSON, so its odd bytes are spelled out.
        sentence = reason.sentence().encode(errors="backslashreplace").decode()
        return cls(reason.then, sentence[:_SENTENCE_LENGTH])


class Notify(Struct, frozen=True, tag=True):
    cause: Cause
    stop_at: Seconds


class Retract(Struct, frozen=True, tag=True):
    pass


class SendSignal(Struct, frozen=True, tag="Signal"):  # The tag that running supervisors know.
    number: int
    to: str = ""  # "batch" for the command alone, "steps" for srun's tasks, or else its group.


class Stop(Struct, frozen=True, tag=True):
    cause: Cause


Order = Notify | Retract | SendSignal | Stop


class RunStatus(Struct, kw_only=True):
    """How far a run has come. Only its supervisor writes this."""

    begun: bool = False  # On disk before the command starts, so that it never starts twice.
    supervisor: int = 0  # Its process id.
    session: int = 0  # The process id of the command, which leads a session of its own.
    notice: Cause | None = None  # The latest.
    retracted: bool = False
    stop: Cause | None = None
    signalled: bool = False  # The supervisor itself got SIGTERM, as at a shutdown.
    exit_code: int | None = None  # Negative for a signal.
    checkpointed: Seconds = 0
    cpu_millis: int = 0  # The mean over the run.
    memory_bytes: int = 0  # The most that its processes were seen to hold together.
    done: bool = False  # No process is left.
    damaged: bool = False  # Never written: it says that the file could not be read.


class RunFolder:
    """The files of one run: its plan, its status, the pipe for its orders, and any stop."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.orders = path / "orders"

    def create(self, plan: RunPlan) -> None:
        self.remove()
        self.path.mkdir(mode=0o700)
        # Unlike msgspec's encoder, this one keeps file names and variables that are not UTF-8.
        (self.path / "plan").write_text(json.dumps(msgspec.to_builtins(plan)))
        (self.path / "status").write_bytes(_padded(RunStatus()))
        os.mkfifo(self.orders, 0o600)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def sync(self) -> None:
        for path in self.path / "plan", self.path, self.path.parent:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def plan(self) -> RunPlan:
        try:
            return msgspec.convert(
                json.loads((self.path / "plan").read_bytes()), RunPlan, str_keys=True
            )
        except (FileNotFoundError, ValueError, msgspec.ValidationError):
            raise MusterError(
                f"{self.path} is damaged. See that its job's processes have ended, and delete it. "
                "The job is then started again, unless it has ended."
            ) from None

    def status(self) -> RunStatus:
        try:
            text = (self.path / "status").read_bytes().strip(b" \0")
            # It is blank if the server died, or the power failed, while this folder was made.
            return msgspec.json.decode(text, type=RunStatus) if text else RunStatus()
        except FileNotFoundError:
            return RunStatus()
        except (msgspec.DecodeError, UnicodeError):
            return RunStatus(begun=True, damaged=True)  # Or it might be run a second time.

    def result(self) -> RunStatus:
        """The status of a run that is known to have had one, so that its loss is damage too."""
        there = (self.path / "status").exists()
        return self.status() if there else RunStatus(begun=True, damaged=True)

    def save(self, status: RunStatus, sync: bool = True) -> None:
        """Overwrite in place, which needs no new blocks and so works on a full disk."""
        with open(self.path / "status", "r+b", buffering=0) as file:
            file.write(_padded(status))
            if sync:
                os.fsync(file.fileno())

    def note_stop(self, cause: Cause) -> None:
        """The server's own note of the order, in case the supervisor never reads it."""
        with contextlib.suppress(OSError):  # A full disk must not keep a job from being stopped.
            (self.path / "stop").write_bytes(msgspec.json.encode(cause))

    def stop(self) -> Cause | None:
        try:
            return msgspec.json.decode((self.path / "stop").read_bytes(), type=Cause)
        except (FileNotFoundError, msgspec.DecodeError):
            return None  # There is none, or it did not fit on the disk.

    def connect(self) -> int | None:
        """Open the pipe for orders. That fails exactly when no supervisor holds its other end."""
        try:
            return os.open(self.orders, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return None
            raise


def _padded(status: RunStatus) -> bytes:
    return msgspec.json.encode(status).ljust(_STATUS_BYTES)
