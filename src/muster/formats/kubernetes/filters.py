"""Where a pod may run, by its selectors, node affinity and tolerations, as a hashable filter."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from muster.core.api.model import NodeFilter, NodeSpec
from muster.formats.kubernetes.nodes import RESOURCE_LABEL, real_name
from muster.formats.kubernetes.objects import Json, PodSpec
from muster.formats.kubernetes.requests import CLAIMED
from muster.policy.kubernetes import Kubernetes, Toleration

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_NAME_FIELD = "metadata.name"
_QUEUED = Toleration("cloud.google.com/gke-queued", "Exists", effect="NoSchedule")
"""GKE keeps pods off the nodes of a queued request, unless they are the ones that it is for."""

Taint = tuple[str, str, str]


class Requirement(Struct, frozen=True):
    key: str
    operator: str
    values: frozenset[str] = frozenset()  # A list of thousands of nodes is tried on every node.

    def holds(self, labels: Mapping[str, str], name: str = "") -> bool:
        value = name if self.key == _NAME_FIELD else labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        try:
            difference = int(value or "") - int(min(self.values))
        except ValueError:
            return False
        return {"Gt": difference > 0, "Lt": difference < 0}.get(self.operator, False)


Terms = tuple[tuple[Requirement, ...], ...]
"""Alternatives, in each of which every requirement must hold. An empty one matches no node."""


class PodFilter(Struct, frozen=True, kw_only=True, cache_hash=True):
    gpu_resource: str = ""
    selector: tuple[tuple[str, str], ...] = ()
    affinities: tuple[tuple[str, Terms], ...] = ()  # What asks for each, and its terms.
    tolerations: tuple[Toleration, ...] = ()
    granted: tuple[tuple[str, Toleration], ...] = ()  # By class, or "" for all. Muster adds them.
    claims: NodeFilter | None = None

    def rules_out(self, node: NodeSpec) -> str | None:
        if self.gpu_resource and node.labels.get(RESOURCE_LABEL, self.gpu_resource) != (
            self.gpu_resource
        ):
            return f"resource {self.gpu_resource}"
        for key, value in self.selector:
            if node.labels.get(key) != value:
                return f"node selector {key}={value}"
        name = real_name(node.name)
        for source, terms in self.affinities:
            if not any(term and all(r.holds(node.labels, name) for r in term) for term in terms):
                return source
        for taint in self._untolerated(node):
            if not self._grant(node, taint):
                return f"taint {taint[0]}={taint[1]}" if taint[1] else f"taint {taint[0]}"
        return self.claims.rules_out(node) if self.claims else None

    def tolerations_to_add(self, node: NodeSpec) -> list[Toleration]:
        grants = (self._grant(node, taint) for taint in self._untolerated(node))
        return list(dict.fromkeys(filter(None, grants)))

    def _untolerated(self, node: NodeSpec) -> list[Taint]:
        return [t for t in node.taints if not any(own.matches(*t) for own in self.tolerations)]

    def _grant(self, node: NodeSpec, taint: Taint) -> Toleration | None:
        usable = [grant for name, grant in self.granted if name in ("", node.gpu_class)]
        usable += [_QUEUED] if node.rental else []
        return next((grant for grant in usable if grant.matches(*taint)), None)


def pod_filter(spec: PodSpec, gpu_resource: str, settings: Kubernetes) -> PodFilter:
    granted = [(name, t) for name, rules in settings.classes.items() for t in rules.tolerations]
    if gpu_resource:
        # Some clusters give GPU pods this toleration by themselves, but never their templates.
        names = settings.gpu_resources if gpu_resource == CLAIMED else (gpu_resource,)
        granted += [("", Toleration(name, "Exists", effect="NoSchedule")) for name in names]
    terms = node_terms(required_terms(spec.affinity))
    return PodFilter(
        gpu_resource=gpu_resource,
        selector=tuple(sorted(spec.node_selector.items())),
        affinities=(("node affinity", terms),) if terms else (),
        tolerations=tuple(
            Toleration(
                t.get("key", ""),
                t.get("operator", "Equal"),
                t.get("value", ""),
                t.get("effect", ""),
            )
            for t in spec.tolerations
        ),
        granted=tuple(granted),
    )


def required_terms(affinity: Json | None) -> list[Json]:
    required = ((affinity or {}).get("nodeAffinity") or {}).get(REQUIRED) or {}
    return list(required.get("nodeSelectorTerms") or ())


def node_terms(terms: Iterable[Json]) -> Terms:
    """Terms that each name some values of one key, as a list of nodes must, become a single one."""
    named: dict[str, set[str]] = {}
    others = []
    for term in terms:
        own = _requirements(
            [*(term.get("matchExpressions") or ()), *(term.get("matchFields") or ())]
        )
        if len(own) == 1 and own[0].operator == "In":
            named.setdefault(own[0].key, set()).update(own[0].values)
        else:
            others.append(own)
    return (*((Requirement(key, "In", frozenset(named[key])),) for key in named), *others)


def other_than(nodes: Iterable[str]) -> Terms:
    return ((Requirement(_NAME_FIELD, "NotIn", frozenset(map(real_name, nodes))),),)


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """Whether a label selector matches. An absent one matches nothing."""
    if selector is None:
        return False
    expressions = _requirements(selector.get("matchExpressions") or ())
    wanted = selector.get("matchLabels") or {}
    return wanted.items() <= labels.items() and all(r.holds(labels) for r in expressions)


def _requirements(items: Iterable[Json]) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(
            item.get("key", ""), item.get("operator", ""), frozenset(item.get("values") or ())
        )
        for item in items
    )
