"""Registers workloads with the core, as waiting or as running, and takes them out again."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from muster.core.api.events import JobAdopted, JobCancelled, JobEdited, JobSubmitted
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Past, Placement, Seconds
from muster.driver import Host
from muster.errors import InvalidInput
from muster.formats.kubernetes.filters import PodFilter, Terms, other_than
from muster.formats.kubernetes.nodes import UNKNOWN_CLASS
from muster.formats.kubernetes.requests import total
from muster.kubernetes import marks
from muster.kubernetes.state.assignment import group_of
from muster.kubernetes.state.index import Index
from muster.kubernetes.state.tracked import Member, Tracked, TrackedRun, placement_of
from muster.kubernetes.tracking.domains import Domains
from muster.kubernetes.tracking.quotas import Quotas
from muster.kubernetes.workloads.reader import JOBS
from muster.kubernetes.writing.notices import Notices

Slots = dict[str, list[str]]


class Registry:
    def __init__(self, host: Host, index: Index, notices: Notices) -> None:
        self.jobs: dict[str, Tracked] = {}
        """What the core knows, by job id, until its `End` comes."""
        self.starting = True
        """True during the first listing, when the record is asked about jobs' pasts."""
        self.host, self.index, self.notices = host, index, notices
        self.quotas, self.domains = Quotas(index), Domains(index)
        self._taken = Counter[str]()  # Those jobs, by namespace.
        self._outside: dict[str, dict[Tracked, None]] = {}  # What a full namespace has kept out.
        self._followers: dict[str, dict[Tracked, None]] = {}  # By the id that each `awaits`.

    def holds(self, tracked: Tracked) -> bool:
        """Whether the core's job of this id is this workload, not an earlier one of its name."""
        return self.jobs.get(tracked.workload.id) is tracked

    def read(self, tracked: Tracked) -> JobSpec | None:
        """Return None, and tell its owner why, if it cannot be a job as it stands."""
        tracked.edited = False
        ran = tracked.admission.ran if tracked.admission else 0
        try:
            spec = self.index.reader.spec(
                tracked.workload, ran, tracked.observed, running=bool(tracked.run)
            )
        except InvalidInput as error:
            self.notices.complain(tracked, "Invalid", str(error))
            return None
        if tracked.admission and tracked.admission.run and (spec.after_ok or spec.after_any):
            spec = replace(spec, after_ok=(), after_any=())  # They may have been deleted since.
        if not tracked.run and (obstacle := self._obstacle(tracked)):
            spec = replace(spec, held_up=obstacle)
        if tracked.parent and spec.within:
            spec = _confined(spec, self.domains.beside(tracked.parent, spec.within))
        if free := self.domains.free(tracked):
            if not self.host.scheduler.refusal(narrowed := _confined(spec, free)):
                spec = narrowed
            elif not spec.held_up:
                spec = replace(spec, held_up=f"other exclusive groups have every {spec.within}")
        return self._avoiding(tracked, spec) if tracked.refused_by else spec

    def queue(self, tracked: Tracked) -> None:
        """Submit a workload that is not running, or pass on what has changed in it."""
        workload = tracked.workload
        if workload.id in self.jobs and (tracked.withdrawn or not self.holds(tracked)):
            return  # Its id is not free until the core has ended the job that has it.
        if not self.holds(tracked) and tracked.enforced and self._keeps_out(tracked):
            return
        self._stop_waiting_outside(tracked)
        if workload.problem:
            self.notices.queued(tracked)
        spec = self.read(tracked) if tracked.enforced and not workload.problem else None
        if spec is None or not spec.groups:
            self.withdraw(tracked)
        elif not self.holds(tracked) and (unknown := self._unknown_before(spec)):
            tracked.edited, tracked.awaits = True, unknown  # Manifests are applied in any order.
            self._followers.setdefault(unknown, {})[tracked] = None
            if self.host.now() >= self.patience(tracked):
                message = f"It is to follow {unknown}, which is not a job that Muster knows."
                self.notices.complain(tracked, "Incomplete", message)
        elif self.holds(tracked):
            self.edit(tracked, spec)
        elif not (tracked.rejected and spec == tracked.spec and self.host.scheduler.refusal(spec)):
            self._enter(tracked, spec)
            self.host.post(JobSubmitted(spec, self._past(tracked), self._ended_before(spec)))
            self.notices.queued(tracked)

    def patience(self, tracked: Tracked) -> Seconds:
        """When to tell the owner of a workload that the job which it `awaits` has not come."""
        return tracked.workload.metadata.created + self.host.policy.kubernetes.explain_after + 1

    def wake_followers(self, tracked: Tracked) -> None:
        if tracked.workload.id in self._followers and (self.holds(tracked) or tracked.ending):
            for follower in self._followers[tracked.workload.id]:
                self.index.touch(follower)

    def let_in(self) -> None:
        """Queue what was kept out, as far as its namespace has room now."""
        for namespace in self._outside:
            for tracked in self._next_in(namespace):
                tracked.edited = True
                self.index.touch(tracked)

    def edit(self, tracked: Tracked, spec: JobSpec) -> None:
        if spec != tracked.spec:
            tracked.spec = spec
            self.host.post(JobEdited(spec))

    def withdraw(self, tracked: Tracked) -> None:
        """Have the core cancel the job. If the workload lives on, it can be queued again."""
        self._stop_waiting_outside(tracked)
        if self.holds(tracked) and not tracked.withdrawn:
            tracked.withdrawn = True
            self.host.post(JobCancelled(tracked.workload.id, tracked.cancelled_by))

    def release(self, tracked: Tracked) -> None:
        """The core has ended its job, whose id is now free for another workload."""
        del self.jobs[tracked.workload.id]
        self._taken[tracked.namespace] -= 1
        self.quotas.forget(tracked)
        tracked.withdrawn, tracked.run = False, None
        if successor := self.index.by_id.get(tracked.workload.id):
            self.index.touch(successor)

    def begin(
        self, tracked: Tracked, placement: Placement, run: int, started: Seconds
    ) -> TrackedRun:
        """Note a run that the core has started. The writer then makes it so in the cluster."""
        assert tracked.spec
        self.quotas.forget(tracked)
        done = tracked.admission.done if tracked.admission and tracked.admission.run == run else {}
        tracked.amend(
            run=run,
            started=round(started, 3),
            stopped=False,
            ended=None,
            parked=tracked.parked,
            done=done,
        )
        slots = tracked.place(tracked.spec, placement)
        allocated = self.index.reader.requests(tracked.workload, tracked.observed)
        tracked.run = TrackedRun(
            placement=placement,
            slots=slots,
            allocated={name: allocated.get(name, {}) for name in slots},
            asked=total((done, {name: len(nodes) for name, nodes in slots.items()})),
        )
        self.index.touch(tracked)
        return tracked.run

    def adopt(
        self,
        tracked: Tracked,
        slots: Slots,
        started: Seconds,
        number: int,
        ready: bool = True,
        stopping: bool = False,
    ) -> TrackedRun | None:
        """Register a workload on these nodes as its run of this number, whatever the rules say."""
        workload, reader = tracked.workload, self.index.reader
        groups = [replace(g, pods=len(slots[g.name])) for g in workload.groups if slots.get(g.name)]
        taken = workload.id in self.jobs and (tracked.withdrawn or not self.holds(tracked))
        if taken or not groups or not tracked.enforced:
            return None
        found = replace(workload, groups=tuple(groups))
        ran = tracked.admission.ran if tracked.admission else 0
        try:
            spec = reader.spec(found, ran, running=True)
        except InvalidInput as error:
            self.notices.complain(tracked, "Invalid", str(error))
            try:
                # A typing error must not hide its GPUs.
                spec = reader.spec(found, options=False, running=True)
            except InvalidInput:
                return None
        spec = tracked.as_running(spec, sum(group.pods for group in groups))
        with_gpus = (n for group in spec.groups if group.gpus for n in slots[group.name])
        nodes = filter(None, map(self.index.room.spec, with_gpus))
        known = tracked.admission.gpu_class if tracked.admission else ""
        gpu_class = next((node.gpu_class for node in nodes), known) or UNKNOWN_CLASS
        gpu_class = gpu_class if any(group.gpus for group in spec.groups) else ""
        placement = placement_of(gpu_class, {group.name: slots[group.name] for group in groups})
        past = replace(self._past(tracked), runs=number)
        self._enter(tracked, spec)
        run = self.begin(tracked, placement, number, started)
        run.ready = ready
        self.host.post(JobAdopted(spec, placement, started, past, ready, stopping))
        return run

    def adopt_as_found(self, tracked: Tracked) -> None:
        """Register a workload where its pods are bound, if any are. Nothing is written on it."""
        workload, before = tracked.workload, tracked.run
        bound = [m for m in tracked.live if m.pod.spec.node_name and not m.leaving]
        if not bound:
            return
        last = tracked.admission
        if before and last:
            started, number = last.started, last.run
        else:
            starts = [m.pod.status.start_time for m in bound if m.pod.status]
            known = [start.timestamp() for start in starts if start]
            started = min(known) if known and self.index.inheriting else self.host.now()
            number = last.run + 1 if last else max(1, self._recorded(tracked).runs)
        if run := self.adopt(tracked, self.slots_of(tracked, bound), started, number):
            run.launched, run.marked = True, False
            run.asked = before.asked if before else {g.name: g.pods for g in workload.groups}

    def slots_of(self, tracked: Tracked, members: list[Member]) -> Slots:
        """The nodes that these pods are on, by group and in rank order."""
        workload = tracked.workload
        requests = self.index.reader.requests(workload, {})
        groups = {group.name: group for group in workload.groups}
        ranked = []
        for member in members if groups else ():
            name = group_of(workload, member, requests)
            part = self.index.room.part_for(member.node, member.request)
            rank = workload.kind.rank(member.pod, groups[name]) or 0
            ranked.append((name, rank, part.name if part else member.node))
        slots: Slots = {}
        for name, _, node in sorted(ranked):
            slots.setdefault(name, []).append(node)
        if workload.autoscales:  # The rest are jobs of their own.
            return {name: nodes[: groups[name].pods] for name, nodes in slots.items()}
        return slots

    def _enter(self, tracked: Tracked, spec: JobSpec) -> None:
        self._stop_waiting_outside(tracked)
        self._taken[tracked.namespace] += spec.id not in self.jobs
        self.jobs[spec.id], tracked.spec, tracked.rejected = tracked, spec, False

    def _next_in(self, namespace: str) -> Iterator[Tracked]:
        """Those outside for which there is room, in the order in which they came."""
        room = self.host.policy.kubernetes.jobs_per_namespace - self._taken[namespace]
        return islice(self._outside[namespace], max(0, room))

    def _keeps_out(self, tracked: Tracked) -> bool:
        limit, namespace = self.host.policy.kubernetes.jobs_per_namespace, tracked.namespace
        self._outside.setdefault(namespace, {})[tracked] = None
        if full := tracked not in self._next_in(namespace):
            message = (
                f"Namespace {namespace} has reached its limit of {limit:,} unended jobs "
                "(kubernetes.jobs_per_namespace). This one joins the queue once others have ended."
            )
            self.notices.complain(tracked, "TooManyJobs", message)
        return full

    def _stop_waiting_outside(self, tracked: Tracked) -> None:
        self._outside.get(tracked.namespace, {}).pop(tracked, None)
        if job := tracked.awaits:
            tracked.awaits = ""
            del self._followers[job][tracked]
            if not self._followers[job]:
                del self._followers[job]

    def _obstacle(self, tracked: Tracked) -> str:
        """What is known to keep its pods from starting, wherever they were placed."""
        workload, reader = tracked.workload, self.index.reader
        pods = tracked.live if tracked.parked or not tracked.suspendable else ()
        later = reader.policy.kubernetes.later_gates
        causes = [marks.behind(marks.other_gates((member.pod.spec for member in pods), later))]
        # An operator may make the claims of its kind only once that is unsuspended.
        for group in workload.groups if workload.kind is JOBS or not tracked.suspendable else ():
            namespace = workload.metadata.namespace
            causes.append(reader.surroundings.volume_obstacle(namespace, group.template.spec))
        return next(filter(None, causes), "") or self.quotas.obstacle(tracked)

    def _recorded(self, tracked: Tracked) -> Past:
        return (self.host.past(tracked.workload.id) if self.starting else None) or Past()

    def _past(self, tracked: Tracked) -> Past:
        """The cluster has the last word on runs: a recorded start may never have reached it."""
        recorded, mark = self._recorded(tracked), tracked.admission
        if mark:
            return replace(recorded, runs=mark.run)
        never_ran = recorded.runs == 1 and tracked.workload.started is None
        return replace(recorded, runs=0) if never_ran else recorded

    def _ended_before(self, spec: JobSpec) -> dict[str, JobState]:
        ended = {}
        for job in (*spec.after_ok, *spec.after_any):
            other = self.index.by_id.get(job)
            if other and (state := other.ending) and job not in self.host.scheduler:
                ended[job] = state
            elif not other and self.starting and self.host.past(spec.id):
                # It was deleted after this one was queued. If that was an obstacle, and the last
                # server saw it, this one has ended too.
                ended[job] = JobState.CANCELLED if self.host.past(job) else JobState.SUCCEEDED
        return ended

    def _unknown_before(self, spec: JobSpec) -> str | None:
        ended, others = self._ended_before(spec), (*spec.after_ok, *spec.after_any)
        return next((j for j in others if j not in ended and j not in self.host.scheduler), None)

    def _avoiding(self, tracked: Tracked, spec: JobSpec) -> JobSpec:
        """Keep a job off nodes where kube-scheduler lately refused it, if it has others."""
        affinity = ("kube-scheduler's last refusal", other_than(tracked.refused_by))
        narrowed = _confined(spec, affinity)
        return spec if self.host.scheduler.refusal(narrowed) else narrowed


def _confined(spec: JobSpec, affinity: tuple[str, Terms] | None) -> JobSpec:
    groups = tuple(
        replace(group, where=replace(where, affinities=(*where.affinities, affinity)))
        for group in spec.groups
        if affinity and isinstance(where := group.where, PodFilter)
    )
    return replace(spec, groups=groups) if affinity else spec
