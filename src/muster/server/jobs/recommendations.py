"""Smaller requests for work that is run again and again, from what its earlier runs used."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from muster.core.api.model import JobSpec
from muster.policy import Rightsizing

LATEST = 20
"""How many of a kind of work's latest runs count."""
WORTHWHILE = 0.9
"""CPU and memory are left alone unless they can go below this share of the request."""
_CPU_STEP, _MEMORY_STEP = 100, 64 * 2**20
# No word may fit two of the alternatives, or a name with n such words takes 2**n steps.
_SERIAL = re.compile(r"([-_.](\d+|(?=[a-z]+\d|\d+[a-z])[a-z\d]{5,}|[bcdfghj-np-tv-xz]{5}))+$")


class Size(NamedTuple):
    """Of one pod. As a use, None means that it was not measured."""

    gpus: int | None
    cpu_millis: int | None
    memory_bytes: int | None


class WorkKey(NamedTuple):
    """Jobs are the same work if all of this is the same."""

    team: str
    user: str
    name: str  # Without a serial number or a generated ending.
    pods: int
    asked: Size


class MeasuredRun(NamedTuple):
    spec: JobSpec
    facts: Mapping[str, Any]
    succeeded: bool


class Sizing(NamedTuple):
    runs: int
    used: Size
    size: Size


def work_of(spec: JobSpec, facts: Mapping[str, Any]) -> WorkKey | None:
    """None for a job with several kinds of pod, whose use is not measured kind by kind."""
    if len(spec.groups) != 1:
        return None
    group = spec.groups[0]
    asked = Size(group.gpus, group.cpu_millis, group.memory_bytes)
    if "rightsized_from" in facts:
        asked = Size(**facts["rightsized_from"])
    return WorkKey(spec.team, spec.user, _SERIAL.sub("", spec.name), group.pods, asked)


def recommend(newest_first: Iterable[MeasuredRun], rules: Rightsizing) -> dict[WorkKey, Sizing]:
    uses: dict[WorkKey, list[Size]] = {}
    voided = set()
    for spec, facts, succeeded in newest_first:
        if not (work := work_of(spec, facts)) or work in voided:
            continue
        seen = uses.setdefault(work, [])
        if succeeded and len(seen) < max(LATEST, rules.runs):
            seen.append(Size(*(facts.get(f"{field}_used") for field in Size._fields)))
        elif not succeeded and "rightsized_from" in facts:
            voided.add(work)  # The smaller size may be why it failed, so the evidence starts over.
    found = {work: _judge(work.asked, seen, rules) for work, seen in uses.items()}
    return {work: advice for work, advice in found.items() if advice.size != work.asked}


def _judge(asked: Size, seen: list[Size], rules: Rightsizing) -> Sizing:
    def peak(index: int) -> int | None:
        amounts = [amount for size in seen if (amount := size[index]) is not None]
        return max(amounts) if len(amounts) >= rules.runs else None

    def fitted(request: int | None, use: int | None, step: int) -> int | None:
        if not request or use is None:
            return request
        enough = max(1, math.ceil(round(use * (1 + rules.headroom)) / step)) * step
        return enough if enough < WORTHWHILE * request else request

    used = Size(peak(0), peak(1), peak(2))
    size = Size(
        # If no GPU was ever seen busy, the readings say nothing about how many it needs.
        min(asked.gpus, used.gpus) if asked.gpus and used.gpus else asked.gpus,
        fitted(asked.cpu_millis, used.cpu_millis, _CPU_STEP),
        fitted(asked.memory_bytes, used.memory_bytes, _MEMORY_STEP),
    )
    return Sizing(sum(any(n is not None for n in each) for each in seen), used, size)
