"""What each event does to the state. Handlers drop what is stale, and choose nothing."""

from collections.abc import Callable
from typing import Any

from muster.core.api import events
from muster.core.api.instructions import Withdraw
from muster.core.api.lifecycle import JobState
from muster.core.api.reasons import Reason
from muster.core.api.reasons.runs import (
    Cancelled,
    LeftEarly,
    NotNeeded,
    SentBack,
    StartRefused,
)
from muster.core.handlers import edits, nodes
from muster.core.jobs import runs, validation, waiting
from muster.core.placement.shapes import shape_of
from muster.core.state import Job, Run, State
from muster.core.state.loads import Bindings


def _policy_changed(state: State, event: events.PolicyChanged) -> None:
    state.policy = event.policy
    state.ledger.set_policy(event.policy)
    state.cluster.set_levels(event.policy.topology)
    state.empty.set_levels(event.policy.topology)
    state.hooks.meet_policy(event.policy)
    state.hooks.policy_changed()
    state.pending.validation = True
    # Notices were given under the old rights. Those that have cost nothing yet are thought again.
    for claim in state.claims:
        state.pending.claims[claim] = None
        job = claim.job
        refused = not job.parent and isinstance(validation.validate(state, job.spec), Reason)
        if job.claim is claim and (refused or not claim.committed):
            state.queue.set_claim(job, None)


def _remembered(state: State, event: events.Remembered) -> None:
    memory = event.memory
    state.ledger.remember(memory.get("usage", []), state.now - memory.get("at", state.now))
    state.calibration.remember(memory.get("estimates", {}))
    state.run_times.remember(memory.get("runs", []))


def _pause_changed(state: State, event: events.PauseChanged) -> None:
    starts, stops = state.brakes.paused_starts, state.brakes.paused_stops
    (starts.add if event.admission else starts.discard)(event.team)
    (stops.add if event.preemption else stops.discard)(event.team)
    state.pending.claims.update(state.claims)
    state.pending.nodes = True


def _submitted(state: State, event: events.JobSubmitted) -> None:
    if event.job.id not in state.jobs:
        waiting.submit(state, event.job, event.past, event.ended, event.accepted)


def _adopted(state: State, event: events.JobAdopted) -> None:
    spec, known = event.job, state.jobs.get(event.job.id)
    stop = known.run.stop if known and known.run else None
    if known:
        waiting.leave(state, known)
        if known.run:
            if known.run.notice and not stop:
                state.out.append(Withdraw(spec.id, NotNeeded(known.run.notice.claim.job.id)))
            runs.deallocate(state, known, known.run)
    state.hooks.meet_job(spec)
    shape = shape_of(state, spec, event.placement.gpu_class)
    job = known or waiting.record(state, spec, event.past, [shape])
    state.jobs[spec.id] = job
    state.dependencies.let_in(job)
    job.spec, job.since = spec, min(event.started, state.now)
    job.runs = max(1, job.runs, event.past.runs)
    job.state, job.recovering = JobState.STARTING, False
    found = [nodes.named(state, name) for name in event.placement.nodes]
    run = runs.allocate(state, job, shape, Bindings(found, event.placement.slots))
    run.adopted = True
    if stop or event.stopping:
        runs.stop(state, job, stop or LeftEarly())
    elif event.ready:
        runs.ready(state, job, run, job.since)
    else:
        runs.expect_ready(state, job)


def _cancelled(state: State, event: events.JobCancelled) -> None:
    if job := state.jobs.get(event.job):
        if job.run:
            runs.stop(state, job, Cancelled(event.by))
        else:
            waiting.end(state, job, JobState.CANCELLED, Cancelled(event.by))


def _on_run(action: Callable[[State, Job, Run, Any], None]) -> Callable[[State, Any], None]:
    def handler(state: State, event: Any) -> None:
        job = state.jobs.get(event.job)
        if job and job.run:
            action(state, job, job.run, event)

    return handler


def _ready(state: State, job: Job, run: Run, event: events.PodsReady) -> None:
    if job.state is JobState.STARTING:
        runs.ready(state, job, run, state.now)


def _moved(state: State, job: Job, run: Run, event: events.PodsMoved) -> None:
    for name in event.nodes:
        nodes.named(state, name)
    runs.relocate(state, job, run, event.nodes)
    if job.added:
        state.hooks.job_changed(job)


HANDLERS: dict[type[events.Event], Callable[[State, Any], object]] = {
    events.PolicyChanged: _policy_changed,
    events.Remembered: _remembered,
    events.PauseChanged: _pause_changed,
    events.NodeUpdated: lambda state, event: nodes.update(state, event.node),
    events.NodeRemoved: lambda state, event: nodes.remove(state, event.node),
    events.OutsideUseChanged: lambda state, e: nodes.set_outside_use(state, e.node, e.use),
    events.JobSubmitted: _submitted,
    events.JobEdited: edits.edited,
    events.JobAdopted: _adopted,
    events.JobCancelled: _cancelled,
    events.JobRequeued: _on_run(lambda s, job, _, e: runs.stop(s, job, SentBack(e.by))),
    events.PodsReady: _on_run(_ready),
    events.PodsMoved: _on_run(_moved),
    events.PodsGone: _on_run(runs.gone),
    events.StartFailed: _on_run(lambda s, job, _, e: runs.stop(s, job, StartRefused(e.detail))),
    events.CheckpointSaved: _on_run(lambda s, job, run, e: runs.checkpointed(s, job, run, e.ready)),
}
