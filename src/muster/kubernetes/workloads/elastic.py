"""Which workloads are elastic. To the rest of the driver, such a one has its least size."""

from msgspec import Struct

from muster.errors import InvalidInput
from muster.formats.kubernetes.objects import Job, Json, Metadata
from muster.formats.kubernetes.options import KUEUE, MIN_PODS
from muster.formats.values import parse_count, parsed
from muster.kubernetes import marks

SIZE = marks.PREFIX + "size"
"""On a workload whose count of pods Muster has set: that count and its owner's, as in `2/8`."""
_LEAST = (MIN_PODS, f"{KUEUE}job-min-parallelism")
_IN_STEP = f"{KUEUE}job-completions-equal-parallelism"


class Elasticity(Struct, kw_only=True):
    """The sizes of a workload's last group."""

    least: int
    most: int
    useful: int  # No more pods than these would have work to do.
    count: int  # What its spec says now.
    owners: int  # What its owner wrote there.
    pointers: tuple[str, ...]  # Of the fields that say so.
    by_rank: bool  # Its controller removes the highest ranks, and not pods of its own choice.
    finishing: bool  # A pod has succeeded, after which no more are made.


def written_on(*sources: Metadata | None) -> dict[str, str]:
    """Their labels and annotations. The last source wins."""
    return {k: v for s in sources if s for k, v in (s.annotations | s.labels).items()}


def of_job(job: Job) -> Elasticity | None:
    """Raise `InvalidInput` if its least size cannot be read."""
    spec, written = job.spec, written_on(job.spec.template.metadata, job.metadata)
    if not (key := next((key for key in _LEAST if key in written), None)):
        return None
    most = _owners_count(job.metadata, spec.parallelism)
    least = parsed(key, parse_count, written[key])
    if not least:
        raise InvalidInput(f"{key}: give the fewest pods that the Job can run with, 1 or more.")
    in_step = written.get(_IN_STEP, "").lower() in ("true", "t", "1")
    if in_step and spec.completion_mode != "Indexed":
        raise InvalidInput(f"{_IN_STEP}: only a Job with completionMode: Indexed can have that.")
    succeeded, active = (job.status.succeeded, job.status.active) if job.status else (0, 0)
    finishing = bool(succeeded) and (in_step or spec.completions is None)
    in_step &= not finishing  # Which indexes must succeed is settled once one has.
    if spec.completions is not None and not in_step:
        useful = max(0, spec.completions - succeeded)
    else:
        useful = max(active, 1) if finishing else most
    return Elasticity(
        least=min(least, most, useful),
        most=most,
        useful=useful,
        count=spec.parallelism,
        owners=most,
        pointers=("/spec/parallelism", *["/spec/completions"] * in_step),
        by_rank=in_step,
        finishing=finishing,
    )


def of_pytorch_job(
    policy: Json, status: Json, metadata: Metadata, workers: int, others: int
) -> Elasticity | None:
    """The policy's sizes go to torchrun, which counts a master among them."""
    least, most = policy.get("minReplicas"), policy.get("maxReplicas")
    # With metrics, a HorizontalPodAutoscaler sets the size.
    if type(least) is not int or type(most) is not int or least == most or policy.get("metrics"):
        return None
    if not 0 < least < most:
        raise InvalidInput("spec.elasticPolicy: minReplicas must be from 1 to maxReplicas.")
    least, most, finishing = max(1, least - others), max(1, most - others), status.get("succeeded")
    return Elasticity(
        least=least,
        most=most,
        useful=least if finishing else most,
        count=workers,
        owners=_owners_count(metadata, workers),
        pointers=("/spec/pytorchReplicaSpecs/Worker/replicas",),
        by_rank=True,
        finishing=bool(finishing),
    )


def _owners_count(metadata: Metadata, count: int) -> int:
    """Any count but the one that Muster wrote is its owner's."""
    ours, _, owners = metadata.annotations.get(SIZE, "").partition("/")
    return int(owners) if ours == str(count) and owners.isdecimal() and len(owners) < 10 else count
