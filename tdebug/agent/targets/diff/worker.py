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
from typing import IO, Literal, NoReturn

import msgspec
from msgspec import Struct

from tdebug.agent.process.program import Program, flush_output
from tdebug.agent.saving import as_saved, loose_values
from tdebug.agent.session import Session
from tdebug.agent.targets.diff.sharing import Follower, starting_point
from tdebug.agent.targets.embedded import Unattended
from tdebug.agent.targets.model import run_model
from tdebug.loading import load
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording import tdb
from tdebug.tensors.devices import RngState
from tdebug.tensors.internals import Quiet


class Job(Struct):
    """It is followed by descriptors: the file to write, and perhaps the other side's."""

    name: str
    options: LoadOptions
    launch: Launch
    folder: str
    lead: str | None  # The other side, if it is a recording with a name.

    def send(self, connection: Connection, descriptors: list[int]) -> None:
        connection.send_bytes(msgspec.msgpack.encode(self))
        with socket.socket(fileno=os.dup(connection.fileno())) as channel:
            socket.send_fds(channel, [b"."], descriptors)


class Word(Struct):
    kind: Literal["progress", "refused", "done"]
    lines: list[str]


def main(descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        job = msgspec.msgpack.decode(connection.recv_bytes(), type=Job)
        with socket.socket(fileno=os.dup(descriptor)) as channel:
            files = [os.fdopen(number, "r+b") for number in socket.recv_fds(channel, 1, 2)[1]]
    except (EOFError, ConnectionError):
        os._exit(1)
    # Inside the folder of the process that asked, where `tdebug ls` does not look and which goes when that does.
    place = ProgramFolder(Path(job.folder) / job.name)
    shutil.rmtree(place.path, ignore_errors=True)
    place.path.mkdir()
    threading.Thread(target=_end_with, args=(connection, place), daemon=True).start()

    def say(word: Word) -> None:
        connection.send_bytes(msgspec.msgpack.encode(word))

    session = Unattended(Program(place, job.launch, supervised=False)).session
    try:
        lead = tdb.read(files[1], "the other side's recording", 0) if files[1:] else None
        lead = tdb.load(job.lead, 0) if job.lead else lead
        last = Word("done", record(session, job, lead, files[0], lambda text: say(Word("progress", [text]))))
    except Refusal as refusal:
        last = Word("refused", [str(refusal).encode(errors="backslashreplace").decode()])
    flush_output()
    place.remove()
    say(last)
    os._exit(0)


def _end_with(connection: Connection, place: ProgramFolder) -> None:
    with suppress(EOFError, ConnectionError):
        connection.recv_bytes()
    place.remove()
    os._exit(1)


def record(
    session: Session, job: Job, lead: tdb.Saved | None, file: IO[bytes], report: Callable[[str], None]
) -> list[str]:
    """Returns notes on what this side shares with `lead`. A Refusal's message follows the name of the side."""
    follower = Follower(session, job.name, lead) if lead else None
    try:
        loaded = follower.load(job.options, report) if follower else load(job.options, report)
    except Refusal as refusal:
        raise Refusal(f"cannot be loaded: {refusal}") from None
    with Quiet():
        start = {} if follower else loose_values(starting_point(loaded) | RngState().as_tensors())
    report("running the model")
    stop = run_model(session, loaded)
    session.run.stop_at(stop)
    if failure := session.recording.failure:
        where = f" at {failure.file}:{failure.line}" if failure.file else ""
        raise Refusal(f"raised {failure.type}{where}: {failure.message}")
    report("writing its recording")
    with Quiet():
        saved = as_saved(session.run, session.server.status)
        saved.extras |= start
        try:
            tdb.write(file, saved, math.inf)
        except OSError as error:
            raise Refusal(f"cannot write its recording: {error.strerror}. Set TMPDIR, or lower --memory.") from None
    guessed = [f"The inputs of {job.name} are a guess (see -i)."] if loaded.guessed_inputs and not follower else []
    return follower.notes if follower else guessed
