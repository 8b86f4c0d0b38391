"""`tdebug diff`: has each side recorded in a process of its own, and compares the two."""

import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from typing import IO

import msgspec

from tdebug.agent.session import Session
from tdebug.agent.targets.diff.worker import Job, Word
from tdebug.agent.targets.file import FileTarget
from tdebug.agent.targets.saved import stand_in
from tdebug.diff import Difference
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording import tdb
from tdebug.tensors.internals import Quiet

# The same places to import from as this process, in which the working directory shadows nothing.
_BOOT = """\
import sys
sys.path[:] = sys.argv[3:]
sys.path.append(sys.argv[2])
import tdebug
sys.path.pop()
from tdebug.agent.targets.diff.worker import main
main(int(sys.argv[1]))"""


class DiffTarget(FileTarget):
    def open(self, options: LoadOptions) -> StopPoint:
        session, diff = self.session, self.session.launch.diff
        assert diff is not None
        runs, notes = _record(session, {"A": options, "B": diff.other})
        self.program.report("comparing the two runs")
        with Quiet():
            difference = Difference(runs["A"].recording, runs["B"].recording, diff.renames, diff.rtol, diff.atol, notes)
        stop = stand_in(session, runs["A"], [])
        session.run.difference = difference
        return stop


def _record(session: Session, sides: dict[str, LoadOptions]) -> tuple[dict[str, tdb.Saved], list[str]]:
    """A recording, or else A, leads: the other side takes its inputs and weights."""
    budget = session.budget // 4  # Each tensor is read about once.
    files = {name: options.target for name, options in sides.items() if options.target.lower().endswith(".tdb")}
    runs = {name: tdb.load(target, budget) for name, target in files.items()}
    notes = ["Both are recordings, so each has the inputs and weights that it was run with."] if len(runs) == 2 else []
    for name, target in files.items():
        if ignored := _changes(sides[name], sides["B" if name == "A" else "A"]):
            notes.append(f"{name} is a recording, so it ignores the options for its {ignored}.")
        if failure := runs[name].recording.failure:
            notes.append(f"{name} ({target}) ends in a {failure.type}, so only the calls before that are compared.")
    with ExitStack() as stack:
        # Both start now, so that the second has imported torch by the time that it is needed.
        workers = {name: _Worker(session, name, stack) for name in sides if name not in files}
        lead: str | int | None = next(iter(files.values()), None)
        for name, worker in workers.items():
            notes += worker.record(sides[name], lead)
            runs[name] = tdb.read(worker.file, f"the recording of {name}", budget)
            lead = worker.file.fileno()
    if any("loss" in run.scene.guesses for run in runs.values()):
        notes.append("With no loss given, backward starts from a fixed random gradient (see --loss).")
    return runs, notes


def _changes(options: LoadOptions, other: LoadOptions) -> str:
    """The options that were meant for this side alone."""
    plain = LoadOptions(target=options.target)
    names = options.__struct_fields__
    return ", ".join(n for n in names if getattr(options, n) not in (getattr(plain, n), getattr(other, n)))


class _Worker:
    """Its file has no name, and it ends when its connection closes. So nothing is left however this process ends."""

    def __init__(self, session: Session, name: str, stack: ExitStack) -> None:
        self._session, self._name = session, name
        self.file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it.
        self._connection, theirs = Pipe()
        stack.callback(self._connection.close)
        root = str(Path(__file__).parents[2])
        with theirs:
            command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), root, *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def record(self, options: LoadOptions, lead: str | int | None) -> list[str]:
        """`lead` is the path or descriptor of the other side's recording. Returns notes on what the two share."""
        program, label = self._session.program, f"{self._name} ({options.target})"
        launch = msgspec.structs.replace(program.launch, memory=self._session.budget)
        job = Job(self._name, options, launch, str(program.folder.path), lead if isinstance(lead, str) else None)
        activity = "starting"
        try:
            job.send(self._connection, [self.file.fileno(), *([lead] if isinstance(lead, int) else [])])
            while (word := msgspec.msgpack.decode(self._connection.recv_bytes(), type=Word)).kind == "progress":
                activity = word.lines[0]
                program.report(f"{self._name}: {activity}")
        except (EOFError, ConnectionError):
            status = self._process.wait()
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            raise Refusal(f"{label} {how} while {activity}") from None
        if word.kind == "refused":
            raise Refusal(f"{label} {word.lines[0]}")
        self._process.wait()
        return word.lines
