import asyncio
from types import SimpleNamespace

from muster.formats.kubernetes.objects import Metadata
from muster.kubernetes.connection.api import ApiError
from muster.kubernetes.workloads.reader import JOBS
from muster.kubernetes.writing.notices import Notices


def test_an_event_outlasts_an_absent_api_server_and_a_broken_webhook_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(ApiError, "pause", lambda *_: 0)
    outage, written = [503, 0], asyncio.Queue()

    async def request(method, path, body):
        if "/broken/" in path or outage:
            raise ApiError(500 if "/broken/" in path else outage.pop(), "")
        written.put_nowait(path)

    async def first_written():
        host = SimpleNamespace(now=lambda: 0, scheduler=None)
        notices = Notices(SimpleNamespace(request=request), host)
        for namespace in "broken", "sound":
            notices.about(JOBS, Metadata(name="job", namespace=namespace), "Waiting", "No room.")
        running = asyncio.create_task(notices.run())
        async with asyncio.timeout(30):
            path = await written.get()
        running.cancel()
        return path

    assert asyncio.run(first_written()) == "/api/v1/namespaces/sound/events"
