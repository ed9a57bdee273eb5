"""`muster quota`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from muster.cli.connection import with_client
from muster.cli.job_flags import all_of
from muster.cli.output import issuer_chain, json_option, note, plain, print_json, print_table
from muster.cli.periods import day, read_time
from muster.errors import InvalidInput
from muster.formats.values import parse_count, parse_pairs, parsed, round_duration

if TYPE_CHECKING:
    from muster.client import Client


PATH = "/quota/requests"
ON_TRUST = "The operator is behind both the request's identity and the approval's."

number_argument = click.argument("number", metavar="ID", type=click.IntRange(min=0))
evidence_option = click.option(
    "--evidence", metavar="TEXT", multiple=True, help="A link or a figure. May be repeated."
)
reason_option = click.option("--reason", required=True, help="Why, for the record.")

_term_options = all_of(
    reason_option,
    evidence_option,
    click.option("--owner", default="", help="Who answers for it. By default, you."),
    click.option("--effective", metavar="TIME", help="A date, or a duration from now."),
    click.option("--expires", metavar="TIME", help="A date, or how long it lasts, as in 14d."),
    json_option,
)


@click.group()
def quota() -> None:
    """Request, decide and review changes of quota."""


@quota.command()
@click.argument("team")
@click.option("--guarantee", metavar="CLASS=N", multiple=True, help="The new guarantee.")
@click.option("--ceiling", metavar="CLASS=N", multiple=True, help="The new ceiling.")
@click.option("--exception", metavar="LIMIT", default="", help="Instead, waive this named limit.")
@click.option("--user", "users", multiple=True, help="Waive it only for this user.")
@_term_options
@with_client
def request(
    client: Client, guarantee: tuple[str, ...], ceiling: tuple[str, ...], **fields: Any
) -> None:
    """Ask for a change of TEAM's quota, and print the request's id."""
    fields |= {"guarantee": _gpus("--guarantee", guarantee), "ceiling": _gpus("--ceiling", ceiling)}
    _file(client, **fields)


@quota.command()
@click.argument("team")
@click.argument("gpus", metavar="CLASS=N...", nargs=-1, required=True)
@_term_options
@with_client
def delegate(client: Client, gpus: tuple[str, ...], **fields: Any) -> None:
    """Hand TEAM a part of its parent's guarantee. This needs no approval."""
    _file(client, delegate=_gpus("CLASS=N", gpus), **fields)


@quota.command()
@number_argument
@click.option("--reason", default="", help="Why, for the record.")
@evidence_option
@click.option("--review-by", metavar="TIME", help="A date, or a duration from now.")
@json_option
@with_client
def approve(client: Client, number: int, review_by: str | None, **fields: Any) -> None:
    """Approve somebody else's request, or record its review."""
    _act(client, f"/{number}/approve", review_by=read_time("--review-by", review_by, 1), **fields)


def _with_grounds(action: str, summary: str) -> None:
    @quota.command(action, help=summary)
    @number_argument
    @reason_option
    @evidence_option
    @json_option
    @with_client
    def command(client: Client, number: int, **fields: Any) -> None:
        _act(client, f"/{number}/{action}", **fields)


_with_grounds("reject", "Reject a request.")
_with_grounds("appeal", "Open a rejected or revoked request again, once.")
_with_grounds("revoke", "End an approved change, or withdraw your own request.")


@quota.command("list")
@click.option("--team", help="Only this team's.")
@click.option("--all", "ended_too", is_flag=True, help="Add those that are over.")
@json_option
@with_client
def list_requests(client: Client, team: str | None, ended_too: bool, as_json: bool) -> None:
    """List the requests that are open, scheduled or in force."""
    changes = client.request("GET", PATH, query={"team": team, "all": ended_too})
    if as_json:
        print_json(changes)
        return
    print_table(
        ["ID", "TEAM", "STATE", "OWNER", "EFFECTIVE", "EXPIRES", "REVIEW BY", "CHANGE"],
        (
            [
                *(change[key] for key in ("id", "team", "state", "owner")),
                *(day(change[key]) for key in ("effective", "expires", "review_by")),
                change["summary"],
            ]
            for change in changes
        ),
    )


@quota.command()
@number_argument
@json_option
@with_client
def show(client: Client, number: int, as_json: bool) -> None:
    """Show a request, with its evidence and its history."""

    change = client.request("GET", f"{PATH}/{number}")
    if as_json:
        print_json(change)
        return
    use = change["use"]
    hours = [
        f"{use[f'{key}_gpu_hours']:,.0f} {key.replace('_', ' ')}"
        for key in ("requested", "allocated", "useful", "unused_guarantee")
        if use[f"{key}_gpu_hours"] is not None
    ]
    wait = f"; mean wait {round_duration(use['mean_wait'])}" if use["started"] else ""
    lines = [
        _standing(change),
        f"Owner: {change['owner']}",
        f"GPU-hours in the 30 days before: {', '.join(hours)}{wait}",
        "",
    ]
    for step in change["history"]:
        who = step["user"]
        if step["issuers"]:
            who += f" (token from {issuer_chain(step['issuers'])})"
        if step.get("login"):
            who += f" (logged in as {step['login']})"
        words = (day(step["time"]), step["action"], who, step["reason"])
        lines.append("  ".join(filter(None, words)))
        lines += [f"    evidence: {evidence}" for evidence in step["evidence"]]
        lines += [f"    {ON_TRUST}"] * step.get("on_trust", False)
    click.echo("\n".join(map(plain, lines)))


@quota.command()
@json_option
@with_client
def review(client: Client, as_json: bool) -> None:
    """List what is overdue, unowned or would not hold."""
    findings = client.request("GET", "/quota/review")
    if as_json:
        print_json(findings)
    elif findings:
        rows = ([found[key] for key in ("kind", "team", "owner", "text")] for found in findings)
        print_table(["KIND", "TEAM", "OWNER", "FINDING"], rows)
    else:
        click.echo("Nothing needs attention.")


def _gpus(flag: str, given: tuple[str, ...]) -> dict[str, int]:
    if "=+" in (text := ",".join(given)):
        raise InvalidInput(f"{flag}: write the number with no sign.")
    pairs = parsed(flag, parse_pairs, text)
    return {gpu_class: parsed(flag, parse_count, count) for gpu_class, count in pairs.items()}


def _file(client: Client, effective: str | None, expires: str | None, **fields: Any) -> None:
    start = read_time("--effective", effective, 1)
    change = _act(
        client, "", effective=start, expires=read_time("--expires", expires, 1, start), **fields
    )
    if not fields["as_json"]:
        click.echo(change["id"])


def _act(client: Client, path: str, as_json: bool, **body: Any) -> Any:
    change = client.request("POST", PATH + path, body)
    if as_json:
        print_json(change)
    else:
        note(_standing(change), *[ON_TRUST] * change["history"][-1].get("on_trust", False))
    return change


def _standing(change: dict[str, Any]) -> str:
    dates = (("from", "effective"), ("until", "expires"), ("review by", "review_by"))
    when = "".join(f", {word} {day(change[key])}" for word, key in dates if change[key])
    if change["state"] not in ("pending", "appealed", "scheduled", "active"):
        when = ""  # It is over, so its dates promise nothing.
    return (
        f"Request {change['id']} of team {change['team']} ({change['summary']}) is "
        f"{change['state']}{when}."
    )


COMMANDS = [quota]
