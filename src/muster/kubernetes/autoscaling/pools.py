"""Shows the core each pool at its full size, and swaps absent nodes for the real ones that come."""

import itertools

from msgspec.structs import replace

from muster.core.api.events import NodeRemoved, NodeUpdated, PodsMoved, StartDelayed
from muster.core.api.model import Health, NodeSpec
from muster.core.api.reasons.words import count
from muster.core.api.views import NodeView
from muster.formats.kubernetes.nodes import RESOURCE_LABEL, real_name
from muster.formats.kubernetes.pools import absent_name, absent_node, by_pool
from muster.kubernetes.autoscaling.placeholders import Wanted, asking, holding
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.tracking.registry import Registry
from muster.policy.kubernetes import GpuClass, Toleration


class Pools:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._host, self._room = registry, registry.host, registry.index.room
        self._absent: dict[str, dict[str, NodeSpec]] = {}  # By pool and name, as the core has them.
        self._present: dict[str, list[NodeSpec]] = {}
        self._seen: object = None
        self._basis: dict[str, object] = {}  # What each pool's absent nodes were described from.
        self._held: set[str] = set()
        self.handed_over = 0  # Counts the jobs that have been given a real node.
        self._trouble: dict[Tracked, str] = {}  # What the jobs that wait have been told.

    @property
    def behind(self) -> bool:
        return self._seen != (self._room.version, self._host.policy)

    def follow(self) -> None:
        """Call this as soon as nodes have changed, or the core may give one to a later job."""
        policy = self._host.policy
        if not (policy.kubernetes.pools or self._absent):
            return
        if self.behind:
            self._seen, self._present = (
                (self._room.version, policy),
                by_pool(self._room.parts(), policy),
            )
        for pool in self._absent.keys() - self._present.keys():
            for name in self._absent.pop(pool):
                self._host.post(NodeRemoved(name))
        for pool in self._present:
            self._absent.setdefault(pool, {})
            self._fill(pool)
            self._resize(pool)

    def placeholders(self, trouble: str) -> Wanted:
        """`trouble` is why some cannot be created, which the jobs that wait for nodes are told."""
        self.follow()
        settings, held, waiting = self._host.policy.kubernetes, set(), []
        wanted: Wanted = {}
        for name, present in self._present.items():
            pool, needed = settings.pools[name], self._needed(name)
            if needed:
                granted = settings.classes.get(pool.gpu_class, GpuClass()).tolerations
                own = (Toleration(t.key, "Exists", effect=t.effect) for t in pool.taints)
                resource = needed[0].spec.labels[RESOURCE_LABEL]
                wanted |= asking(
                    len(needed), pool.node_labels, resource, pool.gpus, (*granted, *own)
                )
                waiting += [tracked for view in needed for tracked in self._jobs(view)]
            for view in self._views([spec.name for spec in present if spec.health is Health.UP]):
                runs = [tracked.run for tracked in self._jobs(view) if tracked.run]
                # Running pods keep their node themselves. While the pool grows, all others are
                # held, since a placeholder that found room on one would ask for nothing.
                if not any(run.ready for run in runs) and (
                    needed or view.held_for or self._is_awaited(view)
                ):
                    held.add(view.spec.name)
        self._held = held
        told, self._trouble = self._trouble, dict.fromkeys(waiting if trouble else (), trouble)
        for tracked in told.keys() ^ self._trouble.keys():
            why = f"Muster cannot ask for nodes. {trouble}" if tracked in self._trouble else ""
            self._host.post(StartDelayed(tracked.workload.id, why))
        return wanted | holding(map(real_name, held))

    def notes(self) -> list[str]:
        return [
            f"Pool {pool} has {count(len(self._present[pool]), 'node')}. Another {len(absent)} "
            f"that it can add count as installed, under names such as {min(absent)}."
            for pool, absent in self._absent.items()
            if absent
        ]

    def _is_awaited(self, view: NodeView) -> bool:
        """Whether it is a job's that waits for other nodes, or whose pods are on their way."""
        unlaunched = any(t.run and t.run.lacks_nodes for t in self._jobs(view))
        return unlaunched or bool(view.jobs and view.spec.name in self._held)

    def _fill(self, pool: str) -> None:
        """Any empty node of the pool will do, and the job that has waited longest gets it."""
        if not (needed := self._needed(pool)):
            return
        views = self._views([spec.name for spec in self._present[pool]])
        empty = [v for v in views if v.spec.health is Health.UP and not (v.jobs or v.held_for)]
        for absent in needed:
            jobs = self._jobs(absent)
            filters = [g.where for t in jobs if t.spec for g in t.spec.groups if g.where and g.gpus]
            for view in empty:
                large = view.free >= absent.spec.gpus - absent.free
                if large and not any(each.rules_out(view.spec) for each in filters):
                    empty.remove(view)
                    for tracked in jobs:
                        self._move(tracked, absent.spec.name, view.spec.name)
                    break

    def _move(self, tracked: Tracked, absent: str, real: str) -> None:
        assert tracked.run and tracked.spec
        placement = tracked.run.placement
        nodes = tuple(real if node == absent else node for node in placement.nodes)
        tracked.place(tracked.spec, replace(placement, nodes=nodes))
        self._held.add(real)
        self.handed_over += 1
        self._host.post(PodsMoved(tracked.workload.id, nodes))
        self._registry.index.touch(tracked)

    def _resize(self, pool: str) -> None:
        """Have as many absent nodes as the pool can add, but take none from a job."""
        policy, absent, present = self._host.policy, self._absent[pool], self._present[pool]
        terms = policy.kubernetes.pools[pool]
        # One that is still booting stays absent, so that a job can wait for it.
        here = [
            n for n in present if n.health is Health.UP or self._room.age(n.name) > terms.startup
        ]
        room = max(0, terms.max_nodes - len(here))
        if len(absent) > room:
            idle = [view for view in self._views(list(absent)) if not view.jobs]
            for view in sorted(idle, key=lambda view: bool(view.held_for))[: len(absent) - room]:
                del absent[view.spec.name]
                self._host.post(NodeRemoved(view.spec.name))
        like = present[0] if present and terms.within else None
        basis = policy, like and like.path
        if len(absent) < room or self._basis.get(pool) != basis:
            self._basis[pool] = basis
            unused = (
                name for n in itertools.count(1) if (name := absent_name(pool, n)) not in absent
            )
            for name in [*absent, *(next(unused) for _ in range(room - len(absent)))]:
                spec = absent_node(name, pool, policy, like)
                if spec != absent.get(name):
                    absent[name] = spec
                    self._host.post(NodeUpdated(spec))

    def _needed(self, pool: str) -> list[NodeView]:
        """Its absent nodes that jobs wait for, those of the earliest start first."""

        def since(view: NodeView) -> list[tuple[float, str]]:
            waiting = (t for t in self._jobs(view) if t.run and not t.run.stopping)
            return sorted((t.admission.started, t.workload.id) for t in waiting if t.admission)

        return sorted(filter(since, self._views(list(self._absent[pool]))), key=since)

    def _views(self, names: list[str]) -> list[NodeView]:
        return self._host.scheduler.nodes(*names) if names else []

    def _jobs(self, view: NodeView) -> list[Tracked]:
        return [t for job in view.jobs if (t := self._registry.jobs.get(job)) and t.run]
