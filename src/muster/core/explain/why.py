"""Say what a job waits for, who is ahead of it, and what its owner could change."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice, takewhile

from msgspec.structs import replace

from muster.core import quota, tuning
from muster.core.api.model import JobSpec, Past, Priority
from muster.core.api.reasons import Reason
from muster.core.api.reasons.runs import PolicyLimit
from muster.core.api.reasons.waits import AfterOthers, MakingRoom, NextInLine, NoRoom, WouldStop
from muster.core.api.reasons.words import count, gpus, some, span
from muster.core.api.views import Estimate, Explanation, Forecast
from muster.core.explain.estimates import NAMED_AHEAD, estimates, forecast_now
from muster.core.explain.obstacles import obstacle
from muster.core.jobs import runs, validation, waiting
from muster.core.order import sort_key
from muster.core.placement.fit import place
from muster.core.preemption import claims
from muster.core.preemption.planner import Planner, unsaved_work
from muster.core.preemption.rights import Rights
from muster.core.state import Bucket, Job, State

Known = dict[Bucket, Reason]


def reason(state: State, job: Job, known: Known | None = None) -> Reason:
    """`known` saves working out a bucket's reason again for each of its jobs."""
    if run := job.run:
        return run.stop or (run.warned and run.warned.reason) or runs.admitted(job, run)
    if job.gate:
        awaited = state.dependencies.awaited(job)
        return AfterOthers(awaited) if awaited and job.gate.foreseeable else job.gate
    if claim := job.claim:
        return MakingRoom(tuple(n.victim.id for n in claim.notices), max(0, claim.due - state.now))
    if special := state.hooks.reason(job):
        return special
    bucket, known = job.buckets[0], {} if known is None else known
    if bucket not in known:
        known[bucket] = obstacle(state, bucket)
    return known[bucket]


def explain(state: State, job: Job, forecast: Forecast | None = None) -> Explanation:
    notes = [*_lost_pods(state, job), *_holding_off(state, job), *_checkpoints(state, job)]
    shape = job.run.shape if job.run else job.shapes[0]
    limit = state.ledger.limits.time_limit(job.spec, shape.gpu_class)
    if limit and limit != job.spec.time_limit:
        notes.append(PolicyLimit(limit).sentence())
    if job in state.queue.impossible:
        notes.append("A change since it was accepted rules it out. It waits until that is undone.")
    notes += [*state.hooks.notes(job)][::-1]
    return replace(_explain(state, job, forecast), notes=tuple(notes))


def _lost_pods(state: State, job: Job) -> Iterator[str]:
    if job.run and (replacement := job.run.replacement):
        lost = count(len(job.run.lost_ranks), "lost pod")
        yield f"It waits to replace {lost}: {reason(state, replacement).sentence()}"


def _checkpoints(state: State, job: Job) -> Iterator[str]:
    if job.run and (last := job.run.checkpointed) is not None:
        every = (
            f", and does so about every {span(job.reported_every)}" if job.reported_every else ""
        )
        yield f"It saved a checkpoint {span(state.now - last)} ago{every}."


def _holding_off(state: State, job: Job) -> Iterator[str]:
    for claimant, victims, until in (b.deferred for b in job.buckets if b.deferred):
        if claimant is job and not job.claim and until > state.now and all(v.run for v in victims):
            ids = [victim.id for victim in victims]
            unsaved = unsaved_work(victims, state.now) / 3600
            cost = f"lose {unsaved:,.0f} GPU-hours of work" if unsaved >= 1 else "have to wait"
            yield (
                f"It may stop {'job' if len(ids) == 1 else 'jobs'} {some(ids)}, which would {cost}"
                f", so it looks for other room for another {span(until - state.now)}."
            )


def _explain(state: State, job: Job, forecast: Forecast | None) -> Explanation:
    why = reason(state, job)
    advice = [tip] if (tip := why.advice()) else []
    advice += state.hooks.advice(job)
    if job.run:
        return Explanation(why, advice=tuple(advice))
    forecast = forecast or forecast_now(state, until=job)
    estimate = estimates(state, forecast, job).get(job)
    if not job.buckets or job.claim:
        return Explanation(why, estimate=estimate, advice=tuple(advice))
    bucket = job.buckets[0]
    if isinstance(why, NoRoom):
        advice += _ways_to_fit(state, job, bucket, why)
    return Explanation(why, False, estimate, *_ahead(state, job, forecast), tuple(advice))


def _ahead(state: State, job: Job, forecast: Forecast) -> tuple[int, tuple[str, ...]]:
    """How many jobs come before it, and the first of them."""
    bucket = job.buckets[0]
    ranks = forecast.ranks.get(bucket.account.pool.gpu_class, {})
    mine = ranks[bucket.number].key if bucket.number in ranks else sort_key(state, bucket)
    others = [*takewhile(lambda rank: rank.key < mine, ranks.values())]
    alike = bisect_left(bucket.waiting, (job.position, job.order))
    first = chain(
        (other for rank in others for other in rank.first if _waits(state.jobs.get(other))),
        (entry[2].id for entry in islice(bucket.waiting, alike)),
    )
    return sum(rank.jobs for rank in others) + alike, tuple(islice(first, NAMED_AHEAD))


def _waits(job: Job | None) -> bool:
    return bool(job and (not job.run or job.run.replacement))


def _ways_to_fit(state: State, job: Job, bucket: Bucket, why: NoRoom) -> list[str]:
    """Each of these is checked against the cluster as it is now."""
    cluster, spec, account = state.cluster, job.spec, bucket.account
    tips = []
    if why.pods == 1 and 0 < why.most_on_a_node < why.wanted:
        tips.append(f"A job of {gpus(why.most_on_a_node, why.gpu_class)} would fit the free room.")
    if spec.within and why.pods > 1:
        loose = validation.validate(state, replace(spec, within=""))
        if isinstance(loose, list) and place(cluster, loose[0], cluster.owned):
            tips.append(f"It would fit now if it did not have to stay within one {spec.within}.")
    others = tuple(name for name in sorted(cluster.classes) if name not in spec.classes)
    if spec.classes and others and bucket.gpus:
        shapes = validation.validate(state, replace(spec, classes=others))
        for shape in shapes if isinstance(shapes, list) else []:
            if place(cluster, shape, cluster.owned):
                tips.append(f"There is room for it now on class {shape.gpu_class}.")
    staying = account.staying_total if bucket.interruptible else account.staying_protected
    if 0 < (left := account.guarantee - staying) < bucket.gpus:
        tips.append(f"With at most {gpus(left, why.gpu_class)} it would fit the team's guarantee.")
    if not spec.time_limit and state.cluster.reserved and not bucket.reservation:
        tips.append("Give it a time limit: short jobs can use room that is set aside for others.")
    team = state.policy.teams.get(spec.team)
    if team and job.priority < min(team.max_priority, Priority.HIGH):
        tips.append("If it is urgent, a higher priority puts it ahead and lets it stop lower work.")
    return tips


def _by_stopping(state: State, job: Job, bucket: Bucket) -> Explanation | None:
    if bucket.head is not job or not claims.may_warn(state, bucket) or quota.barred(state, bucket):
        return None
    planner = Planner(state, bucket, Rights(state, bucket))
    if not (plan := planner.plan(state.cluster.available)):
        return None
    if (worthwhile := planner.worthwhile_at(job, plan)) > state.now:
        state.journal.keep(bucket, "deferred")
        bucket.deferred = job, plan.victims, worthwhile
        return None
    due = max(planner.stop_times(plan).values(), default=state.now)
    why = WouldStop(tuple(victim.id for victim in plan.victims), due - state.now)
    return Explanation(why, estimate=Estimate(due, state.now, due + tuning.START_SLACK))


def trial_job(state: State, spec: JobSpec) -> Job | Reason:
    """This puts the job in the queue, so call it inside `what_if`."""
    verdict = validation.validate(state, spec)
    if isinstance(verdict, Reason):
        return verdict
    job = waiting.record(state, replace(spec, array="", array_limit=0), Past(), verdict)
    waiting.join(state, job)
    return job


def preview(state: State, spec: JobSpec, forecast: Forecast | None) -> Explanation:
    if isinstance(job := trial_job(state, spec), Reason):
        return Explanation(job, rejected=True, advice=tuple(filter(None, [job.advice()])))
    for bucket in job.buckets:
        sort_key(state, bucket)
        if isinstance(why := obstacle(state, bucket), NextInLine):
            now, tips = state.now, tuple(state.hooks.advice(job))
            return Explanation(why, estimate=Estimate(now, now, now), advice=tips)
    stops = (_by_stopping(state, job, bucket) for bucket in job.buckets)
    return next(filter(None, stops), None) or explain(state, job, forecast)
