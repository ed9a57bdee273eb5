"""Pods that do nothing, through which Muster speaks to any autoscaler.

One that asks for a node wants all its GPUs, and so stays pending until the autoscaler adds one. One
that holds a node takes nothing there, but may not be evicted. No two share a node.
"""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import asdict
from typing import Any

import msgspec

from muster.driver import Host
from muster.formats.kubernetes.filters import REQUIRED
from muster.formats.kubernetes.nodes import HOSTNAME_LABEL
from muster.formats.kubernetes.objects import Json, Pod
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.workloads.kind import delete
from muster.policy.kubernetes import Toleration

log = logging.getLogger(__name__)

LABEL = "muster/placeholder"
STAY = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
"""The annotations of a pod whose node no autoscaler may remove."""

Wanted = dict[str, Json]
"""By each pod's name, the part of its spec that says where it goes."""

_PAUSE_SECONDS = 0.5  # For the watch to catch up.
_RETRY_SECONDS = 5
_HARMLESS = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def asking(
    nodes: int, labels: dict[str, str], resource: str, gpus: int, tolerations: Iterable[Toleration]
) -> Wanted:
    """The names follow from the kind of node, so that a new server goes on with the same pods."""
    tolerated = (Toleration(resource, "Exists", effect="NoSchedule"), *tolerations)
    others = {"matchExpressions": [{"key": LABEL, "operator": "Exists"}]}
    term = {"topologyKey": HOSTNAME_LABEL, "labelSelector": others}
    spec = {
        "nodeSelector": labels,
        "tolerations": [{k: v for k, v in asdict(each).items() if v} for each in tolerated],
        "affinity": {"podAntiAffinity": {REQUIRED: [term]}},
        "containers": [{"resources": {"limits": {resource: str(gpus)}}}],
    }
    return {f"muster-ask-{_digest(spec)}-{number}": spec for number in range(nodes)}


def holding(nodes: Iterable[str]) -> Wanted:
    rest = {"tolerations": [{"operator": "Exists"}], "containers": [{}]}
    return {f"muster-hold-{_digest(node)}": {"nodeName": node} | rest for node in nodes}


class Placeholders:
    def __init__(
        self, api: Api, host: Host, spawn: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        self.trouble = ""
        """Why the last of them could not be created, while any is lacking."""
        self._api, self._host, self._spawn = api, host, spawn
        self._namespace = api.credentials.namespace
        self._path = f"/api/v1/namespaces/{self._namespace}/pods"
        self._pods: dict[str, Pod] = {}  # By UID.
        self._wanted: Wanted | None = None
        self._owners: list[Json] | None = None
        self._busy = False
        self._deleted: set[str] = set()  # UIDs, from when a delete is sent until the pod is gone.

    def take(self, pod: Pod) -> bool:
        """Return whether it is a placeholder. Those take no room, since they make way at once."""
        own = pod.metadata.namespace == self._namespace and LABEL in pod.metadata.labels
        if own:
            self._pods[pod.metadata.uid] = pod
            self._withdraw([pod])  # Its node may have come while it was being created.
        return own

    def drop(self, uid: str) -> None:
        self._pods.pop(uid, None)
        self._deleted.discard(uid)

    def keep(self, wanted: Wanted) -> None:
        """Begin to make these the only ones. One that has found its node has done its asking."""
        self._wanted = wanted
        self._withdraw(self._pods.values())
        names = {pod.metadata.name for pod in self._pods.values()}
        lacking = {name: spec for name, spec in wanted.items() if name not in names}
        spent = [
            pod
            for pod in self._pods.values()
            if pod.metadata.name not in wanted
            or pod.finished
            or pod.spec.node_name != wanted[pod.metadata.name].get("nodeName", "")
        ]
        self.trouble = self.trouble if lacking else ""
        if (lacking or spent) and not self._busy and self._api.may_write():
            self._busy = True
            self._spawn(self._write(lacking, spent))

    def _withdraw(self, pods: Iterable[Pod]) -> None:
        """An ask that outlived its need would bring one more node, once jobs fill the others."""
        if self._wanted is not None and self._api.may_write():
            for pod in pods:
                if not pod.spec.node_name and pod.metadata.name not in self._wanted:
                    self._spawn(self._delete(pod))

    async def _write(self, lacking: Wanted, spent: list[Pod]) -> None:
        """In this order, there are never too many that ask, and no held node is ever bare."""
        pause: float = _PAUSE_SECONDS
        try:
            await asyncio.gather(*(self._delete(pod) for pod in spent if not pod.spec.node_name))
            for holders in (True, False):
                names = [name for name, spec in lacking.items() if ("nodeName" in spec) == holders]
                errors = await asyncio.gather(*(self._create(n, lacking[n]) for n in names))
                if error := next(filter(None, errors), None):
                    if not self.trouble:
                        log.warning("Cannot create a placeholder pod. %s", error)
                    self.trouble, pause = str(error), _RETRY_SECONDS
            await asyncio.gather(*(self._delete(pod) for pod in spent if pod.spec.node_name))
            await asyncio.sleep(pause)
        finally:
            self._busy = False

    async def _create(self, name: str, place: Json) -> ApiError | None:
        image = self._host.policy.kubernetes.placeholder_image
        container = {"name": "pause", "image": image, "securityContext": _HARMLESS}
        spec = place | {
            "containers": [place["containers"][0] | container],
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
        }
        labels = {LABEL: "hold" if "nodeName" in place else "ask"}
        try:
            metadata = {"name": name, "labels": labels, "annotations": STAY}
            owners = {"ownerReferences": await self._own_account()}
            await self._api.request(
                "POST", self._path, {"metadata": metadata | owners, "spec": spec}
            )
        except ApiError as error:
            return None if error.status == 409 else error
        return None

    async def _delete(self, pod: Pod) -> None:
        if (uid := pod.metadata.uid) in self._deleted or uid not in self._pods:
            return
        self._deleted.add(uid)
        write = delete(f"{self._path}/{pod.metadata.name}", pod.metadata)
        try:
            await self._api.request(write.method, write.path, write.body)
        except ApiError:
            self._deleted.discard(uid)  # It is tried again for as long as the pod is there.

    async def _own_account(self) -> list[Json]:
        """Muster's service account owns them, so that none holds a node after an uninstall."""
        if self._owners is None:
            review = await self._api.json(
                "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}
            )
            user = review["status"]["userInfo"]
            home, _, name = user["username"].rpartition(":")
            owner = {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "name": name,
                "uid": user.get("uid"),
            }
            self._owners = [owner] if home == f"system:serviceaccount:{self._namespace}" else []
        return self._owners


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
