"""From a submission to the plan of one run: its environment, signal and rendezvous port."""

import functools
import os
import random
import re
import secrets
import socket
import tempfile
from collections.abc import Collection
from pathlib import Path

import psutil
from msgspec.structs import replace

from muster.core.api.model import JobSpec
from muster.driver import Launch, RecordedRun
from muster.errors import InvalidInput
from muster.formats import file_patterns
from muster.formats.signals import signal_order
from muster.formats.values import quote, unknown
from muster.local import slurm
from muster.local.records import RunPlan, SendSignal
from muster.policy.local import Local

# Below the range from which the kernel picks ports, so that no connection takes one by chance.
_PORTS = range(20000, 29500)
_SETTINGS = ("signal", "umask", "attach", "input", "output", "error", "open-mode", "checkpoint-dir")
_MAX_PATH = 4096
_OWN_VARIABLES = re.compile("MUSTER_(ARRAY|GPU|CHECKPOINT)_.*")


def make_plan(
    spec: JobSpec,
    launch: Launch,
    run: RecordedRun,
    devices: tuple[str, ...],
    visible: str,
    ports_in_use: Collection[int],
    log: Path,
    settings: Local,
) -> RunPlan:
    notice, mode = _notice(launch), launch.settings.get("open-mode")
    plan = RunPlan(
        command=launch.command,
        directory=launch.directory,
        # A job submitted from inside another must not take on that one's index or share.
        environment={"PYTHONUNBUFFERED": "1"}
        | {k: v for k, v in launch.environment.items() if not _OWN_VARIABLES.fullmatch(k)},
        uid=launch.uid,
        umask=_umask(launch),
        notice_signal=notice.number,
        notice_to=notice.to,
        mailbox=os.path.join(tempfile.gettempdir(), f"muster-job-{secrets.token_hex(8)}"),
        log=str(log),
        log_limit_bytes=settings.log_limit_mib * 2**20,
        grace_seconds=settings.grace,
        placement=run.placement,
        devices=devices,
        port=_free_port(ports_in_use),
        booted=boot_id(),
        mark=2**62 + secrets.randbits(62),  # Far above any limit that is meant as one.
        attach=launch.settings.get("attach", ""),
        script=launch.script,
        slurm=launch.slurm,
        append=mode == "append" or (not mode and run.run > 1),  # Keep what earlier runs wrote.
    )
    pod = spec.groups[0]
    variables = {
        "CUDA_VISIBLE_DEVICES": visible,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "MUSTER_JOB_ID": spec.id,
        "MUSTER_GPUS": len(devices),
        "MUSTER_GPU_CLASS": run.placement.gpu_class,
        "MUSTER_GPU_FRACTION": pod.gpu_thousandths / 1000 or None,
        "MUSTER_GPU_MEMORY_MIB": pod.gpu_memory_mib or None,
        "MUSTER_RESTART_COUNT": run.run - 1,
        "MUSTER_ARRAY_ID": spec.array or None,
        "MUSTER_ARRAY_INDEX": launch.array_index,
        "MUSTER_NOTICE_FILE": plan.notice_file,
        "MUSTER_NOTICE_JSON": plan.notice_file,
        "MUSTER_CHECKPOINT_FILE": plan.checkpoint_file,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": plan.port,
        # torchrun takes the default of each of its flags from such a variable.
        "PET_MASTER_PORT": plan.port,
        "PET_NPROC_PER_NODE": max(len(devices), 1),
        "PWD": launch.directory,
    }
    plan.environment.update({k: str(v) for k, v in variables.items() if v is not None})
    as_in_slurm = slurm.variables(spec, launch, run, plan)
    if launch.slurm:
        plan.environment.update(as_in_slurm)
    symbols = file_patterns.symbols_of(as_in_slurm)
    if not launch.slurm:
        symbols["j"] = symbols["J"] = spec.id
    for stream, name in enumerate(("input", "output", "error")):
        if pattern := launch.settings.get(name):
            plan.files[stream] = file_patterns.expand(pattern, symbols)
    if pattern := launch.settings.get("checkpoint-dir"):
        folder = os.path.join(launch.directory, file_patterns.expand(pattern, symbols))
        plan = replace(plan, checkpoint_dir=folder)
        plan.environment["MUSTER_CHECKPOINT_DIR"] = folder
    if launch.script:
        # Not executed itself, since the folder for temporary files may not allow that.
        interpreter = launch.script.partition("\n")[0][2:].strip().split(maxsplit=1)
        return replace(plan, command=(*interpreter, str(plan.script_file), *launch.command[1:]))
    return plan


def check(launch: Launch) -> None:
    """Refuse at submission the settings that `make_plan` could not use."""
    for name in launch.settings:
        if name not in _SETTINGS:
            raise InvalidInput(unknown("setting", name, _SETTINGS))
        if len(launch.settings[name]) > _MAX_PATH:
            raise InvalidInput(f"{name} is longer than {_MAX_PATH:,} characters.")
    if (mode := launch.settings.get("open-mode")) and mode not in ("append", "truncate"):
        raise InvalidInput(unknown("open-mode", mode, ("append", "truncate")))
    if launch.script and not re.match(r"#![ \t]*\S", launch.script):
        raise InvalidInput("A script must start with #! and an interpreter, as in #!/bin/bash")
    _notice(launch)
    _umask(launch)


@functools.cache
def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(psutil.boot_time(), -2))


def _notice(launch: Launch) -> SendSignal:
    return (
        SendSignal(*signal_order(name))
        if (name := launch.settings.get("signal"))
        else SendSignal(0)
    )


def _umask(launch: Launch) -> int:
    if not re.fullmatch("0?[0-7]{1,3}", text := launch.settings.get("umask", "22")):
        raise InvalidInput(f"{quote(text)} is not a umask; write one such as 022.")
    return int(text, 8)


def _free_port(in_use: Collection[int]) -> int:
    for port in (random.choice(_PORTS) for _ in range(100)):
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        if port not in in_use:
            return port
    raise OSError("no port is free")
