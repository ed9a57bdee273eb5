"""How `srun` reaches the other pods of its job, where a batch job has several.

Each of those runs `serve`. For every one that a step uses, `srun` starts `relay`, which has it run
that node's share of the tasks, and which stands for them: their output, signals and exit status.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from pathlib import Path

from muster.formats.signals import SIGNALS, exit_status

PORT = 29321
SHARE = "MUSTER_POD_SHARE"
"""The variable that tells an `srun` on another node which tasks of the step are its own."""
_OF_EACH_NODE = (
    *("HOSTNAME", "JOB_COMPLETION_INDEX", "NODE_RANK", "PET_NODE_RANK", "NVIDIA_VISIBLE_DEVICES"),
    *("SLURMD_NODENAME", "SLURM_NODEID", "MUSTER_SLURM_COMMANDS", "MUSTER_NOTICE_FILE"),
    *("MUSTER_NOTICE_JSON", "MUSTER_POD_IP", "MUSTER_POD_REQUEUE"),
)
_MAIN = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import main; main()"
_STATUS = 0  # The first byte of a message, where it is not a stream's number.


def hosts() -> list[str]:
    """The host names of this job's pods in order of rank, or none if it has only one."""
    return [host for host in os.environ.get("MUSTER_POD_HOSTS", "").split(",") if host]


def variables(of_one_node: Mapping[str, str]) -> dict[str, str]:
    """Those of Slurm's that differ when the job has several nodes."""
    if not (names := hosts()):
        return {}
    rank, count = int(os.environ["NODE_RANK"]), len(names)
    found = {"SLURMD_NODENAME": names[rank], "SLURM_NODEID": str(rank)}
    found |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(names))
    found |= dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(count))
    found["SLURM_JOB_CPUS_PER_NODE"] = f"{of_one_node['SLURM_CPUS_ON_NODE']}(x{count})"
    if "SLURM_GPUS" in os.environ:
        found["SLURM_GPUS"] = os.environ["SLURM_GPUS"]
    return found


def program(*words: str) -> tuple[str, ...]:
    return sys.executable, "-Ic", _MAIN, str(Path(__file__).parents[3]), *words


class Allocation:
    """Waits for the other nodes. They end with the first only if it is `done`.

    Otherwise the whole job is stopped, or they serve the pod that takes the first one's place.
    """

    def __init__(self, others: list[str]) -> None:
        self.done = False
        self._connections = [_connect(host, patient=True) for host in others]

    def __enter__(self) -> "Allocation":
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError), connection:
                if self.done:
                    connection.send_bytes(b"null")


def main() -> None:
    if sys.argv[2] == "serve":
        serve()
    try:
        sys.exit(relay(sys.argv[3], sys.argv[4:]))
    except (OSError, EOFError, AuthenticationError) as error:
        sys.exit(f"srun: error: {sys.argv[3]}: {error or 'the node has gone'}")


def serve() -> None:
    address = os.environ["MUSTER_POD_IP"]
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, PORT), family=family) as listener:
        while True:
            connection = Connection(listener.accept()[0].detach())
            threading.Thread(target=_attend, args=[connection], daemon=True).start()


def relay(host: str, words: list[str]) -> int:
    """Run `srun` with these words on that node, in this directory and environment."""
    heard: list[int] = []
    for name in SIGNALS:
        signal.signal(signal.Signals[f"SIG{name}"], lambda number, _: heard.append(number))
    with _connect(host, patient=False) as connection:
        connection.send_bytes(json.dumps([words, dict(os.environ), os.getcwd()]).encode())
        while True:
            while heard:
                connection.send_bytes(bytes([heard.pop(0)]))
            if connection.poll(0.05):
                message = connection.recv_bytes()
                if message[0] == _STATUS:
                    return message[1]
                stream = (sys.stdout if message[0] == 1 else sys.stderr).buffer
                stream.write(message[1:])
                stream.flush()


def _connect(host: str, patient: bool) -> Connection:
    while True:
        try:
            connection = Connection(socket.create_connection((host, PORT)).detach())
            answer_challenge(connection, _key())
            deliver_challenge(connection, _key())
        except (OSError, EOFError):
            if not patient:
                raise
            time.sleep(0.2)
        else:
            return connection


def _key() -> bytes:
    """Only the job's own pods have it."""
    return os.environ["MUSTER_POD_KEY"].encode()


def _attend(connection: Connection) -> None:
    with contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError), connection:
        deliver_challenge(connection, _key())
        answer_challenge(connection, _key())
        if (order := json.loads(connection.recv_bytes())) is None:
            os._exit(0)
        _run_share(connection, *order)


def _run_share(
    connection: Connection, words: list[str], environment: dict[str, str], directory: str
) -> None:
    commands = os.environ["MUSTER_SLURM_COMMANDS"]
    environment |= {name: os.environ[name] for name in _OF_EACH_NODE if name in os.environ}
    environment["PATH"] = f"{commands}{os.pathsep}{environment.get('PATH', os.defpath)}"
    with subprocess.Popen(
        [f"{commands}/srun", *words],
        env=environment,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as srun:
        assert srun.stdout and srun.stderr
        streams = {srun.stdout.fileno(): 1, srun.stderr.fileno(): 2}
        try:
            # A daemon that a task has left behind may hold the streams for ever.
            while (ready := wait([connection, *streams], 0.1)) or srun.poll() is None:
                for source in ready:
                    if not isinstance(source, int):
                        srun.send_signal(connection.recv_bytes()[0])
                    elif data := os.read(source, 1 << 16):
                        connection.send_bytes(bytes([streams[source]]) + data)
                    else:
                        del streams[source]
            connection.send_bytes(bytes([_STATUS, exit_status(srun.wait())]))
        finally:
            srun.terminate()
