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

import psutil
import pytest

from tdebug.client.console import Console
from tdebug.client.data import to_json
from tdebug.client.debuggee import Debuggee
from tdebug.protocol.launch import Launch, ScriptOptions
from tdebug.render.text import TerminalStyle

ROOT = Path(__file__).parent.parent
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

    def __init__(self, launch, kind, work):
        from tdebug.agent.process.program import Unwind
        from tdebug.agent.targets import embedded

        started, connected = queue.Queue(), threading.Event()
        self.internal_errors = []

        def serve():
            with embedded.visiting(launch, kind) as target, suppress(Unwind):
                target.session.report_internal_error = self.internal_errors.append
                target.paused = lambda: None
                started.put(target.session)
                connected.wait(60)
                work(target)

        self.thread = threading.Thread(target=serve, daemon=True)
        self.thread.start()
        self.session = started.get(timeout=60)
        self.debuggee = Debuggee([self.session.program.folder])
        self.debuggee.open()
        eventually(lambda: self.session.server.has_clients, pause=0.001)
        connected.set()
        self.console = Console(self.debuggee, TerminalStyle(), 100, 24)
        self.console.move_timeout = 120
        assert self.debuggee.wait(timeout=120)

    @classmethod
    def of_model(cls, model, *args, kwargs=None, loss_fn=None, guessed=False, **launch):
        from tdebug.agent.targets import embedded
        from tdebug.agent.targets.model import debug_model

        loaded = embedded.as_loaded(model, args, kwargs or {}, loss_fn, sys._getframe(2))
        loaded.guessed_inputs = guessed

        def work(target):
            target.session.stay_at(debug_model(target.session, loaded))

        return cls(Launch(kind="model", target="test", **launch), embedded.BorrowedModel, work)

    @classmethod
    def of_script(cls, function, memory=None, **script):
        from tdebug.agent.targets.script import ScriptTarget

        def work(target):
            target.begin(threading.get_ident())
            try:
                function()
            except SystemExit as exit:
                target.returned(exit)
                target.exited(exit.code)
            except Exception as error:  # noqa: BLE001 - as `tdebug run` does.
                target.failed(error)
                target.exited(1)
            else:
                target.returned()
                target.exited(0)

        launch = Launch(kind="run", target="test", memory=memory, script=ScriptOptions(argv=[], **script))
        return cls(launch, ScriptTarget, work)

    def attempt(self, line):
        result = self.console.run(line)
        assert "internal error" not in result.data.get("error", ""), f"{line}: {result.data}"
        if self.internal_errors:
            raise self.internal_errors[0]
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


def eventually(condition, seconds=90, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


def processes():
    """Every other process that was started with this test's TDEBUG_DIR."""
    others = [process for process in psutil.process_iter(["environ"]) if process.pid != os.getpid()]
    return [each.pid for each in others if (each.info["environ"] or {}).get("TDEBUG_DIR") == os.environ["TDEBUG_DIR"]]
