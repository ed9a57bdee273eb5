"""A requested change of quota, and what it does to the policy that the file gives."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from muster.core.api.bookings import Booking
from muster.core.api.policy.limits import Waiver
from muster.core.api.policy.teams import Team
from muster.policy import Policy
from muster.server.shapes import about

State = Literal[
    "pending", "appealed", "scheduled", "active",
    "expired", "rejected", "withdrawn", "revoked", "superseded", "released",
]  # fmt: skip
OPEN = ("pending", "appealed")
ASKING = ("request", "book", "appeal")
GRANTED = ("scheduled", "active")


class Amount(BaseModel):
    """One number in the policy that a request would change."""

    key: Literal["guarantee", "ceiling", "delegated"]
    gpu_class: str
    gpus: int = about("The new value, or for `delegated` what the parent hands over.")
    was: int | None = about("The value that it replaces.", default=None)
    written: list[int | None] = about("What the policy file said at approval.", default=[])
    superseded: bool = about("The file has changed this key since, and so wins.", default=False)

    def in_file(self, policy: Policy, name: str, parent: str) -> list[int | None]:
        """Return the values that it lies over: the team's, and for a delegation the parent's."""
        team = policy.teams[name]
        if self.key == "ceiling":
            return [team.ceiling.get(self.gpu_class)]
        teams = [team, policy.teams[parent]] if self.key == "delegated" else [team]
        return [each.guarantee.get(self.gpu_class, 0) for each in teams]


class Booked(BaseModel):
    gpu_class: str
    gpus: int
    scattered: bool = about("They need not be on as few nodes as could hold them.", default=False)
    attended: bool = about("A job has come for them.", default=False)


class Step(BaseModel):
    time: float
    user: str = about("Empty for what the clock or the policy file did.")
    issuers: list[str] = about("Those of the token that the user showed.", default=[])
    login: str = about("Whose account the operator acted from, if that is known.", default="")
    on_trust: bool = about(
        "For an approval: the operator could have done both this and the asking.", default=False
    )
    action: str
    reason: str = ""
    evidence: list[str] = []


class Change(BaseModel):
    id: int
    team: str
    state: State
    summary: str = about("The change, in a few words.", default="")
    amounts: list[Amount] = []
    parent: str = about("For a delegation, the team that gives.", default="")
    exception: str = about("The name of a limit that is not to apply.", default="")
    users: list[str] = about("For an exception. Empty for the whole team.", default=[])
    booking: Booked | None = about("GPUs to keep from `effective` until it expires.", default=None)
    owner: str = about("Who answers for the change.")
    effective: float | None = about("Until it is approved, null means on approval.")
    expires: float | None
    review_by: float | None = None
    use: dict[str, float | None] = about("The team's report for the 30 days before.", default={})
    history: list[Step] = about("The request first, and then all that was done about it.")

    @classmethod
    def stored(cls, number: int, fields: object) -> "Change":
        """Raise `ValueError` if it is damaged."""
        change = cls.model_validate(fields)
        timeless = change.booking and None in (change.effective, change.expires)
        if change.id != number or not change.history or timeless:
            raise ValueError
        return change

    def steps(self, *actions: str) -> list[Step]:
        return [step for step in self.history if step.action in actions]

    def askers(self) -> set[str]:
        """Those in whose name it was asked for."""
        return {self.owner, *(step.user for step in self.steps(*ASKING))}

    def was_granted(self) -> bool:
        return bool(self.steps("approve", "book"))

    def as_booking(self) -> Booking:
        assert self.booking and self.effective is not None and self.expires is not None
        return Booking(
            id=str(self.id),
            team=self.team,
            start=self.effective,
            end=self.expires,
            over=self.state not in GRANTED,
            **self.booking.model_dump(),
        )

    def only_adds(self) -> bool:
        """Whether it lowers nothing, so that its team loses by giving it back."""
        return all(
            a.key == "delegated" or (a.was is not None and a.gpus >= a.was) for a in self.amounts
        )

    def compare_with(self, policy: Policy) -> None:
        """Note what it would replace in this policy, and word the summary."""
        team = policy.teams.get(self.team, Team())
        for amount in self.amounts:
            amount.was = team.guarantee.get(amount.gpu_class, 0)
            if amount.key == "ceiling":
                amount.was = team.ceiling.get(amount.gpu_class)
        words = [
            f"{a.gpus} {a.gpu_class} from {self.parent}"
            if a.key == "delegated"
            else f"{a.key} of {a.gpu_class} {'none' if a.was is None else a.was} -> {a.gpus}"
            for a in self.amounts
        ]
        if self.exception:
            whom = f" for {', '.join(self.users)}" if self.users else ""
            words.append(f"exception to {self.exception}{whom}")
        if self.booking:
            words.append(f"booking of {self.booking.gpus} {self.booking.gpu_class}")
        self.summary = "; ".join(words)

    def fits(self, policy: Policy) -> bool:
        """Whether all that it names is still in the policy."""
        team = policy.teams.get(self.team)
        return (
            team is not None
            and self.parent in ("", team.parent)
            and self.exception in ("", *policy.governance.limit_names(policy.teams, self.team))
        )

    def notice_edits(self, written: Policy) -> list[str]:
        """Give up each key that the file has changed since approval, and name them."""
        if not self.fits(written):
            self.state = "superseded"
            return ["the team, its parent or the limit"]
        edited = []
        for amount in self.amounts:
            now = amount.in_file(written, self.team, self.parent)
            if not amount.superseded and now != amount.written:
                amount.superseded = True
                edited.append(f"{amount.key} of {amount.gpu_class}")
        waivers = written.teams[self.team].exceptions
        if any((w.limit, set(w.users)) == (self.exception, set(self.users)) for w in waivers):
            edited.append("exceptions")
        if edited and all(amount.superseded for amount in self.amounts):
            self.state = "superseded"
        return edited


def amended(policy: Policy, changes: list[Change]) -> Policy:
    """Apply changes in the order in which they took effect."""
    teams = dict(policy.teams)
    for change in sorted(changes, key=lambda change: (change.effective or 0, change.id)):
        team = teams[change.team]
        for amount in change.amounts:
            gpu_class, gpus = amount.gpu_class, amount.gpus
            if amount.superseded:
                continue
            if amount.key == "ceiling":
                team = replace(team, ceiling=team.ceiling | {gpu_class: gpus})
            elif amount.key == "guarantee":
                team = replace(team, guarantee=team.guarantee | {gpu_class: gpus})
            else:
                # What the parent was given for a time may have gone again.
                gpus = min(gpus, teams[change.parent].guarantee.get(gpu_class, 0))
                teams[change.parent] = _plus(teams[change.parent], gpu_class, -gpus)
                team = _plus(team, gpu_class, gpus)
        if change.exception:
            review_by, users = round(change.review_by or 0), tuple(change.users)
            waiver = Waiver(
                change.exception, f"request {change.id}", change.owner, review_by, users
            )
            team = replace(team, exceptions=(*team.exceptions, waiver))
        teams[change.team] = team
    return replace(policy, teams=teams) if changes else policy


def _plus(team: Team, gpu_class: str, gpus: int) -> Team:
    total = team.guarantee.get(gpu_class, 0) + gpus
    return replace(team, guarantee=team.guarantee | {gpu_class: total})
