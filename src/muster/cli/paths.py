"""Options that the commands on files and folders share."""

from pathlib import Path

import click

FILE = click.Path(dir_okay=False, path_type=Path)

folder_argument = click.argument("folder", type=click.Path(path_type=Path))
out_option = click.option(
    "--out",
    required=True,
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the scenario here.",
)
force_option = click.option("--force", is_flag=True, help="Replace a scenario that is there.")
report_option = click.option(
    "--report", type=FILE, metavar="FILE.html", help="Write one self-contained page of charts."
)
