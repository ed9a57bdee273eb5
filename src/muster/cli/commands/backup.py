"""`muster backup` and `muster restore`, which work on the database itself, not through the API."""

import click

from muster.cli.commands.serve import database_option, state_option
from muster.cli.output import json_option, note, print_json
from muster.errors import InvalidInput, MusterError


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
@state_option
@database_option
@json_option
def backup(file: str, state: str | None, database: str | None, as_json: bool) -> None:
    """Copy the server's database to FILE. The server may be running.

    The file holds jobs' environments, so only you may read it. Logs are not included.
    """
    from contextlib import closing
    from pathlib import Path

    from muster import addresses
    from muster.server.store.backup import back_up
    from muster.server.store.database import FILE_NAME, Database, locate

    folder, target = Path(state or addresses.state_folder()), Path(file)
    try:
        if not database and not (folder / FILE_NAME).exists():
            raise InvalidInput(f"{folder} holds no database. Give the server's --state.")
        if target.resolve().parent == folder.resolve() and target.name.startswith(f"{FILE_NAME}-"):
            raise InvalidInput(f"SQLite uses names such as {file} itself. Name another file.")
        with closing(Database(locate(folder, database))) as source:
            jobs = back_up(source, target)
    except OSError as error:
        raise MusterError(f"Cannot back up {folder} to {file}: {error.strerror}.") from None
    if as_json:
        print_json({"file": file, "jobs": jobs})
    else:
        note(f"Wrote {file}. Jobs in it: {jobs:,}.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False), required=False)
@state_option
@database_option
@click.option("--empty", is_flag=True, help="In place of FILE: start afresh, with no jobs.")
@click.option("--replace", is_flag=True, help="Throw away what the database holds now.")
@json_option
def restore(
    file: str | None,
    state: str | None,
    database: str | None,
    empty: bool,
    replace: bool,
    as_json: bool,
) -> None:
    """Fill a stopped server's database from a backup, made from SQLite or PostgreSQL.

    A damaged database is moved aside, not deleted.
    """
    from contextlib import closing
    from pathlib import Path

    from muster import addresses
    from muster.server.state_folder import occupy
    from muster.server.store import backup
    from muster.server.store.database import Database, locate

    folder = Path(state or addresses.state_folder())
    url = locate(folder, database)
    if bool(file) == empty:
        raise InvalidInput("Give either a backup's FILE, or --empty to start afresh.")
    try:
        with occupy(folder, runs_commands=False), closing(Database(url)) as target:
            held = backup.restore(Path(file) if file else None, target, folder, replace, note)
    except OSError as error:
        raise MusterError(f"Cannot restore to {folder}: {error.strerror}.") from None
    if as_json:
        print_json({"file": file, "database": str(target), "held_jobs": held})
    else:
        note(f"Restored {target}." if file else f"{target} is empty, and ready for a server.")
    if held:
        note(
            f"Starts are paused, since unended jobs in the backup ({held:,}) may have run after it "
            "was made. Start the server, cancel those that did, and run `muster resume`."
        )


COMMANDS = [backup, restore]
