"""Translates quota of CPU, memory and all else that is not a GPU."""

import math
from collections import defaultdict

from muster.core.api.policy.teams import ResourceQuota, Team, lineage
from muster.formats.fields import Field
from muster.formats.kubernetes.requests import GPU_RESOURCE
from muster.formats.kueue.draft import Draft
from muster.formats.kueue.objects import amount
from muster.formats.kueue.quotas import team_name

Totals = dict[str, float]
_MOST = 2**60
"""Sites write huge amounts to mean no limit. Their sums must still be amounts."""


def translate(draft: Draft) -> None:
    """The teams must be in the draft already."""
    tree = {name: Team(parent=team.get("parent", "")) for name, team in draft.teams.items()}
    totals: dict[str, Totals] = {name: defaultdict(float) for name in tree}  # With those under it.
    borrowing: dict[str, Totals] = {}
    for kind in ("Cohort", "ClusterQueue"):
        for name, item in draft.objects[kind].items():
            team = team_name(draft, kind, name)
            nominal, borrowing[team] = _quotas(draft, f"{kind} {name}", item["spec"])
            guarantee = {resource: min(n, _MOST) for resource, n in nominal.items() if n}
            draft.teams[team]["resources"] = {"guarantee": guarantee}
            for above in lineage(tree, team):
                for resource, own in nominal.items():
                    totals[above][resource] += own
    for name, total in totals.items():
        # Nothing is borrowed between trees.
        more = borrowing.get(name, {}) if tree[name].parent else dict.fromkeys(total, 0)
        ceiling = {r: round(total[r] + n, 3) for r, n in more.items() if total[r] + n < _MOST}
        draft.teams[name].setdefault("resources", {})["ceiling"] = ceiling


def _quotas(draft: Draft, subject: str, spec: Field) -> tuple[Totals, Totals]:
    """Its nominal quotas and borrowing limits, over all flavors."""
    nominal: Totals = defaultdict(float)
    borrowing: Totals = defaultdict(float)
    flavors = (flavor for group in spec["resourceGroups"] for flavor in group["flavors"])
    for resource in (each for flavor in flavors for each in flavor["resources"]):
        if GPU_RESOURCE.fullmatch(name := resource["name"].required()):
            continue
        resource["nominalQuota"].required()
        own, borrows, lends = (
            _in_units(resource[key], name)
            for key in ("nominalQuota", "borrowingLimit", "lendingLimit")
        )
        try:
            ResourceQuota(guarantee={name: own or 0})
        except ValueError as error:
            draft.untranslated.add(f"Its quota of {name} was left out: {error}", subject)
            continue
        if name in nominal:
            draft.different.add(f"Its quota of {name} is one sum for all flavors.", subject)
        if lends is not None:
            sentence = f"Its lendingLimit of {name} was left out: it lends all, and recalls it."
            draft.untranslated.add(sentence, subject)
        nominal[name] = round(nominal[name] + (own or 0), 3)
        borrowing[name] += math.inf if borrows is None else borrows
    return nominal, borrowing


def _in_units(field: Field, resource: str) -> float | None:
    """Cores, bytes or pieces."""
    scale = 1000 if resource == "cpu" else 1
    return field.parse(lambda text: amount(text, scale) / scale)
