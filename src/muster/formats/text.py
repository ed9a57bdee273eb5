"""Reads and writes text files, and turns what goes wrong into messages."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from muster.errors import InvalidInput, MusterError

T = TypeVar("T")

MIB = 2**20


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, with no byte-order mark and with every line ended by a line feed."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            # A pipe has no size, so count what comes too.
            pieces = max_bytes // MIB + 1 if size <= max_bytes else 0
            data = b"".join(islice(iter(lambda: file.read(MIB), b""), pieces))
    except OSError as error:
        raise InvalidInput(f"{path}: cannot be read: {error.strerror}.") from None
    if max(size, len(data)) > max_bytes:
        raise InvalidInput(f"{path}: larger than the limit of {max_bytes // MIB} MiB.")
    fix = 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8"), or unpack it if it is compressed.'
    try:
        # This is YAML's rule too. It goes by the first four bytes, and never by what looks likely.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}: not text in UTF-8 or UTF-16. {fix}") from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InvalidInput(f"{path}, line {line}: not text, since it has a zero byte. {fix}")
    return text


def decode_json(text: str, kind: type[T], source: str) -> T:
    """JSON of another shape raises msgspec.ValidationError, for the caller to explain."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError:
        raise
    except RecursionError:
        raise InvalidInput(f"{source}: nested too deeply to be read.") from None
    except msgspec.DecodeError as error:
        at = re.search(r"\(byte (\d+)\)", str(error))
        line = text.encode()[: int(at[1]) if at else None].count(b"\n") + 1
        raise InvalidInput(f"{source}, line {line}: not JSON: {error}. Export it again.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise InvalidInput(f"{path}: cannot be written: {error.strerror}.") from None
    except OSError as error:
        raise MusterError(f"{path}: cannot be written: {error.strerror}.") from None
