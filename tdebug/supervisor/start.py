"""Starting a program: under a supervisor, or in place of this process."""

import os
import sys
from typing import NoReturn

from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramEntry, ProgramFolder
from tdebug.protocol.launch import IMPORT_TDEBUG, Launch
from tdebug.supervisor.relay import Supervisor

_BOOT = f"{IMPORT_TDEBUG}\nfrom tdebug.agent.main import main\nmain()"


def _announce(folder: ProgramFolder, launch: Launch, pid: int) -> None:
    folder.announce(ProgramEntry(id=folder.id, pid=pid, target=launch.target, state="loading", kind=launch.kind))


def prepare(launch: Launch, supervised: bool) -> tuple[ProgramFolder, list[str]]:
    """The program's folder, and the command that starts it."""
    folder = ProgramFolder.create()
    (folder.path / "launch").write_bytes(wire.encode(launch))
    _announce(folder, launch, os.getpid())
    return folder, [sys.executable, "-c", _BOOT, str(folder.path), "supervised" if supervised else "alone"]


def start_supervised(launch: Launch, pty: bool, keep_stdin: bool = False) -> ProgramFolder:
    """Call this before any thread starts: it forks, which is quicker than starting another Python."""
    folder, command = prepare(launch, supervised=True)
    listener = folder.listen("supervisor")
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        try:
            os.setsid()
            if os.fork() == 0:  # Orphaned at once, so that it outlives the terminal and leaves no zombie.
                supervisor = Supervisor(folder, listener, command, pty, keep_stdin)
                _announce(folder, launch, supervisor.pid)
                supervisor.run()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    listener.close()
    return folder


def become(command: list[str]) -> NoReturn:
    sys.stdout.flush()
    os.execv(command[0], command)
