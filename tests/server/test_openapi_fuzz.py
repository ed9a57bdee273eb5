"""Every route gets requests that are drawn from its OpenAPI description, and from beside it.

MUSTER_FUZZ_REQUESTS=20000 makes a long run of it, with new requests each time, and with every
odd value in every field.
"""

import json
import os
from collections import Counter
from functools import cache
from typing import NamedTuple
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from muster.core.api.events import JobSubmitted
from muster.formats.job_options import OWNER_OPTIONS
from muster.server.api.app import PREFIX, create_api
from muster.server.store import tables
from tests.server.harness import POLICY, World, embedded, spec
from tests.server.test_fuzz import TEXTS, VALUES

LONG_RUN = int(os.environ.get("MUSTER_FUZZ_REQUESTS", 0))
RULES = (
    POLICY
    + "kubernetes: {default_image: python, shared_folders: {/home: {claim: home}}}\n"
    + "server: {limits: {requests_per_second: 100000, waiting_jobs: 300}}\n"
    + "governance: {bookings: {gpus: {h100: 2}}}\n"
)
KNOWN = ["vision", "speech", "h100", "n1", "n*", "1", "2", "3", "2_1", "now", "+1h", "label:a"]
ODD = [*KNOWN, *TEXTS, "\0", "a/b", "%", "*(", "\\", "x" * 300, "9" * 30, "1000000001"]
EDGES = [*VALUES, *ODD, -1, 2**31, 2**63, 1e11, float("nan"), float("inf"), "\ud800"]
SOUND = {
    "team": "vision",
    "command": ["train"],
    "reason": "why",
    "nodes": ["n1"],
    "signal": "INT",
    "gpus": 1,
    "ceiling": {"h100": 8},
}
"""So that a request with one odd field gets past the checks of the others."""


@cache
def description():
    return create_api().openapi()


def resolved(schema):
    if isinstance(schema, list):
        return list(map(resolved, schema))
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return resolved(description()["components"]["schemas"][schema["$ref"].split("/")[-1]])
    return {key: resolved(value) for key, value in schema.items()}


def values_for(name, schema):
    odd = st.sampled_from(ODD)
    keys = st.sampled_from([*OWNER_OPTIONS] if name == "options" else KNOWN)
    kinds = {
        "array": st.lists(odd, max_size=3),
        "object": st.dictionaries(keys, odd | st.integers(0, 5), max_size=2),
    }
    alike = kinds.get(schema.get("type"), odd)
    return st.deferred(lambda: from_schema(schema)) | alike | st.sampled_from(EDGES)


def some_of(schemas):
    values = {name: values_for(name, schema) for name, schema in schemas.items()}
    names = st.lists(st.sampled_from(list(values)), max_size=3) if values else st.just([])
    return names.flatmap(lambda some: st.fixed_dictionaries({n: values[n] for n in some}))


class Route(NamedTuple):
    method: str
    path: str
    places: dict  # This and the next two are schemas by name.
    queries: dict
    fields: dict

    def request(self, places=(), query=(), body=()):
        """What is not given is sound. In the path, None stands for something that exists."""
        sound = {name: value for name, value in SOUND.items() if name in self.fields}
        sound |= {"duration": 3600} if "scattered" in self.fields else {}
        body = sound | dict(body) if self.fields else None
        return self.method, self.path, dict.fromkeys(self.places) | dict(places), dict(query), body


def routes():
    for path, methods in resolved(description()["paths"]).items():
        for method, route in methods.items() if path.startswith(PREFIX) else ():
            given = route.get("parameters", ())
            places, queries = (
                {each["name"]: each["schema"] for each in given if each["in"] == where}
                for where in ("path", "query")
            )
            content = route.get("requestBody", {}).get("content")
            fields = content["application/json"]["schema"]["properties"] if content else {}
            yield Route(method.upper(), path.removeprefix(PREFIX), places, queries, fields)


def drawn_requests():
    def to(route):
        places = st.just({}) if route.queries or route.fields else some_of(route.places)
        return st.builds(route.request, places, some_of(route.queries), some_of(route.fields))

    return st.one_of(map(to, routes()))


def requests_with_one_odd_value():
    for route in routes():
        parts = {"places": route.places, "query": route.queries, "body": route.fields}
        for part, schemas in parts.items():
            for name, schema in schemas.items():
                keys = OWNER_OPTIONS if name == "options" else ["h100"]
                values = {
                    "array": [[value] for value in EDGES],
                    "object": [{key: value} for key in keys for value in EDGES],
                }.get(schema.get("type"), EDGES)
                yield from (route.request(**{part: {name: value}}) for value in values)


def escaped(value):
    return quote(str(value), safe="", errors="surrogatepass")


async def existing(server, kind):
    """The id of a job or a quota request that can still be acted on."""
    if kind == "number":
        if not (found := server.service.quota_requests.in_state("pending")):
            asker = await server.client_for("ann", "owner", "vision")
            asked = {name: SOUND[name] for name in ("team", "reason", "ceiling")}
            return (await asker.post("/quota/requests", json=asked)).json().get("id", 1)
        return found[-1].id
    if not (live := server.engine.recorder.live):
        if server.world.keeps_jobs:
            server.engine.post(JobSubmitted(spec("vision/train")))
        else:
            await server.submit(array="0-2", gpus=2)
    return next(reversed(live), "1")


async def stored(server):
    """What only a request can add to."""
    kinds = tables.submissions, tables.arrays, tables.jobs, tables.tokens, tables.quota_requests
    counts = [sa.select(sa.func.count()).select_from(table) for table in kinds]
    counts.append(sa.select(sa.func.count()).where(tables.audit.c.user != ""))
    await server.engine.journal.committed()
    return await server.service.database.rows(sa.select(*(c.scalar_subquery() for c in counts)))


async def send(server, client, method, path, places, query, body):
    places = {k: await existing(server, k) if v is None else v for k, v in places.items()}
    url = path.format(**{name: escaped(value) for name, value in places.items()})
    if path.endswith("/wait"):
        query["timeout"] = 0
    pairs = [(k, v) for k, vs in query.items() for v in (vs if isinstance(vs, list) else [vs])]
    url += "?" + "&".join(f"{key}={escaped(value)}" for key, value in pairs)
    before = method == "GET" or await stored(server)
    content, headers = body is not None and json.dumps(body), {"content-type": "application/json"}
    answer = await client.request(method, url, content=content or None, headers=headers)
    assert answer.status_code < 500, (url, body, answer.text)
    if answer.is_client_error:
        assert 0 < len(answer.json()["error"]) <= 2000
        recorded_as_rejected = "id" in answer.json()
        assert method == "GET" or recorded_as_rejected or await stored(server) == before
    return answer.status_code


@pytest.mark.parametrize(
    ("on_cluster", "database"),
    [(False, "sqlite"), *[(True, "postgresql")] * bool(LONG_RUN)],
    indirect=["database"],
)
def test_no_request_breaks_the_server_or_its_restart(tmp_path, database, on_cluster, caplog):
    def running():
        world = World(keeps_jobs=on_cluster)
        return portal.wrap_async_context_manager(embedded(tmp_path, world, RULES, database))

    @settings(
        max_examples=LONG_RUN or 100,
        derandomize=not LONG_RUN,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # The server remembers, so a failure cannot be shrunk.
        suppress_health_check=list(HealthCheck),
    )
    @given(drawn_requests(), st.booleans())
    def fuzz(request, as_owner):
        client = owner if as_owner else administrator
        statuses[portal.call(send, server, client, *request)] += 1

    statuses = Counter()
    with start_blocking_portal() as portal:
        with running() as server:
            administrator = server.client(uid=os.geteuid())
            owner = portal.call(server.client_for, "olga", "owner", "vision")
            for array in "", "0-2", "":
                portal.call(lambda: server.try_submit(array=array, gpus=2))  # noqa: B023
            fuzz()
            for request in [*requests_with_one_odd_value()][:: 1 if LONG_RUN else 53]:
                statuses[portal.call(send, server, administrator, *request)] += 1
        with running() as server:
            for path in "/jobs?all=true&estimates=true", "/export", "/status", "/drains":
                portal.call(server.client(uid=os.geteuid()).get, path).raise_for_status()
    assert {200, 400} <= statuses.keys(), statuses
    assert not [record for record in caplog.records if record.exc_info or record.levelno > 30]
