"""The `muster` command. Command modules import heavy libraries late, so that it starts quickly."""

import errno
import importlib
import io
import os
import sys

import click

from muster.cli import commands, hints
from muster.cli.connection import server_option
from muster.cli.output import note
from muster.errors import DIRECTORY_DELETED, MusterError

_SECTIONS = {
    "Run jobs": "submit run shell queue show why logs wait cancel retry edit hold unhold requeue "
    "status rightsize completion slurm-commands",
    "Try things out": "demo simulate generate check import export compare advise shadow",
    "Teams, quotas and money": "classes quota booking report spend audit",
    "Run the service": "serve init doctor token pause resume drain undrain health unquarantine "
    "backup restore release",
}


class _Commands(click.Group):
    """Lists the commands under headings, and knows some of other tools' by name."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and (hint := hints.for_command(args, self.commands)):
            ctx.fail(hint)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        left = {
            name: command for name, command in sorted(self.commands.items()) if not command.hidden
        }
        width = max(map(len, left))
        for heading, names in (_SECTIONS | {"Other": ""}).items():
            if rows := [
                (name.ljust(width), left.pop(name).get_short_help_str(limit=200))
                for name in names.split() or list(left)
            ]:
                with formatter.section(heading):
                    formatter.write_dl(rows)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="gpu-muster")
@server_option
def muster(server: str | None) -> None:
    """Share GPUs between teams by rules."""


for _file in sorted(os.listdir(commands.__path__[0])):
    if _file.endswith(".py") and _file[0].isalpha():
        for _command in importlib.import_module(f"{commands.__name__}.{_file[:-3]}").COMMANDS:
            muster.add_command(_command)


def main() -> None:
    # A standard stream that was closed would have its number taken by the next socket.
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A colleague's locale may not be ours.
    try:
        muster(prog_name="muster")
    except MusterError as error:
        note(*str(error).split("\n"))
        sys.exit(error.exit_status)
    except OSError as error:
        note(_trouble_with_files(error))
        os._exit(1)  # Or Python would try again to write what is left of the output.


def _trouble_with_files(error: OSError) -> str:
    """Word what the person can mend. Anything else is a bug, and keeps its traceback."""
    if error.filename:
        return f"{error.filename}: {error.strerror}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}."
    if error.errno == errno.ENOENT and not os.path.isdir(os.environ.get("PWD", ".")):
        return DIRECTORY_DELETED
    raise error
