"""Between the events and the cycle."""

import math

from muster.core.api.model import Priority
from muster.core.handlers import hours
from muster.core.jobs import waiting
from muster.core.placement.shapes import current
from muster.core.preemption import claims
from muster.core.state import Bucket, State


def catch_up(state: State) -> None:
    """Before a decision, see to all that the events and the clock have left pending."""
    pending = state.pending
    state.survey()
    if pending.review <= state.now:
        pending.review = math.inf
        moments = [*state.hooks.review()]
        if pending.filters_expire <= state.now:
            state.filters_changed()
        later = (when for when in (*moments, pending.filters_expire) if when > state.now)
        state.review_by(min(later))
    state.hooks.before_cycle()
    if pending.nodes or pending.validation:
        hours.follow(state)
        queue = state.queue
        for job in list(state.jobs.values() if pending.validation else queue.impossible):
            if job in queue.impossible or (job.buckets and not job.claim):
                waiting.rejoin(state, job)
        for bucket in queue:
            current(state, bucket.shape)
            # In a large cluster some node is always changing, and most can wait for their search.
            if not queue.crowded or bucket.reservation or _is_pressing(bucket):
                queue.search(bucket)
            else:
                queue.fresh[bucket] = None
        pending.nodes = pending.validation = False
        queue.version += 1
    if pending.claims:
        claims.settle(state)
    state.timers.fire(state.now)
    if pending.claims:
        claims.settle(state)


def _is_pressing(bucket: Bucket) -> bool:
    urgent = bucket.priority >= Priority.HIGH or bucket.exempt or bucket.shape.spec.expedited
    return urgent or bucket.account.entitles(bucket.gpus, bucket.interruptible)
