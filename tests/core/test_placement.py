"""Where jobs go, and what is refused."""

import pytest

from muster.core.api import events
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Health, NodeSpec, Placement, PodGroup, Priority, Resources, Tier
from muster.core.api.reasons import rejections
from tests.core.world import H100, World, nodes, team


def racks(*sizes):
    return [node for n, size in enumerate(sizes) for node in nodes(size, rack=f"r{n}")]


def rack_names(world, job):
    return [name.split("-")[1] for name in world.nodes_of(job)]


def test_small_jobs_fill_one_node_before_they_break_another():
    world = World(racks(2, 2))
    jobs = [world.submit("a", gpus) for gpus in (1, 2, 1, 4)]
    assert len({world.nodes_of(job) for job in jobs}) == 1


def test_a_last_segment_of_one_pod_fits_within_a_node():
    world = World(racks(2))
    job = world.submit("a", 4, pods=3, segment_pods=2, segment_within="node")
    first, second, third = world.nodes_of(job)
    assert first == second != third


def test_whole_nodes_come_from_the_fullest_rack():
    world = World(racks(3, 3))
    jobs = [world.submit("a", 8) for _ in range(3)]
    assert len({rack for job in jobs for rack in rack_names(world, job)}) == 1


def test_protected_and_recallable_work_keep_to_their_own_nodes():
    world = World(nodes(2))
    protected = world.adopt(Placement(H100, ("h100-r0-0",)), "a", 6)
    recallable = world.adopt(Placement(H100, ("h100-r0-1",)), "a", 1, interruptible=True)
    assert world.nodes_of(world.submit("b", 1, interruptible=True)) == world.nodes_of(recallable)
    assert world.nodes_of(world.submit("b", 1)) == world.nodes_of(protected)


def test_a_job_takes_the_tightest_rack_that_holds_it():
    world = World(racks(4, 2, 3))
    assert rack_names(world, world.submit("a", 8, pods=3)) == ["r2"] * 3


def test_a_preferred_level_is_given_up_and_a_required_one_is_not():
    world = World(racks(2, 2, 2))
    for rack in ("r0", "r1", "r2"):
        world.adopt(Placement(H100, (f"h100-{rack}-0",)), "b", 8)
    required = world.submit(
        "a", 8, pods=2, within="rack", interruptible=True, priority=Priority.LOW
    )
    preferred = world.submit("c", 8, pods=2, prefer_within="rack")
    assert world.waiting(required)
    assert len(set(rack_names(world, preferred))) == 2


def test_ranks_follow_the_topology_and_span_few_racks():
    world = World(racks(2, 4, 1, 3))
    spanned = rack_names(world, world.submit("a", 4, pods=12))
    assert spanned == ["r0"] * 4 + ["r1"] * 8


def test_a_rack_is_known_by_its_whole_path():
    machines = [NodeSpec(name=b, gpu_class=H100, gpus=8, path=(b, "r1")) for b in "ab"]
    world = World(machines, topology=("block", "rack"))
    assert world.state(world.submit("a", 8, pods=2, within="rack")) is JobState.REJECTED


def test_pod_groups_start_together_or_not_at_all():
    world = World(nodes(2, cpu_millis=10_000))
    hog = world.submit("b", 0, groups=(PodGroup(cpu_millis=9_000),))
    launcher, workers = PodGroup(cpu_millis=5_000), PodGroup(pods=2, gpus=8, cpu_millis=4_000)
    job = world.submit("a", groups=(launcher, workers))
    assert world.waiting(job)
    assert "too little CPU free" in world.why(job).sentence()
    world.finish(hog)
    assert sorted(world.nodes_of(job)[1:]) == ["h100-r0-0", "h100-r0-1"]


def test_a_job_takes_the_first_of_its_classes_that_has_room():
    world = World(nodes(1) + nodes(1, gpu_class="a100"))
    jobs = [world.submit("a", 8, classes=(H100, "a100")) for _ in range(2)]
    assert [world.core.job(job).placement.gpu_class for job in jobs] == [H100, "a100"]


@pytest.mark.parametrize("health", [Health.CORDONED, Health.SILENT, Health.DOWN])
def test_only_nodes_that_are_up_take_new_jobs(health):
    world = World(nodes(1))
    world.set_health("h100-r0-0", health)
    job = world.submit("a", 1, interruptible=True)
    assert world.why(job).passed_over == {health.value: 1}
    world.set_health("h100-r0-0", Health.UP)
    assert world.running(job)


def test_room_that_outside_work_leaves_is_used_at_once():
    world = World(nodes(1))
    world.tell(events.OutsideUseChanged("h100-r0-0", Resources(gpus=8)))
    job = world.submit("a", 1)
    assert world.waiting(job)
    world.tell(events.OutsideUseChanged("h100-r0-0", Resources()))
    assert world.running(job)


def test_the_tier_follows_from_labels_and_standing_and_changes_while_a_job_runs():
    world = World(nodes(2), {"a": team(4)})
    jobs = [world.submit("a", 4, interruptible=flag) for flag in (False, False, True)]
    assert [world.core.job(j).tier for j in jobs] == [Tier.GUARANTEED, Tier.SHARED, Tier.BORROWED]
    world.finish(jobs[0])
    world.finish(jobs[1])
    assert world.core.job(jobs[2]).tier is Tier.GUARANTEED


@pytest.mark.parametrize(
    ("wish", "reason", "words"),
    [
        ({"team": "visoin"}, rejections.UnknownTeam, "Did you mean vision?"),
        ({"classes": ("h10",)}, rejections.UnknownClass, "Did you mean h100?"),
        ({"within": "racks"}, rejections.UnknownLevel, "Did you mean rack?"),
        ({"priority": Priority.CRITICAL}, rejections.PriorityTooHigh, "up to high"),
        ({"gpus": 9}, rejections.NeverFits, "at most 8 on a node"),
        ({"team": "vision", "gpus": 8, "pods": 2}, rejections.LargerThanCeiling, "ceiling of 12"),
        ({"gpus": 8, "pods": 2}, rejections.TooLargeToProtect, "shared pool of 12"),
    ],
)
def test_the_impossible_is_rejected_at_once_with_its_numbers(wish, reason, words):
    world = World(nodes(2), {"vision": team(4, ceiling=12)})
    job = world.submit(**wish)
    assert world.state(job) is JobState.REJECTED
    assert isinstance(world.why(job), reason) and words in world.why(job).sentence()
