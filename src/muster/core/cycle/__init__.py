"""One pass over the queue: each bucket that might now get somewhere has its turn, in order."""

from muster.core import tuning
from muster.core.backfill import rationing, reservations
from muster.core.cycle import claiming, starting
from muster.core.cycle.turns import Turns
from muster.core.preemption.rights import AT_ONCE, Rights
from muster.core.state import Bucket, State


def run_cycle(state: State) -> None:
    """A long pass is cut short, so that the driver gets a word in. The next call resumes it."""
    cluster, pending = state.cluster, state.pending
    state.queue.cycles += not pending.unfinished
    pending.unfinished, budget = False, cluster.searched + tuning.DECISION_EFFORT
    while turns := Turns.next_round(state):
        while bucket := turns.next():
            if _schedule(state, bucket, turns.freed):
                turns.again(bucket)
            budget -= tuning.TURN_EFFORT
            if cluster.searched > budget:
                turns.put_off()
                pending.unfinished = True
                return


def _schedule(state: State, bucket: Bucket, freed: int) -> bool:
    """Do what can be done for a bucket's next job, and say whether the job after it is now up."""
    if not bucket.waiting:
        return starting.start_claimant(state, bucket)
    # 1. Start it on free room, if quota allows, or else backfill with a shorter job.
    if starting.start(state, bucket, intrude=not bucket.searching):
        return True
    if not (bucket.searching or reservations.has_gained(state, bucket, freed)):
        return False
    if starting.start_on_another_class(state, bucket):
        return True
    # 2. Take room that is reserved for lesser jobs, or preempt. Work with a right to room would
    # rather stop others than scatter what a large job has gathered.
    rights = Rights(state, bucket)
    may_intrude = bucket.searching and bool(state.cluster.reserved)
    intrudes_first = rights.urgency is AT_ONCE or not rights.urgency.insists
    if may_intrude and intrudes_first and starting.start(state, bucket, intrude=True):
        return True
    if (again := claiming.claim(state, bucket, rights)) is None:
        return True
    if may_intrude and not intrudes_first and starting.start(state, bucket, intrude=True):
        return True
    # 3. Reserve room as it comes free, and search again later.
    again = state.hooks.next_search(bucket, rationing.note_outbid(state, bucket, again))
    reservations.reserve(state, bucket, rights)
    state.search_at(bucket, again)
    return False
