"""`muster drain` and `muster undrain`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click

from muster.cli.connection import with_client
from muster.cli.output import json_option, moment, note, print_json, print_table
from muster.formats.values import parse_pairs, parsed

if TYPE_CHECKING:
    from muster.client import Client

_nodes = click.argument("nodes", nargs=-1)
_domain = click.option(
    "--domain", default="", metavar="LEVEL=NAME", help="All nodes of a domain, such as rack=r1."
)
_reason = click.option("--reason", default="", help="For the jobs' owners and the audit trail.")


@click.command()
@_nodes
@_domain
@click.option(
    "--at",
    default="",
    metavar="TIME",
    help="Stop jobs then, with warning: now, a duration from now or an RFC 3339 time.",
)
@click.option(
    "--for", "duration", default="", metavar="DURATION", help="By default, until undrain."
)
@_reason
@json_option
@with_client
def drain(
    client: Client,
    nodes: tuple[str, ...],
    domain: str,
    at: str,
    duration: str,
    reason: str,
    as_json: bool,
) -> None:
    """Take nodes out of use for maintenance. With no nodes, list drains and windows.

    NODES are names or patterns such as 'gpu-1*'. Without --at, they take no new work and their
    jobs run to their end. With --at, they keep taking work that will finish or can be stopped by
    then. A drain outlasts a restart.
    """
    if not (nodes or domain or at or duration or reason):
        _show(client.request("GET", "/drains"), as_json)
        return
    body = _choice(nodes, domain, reason) | {"at": at, "duration": duration}
    _show(client.request("POST", "/drain", body), as_json)
    if not at:
        note("No job is stopped. To stop them after a warning, drain again with --at now.")


@click.command()
@_nodes
@_domain
@_reason
@json_option
@with_client
def undrain(
    client: Client, nodes: tuple[str, ...], domain: str, reason: str, as_json: bool
) -> None:
    """Give drained nodes back, and withdraw the warnings of the jobs on them."""
    _show(client.request("POST", "/undrain", _choice(nodes, domain, reason)), as_json)


def _choice(nodes: tuple[str, ...], domain: str, reason: str) -> dict[str, Any]:
    pairs = parsed("--domain", parse_pairs, domain)
    return {"nodes": list(nodes), "domain": pairs, "reason": reason}


def _show(drains: list[dict[str, Any]], as_json: bool) -> None:
    from muster.core.api.reasons.words import some

    if as_json:
        print_json(drains)
    elif not drains:
        click.echo("No node is drained, and no maintenance is planned.")
    else:
        rows = [
            (
                some(each["nodes"], 3),
                _state(each),
                moment(each["start"]),
                moment(each["end"]) if each["end"] else "",
                len(each["jobs"]),
                each["source"],
                each["reason"],
            )
            for each in drains
        ]
        print_table(("NODES", "STATE", "FROM", "UNTIL", "JOBS", "SET BY", "REASON"), rows)


def _state(drain: dict[str, Any]) -> str:
    if drain["start"] > time.time() + 1:
        return "planned"
    return "draining" if drain["jobs"] else "drained"


COMMANDS = [drain, undrain]
