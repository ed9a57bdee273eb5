"""One run of a Slurm job, whichever form of `sacct` output it came from."""

from collections.abc import Mapping

from msgspec import Struct

COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime 2026-01-01 --format "
    "JobID,Account,User,Partition,QOS,State,Submit,Eligible,Start,End,Timelimit,NNodes,NodeList,"
    "AllocTRES"
)


class Record(Struct, frozen=True, kw_only=True, gc=False):
    id: str
    account: str
    user: str
    partition: str
    qos: str
    state: str
    submit: float | None
    eligible: float | None
    start: float | None
    elapsed: float | None
    time_limit: float | None
    nodes: int
    node_list: str
    gpus: int
    gpu_type: str


def gpus_in(resources: Mapping[str, int]) -> tuple[int, str]:
    """The count and the type. Slurm lists typed GPUs twice: `gres/gpu=2,gres/gpu:a100=2`."""
    typed = {
        name.partition(":")[2]: count
        for name, count in resources.items()
        if name.startswith("gres/gpu:")
    }
    count = resources.get("gres/gpu") or sum(typed.values())
    return count, max(typed, key=typed.__getitem__, default="")
