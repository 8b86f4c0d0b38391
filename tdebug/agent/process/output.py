"""Where this process's standard output goes."""

import os
import stat


def identity() -> str:
    """It is the same in every process that writes to the same place."""
    try:
        found = os.fstat(1)
    except OSError:
        return "closed"
    return f"{found.st_dev}:{found.st_ino}"


def description() -> str:
    try:
        if os.isatty(1):
            return f"the terminal {os.ttyname(1)}"
        if stat.S_ISFIFO(os.fstat(1).st_mode):
            return "a pipe, from whatever started it"
        return os.readlink("/proc/self/fd/1")
    except OSError:  # Only Linux can name a file that is open.
        return "wherever it was sent when it started"
