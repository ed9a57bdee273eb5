"""Who may request, approve, delegate and revoke, and who has an interest and so may not decide."""

import os
from typing import Literal

from muster.policy import Policy
from muster.server.callers import Caller, account_name, is_listed, is_operator
from muster.server.errors import Forbidden
from muster.server.governance.changes import ASKING, Change, Step

Power = Literal["request", "approve", "delegate", "revoke", "book"]


def may(caller: Caller, power: Power, team: str, policy: Policy) -> bool:
    """Whether `governance.authority` gives the caller this power over the team."""
    names = getattr(policy.governance.authority, power)
    roles = {
        "role:member": team in caller.teams,
        "role:owner": team in caller.owns,
        "role:parent-owner": team in policy.teams and policy.teams[team].parent in caller.owns,
        "role:administrator": caller.administrator,
    }
    return any(roles[name] if name in roles else is_listed(caller, (name,)) for name in names)


def require(caller: Caller, power: Power, team: str, policy: Policy) -> None:
    if not may(caller, power, team, policy):
        names = ", ".join(getattr(policy.governance.authority, power)) or "nobody"
        raise Forbidden(
            f"{caller.user} may not {power} for team {team}. "
            f"governance.authority.{power} in the policy allows: {names}."
        )


def interest(caller: Caller, change: Change, policy: Policy) -> str | None:
    """Say why the request may be the caller's own, if it may.

    Whoever makes a token sees its secret, so what is done with it may be their doing.
    """
    if caller.user in change.askers():
        return f"Request {change.id} is {caller.user}'s own, so somebody else must decide it."
    steps = change.steps(*ASKING)
    askers = {_person(name) for name in (*change.askers(), *(step.login for step in steps))}
    asking = askers.union(*map(people_behind, steps))
    for name in filter(None, (caller.user, caller.login, *caller.issuers)):
        if _person(name) not in asking:
            continue
        did = "asked for it" if _person(name) in askers else "issued the token that asked for it"
        also = f", and also issued {caller.user}'s token" if name in caller.issuers else ""
        also = f", and are now acting as {caller.user}" if name == caller.login else also
        return (
            f"Request {change.id} may be {name}'s own: they {did}{also}. "
            f"Somebody whose token does not come from {name} must decide it."
        )
    if policy.governance.authority.trust_operator is False:
        return _unproved(caller, change)
    return None


def _unproved(caller: Caller, change: Change) -> str | None:
    rule = "governance.authority.trust_operator is false"
    if comes_from_operator(caller):
        return (
            f"{rule}, so neither the operator nor a token from them decides requests. "
            "Use your own account, or your own token of the cluster's."
        )
    if any(map(comes_from_operator, change.steps(*ASKING))):
        return (
            f"{rule}, and request {change.id} was made by the operator or with a token from them, "
            "so it could be anyone's. Its asker can make it again under their own account."
        )
    return None


def approves_on_trust(caller: Caller, change: Change, policy: Policy) -> bool:
    """Whether `admin.token` alone could have asked and approved, which the policy must allow."""
    both = comes_from_operator(caller) and any(map(comes_from_operator, change.steps(*ASKING)))
    if both and not policy.governance.authority.trust_operator:
        raise Forbidden(
            f"The holder of admin.token could be behind both request {change.id} and its approval. "
            "One side must use their own account, or their own token of the cluster's. If everyone "
            "here has a token from the operator, set governance.authority.trust_operator to true."
        )
    return both


def comes_from_operator(actor: Caller | Step) -> bool:
    """Whether anyone who holds `admin.token` could be behind this name."""
    return any(map(is_operator, (actor.user, *actor.issuers)))


def people_behind(actor: Caller | Step) -> set[str]:
    """The user and their token's issuers, but for the operator, from whom everyone's may come."""
    issuers = (name for name in actor.issuers if not is_operator(name))
    return {_person(actor.user), *issuers, *filter(None, [actor.login])}


def _person(name: str) -> str:
    """Root and the server's own account can both read `admin.token`, and so count as one."""
    return account_name(os.geteuid()) if is_operator(name) else name
