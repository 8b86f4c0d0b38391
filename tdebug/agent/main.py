"""Where the program's process starts. It imports torch as late as it can."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from tdebug.agent.process import python
from tdebug.agent.process.program import Program, Unwind
from tdebug.agent.process.waiting import how_to_attach
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch, ScriptOptions

if TYPE_CHECKING:
    from tdebug.agent.targets.script import ScriptTarget


def main() -> None:
    path, supervised = sys.argv[1:]
    folder = ProgramFolder(Path(path))
    launch = msgspec.msgpack.decode((folder.path / "launch").read_bytes(), type=Launch)
    program = Program(folder, launch, supervised == "supervised")
    if launch.script is not None:
        _ScriptRunner(program, launch.script).run()
    program.end_when_abandoned()
    program.report("importing torch")
    gc.set_threshold(20_000)  # A recording grows without cycles. A script keeps its own settings.
    if launch.kind == "diff":
        from tdebug.agent.targets.diff.coordinator import DiffTarget

        DiffTarget(program).serve()
    elif launch.kind == "saved":
        from tdebug.agent.targets.saved import SavedTarget

        SavedTarget(program).serve()
    else:
        from tdebug.agent.targets.model import ModelTarget

        ModelTarget(program).serve()


class _ScriptRunner:
    """Starts debugging when the script itself imports torch.

    Importing torch any sooner would change the threads, and so the bits, of a script that sets OMP_NUM_THREADS first.
    """

    def __init__(self, program: Program, script: ScriptOptions) -> None:
        self._program, self._script = program, script
        self._target: ScriptTarget | None = None
        self._status = 0

    @property
    def _debugged(self) -> "ScriptTarget | None":
        """None in a process that the script has forked."""
        return self._target if os.getpid() == self._program.pid else None

    def run(self) -> NoReturn:
        program = self._program
        atexit.register(self._exit)  # Registered first, so it runs after the script's own, and after its threads end.
        python.after_importing_torch(self._debug)
        if not program.supervised:
            print(f"tdebug: to debug this run, use: {how_to_attach(program)}", file=sys.stderr, flush=True)
        path, folder = list(sys.path), os.getcwd()
        while True:
            program.server.publish(state="running", activity=f"running {self._script.argv[0]}")
            try:
                self._status = self._attempt()
                sys.exit(self._status)
            except Unwind:
                from tdebug.loading import forget_user_modules

                forget_user_modules()
                sys.path[:] = path
                os.chdir(folder)
                self._debug()

    def _debug(self) -> None:
        if os.getpid() == self._program.pid:
            from tdebug.agent.targets.children.parent import Parent
            from tdebug.agent.targets.script import ScriptTarget

            if self._target is None:
                self._target = ScriptTarget(self._program)
                self._parent = Parent(self._target.session)
            self._target.begin()

    def _attempt(self) -> int:
        try:
            status, exit = python.run(self._script.argv, self._script.module)
        except Exception as error:  # noqa: BLE001 - the script's own, which is shown and opens a post-mortem.
            if (target := self._debugged) and not self._parent.is_from_rank(error):
                target.failed(error)
            else:
                python.print_traceback(error)
            return 1
        if target := self._debugged:
            target.returned(exit)
        return status

    def _exit(self) -> None:
        if target := self._debugged:
            target.exited(self._status)
        self._program.finish(self._status)
