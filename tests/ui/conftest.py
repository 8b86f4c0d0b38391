"""The screen in this process, with no terminal, on a real program."""

import asyncio
import os
import threading
from pathlib import Path

import pytest
from textual.pilot import Pilot

from tdebug.client.debuggee import Debuggee
from tdebug.render.text import TerminalStyle
from tdebug.ui.app import DebuggerApp
from tests.support import ROOT, eventually
from tests.ui import sample

GOLDEN = Path(__file__).with_name("golden")


class Screen:
    """Each method returns when the screen has settled."""

    def __init__(self, folder, size):
        self.debuggee = Debuggee([folder])
        self.app = DebuggerApp(self.debuggee, TerminalStyle(), [], can_relaunch=True)
        self.workspace = self.app.controller.workspace
        self._thread = threading.Thread(target=asyncio.run, args=[self.app.run_async(headless=True, size=size)])
        self._thread.start()
        eventually(lambda: self.debuggee.status.state != "loading")
        self.press()

    def press(self, *keys):
        async def press():
            pilot = Pilot(self.app)
            for key in keys:
                await pilot.press(key)
            await pilot.pause(0)
            while not self.app.settled:
                await pilot.pause(0.005)

        self.app.call_from_thread(lambda: asyncio.wait_for(press(), 120))
        return self

    def command(self, line):
        self.app.call_from_thread(self.app.controller.run_command, line, timeout=None)
        return self.press()

    def box(self, name):
        """The text of the widget with this id."""

        def read():
            widget = self.app.screen.get_child_by_id(name) if name == "help" else self.app.query_one(f"#{name}")
            return "".join(widget.render_line(y).text.rstrip() + "\n" for y in range(widget.size.height))

        return self.app.call_from_thread(read)

    def leave_with(self, key):
        """Press a key that closes the screen, and return why it closed."""
        self.app.call_from_thread(self.app.simulate_key, key)
        self._thread.join(60)
        return self.app.return_value

    def close(self):
        if self._thread.is_alive():
            self.app.call_from_thread(self.app.exit)
            self._thread.join(60)
        self.debuggee.close()


@pytest.fixture
def show(monkeypatch):
    """`show(driver)` opens a Screen on that driver's program, as a second client."""
    monkeypatch.chdir(ROOT)
    screens = []

    def start(driver, size=(120, 36)):
        screens.append(Screen(driver.debuggee.current.folder, size))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()


@pytest.fixture
def tiny(debug):
    return debug(sample.Tiny(), sample.pattern(2, 1, 6, 6), loss_fn=sample.loss)


@pytest.fixture
def screen(tiny, show):
    return show(tiny)


@pytest.fixture
def golden():
    """`golden(name, text)` compares with golden/NAME.txt. With TDEBUG_WRITE_GOLDEN=1 it writes that file."""

    def compare(name, text):
        path = GOLDEN / f"{name}.txt"
        if os.environ.get("TDEBUG_WRITE_GOLDEN"):
            path.write_text(text, "utf-8")
        assert text == path.read_text("utf-8")

    return compare
