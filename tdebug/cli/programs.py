"""Finds the live programs for `ls`, `attach` and `kill`: on this machine, or on those that `--host` names."""

import json
from typing import TYPE_CHECKING

from tdebug.cli.extras import complain, escaped
from tdebug.protocol.folders import home
from tdebug.protocol.options import Refusal
from tdebug.supervisor import registry

if TYPE_CHECKING:
    from tdebug.client.hosts import RemoteProgram


def on_hosts(names: list[str]) -> "tuple[list[RemoteProgram], list[str]]":
    """The programs, and why a host could not be reached. One that is down does not keep the user from the others."""
    from tdebug.client import hosts  # Not at the top, where it would delay the start of every program.

    programs, reasons = hosts.reach(names)
    if reasons and not programs:
        raise Refusal("\n".join(reasons))
    for reason in reasons:
        complain(reason)
    return programs, reasons


def list_programs(hosts: list[str], as_json: bool) -> int:
    programs, reasons = on_hosts(hosts) if hosts else ([], [])
    entries = [program.entry() for program in programs] if hosts else registry.alive()
    if as_json:
        keys = ["id", "pid", "target", "state", "rank"] + ["host"] * bool(hosts)
        print(json.dumps([{key: getattr(entry, key) for key in keys} for entry in entries]))
        return 2 if reasons else 0
    width = max(len(name) + 2 for name in ["HOST", *hosts]) if hosts else 0
    heading = f"{'HOST' if hosts else '':{width}}{'ID':8}{'PID':>8}  {'STATE':9}{'RANK':6}TARGET"
    print(heading if entries else "No program is being debugged.")
    for entry in entries:
        rank = "" if entry.rank is None else entry.rank
        print(escaped(f"{entry.host:{width}}{entry.id:8}{entry.pid:>8}  {entry.state:9}{rank:<6}{entry.target}"))
    for log in [] if hosts else sorted(home().glob("*.log")):
        print(f"{log.stem} ended while detached; tdebug attach {log.stem} prints its output")
    return 2 if reasons else 0
