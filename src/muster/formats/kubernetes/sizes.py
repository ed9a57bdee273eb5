"""Limits on what a workload makes Muster store, or try on every node.

The API server takes objects of over a megabyte, and annotations may hold any text.
"""

from muster.core.api.model import JobSpec, NodeFilter
from muster.errors import InvalidInput
from muster.formats.job_options import MAX_LABELS, MAX_LIST_LENGTHS, MAX_OPTION_LENGTH
from muster.formats.kubernetes.filters import PodFilter

MAX_GROUPS = 256
MAX_NAMES_LENGTH = 65_536
MAX_RULES, MAX_RESOURCES = 100, 200  # Trying so many on 12,500 nodes takes a second or two.
MAX_RULES_RUNNING = 2_000  # A job that runs already had better be counted.
MAX_RULE_VALUES = 20_000


def check_size(spec: JobSpec, running: bool) -> None:
    labels = sum(map(len, (*spec.labels, *spec.labels.values())))
    resources = [name for group in spec.groups for name, _ in group.other]
    names = sum(map(len, (*spec.images, *(group.name for group in spec.groups), *resources)))
    filters = {group.where for group in spec.groups}
    rules, values = map(sum, zip((0, 0), *map(_rules, filters), strict=True))
    most_rules = MAX_RULES_RUNNING if running else MAX_RULES
    for amount, limit, what in (
        (len(spec.id), MAX_OPTION_LENGTH, "characters in its name or its pod group's"),
        (len(spec.user), MAX_OPTION_LENGTH, "characters in its user's name"),
        (len(spec.labels), MAX_LABELS, "labels"),
        (labels, MAX_LIST_LENGTHS["labels"], "characters in its labels"),
        (len(spec.groups), MAX_GROUPS, "kinds of pod"),
        (names, MAX_NAMES_LENGTH, "characters in the names of its images, groups and resources"),
        (len(set(resources)), MAX_RESOURCES, "extended resources and host ports"),
        (rules, most_rules, "node selectors, affinity expressions and tolerations"),
        (values, MAX_RULE_VALUES, "values in its node affinities"),
    ):
        if amount > limit:
            raise InvalidInput(f"It has {amount:,} {what}, which is over the limit of {limit:,}.")


def _rules(where: NodeFilter | None) -> tuple[int, int]:
    """How many rules say where pods may run, and how many values they list."""
    if not isinstance(where, PodFilter):
        return 0, 0
    terms = [term for _, alternatives in where.affinities for term in alternatives]
    rules = len(where.selector) + len(where.tolerations) + sum(len(term) or 1 for term in terms)
    return rules, sum(len(each.values) for term in terms for each in term)
