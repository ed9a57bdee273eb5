"""The Python client. It imports only the standard library, so that commands start quickly."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast
from urllib.parse import quote

from muster.client.answers import ENDED, Edited, Job, Receipt, Step, Why
from muster.client.submission import FOR_A_CLUSTER, edit_body, request_body
from muster.client.transport import NoAnswer, NotConnected, Transport, Unreachable
from muster.errors import CreatedInCluster, InvalidInput, TooManyStreams

T = TypeVar("T")

_RESUBMIT_SECONDS = 10
_RECONNECT_SECONDS = 600
_POLL_SECONDS = 10


class Client:
    """Talks to `server`, or else MUSTER_SERVER, or else the user's own local server.

    Every method raises `MusterError`, with the server's sentence, when a request is refused.
    """

    def __init__(self, server: str | None = None, token: str | None = None) -> None:
        self._transport = Transport(server, token)

    @property
    def address(self) -> str:
        return self._transport.address

    @property
    def warning(self) -> str:
        """Why the latest answer may be out of date, if it may be."""
        return self._transport.warning

    def submit(self, command: Sequence[str], **options: object) -> Receipt:
        """Queue a command. Options are named as the flags of `muster submit` are.

        `directory` and `environment` default to this process's own, less its MUSTER_TOKEN.
        On Kubernetes the job is created with this process's own kubeconfig.
        """
        body = request_body(command, options)
        more = {key: value for key in FOR_A_CLUSTER if (value := options.get(key))}
        if not more and body.get("pods", 1) == 1:
            with contextlib.suppress(CreatedInCluster):
                return self._submit_to_run(body)
        elif not is_cluster(self):
            flag = next(iter(more), "nodes").replace("_", "-")
            raise InvalidInput(f"--{flag} is for Kubernetes, and this server has one machine.")

        from muster.client import cluster

        return cluster.submit(self.request, self.job, body, more)

    def _submit_to_run(self, body: dict[str, Any]) -> Receipt:
        # The key lets the server recognise a repeat, so an answer lost on the way costs nothing.
        body = body | {"key": os.urandom(16).hex()}
        send = functools.partial(self.request, "POST", "/jobs", body)
        try:
            return cast(Receipt, send())
        except NotConnected:
            raise
        except Unreachable:
            pass
        try:
            return cast(Receipt, _persist(send, _RESUBMIT_SECONDS))
        except (NotConnected, NoAnswer) as error:
            raise NoAnswer(
                f"{error} The job may have been submitted: see `muster queue`."
            ) from None

    def preview(self, command: Sequence[str], **options: object) -> Why:
        """Say what would become of a job, without submitting it."""
        body = request_body(command, options) | {"dry_run": True}
        return cast(Why, self.request("POST", "/jobs", body))

    def job(self, job: str) -> Job:
        """Return a job, or an array as one job."""
        return cast(Job, self.request("GET", _path(job)))

    def jobs(
        self,
        *,
        all: bool = False,
        mine: bool = False,
        team: str | None = None,
        user: str | None = None,
        name: str | None = None,
        array: str | None = None,
        state: str | Sequence[str] = (),
        collapse: bool = False,
        estimates: bool = False,
        since: float | None = None,
        until: float | None = None,
    ) -> Iterator[Job]:
        """Yield the jobs that match, oldest first. Those that have ended need `all` or `state`.

        `collapse` gives each array as one job, and `estimates` adds expected start times.
        `since` and `until` are Unix times of submission, and in `name`, `*` stands for any text.
        """
        query = {"all": all or bool(state), "mine": mine, "team": team, "user": user, "name": name}
        query |= {"array": array, "collapse": collapse, "estimates": estimates}
        cursor = None
        while True:
            more = {"since": since, "until": until, "state": state, "after": cursor}
            page = self.request("GET", "/jobs", query={**query, **more})
            yield from page["jobs"]
            if not (cursor := page["next"]):
                return

    def why(self, job: str) -> Why:
        """Say why a job waits, runs or has ended, and when it should start."""
        return cast(Why, self.request("GET", _path(job, "/why")))

    def story(self, job: str) -> list[Step]:
        """Return all that has happened to a job, oldest first."""
        return cast(list[Step], self.request("GET", _path(job, "/story"))["story"])

    def logs(self, job: str, *, follow: bool = False, offset: int = 0) -> Iterator[bytes]:
        """Yield a job's output, less its first `offset` bytes.

        With `follow`, go on until the job ends, through restarts of the server.
        """
        while True:
            try:
                query = {"follow": follow, "offset": offset}
                for chunk in self._transport.stream(_path(job, "/logs"), query):
                    offset += len(chunk)
                    yield chunk
                if not follow:
                    return
                # A server that shuts down ends the stream too, so ask, and then read the rest.
                follow = self.job(job)["state"] not in ENDED
            except Unreachable:
                if not follow:
                    raise
                _persist(lambda: self.job(job), _RECONNECT_SECONDS)
            if follow:
                time.sleep(0.2)

    def wait(self, job: str, timeout: float | None = None) -> Job:
        """Return a job or array once it has ended, or as it then is after `timeout` seconds."""
        end = time.monotonic() + (float("inf") if timeout is None else timeout)

        def ask() -> Job:
            seconds = max(min(end - time.monotonic(), 30), 0)
            try:
                path = _path(job, "/wait")
                return cast(Job, self.request("GET", path, query={"timeout": seconds}))
            except TooManyStreams:
                time.sleep(min(seconds, _POLL_SECONDS))
                return self.job(job)

        while True:
            answer = _persist(ask, min(_RECONNECT_SECONDS, end - time.monotonic()))
            if answer["state"] in ENDED or time.monotonic() >= end:
                return answer

    def cancel(self, job: str) -> int:
        """Cancel a job or a whole array, and return how many jobs that was."""
        return int(self.request("POST", _path(job, "/cancel"))["cancelled"])

    def retry(self, job: str) -> Receipt:
        """Submit a job, or an array's failed and cancelled jobs, again, under a new id."""
        return cast(Receipt, self.request("POST", _path(job, "/retry")))

    def edit(self, job: str, **changes: object) -> Edited:
        """Change a job or array. Keywords are named as the flags of `muster edit` are."""
        return cast(Edited, self.request("POST", _path(job, "/edit"), edit_body(changes)))

    def hold(self, job: str) -> int:
        """Keep a waiting job or array from starting, and return how many jobs that was."""
        return int(self.request("POST", _path(job, "/hold"))["jobs"])

    def unhold(self, job: str) -> int:
        """Let a held job or array into the queue, and return how many jobs that was."""
        return int(self.request("POST", _path(job, "/unhold"))["jobs"])

    def requeue(self, job: str, *, hold: bool = False) -> int:
        """Stop a running job or array and queue it again, and return how many jobs that was."""
        return int(self.request("POST", _path(job, "/requeue"), {"hold": hold})["jobs"])

    def signal(self, job: str, name: str) -> None:
        """Send a signal, such as USR1, to a running job's process group."""
        self.request("POST", _path(job, "/signal"), {"signal": name})

    def request(
        self, method: str, path: str, body: object = None, query: Mapping[str, Any] | None = None
    ) -> Any:
        """Call any route under `/api/v1`, and return its JSON."""
        return self._transport.request(method, path, body, query or {})


def is_cluster(client: Client) -> bool:
    """Whether its server runs jobs on Kubernetes. An older server says so only in its status."""
    driver = client.request("GET", "/whoami").get("driver")
    return bool((driver or client.request("GET", "/status")["driver"]) == "kubernetes")


def _path(job: str, rest: str = "") -> str:
    if not job:
        raise InvalidInput("The job's id is empty.")
    return f"/jobs/{quote(str(job), safe='', errors='backslashreplace')}{rest}"


def _persist(call: Callable[[], T], seconds: float) -> T:
    """Repeat a call that is safe to repeat, while the server is away."""
    end = time.monotonic() + seconds
    while True:
        try:
            return call()
        except Unreachable:
            if time.monotonic() >= end:
                raise
            time.sleep(0.25)
