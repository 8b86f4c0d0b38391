"""The front end without a screen: `--batch`, `check`, and commands on a pipe."""

import itertools
import os
import shutil
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from msgspec.structs import asdict, replace
from rich.console import Console as Printer
from rich.text import Text

from tdebug.client.blocks import Block
from tdebug.client.command import CommandResult
from tdebug.client.commands.moving import current_stop
from tdebug.client.console import Console, split_command
from tdebug.client.data import to_json
from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import troubles
from tdebug.client.verdict import Verdict
from tdebug.protocol import wire
from tdebug.protocol.options import Refusal
from tdebug.render import reports
from tdebug.render.text import SUSPECT, TerminalStyle, safe, to_ascii, wrap

NEED_NO_STOP = ("stacks", "timeline")


class LineMode:
    def __init__(self, debuggee: Debuggee, json: bool, ascii: bool, theme: str | None = None) -> None:
        self.debuggee, self.json = debuggee, json
        self.terminal = TerminalStyle.of_terminal(sys.stdout.isatty(), ascii, theme)
        drawn_for = TerminalStyle(colors=256) if json else self.terminal  # A map in JSON does not depend on colour.
        self.console = Console(debuggee, drawn_for, max(40, shutil.get_terminal_size((120, 0)).columns), 24)
        self.failed = False
        self._notes_said: set[str] = set()
        self._at_prompt, self._block = False, Block()
        self._progress = ""
        self._findings_said: set[str] = set()
        debuggee.on_output, debuggee.on_change = self._program_wrote, self._status_changed
        debuggee.open()

    def _program_wrote(self, output: wire.Output) -> None:
        stream = sys.stderr if self.json or output.stderr else sys.stdout
        try:
            stream.buffer.write(output.data)
            stream.buffer.flush()
        except BrokenPipeError:
            return

    def _status_changed(self) -> None:
        status = self.debuggee.status
        progress = status.activity if status.state == "paused" and sys.stderr.isatty() else ""
        if progress != self._progress:  # Each overwrites the last, and the end wipes it.
            os.write(2, f"\r{' ' * len(self._progress)}\r{progress}".encode())
            self._progress = progress
        self._say_findings()

    def _say_findings(self) -> None:
        """A program with no supervisor says them itself."""
        for rank in self.debuggee.ranks:
            for finding in rank.status.findings if rank.supervised else ():
                if (line := replace(finding, rank=rank.status.rank).one_line()) not in self._findings_said:
                    self._findings_said.add(line)
                    with suppress(BrokenPipeError):  # It would end the connection's thread.
                        self.write([Text(line)], sys.stderr)

    def write(self, lines: list[Text], stream: TextIO | None = None) -> None:
        stream = stream or sys.stdout
        colors = self.terminal.colors if stream.isatty() else 0
        system: Any = {0: None, 16: "standard", 256: "256"}.get(colors, "truecolor")
        printer = Printer(color_system=system, force_terminal=bool(system), soft_wrap=True)
        for line in map(safe, lines):
            with printer.capture() as captured:
                printer.print(line, end="")
            text = captured.get().rstrip(" ")
            print(to_ascii(text) if self.terminal.ascii else text, file=stream)
        stream.flush()

    def start(self) -> None:
        """Wait for the first stop. Raises Refusal if the target cannot be opened."""
        signal.signal(signal.SIGINT, self._interrupt)
        self.debuggee.wait()
        self.debuggee.main.drain()
        status = self.debuggee.status
        if status.state == "refused":
            raise Refusal(status.activity)
        if status.state == "exited" and status.kind != "run" and status.stop:
            raise Refusal(status.stop.message)
        self._say_notes()
        if status.stop and status.stop.reason == "fault" and status.kind in ("model", "run"):
            self.failed = True
            self.write(current_stop(self.console).lines, sys.stderr if self.json else None)

    def _say_notes(self) -> None:
        for note in (note for each in self.debuggee.processes for note in each.status.notes):
            if note not in self._notes_said:
                self._notes_said.add(note)
                self.write(wrap(f"tdebug: {note}", 10_000, SUSPECT), sys.stderr)

    def _interrupt(self, number: int, frame: object) -> None:
        """The first Ctrl-C pauses. A second, while that is pending, ends tdebug."""
        if self.debuggee.status.state == "loading":
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=self._pause, daemon=True).start()

    def _pause(self) -> None:
        if self.debuggee.pause_or_stuck():
            self.write(self.console.run("stacks").lines, sys.stderr)

    def run(self, line: str, quiet: bool = False) -> CommandResult:
        result = self.console.run(line)
        signal.signal(signal.SIGINT, self._interrupt)
        self.debuggee.main.drain()
        self._say_notes()
        for trouble in troubles(self.debuggee.ranks) if "ranks" not in result.data else ():
            self.write([Text(f"tdebug: {trouble}", SUSPECT)], sys.stderr)
        stop = result.data.get("stop") if result.moved else None
        self.failed |= not result.ok or bool(stop and stop["reason"] == "fault")
        if quiet:
            return result
        if self.json:
            print(to_json({"command": line, "ok": result.ok, **result.data}), flush=True)
        else:
            self.write(result.lines, sys.stdout if result.ok else sys.stderr)
        return result

    def _prompt(self, *_: object) -> None:
        if self._at_prompt:
            os.write(
                2, b"     ... " if self._block.lines else b"(tdebug) "
            )  # Not print, which a signal handler cannot safely call.

    def typed(self) -> Iterator[str]:
        """Commands from standard input, with a prompt if a person is there."""
        if os.isatty(0) and not self.json:
            self.write(current_stop(self.console).lines)
        signal.signal(signal.SIGCONT, self._prompt)  # After Ctrl-Z and `fg`.
        while not self.debuggee.current.exited:
            self._at_prompt = os.isatty(0)
            self._prompt()
            line = sys.stdin.readline()
            self._at_prompt = False
            if not line:
                break
            yield from self._block.feed(line.rstrip("\r\n"), typed=os.isatty(0))
        yield from self._block.flush()

    def report(self, command: str) -> int:
        """Print the whole result of a command, and return the exit status that it calls for."""
        result = self.run(command, quiet=True)
        if not result.ok:
            ended = self.debuggee.current.exit_stop
            raise Refusal(ended.message if ended else result.data["error"])
        if self.json:
            print(to_json({"version": 1, **result.data}))
        else:
            self.write(result.lines)
        findings = result.data.get("findings", [])
        if any(finding.kind == "exception" and finding.severity == "note" for finding in findings):
            raise Refusal("the model failed on a guessed input, so it was not checked; give its inputs with -i")
        return int(any(finding.severity != "note" for finding in findings)) or _diff_status(result)

    def check_script(self) -> int:
        """For `run --check`: one report, once the script has ended or any rank has met a fault."""
        debuggee, verdict = self.debuggee, Verdict(self.debuggee)
        debuggee.wait_until_loaded()
        signal.signal(signal.SIGINT, self._interrupt)
        verdict.await_end()
        diagnosis, stopped = verdict.diagnosis(), bool(verdict.faults())
        debuggee.main.drain()
        self._say_notes()
        if self.json:
            print(to_json({"version": 1, **asdict(diagnosis)}))
        else:
            self.write(reports.diagnosis_lines(diagnosis, self.console.width))
        found = int(stopped or any(finding.severity != "note" for finding in diagnosis.findings))
        if verdict.cut_short:
            return found
        debuggee.end()  # It may yet print, or fail as it exits.
        return found or self.exit_status()

    def run_to_end(self) -> None:
        while self.debuggee.status.kind == "model" and (stop := self.debuggee.status.stop):
            if stop.phase == "done" or stop.finding or not self.run("continue", quiet=True).ok:
                break

    def exit_status(self) -> int:
        status = self.debuggee.exit_status
        if self.debuggee.status.kind == "run" and status:
            return status
        return int(self.failed or status != 0)


def _diff_status(result: CommandResult) -> int:
    runs = result.data.get("runs")
    return 2 if runs and runs.verdict == "unknown" else int(bool(result.data.get("first_divergence")))


def run_lines(verb: str, debuggee: Debuggee, options: Namespace) -> int:
    """Returns the exit status. The program is ended, unless it was attached to or is detached from."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    lines, keep = LineMode(debuggee, options.json, options.ascii, getattr(options, "theme", None)), verb == "attach"
    try:
        if verb == "run" and options.check:
            return lines.check_script()
        if verb == "profile":
            lines.start()
            asked = {"--depth": options.depth, "--sort": options.sort, "--own": "" if options.own else None}
            return lines.report(":profile" + "".join(f" {k} {v}" for k, v in asked.items() if v is not None))
        given = [] if verb == "check" else list(options.commands)
        while verb == "attach" and given and split_command(given[0])[0].name in NEED_NO_STOP:
            debuggee.wait_until_loaded()
            lines.run(given.pop(0))
            if not given and (options.batch or options.json):
                return int(lines.failed)
        lines.start()
        if verb == "check":
            lines.run_to_end()
            return lines.report("findings")
        if verb == "diff" and not options.commands:
            return lines.report("compare")
        scripted = options.batch or verb == "run" or (options.json and options.commands)
        for line in itertools.chain(given, [] if scripted else lines.typed()):
            if leave := lines.run(line).leave:
                keep = leave == "detach"
                break
        if debuggee.ended:  # Wait for the process, since it may yet print, or fail as it exits.
            leave_program = debuggee.detach if keep else debuggee.end
            leave_program()
        elif keep and verb != "attach":
            print(f"tdebug: to return, use: tdebug attach {debuggee.address}", file=sys.stderr)
        return (verb == "diff" and _diff_status(lines.run("compare", quiet=True))) or lines.exit_status()
    except SystemExit as signalled:
        keep |= signalled.code == 128 + signal.SIGHUP
        return int(signalled.code or 0)
    finally:
        if not keep:
            debuggee.end()
