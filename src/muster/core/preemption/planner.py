"""Plan stops for a claimant: which victims, when, and whether it is worth it yet."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, islice

from muster.core import quota, tuning
from muster.core.api.model import Priority, Seconds
from muster.core.api.reasons.runs import Right
from muster.core.placement.counters import affordable, most_room
from muster.core.placement.fit import place
from muster.core.placement.shapes import current
from muster.core.preemption.costs import Costs
from muster.core.preemption.holds import swap, would_fit
from muster.core.preemption.rights import AT_ONCE, HIGH, Rights
from muster.core.preemption.victims import Candidate, Prices, VictimSearch, spare
from muster.core.state import Bucket, Job, Node, Run, State
from muster.core.state.loads import loads_of, mask


@dataclass(slots=True)
class StopPlan:
    nodes: list[Node]
    victims: list[Job]
    cost: float
    destinations: dict[Job, list[Node]] = field(default_factory=dict)


def unsaved_work(victims: list[Job], now: Seconds) -> float:
    """The GPU-seconds that those of them which never checkpoint would lose."""
    victims = [job for job in victims if not (job.adds_to or job.spec.part_of)]
    fragile = [run for j in victims if (run := j.run) and not (run.checkpoint_every or run.stop)]
    return sum(run.gpus * max(0, now - run.last_checkpoint(now)) for run in fragile)


class Planner:
    def __init__(self, state: State, bucket: Bucket, rights: Rights) -> None:
        self._state, self._bucket, self._rights = state, bucket, rights
        self._rules, self._costs = state.policy.preemption, Costs(state, bucket, rights)
        self.prices = Prices(self._costs.of_stop)

    def plan(self, usable: int) -> StopPlan | None:
        stops, moves = self._stops(usable), self._moves(usable)
        if stops and moves:
            return moves if moves.cost <= tuning.MOVE_PREFERENCE * stops.cost else stops
        return stops or moves

    def worthwhile_at(self, job: Job, plan: StopPlan) -> Seconds:
        """A claimant that need not insist waits until waiting has cost as much as stops would.

        One that may insist holds off only from ruinous losses, and only if other room is in sight.
        The others also need that in sight to hold off from moves, or from lower priorities.
        """
        urgency, now, bucket = self._rights.urgency, self._state.now, self._bucket
        if bucket.priority is Priority.HIGH and all(map(self._is_own_lower, plan.victims)):
            urgency = urgency if urgency.insists else HIGH  # Whatever it is against other teams.
        latest, size = job.since + self._rules.forbearance, max(1, bucket.gpus)
        lost = unsaved_work(plan.victims, now)
        ruinous, most_lost = lost > tuning.RUINOUS * size, 0.0
        if not urgency.insists:
            until = job.since + plan.cost / self._costs.of_waiting - tuning.WAIT_CREDIT
            lower = all(victim.priority < self._rights.among_teams for victim in plan.victims)
            if ruinous or not (lower or plan.destinations):
                return until
        elif ruinous and urgency is not AT_ONCE:
            until = job.since + lost / (HIGH.weight * (size + tuning.PERSON))
            most_lost = lost * tuning.BETTER_WAY
        else:
            return now
        until = min(until, latest)
        return until if until > now and self._way_opens(until, most_lost) else now

    def _way_opens(self, until: Seconds, most_lost: float) -> bool:
        """Whether limits or past run times promise room by then, at no more than that loss."""
        state, cluster = self._state, self._state.cluster

        def loss(job: Job) -> float | None:
            left = job.time_left(state.now, tuning.HOPEFUL_QUANTILE)
            if (job.run and job.run.notice) or (left is not None and state.now + left <= until):
                return 0
            stoppable = most_lost and self.prices[job] is not None
            return unsaved_work([job], state.now) if stoppable else None

        compared = tuning.NODES_COMPARED if most_lost else 1
        indexes = [cluster.free, state.empty.free]
        search = VictimSearch(cluster, Prices(loss), indexes, 0, compared, thorough=False)
        rooms = search.candidates(self._bucket.shape, cluster.available)
        return bool(rooms) and rooms[0].cost <= most_lost

    def _is_own_lower(self, victim: Job) -> bool:
        bucket = self._bucket
        return victim.spec.team == bucket.account.team and victim.priority < bucket.priority

    def _stops(self, usable: int) -> StopPlan | None:
        state, bucket = self._state, self._bucket
        cluster = state.cluster
        forced = self._for_quota()
        if forced is None:
            return None
        prices = self.prices
        if forced:
            prices = Prices(lambda job: None if job in forced else self.prices[job])
        first = bucket.reservation.nodes if bucket.reservation else 0
        with state.what_if():
            swap(cluster, forced)
            indexes = [cluster.free] if bucket.shape.pods > 1 or forced else []
            indexes.append(state.clearable.up_to(Priority.LOW))
            if self._rights.highest > Priority.LOW:
                indexes.append(state.clearable.up_to(self._rights.highest))
            if bucket.priority is Priority.CRITICAL:
                indexes.append(state.empty.free)
            thorough = self._rights.urgency.insists
            search = VictimSearch(cluster, prices, indexes, first, tuning.VICTIM_NODES, 0, thorough)
            rooms = search.candidates(bucket.shape, usable)
        for room in rooms:
            victims = room.victims
            if forced:
                victims = sorted(victims + forced, key=lambda job: -(self.prices[job] or 0))
                needs = loads_of(bucket.shape, room.nodes)
                victims = spare(cluster, needs, victims, partial(quota.shortage, bucket))
            if victims and self._fair(victims):
                return StopPlan(room.nodes, victims, sum(self.prices[job] or 0 for job in victims))
        return None

    def _for_quota(self) -> list[Job] | None:
        """The cheapest victims whose quota the claimant needs, or None if none would do."""
        bucket = self._bucket
        refusal = quota.refusal(self._state, bucket)
        if not refusal:
            return []
        for choice in self._choices(quota.rivals(bucket, refusal)):
            if not quota.shortage(bucket, choice):
                ends = (end for end in count(1) if not quota.shortage(bucket, choice[:end]))
                return choice[: next(ends)]
        return None

    def _choices(self, rivals: list[Collection[Job]]) -> Iterator[list[Job]]:
        """Ever larger samples of those that may be stopped, the cheapest for its size first."""
        state, priced, gpus = self._state, dict[Job, tuple[float, int]](), 0.0
        stride = 1 + sum(map(len, rivals)) // tuning.VICTIM_JOBS
        most = tuning.MOST_NODES // tuning.VICTIM_NODES + int(self._bucket.gpus)
        draws = stride if self._rights.urgency.insists else min(stride, most)
        for draw in range(1, draws + 1):
            first = (state.queue.cycles + draw) % stride  # So that all get their turn.
            for job in islice(chain(*rivals), first, None, stride):
                if job.run and job not in priced and (price := self.prices[job]) is not None:
                    priced[job] = price / (job.run.gpus or 1), job.order
                    gpus += job.run.gpus
            state.cluster.searched += tuning.VICTIM_NODES
            enough = len(priced) >= tuning.NODES_COMPARED and gpus >= 3 * self._bucket.gpus
            if priced and (enough or draw == draws):
                yield sorted(priced, key=priced.__getitem__)

    def _fair(self, victims: list[Job]) -> bool:
        """Fair share is judged again on the final victims, all together."""
        taken: defaultdict[str, float] = defaultdict(float)
        judged = []
        for victim in victims:
            if (run := victim.run) and not run.stop:
                taken[run.account.team] += run.gpus
                if self._rights.to_stop(victim, run) is Right.FAIR_SHARE:
                    judged.append(run)
        return all(self._rights.has_had_less(run, taken[run.account.team]) for run in judged)

    def _moves(self, usable: int) -> StopPlan | None:
        """Open room by moving small jobs, where enough GPUs are free but lie scattered."""
        state, bucket = self._state, self._bucket
        cluster, shape = state.cluster, bucket.shape
        if not self._rules.moves or bucket.gpus < 2 or quota.refusal(state, bucket):
            return None
        if affordable(cluster, usable & cluster.classes.get(shape.gpu_class, 0)) < shape.gpus:
            return None
        indexes = [cluster.free, state.clearable.up_to(Priority.CRITICAL)]
        fixed = state.clearable.too_large_to_move(most_room(cluster, -1))
        search = VictimSearch(
            cluster, Prices(self._costs.of_move), indexes, fixed=fixed, thorough=False
        )
        for room in search.candidates(shape, usable):
            moved = sum(job.run.gpus for job in room.victims if job.run)
            if 0 < moved <= bucket.gpus and (destinations := self._destinations(room, usable)):
                return StopPlan(room.nodes, room.victims, room.cost, destinations)
        return None

    def _destinations(self, room: Candidate, usable: int) -> dict[Job, list[Node]] | None:
        cluster, destinations = self._state.cluster, {}
        usable &= ~mask(room.nodes) & ~cluster.reserved
        shapes = {job: current(self._state, job.run.shape) for job in room.victims if job.run}
        with cluster.what_if():
            for job, shape in sorted(shapes.items(), key=lambda pair: -pair[1].lead.gpus):
                if not (nodes := place(cluster, shape, usable)):
                    return None
                destinations[job] = nodes
                cluster.take(loads_of(shape, nodes))
            claimed = loads_of(self._bucket.shape, room.nodes)
            fits = not cluster.counters or would_fit(cluster, room.victims, claimed)
        return destinations if fits else None

    def stop_times(self, plan: StopPlan) -> dict[Job, Seconds]:
        """Pick the due time that wastes least. Each victim stops at its last checkpoint by then."""
        now, costs, earliest_of = self._state.now, self._costs, self._rights.earliest
        runs = [(j, j.run, earliest_of(j)) for j in plan.victims if j.run and not j.run.stop]
        if not runs:
            return {}
        soonest = max(earliest for _, _, earliest in runs)
        options = {soonest, *(run.outlook(now, soonest)[1] for _, run, _ in runs)}
        # GPUs that are free already stand idle for as long as the claimant waits.
        idle = max(0, self._bucket.shape.gpus - sum(run.gpus for _, run, _ in runs))

        def stop_at(run: Run, earliest: Seconds, due: Seconds) -> Seconds:
            last = due - run.outlook(now, due)[0]
            return last if run.reports and last >= earliest else due

        def waste(due: Seconds) -> float:
            lost = (costs.of_waiting + tuning.IDLE_WEIGHT * idle) * (due - soonest)
            for _, run, earliest in runs:
                weight = tuning.IDLE_WEIGHT if stop_at(run, earliest, due) < due else 1
                lost += run.gpus * run.outlook(now, due)[0] * weight
            return lost

        due = min(sorted(t for t in options if t <= max(soonest, costs.latest)), key=waste)
        return {job: stop_at(run, earliest, due) for job, run, earliest in runs}
