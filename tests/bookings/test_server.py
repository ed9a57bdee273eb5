"""Limits, approval, audit, restarts and export, on a server whose clock the test moves."""

import pytest

from muster import load_scenario, simulate
from muster.formats.history import from_history
from muster.formats.scenario_writer import write_scenario
from tests.governance.serving import Calendar
from tests.governance.test_requests import DAY, opened
from tests.server.harness import soon

pytestmark = pytest.mark.anyio

HOUR = 3600
POLICY = """\
preemption: {notice: 0s, min_runtime: 0s}
governance:
  authority: {trust_operator: true}
  bookings: {gpus: {h100: 8}, length: 1d, ahead: 7d}
teams: {org: {}, vision: {}, speech: {}}
"""


@pytest.fixture
async def office(tmp_path):
    async with opened(tmp_path, POLICY) as office:
        yield office


async def ask(office, who="member", gpus=8, start=DAY, path="", **more):
    body = {"gpus": gpus, "start": office.clock.now + start, "duration": 4 * HOUR} | more
    return await office.people[who].post(f"/bookings{path}", json=body)


async def book(office, *args, **more):
    answer = await ask(office, *args, **more)
    assert answer.status_code == 201, answer.text
    return answer.json()


async def states(office):
    return [each["state"] for each in await office.server.get("/bookings", all=True)]


async def test_within_the_limits_it_is_booked_and_beyond_them_it_needs_approval(office):
    assert (await book(office, gpus=6))["state"] == "booked"
    beyond = [
        await book(office, gpus=3, start=2 * DAY),
        await book(office, gpus=1, duration=2 * DAY),
        await book(office, gpus=1, start=8 * DAY),
    ]
    for booking, key in zip(beyond, ("gpus", "length", "ahead"), strict=True):
        assert booking["state"] == "pending" and f"bookings.{key}" in booking["approval"]
    refused = await office.server.try_submit(options={"booking": "2"})
    assert "no accepted booking 2" in refused.text
    assert await office.act("member", "approve", 2) == 403
    assert await office.act("ada", "approve", 2) == "scheduled"
    assert await office.act("ada", "reject", 3) == "rejected"
    await office.server.submit(options={"booking": "2"})
    status = await office.server.get("/status")
    assert [(b["id"], b["waiting_jobs"]) for b in status["bookings"]] == [(1, 0), (2, 1), (4, 0)]
    trail = [(entry["user"], entry["action"]) for entry in await office.trail(action="booking")]
    assert trail[:2] == [("member", "booking-book"), ("member", "booking-request")]
    assert trail[-2:] == [("ada", "booking-approve"), ("ada", "booking-reject")]


async def test_what_could_not_be_kept_is_neither_taken_nor_approved(office):
    pending = await book(office, gpus=12)
    await book(office, "sam")
    refusal = await office.post("ada", f"/{pending['id']}/approve")
    assert refusal.status_code == 409 and "needed for booking 2" in refusal.text
    offer = (await ask(office, gpus=12, start=DAY + HOUR, path="/offer")).json()
    assert (offer["keepable"], offer["most"]) == (False, 8)
    assert offer["nearest"] == office.clock.now + DAY + 4 * HOUR
    assert (await ask(office, gpus=12, start=DAY + HOUR)).json()["error"] == offer["refusal"]
    guarantee = await office.ask(guarantee={"h100": 9})
    assert "promised to booking 2" in (await office.post("ada", f"/{guarantee}/approve")).text
    await office.granted(guarantee={"h100": 9}, expires=office.clock.now + DAY)


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ({"start": -HOUR}, "has passed"),
        ({"gpus": 0}, "gpus"),
        ({"gpus": 17}, "the cluster has 16"),
        ({"duration": 0}, "duration"),
        ({"gpu_class": "h10"}, "Did you mean 'h100'"),
        ({"team": "visoin"}, "Did you mean 'vision'"),
        ({"team": "speech"}, "governance.authority.book"),
        ({"who": "ada"}, "Name the team with --team"),
    ],
)
async def test_a_booking_that_makes_no_sense_is_refused_and_not_recorded(office, body, says):
    assert says in (await ask(office, **body)).json()["error"]
    assert await states(office) == []


async def test_its_maker_its_teams_owners_and_administrators_may_cancel_it(office):
    office.people["colleague"] = await office.server.client_for("colleague", "member", "vision")
    allowed = []
    for who, client in office.people.items():
        path = f"/bookings/{(await book(office, gpus=1))['id']}/cancel"
        allowed += [who] * (await client.post(path, json={})).is_success
    assert allowed == ["member", "vera", "ada", "abe"]
    again = await office.server.http.post("/bookings/2/cancel", json={})
    assert "withdrawn already" in again.text


async def test_bookings_outlive_the_server_and_only_one_that_nobody_came_for_is_released(tmp_path):
    clock = Calendar()
    async with opened(tmp_path, POLICY, clock) as office:
        await book(office), await book(office, "sam")
        job = await office.server.submit(gpus=8, options={"booking": "1"})
        other = await office.server.submit(team="org")
    async with opened(tmp_path, POLICY, clock) as office:
        server = office.server
        assert (await server.get(f"/jobs/{other}/why"))["reason"]["code"] == "kept-for-booking"
        clock.now += DAY
        await server.world.finish(job)
        await soon(lambda: server.service.quota_requests.get(1).booking.attended)
    async with opened(tmp_path, POLICY, clock) as office:
        assert await states(office) == ["open", "open"]
        clock.now += HOUR
        await soon(lambda: other in office.server.world.started)
        assert await states(office) == ["open", "released"]
        assert (await office.trail(action="booking-release"))[0]["subject"] == "2"
        clock.now += DAY
        assert await states(office) == ["expired", "released"]


async def test_an_approved_guarantee_is_kept_free_of_long_jobs_until_it_starts(office):
    server = office.server
    number = await office.granted(guarantee={"h100": 12}, effective=office.clock.now + DAY)
    long = await server.submit(team="speech", gpus=8)
    short = await server.submit(team="speech", gpus=8, options={"time_limit": "1h"})
    await soon(lambda: short in server.world.started)
    assert (await server.get(f"/jobs/{long}/why"))["reason"]["code"] == "kept-for-guarantee"
    await office.act("ada", "revoke", number)
    await soon(lambda: long in server.world.started)


async def test_an_export_replays_its_bookings(office, tmp_path):
    server, began = office.server, office.clock.now
    await server.submit(team="speech", gpus=16, options={"interruptible": "true"})
    await book(office, start=HOUR), await book(office, "sam", start=2 * HOUR)
    await server.http.post("/bookings/2/cancel", json={})
    job = await server.submit(gpus=8, options={"booking": "1"})
    office.clock.now += HOUR
    await soon(lambda: job in server.world.started)
    office.clock.now += HOUR
    await server.world.finish(job)
    await server.engine.journal.committed()
    assert (await server.get("/report", since=began))["total"]["recalls"] == 1
    write_scenario(from_history(await server.get("/export"), began)[0], tmp_path / "past")
    [kept] = simulate(load_scenario(tmp_path / "past"))["bookings"]
    assert (kept["outcome"], kept["first_wait_seconds"], kept["used_percent"]) == (
        "accepted",
        0,
        25,
    )


async def test_a_booking_for_now_is_replayed_as_one(office):
    server, began = office.server, office.clock.now
    job = await server.submit(team="speech", gpus=16, options={"interruptible": "true"})
    await soon(lambda: job in server.world.started)
    office.clock.now += 60
    await book(office, start=0)
    office.clock.now += 60
    history = await server.get("/export")
    history["policy"]["preemption"] = {"notice": "5m"}
    history["bookings"][0]["accepted"] -= 0.002  # As on a clock that runs.
    [replayed] = simulate(from_history(history, began)[0])["bookings"]
    assert replayed["outcome"] != "refused"
