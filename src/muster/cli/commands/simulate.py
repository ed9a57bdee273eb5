"""Commands that work on scenarios and policies, with no server."""

import sys
from pathlib import Path

import click

from muster.cli.output import json_option, plain, print_json, print_table, styled
from muster.cli.paths import FILE, folder_argument, force_option, out_option, report_option
from muster.errors import InvalidInput
from muster.formats.values import parse_positive, parse_positive_duration, parsed

STRATEGY = click.Choice(["muster", "first-come", "dedicated", "plain", "kueue", "slurm"])


@click.command()
@folder_argument
@click.option("--events", type=FILE, help="Write the event log here, as JSON Lines.")
@report_option
@click.option("--policy", type=FILE, help="Use this policy and not the folder's own.")
@click.option(
    "--strategy",
    type=STRATEGY,
    default="muster",
    help="Schedule as Muster does (the default), or in one of the reference ways.",
)
@json_option
def simulate(
    folder: Path,
    events: Path | None,
    report: Path | None,
    policy: Path | None,
    strategy: str,
    as_json: bool,
) -> None:
    """Play a scenario through the scheduler, and sum up the waits."""
    from muster.cli import simulating
    from muster.formats.scenario import load_scenario
    from muster.simulator import figures
    from muster.simulator.summary import summarize

    simulating.check_writable(report)
    scenario = load_scenario(folder, policy=policy)
    tally = simulating.run_with_bar("Simulating", scenario, strategy, events)
    summary = summarize(tally)
    if report:
        from muster.simulator.report.pages import simulation_page

        simulating.write_file(report, simulation_page(folder.resolve().name, tally, summary))
    if as_json:
        print_json(summary)
        return
    click.echo(styled(f"{figures.headline(summary)}.", bold=True))
    simulating.show_recorded({strategy: summary})
    simulating.show(figures.figure_table(summary))
    simulating.show(figures.wait_table(summary))
    simulating.show(figures.team_table(summary))
    simulating.show(figures.guarantee_table(summary))
    if summary["bookings"]:
        simulating.show(figures.booking_table(summary))
    if summary["rejections"]:
        click.echo("\nThe first jobs to be rejected:")
    for rejection in summary["rejections"]:
        click.echo(plain(f"  {rejection['job']}: {rejection['reason']}"))


@click.command()
@click.argument("kind", type=click.Choice(["steady", "bursty", "starve"]))
@out_option
@click.option("--seed", default=0, metavar="N", help="The same seed gives the same scenario.")
@click.option(
    "--gpus", type=click.IntRange(1, 100_000), metavar="N", help="GPUs in all. By default, 256."
)
@click.option(
    "--teams", type=click.IntRange(1, 1_000), metavar="N", help="Teams in all. By default, 4."
)
@click.option("--period", metavar="DURATION", help="How long jobs arrive for. By default, 7d.")
@click.option(
    "--load",
    metavar="SHARE",
    help="The GPU time asked for, as a share of all there is. By default, 85%.",
)
@force_option
@json_option
def generate(
    kind: str,
    out: Path,
    seed: int,
    gpus: int | None,
    teams: int | None,
    period: str | None,
    load: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a made-up scenario.

    In steady, jobs arrive evenly; in bursty, mostly in sweeps. starve is 100 GPUs on which one
    team's small jobs would keep another's 60-GPU job waiting, and takes only --seed.
    """
    from muster.formats.scenario_writer import write_scenario
    from muster.simulator import generate as workloads

    if kind == "starve" and any((gpus, teams, period, load)):
        raise click.UsageError("starve has a fixed shape; give only --seed and --out.")
    usual = workloads.Dimensions()
    shape = workloads.Dimensions(
        gpus=gpus or usual.gpus,
        teams=teams or usual.teams,
        period=parsed("--period", parse_positive_duration, period) if period else usual.period,
        load=parsed("--load", _load, load) if load else usual.load,
    )
    scenario = workloads.generate(kind, seed, shape)
    write_scenario(scenario, out, overwrite=force)
    jobs = len(scenario.jobs)
    if as_json:
        print_json(
            {"jobs": jobs, "nodes": len(scenario.nodes), "teams": len(scenario.policy.teams)}
        )
    else:
        click.echo(plain(f"Wrote {jobs:,} jobs. Next: muster simulate {out}"))


def _load(text: str) -> float:

    number = parse_positive(text.removesuffix("%"))
    if text.endswith("%"):
        return number / 100
    if number >= 10:
        raise InvalidInput(f"{text} would be {100 * number:.0f}%; write that, or {text}%.")
    return number


@click.command()
@click.argument("path", metavar="FILE_OR_FOLDER", type=click.Path(path_type=Path))
@click.option("--nodes", type=FILE, help="Check a policy against the nodes in this nodes.csv.")
@click.option(
    "--gpus", metavar="CLASS=N", multiple=True, help="Or against one machine with these GPUs."
)
@click.option("--strict", is_flag=True, help="Exit with status 1 if there are warnings.")
@json_option
def check(
    path: Path, nodes: Path | None, gpus: tuple[str, ...], strict: bool, as_json: bool
) -> None:
    """Validate a policy or a scenario, and warn of traps."""
    from dataclasses import asdict

    from muster.cli.declared import declared_gpus
    from muster.core.api.model import NodeSpec
    from muster.formats.policy import load_policy
    from muster.formats.scenario import FILES, load_nodes, load_scenario
    from muster.simulator.check import check as find_traps

    is_scenario = path.is_dir() or path.suffix.lower() in (".csv", ".tsv")
    if gpus and (nodes or is_scenario):
        raise click.UsageError("--gpus is for a policy file, in place of --nodes.")
    if is_scenario:
        if path.is_file():
            if path.with_suffix(".csv").name.lower() not in FILES:
                raise click.UsageError(f"A scenario's tables are named {', '.join(FILES[1:-1])}.")
            path = path.parent  # A table means nothing without the rest of its scenario.
        scenario = load_scenario(path, nodes=nodes)
        findings = find_traps(scenario.policy, scenario.nodes, scenario.jobs, scenario.bookings)
    else:
        policy = load_policy(path)
        machines = load_nodes(nodes, policy.topology) if nodes else None
        if gpus:
            place = ("local",) * len(policy.topology)
            machines = [
                NodeSpec(name=f"local-{name}", gpu_class=name, gpus=count, path=place)
                for name, count in declared_gpus(gpus).items()
            ]
        findings = find_traps(policy, machines)
    if as_json:
        print_json({"valid": True, **asdict(findings)})
    else:
        if findings.classes:
            print_table(
                [
                    "class",
                    "GPUs",
                    "guaranteed",
                    "spares",
                    "shared pool",
                    "guarantees survive losing",
                ],
                (
                    [
                        *(c.gpu_class, c.installed, c.guaranteed, c.spares, c.shared_pool),
                        ", ".join(f"a {k}: {'yes' if v else 'no'}" for k, v in c.survives.items()),
                    ]
                    for c in findings.classes
                ),
            )
            click.echo()
        for warning in findings.warnings:
            click.echo(f"{styled('warning:', 'yellow')} {plain(warning)}")
        click.echo(plain(f"{path} is valid."))
    if strict and findings.warnings:
        sys.exit(1)


COMMANDS = [simulate, generate, check]
