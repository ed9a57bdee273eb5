"""What a submission takes from the caller: a name, a directory, an environment and a umask."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, cast

from muster.errors import DIRECTORY_DELETED, InvalidInput

FOR_A_CLUSTER = ("image", "namespace", "volume", "resource", "gpu_resource", "kubeconfig")
"""Options that go to the cluster itself, and not to the server."""

_umask_lock = threading.Lock()


def request_body(command: Sequence[str], options: Mapping[str, object]) -> dict[str, Any]:
    """Sort the keywords of `Client.submit` into the fields of `POST /jobs`."""
    if isinstance(command, str):
        raise TypeError("A command is a list of words, such as ['python', 'train.py'].")
    rest = {key: value for key, value in options.items() if value is not None}
    rest = {"pods" if k == "nodes" else k: v for k, v in rest.items() if k not in FOR_A_CLUSTER}
    if "pods" in rest:
        rest.setdefault("gpus", rest["pods"])
    if rest.get("gpus") == 0:
        rest.setdefault("cpus", 1)  # Or nothing would keep a whole sweep from starting at once.
    with _umask_lock:
        os.umask(umask := os.umask(0o077))  # It can be read only by setting it.
    settings = {"umask": f"{umask:o}", "signal": str(rest.pop("signal", ""))}
    paths = rest.keys() & {"output", "error", "checkpoint_dir"}
    settings |= {key.replace("_", "-"): str(rest.pop(key)) for key in paths}
    environment = cast(Mapping[str, str], rest.pop("environment", inherited_environment()))
    try:
        directory = os.path.abspath(str(rest.pop("directory", ".")))
    except FileNotFoundError:
        raise InvalidInput(DIRECTORY_DELETED) from None
    body: dict[str, Any] = {
        "command": (words := list(map(str, command))),
        "name": default_name(words),
        "directory": directory,
        "environment": dict(environment),
        "settings": settings | cast(dict[str, str], rest.pop("settings", {})),
    }
    for key in "team", "name", "gpus", "pods", "gpu_memory", "cpus", "memory", "array":
        if key in rest:
            value = rest.pop(key)
            body[key] = value if key in ("gpus", "pods") else _text(value)
    body |= {key: value for key in ("hold", "script", "slurm") if (value := rest.pop(key, None))}
    for key in "after_ok", "after_any":
        body[key] = [job for job in _text(rest.pop(key, "")).split(",") if job]
    return body | {"options": {key: _text(value) for key, value in rest.items()}}


def edit_body(changes: Mapping[str, object]) -> dict[str, object]:
    """The keywords of `Client.edit` as the fields of its route."""
    return {
        "pods" if key == "nodes" else key: value if key == "slurm" else _text(value)
        for key, value in changes.items()
        if value is not None
    }


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def default_name(command: Sequence[str]) -> str:
    """What to call a job: by its script if it has one, since most programs are `python`."""
    scripts = (word for word in command if word.endswith((".py", ".sh")) and " " not in word)
    name = os.path.basename(next(scripts, command[0] if command else ""))
    return name.encode(errors="backslashreplace").decode()[:253]


def inherited_environment() -> dict[str, str]:
    """Leave out the token, which would be stored with the job, and the address that needs it.

    A job runs on the server's machine, so its own commands find the server by its socket.
    """
    variables = dict(os.environ)
    if variables.pop("MUSTER_TOKEN", ""):
        variables.pop("MUSTER_SERVER", "")
    if commands := variables.pop("MUSTER_SLURM_COMMANDS", ""):
        # This is a batch job, and a job that it submits is not.
        path = variables.get("PATH", "").split(os.pathsep)
        variables["PATH"] = os.pathsep.join(folder for folder in path if folder != commands)
        return {k: v for k, v in variables.items() if not k.startswith(("SLURM_", "SLURMD_"))}
    return variables
