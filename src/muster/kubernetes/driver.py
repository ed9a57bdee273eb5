"""The Kubernetes driver: it runs the watches, and passes the server's requests on."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from muster.core.api.events import NodesMayBeAdded
from muster.core.api.instructions import Instruction
from muster.core.api.model import JobSpec
from muster.driver import Driver, Host, Identity
from muster.errors import MusterError
from muster.formats.kubernetes.nodes import pool_of
from muster.formats.kubernetes.objects import Metadata, Node, Pod
from muster.formats.kubernetes.requests import as_resources, pod_request
from muster.kubernetes import editing
from muster.kubernetes.autoscaling.placeholders import STAY, Placeholders, Wanted
from muster.kubernetes.autoscaling.pools import Pools
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.connection.pulse import Pulse
from muster.kubernetes.connection.watch import Watch
from muster.kubernetes.health import NodeCare
from muster.kubernetes.identity import identify
from muster.kubernetes.launched import send_signal
from muster.kubernetes.logs import job_logs, last_output
from muster.kubernetes.provisioning import Provisioning
from muster.kubernetes.retries import Retries
from muster.kubernetes.tracking import resizing
from muster.kubernetes.tracking.tracker import Tracker
from muster.kubernetes.workloads.kind import KubeKind, KubeWorkload, delete
from muster.kubernetes.workloads.lean import lean_pod, lean_workload
from muster.kubernetes.workloads.pods import decode_pod
from muster.kubernetes.workloads.reader import JOBS, PODS, Reader
from muster.kubernetes.workloads.surroundings import Surroundings
from muster.kubernetes.writing.notices import Notices
from muster.kubernetes.writing.writes import pod_path

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.5
_PAUSE_FOR_EACH_SECOND = 10  # That a tick took. It passes over the nodes of autoscaled pools.
_NODES = "/api/v1/nodes"


class KubernetesDriver(Driver):
    keeps_jobs = True

    def __init__(self, api: Api) -> None:
        self.api = api
        self._surroundings = Surroundings()
        self._kinds: dict[str, KubeKind] = {}  # By collection. One that is followed once stays so.
        self._watches: dict[str, Watch[Any]] = {}
        self._relist = asyncio.Event()
        self._pulse = Pulse(api, self._watches.values())

    async def start(self, host: Host) -> None:
        self.host = host
        host.post(NodesMayBeAdded())
        self.tracker = self.new_tracker(host, Reader(host.policy, self._surroundings))
        index = self.index = self.tracker.index
        self._provisioning = Provisioning(self.api, host, index.room, self.tracker.writer.spawn)
        jobs = self.tracker.registry.jobs
        self._care = NodeCare(self.api, host, self.tracker.writer.spawn)
        self._retries = Retries(self.api, host, jobs, self.tracker.writer.spawn)
        self._pools = Pools(self.tracker.registry)
        self._placeholders = Placeholders(self.api, host, self.tracker.writer.spawn)
        index.room.pod_annotations = self._pod_annotations
        decode_node = msgspec.json.Decoder(Node).decode
        for watch in (
            Watch(
                self.api,
                _NODES,
                decode_node,
                index.room.node_changed,
                index.room.node_removed,
                caught_up=self._follow_pools,
            ),
            *self._provisioning.watches,
            *self._surroundings.watches(self.api, index.reread),
            self.tracker.registry.quotas.watch(self.api),
            Watch(self.api, PODS.collection, lean_pod, self._pod_changed, self._pod_removed),
        ):
            self._watches[watch.path] = watch
        await self._load(patient=False)
        self.tracker.registry.starting = False
        self._provisioning.resume()

    def new_tracker(self, host: Host, reader: Reader) -> Tracker:
        return Tracker(self.api, host, reader, Notices(self.api, host))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.tracker.notices.run())
                tasks.create_task(self._tick())
                tasks.create_task(self._pulse.run())
                while True:
                    following = [tasks.create_task(w.run()) for w in self._watches.values()]
                    await self._relist.wait()
                    self._relist.clear()
                    for task in following:
                        task.cancel()
                    await asyncio.wait(following)
                    await self._load(patient=True)
        finally:
            self.tracker.writer.close()

    def carry_out(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            self.tracker.apply(instruction)
            self._provisioning.apply(instruction)
            self._care.apply(instruction)
            self._retries.apply(instruction)

    def policy_changed(self) -> None:
        old, new = self.index.reader, Reader(self.host.policy, self._surroundings)
        scopes = [
            (set(reader.teams), reader.gpu_resources, settings.gpu_drivers, settings.kinds)
            for reader in (old, new)
            for settings in [reader.policy.kubernetes]
        ]
        if scopes[0] != scopes[1]:
            self.index.inheriting = True
            self._relist.set()
        self.index.use(new)
        self._pools.follow()

    async def cancel(self, job: str, by: str) -> None:
        """Delete the workload, so that the cancellation outlives this server."""
        if not (tracked := self.tracker.registry.jobs.get(job)):
            return
        workload, tracked.cancelled_by = tracked.workload, by
        pods = [member.pod.metadata for member in tracked.live]
        writes = [delete(pod_path(pod), pod) for pod in pods]
        for write in [delete(workload.path, workload.metadata)] if tracked.suspendable else writes:
            try:
                await self.api.request(write.method, write.path, write.body)
            except ApiError as error:
                if error.status not in (404, 409):  # It is gone already.
                    tracked.cancelled_by = ""
                    raise
        tracked.over = tracked.over or not tracked.run
        self.tracker.registry.withdraw(tracked)

    async def edit(self, before: JobSpec, after: JobSpec) -> None:
        await editing.edit(self.api, self.index, before, after)

    async def signal(self, job: str, name: str) -> None:
        await send_signal(self.api, self.index.by_id.get(job), name)

    async def logs(self, job: str, follow: bool) -> AsyncIterator[bytes]:
        if not (tracked := self.index.by_id.get(job)):
            raise MusterError(f"{job} is no longer in the cluster, and its logs went with it.")
        async for chunk in job_logs(self.api, tracked, follow):
            yield chunk

    async def last_output(self, job: str) -> AsyncIterator[bytes]:
        if tracked := self.index.by_id.get(job):
            async for output in last_output(self.api, tracked, self.index.knows):
                yield output

    def stale_for(self) -> float:
        return self._pulse.stale_for()

    async def identify(self, token: str) -> Identity | None:
        return await identify(self.api, token, self.index.reader.teams)

    async def shrink(self, job: str, wanted: dict[str, int]) -> bool:
        return await resizing.shrink(self.api, self.tracker, job, wanted)

    def job_of_pod(self, namespace: str, pod: str) -> str | None:
        return self.index.job_of_pod(namespace, pod)

    async def namespaces(self) -> dict[str, int] | None:
        def gpus_of(raw: msgspec.Raw) -> tuple[str, int]:
            pod, reader = decode_pod(raw), self.index.reader
            claimed = self._surroundings.claims.request(
                pod.metadata.namespace, pod.spec, reader.policy.kubernetes
            )
            asked = as_resources(pod_request(pod) | claimed, reader.gpu_resources)
            return pod.metadata.namespace, 0 if pod.finished else asked.gpus

        try:
            spaces = await self.api.items("/api/v1/namespaces")
            pods, _ = await self.api.snapshot(PODS.collection, gpus_of)
        except ApiError:
            return None
        found = {space["metadata"]["name"]: 0 for space in spaces}
        for namespace, gpus in pods:
            found[namespace] = found.get(namespace, 0) + gpus
        return found

    def notes(self) -> list[str]:
        notes = self._pools.notes()
        if trouble := self._placeholders.trouble:
            fix = "The chart's value `renting: true` grants the right."
            notes.append(f"Muster cannot ask for nodes or hold them. {trouble.rstrip('.')}. {fix}")
        return notes + [
            f"Muster cannot see {watch.path.rpartition('/')[2]} now. {watch.trouble}"
            for watch in self._watches.values()
            if watch.trouble
        ]

    def _follow_pools(self) -> None:
        if not self.tracker.registry.starting and self._pools.behind:
            before = self._pools.handed_over
            self._pools.follow()
            if self._pools.handed_over != before:
                self._placeholders.keep(self._wanted_placeholders())

    def _wanted_placeholders(self) -> Wanted:
        wanted = self._pools.placeholders(self._placeholders.trouble)
        return wanted | self._provisioning.placeholders()

    def _pod_changed(self, pod: Pod) -> None:
        if not (self._placeholders.take(pod) or self.index.has_seen(pod.metadata)):
            self.index.pod_changed(pod)

    def _pod_removed(self, uid: str) -> None:
        self._placeholders.drop(uid)
        self.index.pod_removed(uid)

    def _pod_annotations(self, namespace: str, node: str) -> dict[str, str]:
        """An autoscaler that evicted a pod to save a node would fail its job."""
        spec = self.index.room.spec(node)
        scaled = spec and (spec.rental or pool_of(spec.labels, self.host.policy))
        return STAY | self._provisioning.claim_for(namespace, node) if scaled else {}

    async def _tick(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(_TICK_SECONDS, _PAUSE_FOR_EACH_SECOND * took))
            began = time.thread_time()
            # The watches resume only once all is examined, which timers could put off for ever.
            if not self.index.inheriting:
                self.tracker.tick()
            self._provisioning.tick()
            self._care.tick()
            self._retries.tick()
            self._placeholders.keep(self._wanted_placeholders())
            if not self.index.inheriting and not self._watches[JOBS.collection].trouble:
                self.index.claim_strays()
            took = time.thread_time() - began

    async def _load(self, patient: bool) -> None:
        """List everything, pods before their workloads. Unless `patient`, a refusal is final."""
        for kind in self.index.reader.kinds.values():
            if kind is not PODS:
                self._follow(kind)
        for watch in self._watches.values():
            failures = 0
            while error := await _failure_to_load(watch):
                if not patient and (error.status == 401 or not error.passing):
                    raise MusterError(f"Cannot list {watch.path}. {error}")
                log.warning("Cannot list %s yet. %s", watch.path, error)
                watch.trouble, failures = str(error), failures + 1
                await asyncio.sleep(error.pause(failures))
        self._pools.follow()  # Jobs must find a pool at its full size.
        while self.index.flush():
            await asyncio.sleep(0)
        self._pools.follow()  # The nodes that have come meanwhile are for the jobs just found.
        self.index.inheriting = self._relist.is_set()

    def _follow(self, kind: KubeKind) -> None:
        path = kind.collection
        self._kinds[path] = kind

        def decode(raw: msgspec.Raw) -> KubeWorkload:
            return lean_workload(self._kinds[path], raw)

        def changed(workload: KubeWorkload) -> None:
            if self.index.has_seen(workload.metadata):
                return
            self.index.workload_changed(workload)
            claims = any(group.template.spec.resource_claims for group in workload.groups)
            if claims and workload.suspended and not self.index.knows(workload.metadata.uid):
                unreadable(workload.metadata, "its resourceClaims ask for no GPU that it can see")
            elif workload.unsupported and self.index.reader.manages(workload):
                unreadable(workload.metadata, workload.unsupported)

        def unreadable(metadata: Metadata, problem: str) -> None:
            if metadata.namespace in self.index.reader.teams:
                message = f"Muster cannot queue it: {problem.rstrip('.')}."
                self.tracker.notices.about(kind, metadata, "Invalid", message)

        if path not in self._watches:
            self._watches[path] = Watch(
                self.api,
                path,
                decode,
                changed,
                self.index.workload_removed,
                unreadable=unreadable,
                optional=kind is not JOBS,
            )


async def _failure_to_load(watch: Watch[Any]) -> ApiError | None:
    try:
        await watch.load()
    except ApiError as error:
        return error
    return None
