"""Rules 2 and 8: who may change quota, how that meets the policy file, and the record of it."""

import os
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from muster.peers import peer_login
from tests.governance.serving import Calendar, rewrite
from tests.server.harness import World, embedded, soon

pytestmark = pytest.mark.anyio

DAY = 86400
POLICY = """\
preemption: {notice: 0s, min_runtime: 0s}
governance:
  authority: {trust_operator: true}  # All but the accounts have tokens from the operator.
  limits: [{name: per-user, per: user, ceiling: {h100: 8}}]
teams:
  org: {guarantee: {h100: 4}, owner: olga, review_by: 2200-01-01}
  vision: {parent: org, guarantee: {h100: 2}, owner: vera, review_by: 2200-01-01}
  speech: {owner: sam}
"""
UIDS = {"70001": 70001, "70002": 70002}  # Accounts with no name, which go by their numbers.
ACCOUNTS = POLICY + "server: {access: {administrators: ['70001', '70002']}}\n"
GROUNDS = {"reason": "because"}
PEOPLE = {
    "viewer": ("viewer",),
    "member": ("member", "vision"),
    "sam": ("owner", "speech"),
    "vera": ("owner", "vision"),
    "olga": ("owner", "org"),
    "ada": ("administrator",),
    "abe": ("administrator",),
}


class Office:
    def __init__(self, server, clock, people):
        self.server, self.clock, self.people = server, clock, people

    async def post(self, who, path="", **body):
        body = {"reason": "launch"} | body
        return await self.people[who].post(f"/quota/requests{path}", json=body)

    async def ask(self, who="vera", team="vision", **body):
        answer = await self.post(who, team=team, **body)
        assert answer.status_code == 201, answer.text
        return answer.json()["id"]

    async def act(self, who, action, number, **body):
        answer = await self.post(who, f"/{number}/{action}", **body)
        return answer.json()["state"] if answer.is_success else answer.status_code

    async def granted(self, **body):
        number = await self.ask(**body)
        assert await self.act("ada", "approve", number) in ("active", "scheduled")
        return number

    async def state(self, number):
        return (await self.server.get(f"/quota/requests/{number}"))["state"]

    async def trail(self, who=None, **query):
        client = self.people[who] if who else self.server.http
        return (await client.get("/audit", params=query)).json()["entries"]

    async def issue(self, issuer, user):
        made = await self.people[issuer].post(
            "/tokens", json={"user": user, "role": "administrator"}
        )
        self.people[user] = self.server.client(made.json()["token"])

    def guarantee(self, team="vision"):
        return self.server.engine.policy.teams[team].guarantee.get("h100", 0)


@asynccontextmanager
async def opened(folder, policy=POLICY, clock=None, world=None, **more):
    clock = clock or Calendar()
    async with embedded(folder, world or World(gpus=16), policy, clock=clock, **more) as server:
        people = {name: await server.client_for(name, *grant) for name, grant in PEOPLE.items()}
        yield Office(server, clock, people)


@pytest.fixture
async def office(tmp_path):
    async with opened(tmp_path) as office:
        yield office


async def test_an_approved_guarantee_recalls_gpus_and_its_expiry_stops_nothing(office):
    server = office.server
    rewrite(server, "h100: 8", "h100: 16")
    borrower = await server.submit(team="speech", gpus=12, options={"interruptible": "true"})
    rewrite(server, "h100: 16", "h100: 32")
    job = await server.submit(gpus=8, options={"interruptible": "true", "priority": "low"})
    number = await office.ask(guarantee={"h100": 8}, expires=office.clock.now + DAY)
    assert await server.state_of(job) == "queued"
    assert await office.act("ada", "approve", number) == "active"
    await soon(lambda: job in server.world.started)
    assert await server.state_of(borrower) == "queued"
    await server.http.post(f"/jobs/{borrower}/cancel")
    office.clock.now += DAY
    await soon(lambda: office.guarantee() == 2)
    assert (await office.state(number), await server.state_of(job)) == ("expired", "running")


async def test_a_change_waits_for_its_effective_date(office):
    number = await office.granted(guarantee={"h100": 8}, effective=office.clock.now + DAY)
    assert (await office.state(number), office.guarantee()) == ("scheduled", 2)
    office.clock.now += DAY
    await soon(lambda: office.guarantee() == 8)


async def test_an_open_request_shows_what_it_would_replace_now(office):
    await office.ask(guarantee={"h100": 4})
    rewrite(office.server, "h100: 2}", "h100: 6}")
    [change] = await office.server.get("/quota/requests")
    assert change["summary"] == "guarantee of h100 6 -> 4"


async def test_each_power_is_for_the_roles_that_the_policy_names(office):
    async def allowed(action, prepare):
        people = []
        for who in list(PEOPLE)[:-1]:
            number = await office.ask("abe", ceiling={"h100": 9})
            for step in prepare:
                await office.server.http.post(f"/quota/requests/{number}/{step}", json=GROUNDS)
            answer = await office.act(who, action, number)
            assert answer == 403 or isinstance(answer, str)
            people += [who] * (answer != 403)
        return people

    async def may_file(**body):
        answers = {who: await office.post(who, team="vision", **body) for who in PEOPLE}
        return [who for who, answer in answers.items() if answer.status_code != 403]

    assert await may_file(ceiling={"h100": 9}) == ["vera", "olga", "ada", "abe"]
    assert await may_file(delegate={"h100": 1}) == ["olga", "ada", "abe"]
    assert await allowed("approve", []) == await allowed("reject", []) == ["ada"]
    assert await allowed("revoke", ["approve"]) == ["ada"]
    assert await allowed("appeal", ["reject"]) == ["vera", "olga", "ada"]
    powers = "request: ['role:member'], approve: ['role:parent-owner', viewer]"
    rewrite(office.server, "trust_operator", f"{powers}, trust_operator")
    assert await may_file(ceiling={"h100": 9}) == ["member", "vera", "olga"]
    number = await office.ask("member", ceiling={"h100": 10})
    answers = [
        await office.act(who, "approve", number) for who in ("ada", "vera", "olga", "viewer")
    ]
    assert answers == [403, 403, "active", "active"]


async def test_nobody_approves_their_own_request_even_one_filed_in_their_name(office):
    own = await office.ask("ada", guarantee={"h100": 3})
    fronted = await office.ask(guarantee={"h100": 3}, owner="ada")
    assert [await office.act("ada", "approve", n) for n in (own, fronted)] == [403, 403]
    assert await office.act("abe", "approve", own) == "active"


async def test_a_token_in_another_name_does_not_let_its_issuer_approve_their_own_request(office):
    for issuer, user in ("ada", "puppet"), ("ada", "twin"), ("puppet", "remote"):
        await office.issue(issuer, user)
    for asker, approver in ("ada", "remote"), ("remote", "ada"), ("twin", "puppet"):
        number = await office.ask(asker, ceiling={"h100": 9})
        refusal = await office.post(approver, f"/{number}/approve")
        assert refusal.status_code == 403 and "may be ada's own" in refusal.text
        assert await office.act("abe", "approve", number) == "active"
    operator = (await office.server.get("/whoami"))["user"]
    [asked] = await office.trail(user="remote")
    assert asked["issuers"] == [operator, "ada", "puppet"]

    number = await office.ask(ceiling={"h100": 9})
    await office.act("ada", "reject", number), await office.act("vera", "appeal", number)
    assert await office.act("remote", "reject", number) == 403


async def test_the_operator_and_their_tokens_decide_colleagues_requests_but_not_theirs(office):
    office.people["operator"] = office.server.http
    for approver in "ada", "operator":
        number = await office.ask("vera", ceiling={"h100": 9})
        assert await office.act(approver, "approve", number) == "active"
    own = await office.ask("operator", ceiling={"h100": 10})
    assert await office.act("ada", "approve", own) == 403


async def test_by_default_admin_token_alone_cannot_both_ask_and_approve(tmp_path):
    async with opened(tmp_path, ACCOUNTS.replace("trust_operator: true", "")) as office:
        office.people |= {name: office.server.client(uid=uid) for name, uid in UIDS.items()}
        office.people["operator"] = office.server.http
        await office.issue("ada", "puppet")
        for approver in "operator", "ada", "puppet":
            number = await office.ask("vera", ceiling={"h100": 9})
            refusal = await office.post(approver, f"/{number}/approve")
            assert refusal.status_code == 403 and "trust_operator to true" in refusal.text
            assert await office.state(number) == "pending"
            assert await office.act(approver, "reject", number) == "rejected"
        for asker, approver in ("vera", "70002"), ("70001", "ada"), ("70001", "operator"):
            number = await office.ask(asker, ceiling={"h100": 9})
            assert await office.act(approver, "approve", number) == "active"


async def test_an_approval_that_rests_on_the_operators_word_is_marked(tmp_path):
    async with opened(tmp_path, ACCOUNTS) as office:
        office.people |= {name: office.server.client(uid=uid) for name, uid in UIDS.items()}
        for asker, approver in ("vera", "ada"), ("vera", "70002"), ("70001", "ada"):
            await office.act(approver, "approve", await office.ask(asker, ceiling={"h100": 9}))
        trail = await office.trail(action="quota-approve")
        assert [entry["details"].get("on_trust") for entry in trail] == [True, None, None]


async def test_nobody_asks_as_themselves_and_decides_as_the_operator_or_the_other_way(tmp_path):
    async with opened(tmp_path, ACCOUNTS) as office:
        server, token = office.server, (tmp_path / "admin.token").read_text().strip()
        office.people |= {name: server.client(uid=uid) for name, uid in UIDS.items()}
        office.people["with the token"] = server.client(token, uid=70001)
        office.people["with sudo"] = server.client(uid=os.geteuid(), login=70001)
        for operator in "with the token", "with sudo":
            for asker, approver in ("70001", operator), (operator, "70001"):
                number = await office.ask(asker, ceiling={"h100": 9})
                refusal = await office.post(approver, f"/{number}/approve")
                assert refusal.status_code == 403 and "may be 70001's own" in refusal.text
                assert await office.act("70002", "approve", number) == "active"
            for colleague in "vera", "70002":
                number = await office.ask(colleague, ceiling={"h100": 9})
                assert await office.act(operator, "approve", number) == "active"


async def test_root_and_the_servers_own_account_are_one_person(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 70009)
    async with opened(tmp_path) as office:
        office.people |= {"root": office.server.client(uid=0), "server": office.server.http}
        for asker, approver in ("root", "server"), ("server", "root"), ("root", "ada"):
            number = await office.ask(asker, ceiling={"h100": 9})
            assert await office.act(approver, "approve", number) == 403


async def test_where_the_operator_is_not_trusted_no_name_from_them_asks_or_decides(tmp_path):
    policy = ACCOUNTS.replace("trust_operator: true", "trust_operator: no")
    async with opened(tmp_path, policy) as office:
        office.people |= {name: office.server.client(uid=uid) for name, uid in UIDS.items()}
        office.people["operator"] = office.server.http
        await office.issue("70002", "deputy")
        allowed = []
        for asker in "vera", "operator", "70001":
            for approver in "ada", "operator", "70002", "deputy":
                number = await office.ask(asker, ceiling={"h100": 9})
                allowed += [(asker, approver)] * (
                    await office.act(approver, "approve", number) != 403
                )
        assert allowed == [("70001", "70002"), ("70001", "deputy")]


def test_the_login_behind_a_socket_is_the_kernels_or_else_the_account():
    login = Path("/proc/self/loginuid")
    known = int(login.read_text()) if login.exists() else 2**32 - 1
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert peer_login(ours) == (os.geteuid() if known == 2**32 - 1 else known)


async def test_a_rejection_has_one_appeal_which_its_author_cannot_turn_down(office):
    number = await office.ask(guarantee={"h100": 3}, evidence=["https://wiki.test/plan"])
    steps = [
        ("ada", "reject", "rejected"),
        ("abe", "approve", 409),
        ("vera", "appeal", "appealed"),
        ("ada", "reject", 403),
        ("abe", "reject", "rejected"),
        ("vera", "appeal", 409),
    ]
    for who, action, outcome in steps:
        assert await office.act(who, action, number) == outcome
    trail = await office.trail(action="quota")
    assert [(entry["user"], entry["action"]) for entry in trail] == [
        ("vera", "quota-request"),
        ("ada", "quota-reject"),
        ("vera", "quota-appeal"),
        ("abe", "quota-reject"),
    ]
    assert trail[0]["details"]["evidence"] == ["https://wiki.test/plan"]


async def test_a_team_may_give_back_a_gain_but_not_undo_a_cut(office):
    gain, cut = (
        await office.granted(guarantee={"h100": 5}),
        await office.granted(ceiling={"h100": 5}),
    )
    assert await office.act("vera", "revoke", gain) == "withdrawn" and office.guarantee() == 2
    assert await office.act("vera", "revoke", cut) == 403
    assert await office.act("abe", "revoke", cut) == "revoked"


async def test_no_approval_promises_more_than_the_cluster_has_at_any_time(office):
    now = office.clock.now
    await office.granted(guarantee={"h100": 10}, effective=now + DAY, expires=now + 2 * DAY)
    overlapping = await office.ask("sam", "speech", guarantee={"h100": 8})
    refusal = await office.post("ada", f"/{overlapping}/approve")
    assert "would add up to 22, but the cluster has 16" in refusal.json()["error"]
    assert await office.state(overlapping) == "pending"
    await office.granted(who="sam", team="speech", guarantee={"h100": 8}, expires=now + DAY)


async def test_a_parent_delegates_no_more_than_it_has_and_can_take_it_back(office):
    number = await office.ask("olga", delegate={"h100": 3})
    assert (office.guarantee("org"), office.guarantee()) == (1, 5)
    assert (await office.post("olga", team="vision", delegate={"h100": 2})).status_code == 409
    assert await office.act("olga", "revoke", number) == "revoked"
    assert (office.guarantee("org"), office.guarantee()) == (4, 2)


async def test_an_approved_exception_lets_a_job_past_the_limit(office):
    user = (await office.server.get("/whoami"))["user"]
    options = {"gpus": 10, "options": {"interruptible": "true"}}
    assert (await office.server.try_submit(**options)).status_code == 409
    await office.granted(exception="per-user", users=[user])
    assert await office.server.state_of(await office.server.submit(**options)) != "queued"
    rewrite(office.server, "name: per-user", "name: renamed")
    assert await office.state(1) == "superseded"


async def test_the_file_wins_each_key_that_it_changes_and_a_revert_brings_nothing_back(office):
    number = await office.granted(guarantee={"h100": 6}, ceiling={"h100": 12})
    rewrite(office.server, "owner: sam", "owner: sue")
    assert office.guarantee() == 6
    rewrite(office.server, "h100: 2}", "h100: 3}")
    assert office.guarantee() == 3
    assert office.server.engine.policy.teams["vision"].ceiling == {"h100": 12}
    rewrite(office.server, "h100: 3}", "h100: 2}, ceiling: {h100: 12}")
    assert (office.guarantee(), await office.state(number)) == (2, "superseded")


@pytest.mark.parametrize("on", ["sqlite", "postgresql"])
async def test_changes_outlive_the_server_and_expire_while_it_is_away(tmp_path, on, request):
    more = {"clock": Calendar()}
    more["database"] = request.getfixturevalue("postgres_url") if on == "postgresql" else None
    async with opened(tmp_path, **more) as office:
        await office.granted(guarantee={"h100": 5})
        await office.granted(guarantee={"h100": 9}, expires=office.clock.now + DAY)
        assert office.guarantee() == 9
    office.clock.now += 2 * DAY
    async with opened(tmp_path, **more) as office:
        assert (office.guarantee(), await office.state(2)) == (5, "expired")
        assert await office.ask(ceiling={"h100": 7}) == 3
        assert (await office.trail(action="quota-e"))[0]["subject"] == "2"


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ({}, "Ask for one of these"),
        ({"team": "visoin", "ceiling": {"h100": 9}}, "Did you mean 'vision'"),
        ({"guarantee": {"h10": 9}}, "Did you mean 'h100'"),
        ({"guarantee": {"h100": -1}}, "guarantee.h100"),
        ({"guarantee": {"h100": 9}, "ceiling": {"h100": 8}}, "above its ceiling of 8"),
        ({"guarantee": {"h100": 3}, "expires": 1}, "would expire before"),
        ({"guarantee": {"h100": 3}, "reason": ""}, "reason"),
        ({"exception": "nothing"}, "per-user"),
        ({"team": "speech", "delegate": {"h100": 1}}, "has no parent"),
    ],
)
async def test_a_request_that_makes_no_sense_is_refused_and_not_recorded(office, body, says):
    assert says in (await office.post("ada", **{"team": "vision"} | body)).json()["error"]
    assert await office.server.get("/quota/requests", all=True) == []


class Namespaced(World):
    async def namespaces(self):
        return {"vision": 0, "kube-system": 0, "stray": 8}


async def test_the_review_lists_what_is_overdue_or_has_nobody_to_answer_for_it(tmp_path):
    exception = "{limit: per-user, reason: launch, owner: eve, review_by: 2020-01-01}"
    policy = POLICY.replace("{owner: sam}", f"{{ceiling: {{h100: 4}}, exceptions: [{exception}]}}")
    async with opened(tmp_path, policy, world=Namespaced(gpus=16)) as office:

        async def findings():
            listed = await office.server.get("/quota/review")
            return [
                (found["kind"], found["team"], found["owner"])
                for found in listed
                if found["kind"] != "capacity"
            ]

        standing = await findings()
        assert standing == [
            ("no-owner", "speech", ""),
            ("no-review-date", "speech", ""),
            ("overdue", "speech", "eve"),
            ("no-team", "", ""),
            ("no-namespace", "speech", ""),
        ]
        number = await office.ask(guarantee={"h100": 3})
        await office.act("ada", "approve", number, review_by=office.clock.now + DAY)
        office.clock.now += 2 * DAY
        assert set(await findings()) - set(standing) == {("overdue", "vision", "vera")}
        assert await office.act("vera", "approve", number) == 403
        assert await office.act("abe", "approve", number) == "active"
        assert await findings() == standing


async def test_the_audit_trail_has_policy_changes_and_interventions_for_those_concerned(office):
    server = office.server
    await server.http.post(f"/jobs/{await server.submit()}/cancel")
    await server.http.post("/pause", json={"team": "speech", "reason": "incident"})
    rewrite(server, "h100: 4", "h100: 5")
    *_, cancel, pause, policy = await office.trail()
    assert (cancel["action"], pause["details"]["reason"]) == ("cancel", "incident")
    assert policy["details"]["changes"] == [{"key": "teams.org.guarantee.h100", "old": 4, "new": 5}]
    assert await server.get("/audit", after=cancel["id"], limit=1) == {
        "entries": [pause],
        "next": pause["id"],
    }
    assert await office.trail("olga") == [cancel]
    assert await office.trail("sam", team="vision") == []
