"""What it costs to stop or move a job, and to keep a claimant waiting, in lost GPU-seconds."""

from functools import cached_property

from muster.core import quota, tuning
from muster.core.placement.counters import room_for
from muster.core.preemption.rights import Rights
from muster.core.state import Bucket, Job, Need, Run, State


class Costs:
    def __init__(self, state: State, bucket: Bucket, rights: Rights) -> None:
        self._state, self._bucket, self._rights = state, bucket, rights
        self._elsewhere: dict[Need, int] = {}  # Where such a pod could move to.
        self._rules = rules = state.policy.preemption
        self.latest = state.now + rules.notice + rights.urgency.patience * rules.patience
        """Until when the claimant would wait for a checkpoint."""
        self.of_waiting = rights.urgency.weight * (bucket.shape.gpus + tuning.PERSON)
        """For each second."""
        if bucket.shape.pods > 1:
            self.of_waiting *= tuning.GANG_URGENCY
        if rights.urgency.short_first:
            self.of_waiting *= 2 * _brevity(state, bucket.head)

    def of_stop(self, victim: Job) -> float | None:
        run, bucket = victim.run, self._bucket
        if not run or run.notice or run.stuck:
            return None
        if run.stop:
            return 0
        if not self._rights.to_stop(victim, run):
            return None
        if job := victim.adds_to:  # The pods that were added after it go too.
            return run.gpus * (len(job.added) - job.added.index(victim))
        if victim.spec.part_of:
            return max(1, run.gpus)
        spread = len(run.loads) > 1
        wait = tuning.REQUEUE_WAIT[victim.priority] + tuning.REGATHER_WAIT * spread
        wait *= (run.gpus + tuning.VICTIM_PERSON) * _brevity(self._state, victim)
        # A job that was only lent the claimant's reserved room would have waited anyway.
        held = bucket.reservation
        guest = held and victim.since >= held.made and run.loads[0][0].bit & held.nodes
        price = self._loss(victim, run) + (0 if guest and not spread else wait)
        if not (victim.interruptible and victim.spec.restartable):
            return tuning.SHELTERED * (price + run.gpus * tuning.REGATHER_WAIT)
        if run.gpus > bucket.gpus > 0:  # The jobs behind it will use the rest of its room.
            behind = len(bucket.waiting) if spread else self._alike
            price /= min(run.gpus / bucket.gpus, behind or 1)
        return price

    @cached_property
    def _alike(self) -> float:
        """The waiting jobs of its shape. Those of other buckets may not get the room in time."""
        bucket = self._bucket
        others = (b for b in self._state.queue.by_shape.get(bucket.shape, ()) if b is not bucket)
        return len(bucket.waiting) + sum(len(other.waiting) for other in others) / 2

    def of_move(self, victim: Job) -> float | None:
        run = victim.run
        if not run or run.notice or run.stop or run.replacement or not victim.interruptible:
            return None
        if run.account.team in self._state.brakes.paused_starts:
            return None  # It could not start again.
        lead = run.shape.lead
        if lead not in self._elsewhere:
            self._elsewhere[lead] = room_for(self._state.cluster, lead.gpus, lead.allowed)
        if not self._elsewhere[lead] & ~run.loads[0][0].bit or not self._rights.to_move(
            victim, run
        ):
            return None
        return self._loss(victim, run) if quota.would_readmit(victim, run) else None

    def _loss(self, victim: Job, run: Run) -> float:
        """Work lost and time waited, whether it stops at once or at its next checkpoint."""
        now, earliest = self._state.now, self._rights.earliest(victim)
        unsaved, safe = run.outlook(now, earliest)
        loss = run.gpus * unsaved
        if not run.checkpoint_every:
            loss *= tuning.FRAGILE * max(1, (unsaved + victim.lost) / tuning.SUNK)
        elif safe <= self.latest:
            left = 0 if run.reports else run.gpus * run.outlook(now, safe)[0]
            loss = min(loss, left + self.of_waiting * (safe - earliest))
        if (delay := earliest - now - self._rules.notice) > 0:
            loss += self.of_waiting * delay
        return loss + (run.gpus if run.gpus > 1 else 1) * self._rules.restart_cost


def _brevity(state: State, job: Job) -> float:
    """From 1 for a job that is nearly done, towards 0: a wait matters less beside a long run."""
    return tuning.LONG_RUN / (tuning.LONG_RUN + job.likely_left(state.now))
