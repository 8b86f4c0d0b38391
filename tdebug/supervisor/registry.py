"""Which programs are alive."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress

from tdebug.protocol.folders import ProgramEntry, ProgramFolder, home
from tdebug.protocol.options import Refusal

STARTUP_SECONDS = 60
LOG_SECONDS = 7 * 24 * 3600


def process_lives(folder: ProgramFolder) -> bool:
    import psutil  # Not at the top, where it would delay the start of every program.

    entry = folder.entry()
    try:
        return entry is not None and psutil.Process(entry.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _answers(folder: ProgramFolder, entry: ProgramEntry) -> bool:
    """A process id can be reused, so a program that has begun to listen must still be listening."""
    try:
        if (folder.path / "agent").exists():
            folder.connect("agent").close()
        else:
            os.kill(entry.pid, 0)
    except OSError:
        return False
    return True


def alive() -> list[ProgramEntry]:
    """Every live program, after clearing away what dead ones left."""
    entries = []
    for path in home().iterdir():
        try:
            age = time.time() - path.stat().st_mtime
        except FileNotFoundError:
            continue
        folder = ProgramFolder(path)
        if path.suffix == ".log" and age > LOG_SECONDS:
            path.unlink(missing_ok=True)
        elif (entry := folder.entry()) and _answers(folder, entry):
            entries.append(entry)
        elif _abandoned(folder, entry, age):
            folder.remove()
    return sorted(entries, key=lambda entry: (entry.group, entry.rank or 0, entry.pid))


def _abandoned(folder: ProgramFolder, entry: ProgramEntry | None, age: float) -> bool:
    """Whether a program that does not answer has died, with nobody left to remove its folder."""
    if entry is None:
        return (folder.path / "launch").exists() and age > STARTUP_SECONDS
    restarting = entry.state == "loading" and age < STARTUP_SECONDS and process_lives(folder)
    return not (restarting or _supervised(folder))


def _supervised(folder: ProgramFolder) -> bool:
    """Whether a supervisor is still there to report the death and clear up."""
    try:
        folder.connect("supervisor").close()
    except OSError:
        return False
    return True


def kill(folder: ProgramFolder, force: bool) -> None:
    if entry := folder.entry():
        with suppress(ProcessLookupError):
            os.kill(entry.pid, signal.SIGKILL if force else signal.SIGTERM)


def find(name: str | None) -> list[ProgramFolder]:
    return [ProgramFolder(home() / entry.id) for entry in choose(alive(), name)]


def choose(entries: list[ProgramEntry], name: str | None) -> list[ProgramEntry]:
    """A program by its id, or the start of it, with the other ranks of its job. With no name, the only one."""
    # A job's parts on different machines are known by where they meet, unless two ranks there have one number.
    seats = Counter((entry.meeting, entry.rank) for entry in entries)
    unclear = {"", *(meeting for (meeting, _), count in seats.items() if count > 1)}
    meetings = {
        (entry.host, entry.group): entry.meeting
        for entry in entries
        if entry.host and entry.group and entry.meeting not in unclear
    }

    def job(entry: ProgramEntry) -> object:
        return meetings.get((entry.host, entry.group)) or (entry.host, entry.group or entry.id)

    jobs = {job(entry) for entry in entries if name is None or entry.id.startswith(name) or name == str(entry.pid)}
    if len(jobs) != 1:
        firsts = [next(entry for entry in entries if job(entry) == each) for each in dict.fromkeys(map(job, entries))]
        listing = "".join(f"\n  {e.id}  {e.state}  {e.target}" + (e.host and f"  on {e.host}") for e in firsts)
        if jobs:
            raise Refusal(f"say which program:{listing}")
        raise Refusal(f"no program has the id {name}{listing}" if name else "no program is being debugged")
    return sorted((entry for entry in entries if job(entry) in jobs), key=lambda entry: entry.rank or 0)
