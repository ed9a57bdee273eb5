"""Waiting jobs, in buckets of jobs that are alike."""

from bisect import insort
from collections.abc import Iterator
from typing import Any

from muster.core import tuning
from muster.core.state.journal import UndoLog
from muster.core.state.ledger import Ledger
from muster.core.state.records import Bucket, Claim, Job
from muster.core.state.shape import Shape
from muster.core.state.timers import cancel


class Queue:
    def __init__(self, ledger: Ledger, journal: UndoLog) -> None:
        self._ledger, self._journal = ledger, journal
        self._buckets: dict[tuple[Any, ...], Bucket] = {}
        self._made = 0
        self.by_shape: dict[Shape, dict[Bucket, None]] = {}
        self.fresh: dict[Bucket, None] = {}  # Buckets to try whether or not any room was freed.
        self.held_back: dict[Bucket, None] = {}  # Refused a permit: try again when a job leaves.
        self.emptied: list[Bucket] = []  # Buckets that closed while they had a reservation.
        self.impossible: dict[Job, None] = {}  # Accepted, but a change has since ruled them out.
        self.short_first = True  # Reference strategies keep each bucket in order of submission.
        self.submissions = self.cycles = self.reservations_made = 0
        self.version = 0  # Counts the times that every bucket had to search afresh.
        self.keys: dict[Bucket, Any] = {}  # Their recent places in the order, while it is crowded.
        self.keys_stamp: object = None

    @property
    def crowded(self) -> bool:
        """Whether there are too many buckets to look at all of them for each event."""
        return len(self._buckets) > tuning.MANY_BUCKETS

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets.values())

    def bucket_for(self, job: Job, shape: Shape) -> Bucket:
        """The bucket that a job would join, which is not opened by asking."""
        spec = job.spec
        alike = (job.priority, job.interruptible, job.recovering, spec.workload)
        account = self._ledger.account_for(spec, shape.gpu_class)
        key = (shape, account, spec.user, *alike)
        if bucket := self._buckets.get(key):
            return bucket
        user = self._ledger.user(account, spec.user)
        self._made += 1
        gpus = 0 if job.parent else shape.gpus
        return Bucket(key, self._made, shape, account, user, gpus, *alike)

    def add(self, job: Job) -> None:
        if self._journal.trials:
            self._journal.keep(self, "fresh")
            self.fresh = {}
        for shape in job.shapes:
            bucket = self.bucket_for(job, shape)
            if self._journal.trials:
                self._journal.keep(bucket, "searching", "latest_positions")
                bucket.latest_positions = dict(bucket.latest_positions)
            if not bucket.waiting:
                if not bucket.claimants:
                    insort(bucket.account.waiting_sizes, bucket.gpus)
                self._buckets[bucket.key] = bucket
                self.by_shape.setdefault(shape, {})[bucket] = None
                bucket.account.buckets[bucket] = None
                self.search(bucket)
            bucket.add(job)
            job.buckets.append(bucket)
            if bucket.by_bound and bucket.by_bound[0][2] is job:
                self.fresh[bucket] = None
        self._journal.on_undo(self.remove, job)

    def remove(self, job: Job) -> None:
        for bucket in job.buckets:
            bucket.remove(job)
            if not bucket.waiting and not bucket.claimants:
                self._close(bucket)
        job.buckets = []

    def _close(self, bucket: Bucket) -> None:
        same_shape = self.by_shape[bucket.shape]
        del self._buckets[bucket.key], same_shape[bucket], bucket.account.buckets[bucket]
        bucket.account.waiting_sizes.remove(bucket.gpus)
        if not same_shape:
            del self.by_shape[bucket.shape]
        bucket.account.pool.over_quota.pop(bucket, None)
        self.fresh.pop(bucket, None)
        cancel(bucket.timer)
        if bucket.reservation:
            self.emptied.append(bucket)

    def set_claim(self, job: Job, claim: Claim | None) -> None:
        """A job that has a claim steps aside, so that the one behind it is tried."""
        job.claim = claim
        for bucket in job.buckets:
            bucket.remove(job)
            if claim:
                bucket.claimants[job] = None
            else:
                bucket.add(job)
                self.search(bucket)

    def search(self, bucket: Bucket) -> None:
        bucket.searching = True
        self.fresh[bucket] = None
