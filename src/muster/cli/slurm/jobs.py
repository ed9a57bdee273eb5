"""Muster's jobs in Slurm's terms: states, reasons, ids and times."""

import grp
import os
import pwd
import re
import time
from collections.abc import Iterable
from typing import Any

from muster.cli.slurm.site import Site
from muster.client import Client
from muster.errors import InvalidInput
from muster.formats import file_patterns
from muster.formats.sbatch import spellings
from muster.formats.sbatch.options import Options

MIN_JOB_AGE = 300  # For so many seconds after its end, `squeue` still knows a job.
# fmt: off
STATES = {
    "PENDING": "PD", "RUNNING": "R", "COMPLETING": "CG", "COMPLETED": "CD", "CANCELLED": "CA",
    "FAILED": "F", "TIMEOUT": "TO", "NODE_FAIL": "NF", "PREEMPTED": "PR",
    # No job is ever in these, but clients ask for them.
    "BOOT_FAIL": "BF", "CONFIGURING": "CF", "DEADLINE": "DL", "OUT_OF_MEMORY": "OOM",
    "REQUEUED": "RQ", "REQUEUE_FED": "RF", "REQUEUE_HOLD": "RH", "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD", "REVOKED": "RV", "SIGNALING": "SI", "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO", "STOPPED": "ST", "SUSPENDED": "S",
}
_BY_STATE = {
    "queued": "PENDING", "starting": "RUNNING", "running": "RUNNING", "stopping": "COMPLETING",
    "succeeded": "COMPLETED", "failed": "FAILED", "cancelled": "CANCELLED", "rejected": "FAILED",
}
_BY_FAILURE = {
    "timeout": "TIMEOUT", "node-failure": "NODE_FAIL", "hardware-fault": "NODE_FAIL",
    "preempted": "PREEMPTED", "moved": "PREEMPTED",
}
_REASONS = {
    "after-others": "Dependency", "array-limit": "JobArrayTaskLimit", "not-before": "BeginTime",
    "backing-off": "BeginTime", "no-room": "Resources", "no-share": "Resources",
    "making-room": "Resources", "over-ceiling": "AssocGrpGRES", "shared-pool-full": "QOSGrpGRES",
    "paused": "PartitionDown", "awaiting-nodes": "ReqNodeNotAvail", "next-in-line": "None",
    "booking-not-open": "Reservation", "booking-full": "Resources",
    "booking-being-cleared": "Resources", "kept-for-booking": "ReqNodeNotAvail",
}
# fmt: on


class Job:
    def __init__(self, answer: dict[str, Any], site: Site) -> None:
        self.answer, self.details = answer, answer["details"]
        self.own = own = answer["job"]
        self.id: str = answer.get("id", own["id"])
        self.number: int = answer["number"]
        self.array: str = answer.get("array", own["array"])
        self.indices = str(own["array_index"]) if self.array else ""
        self.name: str = own["name"]
        self.user: str = own["user"]
        self.account: str = own["team"]
        self.partition: str = self.details.get("partition") or site.default_partition
        self.qos: str = self.details.get("qos") or own["priority"]
        self.comment: str = self.details.get("comment", "")
        self.reservation: str = own.get("booking", "")
        self.tasks: int = self.details.get("tasks", 1)
        self.cpus: int = answer["cpus"] or self.tasks
        self.state = _BY_STATE[own["state"]]
        if self.state == "FAILED":
            self.state = _BY_FAILURE.get(own["reason"]["code"], "FAILED")
        self.pending = self.state == "PENDING"
        self.started: float | None = None if self.pending else own["started"]
        self.ended: float | None = own["ended"]
        self.nodes: int = own["pods"]
        hosts = (
            [name.partition("/")[0] for name in own["nodes"]] if site.kubernetes else [site.host]
        )
        self.hosts = list(dict.fromkeys(hosts)) if self.started else []
        self.node = spellings.hostlist(self.hosts)
        self.cluster = site.cluster
        self.restarts: int = max(own["runs"] - (not self.pending), 0)
        self.limit: float | None = own["time_limit"]
        self.elapsed = max((self.ended or time.time()) - self.started, 0) if self.started else 0
        self.eligible = None if answer["held"] else max(answer["begin"] or 0, own["submitted"])

    @property
    def reason(self) -> str:
        if not self.pending:
            return {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit"}.get(self.state, "None")
        if self.answer["held"]:
            return "JobHeldUser"
        return _REASONS.get(self.own["reason"]["code"], "Priority")

    @property
    def start(self) -> float | None:
        """The real one, or else the expected one."""
        return self.started or (self.own["estimate"] or {}).get("likely")

    @property
    def end(self) -> float | None:
        return self.ended or (self.start + self.limit if self.start and self.limit else None)

    @property
    def priority(self) -> int:
        rank = ("low", "normal", "high", "critical").index(self.own["priority"])
        return 0 if self.answer["held"] else 1000 * (rank + 1)

    @property
    def dependency(self) -> str:
        kinds = {"afterok": self.answer["after_ok"], "afterany": self.answer["after_any"]}
        return ",".join(f"{kind}:{job}(unfulfilled)" for kind in kinds for job in kinds[kind])

    @property
    def gres(self) -> str:
        return f"gres:gpu:{self.own['gpus'] / self.nodes:g}" if self.own["gpus"] else ""

    @property
    def tres(self) -> str:
        memory = f",mem={size(mib * self.nodes)}" if (mib := self.answer["memory_mib"]) else ""
        gpus = f",gres/gpu={self.own['gpus']}" if self.own["gpus"] else ""
        return f"cpu={self.cpus}{memory},node={self.nodes}{gpus}"

    def exit_code(self, *, of_script: bool = False) -> str:
        """As `STATUS:SIGNAL`. The signal that stops a job shows only on its script."""
        status, reason = self.own["facts"].get("exit_status") or 0, self.own["reason"]
        if not self.ended or (self.state not in ("COMPLETED", "FAILED") and not of_script):
            return "0:0"
        if status > 128 and "exit status" not in reason["text"]:
            return f"0:{status - 128}"
        return f"{status or int(self.state == 'FAILED')}:0"

    def file(self, stream: str) -> str:
        pattern = self.details.get(stream) or (stream == "error" and self.details.get("output"))
        if not pattern:
            return os.devnull if stream == "input" else ""
        symbols = file_patterns.symbols_of(
            {"SLURM_JOB_ID": str(self.number), "SLURMD_NODENAME": self.node}
        )
        symbols |= {"u": self.user, "x": self.name, "A": self.array or self.number}
        symbols |= {"a": self.indices} if self.indices.isdecimal() else {}
        return os.path.join(self.own["directory"] or "", file_patterns.expand(pattern, symbols))


def find(client: Client, **query: Any) -> list[Job]:
    site = Site(client)
    found: list[Job] = []
    ids, at_once = query.pop("job", None) or [], 200
    for first in range(0, len(ids) or 1, at_once):
        page: dict[str, Any] = {"next": 0}
        while page["next"] is not None:
            more = {"job": ids[first : first + at_once], "after": page["next"]}
            page = client.request("GET", "/slurm/jobs", query=query | more)
            found += (Job(each, site) for each in page["jobs"])
    # Slurm keeps no trace of a submission that it refuses.
    return list({j.id: j for j in found if j.own["state"] != "rejected" or j.array}.values())


def select(client: Client, options: Options, **query: Any) -> list[Job]:
    """Those that match the filters that `squeue`, `sacct` and `scancel` have in common."""

    def listed(name: str) -> list[str]:
        return [word for word in options[name].value.split(",") if word] if name in options else []

    users = [me(client)] if "me" in options else list(map(_user_name, listed("user")))
    found = find(client, **{"user": users, "name": listed("name")} | query)
    for name in "account", "partition", "qos", "reservation":
        found = [job for job in found if not listed(name) or getattr(job, name) in listed(name)]
    if states := state_names(listed("state")):
        found = [job for job in found if job.state in states]
    if "nodelist" in options:
        nodes = spellings.hosts(options["nodelist"].value)
        found = [job for job in found if job.node and {*job.hosts, "localhost"} & {*nodes}]
    if wckeys := listed("wckey"):
        found = [job for job in found if job.details.get("wckey") in wckeys]
    return [] if listed("licenses") else found


def state_names(words: Iterable[str]) -> set[str]:
    names = {short: name for name, short in STATES.items()} | {name: name for name in STATES}
    states: set[str] = set()
    for word in words:
        if word.upper() not in ("ALL", *names):
            raise InvalidInput(f"Invalid job state specified: {word}")
        states.update(STATES if word.upper() == "ALL" else [names[word.upper()]])
    return states


def parse_ids(words: Iterable[str]) -> list[str]:
    """From lists such as `7,8_2,9_[1-3,5]`."""
    for word in spellings.items(text := " ".join(words)):
        if not re.fullmatch(r"[0-9]{1,10}(_([0-9]+|\*|\[[-0-9,%]+\]))?", word):
            raise InvalidInput(f"Invalid job id {word}")
    return spellings.hosts(re.sub("%[0-9]*|_[*]", "", text))


def own_ids(client: Client, job: str) -> list[str]:
    """Muster's id for one of Slurm's. It differs only for the number of a job in an array."""
    found = find(client, job=[job], since=0) if re.fullmatch("[0-9]{10}", job) else []
    return [each.id for each in found] or [job.removesuffix("_*")]


def collapse(found: list[Job]) -> list[Job]:
    """Let one job stand for all of an array that wait for the same reason, as `7_[2-9%4]`."""
    groups: dict[object, list[Job]] = {}
    for job in found:
        together = job.array and job.pending and not job.own["runs"]
        groups.setdefault((job.array, job.answer["held"]) if together else job.id, []).append(job)
    for key, (first, *others) in groups.items():
        if isinstance(key, tuple):
            limit = f"%{first.answer['array_limit']}" if first.answer["array_limit"] else ""
            indices = sorted(job.own["array_index"] for job in (first, *others))
            first.indices, first.number = spellings.ranges(indices) + limit, int(first.array)
            first.id = f"{first.array}_[{first.indices}]"
    return [group[0] for group in groups.values()]


def me(client: Client) -> str:
    return str(client.request("GET", "/whoami")["user"])


def account_of(user: str) -> tuple[int, str, int]:
    """The uid, group and gid, or those of nobody for a user who has no account here."""
    try:
        entry = pwd.getpwnam(user)
        return entry.pw_uid, grp.getgrgid(entry.pw_gid).gr_name, entry.pw_gid
    except KeyError:
        return 65534, "nobody", 65534


def _user_name(word: str) -> str:
    try:
        return pwd.getpwuid(int(word)).pw_name
    except (KeyError, ValueError, OverflowError):
        return word


def span(seconds: float | None, *, short: bool = False) -> str:
    """`1-02:03:04` or `00:03:04`, or if `short`, `3:04`."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(int(seconds), 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    if days:
        return f"{days}-{clock}"
    return re.sub("^(00:)?0?", "", clock) if short else clock


def stamp(moment: float | None, missing: str = "Unknown") -> str:
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    form = form if "%" in form else "%Y-%m-%dT%H:%M:%S"
    return time.strftime(form, time.localtime(moment)) if moment else missing


def size(mib: int) -> str:
    return f"{mib // 1024}G" if mib and not mib % 1024 else f"{mib}M" if mib else "0"
