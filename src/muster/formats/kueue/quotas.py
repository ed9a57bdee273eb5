"""Translates flavors into GPU classes, and the quotas of ClusterQueues and Cohorts into teams."""

from collections import Counter, defaultdict
from typing import NamedTuple

from muster.core.api.policy.teams import Team, check_nesting, lineage
from muster.errors import InvalidInput
from muster.formats.fields import Field
from muster.formats.kubernetes.nodes import CLASS_LABEL
from muster.formats.kubernetes.requests import GPU_RESOURCE
from muster.formats.kueue.draft import Data, Draft
from muster.formats.kueue.objects import count
from muster.formats.schema import to_data
from muster.policy.kubernetes import Kubernetes, Toleration

_MOST_CEILINGS = 250_000
_EVERY_NODE = {"kubernetes.io/os": "linux"}


class FlavorQuota(NamedTuple):
    nominal: int
    borrowing: int | None
    lending: int | None


def team_name(draft: Draft, kind: str, name: str) -> str:
    """A cohort's team must neither take a ClusterQueue's name nor claim a namespace by its own."""
    distinct = "cohort" in name and name not in draft.objects["ClusterQueue"]
    return name if kind != "Cohort" or distinct else f"{name}-cohort"


def translate(draft: Draft) -> None:
    quotas: dict[str, dict[str, FlavorQuota]] = {}
    for kind in ("Cohort", "ClusterQueue"):
        for name, item in draft.objects[kind].items():
            team, spec = team_name(draft, kind, name), item["spec"]
            quotas[team] = _quotas(draft, f"{kind} {name}", spec)
            keys = ("parentName", "parent") if kind == "Cohort" else ("cohortName", "cohort")
            cohort = next(filter(None, [spec[key].text() for key in keys]), "")
            parent = cohort and team_name(draft, "Cohort", cohort)
            if parent:
                draft.teams.setdefault(parent, {})  # A cohort can exist by name alone.
            draft.teams[team] = {"parent": parent}
    for flavor in draft.objects["ResourceFlavor"].values():
        flavor.skip("spec")  # It matters only if a quota of GPUs names the flavor.
    classes = list(dict.fromkeys(name for own in quotas.values() for name in own))
    _set_limits(draft, quotas, classes)
    _finish_classes(draft, classes)


def _set_limits(
    draft: Draft, quotas: dict[str, dict[str, FlavorQuota]], classes: list[str]
) -> None:
    tree = {name: Team(parent=team.get("parent", "")) for name, team in draft.teams.items()}
    if len(classes) * max(len(tree), len(classes)) > _MOST_CEILINGS:
        sizes = f"{len(tree):,} queues and cohorts with {len(classes):,} classes of GPU"
        raise InvalidInput(f"the translated policy: {sizes} would be larger than a policy may be.")
    try:
        check_nesting(tree)
    except ValueError as error:
        raise InvalidInput(f"the translated policy: {error}") from None
    nominal: dict[str, Counter[str]] = defaultdict(Counter)  # With that of the teams under each.
    for name, own in quotas.items():
        for above in lineage(tree, name):
            nominal[above].update({gpu_class: quota.nominal for gpu_class, quota in own.items()})
    several_trees = sum(not team.parent for team in tree.values()) > 1
    for name, team in draft.teams.items():
        own, total = quotas.get(name, {}), nominal[name]
        ceiling = {c: total[c] + q.borrowing for c, q in own.items() if q.borrowing is not None}
        lend = {c: quota.lending for c, quota in own.items() if quota.lending is not None}
        team["guarantee"] = {c: quota.nominal for c, quota in own.items() if quota.nominal}
        if name in draft.objects["ClusterQueue"]:
            ceiling |= {c: 0 for c in classes if c not in own}
        if not tree[name].parent:  # Nothing is borrowed or lent between trees.
            ceiling = {c: total[c] for c in classes}
            lend = {c: 0 for c in classes if total[c] and several_trees}
        team |= {"ceiling": ceiling, "lend": lend}


def _quotas(draft: Draft, subject: str, spec: Field) -> dict[str, FlavorQuota]:
    found: dict[str, FlavorQuota] = {}
    for group in spec["resourceGroups"]:
        group.skip("coveredResources")
        for flavor in group["flavors"]:
            flavor_name = flavor["name"].required()
            for resource in flavor["resources"]:
                name = resource["name"].required()
                if not GPU_RESOURCE.fullmatch(name):
                    continue
                gpu_class = _gpu_class(draft, flavor_name, name)
                if gpu_class in found:
                    raise flavor["name"].error(f"GPU class {gpu_class} has two quotas. Keep one.")
                resource["nominalQuota"].required()
                found[gpu_class] = FlavorQuota(
                    resource["nominalQuota"].parse(count) or 0,
                    resource["borrowingLimit"].parse(count),
                    resource["lendingLimit"].parse(count),
                )
    if len(found) > 1:
        draft.different.add(
            "The order of flavors is no longer a preference. A job can list classes in its own "
            "order in the annotation `muster/gpu-class`.",
            subject,
        )
    return found


def _gpu_class(draft: Draft, flavor: str, resource: str) -> str:
    """Name a flavor's GPUs as Muster names them on nodes, and tell it how to find those nodes."""
    resources = draft.kubernetes.setdefault("gpu_resources", [*Kubernetes.gpu_resources])
    if resource not in resources:
        resources.append(resource)
    name, subject = flavor, f"ResourceFlavor {flavor}"
    if (item := draft.objects["ResourceFlavor"].get(flavor)) is None:
        sentence = f"It is in none of the files. Pass it too, or label its nodes `{CLASS_LABEL}`."
        draft.untranslated.add(sentence, subject)
    else:
        spec = item["spec"]
        spec.skip("topologyName")
        labels = spec["nodeLabels"].read(dict[str, str], {})
        name = labels.get(CLASS_LABEL, flavor)
        if list(spec["nodeTaints"]):
            sentence = "`nodeTaints` was left out: Muster reads the nodes' real taints."
            draft.untranslated.add(sentence, subject)
        draft.kubernetes.setdefault("classes", {})[name] = {
            "node_labels": labels or _EVERY_NODE,
            "tolerations": [_toleration(toleration) for toleration in spec["tolerations"]],
        }
    short = resource.rpartition("/")[2]
    if short.startswith("mig-"):
        return f"{name}-{short}"
    return f"{name.removesuffix('-shared')}-shared" if short.endswith(".shared") else name


def _toleration(field: Field) -> Data:
    kinds = Toleration.__annotations__
    given = {key: field[key].read(kind) for key, kind in kinds.items() if field[key].text()}
    return dict(to_data(Toleration(**given)))


def _tell_apart_by_taints(classes: dict[str, Data]) -> None:
    """Of flavors with the same labels, each has the nodes whose taints it alone tolerates."""
    for rules in classes.values():
        alike = [r for r in classes.values() if r["node_labels"] == rules["node_labels"]]
        theirs = [each for other in alike if other is not rules for each in other["tolerations"]]
        own = [each for each in rules["tolerations"] if each not in theirs and each.get("key")]
        rules["node_taints"] = own if len(alike) > 1 else []
    for rules in classes.values():
        if rules["node_taints"] and rules["node_labels"] == _EVERY_NODE:
            rules["node_labels"] = {}


def _finish_classes(draft: Draft, used: list[str]) -> None:
    if not used:
        draft.untranslated.add("No ClusterQueue has a quota of GPUs, so no team has a limit.")
    # A node takes the first class that it matches, so the most particular go first.
    classes = draft.kubernetes.get("classes", {})
    _tell_apart_by_taints(classes)
    wanted = {name: (rules["node_labels"], rules["node_taints"]) for name, rules in classes.items()}

    def breadth(name: str) -> tuple[bool, int, bool]:
        labels, taints = wanted[name]
        return labels == _EVERY_NODE, -len(labels), not taints

    order = sorted(classes, key=breadth)
    draft.kubernetes["classes"] = {name: classes[name] for name in order}
    for n, name in enumerate(order):
        if wanted[name] == (_EVERY_NODE, []):
            sentence = "It names no nodes, so it takes all that no other class does, of any model."
            draft.different.add(sentence, f"ResourceFlavor {name}")
        if twin := next((other for other in order[:n] if wanted[other] == wanted[name]), None):
            draft.untranslated.add(
                f"It names the same nodes as {twin}, and a node has one class. Merge the two.",
                f"ResourceFlavor {name}",
            )
    draft.different.add(
        "Kueue never compared quota with real nodes. Here guarantees must fit the cluster, GPUs "
        "beyond them form a shared pool, and a job that no nodes could hold is refused. "
        "`muster doctor` checks the policy against the cluster."
    )
