"""What differs between the things that can be debugged: a model, a script, a saved file, or a caller of the API."""

from enum import Enum, auto

from tdebug.agent.process.program import Program
from tdebug.agent.process.waiting import how_to_attach, say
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
        alone = not (program.supervised or program.server.has_clients)
        if alone and program.launch.wait != 0 and stop is not None and stop.reason != "exit":
            why = stop.finding.message if stop.finding else f"paused in step {stop.step} at {stop.file}:{stop.line}"
            say(f"tdebug: {why}\ntdebug: waiting for: {how_to_attach(program)}")

    def nobody_came(self, stop: StopPoint) -> None:
        """The wait is over. If this returns, the program goes on."""

    def resumed(self) -> None:
        pass

    def restart_method(self) -> RestartMethod:
        """Raises Refusal if it cannot be started again."""
        return RestartMethod.NEW_PROCESS if devices.any_failed() else RestartMethod.UNWIND

    def conclude(self) -> None:
        """Any thread may call it. The process is about to be ended."""

    def quit(self) -> None:
        """Any thread may call it."""
        self.program.end(1)
