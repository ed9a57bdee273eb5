"""Jobs flow while everything around the controller fails. Then the faults stop, and all must end.

For a longer run: MUSTER_SOAK_SECONDS=600 MUSTER_SOAK_SEED=7 pytest tests/kubernetes/test_soak.py
"""

import contextlib
import os
import random
import threading
import time
from collections import Counter, defaultdict

import httpx
import pytest

from tests.kubernetes.builders import job
from tests.kubernetes.control_plane import PATIENCE, Refused
from tests.kubernetes.controller import merged
from tests.kubernetes.faults import Faults
from tests.kubernetes.kubelet import is_live, owner_name
from tests.kubernetes.operators import Operators
from tests.kubernetes.soak_work import Variety

LONG = "MUSTER_SOAK_SECONDS" in os.environ
SECONDS = float(os.environ.get("MUSTER_SOAK_SECONDS", 15))
SEED = int(os.environ.get("MUSTER_SOAK_SEED", 1))
NODES = [f"n{number}" for number in range(6)]
INDEX = "batch.kubernetes.io/job-completion-index"
POLICY = {
    "topology": ["rack"],
    "teams": {"a": {"guarantee": {"h100": 24}}, "b": {"guarantee": {"h100": 8}}},
    "preemption": {"min_runtime": 1},
    "timeouts": {"node": 1},
}


class Work(threading.Thread):
    """Submits jobs, lets each pod work for a second, and notes any rank that runs twice at once."""

    def __init__(self, cluster, seed):
        super().__init__(daemon=True)
        self.cluster, self.random = cluster, random.Random(seed)
        self.submitting, self.stopped = True, threading.Event()
        self.acknowledged, self.doubled = {}, set()
        self._running_since = {}

    def run(self):
        number = 0
        while not self.stopped.wait(0.1):
            with contextlib.suppress(httpx.HTTPError, Refused):
                self._tend_pods()
                if self.submitting and self.random.random() < 0.2 and self._backlog() < 15:
                    self._submit(f"job-{(number := number + 1)}")

    def _backlog(self):
        pods = dict(self.cluster.kubelet.pods).values()
        begun = {owner_name(pod) for pod in pods if not is_live(pod)}
        return len(self.acknowledged.keys() - begun)

    def _submit(self, name):
        pods, gpus = self.random.choice([(1, 1), (1, 4), (1, 8), (2, 2), (2, 8), (3, 8)])
        manifest = job(
            name,
            self.random.choice("ab"),
            pods,
            gpus,
            interruptible=self.random.random() < 0.7,
            priority=self.random.choice(["low", "normal", "high"]),
            within=self.random.choice(["", "rack"]),
        )
        self.cluster.create(manifest)
        self.acknowledged[name] = pods

    def _tend_pods(self):
        kubelet, ranks = self.cluster.kubelet, defaultdict(list)
        for uid, pod in dict(kubelet.pods).items():
            meta, node = pod["metadata"], pod["spec"].get("nodeName")
            if pod["status"]["phase"] == "Running" and node not in kubelet.failed_once:
                labels = meta["labels"]
                ranks[labels.get("job-name"), labels.get(INDEX, uid)].append(uid)
            serves = pod["spec"]["restartPolicy"] == "Always" or "ray.io/cluster" in meta["labels"]
            working = pod["status"]["phase"] == "Running" and not serves
            if working and node not in kubelet.dead and "deletionTimestamp" not in meta:
                since = self._running_since.setdefault(uid, time.monotonic())
                if time.monotonic() - since > 1:
                    kubelet.set_phase(pod, "Succeeded")
        self.doubled |= {rank for rank, uids in ranks.items() if len(uids) > 1}


@pytest.mark.timeout(SECONDS * 4 + 400)
def test_no_job_is_lost_or_run_twice_and_no_gpu_is_given_out_twice(
    cluster, muster, proxy, postgres_server
):
    print(f"seed {SEED}")
    choose = random.Random(SEED)
    proxy.random.seed(SEED)
    for number, name in enumerate(NODES):
        cluster.nodes(name, rack=f"r{number // 3}")
    faults = Faults(cluster, muster, proxy, postgres_server, choose)
    muster.start(**POLICY)
    work, proxy.rate, end = Work(cluster, SEED), 0.15, time.monotonic() + SECONDS
    work.start()
    try:
        while time.monotonic() < end:
            for fault in faults.shuffled():
                time.sleep(choose.uniform(0.5, 2))
                print(fault.__name__)
                fault()
        work.submitting, proxy.rate = False, 0
        for name in NODES:
            cluster.set_ready(name, True)

        def unfinished():
            jobs = cluster.get("/apis/batch/v1/jobs")["items"]
            statuses = {each["metadata"]["name"]: each["status"] for each in jobs}
            return {name: s for name, s in statuses.items() if "completionTime" not in s}

        cluster.explain = lambda: f"{unfinished()}\n{muster.get('/jobs')}\n{muster.output()}"
        cluster.until(lambda: not unfinished() and not muster.get("/jobs")["jobs"], 3 * PATIENCE)
    finally:
        work.stopped.set()
        work.join()

    jobs = {j["metadata"]["name"]: j["status"] for j in cluster.get("/apis/batch/v1/jobs")["items"]}
    print(f"{len(jobs)} jobs; faults: {dict(proxy.faults)}")
    print(Counter(event["reason"] for event in cluster.get("/api/v1/events")["items"]))
    assert work.acknowledged
    assert {name: jobs[name]["succeeded"] for name in work.acknowledged} == work.acknowledged
    assert not any(status.get("failed") for status in jobs.values())
    assert not work.doubled
    assert {record["state"] for record in muster.get("/jobs", all=True)["jobs"]} <= {"succeeded"}
    assert max(cluster.kubelet.peak_gpus.values()) <= 8, cluster.kubelet.peak_pods
    assert [(node["free"], node["outside"]) for node in muster.nodes().values()] == [(8, 0)] * 6


class VariedWork(Work):
    def __init__(self, cluster, muster, seed):
        super().__init__(cluster, seed)
        self.variety, self._of_a = Variety(cluster, muster, self.random), []

    def _backlog(self):
        return len(self.variety.serving) * 4 + super()._backlog() * 3

    def _submit(self, name):
        if self.random.random() < 0.4:
            super()._submit(name)
            self._of_a += [name] * bool(self.cluster.get(job(name)))
        else:
            self.variety.submit(name, self._of_a[-3:])

    def _tend_pods(self):
        self.variety.tend()
        if self.submitting and self.random.random() < 0.15:
            self.variety.meddle()
        super()._tend_pods()


@pytest.mark.skipif(not LONG, reason="It takes minutes. Set MUSTER_SOAK_SECONDS.")
@pytest.mark.timeout(SECONDS * 4 + 900)
def test_nor_with_every_kind_of_workload_and_claims_and_what_owners_do_to_them(
    cluster, muster, proxy, postgres_server
):
    choose, met = random.Random(SEED), Counter()
    proxy.random.seed(SEED)
    for number, name in enumerate(NODES):
        cluster.nodes(name, rack=f"r{number // 3}")
    faults = Faults(cluster, muster, proxy, postgres_server, choose)
    with contextlib.closing(Operators(cluster)):
        work = VariedWork(cluster, muster, SEED)
        more = {"teams": {"b": {"resources": {"ceiling": {"cpu": 48}}}}}
        muster.start(**merged(POLICY, more), governance={"bookings": {"gpus": {"h100": 8}}})
        proxy.rate, end, variety = 0.15, time.monotonic() + SECONDS, work.variety
        work.start()
        try:
            while time.monotonic() < end:
                for fault in faults.shuffled(faults.damage_database, faults.fail_a_gpu):
                    time.sleep(choose.uniform(0.5, 2))
                    fault()
                    met[fault.__name__] += 1
            work.submitting, proxy.rate = False, 0
            for name in *NODES, "dra":
                cluster.set_ready(name, True)
            faults.step_clock(3 * 86400)  # Past every quarantine and booking.

            def left():
                time.sleep(1)
                variety.release_holds()
                return variety.unfinished() + muster.get("/jobs")["jobs"]

            cluster.explain = lambda: f"{left()}\n{muster.output()}"
            cluster.until(lambda: not left(), 4 * PATIENCE)
        finally:
            work.stopped.set()
            work.join()
            print(f"{len(work.acknowledged)} plain jobs, {dict(variety.made)}; faults: {dict(met)}")
            print(f"spoilt requests: {dict(proxy.faults)}")
        jobs = {j["metadata"]["name"]: j for j in cluster.get("/apis/batch/v1/jobs")["items"]}
        done = {name: jobs[name]["status"].get("succeeded") for name in work.acknowledged}
        assert done == work.acknowledged and not work.doubled
        assert max((variety.peak_gpus | cluster.kubelet.peak_gpus).values()) <= 8
        cluster.until(lambda: {node["free"] for node in muster.nodes().values()} == {8})
