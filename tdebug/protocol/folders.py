"""Where live programs can be found: a folder for each, inside one that only its owner can enter."""

import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Kind

SOCKET_PATH_LIMIT = 100  # macOS allows 103 bytes, and Linux 107.


class ProgramEntry(Struct, kw_only=True):
    id: str
    pid: int
    target: str
    state: str
    kind: Kind = "model"
    rank: int | None = None
    group: str = ""  # Shared by the ranks of one job on this machine.
    meeting: str = ""  # Shared by its ranks on every machine, but perhaps by other jobs too.
    host: str = ""  # The name by which the front end reached it, if it is on another machine.


def home() -> Path:
    # Not XDG_RUNTIME_DIR, which is removed at logout, nor TMPDIR, which a batch job and a login seldom share.
    path = Path(os.environ.get("TDEBUG_DIR") or f"/tmp/tdebug-{os.geteuid()}").absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make {path}: {error.strerror}. Set TDEBUG_DIR to a folder of your own.") from None
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise Refusal(f"{path} must be a folder that only you can enter. Run chmod 700 on it, or set TDEBUG_DIR.")
    return path


@contextmanager
def _short_path(path: Path) -> Iterator[str]:
    """A name for the path that fits in a socket's address. A long one goes through a link in a private folder."""
    if len(os.fsencode(path)) <= SOCKET_PATH_LIMIT:
        yield str(path)
        return
    # TMPDIR is the second choice, because it is often the reason why the path is long.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.access("/tmp", os.W_OK) else None) as scratch:
        link = Path(scratch, "to")
        link.symlink_to(path.parent)
        yield str(link / path.name)


@dataclass(frozen=True)
class ProgramFolder:
    path: Path

    @classmethod
    def create(cls, inside: Path | None = None) -> "ProgramFolder":
        path = (inside or home()) / os.urandom(3).hex()
        path.mkdir(mode=0o700)
        return cls(path)

    @property
    def id(self) -> str:
        return self.path.name

    def sibling(self, name: str) -> "ProgramFolder":
        return ProgramFolder(self.path.with_name(name))

    @property
    def crash(self) -> Path:
        """The Python stack at a fatal signal."""
        return self.path / "crash"

    @property
    def position(self) -> Path:
        """The call in progress, for a death that leaves no stack."""
        return self.path / "position"

    @property
    def log(self) -> Path:
        """The output of a program that ended while nobody was attached."""
        return self.path.with_suffix(".log")

    def announce(self, entry: ProgramEntry) -> None:
        scratch = self.path / f"entry.{os.getpid()}"
        try:
            scratch.write_bytes(msgspec.json.encode(entry))
            scratch.replace(self.path / "entry")
        except OSError:
            return  # A full or swept /tmp must not end a training run.

    def entry(self) -> ProgramEntry | None:
        try:
            return msgspec.json.decode((self.path / "entry").read_bytes(), type=ProgramEntry)
        except (OSError, msgspec.DecodeError):
            return None

    def listen(self, name: str) -> socket.socket:
        listener = self._open(name, bind=True)
        listener.listen(16)
        return listener

    def connect(self, name: str) -> socket.socket:
        return self._open(name, bind=False)

    def _open(self, name: str, bind: bool) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # The user's program may have set a default.
        try:
            with _short_path(self.path / name) as path:
                (connection.bind if bind else connection.connect)(path)
        except OSError:
            connection.close()
            raise
        return connection

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
