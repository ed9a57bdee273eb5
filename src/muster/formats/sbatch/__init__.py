"""A Slurm batch script, and the options in its `#SBATCH` lines."""

import re
import shlex
from typing import NamedTuple

from muster.errors import InvalidInput
from muster.formats.sbatch.options import SBATCH, Options, parse
from muster.formats.values import quote

MAX_SCRIPT_BYTES = 4 * 2**20  # As in Slurm.
MAX_DIRECTIVE_LENGTH = 2**17  # Of all of a script's, in characters.
_MOST_WARNINGS = 20


class Script(NamedTuple):
    text: str
    options: Options
    warnings: list[str]


def decode(data: bytes) -> str:
    """The text as a shell can run it. Bytes that are not UTF-8 reach the job as they were."""
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def has_directives(text: str) -> bool:
    """Also of a script that was saved as UTF-16, so that `read_script` can say so."""
    if "\0" in text[:100] and not re.match(r"\W{0,2}#!", text := text.replace("\0", "")):
        return False
    return bool(re.search(r"(?mi)(^|\r)[^\S\r\n]*#SBATCH\b", text))


def read_script(data: bytes, source: str) -> Script:
    if len(data) > MAX_SCRIPT_BYTES:
        raise InvalidInput(f"{source}: a batch script may have at most 4 MiB.")
    text = decode(data)
    if "\0" in text:
        raise InvalidInput(
            f"{source}: not a text file in UTF-8. Save it as that, or run a program with --wrap."
        )
    if "\n" not in text.rstrip():
        text = text.replace("\r", "\n")
    if not re.match(r"#![ \t]*\S", text):
        raise InvalidInput(
            f"{source}: the first line must start with #! and an interpreter, as in #!/bin/bash"
        )
    options: Options = {}
    warnings = []
    first_command, room = 0, MAX_DIRECTIVE_LENGTH
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{source}, line {number}"
        if line.strip() and not line.lstrip().startswith("#"):
            first_command = first_command or number
        elif line.startswith("#SBATCH") and not first_command:
            if (room := room - len(line)) < 0:
                limit = f"the limit of {MAX_DIRECTIVE_LENGTH:,} characters"
                raise InvalidInput(f"{where}: the #SBATCH lines are longer than {limit}.")
            options |= _directive(line.removeprefix("#SBATCH"), where)
        elif line.startswith("#SBATCH"):
            warnings.append(
                f"{where} is not read, as in Slurm: it follows a command, on line {first_command}."
            )
        elif re.match(r"(?i)\s*#SBATCH\b|#(PBS|BSUB) ", line) and not first_command:
            warnings.append(f"{where} is not read: a directive starts its line with #SBATCH.")
    return Script(text, options, warnings[:_MOST_WARNINGS])


def _directive(line: str, where: str) -> Options:
    try:
        options, rest = parse(shlex.split(re.sub(r"[^\S\t]", " ", line), comments=True), SBATCH)
        if rest[:1] in (["hetjob"], ["packjob"]):
            raise InvalidInput("Muster has no heterogeneous jobs. Submit each part by itself.")
        if rest:
            raise InvalidInput(f"{quote(rest[0])} is not an option; write --NAME=VALUE.")
    except (InvalidInput, ValueError) as error:
        raise InvalidInput(f"{where}: {str(error).rstrip('.')}.".replace("?.", "?")) from None
    return {name: given._replace(where=f"{where}: ") for name, given in options.items()}
