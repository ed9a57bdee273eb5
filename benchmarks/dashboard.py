"""The dashboard on a large cluster against a small one: `python benchmarks/dashboard.py`.

A real server holds made-up nodes and jobs, and Chromium opens each page three times. Figures are
median seconds from asking for a page until it is painted, and the longest of them.

With `--job`, it opens the pages of seven waiting jobs on one cluster of 10,000 GPUs, first with 50
jobs waiting and then with 50,000. A page is painted first and may get its `why` later.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from msgspec.structs import replace
from playwright.sync_api import sync_playwright

import dev
from muster.core.api.events import NodeUpdated
from muster.core.api.model import Health
from muster.formats.policy import dump_policy
from muster.simulator.generate import DAY, Dimensions, generate
from tests.conftest import program
from tests.dashboard.stage import sign_in, staged

WATCHED_SECONDS = 20
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


OPEN_JOB = f"""async (job) => {{
  const frame = () => {PAINTED};
  const answered = () => performance.getEntries().some(each => each.name.includes("/why"));
  performance.clearResourceTimings();
  const began = performance.now();
  location.hash = `#/job?id=${{job}}`;
  while (!document.querySelector(".story")) await frame();
  const painted = performance.now() - began;
  while (!answered()) await frame();
  return [painted, performance.now() - began];
}}"""


def fill(stage, scenario, waiting):
    known = set(stage.engine.recorder.live)
    specs = (
        replace(j.spec, submitted=time.time()) for j in scenario.jobs if j.spec.id not in known
    )
    while (more := waiting - stage.call(stage.engine.scheduler.waiting_jobs)) > 0:
        stage.submit(*(last := [next(specs) for _ in range(more)]))
    asyncio.run_coroutine_threadsafe(stage.engine.journal.committed(), stage.loop).result()
    for node in scenario.nodes[7::300]:
        stage.post(NodeUpdated(replace(node, health=Health.DOWN)))
    return last[0].id


def open_page(page, url, proof):
    began = time.perf_counter()
    page.goto(url)
    page.locator(proof).first.wait_for()
    page.evaluate(PAINTED)
    return time.perf_counter() - began


@contextmanager
def cluster(browser, gpus):
    scenario = generate("steady", 0, Dimensions(gpus=gpus, teams=38, period=10 * DAY))
    with (
        tempfile.TemporaryDirectory() as folder,
        staged(Path(folder), dump_policy(scenario.policy), scenario.nodes) as stage,
    ):
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.set_default_timeout(120_000)
        sign_in(page, f"{stage.url}/#/requests", stage.token)
        page.get_by_text("No request is open").wait_for()
        yield scenario, stage, page


def summary(times):
    return {"median": round(statistics.median(times), 3), "longest": round(max(times), 3)}


def measure_job_pages(browser):
    found = {}
    with cluster(browser, 10_000) as (scenario, stage, page):
        for waiting in 50, 50_000:
            fill(stage, scenario, waiting)
            times = []
            for job in stage.api("jobs?state=queued&newest=true&limit=7")["jobs"]:
                open_page(page, f"{stage.url}/#/requests", "text=No request is open")
                time.sleep(1)
                times.append([ms / 1000 for ms in page.evaluate(OPEN_JOB, job["id"])])
            painted, explained = map(summary, zip(*times, strict=True))
            found[f"{waiting:,} waiting"] = {"painted": painted, "with its why": explained}
    short, long = found.values()
    found["ratios"] = {
        moment: {name: round(long[moment][name] / short[moment][name], 2) for name in figures}
        for moment, figures in long.items()
    }
    return found


def measure(browser, gpus, waiting, pictures):
    with cluster(browser, gpus) as (scenario, stage, page):
        job = fill(stage, scenario, waiting)
        proofs = {"queue": "footer", "teams": "canvas", f"job?id={job}": ".story", "": ".node"}
        seconds = {address: [] for address in proofs}
        for turn in range(3):
            for address, proof in proofs.items():
                seconds[address].append(open_page(page, f"{stage.url}/#/{address}", proof))
                if pictures and not turn:
                    page.screenshot(path=pictures / f"{gpus}-{address[:3] or 'map'}.png")
        # The server has nothing else to do, so what it spends with the page closed is set apart.
        spent = []
        for _ in range(2):
            began = stage.call(time.thread_time)
            time.sleep(WATCHED_SECONDS)
            spent.append(stage.call(time.thread_time) - began)
            page.close()
    return {
        **{
            address.partition("?")[0] or "overview": summary(times)
            for address, times in seconds.items()
        },
        "server_cpu_percent_for_an_open_overview": round(
            100 * (spent[0] - spent[1]) / WATCHED_SECONDS, 1
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, help="Save a picture of each page in this folder.")
    parser.add_argument("--job", action="store_true", help="Compare a job's page alone.")
    options = parser.parse_args()
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program(*dev.BROWSERS))
        if options.job:
            figures = measure_job_pages(chromium)
        else:
            figures = {
                f"{gpus:,} GPUs, {5 * gpus:,} waiting": measure(
                    chromium, gpus, 5 * gpus, options.pictures
                )
                for gpus in (1_000, 10_000)
            }
    print(json.dumps(figures, indent=2))
