"""No one workload, and no one namespace, costs the controller more than its share."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from muster.errors import InvalidInput
from muster.formats.kubernetes.objects import Pod
from muster.kubernetes.fair_queue import FairQueue
from muster.kubernetes.state.index import Index
from muster.kubernetes.tracking.warnings import Warnings
from muster.kubernetes.workloads.lean import lean_pod, lean_workload
from muster.kubernetes.workloads.reader import JOBS, Reader
from tests.kubernetes.builders import job, node, plain_pod
from tests.kubernetes.test_dra_reading import World
from tests.kubernetes.test_reading import affinity, described, policy, spec_of, term

NOTE = {"example.com/config": "x" * 200_000}
_TERMS = affinity(*(term("rack", "NotIn", f"r{n}") for n in range(101)))
_DEVICES = {f"example.com/device-{n}": 1 for n in range(201)}
TOO_LARGE = {
    "pods": (
        job("pods", pods=10**6, spec={"completionMode": "NonIndexed"}),
        "1,000,000 pods are over the limit of 100,000",
    ),
    "labels": (
        job("labels", labels={f"label-{n}": "" for n in range(600)}),
        "600 labels, which is over the limit of 256",
    ),
    "options": (
        job("options", after_ok=",".join(f"job-{n}" for n in range(20_000))),
        "muster/after-ok: longer than the limit of 65,536",
    ),
    "affinity": (job("affinity", pod={"affinity": _TERMS}), "101 node selectors, affinity"),
    "resources": (job("resources", pod={"resources": _DEVICES}), "201 extended resources"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_job_over_a_limit_is_told_which(name):
    manifest, words = TOO_LARGE[name]
    with pytest.raises(InvalidInput, match=words):
        spec_of(manifest)


def test_a_list_of_nodes_counts_as_one_rule():
    names = ({"key": "metadata.name", "operator": "In", "values": [f"n{n}"]} for n in range(1000))
    listed = affinity(*({"matchFields": [name]} for name in names))
    (group,) = spec_of(job("listed", pod={"affinity": listed})).groups
    assert not group.where.rules_out(described(node("n999")))
    assert group.where.rules_out(described(node("n1000")))


def test_only_musters_own_long_annotations_are_kept():
    own = {"muster/display-name": "y" * 1000, "example.com/rank": "3"}
    pod = lean_pod(msgspec.json.encode(plain_pod("p", annotations=NOTE | own)))
    assert pod.metadata.annotations == own | dict.fromkeys(NOTE, "")


def test_namespaces_take_turns_and_an_item_keeps_its_place():
    queue = FairQueue()
    for item in ("a1", "a2", "a3", "a4", "b1", "b2", "a1"):
        queue.add(item[0], item)
    assert queue.discard("a", "a2")
    assert list(queue.take(seconds=-1)) == ["a1"]
    assert list(queue.take(seconds=3600)) == ["b1", "a3", "b2", "a4"]


def indexed(*manifests):
    """An index that has examined these Jobs, and the list of those that it examines from now on."""
    rules, examined = policy(), []
    host = SimpleNamespace(policy=rules, now=lambda: 0, post=lambda event: None)
    index = Index(host, Reader(rules), lambda tracked: examined.append(tracked.workload.id))
    for manifest in manifests:
        manifest["metadata"]["uid"] = manifest["metadata"]["name"]
        index.workload_changed(lean_workload(JOBS, msgspec.json.encode(manifest)))
    while index.flush():
        pass
    index.inheriting = False
    examined.clear()
    return index, examined


def test_a_change_to_a_volume_concerns_only_the_jobs_that_use_it():
    async def story():
        volumes = [{"persistentVolumeClaim": {"claimName": "data"}}]
        index, examined = indexed(job("reader", pod={"volumes": volumes}), job("other"))
        index.reread(("a", "volume data"))
        index.flush()
        assert examined == ["a/reader"]

    asyncio.run(story())


def test_a_large_gang_is_not_examined_anew_for_each_of_its_pods():
    async def story():
        index, examined = indexed(job("gang", pods=1000))
        owner = {"apiVersion": "batch/v1", "kind": "Job", "uid": "gang", "controller": True}
        for rank in range(1000):
            pod = plain_pod(f"gang-{rank}")
            pod["metadata"] |= {"uid": str(rank), "ownerReferences": [owner]}
            index.pod_changed(msgspec.convert(pod, Pod))
            index.flush()
        assert len(examined) == 100
        while len(index.by_id["a/gang"].members) < 1000:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(story(), 60))


def test_one_list_of_warnings_serves_all_the_jobs_of_a_namespace(monkeypatch):
    monkeypatch.setattr("muster.kubernetes.tracking.warnings._LEAST_PAUSE", 0)
    lists, heard = [], []
    warning = {"involvedObject": {"uid": "7"}}

    async def items(path, **query):
        lists.append(path)
        return [warning]

    async def hear(found):
        heard.append(found)

    async def story():
        readers = []
        warnings = Warnings(SimpleNamespace(items=items), SimpleNamespace(spawn=readers.append))
        for _ in range(50):
            warnings.ask(type("Tracked", (), {"namespace": "a"}), hear)
        await asyncio.gather(*readers)

    asyncio.run(story())
    assert lists == ["/api/v1/namespaces/a/events"]
    assert heard == [{"7": [warning]}] * 50


def test_the_webhooks_empty_cluster_follows_the_nodes_that_come_and_go():
    pair, other = job("pair", pods=2), job("other", gpu_class="a100")
    world = World(node("n1"))
    assert world.refusal(pair)
    world.put(node("n2"), node("n3", gpu_class="a100"))
    assert not (world.refusal(pair) or world.refusal(other))
    world.put(without=["Node/n2", "Node/n3"])
    fresh = World(node("n1"))
    assert fresh.refusal(pair)
    for manifest in (pair, other):
        assert world.refusal(manifest) == fresh.refusal(manifest)


def test_a_careless_namespace_is_told_its_limits_while_another_is_served(cluster, muster):
    cluster.nodes("n1", "n2")
    muster.start(kubernetes={"jobs_per_namespace": 2})
    cluster.create(*(manifest for manifest, _ in TOO_LARGE.values()))
    for name, (_, words) in TOO_LARGE.items():
        cluster.told(name, "Invalid", words)

    noted = job("first", gpus=1, annotations=NOTE)
    noted["spec"]["template"]["metadata"] = {"annotations": NOTE}
    cluster.create(noted, job("second", gpus=1), job("third", gpus=1), job("theirs", "b"))
    cluster.told("third", "TooManyJobs", "limit of 2 unended jobs")
    for name in ("first", "second", "theirs"):
        cluster.runs(name)
    assert not muster.job("a/third")
    for holder in (cluster.get(noted), *cluster.pods("first")):
        assert holder["metadata"]["annotations"].items() >= NOTE.items()

    cluster.finish("first")
    cluster.runs("third")


def test_a_chain_of_jobs_that_is_applied_backwards_runs_in_order(cluster, muster):
    cluster.nodes("n1")
    muster.start()
    cluster.create(job("last", gpus=1, after_ok="middle"), job("middle", gpus=1, after_ok="first"))
    cluster.told("last", "Incomplete", "a/middle")
    cluster.create(job("first", gpus=1))
    muster.reaches("a/last", "queued")
    for name in ("first", "middle", "last"):
        cluster.runs(name)
        cluster.finish(name)
