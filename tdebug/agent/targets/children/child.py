"""Runs in a process that the script has started. It does nothing, and imports no torch, unless that becomes a rank."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from tdebug.agent.process import python
from tdebug.agent.process.program import Program
from tdebug.agent.targets.children import starting
from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramEntry, ProgramFolder
from tdebug.protocol.launch import PACKAGE_ROOT, Launch

if TYPE_CHECKING:
    from tdebug.agent.targets.script import ScriptTarget

Reply = TypeVar("Reply")
JOIN_SECONDS = 20


def run_process(parent: str, rank: int | None, run: Callable[[], None] | None, lent_path: bool) -> None:
    """Stands for `Process.run`."""
    from multiprocessing import current_process  # Importing it notes `__main__`, so `run_script` must not yet have.

    if lent_path and PACKAGE_ROOT in sys.path:
        sys.path.remove(PACKAGE_ROOT)
    process = current_process()
    Child(parent, rank).run(run or (lambda: type(process).run(process)))


def run_script(parent: str, rank: int | None, is_module: bool) -> None:
    """Stands for `python SCRIPT`."""
    try:
        Child(parent, rank).run(lambda: python.execute(sys.argv[1:], is_module))
    except Exception as error:  # noqa: BLE001 - the script's own.
        python.print_traceback(error)
        sys.exit(1)


class Child:
    """With a `rank` it is debugged from the start. Otherwise that begins if it joins a process group."""

    def __init__(self, parent: str, rank: int | None) -> None:
        self._parent, self._rank, self._pid = ProgramFolder(Path(parent)), rank, os.getpid()
        self._target: ScriptTarget | None = None

    def run(self, work: Callable[[], None]) -> None:
        python.after_importing_torch(self._torch_imported)
        try:
            work()
        except SystemExit as exit:
            status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
            self._ended(status, exit)
            raise
        except BaseException as error:
            self._ended(1, error)
            raise
        self._ended(0, None)

    def _torch_imported(self) -> None:
        starting.follow(self._parent, self._is_rank, run_process)
        if self._rank is not None:
            self._join(self._rank)

    def _is_rank(self, rank: int, count: int) -> None:
        if self._target is None:
            self._join(rank)
        elif count > 1:
            self._target.program.become_rank(rank)

    def _join(self, rank: int) -> None:
        from tdebug.agent.targets.script import ScriptTarget

        try:
            folder = ProgramFolder.create(self._parent.path.parent)
            # The front end hears of this rank before it listens, and waits only for one that is known to be alive.
            entry = ProgramEntry(id=folder.id, pid=self._pid, target=sys.argv[0], state="loading", kind="run")
            folder.announce(replace(entry, rank=rank, group=self._parent.id))
            launch = self._ask_parent(wire.Join(folder.id, rank), Launch)
        except OSError as error:
            print(f"tdebug: rank {rank} is not watched: cannot reach the script's process: {error}", file=sys.stderr)
            return
        program = Program(folder, launch, supervised=False, rank=rank)
        self._target = ScriptTarget(program)
        self._target.begin()
        program.server.publish(state="running", activity=f"running {launch.target}")
        deadline = time.monotonic() + JOIN_SECONDS  # A short run must not be over before the front end is here.
        while launch.client_expected and not program.server.has_clients and time.monotonic() < deadline:
            time.sleep(0.01)

    def _ask_parent(self, message: wire.Join | wire.Leave, kind: type[Reply]) -> Reply:
        with self._parent.connect("children") as connection:
            connection.settimeout(JOIN_SECONDS)
            channel = wire.Channel(connection, kind, wire.REPLY_LIMIT)
            channel.send(message)
            reply: Reply | None = channel.receive()
        if reply is None:
            raise ConnectionError("it did not answer")
        return reply

    def _ended(self, status: int, error: BaseException | None) -> None:
        if (target := self._target) and os.getpid() == self._pid:
            exit = error if isinstance(error, SystemExit) else None
            if exit and status and isinstance(exit.__context__, Exception):  # As `spawn` does, whose parent prints it.
                target.failed(exit.__context__, caught=True)
            elif isinstance(error, Exception):
                target.failed(error)
            else:
                target.returned(exit)
            self._leave_findings(target)
            target.exited(status)
            target.program.finish(status)

    def _leave_findings(self, target: "ScriptTarget") -> None:
        """`--check` asks each rank for its own."""
        run, rank = target.session.run, target.program.server.status.rank
        if not run.first_batch:
            failure = [stop.finding] if (stop := target.program.server.status.stop) and stop.finding else []
            findings = [replace(each, rank=rank, call=None) for each in [*failure, *run.findings.all()]]
            with suppress(OSError):  # The script has ended first.
                self._ask_parent(wire.Leave(findings), wire.Leave)
