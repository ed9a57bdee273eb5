"""Nested teams on one class: what a team and those under it are owed, keep back and may use."""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from muster.core.api.policy.teams import Team, lineage, peak_guarantee
from muster.core.state.records import Account, Cap, Family, Pool


class Bound(NamedTuple):
    """The most that these accounts can hold between them."""

    accounts: Sequence[Account]
    most: float
    team: str = ""  # Whose ceiling it is. Empty for the whole pool.


def ceilings(account: Account) -> list[Bound]:
    """Its own and those above it, nearest first."""
    above = [Bound(family.accounts, family.cap.most, family.team) for family in account.families]
    bounds = [Bound([account], account.ceiling, account.team), *above]
    return [bound for bound in bounds if bound.most < math.inf]


def most_protected(account: Account, family: Family) -> float:
    """The largest non-interruptible job that the family's ceiling leaves room for."""
    firm = sum(each.firm for each in account.line() if each in family.accounts)
    return firm + max(0, family.cap.most - family.peak)


def form_families(teams: Mapping[str, Team], pool: Pool) -> None:
    """Set each account's `families`, `lenders` and `ceiling`, and the pool's `lenders`."""
    gpu_class = pool.gpu_class
    families = {name: Family(name) for name in teams}
    for account in pool.accounts.values():
        account.families = [families[name] for name in lineage(teams, account.team)]
        for height, family in enumerate(account.families):
            family.accounts.append(account)
            family.firm += account.firm
            family.height = max(family.height, height)
    for name, family in families.items():
        team, members = teams[name], dict.fromkeys(account.team for account in family.accounts)
        family.peak = peak_guarantee([teams[member] for member in members], gpu_class)
        family.kept = max(0, family.firm - team.lend.get(gpu_class, math.inf))
        burst = family.peak + team.burst.get(gpu_class, math.inf)
        family.cap = Cap(min(team.ceiling.get(gpu_class, math.inf), burst), f"team {name}")
        for account in pool.accounts[name].parts():
            account.ceiling = family.cap.most
        for above in lineage(teams, name)[1:] if family.kept else ():
            families[above].lenders.append(family)
    for account in pool.accounts.values():
        # A team that stands alone is served by its account's own figures.
        account.families = [family for family in account.families if len(family.accounts) > 1]
    pool.lenders = sorted((f for f in families.values() if f.kept), key=lambda f: f.height)
    for account in pool.accounts.values():
        account.lenders = []
    for family in pool.lenders:
        for account in family.accounts:
            account.lenders.append(family)
    pool.idle = {}
    pool.idle = kept_free(pool, dict.fromkeys(pool.accounts.values(), 0))


def kept_free(pool: Pool, changes: Mapping[Account, float]) -> dict[Family, float]:
    """The GPUs that must stand idle for each lender, with these changes to what is used."""
    idle = pool.idle.copy()
    touched = [family for account in changes for family in account.lenders]
    for family in sorted(touched, key=attrgetter("height")):
        left = family.kept
        for account in family.accounts:
            left -= account.used + changes.get(account, 0)
        for below in family.lenders:
            left -= idle.get(below, 0)
        if left > 0:
            idle[family] = left
        elif family in idle:
            del idle[family]
    return idle


def shares(teams: Mapping[str, Team]) -> dict[str, tuple[float, float, float]]:
    """Each team's weight against all others, and its family's share of the whole and of the top.

    A parent's weight is divided among its children, so an organisation gains nothing by having
    many. Its own jobs count as an average child's.
    """
    below: dict[str, list[float]] = {}
    for team in teams.values():
        below.setdefault(team.parent, []).append(team.weight)
    totals = {parent: sum(weights) for parent, weights in below.items()}
    found = {}
    for name in teams:
        *lower, top = lineage(teams, name)
        weight = teams[top].weight
        for each in lower:
            weight *= teams[each].weight / totals[teams[each].parent]
        found[name] = (
            weight / len(below.get(name, [1])),
            weight / totals[""],
            weight / teams[top].weight,
        )
    return found
