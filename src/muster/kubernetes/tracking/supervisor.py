"""Follows a run through its pods, and tells the core how it is going."""

import os

from msgspec.structs import replace

from muster.core.api.events import PodsGone, PodsMoved, PodsReady, StartFailed
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.formats.kubernetes.launches import RESTARTS
from muster.formats.kubernetes.objects import Condition
from muster.formats.kubernetes.requests import CLAIMED, excess, larger
from muster.kubernetes import marks
from muster.kubernetes.connection.api import Api
from muster.kubernetes.state.assignment import Assignment, assign, group_of
from muster.kubernetes.state.tracked import Member, Tracked, TrackedRun
from muster.kubernetes.tracking import elastic
from muster.kubernetes.tracking.added_workers import AddedWorkers
from muster.kubernetes.tracking.missing_pods import MissingPods
from muster.kubernetes.tracking.registry import Registry
from muster.kubernetes.tracking.rollouts import Rollouts
from muster.kubernetes.tracking.shrinking import needed_places, spare_places
from muster.kubernetes.tracking.stalls import Stalls
from muster.kubernetes.tracking.warnings import Warnings
from muster.kubernetes.writing.writer import Writer
from muster.kubernetes.writing.writes import blockers, halted

_AVOID_SECONDS = 600
_SPARE_SECONDS = 3  # A gang's pods end a moment apart, which is not worth a write.


class PodSupervisor:
    def __init__(self, api: Api, registry: Registry, writer: Writer, rollouts: Rollouts) -> None:
        self._registry, self._rollouts = registry, rollouts
        self._host, self._room = registry.host, registry.index.room
        self._missing_pods = MissingPods(Warnings(api, writer), self.give_up)
        self._added = AddedWorkers(registry)
        self._stalls = Stalls(api, registry, Warnings(api, writer), self.give_up)

    def look(self, tracked: Tracked, run: TrackedRun) -> Seconds | None:
        """Act on what has become of a run. Return when to look again even if nothing is heard."""
        workload = tracked.workload
        if tracked.gone and not workload.outcome and (tracked.suspendable or not run.stopping):
            self._registry.withdraw(tracked)
        if not run.launched and tracked.shows_mark and not run.stopping:
            run.launched = not (tracked.suspendable and workload.suspended)
        ending = bool(run.stopping or tracked.gone or workload.outcome)
        if ending and tracked.added:
            self._added.call_off(tracked)
        if ending and self._is_over(tracked) and not self._rollouts.awaits_successor(tracked, run):
            self._finish(tracked, run)
            return None
        if not ending and not run.given_up:
            if run.launched and tracked.suspendable and workload.suspended:
                self.give_up(tracked, "someone else suspended it")
            elif run.warned and self._has_left_early(tracked, run, run.warned):
                tracked.halt(self._host.now())
                ending = True
            elif tracked.edited:
                self._edited(tracked, run)
        live = tracked.live if run.launched or ending else []
        if run.owes_size:
            elastic.report_shrunk(self._host, self._room, tracked, run)
        live = [member for member in live if member not in run.dropped]
        assignment = assign(workload, run, live, self._room.answers)
        if not ending and not run.given_up and self._resize(tracked, run, assignment):
            self._registry.index.touch(tracked)
            return None
        self._account(tracked, run, assignment)
        if run.launched and not (ending or run.given_up):
            if workload.autoscales and self._added.sort_out(tracked, run, assignment):
                self._registry.index.touch(tracked)
                return None
            due = self._judge(tracked, run, assignment)
            spare = run.spare_since and max(run.spare_since + _SPARE_SECONDS, self._host.now() + 1)
            stalled = None if run.ready or run.given_up else self._stalls.look(tracked, run)
            return min(filter(None, (due, stalled, spare)), default=None)
        # Its pods' node may come to count as lost. A start that has no pods yet needs no timer.
        return self._host.now() + 1 if ending or tracked.members else None

    def account(self, tracked: Tracked, run: TrackedRun) -> None:
        """Only tell the core where its pods are."""
        assignment = assign(tracked.workload, run, tracked.live, self._room.answers)
        self._account(tracked, run, assignment)
        if tracked.workload.autoscales:
            self._added.sort_out(tracked, run, assignment)

    def give_up(self, tracked: Tracked, detail: str) -> None:
        """Ask the core to take the job back whole and try it again later."""
        if (run := tracked.run) and not run.given_up and not run.stopping:
            run.given_up = True
            self._registry.quotas.note(tracked, detail)
            self._host.post(StartFailed(tracked.workload.id, detail))

    def place_again(self, tracked: Tracked, run: TrackedRun) -> None:
        """Undo a start that has not reached the cluster, since its filter was out of date."""
        assert tracked.spec
        spec = self._registry.read(tracked)
        if spec and spec.groups != tracked.spec.groups:
            run.given_up = True
            self._registry.edit(tracked, spec)
        else:
            self.give_up(tracked, "another exclusive group was placed in the same domain")

    def _has_left_early(self, tracked: Tracked, run: TrackedRun, warned: Seconds) -> bool:
        """Whether the pods that were warned have saved their work and gone."""
        run.saved |= any(member.exit_status == os.EX_TEMPFAIL for member in run.assigned.values())
        return run.saved and all(member.seen > warned for member in tracked.live)

    def _is_over(self, tracked: Tracked) -> bool:
        """Whether an ending run's pods are gone, and no more of them can appear."""
        workload = tracked.workload
        if tracked.untouched:
            return True
        if blockers(tracked, self._room):
            return False
        if workload.outcome or tracked.gone or not tracked.suspendable:
            return True
        # The watch on pods can lag, so the workload's controller must agree.
        agreed = workload.settled and workload.terminating <= len(tracked.live)
        return tracked.shows_mark and halted(tracked) and (agreed or not workload.suspended)

    def _finish(self, tracked: Tracked, run: TrackedRun) -> None:
        workload, outcome = tracked.workload, tracked.workload.outcome
        ended = tracked.admission.ended if tracked.admission else None
        untouched = tracked.untouched
        if run.stopping and (not tracked.suspendable or (ended and outcome is JobState.FAILED)):
            outcome = None  # That is only how Muster's stop looks.
        restartable = tracked.suspendable or untouched
        tracked.over = bool(workload.outcome or tracked.gone or ended or not restartable)
        for member in tracked.members if untouched else ():
            member.sent_to = ""
        if untouched and tracked.suspendable:  # A mark of the stop would be refused as well.
            tracked.admission = marks.read_admission(workload.metadata)
            tracked.mark = tracked.admission.encode() if tracked.admission else None
        tracked.run, tracked.warning, tracked.edited = None, {}, True
        # Pods that were deleted because another had failed are not the cause.
        members = sorted(tracked.members, key=lambda member: not member.leaving)
        statuses = [s for member in members if (s := member.exit_status) is not None]
        detail = workload.detail if outcome else ""
        if outcome and statuses:
            failure = next(filter(None, reversed(statuses)), 1)
            self._host.annotate(workload.id, exit_status=failure * (outcome is JobState.FAILED))
            if detail and any(RESTARTS in group.annotations for group in workload.groups):
                detail = f"exit status {failure}"  # Its submitter wrote no Job with a backoffLimit.
        final = outcome is JobState.FAILED  # Its controller never restarts a failed workload.
        self._host.post(PodsGone(workload.id, outcome, detail, final, untouched))

    def _edited(self, tracked: Tracked, run: TrackedRun) -> None:
        """Pass an edit on. Only one that needs more or other room ends the run."""
        assert tracked.spec
        if not tracked.enforced:
            return
        groups = tracked.workload.groups
        grown = tracked.suspendable and any(g.pods > run.asked.get(g.name, 0) for g in groups)
        spec = self._registry.read(tracked)
        reshaped = tracked.suspendable and not run.launched
        if spec and spec.groups and (grown or (reshaped and spec.groups != tracked.spec.groups)):
            run.given_up = True
            self._registry.edit(tracked, spec)
        elif grown:
            self.give_up(tracked, "it was enlarged")
        elif spec:
            spec = tracked.as_running(spec, len(run.placement.nodes))
            self._registry.edit(
                tracked, replace(spec, groups=tracked.spec.groups, team=tracked.spec.team)
            )

    def _resize(self, tracked: Tracked, run: TrackedRun, assignment: Assignment) -> bool:
        """Adopt a run again if it needs fewer places, or was adopted before all its pods bound."""
        assert tracked.admission and tracked.spec
        now, needed = self._host.now(), needed_places(tracked)
        may_shrink = run.shrinking or run.ready
        may_shrink = may_shrink and not run.owes_size
        spare = spare_places(run, assignment, needed) if run.launched and may_shrink else set()
        with_gpus = {group.name for group in tracked.spec.groups if group.gpus}
        worth = run.shrinking or any(assignment.groups[place] in with_gpus for place in spare)
        run.spare_since = (run.spare_since or now) if spare and worth else None
        due = run.spare_since and (run.shrinking or now >= run.spare_since + _SPARE_SECONDS)
        if run.shrinking and not any(group.pods for group in tracked.workload.groups):
            self.give_up(tracked, "it was scaled to no pods")
        elif due and (run.shrinking or not tracked.warning) and len(spare) < len(assignment.groups):
            slots: dict[str, list[str]] = {}
            for place, node in enumerate(run.placement.nodes):
                if place not in spare:
                    slots.setdefault(assignment.groups[place], []).append(node)
            done = {g.name: g.pods - len(slots.get(g.name, ())) for g in tracked.workload.groups}
            tracked.amend(done={name: pods for name, pods in done.items() if pods > 0})
            last = tracked.admission
            if new := self._registry.adopt(tracked, slots, last.started, last.run, run.ready):
                new.launched, new.marked = True, run.marked
        elif not run.marked and len(run.placement.nodes) < sum(run.asked.values()):
            bound = [m for m in tracked.live if m.pod.spec.node_name and not m.leaving]
            found = self._registry.slots_of(tracked, bound)
            if sum(map(len, found.values())) > len(run.placement.nodes):
                self._registry.adopt_as_found(tracked)
        return tracked.run is not run

    def _account(self, tracked: Tracked, run: TrackedRun, assignment: Assignment) -> None:
        """Report pods that are not where they were placed, or take more than was allocated."""
        assert tracked.spec
        run.assigned = assignment.taken
        if assignment.moved and not run.given_up and not run.stopping:
            nodes = list(run.placement.nodes)
            for place in assignment.moved:
                member = assignment.taken[place]
                part = self._room.part_for(member.node, member.request)
                nodes[place] = part.name if part else member.node
            tracked.place(tracked.spec, replace(run.placement, nodes=tuple(nodes)))
            self._host.post(PodsMoved(tracked.workload.id, tuple(nodes)))
            assignment.moved.clear()
        groups = {
            m: assignment.groups[p]
            for p, m in assignment.taken.items()
            if p not in assignment.moved
        }
        for member in tracked.members:
            pod, use = member.pod, {} if member in run.dropped else member.request
            if member in groups:
                group = groups[member]
                use = excess(use, run.allocated[group])
                if CLAIMED in use and run.marked and member.has_its_devices:
                    self.give_up(tracked, "its claims took more GPUs than it was admitted with")
                elif use and not run.ready and tracked.suspendable:
                    tracked.observed[group] = larger(run.allocated[group], member.request)
            self._room.charge(pod.metadata.uid, pod.spec.node_name, None if pod.finished else use)

    def _judge(self, tracked: Tracked, run: TrackedRun, assignment: Assignment) -> Seconds | None:
        """Report a run as ready, or give it up if its pods are not created or bound in time."""
        workload, now = tracked.workload, self._host.now()
        absent = {
            group.name: min(group.pods - group.later, len(run.slots.get(group.name, ())))
            for group in workload.groups
        }
        for member in () if workload.kind.counts_down else tracked.members:
            if member.pod.phase == "Succeeded":
                name = group_of(workload, member, run.allocated)
                absent[name] = absent.get(name, 0) - 1
        waking = self._host.scheduler.rests
        unready, refusals = dict(absent), {}
        for place, member in assignment.taken.items():
            name = assignment.groups[place]
            absent[name] = absent.get(name, 0) - 1
            unready[name] = unready.get(name, 0) - member.ready
            if (why := _unschedulable(member)) and not waking(member.node):
                refusals[member.node] = why
        if not run.ready and max(unready.values(), default=0) <= 0:
            run.ready = True
            self._host.post(PodsReady(workload.id))

        missing = run.marked and tracked.suspendable and max(absent.values(), default=0) > 0
        # Such as a pod that is made again after its place was given up.
        placeless = _placeless(tracked, assignment)
        if not (refusals or missing or placeless):
            run.short_since = None
            return None
        patience = self._host.policy.kubernetes.refused_after
        run.short_since = run.short_since or now
        if now - run.short_since >= patience:
            for node, why in refusals.items():
                if "Insufficient" not in why.message:  # Lack of room is known to the core by now.
                    tracked.refused_by[node] = now + _AVOID_SECONDS
                self.give_up(tracked, f"kube-scheduler refused a pod on {node}: {why.message}")
            if placeless and tracked.suspendable:
                self.give_up(tracked, "it has more pods than it was admitted with")
            elif placeless:  # A stop would end it for good.
                name = placeless.pod.metadata.name
                message = (
                    f"Its group is full, so pod {name} waits until another has failed or gone."
                )
                self._registry.notices.complain(tracked, "Surplus", message)
            elif not refusals:
                self._missing_pods.look_into(tracked, run)
            run.short_since = now
        return run.short_since + patience


def _placeless(tracked: Tracked, assignment: Assignment) -> Member | None:
    """A gated pod that has no place, and none in sight."""
    live = tracked.live
    if len(live) == len(assignment.taken) or any(member.leaving for member in live):
        return None
    placed = set(assignment.taken.values())
    return next((member for member in live if member.gated and member not in placed), None)


def _unschedulable(member: Member) -> Condition | None:
    status = member.pod.status
    if member.pod.spec.node_name or not status:
        return None
    condition = status.condition("PodScheduled", "False")
    return condition if condition and condition.reason == "Unschedulable" else None
