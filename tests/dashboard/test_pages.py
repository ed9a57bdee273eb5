"""The dashboard in a real browser, against a real server."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from muster.core.api.events import JobCancelled, NodeUpdated
from muster.core.api.model import Health, JobSpec, NodeSpec, PodGroup
from tests.dashboard.stage import sign_in, staged
from tests.server.harness import Process, spec

MARKUP = "<img src=x onerror=alert(1)><b>"
POLICY = f"""\
governance: {{authority: {{trust_operator: true}}}}
topology: [block, rack]
preemption: {{notice: 0s, min_runtime: 0s}}
teams:
  vision: {{guarantee: {{h100: 8}}, ceiling: {{h100: 24}}}}
  speech: {{}}
  "{MARKUP}": {{}}
"""

expect.set_options(timeout=60_000)


def node(number, **changes):
    path = ("b0", f"r{number // 2}")
    return NodeSpec(name=f"n{number}", gpu_class="h100", gpus=8, path=path, **changes)


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium))
        browser.close()


@pytest.fixture
def page(browser):
    """No script may fail, break the page's security policy, or ask anything of another host."""
    page, faults, hosts = browser.new_page(), [], set()
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert (faults, len(hosts)) == ([], 1)


@pytest.fixture
def stage(tmp_path):
    with staged(tmp_path, POLICY, [node(number) for number in range(4)]) as stage:
        yield stage


def tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def fill_of(element):
    return element.evaluate("node => node.style.getPropertyValue('--fill')")


def test_muster_serve_shows_a_real_job_to_someone_with_a_token(page, tmp_path):
    with Process(tmp_path) as server:
        job = server.submit("exit 3", name="train").json()["id"]
        sign_in(page, server.where["url"], "not-a-token")
        expect(page.get_by_role("alert")).to_contain_text("token")
        sign_in(page, f"{server.where['url']}/#/job?id={job}", server.token)
        expect(page.get_by_label("Details")).to_contain_text("Exit status3")
        expect(page.get_by_label("Details")).to_contain_text("/bin/sh -c exit 3")
        tab(page, "Overview")
        expect(page.locator(".node")).to_have_count(1)
    expect(page.get_by_text("The server cannot be reached")).to_be_visible()
    expect(page.locator(".node")).to_have_count(1)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_an_empty_server_says_what_each_page_is_waiting_for(page, tmp_path):
    with staged(tmp_path, "teams: {vision: {}}", []) as stage:
        sign_in(page, stage.url, stage.token)
        says = {
            "Overview": "No node with GPUs yet",
            "Queue": "Nothing is waiting",
            "Teams": "No GPUs yet",
            "Requests": "No request is open",
        }
        for name, text in says.items():
            tab(page, name)
            expect(page.get_by_text(text)).to_be_visible()
            assert not re.search("NaN|undefined|null|false", page.locator("main").inner_text())
        page.goto(f"{stage.url}/#/job?id=7")
        expect(page.get_by_text("There is no job 7")).to_be_visible()


def test_the_map_shows_teams_tiers_scattered_room_reservations_and_failures(page, stage):
    stage.submit(spec("small", gpus=2, time_limit=3600))
    sign_in(page, stage.url, stage.token)
    used = page.get_by_role("button", name="2 of 8 h100 in use")
    assert "--team-2) 0 25%" in fill_of(used)
    page.get_by_role("button", name="Tier").click()
    expect(page.get_by_role("button", name="guaranteed")).to_be_visible()
    assert "--guaranteed) 0 25%" in fill_of(used)
    page.get_by_role("button", name="Free room").click()
    expect(page.get_by_text("free, but scattered")).to_be_visible()
    assert "--scattered) 0 100%" in fill_of(used)
    expect(page.get_by_text("6 GPUs20% of the free ones")).to_be_visible()

    stage.post(NodeUpdated(node(3, health=Health.DOWN)))
    groups = (PodGroup(pods=3, gpus=8),)
    stage.submit(JobSpec(id="large", team="speech", submitted=0, groups=groups, interruptible=True))
    rack = page.get_by_role("group", name="rack r1")
    expect(rack.get_by_role("button", name="n3: 0 of 8 h100 in use, failed")).to_be_visible()
    page.get_by_role("button", name="reserved").first.click()
    expect(page.get_by_text("Reserved for large")).to_be_visible()


def test_free_room_leaves_out_drained_nodes_and_gpus_that_are_held_for_a_job(page, tmp_path):
    with staged(tmp_path, POLICY.replace("notice: 0s", "notice: 1h"), [node(0), node(1)]) as stage:
        stage.api("drain", {"nodes": ["n1"]})
        stage.submit(spec("loan", "speech", 2, interruptible=True))
        stage.submit(spec("owner", gpus=8))
        sign_in(page, f"{stage.url}/#/?colour=room", stage.token)
        held = page.get_by_role("button", name="n0: 2 of 8 h100 in use, reserved")
        drained = page.get_by_role("button", name="n1: 0 of 8 h100 in use, cordoned")
        assert "transparent 0 100%,var(--scattered)" in fill_of(held) and "--whole" not in fill_of(
            drained
        )


def test_the_queue_gives_reasons_and_starts_and_a_job_tells_its_story(page, stage):
    stage.submit(*(spec(f"a/loan-{n}", "speech", 8, interruptible=True) for n in range(4)))
    stage.submit(spec("a/owner", gpus=8, time_limit=3600))
    sign_in(page, f"{stage.url}/#/queue", stage.token)
    row = page.get_by_role("row").filter(has_text="a/loan")
    expect(row).to_contain_text(re.compile(r"speech.*(in \d+[smhd]|any moment).*needs 8 h100"))
    row.get_by_role("link").click()
    story = page.get_by_label("Story")
    expect(story).to_contain_text(re.compile("submit.*start.*notice.*a/owner.*stop.*requeue"))
    stage.post(JobCancelled("a/owner"))
    expect(page.get_by_label("Runs").get_by_role("row")).to_have_count(3)


def test_a_long_queue_is_paged_and_filtered(page, stage):
    stage.submit(*(spec(f"j{n}", "speech", 8) for n in range(3 + 60)))
    sign_in(page, f"{stage.url}/#/queue", stage.token)
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("button", name="Next page").click()
    expect(rows).to_have_count(10)
    page.get_by_role("button", name="Running 3").click()
    expect(rows).to_have_count(3)
    page.get_by_label("Team").select_option("vision")
    expect(page.get_by_text("No running jobs of team vision")).to_be_visible()


def test_markup_in_names_stays_text_on_every_page(page, stage):
    stage.post(NodeUpdated(NodeSpec(name=MARKUP, gpu_class=MARKUP, gpus=64, path=(MARKUP, MARKUP))))
    options = {"name": MARKUP, "user": MARKUP, "classes": (MARKUP,), "labels": {MARKUP: MARKUP}}
    stage.submit(*(spec(f"{MARKUP}{n}", MARKUP, 64, **options) for n in range(2)))
    asked = {"team": MARKUP, "ceiling": {MARKUP: 4}, "reason": MARKUP, "evidence": [MARKUP]}
    stage.api("quota/requests", asked)
    sign_in(page, stage.url, stage.token)
    page.get_by_role("button", name=f"{MARKUP}: 64 of 64").click()
    page.locator(".detail a").first.click()
    for name, proof in {
        "Job": ".story",
        "Queue": "td",
        "Teams": "canvas",
        "Requests": ".request",
        "Overview": ".detail a",
    }.items():
        if name != "Job":
            tab(page, name)
        expect(page).to_have_title(f"{name} · Muster")
        expect(page.locator(proof).first).to_be_visible()
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0


def test_a_request_is_decided_only_by_someone_who_may(page, stage):
    owner = stage.token_for("olga", "owner", "vision")
    for gpus in 16, 32:
        stage.api(
            "quota/requests",
            {"team": "vision", "ceiling": {"h100": gpus}, "reason": "launch"},
            owner,
        )
    for token, says in (
        (owner, "olga's own"),
        (stage.token_for("wall", "viewer"), "does not let you"),
    ):
        sign_in(page, f"{stage.url}/#/requests", token)
        expect(page.get_by_text(says)).to_have_count(2)
        assert page.get_by_role("button", name="Approve").count() == 0
        page.get_by_role("button", name="Sign out").click()
    sign_in(page, f"{stage.url}/#/requests", stage.token)
    first, second = page.get_by_label("Request 1"), page.get_by_label("Request 2")
    first.get_by_role("button", name="Reject").click()  # With no reason, nothing is sent.
    first.get_by_label("Reason").fill("too low")
    second.get_by_role("button", name="Approve").click()
    expect(second).to_have_count(0)
    first.get_by_role("button", name="Reject").click()
    expect(page.get_by_label("Decided lately")).to_contain_text(
        re.compile("rejected.*too low.*active")
    )
    tab(page, "Teams")
    expect(page.get_by_role("region", name="vision")).to_contain_text("Ceiling32")


def test_the_keyboard_reaches_a_job_through_the_map_and_a_refresh_keeps_the_focus(page, stage):
    stage.submit(*(spec(f"j{n}", "speech", 8, interruptible=True) for n in range(4)))
    sign_in(page, stage.url, stage.token)
    expect(page.locator(".node")).to_have_count(4)
    focused = page.locator(":focus")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.locator(".node:focus").count():
            break
    for key in "Right", "Down", "Down", "Down":  # The racks may lie side by side, or stacked.
        page.keyboard.press(f"Arrow{key}")
    expect(focused).to_have_accessible_name(re.compile("^n3:"))
    stage.submit(spec("late", "speech", 8, interruptible=True))
    expect(page.get_by_role("table").get_by_role("link", name="late")).to_be_visible()
    expect(focused).to_have_accessible_name(re.compile("^n3:"))
    for key in "Tab", "Tab", "Enter":  # Past the legend's one team, to the node's job.
        page.keyboard.press(key)
    expect(page.get_by_label("Runs")).to_contain_text("n3")
    page.keyboard.type("/late\n")
    expect(page.get_by_role("heading", name="late")).to_be_visible()


def test_the_theme_follows_the_system_until_one_is_chosen(page, stage):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0]) < 128

    sign_in(page, stage.url, stage.token)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Theme: light")).to_be_visible()
    assert not is_dark()


def test_a_stale_view_is_not_called_live(page, stage):
    sign_in(page, stage.url, stage.token)
    expect(page.locator(".live")).to_have_text("Live")
    stage.server.world.stale_for = lambda: 120
    expect(page.locator(".banners")).to_contain_text("out of touch with the cluster for 2m")
    expect(page.locator(".live")).to_have_text("Not live")
