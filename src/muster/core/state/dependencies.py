"""Jobs that wait for other jobs: for their end, or for a place among an array's running jobs."""

from typing import TypeVar

from muster.core.api.reasons import Reason
from muster.core.api.reasons.waits import AfterOthers, ArrayLimit
from muster.core.state.records import Job

K = TypeVar("K")
V = TypeVar("V")


class Dependencies:
    def __init__(self) -> None:
        self._awaited: dict[Job, dict[str, None]] = {}
        self._followers: dict[str, dict[Job, None]] = {}
        self._let_in: dict[str, set[Job]] = {}
        self._held_back: dict[str, dict[Job, None]] = {}

    def follow(self, job: Job, others: list[str]) -> None:
        self._awaited[job] = dict.fromkeys(others)
        for other in others:
            self._followers.setdefault(other, {})[job] = None

    def obstacle(self, job: Job) -> Reason | None:
        """What still holds the job back. If nothing does, it takes a place in its array."""
        if job in self._awaited:
            return AfterOthers(tuple(self._awaited[job]))
        array, limit = job.spec.array, job.spec.array_limit
        if array and limit and job not in self._let_in.get(array, ()):
            if len(self._let_in.get(array, ())) >= limit:
                self._held_back.setdefault(array, {})[job] = None
                return ArrayLimit(limit)
            self.let_in(job)
        return None

    def let_in(self, job: Job) -> None:
        """A job that is taken over counts even if it no longer states its array's limit."""
        if job.spec.array:
            self._let_in.setdefault(job.spec.array, set()).add(job)
            _discard(self._held_back, job.spec.array, job)

    def awaits(self, job: Job) -> bool:
        return job in self._awaited

    def awaited(self, job: Job) -> tuple[str, ...]:
        return tuple(self._awaited.get(job, ()))

    def ended(self, job: Job) -> list[Job]:
        """Forget a job, and return those whose wait it bore on."""
        for other in self._awaited.pop(job, ()):
            _discard(self._followers, other, job)
        affected = list(self._followers.pop(job.id, ()))
        for follower in affected:
            _discard(self._awaited, follower, job.id)
        return affected + self.step_aside(job)

    def step_aside(self, job: Job) -> list[Job]:
        """Give up a job's place in its array, and return the one that may take it, if any."""
        if array := job.spec.array:
            _discard(self._held_back, array, job)
            if job in self._let_in.get(array, ()):
                self._let_in[array].remove(job)
                if not self._let_in[array]:
                    del self._let_in[array]
                if array in self._held_back:
                    return [next(iter(self._held_back[array]))]
        return []


def _discard(index: dict[K, dict[V, None]], key: K, member: V) -> None:
    if key in index:
        index[key].pop(member, None)
        if not index[key]:
            del index[key]
