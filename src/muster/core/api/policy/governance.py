"""The `governance` section of a policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from muster.core.api.model import Workload
from muster.core.api.policy.limits import Limit, Terms
from muster.core.api.policy.teams import Team, check_nesting, lineage
from muster.core.api.policy.values import ByClass, Duration, Fraction, Money, PositiveDuration

ROLES = ("role:member", "role:owner", "role:parent-owner", "role:administrator")


@dataclass(frozen=True)
class Authority:
    """Each entry is a user, `group:NAME`, or a role towards the team in question: `role:member`,
    `role:owner`, `role:parent-owner` or `role:administrator`."""

    request: tuple[str, ...] = ("role:owner", "role:administrator")
    """Who may ask for a change of quota, or for an exception."""
    approve: tuple[str, ...] = ("role:administrator",)
    """Who may approve or reject a request that is not their own."""
    delegate: tuple[str, ...] = ("role:parent-owner", "role:administrator")
    """Who may hand a part of a team's guarantee to a team under it."""
    revoke: tuple[str, ...] = ("role:administrator",)
    """Who may end an approved change, besides whoever asked for it or delegated it."""
    book: tuple[str, ...] = ("role:member", "role:administrator")
    """Who may book GPUs, or ask for a booking that needs approval."""
    trust_operator: bool | None = None
    """The operator is root or the server's own account. By default, a request is not approved if
    both sides are the operator or have tokens from them. If true, it is, and the approval is
    marked. If false, a request is decided only if neither side is or has."""

    def __post_init__(self) -> None:
        for name in (*self.book, *self.request, *self.approve, *self.delegate, *self.revoke):
            if name.startswith("role:") and name not in ROLES:
                raise ValueError(f"{name!r} is no role. Choose from: {', '.join(ROLES)}.")


@dataclass(frozen=True)
class BookingRules:
    """A booking within all three limits needs no approval."""

    gpus: ByClass = field(default_factory=dict)
    """The most of each class in all of a team's bookings that are not over. For a class that is not
    listed it is 0, unless there is only one team."""
    length: PositiveDuration = 3 * 86400
    """The longest window."""
    ahead: Duration = 14 * 86400
    """How far off the start may be."""
    release_after: PositiveDuration = 1800
    """How long booked GPUs stand idle. Then they are released if no job has come, or else lent."""


@dataclass(frozen=True)
class DataClass:
    node_labels: dict[str, str] = field(default_factory=dict)
    """Such jobs run only on nodes with all these labels."""
    exclusive: bool = False
    """Whether other jobs are kept off those nodes."""
    teams: tuple[str, ...] = ()
    """The only teams, with those under them, that may use it. By default, all."""

    def __post_init__(self) -> None:
        if self.exclusive and not self.node_labels:
            raise ValueError("`exclusive` needs node_labels, or no other job could run anywhere.")


@dataclass(frozen=True)
class Telemetry:
    prometheus: str = ""
    """The address of a Prometheus that scrapes dcgm-exporter. A single machine asks NVML."""
    token_variable: str = ""
    """The server's environment variable that holds a bearer token for it."""
    selector: str = ""
    """Label matchers that pick this cluster's series, such as `cluster="east"`."""
    metric: str = "DCGM_FI_DEV_GPU_UTIL"
    """A percentage, or a `DCGM_FI_PROF_` ratio. MIG needs `DCGM_FI_PROF_GR_ENGINE_ACTIVE`."""
    every: PositiveDuration = 60
    """How often activity is read. It must be longer than the time between scrapes."""
    idle_below: Fraction = 0.05
    """A job is idle while none of its GPUs is this busy."""

    def __post_init__(self) -> None:
        if self.prometheus and not self.prometheus.startswith(("https://", "http://")):
            raise ValueError("`prometheus` must begin with https:// or http://.")
        if "@" in self.prometheus:
            raise ValueError("keep passwords out of `prometheus`; use token_variable.")


@dataclass(frozen=True)
class Governance:
    """Rules for all teams, who may change quota, and what reports measure against."""

    authority: Authority = Authority()
    limits: tuple[Limit, ...] = ()
    """Limits on each team by itself, or on each user across all teams."""
    terms: tuple[Terms, ...] = ()
    """Notice and minimum run time by kind of work, where no team's terms apply."""
    bookings: BookingRules = field(default_factory=BookingRules)
    data_classes: dict[str, DataClass] = field(default_factory=dict)
    """The data classes that jobs may name."""
    telemetry: Telemetry = Telemetry()
    review_every: PositiveDuration = 90 * 86400
    """When an approved change is due for review, unless its approval says."""
    start_targets: dict[Workload, Duration] = field(default_factory=dict)
    """How soon jobs should start. By default 4h for training and 5m for the other types."""
    rates: dict[str, Money] = field(default_factory=dict)
    """What reports charge for an hour of an owned GPU of each class."""

    def check(self, teams: Mapping[str, Team]) -> None:
        """Raise ValueError for a name that refers to nothing."""
        check_nesting(teams)
        for name, team in teams.items():
            for waiver in team.exceptions:
                if waiver.limit not in (known := self.limit_names(teams, name)):
                    raise ValueError(
                        f"teams.{name}.exceptions: no limit on this team is named "
                        f"{waiver.limit!r}. Named ones: {', '.join(known) or 'none'}."
                    )
        for name, data_class in self.data_classes.items():
            if unknown := [team for team in data_class.teams if team not in teams]:
                raise ValueError(
                    f"governance.data_classes.{name}.teams: there is no team {unknown[0]!r}."
                )

    def limit_names(self, teams: Mapping[str, Team], team: str) -> list[str]:
        own = [limit for name in lineage(teams, team) for limit in teams[name].limits]
        return [limit.name for limit in (*own, *self.limits) if limit.name]
