"""A job's way into the queue, out of it, and to its end."""

import math

from muster.core import tuning
from muster.core.api.instructions import End
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Past, Seconds
from muster.core.api.reasons import Reason
from muster.core.api.reasons.rejections import DependencyFailed
from muster.core.jobs import validation
from muster.core.order import position_of
from muster.core.placement.shapes import classes_for, shape_of
from muster.core.state import Job, Shape, State
from muster.core.state.timers import cancel


def record(state: State, spec: JobSpec, past: Past, shapes: list[Shape]) -> Job:
    state.journal.keep(state.queue, "submissions")
    state.queue.submissions += 1
    interruptible = validation.interruptible(state, spec)
    # A first wait counts from submission, so that a restart of the server costs no seniority.
    since = state.now if past.runs or past.waited else min(spec.submitted, state.now)
    job = Job(spec, spec.id, state.queue.submissions, spec.priority, interruptible, since, shapes)
    job.runs, job.failures = past.runs, past.failures
    job.waited, job.saved = past.waited, past.saved
    job.histories = state.run_times.like(spec, shapes[0].gpus if shapes else 0)
    return job


def submit(
    state: State, spec: JobSpec, past: Past, ended: dict[str, JobState], accepted: bool = False
) -> None:
    verdict = validation.validate(state, spec)
    if ruled_out := accepted and isinstance(verdict, Reason):
        verdict = [shape_of(state, spec, next(iter(classes_for(state, spec)), ""))]
    awaited, outcome = [], JobState.REJECTED
    for place, other in enumerate((*spec.after_ok, *spec.after_any)):
        if other in state.jobs:
            awaited.append(other)
        elif other not in ended:
            verdict = DependencyFailed(other, "")
        elif place < len(spec.after_ok) and ended[other] is not JobState.SUCCEEDED:
            # It ends as it would have if the other had failed a moment later.
            verdict, outcome = DependencyFailed(other, ended[other]), JobState.CANCELLED
    if isinstance(verdict, Reason):
        state.out.append(End(spec.id, verdict, outcome))
        return
    job = state.jobs[spec.id] = record(state, spec, past, verdict)
    if awaited:
        state.dependencies.follow(job, awaited)
    (rejoin if ruled_out else join)(state, job)


def join(state: State, job: Job) -> None:
    """Put a valid job in its buckets, unless something keeps it out of the queue."""
    job.gate = state.hooks.pre_enqueue(job, state.dependencies.obstacle(job))
    if not job.gate:
        job.position, job.bound = position_of(state, job), _bound(state, job)
        state.queue.add(job)
    if state.jobs.get(job.id) is job:
        state.hooks.job_changed(job)


def _bound(state: State, job: Job) -> Seconds:
    left = job.time_left(state.now, tuning.BACKFILL_QUANTILE)
    resuming = state.policy.preemption.restart_cost if job.runs else 0
    return math.inf if left is None else left + resuming


def refile(state: State, job: Job, position: Seconds) -> None:
    """Put an edited job at this position in the buckets that it is in."""
    buckets = [] if job.claim else job.buckets
    for bucket in buckets:
        bucket.remove(job)
    job.position, job.bound = position, _bound(state, job)
    for bucket in buckets:
        bucket.add(job)
        state.queue.search(bucket)
    state.hooks.job_changed(job)


def rejoin(state: State, job: Job) -> None:
    """Validate a job afresh. One that a change has ruled out keeps waiting, for the change back."""
    leave(state, job)
    verdict = validation.validate(state, job.spec)
    if isinstance(verdict, Reason):
        job.gate = verdict
        state.queue.impossible[job] = None
    else:
        job.shapes, job.priority = verdict, job.spec.priority
        job.interruptible = validation.interruptible(state, job.spec)
        join(state, job)


def leave(state: State, job: Job) -> None:
    if job.claim:
        state.pending.claims[job.claim] = None
        job.claim = None
    if job.buckets:
        state.queue.remove(job)
    elif job.gate:
        job.gate = None
        state.queue.impossible.pop(job, None)
    cancel(job.timer)


def end(state: State, first: Job, outcome: JobState, why: Reason) -> None:
    """End a job that holds nothing, and the chain of jobs that needed it to succeed."""
    ending = [(first, outcome, why)]
    while ending:
        job, outcome, why = ending.pop()
        if job.state.ended:
            continue
        leave(state, job)
        job.become(outcome)
        del state.jobs[job.id]
        state.hooks.job_changed(job)
        state.out.append(End(job.id, why, outcome))
        for other in state.dependencies.ended(job):
            if other.run:
                continue  # It was found running before its turn.
            if outcome is not JobState.SUCCEEDED and job.id in other.spec.after_ok:
                ending.append((other, JobState.CANCELLED, DependencyFailed(job.id, outcome)))
            elif other.state is JobState.QUEUED and not state.dependencies.awaits(other):
                other.waited, other.since = 0, state.now  # Its wait for GPUs starts here.
                rejoin(state, other)
