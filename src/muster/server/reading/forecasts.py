"""Questions that need the whole queue played forward, which is done in slices."""

from collections.abc import Callable

from muster.core.api.model import JobSpec, Seconds
from muster.core.api.views import Explanation, Forecast
from muster.core.scheduler import Scheduler
from muster.server.reading.reused import Reused
from muster.server.reading.turns import Slices, Turns


class Forecasts:
    def __init__(self, scheduler: Scheduler, slices: Slices, now: Callable[[], Seconds]) -> None:
        self._scheduler, self._slices, self._now = scheduler, slices, now
        self._latest = Reused(slices, self._play)
        self._previews = Turns(2)

    async def made_after(self, moment: Seconds = 0) -> Forecast:
        return await self._latest.get(lambda forecast: forecast.made >= moment)

    async def preview(self, spec: JobSpec) -> Explanation:
        """What would happen to this job if it were submitted now."""
        async with self._previews.take():
            await self._slices.turn()
            forecast = await self._play(spec)
            return self._scheduler.preview(spec, self._now(), forecast)

    async def _play(self, newcomer: JobSpec | None = None) -> Forecast:
        steps = self._scheduler.play(forecast := Forecast(self._now()), newcomer)
        for _ in steps:
            if not self._slices.few_jobs:
                await self._slices.turn()
        return forecast
