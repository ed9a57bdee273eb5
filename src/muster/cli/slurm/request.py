"""From the options of `sbatch` or `srun` to the flags of `muster submit`."""

import math
import os
import re
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from muster.cli.slurm import jobs
from muster.cli.slurm.site import Meaning, Site
from muster.client import Client
from muster.client.submission import inherited_environment
from muster.errors import InvalidInput
from muster.formats import values
from muster.formats.arrays import parse_array
from muster.formats.job_options import MAX_PODS
from muster.formats.sbatch import spellings
from muster.formats.sbatch.options import HARMLESS, IMPOSSIBLE, Options

T = TypeVar("T")

# With --export=NONE a job still needs these, to find its programs and its server.
_ALWAYS_EXPORTED = ("HOME", "LOGNAME", "PATH", "SHELL", "USER", "MUSTER_SERVER", "XDG_STATE_HOME")
# A directive is not even read if a flag replaces all that it says.
_REPLACED_BY = {
    "account": ("team",),
    "array": ("array",),
    "begin": ("begin",),
    "reservation": ("booking",),
    "constraint": ("gpu_class",),
    "dependency": ("after_ok", "after_any"),
    "nodes": ("nodes",),
    "time": ("time_limit",),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), ("memory",)),
}
_OF_GPUS = ("gpus", "gpus-per-node", "gres", "gpus-per-task")
_PER_NODE = ("gpus-per-node", "gres", "ntasks-per-node")


class Reader:
    """Reads options' values, and says of each trouble which option and which line it is in."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.warnings: list[str] = []
        self.nodes = 1

    def text(self, name: str) -> str:
        return self.options[name].value if name in self.options else ""

    def read(self, name: str, parse: Callable[[str], T]) -> T | None:
        given = self.options.get(name)
        return values.parsed(f"{given.where}--{name}", parse, given.value) if given else None

    def refusal(self, name: str, why: str) -> InvalidInput:
        return InvalidInput(f"{self.options[name].where}--{name}: {why}")

    def warn(self, name: str, why: str) -> None:
        self.warnings.append(f"{self.options[name].where}--{name} has no effect: {why}.")

    def check_support(self) -> None:
        for name in self.options:
            if name in IMPOSSIBLE:
                raise self.refusal(name, f"{IMPOSSIBLE[name]}.")
            if name in HARMLESS:
                self.warn(name, HARMLESS[name])

    def least_nodes(self) -> int | None:
        return self.read("nodes", lambda text: spellings.positive(text.partition("-")[0]))

    def spread(self, nodes: int | None, most: int | None, why: str) -> int | None:
        """Set `nodes`, which the tasks may raise up to `most`, and return the tasks if given."""
        tasks = self.read("ntasks", spellings.positive)
        per_node = self.read("ntasks-per-node", spellings.positive)
        self.nodes = max(nodes or 1, math.ceil(tasks / per_node) if tasks and per_node else 1)
        if most and (self.least_nodes() or 1) > most:
            raise self.refusal("nodes", f"{why}, so ask for {most}.")
        if most and self.nodes > most and tasks and per_node:
            raise self.refusal(
                "ntasks", f"with {per_node} on each they need several nodes, and {why}."
            )
        self.nodes = min(self.nodes, tasks or self.nodes, most or self.nodes)
        if self.nodes > MAX_PODS:
            raise InvalidInput(f"{self.nodes:,} nodes are over the limit of {MAX_PODS:,} in a job.")
        return tasks or (per_node and per_node * self.nodes)

    def gpus(self, tasks: int) -> tuple[str, int] | None:
        """Their type and their total."""
        each = self.read("gpus-per-task", spellings.gpus)
        per_node = self.read("gpus-per-node", spellings.gpus), self.read("gres", spellings.gres)
        asked = [
            self.read("gpus", spellings.gpus),
            *(one and (one[0], one[1] * self.nodes) for one in per_node),
            each and (each[0], each[1] * tasks),
        ]
        if not (given := [one for one in asked if one]):
            return None
        return next((kind for kind, _ in given if kind), ""), max(count for _, count in given)


class Request(Reader):
    """`flags` is the job. Muster's own flags, if any are `given`, win over Slurm's options."""

    def __init__(self, client: Client, options: Options, name: str, given: dict[str, Any]) -> None:
        given = {key: value for key, value in given.items() if value is not None}
        super().__init__(
            {k: v for k, v in options.items() if not given.keys() & _REPLACED_BY.get(k, ())}
        )
        self.client, self.site, self.given = client, Site(client), given
        self.flags: dict[str, Any] = {"name": self.text("job-name") or name, "env": {}}
        self.details: dict[str, Any] = {key: self.text(key) for key in ("comment", "wckey")}
        self.variables: dict[str, object] = {
            "SUBMIT_DIR": os.getcwd(),
            "SUBMIT_HOST": socket.gethostname(),
            "JOB_GID": str(os.getgid()),
            "OPEN_MODE": self.text("open-mode")[:1],
        }
        self.check_support()
        self._check_place()
        self._account()
        self._resources(self._standing())
        self._timing()
        self._dependencies()
        self._array()
        self.flags |= {"directory": self.text("chdir") or None, "slurm": self.details}
        self.flags |= {"environment": self._environment()} | given
        self.flags["hold"] = given.get("hold") or "hold" in options

    def _check_place(self) -> None:
        site = self.site
        if self.text("clusters") and not {"all", site.cluster} & {*self._list("clusters")}:
            raise self.refusal("clusters", f"the only cluster is {site.cluster}.")
        self.flags["settings"] = {}
        for name in ("nodelist", "exclude") if site.kubernetes else ():
            named = self.read(name, spellings.hosts) or []
            if name == "nodelist" and (unknown := [n for n in named if n not in site.hosts]):
                raise self.refusal(name, values.unknown("node", unknown[0], site.hosts))
            self.flags["settings"][name] = ",".join(n for n in named if n in site.hosts)
        if site.kubernetes:
            return
        if set(self.read("nodelist", spellings.hosts) or ()) - {site.host}:
            raise self.refusal("nodelist", f"the only node is {site.host}.")
        if site.host in (self.read("exclude", spellings.hosts) or ()):
            raise self.refusal("exclude", f"{site.host} is the only node.")

    def _list(self, name: str) -> list[str]:
        return [word for word in self.text(name).split(",") if word]

    def _account(self) -> None:
        if not (account := self.text("account")):
            return
        accounts = {name.lower(): team for name, team in self.site.accounts.items()}
        if team := self.site.accounts.get(account) or accounts.get(account.lower()):
            self.flags["team"] = team
        elif len(set(accounts.values())) == 1:
            self.warn("account", "the policy has only one team")
        else:
            fix = "The policy's slurm.accounts can map it to a team."
            raise self.refusal("account", f"{values.unknown('account', account, accounts)} {fix}")

    def _standing(self) -> list[str]:
        """Apply what the partition and the QOS mean, and return the classes that they allow."""
        site, flags = self.site, self.flags
        requeue = [name == "requeue" for name in self.options if name in ("requeue", "no-requeue")]
        if requeue:
            flags["interruptible"] = self.details["requeue"] = requeue[-1]
        partition = self._choose("partition", site.partitions, site.maps_partitions, "partitions")
        qos = self._choose("qos", site.qos, site.maps_qos, "qos")
        partition = partition or site.default_partition
        allowed = site.classes
        for meaning in site.partitions[partition], site.qos.get(qos, {}):
            for key in "priority", "interruptible", "time_limit":
                if meaning.get(key) is not None:
                    flags[key] = meaning[key]
            allowed = [c for c in meaning.get("gpu_classes") or allowed if c in allowed]
        self.details |= {"partition": partition, "qos": qos}
        self.variables |= {"JOB_PARTITION": partition, "JOB_QOS": qos or "normal"}
        return allowed

    def _choose(self, name: str, known: dict[str, Meaning], mapped: bool, key: str) -> str:
        wanted = self._list(name)
        if (unknown := [word for word in wanted if word not in known]) and mapped:
            raise self.refusal(name, values.unknown(name, unknown[0], known))
        usable = [word for word in wanted if word in known]
        if unknown and not usable:
            self.warn(name, f"the policy's slurm.{key} does not say what {unknown[0]} means")
        elif len(wanted) > 1:
            self.warnings.append(f"Of the {name} names, only {usable[0]} is used.")
        return usable[0] if usable else ""

    def _classes(self, allowed: list[str], kind: str) -> list[str]:
        site, choices = self.site, ", ".join(self.site.classes)
        if "gpu_class" in self.given:
            return list(values.parse_names(self.given["gpu_class"]))
        if kind and not site.classes_called(kind):
            name = next(name for name in _OF_GPUS if kind in self.text(name))
            raise self.refusal(name, f"there is no GPU of type {kind}. Choose from: {choices}.")
        allowed = [each for each in allowed if not kind or each in site.classes_called(kind)]
        for any_of in filter(None, re.split("[&,]", self.text("constraint"))):
            names = [name.strip("[]() ") for name in any_of.split("|")]
            if not (meant := [each for name in names for each in site.classes_called(name)]):
                raise self.refusal(
                    "constraint", f"{values.quote(any_of)} is none of the GPU classes: {choices}."
                )
            allowed = [each for each in allowed if each in meant]
        if not allowed:
            raise InvalidInput(
                "No GPU class fits the partition, QOS, GPU type and constraint together. "
                f"The classes are: {choices}."
            )
        return allowed

    def _resources(self, allowed: list[str]) -> None:
        named = self.given.get("nodes") or self.least_nodes()
        least = named or len(self.read("nodelist", spellings.hosts) or ())
        tasks = self.spread(
            least, None if self.site.kubernetes else 1, "this server has one machine"
        )
        kind, gpus = self.gpus(tasks or self.nodes) or ("", 0)
        if per_gpu := self.read("ntasks-per-gpu", spellings.positive):
            gpus = gpus or math.ceil((tasks or 1) / per_gpu)
        gpus = math.ceil(self.given.get("gpus", 1 if "gpu_memory" in self.given else gpus))
        each = self.read("gpus-per-task", spellings.gpus)
        if not tasks and gpus and (per_gpu or (each and each[1])):
            tasks = per_gpu * gpus if per_gpu else max(gpus // (each or ("", 1))[1], 1)
        classes = self._classes(allowed, kind) if gpus or "exclusive" in self.options else []
        nodes = [node for node in self.site.nodes if node["gpu_class"] in classes]
        if self.site.kubernetes and not named and nodes and not self.options.keys() & _PER_NODE:
            self.nodes = max(self.nodes, math.ceil(gpus / max(node["gpus"] for node in nodes)))
        if gpus % self.nodes:
            raise InvalidInput(f"{gpus} GPUs cannot be spread evenly over {self.nodes} nodes.")
        # CPUs and memory are for each node.
        per_task = self.read("cpus-per-task", spellings.positive)
        layout = share_out(tasks or self.nodes, self.nodes)
        cpus = (per_task or int(not gpus)) * (1 if "overcommit" in self.options else layout[0])
        cpus = (self.read("cpus-per-gpu", spellings.positive) or 0) * gpus // self.nodes or cpus
        cpus = max(cpus, self.read("mincpus", spellings.count) or 0)
        if "exclusive" in self.options:
            if self.text("exclusive") or len({(n["gpu_class"], n["gpus"]) for n in nodes}) != 1:
                raise self.refusal("exclusive", "it takes no value here, and needs one GPU class.")
            gpus = max(gpus, nodes[0]["gpus"] * self.nodes)
            # A cluster's own pods have some of each node's CPUs.
            cpus = cpus if self.site.kubernetes else max(cpus, nodes[0]["cpus"])
        if "cpus" in self.given:
            cpus = math.ceil(values.parse_cpu(self.given["cpus"]) / 1000)
            per_task = max(cpus // layout[0], 1)
        self.flags |= {"gpus": gpus, "cpus": cpus or None}
        self.flags |= {"nodes": self.nodes} if self.nodes > 1 else {}
        if classes and classes != self.site.classes:
            self.flags["gpu_class"] = ",".join(classes)
        elif not gpus and self.text("constraint"):
            self.warn("constraint", "it chooses among GPU classes, and the job has no GPU")
        self._memory(cpus or layout[0], gpus // self.nodes)
        self.details["tasks"] = sum(layout)
        self.variables |= {
            "NTASKS": tasks,
            "NPROCS": tasks,
            "TASKS_PER_NODE": spellings.counts(layout),
        }
        self.variables["CPUS_PER_TASK"] = per_task
        for name in "ntasks-per-node", "ntasks-per-gpu", "cpus-per-gpu", "gpu-bind":
            self.variables[name.upper().replace("-", "_")] = self.text(name) or None
        for name in self.options.keys() & {"gpus", "gpus-per-node"}:
            count = gpus if name == "gpus" else gpus // self.nodes
            self.variables[name.upper().replace("-", "_")] = f"{kind}:{count}" if kind else count
        if "gpus" not in self.given:
            self.variables["GPUS_PER_TASK"] = self.text("gpus-per-task") or None

    def _memory(self, cpus: int, gpus: int) -> None:
        ways = {"mem": ("NODE", 1), "mem-per-cpu": ("CPU", cpus), "mem-per-gpu": ("GPU", gpus)}
        if len(asked := [name for name in self.options if name in ways]) > 1:
            raise self.refusal(asked[1], f"it cannot be given with --{asked[0]}.")
        for name in asked:
            unit, times = ways[name]
            self.variables[f"MEM_PER_{unit}"] = size = self.read(name, spellings.mebibytes) or 0
            if size * times:
                self.flags["memory"] = f"{size * times}Mi"
            else:
                self.warn(name, "no memory is set aside, and the job may use all that is free")
        if "memory" in self.given:
            self.variables["MEM_PER_NODE"] = values.parse_bytes(self.given["memory"]) >> 20

    def _timing(self) -> None:
        flags, now = self.flags, time.time()
        if "time" in self.options:
            flags["time_limit"] = self.read("time", spellings.time_limit) or None
        if begin := self.read("begin", lambda text: spellings.moment(text, now, future=True)):
            flags["begin"] = values.format_timestamp(begin)
        if booking := self.text("reservation"):
            flags["booking"] = booking
        if "signal" in self.options:
            pattern = r"(?:([RB]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?"
            if not (found := re.fullmatch(pattern, self.text("signal").upper())):
                raise self.refusal("signal", "write [B:]NAME[@SECONDS], as in B:USR1@120.")
            flags["signal"] = f"{'batch' if 'B' in (found[1] or '') else 'steps'}:{found[2]}"
            lead = int(found[3] or 60)
            limit = values.parse_duration(
                str(self.given.get("time_limit") or flags.get("time_limit") or 0)
            )
            if 0 < limit <= lead:
                lead = math.ceil(limit / 2)
                self.warnings.append(
                    f"{self.options['signal'].where}--signal would come before the job starts, "
                    "so it comes halfway through the time limit."
                )
            flags["warn_before"] = lead or 1

    def _dependencies(self) -> None:
        after: dict[str, list[str]] = {"afterok": [], "afterany": []}
        if "?" in self.text("dependency"):
            raise self.refusal("dependency", "Muster waits for all of them, so write , for ?.")
        for item in dict.fromkeys(self._list("dependency")):
            kind, *ids = ("afterany:" + item if item[0].isdecimal() else item).split(":")
            if kind == "singleton":
                name, user = self.given.get("name", self.flags["name"]), jobs.me(self.client)
                same = jobs.find(self.client, user=[user], name=[name])
                after["afterany"] += dict.fromkeys(job.array or job.id for job in same)
            elif kind not in after:
                raise self.refusal(
                    "dependency",
                    f"Muster has afterok, afterany and singleton, and not {values.quote(kind)}.",
                )
            elif not ids or not all(re.fullmatch("[0-9]+(_([0-9]+|[*]))?", job) for job in ids):
                raise self.refusal("dependency", f"{values.quote(item)} lacks a job's id.")
            else:
                after[kind] += [own for job in ids for own in jobs.own_ids(self.client, job)]
        self.flags |= {"after_ok": after["afterok"], "after_any": after["afterany"]}
        self.variables["JOB_DEPENDENCY"] = self.text("dependency") or None
        if self.text("kill-on-invalid-dep").lower() == "no":
            self.warn("kill-on-invalid-dep", "a job is cancelled once its dependency has failed")

    def _array(self) -> None:
        self.read("array", parse_array)
        if array := self.given.get("array", self.text("array")):
            self.flags["array"], indices = array, parse_array(array)[0]
            step = re.fullmatch(r"[0-9]+-[0-9]+:([0-9]+)(%.*)?", array)
            self.variables |= {
                "ARRAY_TASK_COUNT": len(indices),
                "ARRAY_TASK_MIN": indices[0],
                "ARRAY_TASK_MAX": indices[-1],
                "ARRAY_TASK_STEP": step[1] if step else 1,
            }

    def _environment(self) -> dict[str, str]:
        variables = exported(self.text("export"), inherited_environment(), _ALWAYS_EXPORTED)
        if self.client.address.startswith("unix:"):  # For the job's own `scontrol` and `sbatch`.
            variables["MUSTER_SERVER"] = f"unix:{os.path.abspath(self.client.address[5:])}"
        return variables | {f"SLURM_{k}": str(v) for k, v in self.variables.items() if v}


def share_out(tasks: int, nodes: int) -> list[int]:
    """The tasks on each node. Ranks follow each other on one node before the next."""
    return [max(tasks // nodes + (node < tasks % nodes), 1) for node in range(nodes)]


def exported(text: str, own: dict[str, str], always: tuple[str, ...]) -> dict[str, str]:
    """The variables that `--export` passes on. Quotes keep a comma inside a value."""
    items = re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*'|["'])+""", text or "ALL")
    everything = "ALL" in map(str.upper, items)
    variables = {name: value for name, value in own.items() if everything or name in always}
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            variables[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
        elif name in own:
            variables[name] = own[name]
    return variables
