"""Measures a request without parsing it, since a few megabytes can spell millions of values."""

from muster.errors import InvalidInput

MAX_VALUES = 125_000
MAX_KEYS = 11_000
MAX_CONTAINERS = 100  # Which also limits their depth.
MAX_PARAMETERS, MAX_PARAMETER_NAMES = 2_000, 32  # Reading a query takes their product in time.
VALUE_BYTES = 64  # About what each takes once it is parsed, beside its text.


def check_query(query: bytes) -> None:
    _at_most(MAX_PARAMETERS, query.count(b"&") + 1, "parameters")
    names = {part.partition(b"=")[0] for part in query.split(b"&")}
    _at_most(MAX_PARAMETER_NAMES, len(names), "different parameters")


def weigh(body: bytes) -> int:
    """Return about how many bytes it will take once it is parsed, or refuse it."""
    if b"\0" in body:  # As in UTF-16, in which the search for quotes below would go wrong.
        raise InvalidInput("The body must be JSON in UTF-8.")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    _at_most(MAX_VALUES, unescaped.count(b'"') // 2, "JSON values")
    bare = b"".join(unescaped.split(b'"')[::2])
    _at_most(MAX_CONTAINERS, bare.count(b"[") + bare.count(b"{"), "JSON lists and objects")
    _at_most(MAX_KEYS, keys := bare.count(b":"), "JSON keys")
    _at_most(MAX_VALUES, values := keys + bare.count(b","), "JSON values")
    return len(body) + values * VALUE_BYTES


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InvalidInput(f"The request is over the limit of {limit:,} {what}.")
