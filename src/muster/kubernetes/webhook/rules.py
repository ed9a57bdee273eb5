"""What the webhook does to each request: `hold` may edit a workload, and `check` may refuse."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from muster.core.api.model import JobSpec
from muster.core.api.reasons import Reason
from muster.errors import MusterError
from muster.formats.kubernetes.objects import Json, Part
from muster.formats.kubernetes.options import pod_group
from muster.formats.kubernetes.requests import excess
from muster.kubernetes import marks, unmarking
from muster.kubernetes.webhook import makers, reapplying
from muster.kubernetes.webhook.makers import MAKERS
from muster.kubernetes.workloads.kind import KubeWorkload, pointer, put
from muster.kubernetes.workloads.leader_workers import in_set
from muster.kubernetes.workloads.reader import JOBS, LEADER_WORKERS, PODS, Reader

_REPLICA_OWNERS = ("ReplicaSet", "StatefulSet", "ReplicationController")


class User(Part):
    username: str


class KindName(Part):
    kind: str
    group: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.group, self.kind


class Options(Part):
    field_manager: str = ""


class AdmissionRequest(Part):
    uid: str
    kind: KindName
    namespace: str
    user_info: User
    object: Json
    old_object: Json | None = None
    options: Options | None = None


def any_of(patterns: tuple[str, ...]) -> str:
    """A regular expression, valid in CEL too, for patterns in which `*` stands for any text."""
    return f"^({'|'.join(re.escape(p).replace(re.escape('*'), '.*') for p in patterns)})$"


def team_accounts_pattern(reader: Reader) -> str:
    """Members can give a service account of their own any name, so these are never controllers."""
    return f"^system:serviceaccount:({'|'.join(map(re.escape, sorted(reader.teams)))}):"


class Rules:
    """Both steps raise `MusterError` to refuse a request."""

    def __init__(self, reader: Reader, refusal: Callable[[JobSpec], Reason | None]) -> None:
        self._reader, self._refusal = reader, refusal
        self._controllers = re.compile(any_of(reader.policy.kubernetes.controllers))
        self._team_accounts = re.compile(team_accounts_pattern(reader))

    def hold(self, request: AdmissionRequest) -> list[Json]:
        """Return the JSON patch that makes a new workload wait for the queue."""
        if not self._concerns(request) or request.kind.key in MAKERS:
            return []
        workload = self._read(request, request.object)
        if request.old_object:
            return self._hold_applied(request, self._read(request, request.old_object), workload)
        if self._is_true_child(request, workload):
            return self._hold_child(workload)
        # A copy made with `kubectl get -o yaml` carries the marks of its original.
        edits = unmarking.annotation_removals(workload) + unmarking.inner_removals(workload)
        if not self._is_queued(workload):
            return edits
        if workload.kind is PODS:
            _check_unbound(workload)
            edits += unmarking.unpinning(workload.groups[0]) + unmarking.gating(workload, True)
        else:
            edits.append(_setting(request.object, workload.kind.suspend_path.split("."), True))
        stamp = _setting(request.object, ["metadata", "annotations", marks.USER], self._by(request))
        return [*edits, stamp]

    def check(self, request: AdmissionRequest) -> list[Json]:
        """Refuse what could never run, or goes around the queue. The patch is always empty."""
        if not self._concerns(request):
            return []
        if request.kind.key in MAKERS:
            self._check_maker(request)
        elif request.old_object is None:
            self._check_new(request, self._read(request, request.object))
        elif not self._from_controller(request):
            old, new = (self._read(request, o) for o in (request.old_object, request.object))
            self._check_edit(old, new)
        return []

    def _hold_applied(
        self, request: AdmissionRequest, old: KubeWorkload, new: KubeWorkload
    ) -> list[Json]:
        """A manifest has no say in whether a job runs, unless it outgrows its admission."""
        manager = request.options.field_manager if request.options else ""
        named = any(fnmatchcase(manager, p) for p in self._reader.policy.kubernetes.appliers)
        applied = named or reapplying.is_server_side(manager, request.object)
        if not applied or not self._is_queued(old) or self._reader.is_child(old):
            return []
        edits = reapplying.restoring(old, new)
        if old.kind is PODS or old.suspended == new.suspended or self._outgrows(old, new):
            return edits
        return [*edits, _setting(request.object, old.kind.suspend_path.split("."), old.suspended)]

    def _outgrows(self, old: KubeWorkload, new: KubeWorkload) -> bool:
        """Whether a running job must queue again to become this."""
        if old.suspended or old.outcome:
            return False
        earlier, spec = self._spec(old), self._spec(new)
        better = earlier and spec and _betters(earlier, spec, self._reader)
        return bool(better) or self._grows(old, new)

    def _hold_child(self, child: KubeWorkload) -> list[Json]:
        """An operator may make pods from a template that Muster has not gated."""
        of_job = self._reader.owner_kind(child.metadata) is JOBS
        if child.kind is not PODS or of_job or child.metadata.owned_by("", "Node"):
            return []
        return unmarking.gating(child, True) if self._reader.uses_gpus(child) else []

    def _concerns(self, request: AdmissionRequest) -> bool:
        known = request.kind.kind in self._reader.kinds or request.kind.key in MAKERS
        return known and request.namespace in self._reader.teams

    def _read(self, request: AdmissionRequest, document: Json) -> KubeWorkload:
        metadata = (document.get("metadata") or {}) | {"namespace": request.namespace}
        return _dated(self._reader.read(request.kind.kind, document | {"metadata": metadata}))

    def _from_controller(self, request: AdmissionRequest) -> bool:
        name = request.user_info.username
        return bool(self._controllers.match(name)) and not self._team_accounts.match(name)

    def _by(self, request: AdmissionRequest) -> str:
        return "" if self._from_controller(request) else request.user_info.username

    def _is_true_child(self, request: AdmissionRequest, workload: KubeWorkload) -> bool:
        """Whether a controller made it as a part of something else, which is what gets queued."""
        owner = workload.metadata.controller
        if owner and owner.kind == "Node":  # The mirror of a pod that runs already.
            return request.user_info.username.startswith("system:node:")
        if owner and owner.kind in (*_REPLICA_OWNERS, "DaemonSet"):
            return False
        return self._from_controller(request) and self._reader.is_child(workload)

    def _is_queued(self, workload: KubeWorkload) -> bool:
        in_group = workload.kind is PODS and bool(pod_group(workload.metadata))
        asks = in_group or self._reader.asks_to_queue(workload)
        return asks or self._reader.uses_gpus(workload) or self._is_with_gpus(workload)

    def _is_with_gpus(self, pod: KubeWorkload) -> bool:
        """Whether it is in a LeaderWorkerSet's group that has GPUs, or may have."""
        if not in_set(pod.metadata):
            return False
        template = self._reader.surroundings.parents.group_template(pod.metadata)
        group = template and LEADER_WORKERS.describe(pod.metadata, template, "", None)
        return not group or self._reader.uses_gpus(group)

    def _check_new(self, request: AdmissionRequest, workload: KubeWorkload) -> None:
        if self._is_true_child(request, workload) or not self._is_queued(workload):
            return
        self._check_standalone(workload)
        # Only a later webhook can have undone what `hold` did.
        if not workload.suspended:
            raise MusterError(
                "This asks for GPUs but is not held for the queue. Another webhook may have "
                "changed it: create it suspended, or a pod with the gate muster/admission."
            )
        for (at, key), value in unmarking.all_marks(workload).items():
            if (at, key, value) != ("", marks.USER, self._by(request)):
                raise MusterError(f"Only Muster may set {key}.")
        self._check_possible(workload)

    def _check_maker(self, request: AdmissionRequest) -> None:
        """Say now what would otherwise be said only to its controller."""
        maker = request.kind.key
        if makers.terms(maker, request.object) == makers.terms(maker, request.old_object):
            return
        for workload in makers.made_by(maker, request.object, self._reader):
            workload.metadata.namespace = request.namespace
            if self._reader.uses_gpus(workload):
                if request.kind.kind == "DaemonSet":
                    raise MusterError(_NO_DAEMONS)
                self._check_possible(_dated(workload))

    def _check_standalone(self, workload: KubeWorkload) -> None:
        owner = workload.metadata.controller
        if owner and owner.kind == "DaemonSet":
            raise MusterError(_NO_DAEMONS)
        if self._reader.is_child(workload):
            raise MusterError(
                "Its owner or labels say that it is part of another workload, but that kind's "
                "controller did not create it. Remove them, or add the controller's user to "
                "kubernetes.controllers in the policy."
            )

    def _check_possible(self, workload: KubeWorkload) -> None:
        if not workload.kind.suspend_path:
            _check_unbound(workload)
        spec = self._reader.spec(workload)
        if spec.groups and (reason := self._refusal(spec)):
            raise MusterError(" ".join(filter(None, (reason.sentence(), reason.advice()))))

    def _check_edit(self, old: KubeWorkload, new: KubeWorkload) -> None:
        before, after = unmarking.all_marks(old), unmarking.all_marks(new)
        if changed := sorted(key for (_, key), _ in before.items() ^ after.items()):
            raise MusterError(
                f"Only Muster may set or remove {changed[0]}. To keep it, edit with "
                "`kubectl apply`, `patch` or `edit`."
            )
        if old.outcome or not (self._is_queued(old) or self._is_queued(new)):
            return
        if self._belonging(old) != self._belonging(new):
            raise MusterError("It cannot join or leave another workload or a pod group.")
        if old.suspended and not new.suspended:
            action = "remove its gate" if old.kind is PODS else "unsuspend it"
            raise MusterError(f"Only Muster may {action}. To see why it waits: muster why {old.id}")
        if not new.suspended:
            self._check_running(old, new)
        if self._reader.manages(new) and (spec := self._spec(new)) != self._spec(old):
            if spec is None or new.suspended:
                self._check_possible(new)
            elif (earlier := self._spec(old)) and _betters(earlier, spec, self._reader):
                raise MusterError(
                    "A running job cannot change its team, raise its priority or stop being "
                    "interruptible. Suspend it in the same edit, and it will queue again on the "
                    "new terms."
                )

    def _check_running(self, old: KubeWorkload, new: KubeWorkload) -> None:
        if self._grows(old, new):
            raise MusterError(
                "A running job cannot grow. Suspend it in the same edit, and it will queue "
                "again at its new size."
            )
        gated = {group.pointer for group in old.templates if marks.gated(group.template.spec)}
        if any(g.pointer in gated and not marks.gated(g.template.spec) for g in new.templates):
            raise MusterError(f"Only Muster may remove the gate {marks.GATE}.")

    def _grows(self, old: KubeWorkload, new: KubeWorkload) -> bool:
        earlier = {group.pointer: group for group in old.groups}
        for group in new.groups:
            was = earlier.get(group.pointer)
            request = self._reader.request(new, group)
            if not was or group.pods > was.pods or excess(request, self._reader.request(old, was)):
                return True
        return False

    def _belonging(self, workload: KubeWorkload) -> tuple[object, ...]:
        if workload.kind is PODS:
            return self._reader.owner(workload.metadata), pod_group(workload.metadata)
        return (self._reader.is_child(workload),)

    def _spec(self, workload: KubeWorkload) -> JobSpec | None:
        try:
            return self._reader.spec(workload)
        except MusterError:
            return None


_NO_DAEMONS = "A DaemonSet cannot be queued, so it may not ask for GPUs here. Use a Deployment."


def _dated(workload: KubeWorkload) -> KubeWorkload:
    metadata = workload.metadata
    metadata.creation_timestamp = metadata.creation_timestamp or datetime.now(UTC)
    return workload


def _check_unbound(pods: KubeWorkload) -> None:
    if any(group.template.spec.node_name for group in pods.groups):
        raise MusterError("nodeName goes around the queue. Use a nodeSelector instead.")


def _betters(old: JobSpec, new: JobSpec, reader: Reader) -> bool:
    """Whether a job would have better terms than those on which it was admitted."""
    team = reader.policy.teams.get(old.team)
    usual = bool(team and team.interruptible)
    was, now = (usual if s.interruptible is None else s.interruptible for s in (old, new))
    return new.team != old.team or new.priority > old.priority or (was and not now)


def _setting(document: Json, keys: list[str], value: object) -> Json:
    """The JSON patch operation that sets a field, whichever of its parents exist."""
    depth = 0
    while depth < len(keys) - 1 and isinstance(document.get(keys[depth]), dict):
        document, depth = document[keys[depth]], depth + 1
    for key in reversed(keys[depth + 1 :]):
        value = {key: value}
    return put(pointer(*keys[: depth + 1]), value)
