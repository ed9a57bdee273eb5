"""Checks a command that is to run on Kubernetes, and tells its submitter how to create the job.

The server creates nothing there, so nobody can start through it what they could not without it.
"""

from msgspec.structs import replace

from muster.core.api.lifecycle import JobState
from muster.errors import InvalidInput, MusterError
from muster.formats.arrays import parse_array
from muster.formats.kubernetes.launches import ClusterTicket
from muster.formats.kubernetes.options import namespace_teams
from muster.kubernetes.submission import new_name
from muster.server.callers import Caller
from muster.server.history.record import JobRecord
from muster.server.jobs.submission import Submitter, slurm_facts
from muster.server.scheduling.engine import Engine
from muster.server.shapes import Submission
from muster.server.store import tables

MAX_DEPENDENCIES = 2_000  # They are written on each Job, whose annotations may have 256 KiB.


async def issue(
    engine: Engine, submitter: Submitter, request: Submission, namespace: str, caller: Caller
) -> ClusterTicket:
    settings, spec = engine.policy.kubernetes, submitter.spec(request, caller)
    if not engine.driver.keeps_jobs:
        raise MusterError("This server runs jobs on its own machine, so they need no ticket.")
    if not (settings.default_image and settings.shared_folders):
        raise MusterError(
            "On Kubernetes a command needs an image. Use `muster submit --image IMAGE`, or ask "
            "for kubernetes.default_image and kubernetes.shared_folders in the policy."
        )
    if not request.command:
        raise InvalidInput("A job needs a command, as in: muster submit -- python train.py")
    if spec.groups[0].gpu_thousandths or spec.groups[0].gpu_memory_mib:
        raise InvalidInput(
            "On Kubernetes, ask for whole GPUs, or for MIG slices by --gpu-resource."
        )
    own = [name for name, team in namespace_teams(engine.policy).items() if team == spec.team]
    if refusal := engine.scheduler.refusal(replace(spec, after_ok=(), after_any=())):
        raise MusterError(f"The job was rejected. {refusal.sentence()} {refusal.advice()}".strip())
    if (namespace := namespace or next(iter(own), "")) not in own:
        raise InvalidInput(
            f"--namespace: the namespaces of team {spec.team} are: {', '.join(own)}."
        )
    after_ok, after_any = await submitter.dependencies(spec)
    if len(after_ok) + len(after_any) > MAX_DEPENDENCIES:
        raise InvalidInput(f"On Kubernetes a job may wait for at most {MAX_DEPENDENCIES:,} others.")
    awaited = _awaited(after_ok, namespace, True), _awaited(after_any, namespace, False)

    jobs = len(parse_array(request.array)[0]) if request.array else 1
    job = f"{namespace}/{new_name(spec.name)}"
    details = {"id": job, "array": request.array, "facts": slurm_facts(request)}
    row = {"id": engine.stored.last_submission + jobs, "time": engine.now(), "user": caller.user}
    row |= {"uid": tables.NO_ACCOUNT, "command": request.command, "directory": request.directory}
    row |= {"request": details}
    engine.recorder.tickets.check(row, engine.policy.server.limits.waiting_mib)
    engine.stored.last_submission += jobs
    await engine.journal.write(
        lambda connection: connection.execute(tables.submissions.insert(), row)
    )
    ticket = engine.recorder.tickets.add(row)
    return ClusterTicket(
        id=job,
        number=ticket.number,
        team=spec.team,
        user=caller.user,
        after_ok=awaited[0],
        after_any=awaited[1],
        time_limit=spec.time_limit,
        image=settings.default_image,
        shared_folders=settings.shared_folders,
        runtime_class=settings.runtime_class,
        gpu_resource=next((name for name in settings.gpu_resources if "*" not in name), ""),
        keep_seconds=round(engine.policy.server.retention.logs),
    )


def _awaited(jobs: list[JobRecord], namespace: str, to_succeed: bool) -> list[str]:
    """Those that have ended may have left the cluster, so they are judged here."""
    for job in jobs:
        if to_succeed and job.state.ended and job.state is not JobState.SUCCEEDED:
            raise MusterError(f"It could never start: job {job.id} has ended as {job.state}.")
        if not (job.state.ended or job.id.startswith(f"{namespace}/")):
            raise InvalidInput(f"A job in namespace {namespace} cannot wait for {job.id}.")
    return [job.id for job in jobs if not job.state.ended]
