"""Every route gets requests that are drawn from its OpenAPI description, and from beside it.

MUSTER_FUZZ_REQUESTS=20000 makes a long run of it, with new requests each time.
"""

import json
import os
from collections import Counter
from functools import cache
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from muster.formats.job_options import OWNER_OPTIONS
from muster.server.api.app import PREFIX, create_api
from muster.server.store import tables
from tests.server.harness import POLICY, World, embedded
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


def some_of(schemas, always):
    values = {name: values_for(name, schema) for name, schema in schemas.items()}
    names = st.lists(st.sampled_from(list(values)), max_size=3) if values else st.just([])
    drawn = names.flatmap(lambda some: st.fixed_dictionaries({n: values[n] for n in some}))
    return drawn.map(lambda fields: always | fields)


def requests_to(method, path, route):
    parameters = route.get("parameters", ())
    places = {each["name"]: each["schema"] for each in parameters if each["in"] == "path"}
    queries = {each["name"]: each["schema"] for each in parameters if each["in"] == "query"}
    body = st.none()
    if "requestBody" in route:
        fields = route["requestBody"]["content"]["application/json"]["schema"]["properties"]
        sound = {name: value for name, value in SOUND.items() if name in fields}
        body = some_of(fields, sound | {"duration": 3600} if "scattered" in fields else sound)
    ids = st.integers(1, 12)
    place = st.fixed_dictionaries({n: ids | values_for(n, each) for n, each in places.items()})
    urls = place.map(lambda drawn: path.format(**{n: escaped(v) for n, v in drawn.items()}))
    return st.tuples(st.just(f"{method} {path}"), urls, some_of(queries, {}), body)


def escaped(value):
    return quote(str(value), safe="", errors="surrogatepass")


def requests():
    return st.one_of(
        requests_to(method.upper(), path.removeprefix(PREFIX), resolved(route))
        for path, methods in description()["paths"].items()
        for method, route in methods.items()
        if path.startswith(PREFIX)
    )


async def stored(server):
    """What only a request can add to."""
    kinds = tables.submissions, tables.arrays, tables.jobs, tables.tokens, tables.quota_requests
    counts = [sa.select(sa.func.count()).select_from(table) for table in kinds]
    counts.append(sa.select(sa.func.count()).where(tables.audit.c.user != ""))
    await server.engine.journal.committed()
    return await server.service.database.rows(sa.select(*(c.scalar_subquery() for c in counts)))


async def send(server, client, route, url, query, body):
    method = route.partition(" ")[0]
    if route.endswith("/wait"):
        query["timeout"] = 0
    pairs = [(k, v) for k, vs in query.items() for v in (vs if isinstance(vs, list) else [vs])]
    url += "?" + "&".join(f"{key}={escaped(value)}" for key, value in pairs)
    before = method == "GET" or await stored(server)
    content, headers = body is not None and json.dumps(body), {"content-type": "application/json"}
    answer = await client.request(method, url, content=content or None, headers=headers)
    assert answer.status_code < 500, answer.text
    if answer.is_client_error:
        assert 0 < len(answer.json()["error"]) <= 2000
        recorded_as_rejected = "id" in answer.json()
        assert method == "GET" or recorded_as_rejected or await stored(server) == before
    return answer.status_code


@pytest.mark.parametrize(
    ("on_cluster", "database"),
    [(c, d) for c in (False, True) for d in ("sqlite", "postgresql")]
    if LONG_RUN
    else [(False, "sqlite")],
    indirect=["database"],
)
def test_no_request_breaks_the_server_or_its_restart(tmp_path, database, on_cluster, caplog):
    def running():
        world = World(keeps_jobs=on_cluster)
        return portal.wrap_async_context_manager(embedded(tmp_path, world, RULES, database))

    @settings(
        max_examples=LONG_RUN or 150,
        derandomize=not LONG_RUN,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # The server remembers, so a failure cannot be shrunk.
        suppress_health_check=list(HealthCheck),
    )
    @given(requests(), st.booleans())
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
        with running() as server:
            for path in "/jobs?all=true&estimates=true", "/export", "/status", "/drains":
                portal.call(server.client(uid=os.geteuid()).get, path).raise_for_status()
    assert {200, 400} <= statuses.keys(), statuses
    assert not [record for record in caplog.records if record.exc_info or record.levelno > 30]
