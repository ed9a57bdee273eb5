"""The `server` section of a policy."""

from dataclasses import dataclass, field
from typing import Literal

from muster.core.api.policy.values import Count, Positive, PositiveDuration

DAY = 86400.0


@dataclass(frozen=True)
class Access:
    """Roles for callers that the machine or the cluster knows: each a user or `group:NAME`."""

    administrators: tuple[str, ...] = ()
    """Who may see and do everything, besides the account that runs the server."""
    viewers: tuple[str, ...] = ()
    """Who may see the queue and the cluster. On a machine, every account may."""
    owners: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each team, who may act on all of its jobs."""
    members: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each team, who may submit and read its logs. With none, a machine's accounts join all."""


@dataclass(frozen=True)
class Retention:
    history: PositiveDuration = 400 * DAY
    """How long ended jobs, their stories and past use are kept. The audit trail is never cut."""
    logs: PositiveDuration = 30 * DAY
    """How long the output of an ended job is kept, or on Kubernetes that of a stopped run."""


@dataclass(frozen=True)
class RequestLimits:
    request_mib: Positive = 4
    """The largest request, which includes a job's environment."""
    requests_per_second: Positive = 200
    """The steady rate allowed to each caller, who may save up ten seconds' worth."""
    waiting_jobs: Count = 200_000
    """The most unended jobs on a single machine. A full queue still takes those of a user who
    then holds no more than an equal share of it."""
    waiting_mib: Positive = 512
    """The most memory that one user's unended jobs may take there, with their commands, scripts
    and environments. On Kubernetes it limits the tickets for which a user has created no job."""
    streams: Count = 2048
    """The most requests that read a log or wait for a job at one time."""
    streams_per_user: Count = 512
    """The most such requests from one user."""


@dataclass(frozen=True)
class Notification:
    """A webhook, such as Slack's, that is told about jobs."""

    url: str = ""
    """Where to post."""
    url_variable: str = ""
    """Instead of `url`, the server's environment variable that holds it, to keep it out of git."""
    teams: tuple[str, ...] = ()
    """Only these teams' jobs. By default, all."""
    users: tuple[str, ...] = ()
    """Only these users' jobs. By default, all."""
    when: tuple[Literal["start", "notice", "end", "report"], ...] = (
        "start",
        "notice",
        "end",
        "report",
    )
    """What to tell of. A report is a warning that stops nothing, such as that a job is idle."""
    mentions: dict[str, str] = field(default_factory=dict)
    """Slack member ids by user, so that a job's owner is mentioned."""

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.url_variable):
            raise ValueError("give either `url` or `url_variable`.")
        if self.url and not self.url.startswith(("https://", "http://")):
            raise ValueError("`url` must begin with https:// or http://.")


@dataclass(frozen=True)
class Server:
    """Whom the server lets in, what it keeps and whom it tells."""

    access: Access = field(default_factory=Access)
    retention: Retention = Retention()
    limits: RequestLimits = RequestLimits()
    notify: tuple[Notification, ...] = ()
    """Outgoing webhooks."""
