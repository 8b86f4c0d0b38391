"""Ctrl-Z and `fg`."""

import asyncio
import os
import signal
import termios
from contextlib import suppress
from typing import Any

from textual.app import App


def install(app: App[Any]) -> None:
    """Replace Textual's handlers. They stop with SIGSTOP, which lasts for ever if no shell is there to undo it."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, suspend, app, False)


def suspend(app: App[Any], whole_job: bool) -> None:
    """Give the terminal back, and stop until `fg`.

    A key stops the whole job, as the terminal would: the shell may be waiting for a parent of this process.
    """
    with app.suspend():
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(0 if whole_job else os.getpid(), signal.SIGTSTP)
        with suppress(termios.error):  # The terminal may have gone.
            termios.tcdrain(0)  # After `bg`, this stops us again until `fg`.
    install(app)
