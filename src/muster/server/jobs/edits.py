"""Changes a job's terms: reads the request, asks the core, and has the driver make it so."""

from typing import Any

from msgspec.structs import replace

from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, PodGroup, Seconds
from muster.errors import InvalidInput, MusterError
from muster.formats import values
from muster.formats.job_options import job_fields
from muster.server.callers import Caller
from muster.server.history.changes import Changes, changes
from muster.server.history.record import JobRecord, whole_gpus
from muster.server.jobs.submission import pod_group
from muster.server.scheduling.engine import Engine
from muster.server.shapes import Edit, Submission

_SIZES = {"gpus", "pods", "gpu_memory", "cpus", "memory"}
_WHILE_RUNNING = {"name", "time limit"}


async def edit(
    engine: Engine, record: JobRecord, request: Edit, caller: Caller
) -> tuple[Changes, bool]:
    """Return what has changed, and whether the job has kept its place."""
    now, view = engine.now(), engine.scheduler.job(record.id)
    if view is None or view.state is JobState.STOPPING:
        raise MusterError(f"Job {record.id} {'is being stopped' if view else 'has ended'}.")
    before, options = view.spec, _options(request, view.time_limit)
    fields: dict[str, Any] = job_fields(options, now, prefix="--")
    if "begin" in fields:
        fields["begin"] = max(fields["begin"], now)
    for option, field, default in ("time_limit", "time_limit", None), ("gpu_class", "classes", ()):
        if option in options:
            fields.setdefault(field, default)
    spec = replace(before, name=request.name or before.name, **fields)
    if request.model_dump(include=_SIZES, exclude_none=True):
        spec = replace(spec, groups=(_resized(before, request, engine.driver.keeps_jobs),))
    if not (changed := changes(before, spec, now)):
        return _relabel(engine, record, request), True
    if view.state is not JobState.QUEUED and changed.keys() - _WHILE_RUNNING:
        raise MusterError(
            f"Job {record.id} has started, so only its time limit and its name can change. "
            f"`muster requeue --hold {record.id}` stops it and lets you change the rest."
        )
    verdict = engine.scheduler.preview_edit(spec, now)
    if refusal := verdict.refusal:
        why = " ".join(filter(None, (refusal.sentence(), refusal.advice())))
        raise MusterError(f"Job {record.id} was not changed. {why}")
    await apply(engine, before, spec if verdict.keeps_place else waiting_from(spec, now), caller)
    if record.submission is not None:
        _note_for_retries(engine, record, request, options)
    return changed | _relabel(engine, record, request), verdict.keeps_place


async def apply(engine: Engine, before: JobSpec, after: JobSpec, caller: Caller) -> None:
    if engine.recorder.live[before.id].damage:
        raise MusterError(f"Job {before.id} cannot be changed: {before.held_up}.")
    engine.recorder.editors[before.id] = caller.user
    try:
        await engine.driver.edit(before, after)
    finally:
        engine.recorder.editors.pop(before.id, None)


def waiting_from(spec: JobSpec, now: Seconds) -> JobSpec:
    """A wait counts from `begin`, which unlike the core's own count outlasts a restart."""
    return replace(spec, begin=max(spec.begin or 0, now))


def _options(request: Edit, present_limit: Seconds | None) -> dict[str, str]:
    """As a submission would have them."""
    given = request.model_dump(exclude={"slurm"}, exclude_none=True)
    options = {key: str(value).strip() for key, value in given.items()}
    if empty := [key for key, text in options.items() if not text]:
        raise InvalidInput(f"--{empty[0].replace('_', '-')}: the value is empty.")
    if options.get("gpu_class") == "any":
        options["gpu_class"] = ""
    limit = options.get("time_limit", "")
    if limit.lower() == "none":
        options["time_limit"] = ""
    elif limit.startswith(("+", "-")):
        if not present_limit:
            raise MusterError("The job has no time limit to change. Give a whole one, such as 12h.")
        step = job_fields({"time_limit": limit[1:] or limit}, 0, prefix="--")["time_limit"]
        if (seconds := present_limit + (step if limit[0] == "+" else -step)) <= 0:
            raise MusterError(f"Its time limit is only {values.round_duration(present_limit)}.")
        options["time_limit"] = values.format_duration(seconds)
    return {key: text for key, text in options.items() if key not in (*_SIZES, "name")}


def _resized(spec: JobSpec, request: Edit, on_cluster: bool) -> PodGroup:
    """A job of several pods gets more or fewer of them, if that gives the total."""
    if len(spec.groups) > 1:
        raise MusterError(f"Job {spec.id} has several kinds of pod, so resize it in its manifest.")
    (group,) = spec.groups
    pods, gpus = request.pods or group.pods, request.gpus
    if pods > 1 and not on_cluster:
        raise InvalidInput("A job on a single machine has one pod.")
    if gpus and not request.pods and pods > 1 and group.gpus and gpus % group.gpus == 0:
        pods = int(gpus) // group.gpus
    part = request.gpu_memory or (gpus is None and group.gpu_memory_mib) or ""
    if gpus is None:
        gpus = 1 if part else whole_gpus(spec) / group.pods * pods
    # Or nothing would keep a whole sweep from starting at once.
    cpus = request.cpus or f"{group.cpu_millis or (0 if gpus else 1000)}m"
    memory = request.memory or str(group.memory_bytes)
    sized = pod_group(
        Submission(gpus=gpus, pods=pods, gpu_memory=str(part), cpus=cpus, memory=memory)
    )
    amounts = ("pods", "gpus", "gpu_thousandths", "gpu_memory_mib", "cpu_millis", "memory_bytes")
    return replace(group, **{name: getattr(sized, name) for name in amounts})


def _relabel(engine: Engine, record: JobRecord, request: Edit) -> Changes:
    """Change what Slurm's commands show of the job."""
    old, new = record.facts.get("slurm", {}), request.slurm or {}
    if new:
        engine.annotate(record.id, slurm=old | new)
    return {k: (old.get(k) or "none", v) for k, v in new.items() if v != old.get(k, "")}


def _note_for_retries(
    engine: Engine, record: JobRecord, request: Edit, options: dict[str, str]
) -> None:
    """Keep the edit as fields of a submission, so that a retry asks for the same."""
    earlier = record.facts.get("edited", {})
    fields = request.model_dump(include={"name", *_SIZES}, exclude_none=True)
    if request.gpus is not None or request.gpu_memory:
        fields = {"gpus": 1, "gpu_memory": ""} | fields
    options = {key: text for key, text in options.items() if key != "begin"}
    fields["options"] = earlier.get("options", {}) | options
    engine.annotate(record.id, edited=earlier | fields)
