"""`muster shadow`: what Muster would have done with the work that a shadow server has watched."""

from typing import TYPE_CHECKING

import click

from muster.cli.connection import with_client
from muster.cli.output import json_option, plain, print_json, print_table
from muster.formats.values import round_duration

if TYPE_CHECKING:
    from muster.client import Client

_MOST_REJECTIONS = 10


@click.command()
@json_option
@with_client
def shadow(client: "Client", as_json: bool) -> None:
    """Compare the waits that a server has seen with those that Muster would have given."""
    from muster.cli import simulating
    from muster.formats.history import from_history
    from muster.simulator.hindsight import hindsight

    answer = client.request("GET", "/export")
    scenario, account, waits = from_history(answer, answer.get("began", 0))
    report = hindsight(waits, simulating.run_with_bar("Replaying", scenario))
    if as_json:
        print_json(report | {"record": account.to_json(scenario)})
        return
    print_table(
        ["Jobs", "Count", "Mean wait", "With Muster", "Longest", "With Muster", "Stops"],
        (
            [name, group["jobs"]]
            + [
                round_duration(group[side][figure])
                for figure in ("mean", "longest")
                for side in ("recorded_wait_seconds", "muster_wait_seconds")
            ]
            + [group["muster_stops"]]
            for name, group in report["groups"].items()
        ),
    )
    rejected = list(report["rejected"].items())
    for job, reason in rejected[:_MOST_REJECTIONS]:
        click.echo(plain(f"Muster would have rejected {job}: {reason}"))
    if len(rejected) > _MOST_REJECTIONS:
        click.echo(f"And {len(rejected) - _MOST_REJECTIONS:,} more, which --json lists.")
    for line in account.skip_lines() + account.to_json(scenario)["notes"]:
        click.echo(plain(line))


COMMANDS = [shadow]
