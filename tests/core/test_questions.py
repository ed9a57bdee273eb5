"""Questions leave no trace: a run that is pestered with them decides as one that is not."""

import random
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from benchmarks import fingerprints
from muster.core.api.model import PodGroup, Priority, Spend
from muster.core.api.views import Forecast
from muster.core.scheduler import Scheduler

WISHES = [
    {},
    {"priority": Priority.HIGH},
    {"user": "somebody new", "time_limit": 1234},
    {"groups": (PodGroup(gpu_thousandths=300, pods=2),)},
    {"groups": (PodGroup(gpus=8, pods=2),), "within": "rack"},
    {"data_set": "new data", "data_wait": 60},
    {"service": "new service", "min_replicas": 2},
    {"spend": Spend.ON_DEMAND, "deadline": 1e7, "time_limit": 3600},
]


def pester(core, now, dice):
    now += dice.choice([0, 0, 600, 1e7])
    if views := core.jobs():
        spec = dice.choice(views).spec
        assert core.explain(spec.id, now).reason.sentence()
        wish = replace(spec, id=dice.choice([spec.id, "wish"]), **dice.choice(WISHES))
        assert core.preview(wish, now).reason.sentence()
        core.refusal(wish)
    for question in (core.estimates, core.overview, core.spending, core.memory):
        question(now)


def forecasting(core, dice):
    """Goes a few steps further each time it is sent the time, and asks with what has gone stale."""
    while True:
        now = yield
        specs = [view.spec for view in core.jobs()]
        wish = replace(dice.choice(specs), id="wish") if specs and dice.random() < 0.3 else None
        for _ in core.play(forecast := Forecast(now), wish):
            if dice.random() < 0.3:
                now = yield
        if wish:
            assert core.preview(wish, now, forecast).reason.sentence()
        for view in core.jobs()[-1:]:
            estimate = core.explain(view.spec.id, now, forecast).estimate
            assert not estimate or now <= estimate.likely


def asking_after(method, dice, forecasts):
    def call(core, *arguments):
        result = method(core, *arguments)
        if dice.random() < 0.1:
            pester(core, arguments[-1], dice)
            if core not in forecasts:
                next(forecasts.setdefault(core, forecasting(core, dice)))
            forecasts[core].send(arguments[-1])
        return result

    return call


CASES = dict(fingerprints.cases([], seeds=6))


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.rsplit(" ", 1)[0] in fingerprints.SEEDED.values()]
)
def test_questions_at_random_moments_change_no_decision(name):
    function, *arguments = CASES[name]
    quiet, dice = function(*arguments), random.Random(name)
    methods, forecasts = (Scheduler.handle, Scheduler.decide), {}
    handle, decide = (asking_after(method, dice, forecasts) for method in methods)
    with patch.multiple(Scheduler, handle=handle, decide=decide):
        assert function(*arguments) == quiet
