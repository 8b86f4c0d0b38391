"""How long a stopped program waits for somebody to attach, and what it says meanwhile."""

import socket
import sys
import time
from collections.abc import Hashable
from contextlib import suppress

from tdebug.agent.process.program import Program

_LONGEST_SLEEP = 3600.0  # A lock refuses a timeout that is too large.
_unvisited: set[Hashable] = set()  # For the whole process, as each `tdebug.breakpoint()` may be a session of its own.


class Wait:
    """At one stop. Where nobody came before, it is futile: a breakpoint in a loop must not wait at every turn."""

    def __init__(self, program: Program, place: Hashable) -> None:
        self._server, self._limit, self._place = program.server, program.launch.wait, place
        self._began = time.monotonic()

    @property
    def is_futile(self) -> bool:
        return self._place in _unvisited and not self._server.has_clients

    def seconds_left(self) -> float | None:
        """None is no limit. The time starts again whenever the last client leaves."""
        alone_since = self._server.alone_since
        if alone_since is None:
            _unvisited.clear()
        if alone_since is None or self._limit is None:
            return None
        left = max(self._began, alone_since) + self._limit - time.monotonic()
        if left <= 0:
            _unvisited.add(self._place)
        return min(max(left, 0), _LONGEST_SLEEP)


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # The terminal has hung up, or the script has closed the stream.
        print(text, file=sys.stderr, flush=True)


def how_to_attach(program: Program) -> str:
    """The rest of a sentence that leads up to the command, and a second line."""
    name, limit = program.folder.id, program.launch.wait
    if limit is None:
        patience = "a stop waits for ever, unless --wait or TDEBUG_WAIT sets a limit such as 30m"
    else:
        patience = f"--wait: a stop waits {limit:,g} s"
    remote = f"tdebug attach --host {socket.gethostname()} {name}"
    return f"tdebug attach {name}\ntdebug: from another machine: {remote} ({patience})"
