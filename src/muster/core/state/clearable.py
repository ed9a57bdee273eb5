"""An index of how many GPUs each node would have free if its interruptible jobs left."""

from muster.core.api.model import Health, Priority
from muster.core.state.cluster import Cluster, NodeIndex
from muster.core.state.records import Node


class Clearable:
    """An upper bound that spares the search for victims most nodes. It is updated when read."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._indexes = (NodeIndex(), NodeIndex(), NodeIndex())
        self._smallest = NodeIndex()  # By the GPUs of its smallest pod that may be stopped.

    def up_to(self, priority: int) -> NodeIndex:
        """Counting jobs of at most this priority."""
        self._catch_up()
        return self._indexes[min(priority, Priority.HIGH)]

    def too_large_to_move(self, gpus: int) -> int:
        """The nodes where no such job has a pod that so many free GPUs would hold."""
        self._catch_up()
        return self._smallest.at_least(gpus + 1)

    def _catch_up(self) -> None:
        cluster = self._cluster
        if cluster.changed:
            for node in cluster.each(cluster.changed):
                self._update(node)
            cluster.changed = 0

    def _update(self, node: Node) -> None:
        gpus, smallest = [node.free + len(node.devices), 0, 0, 0], node.spec.gpus
        for job, load in node.jobs.items():
            run = job.run
            if run and not run.notice and (job.interruptible or run.stop):
                gpus[0 if run.stop else job.priority] += load[1]
                if run.shape.lead.gpus < smallest:
                    smallest = run.shape.lead.gpus
        low, normal, every = self._indexes
        if node.health is Health.UP:
            low.set(node, max(0, gpus[0]))
            normal.set(node, max(0, gpus[0] + gpus[1]))
            every.set(node, max(0, sum(gpus)))
            self._smallest.set(node, smallest)
        else:
            self.forget(node)

    def forget(self, node: Node) -> None:
        for index in (*self._indexes, self._smallest):
            index.forget(node)
