"""Finds out what keeps an admitted job's pods from running, once they have been created."""

from collections.abc import Callable
from functools import partial

from muster.core.api.events import StartDelayed
from muster.core.api.model import Seconds
from muster.formats.kubernetes.objects import Json, Pod
from muster.kubernetes import marks
from muster.kubernetes.connection.api import Api
from muster.kubernetes.state.tracked import Member, Tracked, TrackedRun
from muster.kubernetes.tracking.registry import Registry
from muster.kubernetes.tracking.warnings import BySubject, Warnings

_CANNOT_START = {
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
}
# A kubelet says these only in Events. Its other warnings do not keep a pod from starting.
_CANNOT_SET_UP = {"FailedAttachVolume", "FailedCreatePodSandBox", "FailedMapVolume", "FailedMount"}


class Stalls:
    def __init__(
        self,
        api: Api,
        registry: Registry,
        warnings: Warnings,
        give_up: Callable[[Tracked, str], None],
    ) -> None:
        self._api, self._warnings, self._give_up = api, warnings, give_up
        self._host, self._index = registry.host, registry.index

    def look(self, tracked: Tracked, run: TrackedRun) -> Seconds:
        """Name the cause, take the job back if it lasts, and return when to look again."""
        assert tracked.admission
        settings, now = self._host.policy.kubernetes, self._host.now()
        pending = [m for m in run.assigned.values() if m.pod.phase == "Pending" and not m.leaving]
        gates = marks.other_gates((member.pod.spec for member in pending), settings.later_gates)
        slow = now - tracked.admission.started >= settings.refused_after
        cause = marks.behind(gates)
        if not cause and slow:
            causes = (self._cause(run, member) for member in pending)
            cause = next(filter(None, causes), "")
            bound = next((member for member in pending if member.pod.spec.node_name), None)
            if bound and now - run.events_read >= settings.refused_after:
                run.events_read = now
                self._warnings.ask(tracked, partial(self._read_events, tracked, run, bound))
        if cause != run.stall:
            run.stalled_since = run.stalled_since if run.stall else now
            run.stall = cause
            self._host.post(StartDelayed(tracked.workload.id, cause))
        limit = run.stalled_since + (settings.refused_after if gates else settings.stalled_after)
        if cause and now >= limit:
            if gates and tracked.suspendable:
                tracked.meets_gates = True
                tracked.amend(parked=True)
            self._give_up(tracked, cause)
        return min(now + settings.refused_after, limit) if cause else now + settings.refused_after

    def _cause(self, run: TrackedRun, member: Member) -> str:
        pod, name = member.pod, member.pod.metadata.name
        if pod.spec.node_name:
            heard = run.last_warning[1] if run.last_warning[0] is member else ""
            return f"pod {name}: {why}" if (why := _waiting(pod) or heard) else ""
        if member.gated or self._host.scheduler.rests(member.node):
            return ""
        if gates := marks.other_gates([pod.spec], ()):
            return marks.behind(gates)
        refusal = pod.status and pod.status.condition("PodScheduled", "False")
        if refusal and refusal.reason == "SchedulerError":
            return f"pod {name} cannot be bound: {refusal.message}"
        if claims := self._index.reader.surroundings.unbound(pod.metadata.namespace, pod.spec):
            return f"PersistentVolumeClaim {claims[0]} has no volume yet"
        if pod.spec.scheduler_name != "default-scheduler":
            return f"its scheduler {pod.spec.scheduler_name} has not bound pod {name}"
        return ""

    async def _read_events(
        self, tracked: Tracked, run: TrackedRun, member: Member, warnings: BySubject
    ) -> None:
        """A warning stands until the kubelet reports progress."""
        pod = member.pod.metadata
        path, events = f"/api/v1/namespaces/{pod.namespace}/events", []
        if any(map(_of_setting_up, warnings.get(pod.uid, ()))):
            events = await self._api.items(path, fieldSelector=f"involvedObject.uid={pod.uid}")
        last = max(filter(_of_setting_up, events), key=_version, default={})
        warned = last.get("reason") in _CANNOT_SET_UP
        heard = str(last.get("message", last["reason"])) if warned else ""
        if heard or run.last_warning[1]:
            run.last_warning = member, heard
            self._index.touch(tracked)


def _waiting(pod: Pod) -> str:
    status = pod.status
    containers = (*status.init_container_statuses, *status.container_statuses) if status else ()
    for container in containers:
        if (waiting := container.state and container.state.waiting) and (
            waiting.reason in _CANNOT_START
        ):
            return f"{waiting.reason}: {waiting.message}".removesuffix(": ")
    return ""


def _of_setting_up(event: Json) -> bool:
    progress = ("SuccessfulAttachVolume", "Pulling", "Pulled", "Created", "Started")
    return event.get("reason") in (*_CANNOT_SET_UP, *progress)


def _version(event: Json) -> int:
    """An Event that repeats is updated, so this orders them by their last occurrence."""
    return int(event["metadata"]["resourceVersion"])
