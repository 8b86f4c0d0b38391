"""Writing a file so that a failure leaves the old one whole, and no half of a new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tdebug.protocol.options import Refusal


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise Refusal(f"cannot write {path}: it is not a plain file")
    scratch = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.part")
    try:
        with scratch.open("xb") as file:
            if path.exists():
                scratch.chmod(path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
