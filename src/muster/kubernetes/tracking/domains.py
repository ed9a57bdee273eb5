"""Keeps a job in or out of topology domains, by where other jobs run."""

from muster.formats.kubernetes.filters import Requirement, Terms
from muster.formats.kubernetes.nodes import level_labels
from muster.kubernetes.state.index import Index
from muster.kubernetes.state.tracked import Tracked


class Domains:
    def __init__(self, index: Index) -> None:
        self._index = index
        # By namespace and node label: the exclusive jobs, with the label's value where they run.
        self._exclusive: dict[tuple[str, str], dict[Tracked, str | None]] = {}

    def note(self, tracked: Tracked) -> bool:
        """Return whether it has just been given a domain that another exclusive job has."""
        if not (label := tracked.workload.exclusive):
            return False
        key, run = (tracked.workload.metadata.namespace, label), tracked.run
        jobs = self._exclusive.setdefault(key, {})
        before = jobs.pop(tracked, None)
        holds = run and not (run.stopping or run.given_up)
        domain = self._labels(tracked).get(label) if holds else None
        clash = bool(run and domain and not run.launched and domain in jobs.values())
        if clash:
            domain = None
        for other in jobs if domain != before else ():
            other.edited = True
            self._index.touch(other)
        if not (tracked.over or tracked.deleted):
            jobs[tracked] = domain
        elif not jobs:
            del self._exclusive[key]
        return clash

    def free(self, tracked: Tracked) -> tuple[str, Terms] | None:
        """The domains that no other exclusive job has."""
        label = tracked.workload.exclusive
        jobs = self._exclusive.get((tracked.workload.metadata.namespace, label), {})
        taken = frozenset(domain for job, domain in jobs.items() if domain and job is not tracked)
        terms = ((Requirement(label, "NotIn", taken),),)
        return ("exclusive-topology", terms) if taken else None

    def beside(self, parent: Tracked, level: str) -> tuple[str, Terms] | None:
        """The domain that a running job is in."""
        labels = self._labels(parent)
        for label in level_labels(level, self._index.reader.policy):
            if label in labels:
                same = Requirement(label, "In", frozenset([labels[label]]))
                return f"its cluster's {level}", ((same,),)
        return None

    def _labels(self, tracked: Tracked) -> dict[str, str]:
        """Those of the last of its nodes, since a head or a leader without GPUs comes first."""
        node = self._index.room.spec(tracked.run.placement.nodes[-1]) if tracked.run else None
        return node.labels if node else {}
