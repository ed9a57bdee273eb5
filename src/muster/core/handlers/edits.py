"""A change to what a job asks for: whether it is allowed, and what it does to the job's place."""

import math

from msgspec.structs import replace

from muster.core.api.events import JobEdited
from muster.core.api.instructions import Report
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Seconds
from muster.core.api.reasons import Reason
from muster.core.api.reasons.runs import Edited, NodesPromised, PassedAnother, RanLonger
from muster.core.api.views import EditVerdict
from muster.core.jobs import runs, validation, waiting
from muster.core.placement.shapes import shape_of
from muster.core.state import Job, Run, Shape, State


def preview(state: State, job: Job, spec: JobSpec) -> EditVerdict:
    run = job.run
    if run and run.shape.gpu_class in state.empty.classes:
        verdict = validation.validate(state, replace(spec, classes=(run.shape.gpu_class,)))
    else:
        verdict = validation.validate(state, spec)
    if isinstance(verdict, Reason):
        return EditVerdict(verdict)
    if not run:
        return EditVerdict(keeps_place=not _would_jump(job, spec, verdict))
    worked = state.now - run.working_from
    if spec.time_limit != job.spec.time_limit and (spec.time_limit or math.inf) <= worked:
        return EditVerdict(RanLonger(worked))
    return EditVerdict(_overstays(state, job, run, spec))


def edited(state: State, event: JobEdited) -> None:
    job = state.jobs.get(event.job.id)
    if job and job.spec != event.job:
        if job.run:
            _edit_running(state, job, job.run, event.job)
        else:
            _edit_waiting(state, job, event.job)


def _edit_waiting(state: State, job: Job, spec: JobSpec) -> None:
    verdict, before = validation.validate(state, spec), job.spec
    if isinstance(verdict, Reason):
        job.spec = spec
        if isinstance(validation.validate(state, before), Reason):  # The edit is not to blame.
            waiting.rejoin(state, job)
        else:
            waiting.end(state, job, JobState.REJECTED, verdict)
        return
    deferred = before.held or (before.begin or 0) > state.now
    released = deferred and (spec.held, spec.begin) != (before.held, before.begin)
    if released or _would_jump(job, spec, verdict):
        waiting.leave(state, job)
        state.queue.submissions += 1
        job.since, job.order, place = state.now, state.queue.submissions, None
    else:
        place = job.position if job.buckets and spec.deadline == before.deadline else None
    job.spec, job.priority = spec, spec.priority
    job.interruptible = validation.interruptible(state, spec)
    job.histories = state.run_times.like(spec, verdict[0].gpus if verdict else 0)
    # While it stays in its buckets, it keeps the room that has been claimed or reserved for it.
    stays = place is not None and job.buckets == [state.queue.bucket_for(job, s) for s in verdict]
    if not stays or state.hooks.pre_enqueue(job, state.dependencies.obstacle(job)):
        waiting.rejoin(state, job)
    if place is not None and job.buckets:
        waiting.refile(state, job, place)


def _would_jump(job: Job, spec: JobSpec, shapes: list[Shape]) -> bool:
    """Whether it would carry the seniority of a modest request to the head of a larger one."""
    had = {shape.gpu_class: shape.gpus for shape in job.shapes}
    larger = any(shape.gpus > had.get(shape.gpu_class, 0) for shape in shapes)
    resized = (spec.groups, spec.classes) != (job.spec.groups, job.spec.classes)
    return (larger and resized) or spec.priority > job.spec.priority or spec.team != job.spec.team


def _edit_running(state: State, job: Job, run: Run, spec: JobSpec) -> None:
    """A run keeps the terms that it was admitted on; new ones count from the next start."""
    before = job.spec
    state.hooks.meet_job(spec)
    if (spec.groups, spec.team) != (before.groups, before.team):
        job.spec = spec
        runs.stop(state, job, Edited())
        return
    if refusal := _overstays(state, job, run, spec):
        state.out.append(Report(job.id, refusal))
        spec = replace(spec, time_limit=before.time_limit)
    job.spec = spec
    if spec.time_limit != before.time_limit and job.state is JobState.RUNNING:
        runs.watch_time_limit(state, job, run)
        state.review_by(state.now)  # It may now end before or after a plugin's stop.


def _overstays(state: State, job: Job, run: Run, spec: JobSpec) -> Reason | None:
    """A job that started because it would be done in time must still be."""
    if spec.time_limit == job.spec.time_limit:
        return None
    was, will = (_time_left(state, run, each) for each in (job.spec, spec))
    if will <= was:
        return None
    for reservation in state.reservations():
        holder = reservation.bucket
        lacking = any(n.bit & run.nodes and n.free < gpus for n, gpus, _ in reservation.loads)
        in_the_way = lacking if reservation.nodes else holder.account is run.account
        passed = reservation.made < job.since and job.priority <= holder.priority
        waits = holder.waiting or holder.claimants
        if waits and passed and in_the_way and state.now + will > reservation.due:
            most = max(state.now + was, reservation.due) - run.working_from
            return PassedAnother(holder.head.id, most)
    old, new = (
        shape_of(state, replace(spec, time_limit=t if t < math.inf else None), run.shape.gpu_class)
        for t in (was, will)
    )
    for node in state.cluster.each(run.nodes & old.lead.allowed & ~new.lead.allowed):
        return NodesPromised(node.name, state.hooks.passed_over(state.cluster, new, node) or "")
    return state.hooks.may_stay(job, state.now + will)


def _time_left(state: State, run: Run, spec: JobSpec) -> Seconds:
    limit = state.ledger.limits.time_limit(spec, run.shape.gpu_class) or math.inf
    return max(run.working_from + limit - state.now, 1)
