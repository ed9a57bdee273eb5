"""Commands that try other policies and clusters on the same jobs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from muster.cli.commands.simulate import STRATEGY
from muster.cli.output import json_option, note, plain, print_json, styled
from muster.cli.paths import FILE, folder_argument, report_option
from muster.errors import InvalidInput
from muster.formats.values import parse_duration, parsed

COMPARE_RUNS, ADVISE_RUNS = 5, 3

workers_option = click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Simulate in so many processes. By default, one for each core.",
)


def runs_option(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--runs",
        type=click.IntRange(2, 100),
        default=default,
        metavar="N",
        help=f"Play each side so many times. More give narrower ranges. By default, {default}.",
    )


@click.command()
@folder_argument
@click.option("--policy", "policies", type=FILE, multiple=True, help="Try this policy.")
@click.option("--strategy", "strategies", type=STRATEGY, multiple=True, help="Try this strategy.")
@click.option("--nodes", "node_files", type=FILE, multiple=True, help="Try this nodes.csv.")
@click.option(
    "--add-gpus", metavar="[CLASS=]N", multiple=True, help="Try N more GPUs; fewer if negative."
)
@click.option(
    "--add-nodes", metavar="[CLASS=]N", multiple=True, help="Try N more nodes; fewer if negative."
)
@click.option("--together", is_flag=True, help="Make all the changes in one alternative.")
@runs_option(COMPARE_RUNS)
@workers_option
@report_option
@json_option
def compare(
    folder: Path,
    together: bool,
    runs: int,
    workers: int | None,
    report: Path | None,
    as_json: bool,
    **changes: Any,
) -> None:
    """Show who gains and who loses under another policy or cluster.

    Each change is an alternative of its own, set against the scenario as it is. Each option that
    names a change may be repeated. Each side is played several times with small shakes, so that
    every difference has a range.
    """
    from dataclasses import replace

    from muster.cli import simulating
    from muster.simulator.compare import compare as side_by_side
    from muster.simulator.variants import Changes, variants

    if not any(changes.values()):
        raise click.UsageError("Say what to try: --policy, --strategy, --nodes or --add-gpus.")
    simulating.check_writable(report)
    sides = variants(folder, Changes(**changes), together)
    trials = [replace(trial, keep_tally=bool(report)) for trial in sides.values()]
    outcomes = simulating.player(workers)("Simulating", trials, range(runs))
    played = dict(zip(sides, outcomes, strict=True))
    comparison = side_by_side(trials[0].scenario, played)
    if report:
        from muster.simulator.report.pages import comparison_page

        simulating.write_file(report, comparison_page(folder.resolve().name, played, comparison))
    if as_json:
        print_json(comparison)
    else:
        simulating.show_comparison(comparison)


@click.command()
@folder_argument
@click.option("--out", type=FILE, help="Write the draft here, or the present policy if it is best.")
@click.option(
    "--goal",
    "figure",
    type=click.Choice(["mean", "median", "p95", "p99"]),
    default="p95",
    help="The figure of the waits to shorten. By default, p95.",
)
@click.option(
    "--for",
    "work",
    type=click.Choice(["non-interruptible", "all", "high-priority", "multi-node"]),
    help="Count only this work. By default, non-interruptible work if there is any.",
)
@click.option(
    "--team", "teams", metavar="NAME", multiple=True, help="Count only this team. May be repeated."
)
@click.option("--gpu-class", metavar="NAME", help="Count only jobs that can run on this class.")
@click.option(
    "--keep",
    type=click.Choice(["guarantees", "weights", "limits", "patience"]),
    multiple=True,
    help="Leave these as they are. May be repeated.",
)
@click.option(
    "--largest-job",
    type=click.IntRange(1),
    metavar="GPUS",
    help="Let guarantees rule out non-interruptible jobs that are larger than this.",
)
@click.option(
    "--wait", metavar="DURATION", help="Draft no policy, but find how many GPUs this wait needs."
)
@runs_option(ADVISE_RUNS)
@workers_option
@report_option
@json_option
def advise(
    folder: Path,
    out: Path | None,
    figure: str,
    work: str | None,
    teams: tuple[str, ...],
    gpu_class: str | None,
    keep: tuple[str, ...],
    largest_job: int | None,
    wait: str | None,
    runs: int,
    workers: int | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Draft a policy for a goal and test it, or find how many GPUs a wait needs.

    It tries guarantees, weights, limits and the patience of preemption on the earlier jobs, and
    checks the best draft on the later ones. If nothing beats the present policy, it says so.
    """
    from muster.cli import simulating
    from muster.formats.policy import dump_policy
    from muster.formats.scenario import load_scenario
    from muster.simulator.advise import advise as draft
    from muster.simulator.advise.goal import Goal
    from muster.simulator.advise.sizing import size
    from muster.simulator.report import pages

    if wait is not None and (out or keep or largest_job):
        raise click.UsageError(
            "--wait drafts no policy; leave out --out, --keep and --largest-job."
        )
    seconds = None if wait is None else parsed("--wait", parse_duration, wait)
    if out and out.exists():
        raise InvalidInput(f"{out}: exists already; choose a new file for the draft.")
    simulating.check_writable(out, report)
    scenario, name, play = load_scenario(folder), folder.resolve().name, simulating.player(workers)
    goal = Goal(figure, work or "", teams, gpu_class or "")
    if seconds is None:
        answer = draft(scenario, goal, play, runs, keep, largest_job).to_json()
    else:
        answer = size(scenario, goal, seconds, play, runs)
    if report:
        simulating.write_file(report, pages.advice_page(name, answer))
    if out:
        simulating.write_file(out, dump_policy(answer["policy"]))
    if as_json:
        print_json(answer)
        return
    _show_advice(answer)
    if out:
        note(
            f"Wrote the {'draft' if answer['improves'] else 'present policy, unchanged,'} to {out}."
        )
    elif answer.get("improves"):
        click.echo("\n" + dump_policy(answer["policy"]), nl=False)


def _show_advice(answer: dict[str, Any]) -> None:
    from muster.cli import simulating
    from muster.simulator.advise.tables import sections

    for title, lead, table in sections(answer, bar=30):
        click.echo(f"{styled(title, bold=True)}. {plain(lead)}")
        simulating.show(table)
        click.echo()
    for warning in answer["warnings"]:
        click.echo(f"{styled('warning:', 'yellow')} {plain(warning)}")
    click.echo(styled(plain(answer["verdict"]), bold=True))


COMMANDS = [compare, advise]
