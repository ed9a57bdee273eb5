"""Finds the API server and proves who is calling: from a kubeconfig, or from inside a pod.

The loaders of kubernetes_asyncio, kr8s and lightkube all pass over a user's `as`, and so would act
with more rights than kubectl does. The first also takes 40 MiB for its model classes.
"""

import asyncio
import base64
import json
import math
import os
import ssl
import tempfile
import time
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import msgspec

from muster.errors import InvalidInput, MusterError
from muster.formats.documents import DocumentNode
from muster.formats.fields import Field, documents
from muster.formats.kubernetes.objects import Json, Part
from muster.formats.text import MIB, read_text
from muster.formats.values import unknown
from muster.kubernetes.connection.proxies import proxy_for

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_FILE_SECONDS = 60
_PLUGIN_SECONDS = 120


class Credentials:
    def __init__(self, cluster: Field, user: Field, namespace: str, direct: bool = False) -> None:
        """`direct` is for a pod, whose HTTPS_PROXY is meant for what lies outside its cluster."""
        if user["auth-provider"]:
            raise user["auth-provider"].error("this is not supported. Use an exec plugin.")
        self.server = cluster["server"].required().rstrip("/")
        self.server_name = cluster["tls-server-name"].text() or None
        own = cluster["proxy-url"].text()
        self.proxy = None if direct else cluster["server"].parse(lambda url: proxy_for(url, own))
        self.namespace = namespace
        self._cluster, self._impersonation = cluster, _impersonation(user)
        self._token, self._token_file = user["token"].text().strip(), _path(user["tokenFile"])
        self._plugin = _Plugin(user["exec"], cluster) if user["exec"].node.value else None
        self._good_until = 0.0
        self._refreshing = asyncio.Lock()
        self.tls = self._context(_pem(user, "client-certificate"), _pem(user, "client-key"))

    async def headers(self) -> list[tuple[str, str]]:
        """Call this before reading `tls`, which a plugin's new certificate replaces."""
        async with self._refreshing:
            if time.monotonic() >= self._good_until:
                self._good_until = await self._refresh() + time.monotonic()
        proof = [("Authorization", f"Bearer {self._token}")] if self._token else []
        for name, value in (headers := proof + self._impersonation):
            if not value.isprintable():
                raise InvalidInput(f"The cluster's {name} header would have a control character.")
        return headers

    def expire(self) -> None:
        self._good_until = 0

    async def _refresh(self) -> float:
        """Return for how many seconds the new proof is good."""
        if self._token_file:
            self._token = read_text(self._token_file, MIB).strip()
            return _TOKEN_FILE_SECONDS
        if not self._plugin:
            return math.inf
        proof = await self._plugin.run()
        self._token = proof.token or ""
        if proof.client_certificate_data:
            self.tls = self._context(proof.client_certificate_data, proof.client_key_data or "")
        expiry = proof.expiration_timestamp
        return expiry.timestamp() - time.time() if expiry else math.inf

    def _context(self, certificate: str, key: str) -> ssl.SSLContext:
        authority = _pem(self._cluster, "certificate-authority")
        try:
            context = ssl.create_default_context(cadata=authority or None)
            if certificate:
                with tempfile.NamedTemporaryFile("w") as chain:
                    print(certificate, key, sep="\n", file=chain, flush=True)
                    context.load_cert_chain(chain.name)
        except (ssl.SSLError, TypeError, ValueError) as error:
            problem = f"its authority, or its user's certificate and key, cannot be read: {error}"
            raise self._cluster.error(problem) from None
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' authorities fail it.
        if self._cluster["insecure-skip-tls-verify"].read(bool):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class _Proof(Part):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Answer(Part):
    status: _Proof


class _Plugin:
    def __init__(self, plugin: Field, cluster: Field) -> None:
        program = plugin["command"].required()
        self._command = [str(_path(plugin["command"])) if "/" in program else program]
        self._command += plugin["args"].read(tuple[str, ...], ())
        spec: Json = {"interactive": False}
        if plugin["provideClusterInfo"].read(bool):
            spec["cluster"] = cluster.node.plain()
            spec["cluster"].pop("certificate-authority", None)
        asked = {"apiVersion": plugin["apiVersion"].text(), "kind": "ExecCredential", "spec": spec}
        self._variables = {each["name"].required(): each["value"].text() for each in plugin["env"]}
        self._variables["KUBERNETES_EXEC_INFO"] = json.dumps(asked)

    async def run(self) -> _Proof:
        failure = f"The kubeconfig's credential plugin {self._command[0]}"
        try:
            process = await asyncio.create_subprocess_exec(
                *self._command,
                env=os.environ | self._variables,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise MusterError(f"{failure} cannot be run: {cause}.") from None
        try:
            output, _ = await asyncio.wait_for(process.communicate(), _PLUGIN_SECONDS)
            return msgspec.json.decode(output, type=_Answer).status
        except (TimeoutError, ValueError):
            raise MusterError(f"{failure} gave no credentials. Log in again.") from None
        finally:
            if process.returncode is None:
                process.kill()


def find_credentials(kubeconfig: Path | None = None) -> Credentials:
    """Try the given file, `KUBECONFIG`, the pod's service account and `~/.kube/config`, in turn."""
    if kubeconfig:
        return _from_files([kubeconfig])
    if listed := [Path(p) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]:
        return _from_files([path for path in listed if path.exists()] or listed)
    if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        # As a kubeconfig in that folder would put it, for both the cluster and the user.
        files = {"server": server, "certificate-authority": "ca.crt", "tokenFile": "token"}
        (own,) = documents(json.dumps(files), str(SERVICE_ACCOUNT / "ca.crt"))
        namespace = read_text(SERVICE_ACCOUNT / "namespace", MIB).strip()
        return Credentials(own, own, namespace, direct=True)
    if (default := Path.home() / ".kube" / "config").exists():
        return _from_files([default])
    raise InvalidInput("No cluster was found. Give --kubeconfig FILE, or set KUBECONFIG.")


def _from_files(paths: list[Path]) -> Credentials:
    """Where several files define one name, the first wins, as it does for kubectl."""
    files = [each for path in paths for each in documents(read_text(path, 16 * MIB), str(path))]

    def named(kind: str, name: Field) -> Field:
        entries = [entry for file in files for entry in file[f"{kind}s"]]
        found = {entry["name"].text(): entry[kind] for entry in reversed(entries)}
        if name.text() in found:
            return found[name.text()]
        if kind == "user":  # The caller is then anonymous.
            return Field(DocumentNode(None, name.node.line), name.reader)
        raise name.error(unknown(kind, name.text(), found))

    if not (choosers := [file for file in files if file["current-context"].text()]):
        raise InvalidInput(
            f"{paths[0]}: has no current-context. Choose one with `kubectl config use-context`."
        )
    context = named("context", choosers[0]["current-context"])
    cluster, user = named("cluster", context["cluster"]), named("user", context["user"])
    return Credentials(cluster, user, context["namespace"].text() or "default")


def _impersonation(user: Field) -> list[tuple[str, str]]:
    lists = {"User": [user["as"].text()], "Uid": [user["as-uid"].text()]}
    lists["Group"] = user["as-groups"].read(tuple[str, ...], ())
    extras = user["as-user-extra"].read(dict[str, tuple[str, ...]], {})
    lists |= {f"Extra-{quote(key, safe='')}": values for key, values in extras.items()}
    headers = [(f"Impersonate-{k}", v) for k, values in lists.items() for v in values if v]
    if headers and not user["as"].text():
        raise user.error("it has as-groups, as-uid or as-user-extra, but no `as`.")
    return headers


def _path(field: Field) -> Path | None:
    """Relative to the file that names it."""
    return Path(field.reader.source).parent.absolute() / field.required() if field.text() else None


def _pem(section: Field, key: str) -> str:
    if data := section[f"{key}-data"].parse(lambda text: base64.b64decode(text).decode()):
        return data
    return read_text(path, 16 * MIB) if (path := _path(section[key])) else ""
