"""Where the program's process starts."""

import sys
from pathlib import Path

import msgspec

from tdebug.agent.program import Program
from tdebug.agent.script import run_script
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import Launch


def main() -> None:
    folder, supervised = sys.argv[1:]
    place = ProgramFolder(Path(folder))
    launch = msgspec.msgpack.decode((place.path / "launch").read_bytes(), type=Launch)
    program = Program(place, launch, supervised == "supervised")
    if launch.kind == "run":
        run_script(program)
        return
    program.end_when_abandoned()
    program.report("importing torch")
    from tdebug.agent.opened import open_target

    open_target(program)
