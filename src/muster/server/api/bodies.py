"""Measures a JSON body without parsing it, since a few megabytes can spell millions of values."""

from muster.errors import InvalidInput

MAX_VALUES = 125_000
MAX_KEYS = 11_000
MAX_CONTAINERS = 100  # Which also limits their depth.
VALUE_BYTES = 64  # About what each takes once it is parsed, beside its text.


def weigh(body: bytes) -> int:
    """Return about how many bytes it will take once it is parsed, or refuse it."""
    if b"\0" in body:  # As in UTF-16, in which the search for quotes below would go wrong.
        raise InvalidInput("The body must be JSON in UTF-8.")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    _at_most(MAX_VALUES, unescaped.count(b'"') // 2, "values")
    bare = b"".join(unescaped.split(b'"')[::2])
    _at_most(MAX_CONTAINERS, bare.count(b"[") + bare.count(b"{"), "lists and objects")
    _at_most(MAX_KEYS, keys := bare.count(b":"), "keys")
    _at_most(MAX_VALUES, values := keys + bare.count(b","), "values")
    return len(body) + values * VALUE_BYTES


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InvalidInput(f"The request is over the limit of {limit:,} JSON {what}.")
