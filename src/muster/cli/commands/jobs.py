"""Commands that look at jobs and act on them."""

import io
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from muster.cli import completion, job_text
from muster.cli.connection import with_client
from muster.cli.job_flags import checked
from muster.cli.output import (
    json_option,
    moment,
    note,
    plain,
    print_json,
    print_table,
    write_output,
)
from muster.cli.periods import read_time, since_option, until_option
from muster.errors import InvalidInput, MusterError
from muster.formats import values

if TYPE_CHECKING:
    from muster.client import Client
    from muster.client.answers import Job

_WATCH_SECONDS = 2
_NAME_HELP = "Only jobs of this name, in which * stands for any text."

_one_job = click.argument("job", shell_complete=completion.jobs)
_many_jobs = click.argument(
    "jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=completion.jobs
)


def _states(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    states = [state.strip().lower() for text in given for state in text.split(",")]
    for state in states:
        if state not in job_text.STATE_COLOURS:
            raise InvalidInput(f"--state: {values.unknown('state', state, job_text.STATE_COLOURS)}")
    return states


@click.command()
@click.option("--all", "-a", "ended_too", is_flag=True, help="Include jobs that have ended.")
@click.option("--mine", "--me", is_flag=True, help="Only your own jobs.")
@click.option("--team", metavar="TEAM", shell_complete=completion.teams, help="Only this team's.")
@click.option("--user", "-u", metavar="USER", help="Only this user's.")
@click.option("--name", metavar="NAME", help=_NAME_HELP)
@since_option
@until_option
@click.option(
    "--state",
    multiple=True,
    callback=_states,
    shell_complete=lambda _, __, typed: [s for s in job_text.STATE_COLOURS if s.startswith(typed)],
    metavar="STATES",
    help="Only jobs in these states, such as failed or queued,running.",
)
@click.option("--array", metavar="ID", help="List every job of this array.")
@click.option("--expand", is_flag=True, help="List the jobs of arrays one by one.")
@click.option("--watch", "-w", is_flag=True, help="Keep the list up to date until Ctrl-C.")
@json_option
@with_client
def queue(
    client: "Client", ended_too: bool, expand: bool, watch: bool, as_json: bool, **filters: Any
) -> None:
    """List jobs, with why each waits and when it should start."""
    for flag in ("since", "until"):
        filters[flag] = read_time(f"--{flag}", filters[flag], -1)
    filters["all"] = ended_too or any(filters[key] for key in ("state", "array", "since", "until"))
    filters["collapse"] = not (expand or filters["array"])

    def matching() -> list["Job"]:
        jobs = list(client.jobs(estimates=True, **filters))
        if not jobs and (team := filters["team"]):
            teams = {row["team"] for row in client.request("GET", "/status")["teams"]}
            if team not in teams:
                raise MusterError(values.unknown("team", str(team), sorted(teams)))
        return jobs

    def listing() -> str:
        if jobs := matching():
            return job_text.jobs_table(jobs)
        return "No jobs." if filters["all"] else "No jobs are queued or running."

    if as_json and watch:
        raise click.UsageError("--watch is for people; use it without --json.")
    if as_json:
        print_json(matching())
    elif watch:
        from muster.cli.screen import keep_showing

        keep_showing(listing, _WATCH_SECONDS)
    else:
        click.echo(listing())


@click.command()
@_one_job
@json_option
@with_client
def show(client: "Client", job: str, as_json: bool) -> None:
    """Show all that is known of a job or an array."""
    record = client.job(job)
    print_json(record) if as_json else click.echo(job_text.sheet(record))


@click.command()
@_one_job
@click.option("--story", is_flag=True, help="List all that has happened to the job.")
@json_option
@with_client
def why(client: "Client", job: str, story: bool, as_json: bool) -> None:
    """Say what a job waits for, who is ahead, and how to start sooner."""
    if as_json:
        print_json(client.story(job) if story else client.why(job))
    elif story:
        rows = ([moment(step["time"]), step["event"], step["text"]] for step in client.story(job))
        print_table(["TIME", "EVENT", "DETAIL"], rows)
    else:
        record = client.job(job)
        title = f"{job_text.headline(record)}."
        click.echo(job_text.explanation(title, client.why(job), job_text.details(record)))


@click.command()
@_one_job
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has ended.")
@click.option(
    "--tail", "-n", type=click.IntRange(0), metavar="N", help="Begin with the last N lines."
)
@json_option
@with_client
def logs(client: "Client", job: str, follow: bool, tail: int | None, as_json: bool) -> None:
    """Print a job's output, or that of an array's jobs in turn."""
    from muster.client.transport import Unreachable

    record = client.job(job)
    is_array = bool(record.get("counts"))
    ids = [each["id"] for each in client.jobs(array=job, all=True)] if is_array else [record["id"]]
    if not as_json and (record["state"] == "queued" or not record["runs"]):
        note(job_text.summary(record))
    outputs, failed = {}, False
    for each in ids:
        chunks = (
            client.logs(each, follow=follow) if tail is None else _tail(client, each, tail, follow)
        )
        if is_array and not as_json:
            click.echo(f"==> {plain(each)} <==")
        try:
            if as_json:
                outputs[each] = b"".join(chunks).decode(errors="backslashreplace")
            else:
                write_output(chunks)
        except Unreachable:
            raise
        except MusterError as error:  # The logs of an array's first jobs are deleted first.
            note(str(error))
            failed = True
    if as_json:
        print_json(outputs)
    if failed:
        sys.exit(1)


def _tail(client: "Client", job: str, lines: int, follow: bool) -> Iterator[bytes]:
    seen, last = 0, deque[bytes](maxlen=lines + 1)
    for chunk in client.logs(job):
        seen += len(chunk)
        unended = last.pop() if last and not last[-1].endswith(b"\n") else b""
        last.extend(io.BytesIO(unended + chunk))
    yield from list(last)[max(0, len(last) - lines) :]
    if follow:
        yield from client.logs(job, follow=True, offset=seen)


@click.command()
@click.argument("jobs", metavar="[JOB]...", nargs=-1, shell_complete=completion.jobs)
@click.option("--mine", "--me", is_flag=True, help="All your own jobs.")
@click.option("--user", "-u", metavar="USER", help="All of this user's jobs.")
@click.option("--name", metavar="NAME", help=f"{_NAME_HELP} Without --user, only your own.")
@json_option
@with_client
def cancel(client: "Client", jobs: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Cancel jobs or whole arrays, by their ids or by user and name."""
    if bool(jobs) == any(filters.values()) or jobs == ("all",):
        raise click.UsageError("Name the jobs, or else choose them with --mine, --user or --name.")
    if not jobs:
        user, name = filters["user"], filters["name"]
        found = client.jobs(collapse=True, user=user, mine=not user, name=name)
        # In another order, some would start on freed GPUs, and some end with those they follow.
        order = sorted(found, key=lambda job: (job["state"] != "queued", -job["submitted"]))
        if not (jobs := tuple(job["id"] for job in order)):
            raise MusterError(
                "No such job is queued or running. `muster queue` lists those that are."
            )
    cancelled = {}
    for job in jobs:
        try:
            count = cancelled[job] = client.cancel(job)
        except MusterError as error:
            note(str(error))
        else:
            if not as_json:
                note(f"Cancelled job {job}." if count == 1 else f"Cancelled {count} jobs of {job}.")
    if as_json:
        print_json(cancelled)
    if cancelled.keys() != set(jobs):
        sys.exit(1)


@click.command()
@_one_job
@json_option
@with_client
def retry(client: "Client", job: str, as_json: bool) -> None:
    """Submit a job, or an array's failed and cancelled jobs, again."""
    receipt = client.retry(job)
    print_json(receipt) if as_json else click.echo(receipt["id"])
    for warning in receipt["warnings"]:
        note(warning)
    if receipt.get("rejected"):
        sys.exit(1)


@click.command()
@_many_jobs
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=checked(values.parse_duration),
    help="Give up after this long.",
)
@json_option
@with_client
def wait(client: "Client", jobs: tuple[str, ...], timeout: str | None, as_json: bool) -> None:
    """Wait until jobs end, and exit with status 0 if all succeeded."""
    end = time.monotonic() + values.parse_duration(timeout) if timeout else None
    for job in jobs:
        client.job(job)  # A mistyped id should not wait its turn.
    results = []
    for job in jobs:
        results.append(client.wait(job, end and max(end - time.monotonic(), 0)))
        if not as_json:
            note(job_text.summary(results[-1]))
    if as_json:
        print_json(results)
    if unsuccessful := [result["id"] for result in results if result["state"] != "succeeded"]:
        if not as_json:
            note(f"For what to do next: muster why {unsuccessful[0]}")
        sys.exit(1)


COMMANDS = [queue, show, why, logs, cancel, retry, wait]
