"""When each waiting job is likely to start.

The queue is played forward in order, counting GPUs, with every job taking its likely time. That
leaves out arrivals, shapes and stops; `Calibration` corrects for them from experience.

A long queue takes long, so the playing is done in steps, between which the state may change. So
nothing here iterates over the state's own collections across a `yield`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from heapq import heapify, heappop, heappush
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import astuple

from muster.core import quota, tuning
from muster.core.api.model import Seconds
from muster.core.api.views import Estimate, Forecast, Rank
from muster.core.backfill.reservations import when_quota_frees
from muster.core.order import SortKey, sort_key
from muster.core.state import Account, Bucket, Job, Pool, State
from muster.core.state.ledger import caps_of
from muster.core.state.records import Cap, Entry

NAMED_AHEAD = 5
JOBS_IN_A_STEP = 20


class Line(NamedTuple):
    """A bucket as it stood at one moment."""

    key: SortKey
    bucket: Bucket
    waiting: list[Entry]
    barred: bool
    not_before: Seconds


class Supply:
    """GPUs that are free now, and when more will be."""

    def __init__(self, now: Seconds, size: float, ends: list[tuple[Seconds, float]]) -> None:
        self.size, self._at, self._ends = size, now, ends
        self._free = size - sum(gpus for _, gpus in ends)
        heapify(ends)

    def when(self, gpus: float) -> Seconds:
        while self._free < gpus and self._ends:
            end, freed = heappop(self._ends)
            self._at, self._free = max(self._at, end), self._free + freed
        return self._at

    def take(self, gpus: float, until: Seconds) -> None:
        self._free -= gpus
        heappush(self._ends, (until, gpus))


def estimates(state: State, forecast: Forecast, only: Job | None = None) -> dict[Job, Estimate]:
    """A job that is paused, impossible or larger than what it may use now has no estimate."""
    now, found = state.now, {}
    soonest = cache(partial(_next_chance, state, forecast))
    for job in [only] if only else state.jobs.values():
        start = forecast.starts.get(job.id)
        if start is not None and not job.run and (not job.gate or job.gate.foreseeable):
            found[job] = estimate = state.calibration.estimate(job, now, max(0, start - now))
            if estimate.likely < now + 1 and job.buckets:
                # It would have started if it could, so counting GPUs has missed what it waits for.
                _, earliest, latest = astuple(found.pop(job))
                if (chance := min(map(soonest, job.buckets))) < math.inf:
                    found[job] = Estimate(chance, earliest, max(latest, chance))
        if claim := job.claim:
            due = max(now, claim.due)
            found[job] = Estimate(due, due if claim.committed else now, due + tuning.START_SLACK)
    return state.hooks.revise(only, found)


def forecast_now(state: State, until: Job | None = None) -> Forecast:
    for _ in play(state, forecast := Forecast(state.now), until):
        pass
    return forecast


def play(state: State, forecast: Forecast, until: Job | None = None) -> Iterator[None]:
    """Fill in a forecast, or as much of it as concerns `until`.

    That job's buckets are read at once, so it need be in the queue only during this call.
    """
    own = [_line(state, bucket) for bucket in until.buckets] if until else []

    def steps() -> Iterator[None]:
        for pool in [line.bucket.account.pool for line in own] or [*state.ledger.pools.values()]:
            lines = [line for line in own if line.bucket.account.pool is pool]
            read = {line.bucket.key for line in lines}
            for bucket in pool.buckets():
                if (bucket.waiting or bucket.claimants) and bucket.key not in read:
                    lines.append(_line(state, bucket))
                    yield
            lines.sort(key=attrgetter("key"))
            ranks = forecast.ranks[pool.gpu_class] = {}
            for key, bucket, waiting, *_ in lines:
                first = tuple(entry[2].id for entry in waiting[:NAMED_AHEAD])
                ranks[bucket.number] = Rank(key, len(waiting), first)
                yield
            yield from _play(state, forecast, pool, lines, until)
        if not own:
            yield from _follow_others(state, forecast)

    return steps()


def _line(state: State, bucket: Bucket) -> Line:
    barred = not bucket.waiting or bool(quota.barred(state, bucket))
    key = sort_key(state, bucket)
    frees = 0 if barred or bucket.interruptible else _pool_frees(state, bucket)
    return Line(key, bucket, bucket.waiting.copy(), barred, frees)


def _pool_frees(state: State, bucket: Bucket) -> Seconds:
    """Counting GPUs leaves out that the shared pool may be full, and stay so for longer."""
    full = bucket.gpus and not bucket.exempt and quota.pool_shortfall(bucket) > 0
    return (full and when_quota_frees(state, bucket)) or 0


def _next_chance(state: State, forecast: Forecast, bucket: Bucket) -> Seconds:
    """When the quota or the room that it lacks is first likely to come free."""
    now, pool = state.now, bucket.account.pool
    if quota.refusal(state, bucket):
        frees = when_quota_frees(state, bucket) or 0
        if frees > now:
            return frees
    return max(now + tuning.START_SLACK, forecast.first_ends.get(pool.gpu_class, math.inf))


def _play(
    state: State, forecast: Forecast, pool: Pool, lines: Sequence[Line], until: Job | None
) -> Iterator[None]:
    if not lines:
        return
    now, ledger, starts = forecast.made, state.ledger, forecast.starts
    ends: dict[Account, list[tuple[Seconds, float]]] = {a: [] for a in pool.accounts.values()}
    for account, own in ends.items():
        for running, run in account.jobs():
            own.append((now + running.likely_left(now), run.gpus))
            if len(own) % JOBS_IN_A_STEP == 1:
                yield
    all_ends = [end for own in ends.values() for end in own]
    forecast.first_ends[pool.gpu_class] = min(all_ends, default=(math.inf,))[0]
    supply = Supply(now, pool.installed - pool.down, all_ends)
    under_ceiling = {a: Supply(now, a.ceiling, own) for a, own in ends.items()}
    under_cap: dict[Cap, Supply] = {}
    # Each team's jobs of one precedence keep their order; teams take turns as their use grows.
    queues: dict[tuple[int, Account], list[Line]] = {}
    scores: dict[Account, float] = {}
    for line in lines:
        if not line.barred and (account := line.bucket.account) in ends:
            queues.setdefault((line.key[0], account), []).append(line)
            scores.setdefault(account, line.key[1])
    played = 0
    for _, equals in groupby(queues.items(), key=lambda item: item[0][0]):
        heap = [(scores[a], n, a, _jobs_of(own)) for n, ((_, a), own) in enumerate(equals)]
        heapify(heap)
        while heap:
            score, number, account, jobs = heappop(heap)
            if turn := next(jobs, None):
                job, gpus, not_before = turn
                bounds = [supply, under_ceiling[account]]
                for cap in caps_of(account, job.spec) if account.limited else ():
                    if cap not in under_cap:
                        held = [(now + j.likely_left(now), n) for j, n in cap.jobs.items()]
                        under_cap[cap] = Supply(now, cap.most, held)
                    if not cap.hours or cap.hours.covers(pool.time_of_week):
                        bounds.append(under_cap[cap])
                if all(gpus <= bound.size for bound in bounds):
                    start, length = max(bound.when(gpus) for bound in bounds), job.likely_left(now)
                    for bound in bounds:
                        bound.take(gpus, start + length)
                    scores[account] = score + ledger.decay.score_of(gpus * length) / account.weight
                    starts[job.id] = min(max(start, not_before), starts.get(job.id, math.inf))
                if job is until:
                    return
                heappush(heap, (scores[account], number, account, jobs))
                if (played := played + 1) % JOBS_IN_A_STEP == 0:
                    yield


def _jobs_of(lines: list[Line]) -> Iterator[tuple[Job, float, Seconds]]:
    return ((job, ln.bucket.gpus, ln.not_before) for ln in lines for _, _, job in ln.waiting)


def _follow_others(state: State, forecast: Forecast) -> Iterator[None]:
    """Jobs in no bucket start after those that they wait for, which were submitted before them."""
    now, starts = forecast.made, forecast.starts

    def end(job: Job) -> Seconds:
        return starts.get(job.id, now) + job.likely_left(now)

    arrays: dict[str, list[Seconds]] = {}
    unknown: set[str] = set()  # And those that wait for one of them.
    for number, job in enumerate([*state.jobs.values()]):
        if number % JOBS_IN_A_STEP == 0:
            yield
        behind = unknown and unknown.intersection(state.dependencies.awaited(job))
        if behind or (job.gate and not job.gate.foreseeable):
            unknown.add(job.id)
            continue
        places = arrays.setdefault(job.spec.array, []) if job.spec.array_limit else None
        if job.gate and job not in state.queue.impossible:
            awaited = [state.jobs[other] for other in state.dependencies.awaited(job)]
            start = max(map(end, awaited), default=now)
            if places and len(places) >= job.spec.array_limit:
                start = max(start, heappop(places))
            if job.timer and job.timer[2]:
                start = max(start, job.timer[0])
            starts[job.id] = start
        if places is not None:
            heappush(places, end(job))
