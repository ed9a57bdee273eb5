"""The `local` section of a policy."""

from dataclasses import dataclass

from muster.core.api.policy.values import Count, Duration, PositiveDuration


@dataclass(frozen=True)
class Local:
    """How jobs run on a single machine."""

    grace: Duration = 30
    """How long a job's processes have between SIGTERM and SIGKILL."""
    supervisor_timeout: PositiveDuration = 10
    """How long past `grace` a stopped job's supervisor has to finish. Then it is killed too."""
    max_jobs: Count = 512
    """The most jobs that run at once on the GPUs of one class, those that need no GPU included."""
    log_limit_mib: Count = 1024
    """The most output kept for one job. Past it the job runs on, and its output is dropped."""
    ignore_processes: tuple[str, ...] = ("nvidia-cuda-mps-server",)
    """Programs that may sit on a GPU without keeping it from being handed out."""
