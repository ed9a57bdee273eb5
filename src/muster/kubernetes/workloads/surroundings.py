"""The other objects that decide what a template's pods will ask for, and where they can run."""

from collections.abc import Callable
from typing import Any

import msgspec

from muster.formats.kubernetes.filters import Terms, node_terms
from muster.formats.kubernetes.objects import Json, Metadata, PodSpec
from muster.formats.kubernetes.requests import Amounts, amounts
from muster.kubernetes.connection.api import Api
from muster.kubernetes.connection.shelf import Shelf
from muster.kubernetes.connection.watch import Watch
from muster.kubernetes.dra.claims import Claims
from muster.kubernetes.workloads.kind import KubeWorkload
from muster.kubernetes.workloads.parents import Parents

Topic = tuple[str, str]
"""A namespace, or "" for all, and what has changed in it, or "" for what bears on any workload."""
DEVICES, PARENTS = "resourceClaims", "parents"


class _Setting(msgspec.Struct):
    metadata: Metadata
    spec: Json = {}
    overhead: Json = {}
    scheduling: Json = {}
    binding: str = msgspec.field(name="volumeBindingMode", default="")


class Surroundings:
    """Empty until its watches are loaded."""

    def __init__(self) -> None:
        self._limit_ranges, self._runtime_classes = Shelf(_Setting), Shelf(_Setting)
        self._claims, self._volumes = Shelf(_Setting), Shelf(_Setting)
        self._storage_classes = Shelf(_Setting)
        self.claims = Claims()
        """Those for devices."""
        self.parents = Parents()

    def watches(self, api: Api, changed: Callable[[Topic], None]) -> list[Watch[Any]]:
        def tell(item: _Setting) -> None:
            changed((item.metadata.namespace, ""))

        def of_claim(claim: _Setting) -> None:
            changed(_volume(claim.metadata.namespace, claim.metadata.name))

        def of_volume(volume: _Setting) -> None:
            if claim := volume.spec.get("claimRef"):
                changed(_volume(claim.get("namespace", ""), claim.get("name", "")))

        return [
            *self.parents.watches(api, lambda namespace: changed((namespace, PARENTS))),
            *self.claims.watches(api),
            self._limit_ranges.watch(api, "/api/v1/limitranges", tell),
            self._runtime_classes.watch(api, "/apis/node.k8s.io/v1/runtimeclasses", tell),
            self._claims.watch(api, "/api/v1/persistentvolumeclaims", of_claim),
            self._volumes.watch(api, "/api/v1/persistentvolumes", of_volume),
            self._storage_classes.watch(api, "/apis/storage.k8s.io/v1/storageclasses", tell),
        ]

    def container_defaults(self, namespace: str) -> Amounts:
        defaults: Amounts = {}
        for limit_range in self._limit_ranges.named.get(namespace, {}).values():
            for limit in limit_range.spec.get("limits") or ():
                if limit.get("type") == "Container":
                    given = limit.get("default", {}) | limit.get("defaultRequest", {})
                    defaults = amounts(given) | defaults
        return defaults

    def with_runtime_class(self, spec: PodSpec) -> PodSpec:
        if not (runtime := self._runtime_classes.get("", spec.runtime_class_name)):
            return spec
        return msgspec.structs.replace(
            spec,
            overhead=runtime.overhead.get("podFixed", {}),
            node_selector=runtime.scheduling.get("nodeSelector", {}) | spec.node_selector,
            tolerations=(*spec.tolerations, *runtime.scheduling.get("tolerations", ())),
        )

    def volume_affinities(self, namespace: str, spec: PodSpec) -> list[tuple[str, Terms]]:
        """The nodes from which each of a pod's bound volumes can be reached."""
        found = []
        for name in _claim_names(spec):
            claim = self._claims.get(namespace, name)
            volume = claim and self._volumes.get("", claim.spec.get("volumeName", ""))
            if volume and (required := volume.spec.get("nodeAffinity", {}).get("required")):
                found.append((f"volume {name}", node_terms(required["nodeSelectorTerms"])))
        return found

    def unbound(self, namespace: str, spec: PodSpec) -> list[str]:
        """A pod's claims that have no volume."""
        claims = ((name, self._claims.get(namespace, name)) for name in _claim_names(spec))
        return [name for name, claim in claims if claim and not claim.spec.get("volumeName")]

    def volume_obstacle(self, namespace: str, spec: PodSpec) -> str:
        """Why kube-scheduler would refuse the pod on every node, if its claims are a cause."""
        for name in _claim_names(spec) if self._claims.complete else ():
            if not (claim := self._claims.get(namespace, name)):
                return f"PersistentVolumeClaim {name} does not exist"
            if claim.metadata.deletion_timestamp:
                return f"PersistentVolumeClaim {name} is being deleted"
        for name in self.unbound(namespace, spec) if self._storage_classes.complete else ():
            wanted = self._claims.named[namespace][name].spec.get("storageClassName", "")
            storage = self._storage_classes.get("", wanted)
            if not (storage and storage.binding == "WaitForFirstConsumer"):
                return f"PersistentVolumeClaim {name} has no volume yet"
        return ""


def topics_of(workload: KubeWorkload) -> set[Topic]:
    """The changes after which it must be read again."""
    namespace = workload.metadata.namespace
    topics = {("", ""), (namespace, "")}
    if not workload.kind.suspend_path:
        topics.add((namespace, PARENTS))
    for spec in (group.template.spec for group in workload.templates):
        topics.update(_volume(namespace, name) for name in _claim_names(spec))
        if spec.resource_claims:
            topics |= {("", DEVICES), (namespace, DEVICES)}
    return topics


def _volume(namespace: str, claim: str) -> Topic:
    return namespace, f"volume {claim}"


def _claim_names(spec: PodSpec) -> list[str]:
    sources = (volume.persistent_volume_claim for volume in spec.volumes)
    return [source.claim_name for source in sources if source]
