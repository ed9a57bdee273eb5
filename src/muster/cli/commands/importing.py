"""Commands that turn a history into a scenario, or Kueue's settings into a policy."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.connection import with_client
from muster.cli.output import json_option, plain, print_json
from muster.cli.paths import FILE, force_option, out_option
from muster.cli.periods import read_time, since_option, until_option
from muster.errors import InvalidInput
from muster.formats.values import parse_member, parse_pairs, parsed

if TYPE_CHECKING:
    from muster.client import Client
    from muster.formats.imported import ImportAccount
    from muster.formats.scenario import Scenario

files_argument = click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    callback=lambda _, __, names: [Path("/dev/stdin" if name == "-" else name) for name in names],
)


@click.group("import")
def import_group() -> None:
    """Read another scheduler's history or settings."""


@import_group.command()
@files_argument
@out_option
@click.option(
    "--team-by",
    type=click.Choice(["account", "partition", "qos", "user"]),
    default="account",
    help="What makes a team. By default, the account.",
)
@click.option("--gpu-class", default="gpu", metavar="NAME", help="The class of untyped GPUs.")
@click.option(
    "--priority",
    metavar="QOS=PRIORITY",
    multiple=True,
    help="Give this priority to the jobs of a QOS or partition. May be repeated.",
)
@click.option(
    "--interruptible",
    metavar="QOS",
    multiple=True,
    help="Make the jobs of a QOS or partition interruptible. May be repeated.",
)
@click.option(
    "--from-eligible",
    is_flag=True,
    help="Submit each job when its holds and dependencies were over.",
)
@force_option
@json_option
def sacct(
    files: list[Path],
    out: Path,
    team_by: str,
    gpu_class: str,
    priority: tuple[str, ...],
    interruptible: tuple[str, ...],
    from_eligible: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Write a scenario from Slurm's `sacct --parsable2` or `sacct --json`."""
    from muster.core.api.model import Priority
    from muster.formats.sacct import Assumptions, import_sacct

    def priorities(text: str) -> dict[str, Priority]:
        return {qos: parse_member(Priority, name) for qos, name in parse_pairs(text).items()}

    ranks = parsed("--priority", priorities, ",".join(priority))
    reading = Assumptions(team_by, gpu_class.strip() or "gpu", ranks, interruptible, from_eligible)
    _write(*import_sacct(files, reading), out, force, as_json)


@import_group.command()
@files_argument
@out_option
@click.option("--policy", type=FILE, help="Take teams, levels and classes from this policy.")
@force_option
@json_option
def kubectl(files: list[Path], out: Path, policy: Path | None, force: bool, as_json: bool) -> None:
    """Write a scenario from `kubectl get nodes,jobs -A -o json`, or its YAML."""
    from muster.formats.kubernetes.dump import import_kubectl
    from muster.formats.policy import load_policy

    _write(*import_kubectl(files, load_policy(policy) if policy else None), out, force, as_json)


@import_group.command()
@files_argument
@json_option
def kueue(files: list[Path], as_json: bool) -> None:
    """Print a policy from Kueue's objects, and say what will differ."""
    from muster.formats.kueue import import_kueue
    from muster.formats.policy import dump_policy, policy_data

    translation = import_kueue(files)
    untranslated, different = translation.untranslated, translation.different
    if as_json:
        policy = policy_data(translation.policy)
        print_json({"policy": policy, "untranslated": untranslated, "different": different})
        return
    click.echo(dump_policy(translation.policy), nl=False)
    for title, lines in ("Not translated:", untranslated), ("Will behave differently:", different):
        if lines:
            click.echo("\n".join(["", title, *(f"- {plain(line)}" for line in lines)]), err=True)


@import_group.command()
@click.argument("file", type=FILE)
@click.option(
    "--into", type=click.Path(path_type=Path), required=True, help="The scenario's folder."
)
@click.option(
    "--fleet",
    type=click.IntRange(1),
    help="How many servers the log covers. By default, only those that it names.",
)
@click.option("--from-day", type=click.FloatRange(0, 10**5), default=0, help="The day of time 0.")
@force_option
@json_option
def faults(
    file: Path, into: Path, fleet: int | None, from_day: float, force: bool, as_json: bool
) -> None:
    """Write a scenario's outages from a log of faults, with the columns node, day and event.

    An event is fault_start or fault_end. Unless the log names the scenario's own nodes, each node
    is given the history of one of the fleet's servers.
    """
    from muster.formats.faults import DAY, lay_over, read_faults
    from muster.formats.scenario import load_scenario
    from muster.formats.scenario_writer import write_outages

    scenario = load_scenario(into)
    if scenario.outages and not force:
        raise InvalidInput(f"{into}: has outages already; use --force to replace them.")
    names = [node.name for node in scenario.nodes]
    outages = lay_over(read_faults(file), names, fleet or 0, from_day * DAY)
    write_outages(outages, into)
    report = {"outages": len(outages), "nodes": len({outage.node for outage in outages})}
    if as_json:
        print_json(report)
    else:
        click.echo(plain("Wrote {outages:,} outages of {nodes:,} nodes.".format(**report)))


@click.command()
@out_option
@since_option
@until_option
@click.option("--replay", is_flag=True, help="Simulate it, and show how close the waits come.")
@force_option
@json_option
@with_client
def export(
    client: "Client",
    out: Path,
    since: str | None,
    until: str | None,
    replay: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Write a period of the server's history as a scenario.

    The period is the last 30 days, unless --since or --until says otherwise.
    """
    from muster.cli import simulating
    from muster.formats.history import from_history
    from muster.simulator.figures import spread_table
    from muster.simulator.summary import summarize

    start = read_time("--since", since or "30d", -1) or 0
    end = read_time("--until", until or "0", -1) or 0
    if end <= start:
        raise click.UsageError("--until must be later than --since.")
    answer = client.request("GET", "/export", query={"since": start, "until": end})
    scenario, account, _ = from_history(answer, start)
    near = summarize(simulating.run_with_bar("Replaying", scenario))["recorded"] if replay else None
    _write(scenario, account, out, force, as_json, **({"replay": near} if near else {}))
    if near and not as_json:
        rows = {"recorded": "recorded_wait", "replayed": "replayed_wait", "a job's error": "error"}
        simulating.show(spread_table({row: near[f"{key}_seconds"] for row, key in rows.items()}))


def _write(
    scenario: "Scenario",
    account: "ImportAccount",
    out: Path,
    force: bool,
    as_json: bool,
    **more: Any,
) -> None:
    from muster.formats.scenario_writer import write_scenario
    from muster.simulator.figures import counted

    write_scenario(scenario, out, overwrite=force)
    report = account.to_json(scenario) | more
    if as_json:
        print_json(report)
        return
    jobs, teams, nodes, rows = (counted(report[f"{n}s"], n) for n in ("job", "team", "node", "row"))
    click.echo(plain(f"Read {rows}, and wrote {jobs} of {teams} and {nodes} to {out}."))
    for line in account.skip_lines() + report["notes"]:
        click.echo(f"  {plain(line)}")


COMMANDS = [import_group, export]
