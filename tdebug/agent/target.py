"""What differs between the things that can be debugged: a model, a script, a saved file, or a caller of the API."""

import sys
from enum import Enum, auto

from tdebug.agent.process.program import Program
from tdebug.engine.control.controller import StopPoint
from tdebug.tensors import devices


class RestartMethod(Enum):
    FIRST_EVENT = auto()  # Go back to the start of the recording.
    UNWIND = auto()  # Abandon the program's stack, and run it again in this process.
    NEW_PROCESS = auto()


class Target:
    def __init__(self, program: Program) -> None:
        self.program = program

    def will_pause(self, stop: StopPoint) -> bool:
        """The program has met a stop. False lets it go on."""
        return True

    def paused(self) -> None:
        """The stop has been published."""
        program, stop = self.program, self.program.server.status.stop
        if not program.supervised and not program.server.has_clients and stop is not None and stop.reason != "exit":
            why = stop.finding.message if stop.finding else f"paused in step {stop.step} at {stop.file}:{stop.line}"
            print(f"tdebug: {why}\ntdebug: waiting for: tdebug attach {program.folder.id}", file=sys.stderr, flush=True)

    def resumed(self) -> None:
        pass

    def restart_method(self) -> RestartMethod:
        """Raises Refusal if it cannot be started again."""
        return RestartMethod.NEW_PROCESS if devices.any_failed() else RestartMethod.UNWIND

    def quit(self) -> None:
        """Any thread may call it."""
        self.program.end(1)
