"""Finds out why the pods of an admitted workload are not being created.

A ResourceQuota or a missing PriorityClass leaves no trace but a `FailedCreate` Event.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain

from muster.core.api.model import Seconds
from muster.formats.kubernetes.objects import Json
from muster.formats.values import parse_timestamp
from muster.kubernetes.state.tracked import Tracked, TrackedRun
from muster.kubernetes.tracking.warnings import BySubject, Warnings
from muster.kubernetes.workloads.kind import KubeWorkload
from muster.kubernetes.workloads.reader import JOBS

_SLACK_SECONDS = 2  # An Event's time is in whole seconds, and on another machine's clock.


class MissingPods:
    def __init__(self, warnings: Warnings, refused: Callable[[Tracked, str], None]) -> None:
        """`refused` is called with the cluster's reason, if it gives one."""
        self._warnings, self._refused = warnings, refused

    def look_into(self, tracked: Tracked, run: TrackedRun) -> None:
        assert tracked.admission and run.short_since
        since = run.short_since if run.ready else tracked.admission.started
        self._warnings.ask(tracked, partial(self._hear, tracked, run, since))

    async def _hear(
        self, tracked: Tracked, run: TrackedRun, since: Seconds, warnings: BySubject
    ) -> None:
        workload = tracked.workload
        own = warnings.get(workload.metadata.uid, ())
        for event in own if workload.kind is JOBS else chain(*warnings.values()):
            if tracked.run is run and run.short_since and _tells(event, workload, since):
                self._refused(tracked, event.get("message", "its pods cannot be created"))


def _tells(event: Json, workload: KubeWorkload, since: Seconds) -> bool:
    """Whether it is a recent refusal, for this workload or a child that is named after it."""
    subject, metadata = event["involvedObject"], workload.metadata
    own = subject.get("uid") == metadata.uid or subject.get("name", "").startswith(
        f"{metadata.name}-"
    )
    if not (own and event.get("reason") == "FailedCreate" and event.get("lastTimestamp")):
        return False
    return parse_timestamp(event["lastTimestamp"]) >= since - _SLACK_SECONDS
