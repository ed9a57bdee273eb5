"""Keeps work away from faulty nodes, and does not blame a job for its hardware."""

from collections.abc import Iterable
from typing import Any

import msgspec

from muster.core import tuning
from muster.core.api.events import Event
from muster.core.api.health import (
    BLAME,
    FaultsMeasured,
    HardwareFault,
    NodeChecked,
    NodeHealth,
    NodeReleased,
    PodFailed,
)
from muster.core.api.instructions import Report
from muster.core.api.model import Health, NodeSpec, Seconds
from muster.core.api.reasons import Reason, StopReason
from muster.core.api.reasons.words import count
from muster.core.jobs import runs
from muster.core.placement.fit import place
from muster.core.plugins.health import reasons
from muster.core.plugins.health.quarantine import Quarantine
from muster.core.plugins.health.records import Failures, Record
from muster.core.state import Bucket, Cluster, Job, Node, Plugin, Run, Shape, State
from muster.core.state.runtimes import stem_of
from muster.core.state.shape import Wish

_MOST_NOTES = 3


class HealthPlugin(Plugin):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._records: dict[str, Record] = {}
        self._quarantine, self._failures = Quarantine(state, self._records), Failures()
        self._suspects: tuple[int, ...] = ()  # Nodes with a record, and those whose is fresh.
        self._in_service: set[str] = set()  # Any other may have been switched off on purpose.
        self._struck: dict[Job, tuple[Run, Seconds, HardwareFault]] = {}
        self._lost_pods: dict[Job, tuple[Run, Seconds, str]] = {}
        self._excused: dict[Job, int] = {}

    def enable(self) -> None:
        if self not in self.state.hooks.enabled:
            nodes = self.state.cluster.nodes.values()
            self._in_service = {n.name for n in nodes if n.spec.health is Health.UP and n.spec.gpus}
            super().enable()

    def meet_node(self, spec: NodeSpec) -> None:
        if spec.faults or spec.unhealthy_gpus or spec.health in (Health.SILENT, Health.DOWN):
            self.enable()

    def meet_failure(self) -> None:
        self.enable()

    # Faults.

    def node_updated(self, node: Node) -> None:
        spec, record = node.spec, self._records.get(node.name)
        if spec.health is Health.CORDONED or not spec.gpus:
            self._in_service.discard(spec.name)
        elif spec.health is Health.UP:
            self._in_service.add(spec.name)
        if record:
            self._quarantine.follow(node, record)
            self.state.review_by(self.state.now)
        if spec.health in (Health.SILENT, Health.DOWN) or not spec.gpus or spec.rental:
            return
        if record and record.down:
            record.down, record.mended = False, self.state.now
        self._report(node, "node", dict.fromkeys(spec.faults))
        # All of them vanish for a while whenever a kubelet or its device plugin restarts.
        if (record or spec.unhealthy_gpus) and spec.unhealthy_gpus < spec.gpus:
            record = self._records.setdefault(spec.name, Record())
            if spec.unhealthy_gpus > record.unhealthy_gpus and not record.standing.get("gpus"):
                self._fault(node, _unhealthy(spec), None)
            record.unhealthy_gpus = spec.unhealthy_gpus

    def node_lost(self, node: Node) -> bool | None:
        planned = node.name not in self._in_service or node.bit & self.state.cluster.closed
        if node.spec.gpus and not (planned or node.spec.rental):
            record = self._fault(node, "it went down", ())
            record.down, record.quarantined = True, False  # It leaves its place to another.
            self._quarantine.follow(node, record)
        return None

    def handle(self, event: Event) -> None:
        state = self.state
        if isinstance(event, PodFailed) or (isinstance(event, FaultsMeasured) and event.faults):
            self.enable()
        if isinstance(event, FaultsMeasured):
            if (node := state.cluster.nodes.get(event.node)) and not node.spec.rental:
                self._report(node, "gpus", event.faults)
        elif isinstance(event, PodFailed):
            if (job := state.jobs.get(event.job)) and job.run and not job.run.stop:
                if event.refusal:
                    self._struck[job] = job.run, state.now, HardwareFault(event.node, event.refusal)
                self._pod_failed(job, job.run, event.node)
        elif isinstance(event, NodeChecked):
            self._quarantine.checked(event)
            state.review_by(state.now)
        elif isinstance(event, NodeReleased) and event.node in self._records:
            self._quarantine.release(event.node, "an operator released it")

    def _report(self, node: Node, source: str, faults: dict[str, tuple[str, ...] | None]) -> None:
        record = self._records.get(node.name)
        before = record.standing.get(source, []) if record else []
        if [*faults] != before:
            record = self._records.setdefault(node.name, Record())
            record.standing[source], record.mended = [*faults], self.state.now
            self.state.review_by(self.state.now)
            for fault, jobs in faults.items():
                if fault not in before:
                    self._fault(node, fault, jobs, pressing=True)

    def _fault(
        self, node: Node, cause: str, jobs: tuple[str, ...] | None, pressing: bool = False
    ) -> Record:
        state, rules, now = self.state, self.state.policy.site.health, self.state.now
        record = self._records.setdefault(node.name, Record())
        record.faults = [*(at for at in record.faults if at > now - rules.window), now]
        record.cause, record.mended = cause, now
        record.condemned |= 0 < rules.faults <= len(record.faults)
        record.pressing |= pressing
        self._quarantine.distrust_check(node.name)
        state.review_by(now)
        if node.health is not Health.DOWN:
            state.out.append(Report("", reasons.NodeFaulted(node.name, cause)))
        there = dict.fromkeys(job.adds_to or job for job in node.jobs)
        for job in [job for job in there if jobs is None or job.id in jobs]:
            assert job.run
            self._struck[job] = job.run, now, HardwareFault(node.name, cause)
            state.out.append(Report(job.id, reasons.NodeFaulted(node.name, cause)))
            # News of a fault often comes after the failure that it caused.
            run, when, where = self._lost_pods.get(job, (None, 0, ""))
            if run is job.run and where == node.name and now - when <= tuning.FAULT_LAG:
                self._restart(job, job.run)
        return record

    # Jobs that fail.

    def exited(self, job: Job, run: Run, succeeded: bool) -> StopReason | None:
        names = set(run.placement.nodes)
        if succeeded:
            for name in names:
                self._failures.succeeded(name)
        elif excuse := self._excuse(job, run):
            return excuse
        # Of several nodes, which an elastic job may have had, it is not known which is to blame.
        elif len(names) == 1 and run.gpus and not job.spec.max_pods:
            node = self.state.cluster.nodes[names.pop()]
            alike = self.state.cluster.of_class(node.spec.gpu_class)
            if alike & node.bit and alike != node.bit:  # On the only node, all failures are there.
                self._count_failure(job, node)
        return None

    def _pod_failed(self, job: Job, run: Run, node: str) -> None:
        if not self._restart(job, run):
            _, when, where = self._lost_pods.get(job, (None, 0, ""))
            if not where or self.state.now - when > tuning.FAULT_LAG:  # Other ranks die after it.
                self._lost_pods[job] = run, self.state.now, node

    def _restart(self, job: Job, run: Run) -> bool:
        excuse = job.spec.restartable and not run.stop and self._excuse(job, run)
        if excuse:
            runs.stop(self.state, job, excuse)
        return bool(excuse)

    def _excuse(self, job: Job, run: Run) -> StopReason | None:
        struck, when, fault = self._struck.pop(job, (None, 0, None))
        excused = self._excused.get(job, 0)
        if struck is not run or self.state.now - when > BLAME or excused >= tuning.EXCUSES:
            return None
        self._excused[job] = excused + 1
        return fault

    def _count_failure(self, job: Job, node: Node) -> None:
        rules, spec = self.state.policy.site.health, job.spec
        kind = spec.team, spec.user, spec.array or stem_of(spec)
        streak = self._failures.failed(node.name, kind, self.state.now, rules.window)
        if 0 < rules.failed_jobs <= streak:
            self._failures.forget(node.name)
            cause = f"{streak} different jobs failed on it in a row"
            self._fault(node, cause, (), pressing=True).condemned = True

    def job_changed(self, job: Job) -> None:
        if self._struck or self._lost_pods or self._excused:
            if not job.run:
                self._lost_pods.pop(job, None)
            if job.state.ended:
                self._struck.pop(job, None)
                self._excused.pop(job, None)

    def before_cycle(self) -> None:
        cluster = self.state.cluster
        if cluster.withheld & cluster.freed and self.state.policy.site.health.check:
            self.state.review_by(self.state.now)
            self.state.timers.wake(self.state.now)

    # Where work goes.

    def review(self) -> Iterable[Seconds]:
        state, rules, nodes = self.state, self.state.policy.site.health, self.state.cluster.nodes
        moments = [*self._quarantine.review()]
        suspects, fresh = 0, 0
        for name, record in list(self._records.items()):
            node, clean = nodes.get(name), record.mended + rules.probation
            standing = node and (record.sick or record.unhealthy_gpus or record.quarantined)
            if state.now >= max(clean, record.mended + rules.window) and not standing:
                del self._records[name]
            elif node and rules.probation and (state.now < clean or record.sick):
                stale = record.mended + rules.probation * tuning.FRESH_RECORD
                suspects |= node.bit
                fresh |= node.bit * (state.now < stale or record.sick)
                moments += [clean, stale]
        tiers = tuple(dict.fromkeys(nodes for nodes in (suspects, fresh) if nodes))
        if bool(tiers) != bool(self._suspects):
            state.filters_changed()
        self._suspects = tiers
        return moments

    def prefer(self, shape: Shape) -> Iterable[Wish]:
        return [self._clean] if self._suspects and shape.pods > 1 else ()

    def _clean(self) -> list[int]:
        return [~nodes for nodes in self._suspects]

    def avoid(self, job: Job) -> Iterable[int]:
        long = self._suspects and job.likely_left(self.state.now) > tuning.LONG_RUN
        return self._suspects if long else ()

    # Questions.

    def explain(self, bucket: Bucket) -> Reason | None:
        state, cluster = self.state, self.state.cluster
        held = [node for node in cluster.each(cluster.withheld) if node.spec.health is Health.UP]
        if not held:
            return None
        with state.what_if():
            for node in held:
                state.journal.on_undo(cluster.add, node, 0, ())
                state.journal.keep(node, "health")
                node.health = Health.UP
                cluster.add(node, 0, ())
            needed = {*held} & {*(place(cluster, bucket.shape, cluster.owned) or ())}
        return reasons.AwaitsQuarantine(tuple(sorted(n.name for n in needed))) if needed else None

    def passed_over(self, cluster: Cluster, shape: Shape, node: Node) -> str | None:
        return "in quarantine" if node.bit & cluster.withheld else None

    def notes(self, job: Job) -> Iterable[str]:
        if not (self._records and job.shapes):
            return
        nodes = job.run.nodes if job.run else job.shapes[0].lead.allowed
        known = filter(None, map(self.state.cluster.nodes.get, self._records))
        views = filter(None, [self._view(node) for node in known if node.bit & nodes])
        for view in [view for view in views if view.quarantined or view.faults][:_MOST_NOTES]:
            fault = reasons.NodeFaulted(view.node, ", ".join(view.faults) or view.last_fault)
            yield fault.sentence() + " It is in quarantine." * view.quarantined

    def health(self) -> Iterable[NodeHealth]:
        return filter(None, map(self._view, self.state.cluster.nodes.values()))

    def _view(self, node: Node) -> NodeHealth | None:
        spec, record = node.spec, self._records.get(node.name)
        if not spec.gpus or not (record or spec.unhealthy_gpus):
            return None
        record = record or Record()
        faults = [fault for faults in record.standing.values() for fault in faults]
        return NodeHealth(
            node=node.name,
            gpu_class=spec.gpu_class,
            gpus=spec.gpus,
            unhealthy_gpus=spec.unhealthy_gpus,
            faults=(*[_unhealthy(spec)] * bool(spec.unhealthy_gpus), *faults),
            last_fault=record.cause,
            last_fault_at=record.faults[-1] if record.faults else None,
            quarantined=record.quarantined,
            outlook=self._quarantine.outlook(node.name, record),
        )

    def save(self) -> dict[str, Any]:
        return {"health": msgspec.to_builtins(self._records)} if self._records else {}

    def restore(self, memory: dict[str, Any]) -> None:
        self._records.update(msgspec.convert(memory.get("health", {}), dict[str, Record]))
        if self._records:
            self.enable()
            for node in self.state.cluster.nodes.values():
                self.node_updated(node)


def _unhealthy(spec: NodeSpec) -> str:
    verb = "is" if spec.unhealthy_gpus == 1 else "are"
    return f"{spec.unhealthy_gpus} of its {count(spec.gpus, 'GPU')} {verb} unhealthy"
