"""One side of a diff, in a process of its own: it builds the model, runs it to its end and writes the recording."""

import math
import os
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NoReturn

import msgspec
from msgspec import Struct

from tdebug.agent.process.program import Program, flush_output
from tdebug.agent.saving import as_saved, loose_values
from tdebug.agent.session import Session
from tdebug.agent.targets.diff.sharing import Receiver, SideName, starting_tensors
from tdebug.agent.targets.embedded import Unattended
from tdebug.agent.targets.model import as_module, run_model
from tdebug.loading import load
from tdebug.protocol.comparison import WeightReport
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording import tdb
from tdebug.tensors import devices
from tdebug.tensors.internals import Quiet


class RecordRequest(Struct):
    """File descriptors follow it: the file to write, and the donor's recording if another worker wrote that."""

    name: SideName
    options: LoadOptions
    launch: Launch
    folder: str = ""
    donor_path: str | None = None  # The donor's recording, if the user named it.

    def send(self, connection: Connection, descriptors: list[int]) -> None:
        connection.send_bytes(msgspec.msgpack.encode(self))
        with socket.socket(fileno=os.dup(connection.fileno())) as channel:
            socket.send_fds(channel, [b"."], descriptors)


class Progress(Struct, tag=True):
    activity: str


class Failed(Struct, tag=True):
    message: str  # It goes on from the name of the side.


class Recorded(Struct, tag=True):
    notes: list[str]
    tf32: list[str]
    weights: WeightReport | None  # What it took from the donor, if it had one.


Reply = Progress | Failed | Recorded


def main(descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        request = msgspec.msgpack.decode(connection.recv_bytes(), type=RecordRequest)
        with socket.socket(fileno=os.dup(descriptor)) as channel:
            output, *donor_files = [os.fdopen(number, "r+b") for number in socket.recv_fds(channel, 1, 2)[1]]
    except (EOFError, ConnectionError):
        os._exit(1)
    # It is inside the coordinator's folder, so `tdebug ls` does not list it, and it is removed with that folder.
    folder = ProgramFolder(Path(request.folder) / request.name)
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.path.mkdir()
    threading.Thread(target=_exit_when_closed, args=(connection, folder), daemon=True).start()

    def send(reply: Reply) -> None:
        connection.send_bytes(msgspec.msgpack.encode(reply))

    session = Unattended(Program(folder, request.launch, supervised=False)).session
    try:
        donor = tdb.load(request.donor_path, 0) if request.donor_path else None
        if donor_files:
            donor = tdb.read(donor_files[0], "the other side's recording", 0)
        last: Reply = record(session, request, donor, output, lambda activity: send(Progress(activity)))
    except Refusal as refusal:
        last = Failed(str(refusal).encode(errors="backslashreplace").decode())
    flush_output()
    folder.remove()
    send(last)
    os._exit(0)


def _exit_when_closed(connection: Connection, folder: ProgramFolder) -> None:
    with suppress(EOFError, ConnectionError):
        connection.recv_bytes()
    folder.remove()
    os._exit(1)


def record(
    session: Session, request: RecordRequest, donor: tdb.Saved | None, file: IO[bytes], report: Callable[[str], None]
) -> Recorded:
    """The message of a Refusal goes on from the name of the side."""
    receiver = Receiver(session, request.name, donor) if donor else None
    try:
        loaded = receiver.load(request.options, report) if receiver else load(request.options, report)
    except Refusal as refusal:
        raise Refusal(f"cannot be loaded: {refusal}") from None
    # A large gradient is not copied, but read from `.grad`. So that must hold it alone, until the file is written.
    as_module(loaded.model).zero_grad()
    with Quiet():
        extras = loose_values(starting_tensors(loaded))
    tf32 = devices.allowed_tf32()
    report("running the model")
    stop = run_model(session, loaded)
    session.run.stop_at(stop)
    if failure := session.recording.failure:
        where = f" at {failure.file}:{failure.line}" if failure.file else ""
        raise Refusal(f"raised {failure.type}{where}: {failure.message}")
    tf32 += devices.allowed_tf32()  # The model may have changed the switches.
    report("writing its recording")
    with Quiet():
        saved = as_saved(session.run, session.server.status)
        saved.extras |= extras
        try:
            tdb.write(file, saved, math.inf)
        except OSError as error:
            raise Refusal(f"cannot write its recording: {error.strerror}. Set TMPDIR, or lower --memory.") from None
    if receiver:
        return Recorded(receiver.notes, tf32, receiver.weights)
    return Recorded(
        [f"The inputs of {request.name} are a guess (see -i)."] if loaded.guessed_inputs else [], tf32, None
    )
