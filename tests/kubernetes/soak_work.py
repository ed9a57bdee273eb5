"""Work of every kind for a long soak, and what its owners do to it meanwhile."""

import contextlib
import time
from collections import Counter
from urllib.parse import quote

import httpx

from muster.formats.kubernetes.options import CHECKPOINT
from muster.kubernetes import marks
from tests.kubernetes import devices, kinds
from tests.kubernetes.builders import job
from tests.kubernetes.kubelet import gpus_of, is_live, owner_name

SERVES_SECONDS = 5


class Variety:
    def __init__(self, cluster, muster, random):
        self.cluster, self.muster, self.random = cluster, muster, random
        self.made, self.peak_gpus = Counter(), Counter()
        self.finishing, self.serving, self._since = [], {}, {}
        cluster.create(*devices.device_classes(), *devices.dra_node("dra", devices.gpus(8)))
        cluster.create(*(devices.template("two", devices.ask(2), team=team) for team in "ab"))
        cluster.create(kinds.runtime("torch", gpus=2))

    def submit(self, name, earlier):
        """`earlier` names Jobs of team a."""
        choose, suspended = self.random.choice, {"suspend": True}
        terms = {"team": choose("ab"), "interruptible": self.random.random() < 0.7}
        sweep = {"completions": 6, "completionMode": "NonIndexed", "backoffLimit": 100}
        cpus = {"resources": {"cpu": "24"}}
        makers = {
            "elastic": lambda: job(name, pods=3, gpus=4, min_pods=1, spec=sweep, **terms),
            "claims": lambda: job(name, pods=2, **devices.using("two"), **terms),
            "cpus": lambda: job(name, gpus=1, pod=cpus, array="sweep", array_limit=1, **terms),
            "follower": lambda: job(name, gpus=1, after_ok=choose(earlier or [""])),
            "JobSet": lambda: kinds.jobset(name, kinds.stage("main", name, 4, 2), **terms),
            "TrainJob": lambda: kinds.train_job(name, "torch", 2, **terms),
            "PyTorchJob": lambda: kinds.pytorch_job(name),
            "RayCluster": lambda: kinds.ray_cluster(name, 1, 2, gpus=2, autoscaling=True),
            "LeaderWorkerSet": lambda: kinds.leader_worker_set(name, 1, 2, gpus=2, gated=True),
        }
        manifest = makers[kind := choose(list(makers))]()
        if kind != "LeaderWorkerSet":
            manifest["spec"] |= {"runPolicy": suspended} if kind == "PyTorchJob" else suspended
        self.cluster.create(manifest)
        self.made[kind] += 1
        if kind in ("RayCluster", "LeaderWorkerSet"):
            self.serving[name] = manifest
        else:
            self.finishing.append(manifest)

    def tend(self):
        """Delete the services that have served, and count claims' GPUs with the others."""
        used, pods = Counter(), list(filter(is_live, dict(self.cluster.kubelet.pods).values()))
        for pod in pods:
            pin = pod["metadata"].get("annotations", {}).get(marks.PINNED)
            claimed = 2 * len(pod["spec"].get("resourceClaims", ()))
            used[pod["spec"].get("nodeName", pin)] += gpus_of(pod) + claimed
        del used[None]
        self.peak_gpus |= used
        for name in {owner_name(pod) for pod in pods if pod["status"]["phase"] == "Running"}:
            since = self._since.setdefault(name, time.monotonic())
            if name in self.serving and time.monotonic() - since > SERVES_SECONDS:
                self.cluster.delete(self.serving[name])
                del self.serving[name]

    def meddle(self):
        choose = self.random.choice
        if pods := [p for p in dict(self.cluster.kubelet.pods).values() if is_live(p)]:
            report = {"metadata": {"annotations": {CHECKPOINT: str(time.time())}}}
            self.cluster.try_patch(choose(pods) | {"apiVersion": "v1", "kind": "Pod"}, report)
        with contextlib.suppress(httpx.HTTPError):
            unended = [each["id"] for each in self.muster.get("/jobs")["jobs"]]
            path = f"/jobs/{quote(choose(unended or ['none']), safe='')}"
            booking = {"team": "b", "gpus": 8, "duration": 60}
            acts = [(f"{path}/{act}", {}) for act in ("hold", "unhold", "unhold", "requeue")]
            acts += [(f"{path}/edit", {"priority": "high"}), ("/bookings", booking)]
            path, body = choose(acts)
            if self.muster.http.post(f"/api/v1{path}", json=body).is_success:
                self.made[path.rpartition("/")[2]] += 1

    def release_holds(self):
        for each in self.muster.get("/jobs")["jobs"]:
            if each["held"]:
                self.muster.http.post(f"/api/v1/jobs/{quote(each['id'], safe='')}/unhold")

    def unfinished(self):
        def finished(manifest):
            conditions = self.cluster.get(manifest).get("status", {}).get("conditions", ())
            return {"Complete", "Completed", "Succeeded"} & {each["type"] for each in conditions}

        self.finishing = [manifest for manifest in self.finishing if not finished(manifest)]
        return [each["metadata"]["name"] for each in self.finishing] + list(self.serving)
