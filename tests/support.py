import json
import os
import queue
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tdebug.client.console import Console
from tdebug.client.data import to_json
from tdebug.client.debuggee import Debuggee
from tdebug.protocol.launch import Launch, ScriptOptions
from tdebug.protocol.views import Stop
from tdebug.render.text import TerminalStyle

ROOT = Path(__file__).parent.parent
EXIT = Stop(reason="exit", phase="done")
TDEBUG = [sys.executable, "-m", "tdebug"]


def require(condition, reason):
    """Skip when something outside the project is missing, but never in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pretrained(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        require(False, f"cannot download {name}: {error}")


def write(path, source):
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def tdebug(*words, stdin="", **options):
    """The real program, in its own processes."""
    return subprocess.run(
        [*TDEBUG, *map(str, words)], input=stdin, capture_output=True, text=True, timeout=240, **options
    )


def commands(*lines):
    return ["--batch", "--json", *(f"--command={line}" for line in lines)]


def replies(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


class Driver:
    """A real session on a thread of this process, driven through its socket, so that torch is imported once."""

    def __init__(self, launch, work):
        from tdebug.agent import embedded
        from tdebug.agent.program import Unwind

        started = queue.Queue()
        self.troubles = []

        def serve():
            with embedded.visiting(launch) as session, suppress(Unwind):
                session.trouble = self.troubles.append
                session.before_pause = lambda: None
                started.put(session)
                work(session)

        self.thread = threading.Thread(target=serve, daemon=True)
        self.thread.start()
        self.session = started.get(timeout=60)
        self.debuggee = Debuggee([self.session.program.place])
        self.debuggee.open()
        self.console = Console(self.debuggee, TerminalStyle(), 100, 24)
        self.console.move_timeout = 120
        assert self.debuggee.wait(timeout=120)

    @classmethod
    def of_model(cls, model, *args, kwargs=None, loss_fn=None, guessed=False, **launch):
        from tdebug.agent import embedded, opened

        loaded = embedded.as_loaded(model, args, kwargs or {}, loss_fn, sys._getframe(2))
        loaded.guessed_inputs = guessed
        return cls(Launch(kind="model", target="test", **launch), lambda session: opened.debug_model(session, loaded))

    @classmethod
    def of_script(cls, function, **script):
        from tdebug.agent import training

        def work(session):
            training.begin(session.program, threading.get_ident())
            try:
                function()
            except Exception as error:  # noqa: BLE001 - as `tdebug run` does.
                training.post_mortem(session, error)
            session.engine.release()
            session.server.publish(state="paused", serial=10**6, stop=EXIT)
            session._serve()

        return cls(Launch(kind="run", target="test", script=ScriptOptions(argv=[], **script)), work)

    def attempt(self, line):
        result = self.console.run(line)
        assert "internal error" not in result.data.get("error", ""), f"{line}: {result.data}"
        if self.troubles:
            raise self.troubles[0]
        return result

    def __call__(self, *lines):
        """Run commands that must succeed, and return the last one's JSON."""
        for line in lines:
            result = self.attempt(line)
            assert result.ok, f"{line}: {result.data['error']}"
        return json.loads(to_json(result.data))

    def error(self, line):
        result = self.attempt(line)
        assert not result.ok, f"{line} should have failed"
        return result.data["error"]

    def text(self, line):
        result = self.attempt(line)
        assert result.ok, f"{line}: {result.data['error']}"
        return "\n".join(part.plain for part in result.lines)

    def value(self, expression):
        return self(f"print {expression}")["value"]

    def tensor(self, expression):
        self(f"_taken = {expression}")
        return self.session.scope.variables["_taken"]

    def place(self, *lines):
        stop = self(*lines)["stop"]
        return stop["phase"], stop["when"], stop["module"]

    def finish(self):
        """Run to the end of backward, or to an exception."""
        self("delete")
        while (stop := self("continue")["stop"])["phase"] != "done" and self.session.recording.failure is None:
            pass
        return stop

    def close(self):
        if self.thread.is_alive():
            self.session.leave()
            self.thread.join(60)
            self.debuggee.close()


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def processes():
    """Every other process that was started with this test's TDEBUG_DIR."""
    marker, found = f"TDEBUG_DIR={os.environ['TDEBUG_DIR']}\0".encode(), []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if marker in (folder / "environ").read_bytes() and int(folder.name) != os.getpid():
                found.append(int(folder.name))
    return found
