"""A real control plane on loopback: etcd, API server, controllers and kube-scheduler."""

import atexit
import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from tests.programs import free_port

# Name in tests: user name, groups. Only those in system:masters have rights of their own.
USERS = {
    "admin": ("admin", "system:masters"),
    "controllers": ("system:kube-controller-manager", "system:masters"),
    "scheduler": ("system:kube-scheduler", "system:masters"),
    "contender": ("contender", "system:masters"),
    "alice": ("alice", "researchers"),
    "bob": ("bob", "researchers"),
}
PATIENCE = float(os.environ.get("MUSTER_TEST_PATIENCE", 60))  # Seconds.
CONTROLLERS = "job,cronjob,deployment,replicaset,statefulset,resourcequota,garbagecollector"
CONTROLLERS += ",resourceclaim-controller"
GATES = "--feature-gates=DRADeviceTaints=true,DRAExtendedResource=true"
GATES += ",TranslateStreamCloseWebsocketRequests=false"  # The stand-in kubelets speak no SPDY.
PATCHES = {dict: "application/merge-patch+json", list: "application/json-patch+json"}
WRITES = ["create", "update", "patch", "delete", "deletecollection"]
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "userGroups": ["system:serviceaccounts"], "verbs": WRITES},
        {"level": "Metadata", "users": ["contender"], "verbs": WRITES},
    ],
}


class Refused(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status


def eventually(condition, seconds=PATIENCE, explain=lambda: "", pause=0.05):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {value!r}\n{explain()}"
        time.sleep(pause)
    return value


@functools.cache
def shared_control_plane():
    """The one control plane of this test run. It is stopped when the run ends."""
    folder = Path(tempfile.mkdtemp(prefix="muster-control-plane-"))
    plane = ControlPlane(folder, gates=GATES)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(plane.stop)
    plane.start()
    return plane


class ControlPlane:
    def __init__(self, folder, controllers=CONTROLLERS, egress=None, gates=""):
        """Real nodes need `egress`: the file that says how the API server reaches them."""
        self.folder, self._controllers, self._egress = folder, controllers, egress
        self._gates = gates
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate, self.key = folder / "tls.crt", folder / "tls.key"
        self.tokens = {user: secrets.token_hex(16) for user in USERS}
        self.processes = {}
        self._etcd = f"http://127.0.0.1:{free_port()}"
        lines = [f"{self.tokens[u]},{name},{name},{group}\n" for u, (name, group) in USERS.items()]
        (folder / "tokens.csv").write_text("".join(lines))
        (folder / "audit.json").write_text(json.dumps(AUDIT_POLICY))
        subprocess.run(
            f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout {self.key} "
            f"-out {self.certificate} -addext subjectAltName=IP:127.0.0.1,IP:10.0.0.1".split(),
            check=True,
            capture_output=True,
        )
        trust = ssl.create_default_context(cafile=self.certificate)
        self.http = httpx.Client(base_url=self.url, verify=trust, timeout=70, trust_env=False)

    def start(self):
        folder, peer = self.folder, f"http://127.0.0.1:{free_port()}"
        self._spawn(
            f"etcd --data-dir={folder}/etcd --listen-client-urls={self._etcd} "
            f"--advertise-client-urls={self._etcd} --listen-peer-urls={peer} "
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer} "
            f"--quota-backend-bytes={8 * 2**30}"
        )
        self._start_api_server()
        self._start_controllers()

    def stop(self, *programs):
        for program in programs or list(self.processes):
            process = self.processes.pop(program)
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def controllers_stopped(self):
        self.stop("kube-controller-manager", "kube-scheduler")
        try:
            yield
        finally:
            self._start_controllers()

    @contextlib.contextmanager
    def api_server_paused(self):
        """Connections stay open, and nothing comes through them."""
        self.processes["kube-apiserver"].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes["kube-apiserver"].send_signal(signal.SIGCONT)

    def restart_api_server(self):
        # The controllers are restarted too, only because they would back off for many seconds.
        with self.controllers_stopped():
            self.stop("kube-apiserver")
            self._start_api_server()

    def headers(self, user="admin"):
        return {"Authorization": f"Bearer {self.tokens.get(user, user)}"}

    def request(self, method, path, body=None, user="admin", content_type=None, **query):
        """`user` is a key of USERS or a token. A list as a PATCH's body is a JSON patch."""
        kind = content_type or (PATCHES[type(body)] if method == "PATCH" else "application/json")
        headers = self.headers(user) | {"Content-Type": kind}
        content = None if body is None else json.dumps(body)
        reply = self.http.request(method, path, content=content, headers=headers, params=query)
        if reply.status_code >= 300:
            raise Refused(reply.status_code, reply.text)
        return reply.json()

    def kubeconfig(self, user="admin", server=None):
        """`user` is a key of USERS or a token."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.tokens.get(user, user)}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"{secrets.token_hex(4)}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments, user="admin", stdin=None, check=True):
        command = ["kubectl", f"--kubeconfig={self.kubeconfig(user)}"]
        command += [f"--cache-dir={self.folder}/kubectl", *arguments]
        result = subprocess.run(command, input=stdin, text=True, capture_output=True)
        assert not (check and result.returncode), result.stderr
        return result

    def service_account_token(self, namespace, name):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        return self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def writes(self):
        """Audit records of all writes by service accounts and "contender", leases aside."""
        log = self.folder / "audit.log"
        return (
            [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []
        )

    def _spawn(self, command):
        program = command.split()[0]
        assert shutil.which(program), f"{program} is not on PATH: run `python3 dev.py tools`"
        with (self.folder / f"{program}.log").open("ab") as log:
            self.processes[program] = subprocess.Popen(command.split(), stdout=log, stderr=log)

    def _start_api_server(self):
        disabled = "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection"
        to_pods = f"--egress-selector-config-file={self._egress} --enable-aggregator-routing"
        nodes = f"{disabled} {to_pods}" if self._egress else f"{disabled},ServiceAccount"
        alphas = self._gates and f"{self._gates} --runtime-config=resource.k8s.io/v1alpha3=true"
        self._spawn(
            f"kube-apiserver --etcd-servers={self._etcd} --bind-address=127.0.0.1 "
            f"--secure-port={self.port} --advertise-address=127.0.0.1 "
            f"--tls-cert-file={self.certificate} --tls-private-key-file={self.key} "
            f"--client-ca-file={self.certificate} --token-auth-file={self.folder}/tokens.csv "
            f"--service-account-key-file={self.key} --service-account-signing-key-file={self.key} "
            "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24 "
            f"--authorization-mode=RBAC --endpoint-reconciler-type=none {nodes} "
            "--kubelet-preferred-address-types=InternalIP "
            f"--audit-policy-file={self.folder}/audit.json --audit-log-maxsize=4096 "
            f"--audit-log-path={self.folder}/audit.log {alphas}"
        )

        def ready():
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/readyz", headers=self.headers()).is_success

        eventually(ready, 180, lambda: (self.folder / "kube-apiserver.log").read_text()[-3000:])

    def _start_controllers(self):
        flags = "--leader-elect=false --secure-port=0 --kube-api-qps=5000 --kube-api-burst=5000"
        flags += f" {self._gates}"
        self._spawn(
            f"kube-controller-manager --kubeconfig={self.kubeconfig('controllers')} {flags} "
            f"--controllers={self._controllers} --root-ca-file={self.certificate}"
        )
        self._spawn(f"kube-scheduler --kubeconfig={self.kubeconfig('scheduler')} {flags}")
