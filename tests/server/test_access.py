import os
import pwd

import pytest

from muster.driver import Identity
from muster.server.scheduling.clock import Clock
from tests.governance.serving import Calendar
from tests.server.harness import POLICY, World, embedded, soon

pytestmark = pytest.mark.anyio

DAY = 86400
NOBODY = pwd.getpwnam("nobody").pw_uid
DAEMON = pwd.getpwnam("daemon").pw_uid
ACCESS = """
server:
  access:
    administrators: [daemon, "group:platform"]
    viewers: [finance]
    owners: {vision: [olga]}
    members: {speech: [nobody]}
"""


@pytest.fixture
def server_runs_as(monkeypatch):
    return lambda uid: monkeypatch.setattr(os, "geteuid", lambda: uid)


async def whoami(client):
    answer = await client.get("/whoami")
    return answer.json()["role"] if answer.is_success else answer.status_code


async def test_a_token_is_stored_as_a_digest_and_works_after_a_restart(tmp_path):
    async with embedded(tmp_path) as server:
        made = (await server.http.post("/tokens", json={"user": "ann", "teams": ["vision"]})).json()
        assert made["token"] not in (await server.http.get("/tokens")).text
    for file in tmp_path.glob("muster.db*"):
        assert made["token"].encode() not in file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0
    async with embedded(tmp_path) as server:
        assert await whoami(server.client(made["token"])) == "member"


async def test_a_token_expires_and_can_be_revoked(tmp_path):
    clock = Clock()
    async with embedded(tmp_path, clock=clock) as server:
        short = (await server.http.post("/tokens", json={"user": "a", "lifetime": 600})).json()
        long = (await server.http.post("/tokens", json={"user": "b"})).json()
        assert await whoami(server.client(short["token"])) == "viewer"
        clock.not_before(clock() + 601)
        assert "expired" in (await server.client(short["token"]).get("/whoami")).text
        assert await whoami(server.client(long["token"])) == "viewer"
        await server.http.post(f"/tokens/{long['id']}/revoke")
    async with embedded(tmp_path) as server:
        assert "revoked" in (await server.client(long["token"]).get("/whoami")).text


async def test_revoking_admin_replaces_the_file(server, tmp_path):
    await server.http.post("/tokens/admin/revoke")
    assert await whoami(server.http) == 401
    fresh = (tmp_path / "admin.token").read_text().strip()
    assert await whoami(server.client(fresh)) == "administrator"


async def test_admin_token_is_renewed_a_day_before_it_expires(tmp_path):
    clock, file = Calendar(), tmp_path / "admin.token"
    async with embedded(tmp_path, clock=clock):
        first = file.read_text()
    clock.now += 28 * DAY
    async with embedded(tmp_path, clock=clock) as server:
        assert file.read_text() == first
        clock.now += DAY
        await soon(lambda: file.read_text() != first)
        renewed = server.client(second := file.read_text().strip())
        assert [await whoami(server.http), await whoami(renewed)] == ["administrator"] * 2
        clock.now += DAY
        assert "Read the new one from admin.token" in (await server.http.get("/whoami")).text
        assert (await renewed.get("/audit")).json()["entries"][-1]["action"] == "token-renew"
    clock.now += 365 * DAY
    async with embedded(tmp_path, clock=clock) as server:
        assert await whoami(server.client(second)) == 401
        assert await whoami(server.client(file.read_text().strip())) == "administrator"
    assert file.stat().st_mode & 0o777 == 0o600


async def test_a_wrong_token_is_refused_even_on_the_socket(server):
    assert await whoami(server.client("muster_wrong", uid=os.geteuid())) == 401


async def test_accounts_join_every_team_until_the_policy_names_members(tmp_path, server_runs_as):
    server_runs_as(0)
    async with embedded(tmp_path) as server:
        me = (await server.client(uid=NOBODY).get("/whoami")).json()
        assert me == {
            "user": "nobody",
            "role": "member",
            "teams": ["vision", "speech"],
            "owns": [],
            "driver": "local",
        }
    async with embedded(tmp_path, policy=POLICY + ACCESS) as server:
        nobody = server.client(uid=NOBODY)
        assert (await server.try_submit(nobody)).status_code == 403
        job = await server.submit(client=nobody, team="")
        assert (await server.get(f"/jobs/{job}"))["team"] == "speech"
        assert server.engine.launch(job).uid == NOBODY
        assert await whoami(server.client(uid=54321)) == "viewer"


async def test_a_root_server_runs_a_token_holders_job_as_them(tmp_path, server_runs_as):
    server_runs_as(0)
    async with embedded(tmp_path) as server:
        job = await server.submit(client=await server.client_for("nobody", "member", "vision"))
        assert server.engine.launch(job).uid == NOBODY
        stranger = await server.client_for("no-such-account", "member", "vision")
        assert (await server.try_submit(stranger)).status_code == 403
        assert (await server.try_submit(uid=0)).status_code == 400


async def test_an_administrator_cannot_run_a_job_as_someone_else(tmp_path, server_runs_as):
    server_runs_as(0)
    async with embedded(tmp_path, policy=POLICY + ACCESS) as server:
        administrator = server.client(uid=DAEMON)
        made = await administrator.post("/tokens", json={"user": "root", "role": "administrator"})
        as_root = server.client(made.json()["token"])
        assert (await server.try_submit(as_root)).status_code == 403
        again = await as_root.post("/tokens", json={"user": "root", "role": "administrator"})
        assert (await server.try_submit(server.client(again.json()["token"]))).status_code == 403
        roots = await server.submit()
        await administrator.post(f"/jobs/{roots}/cancel")
        await server.get(f"/jobs/{roots}/wait")
        assert (await administrator.post(f"/jobs/{roots}/retry")).status_code == 403


async def test_a_server_that_is_not_root_runs_only_its_own_users_commands(tmp_path, server_runs_as):
    server_runs_as(DAEMON)
    async with embedded(tmp_path) as server:
        member = await server.client_for("nobody", "member", "vision")
        for other in member, server.client(uid=NOBODY), server.client(uid=0):
            refused = await server.try_submit(other)
            assert refused.status_code == 403
            assert "start the server as root" in refused.text
        assert server.engine.launch(await server.submit()).uid == DAEMON


async def test_a_member_may_make_only_a_short_token_with_their_own_rights(tmp_path, server_runs_as):
    server_runs_as(0)
    async with embedded(tmp_path, policy=POLICY + ACCESS) as server:
        nobody = server.client(uid=NOBODY)
        for too_much in (
            {"user": "root"},
            {"role": "administrator"},
            {"role": "owner", "teams": ["speech"]},
            {"teams": ["vision"]},
            {"lifetime": 86401},
        ):
            assert (await nobody.post("/tokens", json=too_much)).status_code == 403
        made = (await nobody.post("/tokens", json={})).json()
        assert (made["user"], made["role"], made["teams"]) == ("nobody", "member", ["speech"])
        await server.client_for("someone-else")
        assert [token["id"] for token in (await nobody.get("/tokens")).json()] == [made["id"]]
        assert (await nobody.post(f"/tokens/{made['id']}/revoke")).json()["revoked"]


async def test_the_clusters_identities_get_their_roles_from_the_policy(tmp_path):
    world = World(keeps_jobs=True)
    world.identities = {
        "a": Identity("pat", groups=("platform",)),
        "b": Identity("olga"),
        "c": Identity("max", teams=("speech",)),
        "d": Identity("finance"),
        "e": Identity("system:serviceaccount:other:default"),
        "f": Identity("group:platform"),
    }
    async with embedded(tmp_path, world, POLICY + ACCESS) as server:
        roles = [await whoami(server.client(token)) for token in "abcdefg"]
        assert roles == ["administrator", "owner", "member", "viewer", 403, 403, 401]
        await whoami(server.client("a"))
        await whoami(server.http)
        assert world.identified == 7  # Answers are cached, and Muster's own tokens stay here.


async def test_requests_past_the_rate_are_refused_for_that_caller_alone(tmp_path):
    policy = POLICY + "server: {limits: {requests_per_second: 0.5}}"
    async with embedded(tmp_path, policy=policy) as server:
        eager = await server.client_for("eager")
        answers = [await eager.get("/whoami") for _ in range(40)]
        assert [answer.status_code for answer in answers[:5]] == [200] * 5
        refused = next(answer for answer in answers if answer.status_code == 429)
        assert refused.headers["retry-after"] and "0.5 a second" in refused.text
        assert await whoami(server.http) == "administrator"


async def test_a_large_request_is_refused_with_or_without_a_declared_length(server):
    async def endless():
        while True:
            yield b" " * 2**20

    assert (await server.try_submit(environment={"A": "x" * 5 * 2**20})).status_code == 413
    assert (await server.http.post("/jobs", content=endless())).status_code == 413


async def test_whoever_owns_a_team_owns_those_under_it(tmp_path, server_runs_as):
    server_runs_as(0)
    policy = "teams: {lab: {owner: nobody}, vision: {parent: lab}, speech: {}}"
    async with embedded(tmp_path, policy=policy) as server:
        for owner in server.client(uid=NOBODY), await server.client_for("olga", "owner", "lab"):
            assert (await owner.get("/whoami")).json()["owns"] == ["lab", "vision"]


async def test_a_damaged_admin_token_is_replaced_and_the_log_says_so(tmp_path, caplog):
    (file := tmp_path / "admin.token").write_bytes(b"muster_" + b"a" * 20 + b"\xff" + b"a" * 22)
    async with embedded(tmp_path) as server:
        assert (await server.http.get("/whoami")).status_code == 200
    assert file.read_bytes().isascii() and "admin.token is damaged" in caplog.text
