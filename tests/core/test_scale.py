"""The short cuts that large clusters take break no rule. Here they are taken on small ones."""

import random

import pytest

from muster.core import tuning
from muster.core.api.instructions import StartPods
from muster.core.api.model import Priority
from muster.core.cycle import claiming
from muster.core.state.records import cover_rank
from tests.core import test_properties as chaos
from tests.core.world import HOUR, MINUTE, World, nodes, team
from tests.governance import test_properties as limits

SMALLEST = {
    "DECISION_EFFORT": 0,
    "MANY_BUCKETS": 0,
    "MOST_NODES": 2,
    "VICTIM_JOBS": 2,
    "DOMAINS_RANKED": 1,
    "DOMAINS_OPENED": 1,
}


@pytest.fixture
def as_if_large(monkeypatch):
    for name, value in SMALLEST.items():
        monkeypatch.setattr(tuning, name, value)


@pytest.mark.parametrize("seed", chaos.SEEDS[: len(chaos.SEEDS) // 30])
def test_the_rules_hold_and_the_queue_drains(as_if_large, seed):
    chaos.drains(chaos.ElasticChaos(seed))
    limits.test_under_any_limits_no_stop_is_in_vain_and_the_queue_drains(seed)


def test_a_long_pass_is_made_in_parts_at_one_moment_and_in_order():
    world = World(nodes(50))
    low = [world.submit(priority=Priority.LOW, wait=True) for _ in range(210)]
    normal = [world.submit(wait=True) for _ in range(200)]
    first = world.core.decide(0)
    assert 0 < len(first) < 200 and world.core.next_wakeup == 0
    orders = [*first, *(order for _ in range(5) for order in world.core.decide(0))]
    assert [order.job for order in orders if type(order) is StartPods] == normal + low[:200]
    assert world.core.next_wakeup > 0


def one_borrower_among_covered_jobs(**teams):
    world = World(nodes(30), {"a": team(guarantee=29 * 8)} | teams)
    covered = {"gpus": 8, "interruptible": True, "priority": Priority.LOW}
    borrower = world.submit("c", **covered)
    for _ in range(29):
        world.submit("a", **covered)
    world.advance(HOUR)
    return world, borrower


def test_a_guarantee_finds_its_only_victim_in_one_search(as_if_large):
    world, borrower = one_borrower_among_covered_jobs(b=team(guarantee=8))
    owner = world.submit("b", 8)
    assert world.core.job(borrower).stop_at
    world.advance(HOUR)
    assert world.running(owner)


def test_a_search_that_gives_up_goes_on_where_it_ended(as_if_large):
    world, borrower = one_borrower_among_covered_jobs()
    job = world.submit("b", 8, interruptible=True)
    world.advance(MINUTE)
    assert not world.core.job(borrower).stop_at
    world.advance(HOUR)
    assert world.running(job)


def covered_one_by_one(accounts):
    """Each job's sources of cover, worked out in the plainest way."""
    room, sources = {account: account.guarantee for account in accounts}, {}
    runs = [(job, run) for account in accounts for job, run in account.jobs() if not run.leaving]
    runs.sort(key=lambda pair: (cover_rank(pair[0]), pair[1].number))
    for interruptible in (False, True):
        these = [pair for pair in runs if pair[0].interruptible is interruptible]
        for job, run in these:
            if run.gpus <= room[run.account]:
                room[run.account] -= run.gpus
                sources[job] = [run.account]
        for job, run in [pair for pair in these if pair[0] not in sources]:
            line, gpus = [each for each in run.account.line() if room[each]], run.gpus
            if fits := gpus <= sum(room[each] for each in line):
                sources[job] = []
            for each in line if fits or not interruptible else ():
                taken = min(gpus, room[each])
                room[each], gpus = room[each] - taken, gpus - taken
                if taken and fits:
                    sources[job].append(each)
    return sources


def test_nested_cover_is_what_going_through_every_job_would_give():
    teams = {"a": team(6), "b": team(5, parent="a"), "c": team(3, parent="b")}
    world = World(nodes(4), teams | {"d": team(2, parent="a")})
    rng, inherited = random.Random(1), 0
    for _ in range(300):
        terms = {"interruptible": rng.random() < 0.7, "priority": Priority(rng.randrange(3))}
        world.submit(rng.choice("abcd"), rng.choice([1, 1, 2, 4]), runs_for=HOUR, **terms)
        world.advance(rng.expovariate(1 / 300))
        state = world.core._state
        if not state.claims:
            estate = state.ledger.account("a", "h100").estate
            expected = covered_one_by_one(estate.accounts)
            for job, run in state.cluster.running().items():
                above = [each for each in expected.get(job, ()) if each is not run.account]
                assert run.account.covers(job) == (job in expected)
                assert estate.inherited(job) == above
                inherited += len(above)
    assert inherited > 100


def test_freed_quota_sends_nobody_on_a_search_once_the_first_in_line_has_taken_it(monkeypatch):
    world = World(nodes(1), {"a": team(ceiling=1)})
    running, first, *others = (world.submit("a", user=f"u{n}") for n in range(6))
    world.advance(10)
    searched = []
    monkeypatch.setattr(claiming, "claim", lambda _, bucket, __: searched.append(bucket) or HOUR)
    world.finish(running)
    assert world.running(first) and world.waiting(*others) and not searched
