"""The one table of job options, for jobs.csv, `muster/` labels, `submit` flags and the API.

`muster --help` imports this, so the core is imported only when a value needs it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from muster.errors import InvalidInput
from muster.formats import values

MAX_PODS = 100_000
MAX_RETRIES = 1_000
MAX_OPTION_LENGTH = 512  # Some are stored in an index, whose entries PostgreSQL limits.
MAX_LIST_LENGTHS = {"labels": 32_768, "after-ok": 65_536, "after-any": 65_536}
MAX_LIST_LENGTHS |= {"gpu-class": 2048, "speeds": 2048}
MAX_LABELS = 256


class JobOption(NamedTuple):
    name: str  # As in `--time-limit` and `muster/time-limit`.
    field: str  # Of JobSpec.
    metavar: str  # BOOL for a switch.
    parse: Callable[[str], Any]
    help: str
    by_driver: bool = False  # A live driver finds it out itself, and takes no owner's word for it.

    @property
    def column(self) -> str:
        return self.name.replace("-", "_")


def _member_of(enum_name: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        from muster.core.api import model

        return values.parse_member(getattr(model, enum_name), text)

    return parse


def count_up_to(most: int, what: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (count := values.parse_count(text)) > most:
            raise InvalidInput(f"{count:,} is over the limit of {most:,} {what}.")
        return count

    return parse


def _speeds(text: str) -> tuple[tuple[str, float], ...]:
    pairs = values.parse_pairs(text)
    return tuple((gpu_class, values.parse_positive(speed)) for gpu_class, speed in pairs.items())


_PARSERS: dict[str, Callable[[str], Any]] = {
    "BOOL": values.parse_bool,
    "DURATION": values.parse_positive_duration,
    "LEVEL": str.strip,
    "MONEY": values.parse_money,
    "N": values.parse_count,
    "NAME": str.strip,
    "NAMES": values.parse_names,
    "PAIRS": values.parse_pairs,
    "SIZE": values.parse_mib,
    "TIME": values.parse_moment,
}


def _option(
    name: str,
    metavar: str,
    help: str,
    parse: Callable[[str], Any] | None = None,
    field: str = "",
    by_driver: bool = False,
) -> tuple[str, JobOption]:
    field = field or name.replace("-", "_")
    return name, JobOption(name, field, metavar, parse or _PARSERS[metavar], help, by_driver)


# fmt: off
OPTIONS: dict[str, JobOption] = dict([
    _option("gpu-class", "NAMES", "The GPU classes that will do, best first. By default, any.",
            field="classes"),
    _option("priority", "PRIORITY", "low, normal (the default), high or critical.",
            _member_of("Priority")),
    _option("interruptible", "BOOL",
            "The job may be stopped and resumed, and so may borrow any idle GPU."),
    _option("time-limit", "DURATION", "The longest that one run may take."),
    _option("warn-before", "DURATION", "Give a warning this long before the time limit."),
    _option("checkpoint-every", "DURATION", "How often the job saves its work."),
    _option("within", "LEVEL", "Keep all pods in one domain of this level, such as rack."),
    _option("prefer-within", "LEVEL", "Keep all pods in one domain of this level if possible."),
    _option("tolerates-pod-loss", "BOOL", "When a node fails, replace only the pods on it."),
    _option("retries", "N", "How often to run the job again if it fails.",
            count_up_to(MAX_RETRIES, "retries")),
    _option("begin", "TIME", "Start no sooner: a duration from submission or an RFC 3339 time."),
    _option("booking", "NAME", "Wait for this booking of the team's, and run in it."),
    _option("after-ok", "NAMES", "Wait until these jobs have succeeded."),
    _option("after-any", "NAMES", "Wait until these jobs have ended, in whatever way."),
    _option("array", "NAME", "The array that the job belongs to."),
    _option("array-limit", "N", "How many of the array's jobs may run at once."),
    _option("workload", "TYPE", "training (the default), inference or interactive.",
            _member_of("Workload")),
    _option("labels", "PAIRS", "Labels for admission rules and reports, such as project=asr."),
    _option("data-class", "NAME", "The class of the job's data, which the policy ties to nodes."),
    _option("min-gpu-memory", "SIZE", "The least memory that each GPU must have, such as 40Gi.",
            field="min_gpu_memory_mib"),
    _option("segment-pods", "N", "Cut the job into segments of this many consecutive ranks."),
    _option("segment-within", "LEVEL", "Keep each segment in one domain of this level."),
    _option("data-set", "NAME", "Run on nodes that hold this data set."),
    _option("data-wait", "DURATION", "After this wait, accept nodes without the data set.",
            values.parse_duration),
    _option("service", "NAME", "The service that the job is a replica of."),
    _option("min-replicas", "N", "How many of the service's replicas must keep running."),
    _option("spread-over", "LEVEL", "Spread the service's replicas over domains of this level."),
    _option("spend", "KIND", "What the job may run on: owned (the default), spot or on-demand.",
            _member_of("Spend")),
    _option("deadline", "TIME", "When to be done: a duration from submission or an RFC 3339 time."),
    _option("budget", "MONEY", "The most that may be spent on machines rented for the job."),
    _option("speeds", "PAIRS", "Relative speed on each class, such as h100=2,a100=1.", _speeds),
    _option("max-pods", "N", "Make the job elastic: it may grow to this many pods in all.",
            count_up_to(MAX_PODS, "pods"), by_driver=True),
    _option("display-name", "NAME", "What to call the job.", field="name", by_driver=True),
    _option("user", "NAME", "Who submitted the job.", by_driver=True),
    _option("images", "NAMES", "The job's container images.", by_driver=True),
    _option("restartable", "BOOL", "False if a stop ends the job for good.", by_driver=True),
])
# fmt: on

OWNER_OPTIONS = {name: option for name, option in OPTIONS.items() if not option.by_driver}
"""Those that a job's owner may set on a live server."""


def job_fields(options: Mapping[str, str], submitted: float, prefix: str = "") -> dict[str, Any]:
    """JobSpec's keyword arguments for what an owner wrote. An empty value is the default.

    Names may have dashes or underscores. `prefix`, such as `muster/` or `--`, is for errors.
    """
    fields: dict[str, Any] = {}
    for name, text in options.items():
        if (option := OWNER_OPTIONS.get(name.replace("_", "-"))) is None:
            known = [prefix + name for name in OWNER_OPTIONS]
            raise InvalidInput(values.unknown("job option", prefix + name, known))
        if not text.strip():
            continue
        place = prefix + option.name
        if len(text) > (most := MAX_LIST_LENGTHS.get(option.name, MAX_OPTION_LENGTH)):
            raise InvalidInput(f"{place}: longer than the limit of {most:,} characters.")
        fields[option.field] = values.parsed(place, option.parse, text)
        if option.name == "labels" and len(fields["labels"]) > MAX_LABELS:
            raise InvalidInput(f"{place}: over the limit of {MAX_LABELS} labels.")
        if option.metavar == "TIME" and not values.is_timestamp(text):
            fields[option.field] += submitted
    return fields
