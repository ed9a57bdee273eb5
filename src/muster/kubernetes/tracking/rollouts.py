"""Tells the core which jobs are replicas of a Deployment or StatefulSet, and their revisions."""

from muster.core.api.events import ReplicaSeen
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.state.tracked import Tracked, TrackedRun
from muster.kubernetes.tracking.registry import Registry
from muster.kubernetes.workloads.kind import Replica
from muster.kubernetes.workloads.parents import REVISION_LABEL
from muster.kubernetes.workloads.pods import SET_REVISION_LABEL
from muster.kubernetes.writing.writer import Writer

_SUCCESSOR_SECONDS = 5
_REVISION = "deployment.kubernetes.io/revision"


class Rollouts:
    def __init__(self, api: Api, registry: Registry, writer: Writer) -> None:
        self._api, self._registry, self._writer = api, registry, writer
        # By rollout. For each replica: whether it outdates each revision that has been asked about.
        self._replicas: dict[str, dict[Tracked, dict[str, bool]]] = {}
        self._running: dict[str, dict[str, set[Tracked]]] = {}  # By rollout, then revision.

    def note(self, tracked: Tracked) -> bool:
        """Report a replica. Return whether it waits while another revision runs."""
        if not (rollout := _rollout(tracked)):
            return False
        replicas, host = self._replicas.setdefault(rollout, {}), self._registry.host
        others = self._note_run(tracked, rollout)
        if tracked.over or tracked.deleted:
            replicas.pop(tracked, None)
            if not replicas:
                del self._replicas[rollout]
            return False
        known, running = replicas.setdefault(tracked, {}), {}
        if self._waits(tracked) and _owner(tracked) == "ReplicaSet":
            running = {_revision(each): each for each in others}
            running.pop(_revision(tracked), None)
        for revision in running.keys() - known.keys():
            known[revision] = False
            self._writer.spawn(self._compare(tracked, running[revision], known))
        outdated = tuple(revision for revision in running if known[revision])
        if (own := tracked.workload.replica) and self._waits(tracked):
            outdated = _lowest(own, [each.workload.replica for each in others])
        if self._registry.holds(tracked):
            facts = rollout, _revision(tracked), outdated, host.policy.kubernetes.rollout_wait
            host.post(ReplicaSeen(tracked.workload.id, *facts))
        return bool(running or outdated)

    def awaits_successor(self, tracked: Tracked, run: TrackedRun) -> bool:
        """A StatefulSet makes a successor only once its replica is gone, so wait a moment."""
        if _owner(tracked) != "StatefulSet" or not tracked.withdrawn or tracked.cancelled_by:
            return False
        if self._registry.index.reader.surroundings.parents.lacks_set(tracked.workload.metadata):
            return False
        now, others = self._registry.host.now(), self._replicas.get(_rollout(tracked), ())
        run.emptied = run.emptied or now
        found = any(self._waits(each) and _revision(each) != _revision(tracked) for each in others)
        return now - run.emptied < _SUCCESSOR_SECONDS and not found

    def _note_run(self, tracked: Tracked, rollout: str) -> list[Tracked]:
        """Return a replica that runs for each of the rollout's revisions."""
        running = self._running.pop(rollout, {})
        for replicas in running.values():
            replicas.discard(tracked)
        if tracked.run and not (tracked.over or tracked.deleted):
            running.setdefault(_revision(tracked), set()).add(tracked)
        if running := {revision: replicas for revision, replicas in running.items() if replicas}:
            self._running[rollout] = running
        return [next(iter(replicas)) for replicas in running.values()]

    def _waits(self, tracked: Tracked) -> bool:
        queued = self._registry.holds(tracked) and not tracked.run
        return queued and not (tracked.withdrawn or tracked.gone)

    async def _compare(self, new: Tracked, old: Tracked, known: dict[str, bool]) -> None:
        """A deleted old replica comes back and waits too, so waiting does not make one newer."""
        try:
            known[_revision(old)] = await self._number(new) > await self._number(old)
            self._registry.index.touch(new)
        except ApiError:
            del known[_revision(old)]  # So that it is asked again.

    async def _number(self, tracked: Tracked) -> int:
        """Which of its Deployment's revisions a replica is of. Later ones have higher numbers."""
        metadata = tracked.workload.metadata
        assert metadata.controller
        path = f"/apis/apps/v1/namespaces/{metadata.namespace}/replicasets/"
        replica_set = await self._api.json("GET", path + metadata.controller.name)
        revision = replica_set["metadata"].get("annotations", {}).get(_REVISION, "")
        return int(revision) if revision.isdecimal() else 0


def _lowest(own: Replica, running: list[Replica | None]) -> tuple[str, ...]:
    """The revisions whose room a replica may take. Old ones go before a surge does."""
    standings = {each.revision: each.standing for each in running if each}
    least = min(standings.values(), default=own.standing)
    if least >= own.standing or max(own.standing, *standings.values()) <= 0:
        return ()
    return tuple(revision for revision, standing in standings.items() if standing == least)


def _rollout(tracked: Tracked) -> str:
    workload = tracked.workload
    name = workload.defaults.get("service")
    return f"{workload.metadata.namespace}/{_owner(tracked)}/{name}" if name else ""


def _owner(tracked: Tracked) -> str:
    owner = tracked.workload.metadata.controller
    return owner.kind if owner else ""


def _revision(tracked: Tracked) -> str:
    if replica := tracked.workload.replica:
        return replica.revision
    labels = tracked.workload.metadata.labels
    return labels.get(REVISION_LABEL) or labels.get(SET_REVISION_LABEL, "")
