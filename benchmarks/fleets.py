"""What size and policy cost in CPU time: `python benchmarks/fleets.py FOLDER CASE...`.

Each case is made from the first two days of a scenario, with durations doubled so that the cluster
fills. It is played to its end, and its CPU time for each job is compared with that of `plain`.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

from msgspec.structs import replace

from muster.core.api.policy.site import CircuitCap, PowerRules
from muster.core.api.policy.teams import Team
from muster.formats.scenario import Scenario, load_scenario
from muster.simulator.run import run

DAYS = 2
WATTS = 700


def beginning(scenario, days=DAYS):
    jobs = [doubled(job) for job in scenario.jobs if job.spec.submitted < days * 86400]
    outages = [outage for outage in scenario.outages if outage.start < days * 86400]
    return Scenario(scenario.policy, scenario.nodes, jobs, outages)


def doubled(job):
    limit = job.spec.time_limit
    return replace(
        job, duration=2 * job.duration, spec=replace(job.spec, time_limit=limit and 2 * limit)
    )


def tenfold(scenario):
    """Ten copies of the teams, nodes and jobs, each a second later, so that no events coincide."""
    teams, nodes, jobs, outages = {}, [], [], []
    for copy in range(10):
        teams |= {f"{name}-{copy}": team for name, team in scenario.policy.teams.items()}
        for node in scenario.nodes:
            path = tuple(f"{domain}-{copy}" for domain in node.path)
            nodes.append(replace(node, name=f"{node.name}-{copy}", path=path))
        for job in scenario.jobs:
            names = {"id": f"{job.spec.id}-{copy}", "team": f"{job.spec.team}-{copy}"}
            spec = replace(job.spec, **names, submitted=job.spec.submitted + copy)
            jobs.append(replace(job, spec=spec))
        for node, start, end in ((each.node, each.start, each.end) for each in scenario.outages):
            outages.append(type(scenario.outages[0])(f"{node}-{copy}", start + copy, end + copy))
    spares = {name: 10 * gpus for name, gpus in scenario.policy.spares.items()}
    policy = dataclasses.replace(scenario.policy, teams=teams, spares=spares)
    jobs.sort(key=lambda job: job.spec.submitted)
    return Scenario(policy, nodes, jobs, sorted(outages, key=lambda outage: outage.start))


def under(scenario, **sections):
    return dataclasses.replace(scenario, policy=dataclasses.replace(scenario.policy, **sections))


def nested(scenario):
    """Every four teams have a parent, which takes over a quarter of their guarantees."""
    teams, names = {}, list(scenario.policy.teams)
    for first in range(0, len(names), 4):
        parent, given, weight = f"parent-{first}", {}, 0
        for name in names[first : first + 4]:
            team = scenario.policy.teams[name]
            own = {gpu_class: gpus - gpus // 4 for gpu_class, gpus in team.guarantee.items()}
            for gpu_class, gpus in team.guarantee.items():
                given[gpu_class] = given.get(gpu_class, 0) + gpus // 4
            teams[name] = dataclasses.replace(team, parent=parent, guarantee=own)
            weight += team.weight
        teams[parent] = Team(guarantee=given, weight=weight)
    return under(scenario, teams=teams)


def lending(scenario):
    """Every team lends only three quarters of its guarantee."""
    teams = {
        name: dataclasses.replace(team, lend={c: n - n // 4 for c, n in team.guarantee.items()})
        for name, team in scenario.policy.teams.items()
    }
    return under(scenario, teams=teams)


def capped(scenario):
    """Each domain of the narrowest level may draw 90% of what its GPUs could."""
    racks = {}
    for node in scenario.nodes:
        racks[node.path] = racks.get(node.path, 0) + node.gpus
    cap = CircuitCap(watts=int(0.9 * WATTS * max(racks.values())), per=scenario.policy.topology[-1])
    power = PowerRules({node.gpu_class: WATTS for node in scenario.nodes}, (cap,))
    return under(scenario, site=dataclasses.replace(scenario.policy.site, power=power))


def plain(scenario):
    return scenario


CASES = {case.__name__: case for case in (plain, nested, lending, capped, tenfold)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    arguments = parser.parse_args()
    start, costs = beginning(load_scenario(arguments.folder)), {}
    for name in dict.fromkeys(["plain", *arguments.cases]):
        scenario = CASES[name](start)
        began = time.process_time()
        run(scenario)
        costs[name] = (time.process_time() - began) / len(scenario.jobs)
        figures = {"jobs": len(scenario.jobs), "ms_each": round(1000 * costs[name], 3)}
        ratio = round(costs[name] / costs["plain"], 2)
        print(json.dumps({"case": name, **figures, "ratio": ratio}), flush=True)


if __name__ == "__main__":
    main()
