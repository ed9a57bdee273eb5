"""Notices what others do to the store's files, which SQLite would go on using through its cache."""

import os
from collections.abc import Sequence


class Files:
    def __init__(self, paths: Sequence[str] = ()) -> None:
        self._seen = {path: status for path in paths if (status := _status(path))}

    def lost(self) -> str:
        """Name one that is no longer the file that was opened."""
        for path, then in self._seen.items():
            if not (now := _status(path, then)) or not os.path.samestat(now, then):
                return f"{path} has been {'replaced' if now else 'deleted'}"
        return ""

    def changed(self) -> bool:
        """Whether any has been written since this was last asked."""
        changed = False
        for path, then in self._seen.items():
            if (now := _status(path, then)) and os.path.samestat(now, then):
                changed |= (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                self._seen[path] = now
        return changed


def _status(path: str, earlier: os.stat_result | None = None) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return earlier  # The disk may come back, and SQLite says meanwhile that it is away.
