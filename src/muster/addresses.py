"""Where servers on this machine are found. Clients read this too, so it imports nothing heavy."""

import os

from muster.errors import InvalidInput

SOCKET_NAME = "muster.sock"


def machine_socket() -> str:
    """Return where a server started by root listens for every account."""
    return os.environ.get("MUSTER_MACHINE_SOCKET") or "/run/muster/muster.sock"


def state_folder() -> str:
    """Return the folder that `muster serve` uses when it is given no `--state`."""
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(base, "muster")


def own_pointer() -> str:
    """Return the file in which this user's latest running server leaves its socket's path."""
    return os.path.join(state_folder(), "server")


def local_socket() -> str | None:
    """Return the socket of the user's own server, or else of the machine's, if there is one."""
    try:
        with open(own_pointer(), encoding="utf-8") as pointer:
            own = pointer.read().strip()
    except OSError:
        own = ""
    places = own, os.path.join(state_folder(), SOCKET_NAME), machine_socket()
    return next(filter(os.path.exists, places), None)


def host_and_port(flag: str, text: str, least_port: int = 0) -> tuple[str, int]:
    """Read an address to listen on. With no host, it is every IPv4 address."""
    host, colon, port = text.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and least_port <= int(port[:9]) < 2**16):
        raise InvalidInput(f"{flag} {text}: write HOST:PORT, such as 127.0.0.1:7070.")
    return host.strip("[]") or "0.0.0.0", int(port[:9])
