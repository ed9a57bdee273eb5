"""Finds what nobody answers for, what is overdue for review, and what would not hold."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from muster.core.api.model import NodeSpec
from muster.core.api.policy.teams import Team
from muster.formats.kubernetes.options import namespace_teams
from muster.formats.values import format_timestamp
from muster.policy import Policy
from muster.server.governance.changes import Change
from muster.server.shapes import about
from muster.simulator.check import check

Kind = Literal[
    "overdue", "no-owner", "no-review-date", "no-namespace", "no-team", "capacity", "telemetry"
]


class Finding(BaseModel):
    kind: Kind
    team: str = ""
    owner: str = about("Who should see to it.", default="")
    text: str


def of_ownership(policy: Policy, granted: list[Change], now: float) -> Iterator[Finding]:
    """`policy` is the file's, without approved changes."""
    for name, team in policy.teams.items():
        owner = team.owner or ", ".join(policy.server.access.owners.get(name, ()))
        if not owner:
            yield Finding(kind="no-owner", team=name, text=f"Set teams.{name}.owner.")
        if team.review_by is None and _has_quota(team):
            text = f"Its quota has no review date. Set teams.{name}.review_by."
            yield Finding(kind="no-review-date", team=name, owner=owner, text=text)
        yield from _overdue("Its quota", name, owner, team.review_by, now)
        for waiver in team.exceptions:
            what = f"The exception to {waiver.limit}"
            yield from _overdue(what, name, waiver.owner, waiver.review_by, now)
    for change in granted:
        what = f"Request {change.id} ({change.summary})"
        yield from _overdue(what, change.team, change.owner, change.review_by, now)


def _has_quota(team: Team) -> bool:
    return bool(any(team.guarantee.values()) or team.ceiling or team.windows)


def _overdue(what: str, team: str, owner: str, due: float | None, now: float) -> Iterator[Finding]:
    if due is not None and due < now:
        text = f"{what} was due for review on {format_timestamp(due)[:10]}."
        yield Finding(kind="overdue", team=team, owner=owner, text=text)


def of_namespaces(policy: Policy, namespaces: dict[str, int]) -> Iterator[Finding]:
    """`namespaces` are the cluster's, each with the GPUs that its pods ask for."""
    managed = namespace_teams(policy)
    for name, gpus in sorted(namespaces.items(), key=lambda pair: (-pair[1], pair[0])):
        if name not in managed and (gpus or not name.startswith("kube-")):
            taking = f", and its pods take {gpus} GPUs outside the queue" if gpus else ""
            yield Finding(kind="no-team", text=f"Namespace {name} has no team{taking}.")
    queues = policy.kubernetes.kueue.queues
    homes = [*managed.items(), *((q.partition("/")[0], team) for q, team in queues.items())]
    housed = {team for namespace, team in homes if namespace in namespaces}
    parents = {team.parent for team in policy.teams.values()}
    for name, team in policy.teams.items():
        if name not in housed and (team.namespaces or name not in parents):
            text = f"The cluster has no namespace {' or '.join(team.namespaces or [name])}."
            yield Finding(kind="no-namespace", team=name, owner=team.owner, text=text)


def of_capacity(policy: Policy, nodes: list[NodeSpec]) -> list[Finding]:
    return [Finding(kind="capacity", text=warning) for warning in check(policy, nodes).warnings]


def of_telemetry(policy: Policy, error: str | None, unmeasured: int) -> Iterator[Finding]:
    limits = [*policy.governance.limits, *(x for t in policy.teams.values() for x in t.limits)]
    if error:
        yield Finding(kind="telemetry", text=error)
    elif unmeasured and any(limit.idle_time or limit.idle_warning for limit in limits):
        text = (
            f"Running jobs whose GPUs are not measured, so that no idle limit binds: {unmeasured}."
        )
        yield Finding(kind="telemetry", text=text)
