"""The API client and its watches, against the real API server."""

import asyncio
import base64
import json
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import msgspec
import pytest

from muster.errors import InvalidInput
from muster.formats.kubernetes.objects import Node
from muster.kubernetes.connection import api as api_module
from muster.kubernetes.connection import credentials
from muster.kubernetes.connection.api import ApiError, connect
from muster.kubernetes.connection.watch import Watch
from tests.kubernetes.builders import node

NODES = "/api/v1/nodes"


def with_api(kubeconfig, work):
    async def main():
        async with asyncio.timeout(90), connect(kubeconfig) as api:
            return await work(api)

    return asyncio.run(main())


def kubeconfig_for(cluster, user):
    path = cluster.plane.kubeconfig()
    config = json.loads(path.read_text())
    config["users"][0]["user"] = user
    path.write_text(json.dumps(config))
    return path


async def who(api):
    review = await api.json("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return review["status"]["userInfo"]["username"]


def test_a_list_is_read_page_by_page(cluster, monkeypatch):
    monkeypatch.setattr(api_module, "_PAGE", 2)
    cluster.nodes("n1", "n2", "n3", "n4", "n5")
    items = with_api(cluster.plane.kubeconfig(), lambda api: api.items(NODES))
    assert [item["metadata"]["name"] for item in items] == ["n1", "n2", "n3", "n4", "n5"]


def test_a_watch_that_is_too_old_lists_again_and_reports_what_went_missing(cluster):
    cluster.nodes("kept", "lost")
    seen = {}

    async def work(api):
        def changed(item):
            seen[item.metadata.uid] = item.metadata.name

        watch = Watch(api, NODES, msgspec.json.Decoder(Node).decode, changed, seen.pop)
        await watch.load()
        cluster.delete(node("lost"))
        cluster.nodes("new")
        watch._version = "1"
        task = asyncio.create_task(watch.run())
        while sorted(seen.values()) != ["kept", "new"]:
            await asyncio.sleep(0.02)
        cluster.nodes("later")
        while len(seen) < 3:
            await asyncio.sleep(0.02)
        task.cancel()

    with_api(cluster.plane.kubeconfig(), work)
    assert sorted(seen.values()) == ["kept", "later", "new"]


def test_a_list_after_a_lost_watch_reports_only_what_has_changed(cluster):
    cluster.nodes("kept", "edited")
    reports = []

    async def work(api):
        decode = msgspec.json.Decoder(Node).decode
        watch = Watch(api, NODES, decode, reports.append, reports.append)
        await watch.load()
        reports.clear()
        cluster.patch(node("edited"), {"metadata": {"labels": {"rack": "r2"}}})
        await watch.load(only_changes=True)

    with_api(cluster.plane.kubeconfig(), work)
    assert [item.metadata.name for item in reports] == ["edited"]


def test_no_fenced_write_leaves_without_permission(cluster):
    async def work(api):
        api.may_write = lambda: False
        with pytest.raises(ApiError, match="may not write"):
            await api.request("POST", NODES, node("n1"), tries=1)
        return await api.items(NODES)

    assert with_api(cluster.plane.kubeconfig(), work) == []


def test_a_write_does_not_leave_if_permission_ends_while_it_connects(cluster):
    async def work(api):
        write = asyncio.create_task(api.request("POST", NODES, node("n1"), tries=1))
        await asyncio.sleep(0)
        api.may_write = lambda: False
        with pytest.raises(ApiError):
            await write
        return await api.items(NODES)

    assert with_api(cluster.plane.kubeconfig(), work) == []


def test_an_answer_that_is_not_kubernetes_json_is_an_error_that_names_the_server(cluster):
    with pytest.raises(ApiError, match=f"{cluster.plane.url} does not answer as Kubernetes does"):
        with_api(cluster.plane.kubeconfig(), lambda api: api.items("/livez"))


def test_a_rotated_token_file_is_read_again(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_TOKEN_FILE_SECONDS", 0)
    file = tmp_path / "token"
    file.write_text(cluster.plane.tokens["alice"] + "\n")

    async def work(api):
        before = await who(api)
        file.write_text(cluster.plane.tokens["bob"])
        return before, await who(api)

    assert with_api(kubeconfig_for(cluster, {"tokenFile": str(file)}), work) == ("alice", "bob")


def test_a_plugin_is_asked_again_after_a_refusal_and_at_expiry(cluster, tmp_path):
    tokens = cluster.plane.tokens
    answers = [
        {"token": "revoked"},
        {"token": tokens["alice"], "expirationTimestamp": "2001-01-01T00:00:00Z"},
        {"token": tokens["bob"]},
    ]
    for number, status in enumerate(answers):
        (tmp_path / f"{number}.json").write_text(json.dumps({"status": status}))
    script = "import pathlib, sys; f = min(pathlib.Path(sys.argv[1]).iterdir()); "
    script += "print(f.read_text()); f.unlink()"
    plugin = {"command": sys.executable, "args": ["-c", script, str(tmp_path)]}

    async def work(api):
        return [await who(api) for _ in range(3)]

    assert with_api(kubeconfig_for(cluster, {"exec": plugin}), work) == ["alice", "bob", "bob"]


def test_a_client_certificate_proves_who_calls(cluster, tmp_path):
    plane = cluster.plane
    subprocess.run(
        f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=carol -CA {plane.certificate} "
        f"-CAkey {plane.key} -keyout key -out certificate".split(),
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    user = {
        f"client-{part}-data": base64.b64encode((tmp_path / part).read_bytes()).decode()
        for part in ("key", "certificate")
    }
    assert with_api(kubeconfig_for(cluster, user), who) == "carol"


def written(folder, cluster, user=None):
    config = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://api.example.com"} | cluster}],
        "users": [{"name": "u", "user": user}],
    }
    (folder / "config").write_text(json.dumps(config))
    return folder / "config"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "config: has no current-context"),
        ("a: [", "config, line 1: not YAML"),
        ("- 1", "config, line 1: expected keys and values"),
        ("\ncurrent-context: gone", "line 2: current-context: 'gone' is not a known context"),
        ("current-context: a\ncontexts: 3", "config, line 2: contexts: expected a list"),
    ],
)
def test_a_broken_kubeconfig_is_named(tmp_path, text, says):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InvalidInput, match=says):
        credentials.find_credentials(tmp_path / "config")


@pytest.mark.parametrize(
    ("cluster", "user", "says"),
    [
        ({"server": None}, {}, "cluster.server: this is missing"),
        ({"server": "https://[::1"}, {}, "cluster.server: Invalid IPv6"),
        ({"certificate-authority-data": "abc"}, {}, "authority-data: Incorrect padding"),
        ({"certificate-authority-data": "abcd"}, {}, "authority-data: .* can't decode"),
        ({"certificate-authority-data": "YWJj"}, {}, "cluster: its authority, .* cannot be read"),
        ({}, {"exec": {"command": "login", "env": {"A": "1"}}}, "exec.env: expected a list"),
        ({}, {"auth-provider": {"name": "gcp"}}, "auth-provider: this is not supported"),
    ],
)
def test_a_broken_entry_is_named_with_its_key(tmp_path, cluster, user, says):
    with pytest.raises(InvalidInput, match=f"config, line 1: .*{says}"):
        credentials.find_credentials(written(tmp_path, cluster, user))


def test_of_several_kubeconfigs_the_first_wins_and_paths_are_each_ones_own(tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    (other / "token").write_text("secret\n")
    (tmp_path / "first").write_text("clusters: [{name: c, cluster: {server: 'https://one/'}}]")
    paths = tmp_path / "absent", tmp_path / "first", written(other, {}, {"tokenFile": "token"})
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, paths)))
    found = credentials.find_credentials()
    assert (found.server, found.namespace) == ("https://one", "default")
    assert asyncio.run(found.headers()) == [("Authorization", "Bearer secret")]


def test_a_pod_uses_its_service_account(cluster, tmp_path, monkeypatch):
    plane = cluster.plane
    shutil.copy(plane.certificate, tmp_path / "ca.crt")
    (tmp_path / "token").write_text(plane.tokens["alice"])
    (tmp_path / "namespace").write_text("muster")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", urlsplit(plane.url).hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(plane.url).port))
    assert (credentials.find_credentials().namespace, with_api(None, who)) == ("muster", "alice")


def test_all_of_a_kubeconfigs_impersonation_counts(cluster):
    extra = {"example.com/scopes": ["read", "write"]}
    user = {"as": "carol", "as-uid": "7", "as-groups": ["ml", "ops"], "as-user-extra": extra}
    kubeconfig = kubeconfig_for(cluster, user | {"token": cluster.plane.tokens["admin"]})
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    seen = with_api(kubeconfig, lambda api: api.json("POST", path, {}))["status"]["userInfo"]
    groups = ["ml", "ops", "system:authenticated"]
    assert seen == {"username": "carol", "uid": "7", "groups": groups, "extra": extra}
    with pytest.raises(InvalidInput, match="but no `as`"):
        credentials.find_credentials(kubeconfig_for(cluster, {"as-groups": ["ml"]}))


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("api.example.com", "", False),
        ("api.example.com", "other.org, example.com", True),
        ("api.example.com", ".example.com", True),
        ("example.com", ".example.com", False),
        ("notexample.com", "example.com", False),
        ("api.example.com:6443", "api.example.com:6443", True),
        ("api.example.com", "api.example.com:6443", False),
        ("192.0.2.7:6443", "192.0.2.0/24", True),
        ("192.0.2.7", "192.0.2.128/25,localhost", False),
        ("[2001:db8::1]", "2001:db8::/32", True),
        ("api.example.com", "*", True),
        ("127.0.0.1:6443", "", True),
    ],
)
def test_https_proxy_counts_unless_no_proxy_covers_the_server(
    tmp_path, monkeypatch, server, no_proxy, direct
):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    monkeypatch.delenv("no_proxy", raising=False)
    cluster = {"server": f"https://{server}"}
    expected = None if direct else "http://proxy.example:3128"
    assert credentials.find_credentials(written(tmp_path, cluster)).proxy == expected
    own = written(tmp_path, cluster | {"proxy-url": "http://own.example"})
    assert credentials.find_credentials(own).proxy == "http://own.example"


def test_a_socks_proxy_is_refused_with_advice(tmp_path):
    cluster = {"server": "https://api.example.com", "proxy-url": "socks5://localhost:1080"}
    with pytest.raises(InvalidInput, match=r"proxy-url is a socks5 proxy.*ssh -L"):
        credentials.find_credentials(written(tmp_path, cluster))
