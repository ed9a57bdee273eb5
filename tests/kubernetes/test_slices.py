"""Workloads are examined a few at a time, and the core may decide between any two of them."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from muster.core.api.events import JobAdopted, JobSubmitted, OutsideUseChanged
from muster.core.scheduler import Scheduler
from muster.formats.policy import policy_from_data
from muster.kubernetes import driver as drivers
from muster.kubernetes import marks
from muster.kubernetes.fair_queue import FairQueue
from muster.kubernetes.workloads.lean import lean_pod, lean_workload
from muster.kubernetes.workloads.reader import JOBS
from tests.kubernetes.builders import job, node, plain_pod
from tests.kubernetes.kinds import jobset, stage

pytestmark = pytest.mark.anyio
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def one_workload_in_each_slice(monkeypatch):
    monkeypatch.setattr(FairQueue.take, "__defaults__", (-1,))


class World:
    """A driver's host, and a cluster that only answers lists."""

    credentials = SimpleNamespace(namespace="muster")

    def __init__(self, *objects, **policy):
        self.objects, self.time, self.events, self.watched = objects, 0, [], asyncio.Event()
        for each in objects:
            each["metadata"] |= {"uid": each["metadata"]["name"], "resourceVersion": "1"}
        self.policy = policy_from_data({"version": 1, "teams": {"a": {}}} | policy, "policy")
        self.scheduler, self.driver = Scheduler(self.policy), drivers.KubernetesDriver(self)

    def now(self):
        return self.time

    def past(self, job):
        return None

    def post(self, event):
        self.events.append(event)
        self.scheduler.handle(event, self.time)

    def may_write(self):
        return False

    async def snapshot(self, path, read):
        await asyncio.sleep(0)
        own = (each for each in self.objects if path.endswith(f"/{each['kind'].lower()}s"))
        return [read(msgspec.json.encode(each)) for each in own], "1"

    async def request(self, *_, **__):
        await asyncio.Event().wait()

    async def stream(self, *_):
        self.watched.set()
        yield await self.request()

    async def add_team(self, name):
        """Return once the driver has listed the cluster again, and has gone back to watching it."""
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(self.driver.run())
            await self.watched.wait()
            self.watched.clear()
            self.policy = policy_from_data({"version": 1, "teams": {"a": {}, name: {}}}, "policy")
            self.driver.policy_changed()
            await self.watched.wait()
            running.cancel()

    def examine_all(self):
        while self.driver.index.flush():
            pass

    def entered(self):
        return [each.job.id for each in self.events if isinstance(each, JobAdopted | JobSubmitted)]


def running_pod(name, team="a", owner=None, **more):
    pod = plain_pod(name, team, gated=False, pod={"nodeName": "n1"}, **more)
    if owner:
        reference = {"apiVersion": "batch/v1", "kind": "Job", "uid": owner, "controller": True}
        pod["metadata"]["ownerReferences"] = [reference]
    return pod


async def test_a_node_that_came_while_no_server_ran_goes_to_its_job_before_any_decision():
    """As when a job's lost pod was to be replaced on a node that the pool had yet to add."""
    mark = marks.Admission(uid="first", run=1, gpu_class="h100", groups={"": (("big+1", 1),)})
    first = job("first", suspend=False, annotations={marks.ADMISSION: mark.encode()})
    pool = {"gpu_class": "h100", "gpus": 8, "max_nodes": 3, "node_labels": {"pool": "big"}}
    world = World(node("n1", labels={"pool": "big"}), first, kubernetes={"pools": {"big": pool}})
    await world.driver.start(world)
    assert list(world.scheduler.nodes("n1")[0].jobs) == ["a/first"]


async def test_a_new_teams_running_jobs_are_counted_before_its_waiting_ones_can_start():
    jobs = job("waits", "b"), job("runs", "b", suspend=False)
    world = World(node("n1"), running_pod("runs-0", "b", owner="runs"), *jobs)
    await world.driver.start(world)
    await world.add_team("b")
    assert world.entered() == ["b/runs", "b/waits"]


async def test_pods_that_were_listed_before_their_jobset_stay_its_own():
    manifest = jobset("set", stage("work", "set"), team="b")
    manifest["spec"]["suspend"] = False
    world = World(node("n1"), running_pod("set-0", "b", labels={JOBSET_NAME: "set"}), manifest)
    await world.driver.start(world)
    await world.add_team("b")
    world.time += world.policy.kubernetes.refused_after + 1
    world.driver.index.claim_strays()
    world.examine_all()
    assert world.entered() == ["b/jobset/set"]


async def test_timers_do_not_keep_the_watches_from_resuming(monkeypatch):
    monkeypatch.setattr(drivers, "_TICK_SECONDS", 0)
    monkeypatch.setattr(drivers, "_PAUSE_FOR_EACH_SECOND", 0)
    world = World(node("n1"), *(job(f"job-{n}") for n in range(5)))
    await world.driver.start(world)
    index = world.driver.index
    world.driver.tracker.tick = lambda: list(map(index.touch, index.by_id.values()))
    await world.add_team("b")


async def test_a_workload_that_is_examined_ahead_of_others_has_its_room_reported_at_once():
    world = World(node("n1"), job("waits"))
    await world.driver.start(world)
    pod, index = running_pod("left", owner="waits"), world.driver.index
    pod["metadata"]["uid"] = "left"
    index.pod_changed(lean_pod(msgspec.json.encode(pod)))
    index.catch_up(index.by_id["a/waits"])
    assert isinstance(use := world.events[-1], OutsideUseChanged) and use.node == "n1"


async def test_a_newcomer_does_not_pass_the_jobs_that_wait_outside_a_full_namespace():
    world = World(node("n1"), job("first"), job("second"), kubernetes={"jobs_per_namespace": 1})
    await world.driver.start(world)
    index, late = world.driver.index, job("late")
    world.driver.tracker.registry.release(index.by_id["a/first"])
    index.by_id["a/first"].over, late["metadata"]["uid"] = True, "late"
    index.workload_changed(lean_workload(JOBS, msgspec.json.encode(late)))
    world.examine_all()
    world.driver.tracker.tick()
    world.examine_all()
    assert world.entered() == ["a/first", "a/second"]
