"""Keeps the core and the cluster in step: what each change means, and what each order asks."""

import logging

from muster.core.api.elastic import Resize, WarnOfShrinking
from muster.core.api.events import CheckpointSaved, JobRequeued
from muster.core.api.instructions import (
    End,
    Instruction,
    ReplacePods,
    Report,
    Requeue,
    StartPods,
    StopPods,
    Warn,
    Withdraw,
)
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.core.api.reasons.runs import Replaced, RolloutStalled
from muster.core.api.reasons.words import count
from muster.driver import Host
from muster.formats.job_options import MAX_PODS
from muster.formats.kubernetes.pools import is_absent
from muster.formats.values import format_timestamp
from muster.kubernetes import marks
from muster.kubernetes.connection.api import Api
from muster.kubernetes.fair_queue import FairQueue
from muster.kubernetes.health import report_failures
from muster.kubernetes.launched import asks_requeue
from muster.kubernetes.state.index import Index
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.tracking import elastic
from muster.kubernetes.tracking.registry import Registry
from muster.kubernetes.tracking.rollouts import Rollouts
from muster.kubernetes.tracking.shared_claims import SharedClaims
from muster.kubernetes.tracking.supervisor import PodSupervisor
from muster.kubernetes.workloads.probes import startup_seconds
from muster.kubernetes.workloads.reader import Reader
from muster.kubernetes.writing.notices import Notices
from muster.kubernetes.writing.writer import Writer

log = logging.getLogger(__name__)
_WATCH_LAG = 1  # A new pod can be seen before the change to its StatefulSet that made it.


class Tracker:
    def __init__(self, api: Api, host: Host, reader: Reader, notices: Notices) -> None:
        self.host = host
        self.index = Index(host, reader, self._examine_safely)
        self.notices = notices
        self.registry = Registry(host, self.index, self.notices)
        self.writer = Writer(api, self.index, self._refused)
        self._rollouts = Rollouts(api, self.registry, self.writer)
        self.supervisor = PodSupervisor(api, self.registry, self.writer, self._rollouts)
        self._shared_claims = SharedClaims(self.registry)
        self._due: dict[Tracked, Seconds] = {}
        self._rejected: set[Tracked] = set()
        self._to_judge_again = FairQueue[Tracked]()
        self._room_version = 0

    def tick(self) -> None:
        """Look again at whatever depends on the time."""
        now = self.host.now()
        for tracked in [tracked for tracked, when in self._due.items() if when <= now]:
            del self._due[tracked]
            self.index.touch(tracked)
        self.registry.let_in()
        if self._room_version != self.index.room.version:
            self._room_version = self.index.room.version
            for tracked in self._rejected:
                self._to_judge_again.add(tracked.namespace, tracked)
        # A rejection takes a pass over the nodes, and in a large cluster one is always changing.
        for tracked in self._to_judge_again.take():
            tracked.edited |= tracked.rejected
            self.index.touch(tracked)
            self.index.catch_up(tracked)

    def apply(self, instruction: Instruction) -> None:
        """Change what a workload should be. The writes follow when it is next examined."""
        if not (tracked := self.registry.jobs.get(instruction.job)):
            return
        run, tell = tracked.run, self.notices.tell
        match instruction:
            case StartPods(placement=placement, run=number):
                self.registry.begin(tracked, placement, number, self.host.now())
                if absent := len(set(filter(is_absent, placement.nodes))):
                    tell(
                        tracked,
                        "Scaling",
                        f"It starts once the autoscaler has added {count(absent, 'node')}.",
                    )
                elif tracked.explained or tracked.complaint or number > 1:
                    tell(tracked, "Started", instruction.reason.sentence())
                tracked.explained, tracked.complaint = None, ""
            case ReplacePods(placement=placement, ranks=ranks) if run and tracked.spec:
                for member in filter(None, map(run.assigned.get, ranks)):
                    member.unwanted = True
                tracked.place(tracked.spec, placement)
                tell(tracked, "Repaired", instruction.reason.sentence(), warning=True)
            case Warn(stop_at=stop_at) if run:
                why, when = instruction.reason.sentence(), format_timestamp(int(stop_at))
                run.warned, run.saved = run.warned or self.host.now(), False
                tracked.warning = marks.warning(stop_at, why)
                if stop_at > self.host.now():
                    tell(tracked, "WillStop", f"It will be stopped at {when}. {why}", warning=True)
            case Resize() | WarnOfShrinking() if run:
                elastic.apply(tracked, run, instruction, self.notices)
            case Withdraw() if run:
                tracked.warning, run.warned = {}, None
                tell(tracked, "Spared", instruction.reason.sentence())
            case StopPods(reason=reason) if run:
                tracked.halt(self.host.now(), reason.then if reason.then.ended else None)
                if not tracked.gone:
                    what = "Replaced" if isinstance(reason, Replaced) else "Stopped"
                    tell(tracked, what, reason.sentence(), warning=what == "Stopped")
            case Requeue() if tracked.over:
                self.registry.withdraw(tracked)
            case Requeue():
                self.notices.queued(tracked)
            case Report(reason=RolloutStalled() as stalled):
                advice = "To let old replicas leave first, raise maxUnavailable."
                self.notices.complain(tracked, "Stalled", f"{stalled.sentence()} {advice}")
            case Report():
                tell(tracked, "Attention", instruction.reason.sentence(), warning=True)
            case End():
                self._end(tracked, instruction)
        self.index.touch(tracked)

    def _end(self, tracked: Tracked, end: End) -> None:
        withdrawn = tracked.withdrawn
        self.registry.release(tracked)
        if end.state is JobState.REJECTED:
            tracked.rejected = True
            self._rejected.add(tracked)
            text = " ".join(filter(None, (end.reason.sentence(), end.reason.advice())))
            self.notices.complain(tracked, "Rejected", text)
        elif not withdrawn and not tracked.over:
            tracked.over = True
            tracked.amend(stopped=True, ended=end.state)
            self.notices.complain(tracked, "Ended", end.reason.sentence())
            for member in () if tracked.suspendable else tracked.live:
                member.unwanted = True

    def _refused(self, tracked: Tracked, message: str) -> None:
        self.notices.complain(tracked, "Refused", message)
        if tracked.run and (not tracked.run.launched or any(m.gated for m in tracked.live)):
            tracked.run.refused = True
            self.supervisor.give_up(tracked, message)
            self.index.touch(tracked)

    def _examine_safely(self, tracked: Tracked) -> None:
        workload, reader = tracked.workload, self.index.reader
        tracked.enforced = (
            workload.metadata.namespace in reader.teams and workload.kind.name in reader.kinds
        )
        try:
            self._shared_claims.note(tracked)
            self.examine(tracked)
            self._shared_claims.note(tracked)
            self.registry.wake_followers(tracked)
        except Exception:
            log.exception("%s could not be handled.", workload.id)
            self.notices.complain(tracked, "Invalid", "Muster cannot handle it: see Muster's log.")

    def examine(self, tracked: Tracked) -> None:
        """Tell the core what is new about a workload, and begin any writes that it needs."""
        now = self.host.now()
        if tracked.fresh:
            self._meet(tracked)
        if tracked in self.index.checkpointed:
            self.index.checkpointed.remove(tracked)
            if tracked.run:
                self.host.post(CheckpointSaved(tracked.workload.id, tracked.ready_to_stop))
        if asks_requeue(tracked):
            self.host.post(JobRequeued(tracked.workload.id, "the job itself"))
            tracked.halt(self.host.now())
        if not (tracked.run or tracked.over or tracked.fresh):
            self._wait(tracked)
        report_failures(self.host, tracked, self.index.room)
        if self.registry.domains.note(tracked) and tracked.run:
            self.supervisor.place_again(tracked, tracked.run)
        due = self.supervisor.look(tracked, tracked.run) if tracked.run else None
        due = self._clear_leftovers(tracked) or due
        soon = tracked.workload.outdated and tracked.enforced
        if self._rollouts.note(tracked) or (soon and not (tracked.run or tracked.over)):
            due = now + 1
        elif tracked.awaits and (when := self.registry.patience(tracked)) > now:
            due = when
        elif tracked.refused_by and not (tracked.run or tracked.over):
            due = min(tracked.refused_by.values())
        if due is None:
            self._due.pop(tracked, None)
        else:
            self._due[tracked] = due
        if tracked.over or not tracked.rejected:
            self._rejected.discard(tracked)
        self.settle(tracked)
        self.writer.reconcile(tracked)

    def settle(self, tracked: Tracked) -> None:
        """Count as outside use the pods of a workload without room, and drop a deleted one."""
        for member in () if tracked.run else tracked.members:
            use = None if member.pod.finished else member.request
            self.index.room.charge(member.pod.metadata.uid, member.pod.spec.node_name, use)
        if tracked.deleted and not self.registry.holds(tracked):
            self.index.forget(tracked)

    def _clear_leftovers(self, tracked: Tracked) -> Seconds | None:
        """Delete the pods that outlive a workload which Muster started. Return when that is due."""
        workload, now = tracked.workload, self.host.now()
        if not (workload.outcome and tracked.suspendable and tracked.enforced):
            return None
        left = [member for member in tracked.live if member.node and not member.leaving]
        if not left or not (tracked.admission or marks.read_admission(workload.metadata)):
            return None
        tracked.finished = tracked.finished or now
        if now < (due := tracked.finished + self.host.policy.kubernetes.leftovers_after):
            return due
        message = "It has finished, so the pods that it left running are being deleted."
        self.notices.complain(tracked, "Leftovers", message)
        for member in left:
            member.unwanted = True
        return None

    def _meet(self, tracked: Tracked) -> None:
        """Take a workload that was there before this controller as it is."""
        workload, now = tracked.workload, self.host.now()
        tracked.fresh = False
        if not tracked.inherited:
            return
        if workload.outcome or tracked.gone:
            if workload.outcome and self.registry.starting:
                self.host.ended_meanwhile(workload.id, workload.outcome)
            return
        mark = marks.read_admission(workload.metadata)
        counts = [pods for nodes in mark.groups.values() for _, pods in nodes] if mark else []
        if mark and sum(map(abs, counts)) <= MAX_PODS:
            tracked.admission, tracked.mark = mark, mark.encode()
            halted = tracked.suspendable and workload.suspended
            if mark.ended:
                tracked.over = True
                return
            if tracked.live if halted else not mark.stopped:
                slots = {name: mark.nodes(name) for name in mark.groups}
                patience = self.host.policy.timeouts.start + startup_seconds(workload)
                ready = now - mark.started > patience or (
                    sum(member.ready for member in tracked.members) >= sum(counts)
                )
                if run := self.registry.adopt(
                    tracked, slots, mark.started, mark.run, ready, halted
                ):
                    run.launched = True
                    if halted:
                        tracked.admission = mark
                        tracked.halt(now)
                    return
        if not workload.suspended and not any(marks.gated(m.pod.spec) for m in tracked.live):
            self.registry.adopt_as_found(tracked)
            if not tracked.run and any(member.pod.spec.node_name for member in tracked.live):
                # It has no team, say. It runs on as outside use until it can be adopted.
                tracked.fresh, tracked.enforced = True, False
                return
        if tracked.admission and not tracked.run:
            tracked.amend(stopped=True)

    def _wait(self, tracked: Tracked) -> None:
        """Keep a workload that has no run in the queue, as it now stands."""
        workload, now = tracked.workload, self.host.now()
        if tracked.gone or workload.outcome:
            tracked.over = True
            self.registry.withdraw(tracked)
            return
        lagging = any(now - member.seen < _WATCH_LAG for member in tracked.live)
        if (
            workload.outdated
            and tracked.enforced
            and not lagging
            and all(m.gated for m in tracked.live)
        ):
            # Its StatefulSet would wait for it to become ready before replacing it.
            for member in tracked.live:
                member.unwanted = True
            self.registry.withdraw(tracked)
            return
        parked = bool(tracked.admission and tracked.admission.parked)
        if not (workload.suspended or parked) and tracked.enforced and not self._let_in(tracked):
            return
        # Others remove their gates from pods, which changes nothing in the workload.
        tracked.edited |= parked or bool(tracked.spec and tracked.spec.held_up and tracked.members)
        if expired := [node for node, until in tracked.refused_by.items() if until <= now]:
            tracked.edited = True
            for node in expired:
                del tracked.refused_by[node]
        if tracked.edited:
            self.registry.queue(tracked)

    def _let_in(self, tracked: Tracked) -> bool:
        """Deal with a workload that runs without having been admitted. Return whether it queues."""
        if tracked.suspendable:
            message = "It was running without having been admitted, so it was suspended and queued."
            self.notices.complain(tracked, "Unadmitted", message)
            return True
        message = f"It was created without the scheduling gate {marks.GATE}, or lost it"
        if self.host.policy.kubernetes.unqueued_pods == "delete" and not tracked.inherited:
            self.notices.complain(tracked, "Unadmitted", f"{message}, so it is being deleted.")
            for member in tracked.live:
                member.unwanted = True
            return False
        self.registry.adopt_as_found(tracked)
        if not tracked.run and self.registry.holds(tracked):
            self.registry.withdraw(tracked)
        elif tracked.run and not tracked.inherited:
            self.notices.complain(tracked, "Unadmitted", f"{message}. It counts against its team.")
        return False
