"""Runs the screen, and gives the terminal back whatever ends it."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import suppress

from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render.text import TerminalStyle, printable
from tdebug.ui.app import DebuggerApp
from tdebug.ui.follower import ExitReason

EXIT_SECONDS = 2
REPEATED_LINES = 20


def show_screen(
    debuggee: Debuggee, commands: list[str], ascii: bool, theme: str | None, can_relaunch: bool
) -> int | None:
    """Returns the exit status, or None if the program has ended and the user wants it started again."""
    app = DebuggerApp(debuggee, TerminalStyle.of_terminal(True, ascii, theme), commands, can_relaunch)
    signalled: list[int] = []

    def hang_up(number: int) -> None:
        signalled.append(number)
        deadline = threading.Timer(EXIT_SECONDS, os._exit, [128 + number])  # Textual can spin on a closed terminal.
        deadline.daemon = True
        deadline.start()
        app.exit("detach")

    async def run() -> None:
        loop, numbers = asyncio.get_running_loop(), (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        for number in numbers:
            loop.add_signal_handler(number, hang_up, number)
        await app.run_async()
        if not signalled:  # The loop is about to stop, and would then swallow them.
            for number in (*numbers, signal.SIGTSTP):
                loop.remove_signal_handler(number)

    asyncio.new_event_loop().run_until_complete(run())
    reason, rank, status = app.return_value, debuggee.main, debuggee.status
    ended = debuggee.ended  # Asked first, as the status of a program that we end is not its own.
    exit_status = debuggee.exit_status
    _let_go(debuggee, reason)
    if reason == "relaunch":
        return None
    if reason == "refused":
        raise Refusal(status.activity)
    with suppress(OSError):  # The terminal may have gone.
        if status.kind == "run" and rank.supervised:
            for line in app.controller.workspace.output.state.transcript.tail(10_000, REPEATED_LINES, 0):
                print(printable(line))
        if reason != "quit" and not ended:
            print(f"tdebug: to return, use: tdebug attach {debuggee.address}", file=sys.stderr)
    if signalled:
        return 128 + signalled[0]
    return app.return_code or (debuggee.exit_status if ended else exit_status) or 0


def _let_go(debuggee: Debuggee, reason: ExitReason | None) -> None:
    if reason in ("quit", "refused", "relaunch"):
        notice = threading.Timer(EXIT_SECONDS, print, ["tdebug: waiting for the program to exit; Ctrl-C ends it"])
        notice.start()
        debuggee.end()
        notice.cancel()
        return
    if reason == "leave_running":
        with suppress(Refusal):
            debuggee.ask_all(requests.Resume("continue"))
    debuggee.detach()
