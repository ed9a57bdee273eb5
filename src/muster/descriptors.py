"""How many files the server may have open. Each connection and each running job takes one."""

import resource

STARTED_WITH = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""What jobs get, since a program that uses `select` counts on a low limit."""
_AMPLE = 65536


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def set_limit(wanted: int) -> None:
    """As far as the hard limit allows."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def raise_limit() -> None:
    set_limit(max(limit(), _AMPLE))
