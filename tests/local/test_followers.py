"""A crowd of clients that follow logs or wait for jobs."""

import contextlib
import http.client
import json
import resource
import socket

import pytest

from muster.errors import TooManyStreams
from tests.local.harness import QUICK, hold, until


def ask(lab, path, token=""):
    """Send a request on a connection of its own, whose answer is read later or never."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(lab.folder / "socket"))
    identity = f"Authorization: Bearer {token}\r\n" * bool(token)
    connection.sendall(f"GET /api/v1{path} HTTP/1.1\r\nHost: muster\r\n{identity}\r\n".encode())
    return connection


def refusal(connection):
    """The sentence of a refusal, or None for a stream that has begun."""
    with http.client.HTTPResponse(connection) as answer:
        answer.begin()
        if answer.status == 200:
            return None
        assert answer.status == 429
        return json.loads(answer.read())["error"]


def token_of(lab, user):
    asked = {"user": user, "role": "member", "teams": ["default"]}
    return lab.client.request("POST", "/tokens", asked)["token"]


def can_read(lab, job):
    with contextlib.suppress(TooManyStreams):
        return lab.log(job)


def test_streams_are_limited_for_each_user_and_in_all_and_end_with_their_clients(make_lab):
    lab = make_lab(policy=QUICK + "server: {limits: {streams: 3, streams_per_user: 2}}")
    lab.logged(job := lab.submit(f"echo up; {hold('go')}"))
    follow, other = f"/jobs/{job}/logs?follow=true", token_of(lab, "other")
    with ask(lab, follow) as first, ask(lab, f"{follow}&offset=3") as silent:
        assert refusal(first) is refusal(silent) is None
        assert "server.limits.streams_per_user" in lab.muster("logs", "-f", job, status=1).stderr
        with pytest.raises(TooManyStreams):
            lab.client.request("GET", f"/jobs/{job}/wait")
        assert lab.client.wait(job, 0.1)["state"] == "running"
        with ask(lab, follow, other) as third:
            assert refusal(third) is None
            with ask(lab, follow, other) as fourth:
                assert "server.limits.streams in" in refusal(fourth)
    with ask(lab, f"{follow}&offset=3"):
        pass  # It hangs up before its answer has begun.
    held = []

    def follows():
        held.append(stream := lab.client.logs(job, follow=True))
        with contextlib.suppress(TooManyStreams):
            return next(stream)

    assert until(follows) == until(follows) == b"up\n" and "Traceback" not in lab.said()


def test_followers_leave_descriptors_for_jobs_and_the_database(make_lab):
    lab = make_lab()
    lab.logged(job := lab.submit(f"echo up; {hold('go')}"))
    resource.prlimit(lab.server.pid, resource.RLIMIT_NOFILE, (160, 160))
    with contextlib.ExitStack() as followers:
        refusals = []
        for token in [token_of(lab, user) for user in "abcd"]:
            for _ in range(50):
                connection = ask(lab, f"/jobs/{job}/logs?follow=true", token)
                refusals.append(refusal(followers.enter_context(connection)))
                if refusals[-1]:
                    connection.close()
        assert refusals.count(None) == 40 and "limit of 160 open files" in refusals[-1]
        another = lab.submit("true")
        until(lambda: lab.state(another) == "succeeded")
    assert until(lambda: can_read(lab, job)) == "up\n" and "Traceback" not in lab.said()


def test_the_server_raises_its_limit_on_open_files_and_jobs_keep_the_lower_one(make_lab):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (999, hard))
    try:
        lab = make_lab()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(lab.server.pid, resource.RLIMIT_NOFILE)[0] == min(hard, 65536)
    assert lab.logged(lab.submit("ulimit -n")) == "999\n"
