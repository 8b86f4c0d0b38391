"""Through a real sshd, on loopback, with throw-away keys."""

import os
import shlex

import pytest

from tdebug.supervisor import registry
from tests.sshd import machines
from tests.support import TDEBUG, eventually, processes
from tests.terminal import Terminal


@pytest.fixture
def ssh(tmp_path):
    kept = [f"{name}={os.environ[name]}" for name in ("TDEBUG_DIR", "XDG_STATE_HOME")]
    with machines(tmp_path, far="") as client:
        program = [client, "-tt", "far"]
        yield lambda *words: Terminal(shlex.join(["env", "LANG=C.UTF-8", *kept, *TDEBUG, *words]), program=program)


def test_a_killed_connection_is_returned_to(ssh):
    with ssh("demo", "cnn") as terminal:
        terminal.see("paused before ShapeNet").press(" ", "2").see("after stem", "8 tiles", "▀")
        terminal.command("print('said', 'before')", "print(").command("break head", "● 1").process.kill()
    eventually(lambda: len(processes()) == 2)  # The program and its supervisor.
    assert [entry.state for entry in registry.alive()] == ["paused"]
    with ssh("attach") as terminal:
        terminal.see("after stem").press("6").see("said before")
        terminal.press(":", "up").see(": break head").leave_prompt()
        terminal.press("backspace").see("before stem", "history").press("c").see("after head", "breakpoint 1")
        assert terminal.press("q").ends() == 0
    eventually(lambda: not processes())
