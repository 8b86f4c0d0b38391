"""The console's history, kept from one run of tdebug to the next."""

import os
from contextlib import suppress
from pathlib import Path

LIMIT = 1000


class History:
    def __init__(self) -> None:
        self._path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "tdebug", "history")
        self._lines: list[str] = []
        with suppress(OSError):
            self._lines = self._path.read_text("utf-8", "replace").splitlines()[-LIMIT:]
        self._position = len(self._lines)

    def add(self, line: str) -> None:
        if self._lines[-1:] != [line]:
            self._lines.append(line)
            with suppress(OSError):  # A read-only home is no reason to stop debugging.
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.write_text("\n".join(self._lines[-LIMIT:]) + "\n", "utf-8", "replace")
        self._position = len(self._lines)

    def recall(self, step: int) -> str:
        self._position = max(0, min(self._position + step, len(self._lines)))
        return self._lines[self._position] if self._position < len(self._lines) else ""
