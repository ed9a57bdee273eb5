"""What an edit changed in a job, in words."""

from collections.abc import Callable

from muster.core.api.model import JobSpec
from muster.formats.values import format_duration, format_timestamp
from muster.server.history.record import whole_gpus

Changes = dict[str, tuple[str, str]]
"""Such as `{"priority": ("normal", "high")}`."""

_ANSWERS = {None: "the team's default", True: "yes", False: "no"}
_TERMS: dict[str, Callable[[JobSpec], object]] = {
    "name": lambda spec: spec.name,
    "priority": lambda spec: spec.priority,
    "time limit": lambda spec: spec.time_limit and format_duration(spec.time_limit),
    "GPUs": lambda spec: f"{whole_gpus(spec):g}",
    "pods": lambda spec: sum(group.pods for group in spec.groups),
    "GPU memory": lambda spec: _mebibytes(sum(group.gpu_memory_mib for group in spec.groups)),
    "CPUs": lambda spec: f"{sum(group.cpu_millis for group in spec.groups) / 1000:g}",
    "memory": lambda spec: _mebibytes(sum(group.memory_bytes for group in spec.groups) / 2**20),
    "class": lambda spec: ",".join(spec.classes) or "any",
    "interruptible": lambda spec: _ANSWERS[spec.interruptible],
}


def changes(before: JobSpec, after: JobSpec, now: float) -> Changes:
    pairs = {name: (read(before), read(after)) for name, read in _TERMS.items()}
    if before.begin != after.begin:  # One that has passed only says where its wait counts from.
        pairs["begin"] = _moment(before.begin, now), _moment(after.begin, now)
    return {name: (_word(old), _word(new)) for name, (old, new) in pairs.items() if old != new}


def story_line(before: JobSpec, after: JobSpec, now: float, by: str) -> tuple[str, str, str]:
    """Its event, code and text."""
    who = f" by {by}" if by else ""
    if before.held != after.held:
        name, done = ("hold", "put on hold") if after.held else ("unhold", "released")
        return name, name, f"It was {done}{who}."
    changed = changes(before, after, now).items()
    what = "; ".join(f"{name} from {old} to {new}" for name, (old, new) in changed)
    return "edit", "edited", f"The job was edited{who}{': ' if what else ''}{what}."


def _word(value: object) -> str:
    return "none" if value is None else str(value)


def _mebibytes(amount: float) -> str | None:
    return f"{amount:.0f}Mi" if amount else None


def _moment(begin: float | None, now: float) -> str:
    return format_timestamp(int(begin)) if begin and begin > now else "now"
