"""Asks for nodes are taken back at once, even in the middle of other writes."""

import asyncio
from types import SimpleNamespace

import msgspec

from muster.formats.kubernetes.objects import Pod
from muster.kubernetes.autoscaling.placeholders import LABEL, Placeholders, asking
from muster.policy import Policy


class SlowToCreate:
    credentials = SimpleNamespace(namespace="muster")

    def __init__(self):
        self.deleted = []

    def may_write(self):
        return True

    async def json(self, *_):
        await asyncio.Event().wait()

    async def request(self, method, path, body):
        assert method == "DELETE"
        self.deleted.append(path.rpartition("/")[2])


def pending(name):
    metadata = {"name": name, "uid": name, "namespace": "muster", "labels": {LABEL: "ask"}}
    return msgspec.convert({"metadata": metadata, "spec": {"containers": []}}, Pod)


def test_an_ask_does_not_outlive_its_need_while_another_is_being_created():
    async def story():
        api, tasks = SlowToCreate(), []
        host = SimpleNamespace(policy=Policy())
        placeholders = Placeholders(api, host, lambda work: tasks.append(asyncio.create_task(work)))
        first, second = wanted = asking(2, {"pool": "big"}, "nvidia.com/gpu", 8, ())
        placeholders.take(pending(first))
        placeholders.keep(wanted)
        await asyncio.sleep(0)
        assert not api.deleted

        placeholders.keep({})
        placeholders.take(pending(second))
        await asyncio.gather(*tasks[1:])
        assert api.deleted == [first, second]

    asyncio.run(story())


def test_an_ask_is_deleted_once():
    async def story():
        api, tasks = SlowToCreate(), []
        host = SimpleNamespace(policy=Policy())
        placeholders = Placeholders(api, host, lambda work: tasks.append(asyncio.create_task(work)))
        placeholders.take(pending("spent"))
        placeholders.keep({})
        placeholders.keep({})
        await asyncio.gather(*tasks)
        assert api.deleted == ["spent"]

    asyncio.run(story())
