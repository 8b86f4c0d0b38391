"""Runs the screen, and gives the terminal back whatever ends it."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import suppress

from rich.text import Text

from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render.text import TerminalStyle, safe
from tdebug.ui.app import Debugger

EXIT_SECONDS = 2
REPEATED_LINES = 20


def show_screen(
    debuggee: Debuggee, commands: list[str], ascii: bool, theme: str | None, can_relaunch: bool
) -> int | None:
    """Returns the exit status, or None if the program has gone and the user wants it started again."""
    app = Debugger(debuggee, TerminalStyle.of_terminal(True, ascii, theme), commands)
    app.desk.can_relaunch = can_relaunch
    signalled: list[int] = []

    def hang_up(number: int) -> None:
        signalled.append(number)
        deadline = threading.Timer(EXIT_SECONDS, os._exit, [128 + number])  # Textual can spin on a closed terminal.
        deadline.daemon = True
        deadline.start()
        app.exit("detach")

    async def run() -> None:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, hang_up, number)
        await app.run_async()

    asyncio.new_event_loop().run_until_complete(run())
    status, choice = debuggee.status, app.return_value
    if choice == "again":
        return None
    if choice == "leave":
        with suppress(Refusal):
            debuggee.ask_all(requests.Resume("continue"))
    if choice in ("quit", "refused"):
        debuggee.end()
    if choice == "refused":
        raise Refusal(status.activity)
    with suppress(OSError):  # The terminal may have gone.
        if status.kind == "run" and not debuggee.current.dismissed and debuggee.current.supervised:
            for line in app.desk.panes.output.transcript.tail(10_000, REPEATED_LINES, 0):
                print(safe(Text(line)).plain)
        if choice != "quit" and status.state != "exited":
            print(f"tdebug: to return, use: tdebug attach {debuggee.current.folder.id}", file=sys.stderr)
    if signalled:
        return 128 + signalled[0]
    code = status.stop.status if status.state == "exited" and status.stop else 0
    return app.return_code or (128 - code if code and code < 0 else code or 0)
