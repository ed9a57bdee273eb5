"""The bodies of the API's requests and answers. Their descriptions become its reference."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from muster.core.api.lifecycle import JobState
from muster.formats.job_options import MAX_LIST_LENGTHS
from muster.server.store.columns import storable

MAX_WORDS = 100_000
MAX_VARIABLES = 10_000
MAX_PATH = 4096
MAX_ARRAY_TEXT = 2**17  # Enough to list every index of the largest array.
MAX_NAMES = 20_000  # Enough to name every node.
PROBLEMS_TOLD = 5


def about(description: str, **rules: Any) -> Any:
    return Field(description=description, **rules)


def listing(description: str, most: int, **rules: Any) -> Any:
    """For a list. It is checked only as far as its first bad item."""
    return about(description, max_length=most, fail_fast=True, **rules)


def problems(errors: Sequence[Mapping[str, Any]]) -> str:
    """Word the first few of pydantic's errors, without repeating the input."""
    told = []
    for problem in errors[:PROBLEMS_TOLD]:
        where = ".".join(str(part)[:60] for part in problem["loc"])
        if problem["type"] == "json_invalid" or not where:
            told.append("The body must be a JSON object, sent as application/json.")
        elif problem["type"] == "extra_forbidden":
            told.append(f"{where}: there is no such field.")
        elif problem["type"] == "string_unicode":
            told.append(f"{where}: must be UTF-8 text.")
        elif problem["type"] in ("too_long", "string_too_long"):
            unit = "characters" if isinstance(problem["input"], str) else "items"
            told.append(f"{where}: over the limit of {problem['ctx']['max_length']:,} {unit}.")
        else:
            told.append(f"{where}: {problem['msg'].removeprefix('Value error, ')}.")
    return " ".join(told)


def _readable(text: str) -> str:
    if text != storable(text):
        raise ValueError("must be UTF-8 text with no NUL")
    return text


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain NUL")
    text.encode(errors="surrogateescape")  # Raises for what the system could not take either.
    return text


def _path(text: str) -> str:
    """Pydantic's own limit on length would refuse a name that is not UTF-8."""
    if len(text) > MAX_PATH:
        raise ValueError(f"over the limit of {MAX_PATH:,} characters")
    return text


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("a variable's name must not be empty or contain =")
    return name


Text = Annotated[str, AfterValidator(_readable)]
Name = Annotated[str, Field(max_length=253), AfterValidator(_readable)]
SystemText = Annotated[str, AfterValidator(_without_nul)]
Variable = Annotated[SystemText, AfterValidator(_variable)]
RoleName = Literal["viewer", "member", "owner", "administrator"]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SlurmDetails(Request):
    partition: Name = ""
    qos: Name = ""
    comment: Annotated[Text, Field(max_length=1024)] = ""
    wckey: Name = ""
    tasks: int = Field(default=1, ge=1, le=1_000_000)
    requeue: bool = about("If false, a stop ends the job.", default=True)


class Submission(Request):
    command: list[SystemText] = listing("The program and its arguments.", MAX_WORDS, default=[])
    script: SystemText = about(
        "Text that starts with `#!`, to run in place of the program, which then only names it.",
        default="",
    )
    directory: Annotated[SystemText, AfterValidator(_path)] = about("Where to run it.", default="/")
    environment: dict[Variable, SystemText] = about(
        "Never shown to anyone.", default={}, max_length=MAX_VARIABLES
    )
    team: Name = about("By default, the caller's only team.", default="")
    name: Name = about("By default, the program's.", default="")
    gpus: float = about("The job's total, or a part of one.", default=1, ge=0, le=1_000_000)
    pods: int = about("For a dry run on Kubernetes: how many pods share them.", default=1, ge=1)
    gpu_memory: Name = about("Instead of `gpus`, a share of one, such as `10Gi`.", default="")
    cpus: Name = about("For each pod, such as `4` or `500m`.", default="")
    memory: Name = about("For each pod, such as `32Gi`.", default="")
    options: dict[Name, Text] = about(
        "Job options, such as `priority`, as text.", default={}, max_length=100
    )
    array: Text = about(
        "Indices and a limit, as in `0-199%4` or `1,3,5-9:2`.",
        default="",
        max_length=MAX_ARRAY_TEXT,
    )
    after_ok: list[Name] = listing("Jobs or arrays that must succeed first.", MAX_NAMES, default=[])
    after_any: list[Name] = listing("Jobs or arrays that must end first.", MAX_NAMES, default=[])
    settings: dict[Name, Annotated[Text, AfterValidator(_path)]] = about(
        "`signal`: one to send with a warning, such as `USR1`; by default none. `umask`: in octal; "
        "by default `022`. `attach`: the abstract Unix socket at which `muster run` waits for the "
        "job's streams. `output`, `error` and `input`: files, as patterns such as `%j.out`. "
        "`open-mode`: `append` or `truncate`. `checkpoint-dir`: a folder in which to notice the "
        "job's saves, as such a pattern. Any other key is refused.",
        default={},
        max_length=16,
    )
    hold: bool = about("Keep it out of the queue until it is released.", default=False)
    slurm: SlurmDetails | None = about(
        "Gives the job Slurm's variables and commands, and is shown by them.", default=None
    )
    dry_run: bool = about("Answer as `why` would, and submit nothing.", default=False)
    key: Name = about("A random string, so that a repeat makes no second job.", default="")


class Edit(Request):
    """What is left out stays as it is. Of a started job's terms, only the first two can change."""

    name: Name | None = None
    time_limit: Name | None = about(
        "Such as `12h`, `+2h` or `-30m` from the present one, or `none`.", default=None
    )
    priority: Name | None = None
    gpus: float | None = about(
        "The job's total, or a part of one.", default=None, ge=0, le=1_000_000
    )
    pods: int | None = about("On Kubernetes: how many pods share them.", default=None, ge=1)
    gpu_memory: Name | None = about("Instead of `gpus`, a share of one.", default=None)
    cpus: Name | None = about("For each pod.", default=None)
    memory: Name | None = about("For each pod.", default=None)
    gpu_class: Text | None = about(
        "Classes between commas, or `any`.", default=None, max_length=MAX_LIST_LENGTHS["gpu-class"]
    )
    interruptible: bool | None = None
    begin: Name | None = about("A duration from now or an RFC 3339 time.", default=None)
    slurm: dict[Literal["partition", "qos", "comment"], Name] | None = about(
        "The `partition`, `qos` and `comment` that Slurm's commands show.", default=None
    )


class Reason(BaseModel):
    code: str = about("A stable name, such as `over-ceiling`.")
    text: str = about("One sentence.")


class DetailedReason(Reason):
    details: dict[str, Any] = about("The numbers behind it.")


class Estimate(BaseModel):
    likely: float
    earliest: float
    latest: float


class Receipt(BaseModel):
    id: str = about("Of the job or the array.")
    jobs: int = about("How many were submitted.")
    rejected: int = about("How many of them were rejected.", default=0)
    reason: Reason = about("Why the first of them waits or runs.")
    warnings: list[str]


class Job(BaseModel):
    id: str
    name: str
    team: str
    user: str
    state: JobState
    gpus: int | float
    pods: int
    gpu_class: str = about("Of its latest run, if any.")
    classes: list[str] = about("Those that it accepts; empty for any.")
    priority: str
    interruptible: bool
    workload: str
    tier: str | None
    nodes: list[str] = about("Of its present or last run: one for each pod.")
    submitted: float
    started: float | None = about("When its latest run began.")
    ended: float | None
    runs: int
    failures: int
    waited: float = about("Seconds in the queue, in all.")
    time_limit: float | None = about(
        "For each run. Until it ends, the policy's if that is shorter."
    )
    stop_at: float | None = about("While it is under notice.")
    held: bool = about("Whether it is on hold, or will be when it next waits.")
    booking: str = about("The booking that it names, if any.")
    array: str
    array_index: int | None
    counts: dict[JobState, int] | None = about("For a whole array: its jobs by state.")
    reason: Reason
    estimate: Estimate | None = about("When it is expected to start.")
    labels: dict[str, str] = about("For its team only.")
    facts: dict[str, Any] = about("Such as `exit_status`. For its team only.")
    command: list[str] | None = about("For its team only.")
    directory: str | None = about("For its team only.")


class JobPage(BaseModel):
    jobs: list[Job]
    next: int | None = about("Pass it as `after` for the next page.")


class Why(BaseModel):
    id: str
    state: JobState
    reason: DetailedReason
    estimate: Estimate | None = None
    ahead: int = about("How many jobs come before it.", default=0)
    first_ahead: list[str] = []
    advice: list[str] = about("What its owner could change.", default=[])
    notes: list[str] = about("Facts beside the reason, such as how its service stands.", default=[])
    rejected: bool = False


class StoryLine(DetailedReason):
    time: float
    event: str = about("Such as `wait`, `start`, `notice`, `stop`, `requeue` or a final state.")


class JobRun(BaseModel):
    run: int
    started: float
    ready: float | None
    ended: float | None
    gpu_class: str
    nodes: list[str]
    tier: str | None
    outcome: str | None = about("The job's state afterwards.")
    lost_gpu_seconds: float


class Story(BaseModel):
    job: Job
    story: list[StoryLine]
    runs: list[JobRun]


class Pause(BaseModel):
    team: str = about("Empty for everyone.")
    admission: bool
    preemption: bool
