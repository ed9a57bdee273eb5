"""Scores a finished simulation. `docs/reference/simulation.md` defines each figure."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

from muster.core.api.model import Seconds, Tier
from muster.simulator.bookings import outcomes_of_bookings
from muster.simulator.tally import JobTally, Tally, is_protected

K = TypeVar("K")

HOUR = 3600
DAY = 86400


def summarize(tally: Tally) -> dict[str, Any]:
    stories = tally.stories.values()
    ran = [story for story in stories if story.runs]
    horizon, end = last_submission(tally), last_end(tally)
    installed = sum(node.gpus for node in tally.scenario.nodes)
    time = _GpuTime(tally, horizon)
    outcomes = Counter(story.outcome for story in stories)
    period = horizon or end
    done = sum(story.since <= period and story.outcome == "succeeded" for story in ran)
    samples = [share for t, share in tally.fragmentation if t <= period]
    teams = _teams(tally, time)
    return {
        "strategy": tally.strategy,
        "gpus": installed,
        "jobs": len(stories),
        "succeeded": outcomes["succeeded"],
        "timed_out": outcomes["timeout"],
        "rejected": outcomes["rejected"],
        "given_up": outcomes["cancelled"] + outcomes["failed"],
        "last_submission_seconds": round(horizon),
        "end_seconds": round(end),
        "jobs_per_day": round(done * DAY / period, 1) if period else 0,
        "allocated_percent": percent(time.owned_by_horizon, installed * horizon),
        "allocated_to_end_percent": percent(time.spent - time.tiers[Tier.RENTED], installed * end),
        "fragmentation_percent": percent(sum(samples), len(samples)),
        "lost_work_percent": percent(max(time.spent - time.useful, 0), time.spent, digits=3),
        "delay_per_gpu_seconds": _delay_per_gpu(ran),
        "fairness": _evenness(team["served_percent"] for team in teams.values() if team["ran"]),
        "stops": sum(story.stops for story in ran),
        "stops_in_vain": tally.counts["stops_in_vain"],
        "resizes": tally.counts["resizes"],
        "withdrawn": tally.counts["withdrawn"],
        "stops_by_reason": {
            key.removeprefix("stop:"): count
            for key, count in sorted(tally.counts.items())
            if key.startswith("stop:")
        },
        "wait_seconds": _waits(ran),
        "non_interruptible_wait_seconds": _wait(
            [story for story in ran if is_protected(story.spec, tally.scenario.policy)]
        ),
        **_promises(ran),
        "wait_seconds_by_size": {
            _SIZES[size]: _wait(group)
            for size, group in _grouped(ran, lambda story: _size_step(story.gpus)).items()
        },
        "recovery_seconds": spread(tally.recoveries),
        "deadlines": _deadlines(stories),
        "cost": _money(sum(tally.costs.values(), Decimal(0))),
        "gpu_hours": {team: round(held / HOUR) for team, held in sorted(time.teams.items())},
        "tier_percent": {str(tier): percent(time.tiers[tier], time.spent) for tier in Tier},
        "teams": teams,
        "rejections": [{"job": r["job"], "reason": r["reason"]} for r in tally.rejections[:5]],
        "bookings": outcomes_of_bookings(tally),
        "recorded": _recorded(tally),
    }


def last_submission(tally: Tally) -> Seconds:
    return tally.scenario.jobs[-1].spec.submitted if tally.scenario.jobs else 0


def last_end(tally: Tally) -> Seconds:
    return max(last_submission(tally), tally.stretches[-1].end if tally.stretches else 0)


class _GpuTime:
    """GPU-seconds that jobs held."""

    def __init__(self, tally: Tally, horizon: Seconds) -> None:
        self.teams: dict[str, float] = defaultdict(float)  # Up to the horizon.
        self.teams_to_end: dict[str, float] = defaultdict(float)
        self.tiers: dict[str, float] = defaultdict(float)
        useful = rented_by_horizon = 0.0
        for stretch in tally.stretches:
            story, start, end = stretch.story, stretch.start, stretch.end
            held = stretch.gpus * (end - start)
            early = held if end <= horizon else stretch.gpus * max(horizon - start, 0)
            self.teams[story.spec.team] += early
            self.teams_to_end[story.spec.team] += held
            self.tiers[stretch.tier] += held
            useful += story.gpus * stretch.useful
            if stretch.tier == "rented":
                rented_by_horizon += early
        self.useful, self.spent = useful, sum(self.tiers.values())
        self.owned_by_horizon = sum(self.teams.values()) - rented_by_horizon


def percent(part: float, whole: float, digits: int = 2) -> float:
    return round(100 * part / whole, digits) if whole else 0


def spread(values: list[float], digits: int | None = None) -> dict[str, float] | None:
    if not (ranked := sorted(values)):
        return None
    tail = {f"p{p}": ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 95, 99)}
    figures = {"mean": sum(ranked) / len(ranked), **tail, "max": ranked[-1]}
    return {name: round(value, digits) for name, value in figures.items()}


def _wait(stories: list[JobTally]) -> dict[str, float] | None:
    return spread([story.waited for story in stories])


def _grouped(stories: Iterable[JobTally], key: Callable[[JobTally], K]) -> dict[K, list[JobTally]]:
    groups: dict[Any, list[JobTally]] = defaultdict(list)
    for story in stories:
        groups[key(story)].append(story)
    return {name: groups[name] for name in sorted(groups)}


def _waits(ran: list[JobTally]) -> dict[str, Any]:
    priorities = _grouped(ran, lambda story: story.spec.priority)
    gangs = _grouped(ran, lambda s: s.spec.groups[0].pods > 1 or len(s.spec.groups) > 1)
    return {
        **({"all": _wait(ran)} if ran else {}),
        **{str(priority): _wait(priorities[priority]) for priority in reversed(priorities)},
        **{"multi-node" if gang else "single-node": _wait(group) for gang, group in gangs.items()},
    }


@cache
def _size_step(gpus: float) -> float:
    return next(most for most in _SIZES if gpus <= most)


_SIZES = {
    0: "no GPU",
    1: "up to 1 GPU",
    4: "2-4 GPUs",
    8: "5-8 GPUs",
    32: "9-32 GPUs",
    128: "33-128 GPUs",
    math.inf: "over 128 GPUs",
}


def _delay_per_gpu(ran: list[JobTally]) -> int:
    return round(sum(s.gpus * s.delay for s in ran) / (sum(s.gpus for s in ran) or 1))


def _deadlines(stories: Iterable[JobTally]) -> dict[str, int]:
    due = [
        story.outcome == "succeeded" and story.since <= story.spec.deadline
        for story in stories
        if story.spec.deadline is not None
    ]
    return {"jobs": len(due), "met": sum(due)}


def _teams(tally: Tally, time: _GpuTime) -> dict[str, dict[str, Any]]:
    teams = {}
    for team, stories in _grouped(tally.stories.values(), lambda story: story.spec.team).items():
        ran = [story for story in stories if story.runs]
        work = sum(story.gpus * story.saved for story in ran)
        stay = sum(
            story.gpus * max(story.since - story.spec.submitted, story.saved) for story in ran
        )
        teams[team] = {
            "jobs": len(stories),
            "ran": len(ran),
            "stops": sum(story.stops for story in ran),
            "gpu_hours": round(time.teams_to_end[team] / HOUR, 1),
            "served_percent": percent(work, stay) if stay else 100,
            "wait_seconds": _wait(ran),
            **_promises(ran),
            "cost": _money(tally.costs.get(team, Decimal(0))),
        }
    return teams


def _promises(ran: list[JobTally]) -> dict[str, Any]:
    """What guarantees gave these jobs, and what other teams' guarantees took from them."""
    waits = [story.guaranteed_wait for story in ran if story.guaranteed_wait is not None]
    return {
        "guaranteed_jobs": len(waits),
        "guaranteed_wait_seconds": spread(waits),
        "recalls": sum(story.recalls for story in ran),
        "recall_lost_gpu_hours": round(sum(s.gpus * s.recall_lost for s in ran) / HOUR, 2),
    }


def _recorded(tally: Tally) -> dict[str, Any] | None:
    """The waits that really were, beside those of the same jobs here, if the scenario has any."""
    waits = {j.spec.id: j.recorded_wait for j in tally.scenario.jobs if j.recorded_wait is not None}
    if not (ran := [story for job in waits if (story := tally.stories[job]).runs]):
        return None

    def both(stories: list[JobTally]) -> dict[str, Any]:
        pairs = [(waits[story.spec.id], story.waited) for story in stories]
        return {
            "jobs": len(pairs),
            "recorded_wait_seconds": spread([real for real, _ in pairs], digits=2),
            "replayed_wait_seconds": spread([replayed for _, replayed in pairs], digits=2),
            "error_seconds": spread([abs(real - replayed) for real, replayed in pairs], digits=2),
        }

    teams = _grouped(ran, lambda story: story.spec.team)
    return both(ran) | {"teams": {team: both(stories) for team, stories in teams.items()}}


def _evenness(shares: Iterable[float]) -> float:
    """Jain's index: 1 when all are equal, 1/n when one has everything."""
    shares = list(shares)
    squares = sum(share * share for share in shares)
    return round(sum(shares) ** 2 / (len(shares) * squares), 3) if squares else 1


def _money(amount: Decimal) -> str:
    return f"{amount:.2f}"
