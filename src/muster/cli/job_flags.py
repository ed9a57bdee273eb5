"""The flags that describe a job, which `submit`, `run` and `shell` share."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import click

from muster.cli import completion, hints
from muster.cli.output import note
from muster.cli.periods import read_time
from muster.client.submission import FOR_A_CLUSTER, inherited_environment
from muster.errors import InvalidInput
from muster.formats import values
from muster.formats.job_options import MAX_PODS, OWNER_OPTIONS, JobOption

# The flags that `--help` lists last, since few jobs need them.
_SPECIALISED = re.compile(
    "--(.*within|tolerates-.*|workload|labels|data-.*|segment-.*|service|min-replicas|spread-over"
    "|spend|deadline|budget|speeds)"
)

_COMPLETIONS: dict[str, Any] = {
    "gpu-class": completion.classes,
    "after-ok": completion.jobs,
    "after-any": completion.jobs,
}


class JobCommand(click.Command):
    """A command that ends in a job's command, whose own flags it leaves alone."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if hint := hints.for_flag(error.option_name):
                ctx.fail(hint)
            raise
        for doubt in () if ctx.resilient_parsing else hints.doubts(ctx.params):
            note(doubt)
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            "Options": [],
            "On Kubernetes": [],
            "Placement, services and spending": [],
        }
        usual, on_cluster, specialised = sections.values()
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (row := flag.get_help_record(ctx)):
                rest = specialised if _SPECIALISED.fullmatch(flag.opts[0]) else usual
                (on_cluster if flag.name in ("nodes", *FOR_A_CLUSTER) else rest).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def checked(parse: Callable[[str], object]) -> Callable[..., str | None]:
    """Refuse a bad value before anything is sent, and keep a good one as it was written."""

    def check(_: click.Context, flag: click.Parameter, given: str | tuple[str, ...]) -> str | None:
        text = ",".join(given) if isinstance(given, tuple) else given
        if isinstance(given, tuple) and "" in given:  # As when an earlier `submit` failed.
            raise InvalidInput(f"{flag.opts[0]}: the value is empty.")
        if text:
            values.parsed(flag.opts[0], parse, text)
        return text or None

    return check


def gpu_count(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if ":" in text or "=" in text:
        raise InvalidInput("--gpus: give a number here, and the class with --gpu-class.")
    try:
        return (
            values.parse_fraction(text)
            if text.startswith(("0.", "."))
            else values.parse_count(text)
        )
    except InvalidInput as error:
        raise InvalidInput(f"--gpus: {error} Ask for whole GPUs, or a part such as 0.5.") from None


def local_moment(_: click.Context, flag: click.Parameter, text: str | None) -> str | None:
    """Put a time that depends on this machine's clock or zone so that the server can read it."""
    try:
        return checked(values.parse_moment)(_, flag, text or "")
    except InvalidInput:
        return values.format_timestamp(read_time(flag.opts[0], text, 1) or 0)


def _variables(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    variables = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not name or not (equals or name in os.environ):
            raise InvalidInput(f"--env: {values.quote(text)} is not set here; write NAME=VALUE.")
        variables[name] = value if equals else os.environ[name]
    return variables


def all_of(*options: Callable[[Any], Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """One decorator for several options, which `--help` lists in this order."""
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(options), command)


def _flag(option: JobOption) -> Callable[[Any], Any]:
    if option.metavar == "BOOL":
        return click.option(f"--{option.name}/--no-{option.name}", default=None, help=option.help)
    return click.option(
        f"--{option.name}",
        metavar="JOBS" if option.name.startswith("after-") else option.metavar,
        multiple=option.metavar in ("NAMES", "PAIRS"),
        callback=local_moment if option.metavar == "TIME" else checked(option.parse),
        shell_complete=_COMPLETIONS.get(option.name),
        help=option.help,
    )


# fmt: off
job_flags = all_of(
    click.option("--gpus", "-G", metavar="N", callback=gpu_count,
                 help="GPUs in total: 1 by default, 0 for none, or a part of one such as 0.25."),
    click.option("--team", metavar="TEAM", shell_complete=completion.teams,
                 help="Whose quota to use, if you are in several teams."),
    click.option("--name", "-J", metavar="NAME", help="What to call the job."),
    click.option("--gpu-memory", metavar="SIZE", callback=checked(values.parse_mib),
                 help="Take this much of one GPU's memory, such as 10Gi, and share the rest."),
    click.option("--cpus", metavar="N", callback=checked(values.parse_cpu),
                 help="CPU cores to set aside on each node."),
    click.option("--memory", metavar="SIZE", callback=checked(values.parse_bytes),
                 help="Memory to set aside on each node, such as 64Gi."),
    click.option("--chdir", "-D", "directory", type=click.Path(),
                 help="Run there instead of in the current directory."),
    click.option("--env", "-e", metavar="NAME[=VALUE]", multiple=True, callback=_variables,
                 help="Set a variable for the job, or pass on one of yours. May be repeated."),
    click.option("--signal", metavar="NAME",
                 help="A signal, such as USR1, to send when the job is warned of a stop."),
    click.option("--checkpoint-dir", metavar="PATH",
                 type=click.Path(readable=False, file_okay=False),
                 help="Notice the job's saves in this folder, and time its stops to them."),
    *(_flag(option) for name, option in OWNER_OPTIONS.items() if not name.startswith("array")),
)
cluster_flags = all_of(
    click.option("--image", metavar="IMAGE",
                 help="Run this image by itself, with none of your folders or variables."),
    click.option("--nodes", "-N", metavar="N", type=click.IntRange(1, MAX_PODS),
                 help="Spread the GPUs over this many pods."),
    click.option("--namespace", "-n", metavar="NAME",
                 help="By default the team's name, or else your context's."),
    click.option("--volume", metavar="CLAIM:PATH", multiple=True,
                 help="Mount a PersistentVolumeClaim. May be repeated."),
    click.option("--resource", metavar="NAME=AMOUNT", multiple=True,
                 help="A further resource for each pod, such as rdma/ib=1. May be repeated."),
    click.option("--gpu-resource", metavar="NAME",
                 help="The resource to ask for, if not nvidia.com/gpu."),
    click.option("--kubeconfig", metavar="FILE", type=click.Path(),
                 help="By default, the one that kubectl uses."),
)
# fmt: on


def local_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn the flags of a job with no image into the arguments of `Client.submit`."""
    options = dict(flags)
    inherited = options["environment"] if "environment" in options else inherited_environment()
    options["environment"] = inherited | options.pop("env")
    return options


def refuse_cluster_flags(flags: dict[str, Any]) -> None:
    """For when there is no server, which `--image` alone can do without."""
    given = [key for key in FOR_A_CLUSTER if flags.get(key)]
    for key in ["nodes"] * ((flags.get("nodes") or 1) > 1) + given:
        raise InvalidInput(
            f"--{key.replace('_', '-')} is for Kubernetes, so it needs --image or a cluster's "
            "server in MUSTER_SERVER."
        )
