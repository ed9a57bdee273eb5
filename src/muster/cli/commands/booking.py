"""`muster booking`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from muster.cli.booking_text import booking_table, standing
from muster.cli.connection import with_client
from muster.cli.output import json_option, note, print_json
from muster.cli.periods import read_time
from muster.errors import MusterError
from muster.formats.values import parse_positive_duration, parsed

if TYPE_CHECKING:
    from muster.client import Client


@click.group()
def booking() -> None:
    """Book GPUs for a window of time."""


@booking.command()
@click.option("--gpus", required=True, type=click.IntRange(min=1), metavar="N", help="How many.")
@click.option(
    "--start",
    required=True,
    metavar="TIME",
    help="Such as 2026-03-05T09:00, 'tomorrow 09:00', 18:00, a duration from now, or now.",
)
@click.option("--for", "length", metavar="DURATION", help="How long it lasts.")
@click.option("--until", metavar="TIME", help="Instead, when it ends.")
@click.option("--team", default="", help="By default, your only team.")
@click.option("--gpu-class", default="", metavar="NAME", help="By default, the only class.")
@click.option("--scattered", is_flag=True, help="For small jobs, which need no whole nodes.")
@click.option("--reason", default="", help="What it is for.")
@click.option("--dry-run", is_flag=True, help="Say whether it could be kept, and book nothing.")
@json_option
@with_client
def create(
    client: Client,
    start: str,
    length: str | None,
    until: str | None,
    dry_run: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Book GPUs for your team, and print the booking's id.

    Jobs that are submitted with --booking ID wait for it, and then run in it. Beyond the policy's
    limits it needs approval, with `muster quota approve ID`.
    """

    if bool(length) == bool(until):
        raise click.UsageError("Say how long it lasts, with either --for or --until.")
    now = time.time()
    begins = None if start.strip().lower() == "now" else read_time("--start", start, 1, now)
    if length:
        duration = parsed("--for", parse_positive_duration, length)
    else:
        duration = (read_time("--until", until, 1, now, after=begins) or 0) - (begins or now)
    if duration < 60:
        unit = " A bare number is seconds, so give a unit, as in 8h." * bool(length)
        raise click.UsageError(f"A booking must end at least a minute after it starts.{unit}")
    body = fields | {"start": begins, "duration": duration}
    answer = client.request("POST", "/bookings/offer" if dry_run else "/bookings", body)
    if as_json:
        print_json(answer)
    if dry_run and not answer["keepable"]:
        raise MusterError(answer["refusal"])
    if dry_run and not as_json:
        approval = answer["approval"] and f" It would need approval. {answer['approval']}"
        click.echo(f"It could be kept.{approval}")
    elif not as_json:
        note(*standing(answer))
        click.echo(answer["id"])


@booking.command("list")
@click.option("--team", help="Only this team's.")
@click.option("--all", "ended_too", is_flag=True, help="Add those that are over.")
@json_option
@with_client
def list_bookings(client: Client, team: str | None, ended_too: bool, as_json: bool) -> None:
    """List the bookings that are asked for, to come or open."""
    bookings = client.request("GET", "/bookings", query={"team": team, "all": ended_too})
    if as_json:
        print_json(bookings)
    else:
        click.echo(booking_table(bookings) or "Nothing is booked.")


@booking.command()
@click.argument("number", metavar="ID", type=click.IntRange(min=0))
@click.option("--reason", default="", help="Why, for the record.")
@json_option
@with_client
def cancel(client: Client, number: int, reason: str, as_json: bool) -> None:
    """Give a booking up. Its jobs carry on, or wait, as any others."""
    answer = client.request("POST", f"/bookings/{number}/cancel", {"reason": reason})
    if as_json:
        print_json(answer)
    else:
        note(f"Booking {number} is {answer['state']}.")


COMMANDS = [booking]
