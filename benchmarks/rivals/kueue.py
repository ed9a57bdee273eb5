"""Real Kueue on a real control plane, with a stand-in for the kubelets."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.race import contenders
from benchmarks.race.manifests import job_manifest, node_manifest
from tests.kubernetes.control_plane import ControlPlane, Refused, eventually
from tests.kubernetes.kubelet import Kubelet, owner_name
from tests.referee.scenario import Job, Scenario

QUIET = 1.5
"""Real seconds with no write that show the cluster at rest. Its controllers batch for one."""


class Kueue:
    """As configured, no decision depends on a clock. So time stands still while Kueue works."""

    def __init__(self, scenario: Scenario, plane: ControlPlane, kubelet: Kubelet) -> None:
        self._jobs, self._plane, self._kubelet = scenario.jobs, plane, kubelet
        self._finished: set[str] = set()

    def advance(self, due: float) -> float:
        return due

    def submit(self, job: Job) -> None:
        path = f"/apis/batch/v1/namespaces/{job.team}/jobs"
        self._plane.request("POST", path, job_manifest(job, suspend=True))

    def finish(self, job: Job) -> None:
        self._finished.add(job.name)

    def running(self) -> dict[str, Hashable]:
        version, changed, deadline = None, time.monotonic(), time.monotonic() + 300
        while time.monotonic() < changed + QUIET:
            if changed > deadline:
                raise RuntimeError("the cluster does not come to rest")
            for pod in self._pods():
                if owner_name(pod) in self._finished:
                    with contextlib.suppress(Refused):  # It was stopped at that very moment.
                        self._kubelet.set_phase(pod, "Succeeded")
            time.sleep(0.4)
            latest = self._plane.request("GET", "/api/v1/secrets")["metadata"]["resourceVersion"]
            if latest != version:
                version, changed = latest, time.monotonic()
        uids = defaultdict(set)
        for pod in self._pods():
            uids[owner_name(pod)].add(pod["metadata"]["uid"])
        return {j: frozenset(own) for j, own in uids.items() if len(own) == self._jobs[j].pods}

    def _pods(self) -> Iterator[dict[str, Any]]:
        for pod in self._kubelet.pods.copy().values():
            if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]:
                yield pod


@contextlib.contextmanager
def start(scenario: Scenario, folder: Path, release: Path) -> Iterator[Kueue]:
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(folder, "job")
        stack.callback(plane.stop)
        plane.start()
        for team in scenario.teams:
            plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": team}})
        for node in scenario.nodes.values():
            plane.request("POST", "/api/v1/nodes", node_manifest(node))
        stack.enter_context(contenders.kueue(plane, release, scenario, "BestEffortFIFO", fair=True))

        def active() -> bool:
            queues = plane.request("GET", "/apis/kueue.x-k8s.io/v1beta2/clusterqueues")["items"]
            conditions = (queue.get("status", {}).get("conditions", []) for queue in queues)
            return all(any(each["status"] == "True" for each in own) for own in conditions)

        eventually(active, explain=(folder / "contender.log").read_text)
        kubelet = Kubelet(plane)
        stack.callback(kubelet.stop)
        yield Kueue(scenario, plane, kubelet)
