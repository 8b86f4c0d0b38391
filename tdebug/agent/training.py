"""Debugging a whole program, as against one call of a model."""

import os
import sys
import threading
from datetime import timedelta

from tdebug.agent.program import Program
from tdebug.agent.session import Session
from tdebug.engine.core import Settings
from tdebug.tensors import internals

PATIENCE = timedelta(days=7)


def begin(program: Program, home: int | None = None) -> Session:
    """`home` is the thread that trains, if not the main one."""
    script = program.launch.script
    assert script is not None
    if program.session is None:
        session = Session(program)
        internals.lengthen_collective_timeouts(PATIENCE)
        os.register_at_fork(after_in_child=lambda: session.engine.uninstall())
    else:
        session = program.session
    session.start(Settings(session.budget, record=script.record, watch=script.watch, script=True))
    session.engine.home = home or threading.main_thread().ident or 0
    session.controller.awaits_parameters = script.pause
    session.engine.install()
    return session


def post_mortem(session: Session, error: Exception) -> None:
    hit = session.watcher.failed(error)
    assert session.recording.failure is not None
    print(session.recording.failure.traceback, end="", file=sys.stderr)
    session.engine.pause(hit)
