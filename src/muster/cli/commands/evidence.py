"""`muster report`, `audit` and `classes`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from muster.cli.connection import with_client
from muster.cli.output import (
    issuer_chain,
    json_option,
    plain,
    print_json,
    print_table,
    styled,
    table,
)
from muster.cli.periods import day, read_time, since_option, until_option
from muster.errors import InvalidInput
from muster.formats.values import format_timestamp, round_duration, unknown

if TYPE_CHECKING:
    from muster.client import Client

CHANGES_SHOWN = 12

csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")

_SECTIONS = {
    "Queue": {
        "submitted": "SUBMITTED",
        "rejected": "REJECTED",
        "started": "STARTED",
        "mean_wait": "MEAN WAIT",
        "p95_wait": "P95 WAIT",
        "within_target": "WITHIN TARGET",
    },
    "GPU-hours and cost": {
        "requested_gpu_hours": "REQUESTED",
        "allocated_gpu_hours": "ALLOCATED",
        "measured_gpu_hours": "MEASURED",
        "useful_gpu_hours": "USEFUL",
        "idle_gpu_hours": "IDLE",
        "lost_gpu_hours": "LOST",
        "unused_guarantee_gpu_hours": "UNUSED GUARANTEE",
        "cost": "COST",
    },
    "Results": {
        "succeeded": "SUCCEEDED",
        "failed": "FAILED",
        "cancelled": "CANCELLED",
        "node_failures": "NODE FAILURES",
        "idle_reclaims": "IDLE RECLAIMS",
        "stops": "STOPS",
    },
    "Recalls, by borrower": {
        "recalls": "RECALLS",
        "mean_recall": "MEAN TIME",
        "longest_recall": "LONGEST",
        "recall_lost_gpu_hours": "LOST GPU-HOURS",
        "mean_wait_after_recall": "WAIT AFTERWARDS",
    },
}


@click.command()
@since_option
@until_option
@click.option("--team", help="Only this team and those under it.")
@click.option(
    "--by",
    metavar="NAMES",
    default="team,workload",
    show_default=True,
    help="Any of team, organisation, cost-centre, workload, user, job, class, priority, month and "
    "label:KEY.",
)
@csv_option
@json_option
@with_client
def report(
    client: Client,
    since: str | None,
    until: str | None,
    team: str | None,
    by: str,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Sum up waits, GPU time, results and cost. By default, of 30 days."""
    _one_format(as_csv, as_json)
    names = [name.strip() for name in by.split(",")]
    answer = client.request("GET", "/report", query={**_period(since, until, team), "by": names})
    if as_json:
        print_json(answer)
    elif as_csv:
        keys = list(answer["total"])
        rows = ([*row["group"].values(), *(row[key] for key in keys)] for row in answer["rows"])
        _print_csv([*answer["by"], *keys], rows)
    else:
        sections = (_section(answer, title, columns) for title, columns in _SECTIONS.items())
        parts = list(filter(None, sections)) or ["Nothing happened in this period."]
        click.echo("\n\n".join([f"{day(answer['since'])} to {day(answer['until'])}", *parts]))


def _section(answer: dict[str, Any], title: str, columns: dict[str, str]) -> str:
    rows = [
        (list(row["group"].values()), row)
        for row in answer["rows"]
        if any(float(row[key] or 0) for key in columns)
    ]
    if len(rows) > 1:
        rows.append((["(all)", *[""] * (len(answer["by"]) - 1)], answer["total"]))
    headers = [
        plain(name.removeprefix("label:").replace("_", " ").upper()) for name in answer["by"]
    ]
    cells = [[*group, *(_figure(key, row[key]) for key in columns)] for group, row in rows]
    body = table([*headers, *columns.values()], cells)
    return f"{styled(title, bold=True)}\n{body}" if rows else ""


def _figure(key: str, value: Any) -> object:
    if value is None or key == "cost":
        return value
    if key == "within_target":
        return f"{value:.0%}"
    if key.endswith("gpu_hours"):
        return f"{value:,.{0 if value >= 100 or not value else 2}f}"
    return round_duration(value) if key.startswith(("mean", "p95", "longest")) else f"{value:,}"


@click.command()
@since_option
@until_option
@click.option("--team", help="Only what concerns this team.")
@click.option("--user", help="Only what this user did.")
@click.option("--action", help="Only actions that begin so, such as policy, quota or cancel.")
@csv_option
@json_option
@with_client
def audit(
    client: Client,
    since: str | None,
    until: str | None,
    team: str | None,
    user: str | None,
    action: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """List every policy change and manual intervention."""
    import json

    _one_format(as_csv, as_json)
    query = {**_period(since, until, team), "user": user, "action": action}
    page = client.request("GET", "/audit", query=query)
    entries = page["entries"]
    while page["next"]:
        page = client.request("GET", "/audit", query={**query, "after": page["next"]})
        entries += page["entries"]
    columns = ("time", "user", "issuers", "action", "team", "subject", "details")
    if as_json:
        print_json(entries)
    elif as_csv:
        rows = ([format_timestamp(e["time"]), *_deed(e), json.dumps(e["details"])] for e in entries)
        _print_csv(columns, rows)
    else:
        rows = ([day(e["time"]), *_deed(e), _details(e["details"])] for e in entries)
        print_table([column.upper() for column in columns], rows)


def _deed(entry: dict[str, Any]) -> list[str]:
    issuers = issuer_chain(entry["issuers"])
    return [entry["user"], issuers, entry["action"], entry["team"], entry["subject"]]


def _details(details: dict[str, Any]) -> str:
    if changes := details.get("changes"):
        shown = [
            f"{c['key']}: {'unset' if c['old'] is None else c['old']} -> "
            f"{'unset' if c['new'] is None else c['new']}"
            for c in changes[:CHANGES_SHOWN]
        ]
        more = len(changes) - len(shown)
        return "; ".join(shown + [f"{more} more (see --json)"] * bool(more))
    return "; ".join(f"{key}: {_detail(key, value)}" for key, value in details.items() if value)


def _detail(key: str, value: Any) -> str:
    if key in ("effective", "expires", "review_by"):
        return day(value)
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


@click.command()
@click.argument("gpu_class", metavar="[CLASS]", required=False)
@json_option
@with_client
def classes(client: Client, gpu_class: str | None, as_json: bool) -> None:
    """Show each GPU class and its quotas. With CLASS, its nodes too."""

    known = client.request("GET", "/classes")
    listed = [row for row in known if gpu_class in (None, row["gpu_class"])]
    if gpu_class is not None and not listed:
        raise InvalidInput(unknown("GPU class", gpu_class, [row["gpu_class"] for row in known]))
    if as_json:
        print_json(listed)
        return
    headers = ["CLASS", "MEMORY", "NODES", "GPUS", "DOWN", "GUARANTEED", "SPARES", "SHARED POOL"]
    parts = [table([*headers, "GUARANTEES SURVIVE LOSING"], map(_class_row, listed))]
    keys = ("team", "kind", "gpus", "work", "hours", "owner")
    quotas = [
        [row["gpu_class"], *(q.get(key) for key in keys)] for row in listed for q in row["quotas"]
    ]
    if quotas:
        parts.append(table(["CLASS", *map(str.upper, keys)], quotas))
    if gpu_class:
        nodes = [[domain, name] for domain, names in listed[0]["nodes"].items() for name in names]
        parts.append(table(["DOMAIN", "NODE"], nodes))
    click.echo("\n\n".join(parts))


def _class_row(row: dict[str, Any]) -> list[object]:
    return [
        row["gpu_class"],
        ", ".join(f"{mib / 1024:.0f}Gi" for mib in row["gpu_memory_mib"]),
        ", ".join(
            f"{nodes} with {gpus} GPU{'s' * (int(gpus) != 1)}"
            for gpus, nodes in row["node_sizes"].items()
        ),
        *(row[key] for key in ("installed", "down", "guaranteed", "spares", "shared_pool")),
        ", ".join(f"a {level}: {'yes' if ok else 'no'}" for level, ok in row["survives"].items()),
    ]


def _period(since: str | None, until: str | None, team: str | None) -> dict[str, Any]:
    start, end = read_time("--since", since, -1), read_time("--until", until, -1)
    return {"since": start, "until": end, "team": team}


def _one_format(as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise InvalidInput("Choose one of --csv and --json.")


def _print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    import csv
    import sys

    from muster.formats.tables import as_text

    def cell(value: object) -> object:
        return as_text(plain(value)) if isinstance(value, str) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(cell, row) for row in (headers, *rows))


COMMANDS = [report, audit, classes]
