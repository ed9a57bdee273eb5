"""Reads dcgm-exporter's series from Prometheus."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from muster.core.api.policy.governance import Telemetry
from muster.errors import MusterError

PATIENCE = 20
MEMORY = "DCGM_FI_DEV_FB_USED"
BLANK = 2**31 - 16
"""From here up, DCGM's numbers mean that it has no value."""

Series = tuple[dict[str, str], float]
Device = tuple[str, str]
"""A pod, and one of its GPUs."""


class Reading(NamedTuple):
    """One GPU over one interval. Activity is from 0 to 1."""

    peak: float
    mean: float
    memory_mib: float = 0


class _Sample(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Data(msgspec.Struct):
    result: list[_Sample] = []


class _Answer(msgspec.Struct):
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


async def query(telemetry: Telemetry, promql: str) -> list[Series]:
    import aiohttp

    address = telemetry.prometheus.rstrip("/")
    token = os.environ.get(telemetry.token_variable, "").strip()
    if telemetry.token_variable and not token:
        raise MusterError(f"The environment variable {telemetry.token_variable} is not set.")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=PATIENCE)) as session,
            session.post(
                f"{address}/api/v1/query",
                data={"query": promql},
                headers=headers,
                allow_redirects=False,
            ) as response,
        ):
            status, body = response.status, await response.read()
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise MusterError(f"{address} cannot be reached ({type(error).__name__}).") from None
    try:
        return read_answer(body)
    except MusterError as error:
        raise MusterError(f"{address} answered with status {status}: {error}") from None


def read_answer(body: bytes) -> list[Series]:
    """Leaves out series whose value is NaN or infinite."""
    try:
        answer = msgspec.json.decode(body, type=_Answer)
        # A warning can mean a partial answer, in which a busy moment may be missing.
        if answer.data and not answer.warnings:
            series = [(sample.metric, float(sample.value[1])) for sample in answer.data.result]
            return [(labels, value) for labels, value in series if math.isfinite(value)]
        problem = answer.error or "; ".join(answer.warnings)
    except (ValueError, RecursionError):
        problem = ""
    raise MusterError(problem[:300] + "." if problem else "not an answer of Prometheus's.")


def node_of(labels: dict[str, str]) -> str:
    """dcgm-exporter wrote this label with a capital up to its version 4.8.2."""
    return labels.get("Hostname") or labels.get("hostname", "")


def pod_of(labels: dict[str, str]) -> tuple[str, str]:
    """Prometheus renames these when the exporter's own pod gives it labels of those names."""
    prefix = "exported_" if "exported_pod" in labels else ""
    return labels.get(f"{prefix}namespace", ""), labels.get(f"{prefix}pod", "")


async def readings(
    telemetry: Telemetry, job_of_pod: Callable[[str, str], str | None]
) -> dict[str, dict[Device, Reading]]:
    """Each job's GPUs that have a sample in the last interval."""

    async def over_time(function: str, metric: str) -> dict[tuple[str, Device], float]:
        # A range, unlike an instant query, does not go on showing an exporter's last value.
        series = f"{metric}{{{telemetry.selector}}}[{math.ceil(telemetry.every * 1000)}ms]"
        values: dict[tuple[str, Device], float] = {}
        for labels, value in await query(telemetry, f"{function}_over_time({series})"):
            namespace, pod = pod_of(labels)
            job = job_of_pod(namespace, pod)
            if job and 0 <= value < BLANK:
                key = job, (pod, f"{labels.get('UUID')}/{labels.get('GPU_I_ID')}")
                values[key] = max(value, values.get(key, 0))
        return values

    peaks = await over_time("max", telemetry.metric)
    means = await over_time("avg", telemetry.metric)
    memory = await over_time("max", MEMORY)
    full = 1 if telemetry.metric.startswith("DCGM_FI_PROF_") else 100
    found: dict[str, dict[Device, Reading]] = {}
    for key, peak in peaks.items():
        job, device = key
        mean = min(means.get(key, peak), peak)
        reading = Reading(min(1, peak / full), min(1, mean / full), memory.get(key, 0))
        found.setdefault(job, {})[device] = reading
    return found
