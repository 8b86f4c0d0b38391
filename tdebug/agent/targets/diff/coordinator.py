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
from tdebug.agent.targets.diff.checkpoint_files import are_checkpoints, compare_files
from tdebug.agent.targets.diff.sharing import SideName, extras
from tdebug.agent.targets.diff.worker import Failed, Progress, Recorded, RecordRequest, Reply
from tdebug.agent.targets.file import FileTarget
from tdebug.agent.targets.saved import stand_in
from tdebug.diff import Difference, Side, compare_runs, compare_steps
from tdebug.diff.tolerances import UserTolerance
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.launch import DiffOptions
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording import tdb
from tdebug.recording.log import Recording
from tdebug.tensors import devices
from tdebug.tensors.internals import Quiet

# A worker imports from the same places as this process, so a file in the working directory shadows nothing.
_START_WORKER = """\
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
        if are_checkpoints(options.target, diff.other.target):
            difference, shown = compare_files(options, diff, self.program.report), tdb.Saved(Recording(0))
        else:
            sides: dict[SideName, LoadOptions] = {"A": options, "B": diff.other}
            runs, notes = _read_recordings(sides, diff, _cache_size(session))
            replies = _record_models(session, sides, runs)
            self.program.report("comparing the two runs")
            difference, shown = compare_sides(runs, replies, diff, notes), runs["A"]
            shown.scene.notes = []  # They are among the comparison's, so that nothing is printed before the verdict.
        stop = stand_in(session, shown, [])
        session.run.difference = difference
        return stop


def compare_sides(
    runs: dict[SideName, tdb.Saved], replies: dict[SideName, Recorded], diff: DiffOptions, notes: list[str]
) -> Difference:
    """`replies` are from the workers. A side that was a recording from the start has none."""
    if all(run.scene.fingerprints and run.scene.fingerprints.rows for run in runs.values()):
        return _compare_whole_runs(runs, diff)
    for name, run in runs.items():
        if name not in replies and not run.recording.calls:
            raise Refusal(f"{name} holds no calls, and the two do not both have the fingerprints of run --save")
    if not replies and any(run.scene.step for run in runs.values()):
        steps = f"A's step {runs['A'].scene.step:,} and B's step {runs['B'].scene.step:,}"
        notes = [*notes, f"Only the calls kept at {steps} are compared. For every step, make both with run --save."]
    sides = {
        name: Side(run.recording, extras(run, "weight/"), replies[name].tf32 if name in replies else devices.ALL_TF32)
        for name, run in runs.items()
    }
    notes = [*notes, *(note for reply in replies.values() for note in reply.notes)]
    for note in dict.fromkeys([*runs["A"].scene.notes, *runs["B"].scene.notes]):
        notes.append(f"{' and '.join(name for name in sorted(runs) if note in runs[name].scene.notes)}: {note}")
    sharing = next((reply.weights for reply in replies.values() if reply.weights), None)
    with Quiet():
        return compare_runs(
            sides["A"], sides["B"], diff.renames, UserTolerance.of(diff.rtol, diff.atol), sharing, notes
        )


def _compare_whole_runs(runs: dict[SideName, tdb.Saved], diff: DiffOptions) -> Difference:
    if diff.renames or diff.rtol is not None or diff.atol is not None:
        raise Refusal("--map, --rtol and --atol do not apply to the fingerprints of two runs, which match or do not")
    difference = compare_steps(runs["A"].scene, runs["B"].scene)
    for name, run in runs.items():
        if failure := run.recording.failure:
            difference.comparison.notes.append(f"{name} ends in a {failure.type}.")
    return difference


def _cache_size(session: Session) -> int:
    return session.budget // 4  # Each tensor is read about once.


def _read_recordings(
    sides: dict[SideName, LoadOptions], diff: DiffOptions, cache_size: int
) -> tuple[dict[SideName, tdb.Saved], list[str]]:
    """The sides that are `.tdb` files, and notes on them."""
    paths = {name: options.target for name, options in sides.items() if options.target.lower().endswith(".tdb")}
    if diff.weights_of == "a" and "B" in paths:
        raise Refusal(f"--weights-of a: {paths['B']} is a recording, so it cannot be given other weights")
    runs = {name: tdb.load(path, cache_size) for name, path in paths.items()}
    notes = ["Both are recordings, so each has the inputs and weights that it was run with."] if len(runs) == 2 else []
    for name, path in paths.items():
        if ignored := _own_options(sides[name], sides["B" if name == "A" else "A"]):
            notes.append(f"{name} is a recording, so it ignores the options for its {ignored}.")
        if failure := runs[name].recording.failure:
            notes.append(f"{name} ({path}) ends in a {failure.type}, so only the calls before that are compared.")
    return runs, notes


def _own_options(options: LoadOptions, other: LoadOptions) -> str:
    """The names of the options that were given for this side alone."""
    default = LoadOptions(target=options.target)
    names = options.__struct_fields__
    return ", ".join(n for n in names if getattr(options, n) not in (getattr(default, n), getattr(other, n)))


def _record_models(
    session: Session, sides: dict[SideName, LoadOptions], runs: dict[SideName, tdb.Saved]
) -> dict[SideName, Recorded]:
    """Add the missing sides to `runs`. The side that is a recording is the donor. If neither is, A is the donor."""
    donor: str | IO[bytes] | None = next((sides[name].target for name in runs), None)
    replies = {}
    with ExitStack() as stack:
        # Both start now, so that the second has imported torch by the time that it is needed.
        workers = {name: _Worker(session, name, stack) for name in sides if name not in runs}
        for name, worker in workers.items():
            replies[name] = worker.record(sides[name], donor)
            runs[name] = tdb.read(worker.file, f"the recording of {name}", _cache_size(session))
            donor = worker.file
    return replies


class _Worker:
    """Its file has no name, and it exits when its connection closes. So nothing is left, however this process ends."""

    def __init__(self, session: Session, name: SideName, stack: ExitStack) -> None:
        self._session, self._name = session, name
        self.file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it.
        self._connection, theirs = Pipe()
        stack.callback(self._connection.close)
        root = str(Path(__file__).parents[4])
        with theirs:
            command = [sys.executable, "-c", _START_WORKER, str(theirs.fileno()), root, *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def record(self, options: LoadOptions, donor: str | IO[bytes] | None) -> Recorded:
        """`donor` is the other side's recording, or its path."""
        program, label = self._session.program, f"{self._name} ({options.target})"
        launch = msgspec.structs.replace(program.launch, memory=self._session.budget)
        request, files = RecordRequest(self._name, options, launch, str(program.folder.path)), [self.file]
        if isinstance(donor, str):
            request.donor_path = donor
        elif donor is not None:
            files.append(donor)
        activity, decoder = "starting", msgspec.msgpack.Decoder(Reply)
        try:
            request.send(self._connection, [file.fileno() for file in files])
            while isinstance(reply := decoder.decode(self._connection.recv_bytes()), Progress):
                activity = reply.activity
                program.report(f"{self._name}: {activity}")
        except (EOFError, ConnectionError):
            status = self._process.wait()
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            raise Refusal(f"{label} {how} while {activity}") from None
        if isinstance(reply, Failed):
            raise Refusal(f"{label} {reply.message}")
        self._process.wait()
        assert isinstance(reply, Recorded)
        return reply
