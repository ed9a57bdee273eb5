"""`muster token`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from muster.cli.connection import with_client
from muster.cli.output import issuer_chain, json_option, moment, note, print_json, print_table
from muster.formats.values import parse_positive_duration, parsed

if TYPE_CHECKING:
    from muster.client import Client


@click.group()
def token() -> None:
    """Make, list and revoke tokens."""


@token.command()
@click.argument("user", default="")
@click.option(
    "--role",
    type=click.Choice(["viewer", "member", "owner", "administrator"]),
    help="By default member if there is a --team, and otherwise viewer.",
)
@click.option("--team", "teams", multiple=True, help="For a member or an owner. May be repeated.")
@click.option("--expires", metavar="DURATION", help="By default 30d; 1d for non-administrators.")
@click.option("--note", "purpose", default="", help="What it is for.")
@json_option
@with_client
def create(
    client: Client,
    user: str,
    role: str | None,
    teams: tuple[str, ...],
    expires: str | None,
    purpose: str,
    as_json: bool,
) -> None:
    """Print a new token for USER. With no arguments, it is yours, with your own role."""
    lifetime = parsed("--expires", parse_positive_duration, expires) if expires else None
    body = {"user": user, "role": role, "teams": teams, "lifetime": lifetime, "note": purpose}
    made = client.request("POST", "/tokens", body)
    if as_json:
        print_json(made)
        return
    click.echo(made["token"])
    note(
        f"Token {made['id']}, for {made['user']} as {made['role']}, expires "
        f"{moment(made['expires'])}. It cannot be shown again."
    )


@token.command("list")
@json_option
@with_client
def list_tokens(client: Client, as_json: bool) -> None:
    """List your tokens, or as an administrator everyone's."""
    tokens = client.request("GET", "/tokens")
    if as_json:
        print_json(tokens)
        return
    rows = [
        [
            *(token[key] for key in ("id", "user", "role")),
            ",".join(token["teams"]),
            issuer_chain(token["issuers"]),
            _expiry(token),
            token["note"],
        ]
        for token in tokens
    ]
    print_table(["ID", "USER", "ROLE", "TEAMS", "ISSUERS", "EXPIRES", "NOTE"], rows)


@token.command()
@click.argument("token_id", metavar="ID")
@json_option
@with_client
def revoke(client: Client, token_id: str, as_json: bool) -> None:
    """End a token at once. The id `admin` replaces admin.token in the server's folder."""
    from urllib.parse import quote

    named = quote(token_id, safe="", errors="backslashreplace")
    revoked = client.request("POST", f"/tokens/{named}/revoke")
    if as_json:
        print_json(revoked)
    elif token_id == "admin":
        note("Token admin is revoked, and admin.token holds a new one.")
    else:
        note(f"Token {token_id} is revoked.")


def _expiry(token: dict[str, Any]) -> str:
    if token["revoked"]:
        return "revoked"
    return "expired" if token["expires"] <= time.time() else moment(token["expires"])


COMMANDS = [token]
