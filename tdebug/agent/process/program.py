"""The life of the process: its server, what it leaves for a crash report, and how it ends."""

import faulthandler
import mmap
import os
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from tdebug.agent.process import output
from tdebug.agent.process.server import Server
from tdebug.agent.process.stacks import forked_stacks, read_stacks
from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Quit, ReadStacks, Request
from tdebug.protocol.stacks import Stacks
from tdebug.protocol.views import Status, Stop

IDLE_SECONDS = 30 * 60
POSITION_BYTES = 512


class Unwind(BaseException):
    """Abandons the program's stack, to start again or to hand control back. `except Exception` lets it through."""


class Program:
    current: "Program | None" = None

    def __init__(self, folder: ProgramFolder, launch: Launch, supervised: bool, rank: int | None = None) -> None:
        self.folder, self.launch, self.supervised = folder, launch, supervised
        self.pid = os.getpid()
        self._environment, self._directory = dict(os.environ), os.curdir
        with suppress(FileNotFoundError):  # It has been deleted.
            self._directory = os.getcwd()
        if (
            rank is None
            and launch.kind == "run"
            and os.environ.get("RANK", "").isdigit()
            and "WORLD_SIZE" in os.environ
        ):
            rank = int(os.environ["RANK"])
        self.shown_output = output.identity() if supervised else launch.shown_output
        elsewhere = "" if output.identity() == self.shown_output else output.description()
        status = Status(kind=launch.kind, target=launch.target, rank=rank, output=elsewhere)
        group = launch.group or ("" if rank is None else self._job())
        self.server = Server(folder, status, self._before_session, group)
        if launch.client_expected:
            self.server.expect_client()
        self._position: mmap.mmap | None = None
        forked_stacks()
        if supervised:
            self._prepare_for_crash()
        Program.current = self

    def _job(self) -> str:
        return f"{os.environ.get('MASTER_PORT')}-{self.launch.target}"

    def become_rank(self, rank: int) -> None:
        """The process group knows better than the environment."""
        if not self.server.group and "MASTER_PORT" in os.environ:
            self.server.group = self._job()
        self.server.publish(rank=rank)

    def end_when_abandoned(self) -> None:
        """So that a model that nobody returns to does not hold a GPU."""
        limit = float(os.environ.get("TDEBUG_IDLE_SECONDS") or IDLE_SECONDS)

        def check() -> None:
            since = self.server.alone_since
            if since is not None and time.monotonic() - since > limit:
                self.end(0)

        self.server.on_tick.append(check)

    def _prepare_for_crash(self) -> None:
        faulthandler.enable(os.open(self.folder.crash, os.O_WRONLY | os.O_CREAT, 0o600), all_threads=False)
        self.folder.position.write_bytes(bytes(POSITION_BYTES))
        with self.folder.position.open("r+b") as file:
            self._position = mmap.mmap(file.fileno(), POSITION_BYTES)

    def note_position(self, text: str) -> None:
        if self._position is not None:
            data = text.encode(errors="replace")[: POSITION_BYTES - 1] + b"\0"
            self._position[: len(data)] = data

    def report(self, activity: str) -> None:
        self.note_position(f"while {activity}")
        self.server.publish(activity=activity)

    def _before_session(self, request: Request[Any]) -> Stacks:
        if isinstance(request, Quit):
            self.end(1)
        if isinstance(request, ReadStacks):
            return Stacks(read_stacks())
        raise Refusal("the program has not imported torch yet")

    def finish(self, status: int) -> None:
        """Say that the program has ended. A supervisor says so itself, once the process really has."""
        if os.getpid() != self.pid or Program.current is not self:
            return
        Program.current = None
        flush_output()
        if not self.supervised:
            now = self.server.status
            stop = Stop(reason="exit", phase="done", step=now.step, status=status, rank=now.rank)
            self.server.publish(state="exited", serial=now.serial + 1, stop=stop)
            self.folder.remove()
        self.server.close()

    def start_again(self, launch: Launch) -> NoReturn:
        """Become a new process, with the same pid and folder. Only that can use a device that has failed."""
        import multiprocessing

        (self.folder.path / "launch").write_bytes(wire.encode(launch))
        flush_output()
        (self.folder.path / "agent").unlink()
        self.server.close()
        for worker in multiprocessing.active_children():
            worker.terminate()
        os.chdir(self._directory)
        os.execve(sys.executable, sys.orig_argv, self._environment)

    def end(self, status: int) -> NoReturn:
        """End at once. The program's `finally` blocks do not run, so none can overwrite a checkpoint."""
        self.finish(status)
        os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # The program may have closed or replaced it.
            stream.flush()
