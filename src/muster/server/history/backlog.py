"""Who holds how much of a single machine's queue, so that nobody can fill it for the others."""

import sys
from collections import Counter
from dataclasses import dataclass

from muster.core.api.model import JobSpec
from muster.driver import Launch
from muster.errors import MusterError
from muster.policy.server import RequestLimits
from muster.server.history.record import JobRecord

JOB_BYTES = 2_000  # About what a waiting job takes, in the core and in its record.
DEPENDENCY_BYTES = 100  # And for each job that it waits for.


@dataclass(slots=True)
class _Held:
    user: str
    team: str
    once: int  # Bytes, as the next one is.
    each: int
    jobs: int = 0


class Backlog:
    def __init__(self) -> None:
        self._submissions: dict[int | None, _Held] = {}
        self._jobs = Counter[tuple[str, str]]()  # By user and team, for those who hold any.
        self._bytes = Counter[str]()  # By user.

    def check(self, spec: JobSpec, launch: Launch, jobs: int, limits: RequestLimits) -> None:
        """Refuse a submission of so many jobs, if there is no room for it."""
        holder = spec.user, spec.team
        if self._jobs.total() + jobs > limits.waiting_jobs:
            share = limits.waiting_jobs // (len(self._jobs) + (holder not in self._jobs))
            if self._jobs[holder] + jobs > max(share, min(limits.waiting_jobs, 1)):
                raise MusterError(
                    f"The queue would pass its limit of {limits.waiting_jobs:,} jobs, and "
                    f"{spec.user} would hold more than an equal share of it. Let it drain, or "
                    "raise server.limits.waiting_jobs in the policy."
                )
        new = _held(spec, launch)
        if self._bytes[spec.user] + new.once + jobs * new.each > limits.waiting_mib * 2**20:
            raise MusterError(
                f"The unended jobs of {spec.user} would take over {limits.waiting_mib:g} MiB of "
                "the server's memory. Let some end, submit alike jobs as an array, or raise "
                "server.limits.waiting_mib in the policy."
            )

    def add(self, record: JobRecord, launch: Launch) -> None:
        if (held := self._submissions.get(record.submission)) is None:
            held = self._submissions[record.submission] = _held(record.spec, launch)
            self._bytes[held.user] += held.once
        held.jobs += 1
        self._jobs[held.user, held.team] += 1
        self._bytes[held.user] += held.each

    def remove(self, record: JobRecord) -> None:
        if held := self._submissions.get(record.submission):
            held.jobs -= 1
            self._jobs[held.user, held.team] -= 1
            self._bytes[held.user] -= held.each
            if not held.jobs:
                del self._submissions[record.submission]
                self._bytes[held.user] -= held.once
            if not self._jobs[held.user, held.team]:
                del self._jobs[held.user, held.team]


def weight(value: object) -> int:
    """About how many bytes of memory a JSON-like value takes."""
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(weight, (*value, *value.values())))
    if isinstance(value, list | tuple):
        return sys.getsizeof(value) + sum(map(weight, value))
    return sys.getsizeof(value)


def _held(spec: JobSpec, launch: Launch) -> _Held:
    awaited = spec.after_ok + spec.after_any
    texts = launch.command, launch.directory, launch.environment, launch.script, launch.settings
    once = weight((*texts, spec.labels, spec.classes, spec.speeds, awaited))
    return _Held(spec.user, spec.team, once, JOB_BYTES + DEPENDENCY_BYTES * len(awaited))
