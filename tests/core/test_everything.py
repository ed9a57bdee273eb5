"""Seeded chaos with every capability at once: no GPU is given twice, and every job ends.

Who may stop whom, and quota, are checked by each capability's own chaos.
"""

import os

import pytest
from msgspec.structs import replace

from muster.core.api import events, health, instructions
from muster.core.api.model import Priority
from tests.bookings.world import Booked, BookingRules
from tests.core.rules import Rules
from tests.core.test_properties import ElasticChaos
from tests.core.world import DAY, HOUR, MINUTE

SEEDS = range(int(os.environ.get("MUSTER_SEEDS", 3)))


class RoomRules(BookingRules):
    def obeyed(self, order, now):
        if isinstance(order, instructions.StopPods):
            assert order.job in self.placed and order.job not in self.stopping, "stopped twice"
            self.stopping.add(order.job)
        elif not isinstance(order, instructions.Warn | instructions.Withdraw):
            Rules.obeyed(self, order, now)

    def _within_quota(self, *_):
        pass

    _within_other_quota = _within_ceiling = _within_quota


class EverythingChaos(ElasticChaos):
    def __init__(self, seed):
        super().__init__(seed)
        policy = self.world.core.policy
        self.world = world = Booked([], policy.teams, spares=policy.spares)
        world.rules = RoomRules(world.core.policy)
        for machine in self.installed.values():
            world.put(machine)

    def random_job(self):
        job, bookings = super().random_job(), list(self.world.bookings.values())
        if bookings and self.rng.random() < 0.2:
            job |= {"team": bookings[-1].team, "booking": bookings[-1].id}
        begin = self.rng.choice([None] * 9 + [self.world.now + HOUR])
        return job | {"held": self.rng.random() < 0.05, "begin": begin}

    def meddle(self):
        self.world.settle()
        acts = [super().meddle, self.edit, self.edit, self.book, self.fail_a_gpu, self.interrupt]
        for act in self.rng.choices(acts, k=3):
            act()
            self.world.settle()

    def some_job(self):
        unended = [job for job in self.jobs if job not in self.world.ended]
        return self.world.core.job(self.rng.choice(unended or ["none"]))

    def edit(self):
        """As a server does, it asks first, and changes no more of a run than its limit."""
        if view := self.some_job():
            changes = [{"time_limit": self.rng.choice([None, HOUR, DAY])}]
            if not view.placement:
                changes += [{"held": not view.spec.held}, {"priority": Priority.HIGH}]
                changes += [{"groups": tuple(replace(g, gpus=2) for g in view.spec.groups)}]
            spec = replace(view.spec, **self.rng.choice(changes))
            if not self.world.core.preview_edit(spec, self.world.now).refusal:
                rules = self.world.rules
                if spec.id in rules.least:  # It has grown.
                    self.world.core.handle(events.JobEdited(spec), self.world.now)
                else:
                    self.world.tell(events.JobEdited(spec))

    def book(self):
        rng, world = self.rng, self.world
        wish = rng.choice("abc"), rng.choice([2, 8]), rng.choice([0, 20 * MINUTE, HOUR]), 2 * HOUR
        if world.bookings and rng.random() < 0.3:
            world.cancel(rng.choice(list(world.bookings)))
        elif not world.refusal(*wish):
            world.book(*wish)

    def fail_a_gpu(self):
        node = self.rng.choice(list(self.installed))
        self.world.tell(health.FaultsMeasured(node, {"Xid 79": None}))
        self.world.settle()
        self.world.tell(health.FaultsMeasured(node, {}))
        if self.rng.random() < 0.3:
            self.world.tell(health.NodeReleased(node))

    def interrupt(self):
        if view := self.some_job():
            job = view.spec.id
            news = events.JobRequeued(job), events.CheckpointSaved(job, ready=True)
            self.world.tell(self.rng.choice(news))


@pytest.mark.parametrize("seed", SEEDS)
def test_with_edits_holds_bookings_quarantines_other_quota_and_elastic_jobs_all_end(seed):
    chaos = EverythingChaos(seed)
    chaos.storm()
    chaos.calm()
    world = chaos.world
    world.settle()
    for view in list(world.core.jobs()):
        if view.spec.held:
            world.edit(view.spec.id, held=False)
    world.advance(20 * DAY)
    assert {job: world.why(job) for job in chaos.jobs if job not in world.ended} == {}
    assert all(node.free == node.spec.gpus for node in world.core.nodes())
