"""Which buckets a cycle tries.

After a cycle no waiting job can start, so the next one looks only at what has changed: buckets
that are new or due for a search, and shapes that fit a node where room was freed.
"""

from heapq import heapify, heappop, heappush

from muster.core import quota, tuning
from muster.core.backfill import rationing
from muster.core.order import SortKey, sort_key
from muster.core.placement import counters
from muster.core.state import Bucket, State


class Turns:
    """One round of a cycle. What it frees or wakes is left to the next."""

    @classmethod
    def next_round(cls, state: State) -> "Turns | None":
        queue, pending = state.queue, state.pending
        woken = queue.fresh or queue.emptied or pending.released or pending.vacancies
        return cls(state) if woken or state.cluster.freed else None

    def __init__(self, state: State) -> None:
        self._relieved = _wake_buckets(state)
        queue, cluster = state.queue, state.cluster
        self._state, self._changed = state, queue.crowded
        self._fresh, queue.fresh = queue.fresh, {}
        self.freed, cluster.freed = cluster.freed, 0
        self._offered = counters.sharing_a_cap(cluster, self.freed)
        buckets, offered = dict(self._fresh), self._offered
        for shape, same in queue.by_shape.items() if offered else ():
            if cluster.free.at_least(shape.lead.gpus) & offered & shape.lead.allowed or (
                len(shape.needs) > 1 and any(need.allowed & offered for need in shape.needs)
            ):
                buckets.update(same)
        if queue.crowded:
            keys = _recent_keys(state)
            keys.update((b, sort_key(state, b)) for b in buckets if b not in keys)
            self._heap = [(keys[bucket], bucket) for bucket in buckets]
        else:
            self._heap = [(sort_key(state, bucket), bucket) for bucket in buckets]
        heapify(self._heap)

    def next(self) -> Bucket | None:
        bucket = self._first()
        if bucket and self._relieved.pop(bucket, False) and not quota.refusal(self._state, bucket):
            bucket.searching = True  # Nobody ahead of it has taken the quota that came free.
        return bucket

    def _first(self) -> Bucket | None:
        state, heap = self._state, self._heap
        while heap:
            key, bucket = heappop(heap)
            if not (bucket.waiting or bucket.claimants):
                continue
            if not self._has_other_cause(bucket) and not counters.room_for(
                state.cluster, size := bucket.shape.lead.gpus, self._offered
            ):
                heap[:] = [
                    e for e in heap if e[1].shape.lead.gpus < size or self._has_other_cause(e[1])
                ]
                heapify(heap)
                continue
            if not self._changed:
                return bucket
            later = sort_key(state, bucket)
            if state.queue.crowded:
                state.queue.keys[bucket] = later
            if later <= key or not heap or later <= heap[0][0]:
                return bucket
            heappush(heap, (later, bucket))
        return None

    def _has_other_cause(self, bucket: Bucket) -> bool:
        """Whether it is worth a turn even if its largest pod fits none of the freed room."""
        return bucket in self._fresh or len(bucket.shape.needs) > 1

    def put_off(self) -> None:
        """Leave the buckets that have not had their turn to the next round."""
        queue = self._state.queue
        for _, bucket in self._heap:
            gained = bucket.reservation and bucket.reservation.nodes & self.freed
            if gained or self._relieved.get(bucket):
                bucket.searching = True
            if bucket.waiting or bucket.claimants:
                queue.fresh[bucket] = None

    def again(self, bucket: Bucket) -> None:
        """Its job has started or claimed room, which may have changed everyone's order."""
        self._changed = True
        if bucket.waiting or bucket.claimants:
            heappush(self._heap, (sort_key(self._state, bucket), bucket))


def _recent_keys(state: State) -> dict[Bucket, SortKey]:
    """In a crowded queue, a bucket's place is worked out anew only now and then.

    That is also done when its team gives GPUs back, which moves it up, and before its turn.
    """
    queue = state.queue
    stamp = state.now // tuning.ORDER_LASTS, queue.version, state.ledger.decay.epoch
    if stamp != queue.keys_stamp:
        queue.keys, queue.keys_stamp = {}, stamp
    return queue.keys


def _wake_buckets(state: State) -> dict[Bucket, bool]:
    """Find the buckets that quota or a reservation, now released, may have been holding back.

    Return the entries of `over_quota` that no longer hold.
    """
    queue = state.queue
    while queue.emptied:
        rationing.drop(state, queue.emptied.pop())
    if state.pending.released and queue.held_back:
        queue.fresh.update((bucket, None) for bucket in queue.held_back if bucket.waiting)
        queue.held_back.clear()
    for pool in state.pending.vacancies:
        if wanting := [b for b in pool.buckets() if not b.reservation and rationing.wants(b)]:
            first = min(wanting, key=lambda bucket: sort_key(state, bucket))
            if rationing.has_budget(first) and first.searched < state.now:
                queue.search(first)
    state.pending.vacancies.clear()
    released = state.ledger.affected_by(state.pending.released)
    for account in released:
        for bucket in account.buckets:
            queue.keys.pop(bucket, None)
            behind = bucket.waiting and not bucket.entitled
            if behind and account.entitles(bucket.gpus, bucket.interruptible):
                queue.search(bucket)
    relieved = {}
    for pool in {account.pool: None for account in released}:
        for bucket in [bucket for bucket in pool.over_quota if not quota.refusal(state, bucket)]:
            relieved[bucket], queue.fresh[bucket] = pool.over_quota.pop(bucket), None
    state.pending.released.clear()
    return relieved
