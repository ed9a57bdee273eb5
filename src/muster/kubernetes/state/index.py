"""Files what the watches report: which pods belong to which workload, and what has changed."""

import asyncio
from collections.abc import Callable, Collection

from msgspec.structs import replace

from muster.driver import Host
from muster.formats.kubernetes.objects import Metadata, Pod
from muster.formats.kubernetes.options import CHECKPOINT
from muster.formats.kubernetes.requests import Amounts, gpu_resources
from muster.kubernetes.fair_queue import FairQueue
from muster.kubernetes.state.assignment import group_of
from muster.kubernetes.state.room import Room
from muster.kubernetes.state.tracked import Member, Tracked
from muster.kubernetes.workloads.kind import KubeWorkload, uid_key
from muster.kubernetes.workloads.leader_workers import leader_name
from muster.kubernetes.workloads.reader import ADDED_WORKERS, NODE_OWNERS, PODS, Reader
from muster.kubernetes.workloads.surroundings import DEVICES, Topic, topics_of

_CLOCK_SKEW = 10
_FINISHED_KEPT = 64
_MANY_PODS = 100
_PAUSE_FOR_EACH_POD = 0.0002  # Several times what a look at one takes.


class Index:
    """Changes are gathered, and `examine` is then called once for each workload they touched.

    Pods and workloads arrive in any order, so they meet through a key, which a pod derives from its
    owner or labels (`Reader.owner`) and a workload lists in `KubeWorkload.keys`.
    Nothing is examined before the first `flush`.
    """

    def __init__(self, host: Host, reader: Reader, examine: Callable[[Tracked], None]) -> None:
        self._claims = reader.surroundings.claims
        self._claims.changed = lambda namespace: self.reread((namespace, DEVICES))
        self._claims.allocated = self.pod_changed
        self.room = Room(host, self._claims, self._flush_soon)
        self.reader = reader
        self.inheriting = True
        """True while listing a cluster, or namespaces, that nobody was managing a moment ago."""
        self.by_id: dict[str, Tracked] = {}
        """The latest workload to have each job id."""
        self.checkpointed: set[Tracked] = set()
        """Those that have reported a checkpoint since they were last examined."""
        self._host, self._examine = host, examine
        self._began = host.now()
        self._namespaces = set(reader.teams)  # Only grows: a job can outlive its team.
        self._tracked: dict[str, Tracked] = {}  # By each of its keys.
        self._by_uid: dict[str, Tracked] = {}  # All but plain pods.
        self._members: dict[str, Member] = {}  # By UID.
        self._by_name: dict[tuple[str, str], Member] = {}
        self._by_key: dict[str, dict[str, Member]] = {}
        self._unclaimed: set[Member] = set()  # GPU pods whose workload has not been seen.
        self._strays: dict[str, str] = {}  # Those that count as plain pods, and whose they claim.
        self._shapeless: dict[str, KubeWorkload] = {}  # As read, by UID, if a child has the shape.
        self._shapes: dict[str, KubeWorkload] = {}  # Those children, by their owners' UIDs.
        self._shaped: dict[str, str] = {}  # The owners' UIDs, by their children's.
        self._dirty: dict[str, None] = {}
        self._put_off: set[str] = set()  # Keys that will be dirty in a moment.
        self._unexamined = FairQueue[Tracked]()
        self._readers: dict[Topic, dict[Tracked, None]] = {}
        self._topics: dict[Tracked, tuple[Topic, ...]] = {}
        self._stale: set[Topic] = set()
        self._scheduled = True
        self._next_flush: asyncio.Handle | None = None

    def use(self, reader: Reader) -> None:
        self.reader = reader
        self._namespaces |= reader.teams.keys()
        self.room.redescribe()
        self.reread(("", ""))

    def reread(self, topic: Topic) -> None:
        """Have workloads read again, since something that they depend on has changed."""
        if topic in self._readers:
            self._stale.add(topic)
            self._flush_soon()

    def touch(self, tracked: Tracked) -> None:
        """Have a workload examined soon."""
        self._touch(tracked.workload.keys[0])

    def workload_changed(self, workload: KubeWorkload) -> None:
        metadata = workload.metadata
        tracked = self._by_uid.get(metadata.uid)
        if tracked and metadata.older_than(tracked.workload.metadata):
            return  # The answer to a write has overtaken the watch.
        workload = self._with_shape(workload)
        if tracked:
            self._update(tracked, workload)
        elif not workload.unsupported and self.reader.manages(workload):
            tracked = self._by_uid[metadata.uid] = self._track(workload)
        else:
            return
        new = [key for key in workload.keys if self._tracked.get(key) is not tracked]
        self._tracked.update(dict.fromkeys(new, tracked))
        for uid in [uid for uid, claim in self._strays.items() if claim in new] if new else ():
            del self._strays[uid]
            self.pod_changed(self._members[uid].pod)
        self.touch(tracked)

    def workload_removed(self, uid: str) -> None:
        self._shapeless.pop(uid, None)
        self._shapes.pop(self._shaped.pop(uid, ""), None)
        if tracked := self._by_uid.pop(uid, None):
            tracked.deleted = True
            self.touch(tracked)

    def pod_changed(self, pod: Pod) -> None:
        metadata, uid = pod.metadata, pod.metadata.uid
        if metadata.namespace not in self._namespaces:
            if pod.finished:
                self._claims.forget(uid)
            self.room.charge(uid, pod.spec.node_name, None if pod.finished else self._request(pod))
            return
        member = self._members.get(uid)
        if member and metadata.older_than(member.pod.metadata):
            return
        key = (uid not in self._strays and self.reader.owner(metadata)) or PODS.key(metadata)
        leader = None if member else self._leader(metadata)
        if leader or (member and member.attached):
            key = (leader or self._members[uid]).key
        if member is None:
            member = self._members[uid] = Member(pod, key, self._request(pod), self._host.now())
            member.attached, member.reported = leader is not None, self.inheriting and pod.finished
            self._by_name[metadata.namespace, metadata.name] = member
        else:
            if _saved(member.pod.metadata, metadata) and key in self._tracked:
                self.checkpointed.add(self._tracked[key])
            if key != member.key:
                self._unfile(member)
            if pod.spec.resource_claims or _sizes(pod) != _sizes(member.pod):
                member.request = self._request(pod)
            member.pod, member.key = pod, key
        self._by_key.setdefault(key, {})[uid] = member
        self._touch_pods(key)

    def pod_removed(self, uid: str) -> None:
        self.room.charge(uid, "", None)
        self._claims.forget(uid)
        self._strays.pop(uid, None)
        if member := self._members.pop(uid, None):
            self._unfile(member)
            name = member.pod.metadata.namespace, member.pod.metadata.name
            if self._by_name.get(name) is member:
                del self._by_name[name]

    def set_apart(self, member: Member, parent: Tracked | None) -> None:
        """Make a pod part of a job of its own beside its workload, or of that workload again."""
        self._unfile(member)
        member.attached, member.parent = parent is not None, parent
        metadata = member.pod.metadata
        if parent:
            member.key = uid_key(
                metadata.namespace, "added " + parent.workload.kind.unit(member.pod)
            )
        else:
            member.key = self.reader.owner(metadata) or PODS.key(metadata)
        self._by_key.setdefault(member.key, {})[metadata.uid] = member
        self._touch(member.key)

    def job_of_pod(self, namespace: str, name: str) -> str | None:
        member = self._by_name.get((namespace, name))
        tracked = self._tracked.get(member.key) if member else None
        return tracked.workload.id if tracked and tracked.run else None

    def knows(self, uid: str) -> bool:
        return uid in self._members or uid in self._by_uid

    def has_seen(self, metadata: Metadata) -> bool:
        """Whether this very version has come already, in the answer to a write."""
        member, tracked = self._members.get(metadata.uid), self._by_uid.get(metadata.uid)
        known = member.pod.metadata if member else tracked and tracked.workload.metadata
        same = known and known.resource_version == metadata.resource_version
        return bool(same) and not self.inheriting

    def claim_strays(self) -> None:
        """Treat as plain pods those GPU pods whose supposed workload has not turned up."""
        overdue = self._host.now() - self._host.policy.kubernetes.refused_after
        for member in [member for member in self._unclaimed if member.seen < overdue]:
            self._strays[member.pod.metadata.uid] = member.key
            self.pod_changed(member.pod)

    def flush(self) -> bool:
        """Examine what has been touched, for a slice of time. Return whether any is left."""
        if self._next_flush:
            self._next_flush.cancel()
        self._scheduled = True
        try:
            self._gather_touched()
            for tracked in self._unexamined.take():
                self._examine(tracked)
        finally:
            self._scheduled = False
        self.room.report()
        if left := bool(self._dirty or self._stale or self._unexamined):
            self._flush_soon()
        return left

    def catch_up(self, tracked: Tracked) -> None:
        """Examine one workload now, ahead of the others, for as long as it has been touched."""
        self._gather_touched()
        while self._unexamined.discard(tracked.namespace, tracked):
            self._examine(tracked)
            self._gather_touched()
        self.room.report()

    def forget(self, tracked: Tracked) -> None:
        self._subscribe(tracked, ())
        self._unexamined.discard(tracked.namespace, tracked)
        if tracked.parent:
            tracked.parent.added.pop(tracked, None)
        if self.by_id.get(tracked.workload.id) is tracked:
            del self.by_id[tracked.workload.id]
        for key in tracked.workload.keys:
            if self._tracked.get(key) is tracked:
                del self._tracked[key]
                self._touch(key)

    def _request(self, pod: Pod) -> Amounts:
        return self._claims.taken(pod, self.reader.policy.kubernetes)

    def _gather_touched(self) -> None:
        while self._stale:
            for tracked in self._readers.get(self._stale.pop(), ()):
                if not tracked.over:
                    tracked.edited = True
                    self.touch(tracked)
        while self._dirty:
            keys, self._dirty = self._dirty, {}
            touched = list(filter(None, map(self._gather, keys)))
            if self.inheriting:  # The core decides between slices, so it hears first of what runs.
                touched.sort(key=lambda each: not any(member.node for member in each.live))
            for tracked in touched:
                self._unexamined.add(tracked.namespace, tracked)

    def _subscribe(self, tracked: Tracked, topics: Collection[Topic]) -> None:
        for topic in self._topics.pop(tracked, ()):
            del self._readers[topic][tracked]
            if not self._readers[topic]:
                del self._readers[topic]
        for topic in topics:
            self._readers.setdefault(topic, {})[tracked] = None
        if topics:
            self._topics[tracked] = tuple(topics)

    def _with_shape(self, workload: KubeWorkload) -> KubeWorkload:
        """Give a TrainJob the groups of its JobSet, whichever of the two comes first."""
        metadata = workload.metadata
        if workload.kind.shaped_by:
            self._shapeless[metadata.uid] = workload
            child = self._shapes.get(metadata.uid)
            return replace(workload, groups=child.groups, problem="") if child else workload
        kind, owner = self.reader.owner_kind(metadata), metadata.controller
        if owner and kind and kind.shaped_by == workload.kind.name:
            self._shapes[owner.uid], self._shaped[metadata.uid] = workload, owner.uid
            if parent := self._shapeless.get(owner.uid):
                if tracked := self._by_uid.get(owner.uid):
                    tracked.edited |= tracked.workload.groups != workload.groups
                self.workload_changed(parent)
        return workload

    def _leader(self, pod: Metadata) -> Member | None:
        """That of a LeaderWorkerSet's worker. A younger one of the same name leads a new group."""
        leader = self._by_name.get((pod.namespace, leader_name(pod)))
        return leader if leader and leader.pod.metadata.created <= pod.created else None

    def _gather(self, key: str) -> Tracked | None:
        """Bring a workload's members up to date. Pods that have none are outside use."""
        tracked, members = self._tracked.get(key), list(self._by_key.get(key, {}).values())
        if tracked and tracked.workload.kind.counts_down and len(members) > _FINISHED_KEPT:
            # A sweep leaves a pod for each completion, and every look would pass over them all.
            for member in [member for member in members if member.pod.finished][:-_FINISHED_KEPT]:
                self.pod_removed(member.pod.metadata.uid)
        if tracked and tracked.suspendable:
            keys = (own for own in tracked.workload.keys if self._tracked.get(own) is tracked)
            tracked.members = [m for own in keys for m in self._by_key.get(own, {}).values()]
            self._unclaimed.difference_update(tracked.members)
            return tracked
        if tracked or (members and _is_plain(members[0])):
            tracked = self._gather_plain(key, tracked, members)
        for member in members if tracked is None else ():
            pod, owner = member.pod, member.pod.metadata.controller
            self.room.charge(
                pod.metadata.uid, pod.spec.node_name, None if pod.finished else member.request
            )
            claimable = not (
                pod.finished or member.leaving or (owner and owner.kind in NODE_OWNERS)
            )
            claimable = claimable and not _is_plain(member)
            if claimable and gpu_resources(member.request, self.reader.gpu_resources):
                self._unclaimed.add(member)
            else:
                self._unclaimed.discard(member)
        return tracked

    def _gather_plain(
        self, key: str, tracked: Tracked | None, members: list[Member]
    ) -> Tracked | None:
        """A plain pod or a pod group has no object of its own, so make its workload of its pods."""
        live = [member for member in members if not member.pod.finished]
        staying = [member for member in live if not member.leaving]
        if (not tracked or tracked.over) and staying and all(m.gated for m in staying):
            # A group's name is being used again, while pods of its last use are still there.
            for member in members:
                member.retired = member.pod.finished or member.leaving
            if tracked:
                self.forget(tracked)
            tracked = None
        for pod, request in ((m.pod, m.request) for m in members if m.retired):
            self.room.charge(
                pod.metadata.uid, pod.spec.node_name, None if pod.finished else request
            )
        members = [member for member in members if not member.retired]
        workload = self._workload_of(key, members) if members else None
        if workload and tracked:
            self._update(tracked, workload)
        elif workload and workload.metadata.namespace in self.reader.teams:
            gated = any(member.gated for member in staying) and not workload.problem
            if gated or workload.held or self.reader.uses_gpus(workload):
                tracked = self._tracked[key] = self._track(workload)
                if parent := members[0].parent:
                    tracked.parent, parent.added[tracked] = parent, None
        if tracked:
            tracked.members, tracked.deleted = members, not workload
        return tracked

    def _workload_of(self, key: str, members: list[Member]) -> KubeWorkload | None:
        pods, parent = [member.pod for member in members], members[0].parent
        if not parent:
            return self.reader.gather(pods)
        workload, unit = parent.workload, parent.workload.kind.unit
        name = group_of(workload, members[0], self.reader.requests(workload, {}))
        hosts = next((group.pods_per_job for group in workload.groups if group.name == name), 1)
        size = 1
        if unit(pods[0]).startswith("pods/"):  # Some of its hosts may be part of the minimum.
            others = (member for member in parent.members if not member.parent)
            size = hosts - sum(unit(member.pod) == unit(pods[0]) for member in others)
        return ADDED_WORKERS.gather_added(pods, key, size, workload)

    def _track(self, workload: KubeWorkload) -> Tracked:
        earlier = workload.metadata.created < self._began - _CLOCK_SKEW
        tracked = self.by_id[workload.id] = Tracked(workload, self.inheriting or earlier)
        self._subscribe(tracked, topics_of(workload))
        return tracked

    def _update(self, tracked: Tracked, workload: KubeWorkload) -> None:
        before, tracked.workload = tracked.workload, workload
        old, new = before.metadata, workload.metadata
        if tracked.suspendable and _saved(old, new):
            self.checkpointed.add(tracked)
        if old.uid != new.uid and tracked.admission:
            tracked.amend()
        for key in set(before.keys) - set(workload.keys):
            if self._tracked.get(key) is tracked:
                del self._tracked[key]
                self._touch(key)
        sizes = [[group.pods for group in version.groups] for version in (before, workload)]
        if tracked.run and old.generation != new.generation and sum(sizes[1]) < sum(sizes[0]):
            tracked.run.shrinking = tracked.suspendable
        tracked.edited |= sizes[0] != sizes[1] or _terms(before) != _terms(workload)
        if tracked.edited:
            self._subscribe(tracked, topics_of(workload))

    def _unfile(self, member: Member) -> None:
        self._unclaimed.discard(member)
        siblings = self._by_key[member.key]
        del siblings[member.pod.metadata.uid]
        if not siblings:
            del self._by_key[member.key]
        self._touch_pods(member.key)

    def _touch_pods(self, key: str) -> None:
        """A look passes over all of a workload's pods, so the changes of a large one gather."""
        pods = len(self._by_key.get(key, ()))
        if pods <= _MANY_PODS or self.inheriting:
            self._touch(key)
        elif key not in self._put_off:
            self._put_off.add(key)
            asyncio.get_running_loop().call_later(pods * _PAUSE_FOR_EACH_POD, self._touch_late, key)

    def _touch_late(self, key: str) -> None:
        self._put_off.remove(key)
        self._touch(key)

    def _touch(self, key: str) -> None:
        self._dirty[key] = None
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._next_flush = asyncio.get_running_loop().call_soon(self.flush)


def _is_plain(member: Member) -> bool:
    return member.attached or member.key == PODS.key(member.pod.metadata)


def _sizes(pod: Pod) -> tuple[object, ...]:
    """All that can change a pod's request, which is too costly to work out at every change."""
    return pod.spec.containers, pod.spec.resources, pod.status and pod.status.container_statuses


def _terms(workload: KubeWorkload) -> tuple[object, ...]:
    """What a workload's job is read from. The generation stands for the whole of its spec."""
    metadata = workload.metadata
    return metadata.generation, metadata.labels, metadata.annotations, workload.problem


def _saved(before: Metadata, after: Metadata) -> bool:
    """Whether an object has reported a checkpoint between two of its versions."""
    now = after.annotations.get(CHECKPOINT)
    return now is not None and now != before.annotations.get(CHECKPOINT)
