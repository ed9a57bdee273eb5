"""Edits: a job's place, the admission rules, and longer time limits for running jobs."""

import pytest
from msgspec.structs import replace

from muster.core.api.events import DrainsChanged
from muster.core.api.instructions import Report, StopPods, Warn, Withdraw
from muster.core.api.model import PodGroup, Priority
from muster.core.api.policy.site import Window
from tests.core.world import HOUR, MINUTE, World, nodes, team
from tests.governance.world import governed


def size(gpus):
    return {"groups": (PodGroup(gpus=gpus),)}


def verdict(world, job, **changes):
    return world.core.preview_edit(replace(world.core.job(job).spec, **changes), world.now)


@pytest.mark.parametrize(
    ("first", "then", "keeps_place"),
    [
        ({"name": "old"}, {"name": "new"}, True),
        ({"time_limit": HOUR}, {"time_limit": None}, True),
        (size(8), size(6), True),
        ({"priority": Priority.HIGH}, {"priority": Priority.NORMAL}, True),
        ({"classes": ("h100", "a100")}, {"classes": ("h100",)}, True),
        (size(5), size(6), False),
        ({"priority": Priority.LOW}, {"priority": Priority.NORMAL}, False),
        ({"classes": ("a100",)}, {"classes": ("h100",)}, False),
    ],
)
def test_an_edit_keeps_the_jobs_place_unless_it_would_jump_the_queue(first, then, keeps_place):
    world = World(nodes() + nodes(gpu_class="a100"))
    usual = size(6) | {"classes": ("h100",)}
    blocker, _ = (world.submit(gpus=8, classes=(name,)) for name in ("h100", "a100"))
    edited, later = world.submit(**usual | first), []
    for _ in range(2):
        world.advance(MINUTE)
        later.append(world.submit(**usual))
    world.advance(MINUTE)
    assert verdict(world, edited, **then).keeps_place is keeps_place
    world.edit(edited, **then)
    world.change_policy()  # Every job joins the queue afresh.
    for job in [edited, *later] if keeps_place else [*later, edited]:
        world.finish(blocker)
        assert world.running(job)
        blocker = job


def test_a_claimant_that_is_renamed_or_given_a_time_limit_keeps_its_claim():
    world = World(nodes())
    world.submit("b", gpus=8, interruptible=True)
    claimant = world.submit(gpus=8, priority=Priority.HIGH)
    world.advance(9.5 * MINUTE)
    (warning,) = world.orders(Warn)
    world.edit(claimant, name="new", time_limit=HOUR)
    world.advance(HOUR / 2)
    assert world.starts(claimant) == [warning.stop_at] and not world.orders(Withdraw)


def test_a_job_that_is_given_a_time_limit_can_fill_a_gap_and_cannot_then_outstay_it():
    world = World(nodes())
    world.submit(gpus=6, time_limit=2 * HOUR, runs_for=2 * HOUR - 1)
    large = world.submit(gpus=8)
    world.advance(MINUTE)
    small = world.submit(gpus=2)
    assert world.waiting(small)
    world.edit(small, time_limit=HOUR)
    assert world.running(small) and not verdict(world, small, time_limit=1.5 * HOUR).refusal
    for limit in 3 * HOUR, None:
        assert verdict(world, small, time_limit=limit).refusal.job == large
    world.edit(small, time_limit=3 * HOUR)  # As kubectl can.
    world.advance(2 * HOUR)
    assert world.times(StopPods, small) == [MINUTE + HOUR] and world.orders(Report, small)
    assert world.running(large)


def test_a_running_job_is_extended_as_far_as_its_classs_limit_and_its_warning_is_withdrawn():
    policy = "teams: {a: {limits: [{time_limit: 3h, classes: [h100]}]}}"
    world = governed(nodes() + nodes(gpu_class="a100"), policy)
    job = world.submit(classes=("h100", "a100"), time_limit=HOUR, warn_before=10 * MINUTE)
    world.advance(55 * MINUTE)
    assert verdict(world, job, time_limit=4 * HOUR).refusal.code == "time-limit-too-long"
    assert verdict(world, job, time_limit=MINUTE).refusal.code == "ran-longer"
    assert not verdict(world, job, time_limit=3 * HOUR).refusal
    world.edit(job, time_limit=3 * HOUR)
    world.advance(3 * HOUR)
    assert world.times(Withdraw, job) == [55 * MINUTE] and world.times(StopPods, job) == [3 * HOUR]


def test_a_running_job_is_not_extended_into_maintenance():
    world = World(nodes())
    world.tell(DrainsChanged((Window(start=10 * HOUR),)))
    job = world.submit(time_limit=8 * HOUR)
    world.advance(5 * HOUR)
    assert not verdict(world, job, time_limit=9 * HOUR).refusal
    assert "maintenance" in verdict(world, job, time_limit=11 * HOUR).refusal.sentence()


def test_an_edit_counts_against_the_limits_on_queued_work_in_place_of_what_it_was():
    world = governed(nodes(), "teams: {a: {limits: [{queued_gpus: 6, queued_jobs: 2}]}, b: {}}")
    world.submit("b", gpus=8)
    first, second = world.submit(gpus=2), world.submit(gpus=2)
    assert verdict(world, first, **size(5)).refusal.code == "queue-full"
    assert not verdict(world, first, **size(4)).refusal
    world.edit(first, **size(4))
    assert verdict(world, second, **size(3)).refusal.code == "queue-full"
    world.edit(first, **size(1))
    assert not verdict(world, second, **size(5)).refusal and world.waiting(first, second)


def test_a_wait_that_only_someone_else_can_end_is_named_first_and_has_no_estimate():
    world = World(nodes(gpus=1))
    running = world.submit()
    held, stuck = world.submit(held=True, after_ok=(running,)), world.submit(held_up="no volume")
    world.submit(after_ok=(stuck,))
    assert world.why(held).code == "on-hold" and not world.core.estimates(world.now)


def test_releasing_a_job_that_a_change_has_ruled_out_meanwhile_does_not_reject_it():
    world = World(nodes(1))
    job = world.submit("a", 8, held=True)
    teams = world.core.policy.teams
    world.change_policy(teams=teams | {"a": team(ceiling=4)})
    world.edit(job, held=False)
    assert world.waiting(job)
    world.change_policy(teams=teams)
    assert world.running(job)
