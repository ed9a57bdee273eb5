"""The empty cluster, against which any replica can tell whether a job could ever run."""

from typing import Any

import msgspec

from muster.core.api.events import NodeRemoved, NodesMayBeAdded, NodeUpdated
from muster.core.api.model import JobSpec, NodeSpec
from muster.core.api.reasons import Reason
from muster.core.scheduler import Scheduler
from muster.driver import Host
from muster.formats.kubernetes.objects import Node
from muster.formats.kubernetes.pools import at_full_size
from muster.kubernetes.connection.api import Api
from muster.kubernetes.connection.watch import Watch
from muster.kubernetes.dra.inventory import Inventory


class Feasibility:
    def __init__(self, host: Host, inventory: Inventory | None = None) -> None:
        self._host, self._inventory = host, inventory or Inventory()
        self._inventory.slices_changed = self._describe
        self._names: dict[str, str] = {}  # By UID.
        self._parts: dict[str, list[NodeSpec]] = {}
        self._nodes: dict[str, Node] = {}
        self._scheduler: Scheduler | None = None
        self._given: dict[str, NodeSpec] = {}  # What that scheduler has been told.
        self._stale = False

    def watch(self, api: Api) -> Watch[Any]:
        decode = msgspec.json.Decoder(Node).decode
        return Watch(api, "/api/v1/nodes", decode, self._changed, self._removed)

    def refusal(self, spec: JobSpec) -> Reason | None:
        policy, now = self._host.policy, self._host.now()
        if not self._scheduler or self._scheduler.policy is not policy:
            self._scheduler, self._given, self._stale = Scheduler(policy), {}, True
            self._scheduler.handle(NodesMayBeAdded(), now)
            for name in self._nodes:
                self._describe(name)
        if self._stale:
            present = [part for parts in self._parts.values() for part in parts]
            parts = {part.name: part for part in at_full_size(present, policy)}
            for name in self._given.keys() - parts.keys():
                self._scheduler.handle(NodeRemoved(name), now)
            for name, part in parts.items():
                if (before := self._given.get(name)) is not part and before != part:
                    self._scheduler.handle(NodeUpdated(part), now)
            self._scheduler.decide(now)  # Which forgets the nodes that were removed.
            self._given, self._stale = parts, False
        return self._scheduler.refusal(spec)

    def _changed(self, node: Node) -> None:
        name = self._names[node.metadata.uid] = node.metadata.name
        self._nodes[name] = node
        self._describe(name)

    def _describe(self, name: str) -> None:
        if node := self._nodes.get(name):
            parts = self._inventory.describe(node, self._host.policy)
            if parts != self._parts.get(name):
                self._parts[name], self._stale = parts, True

    def _removed(self, uid: str) -> None:
        if node := self._nodes.pop(name := self._names.pop(uid, ""), None):
            self._inventory.forget(node)
            self._stale = True
            del self._parts[name]
