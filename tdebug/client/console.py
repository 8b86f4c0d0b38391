"""One language for the console, `-c`, `--source` and the keys. A line that is no command is Python."""

import ast
import re
from contextlib import suppress

from tdebug.client.command import Command, CommandContext, CommandResult
from tdebug.client.commands.table import ALL_COMMANDS, COMMANDS
from tdebug.client.syntax import Arguments
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render.text import DIM, FAULT, wrap

_FIRST_WORD = re.compile(r"\s*:?([a-zA-Z]\w*)(.*)", re.DOTALL)
_PYTHON_FOLLOWS = re.compile(r"[(.\[,]|\s*([-+*/]?=)")


def split_command(line: str) -> tuple[Command, str]:
    found = _FIRST_WORD.fullmatch(line)
    if found and found[1] in COMMANDS and not _PYTHON_FOLLOWS.match(found[2]):
        return COMMANDS[found[1]], found[2].strip()
    return COMMANDS["print"], line.strip().removeprefix("!")


class Console(CommandContext):
    def run(self, line: str) -> CommandResult:
        command, rest = split_command(line)
        try:
            if command.yields_to_variable and self._uses_variable(line):
                return self._print_variable(line, command)
            return command.run(self, command.syntax.parse(command.name, rest))
        except Refusal as refusal:
            return CommandResult(wrap(str(refusal), self.width, FAULT), {"error": str(refusal)}, ok=False)

    def _uses_variable(self, line: str) -> bool:
        """Whether the line is Python whose first word is a variable of the user's."""
        found = _FIRST_WORD.fullmatch(line)
        try:
            ast.parse(line.strip())
            return found is not None and self.ask(requests.HasVariable(found[1], self.at))
        except (SyntaxError, ValueError, Refusal):  # A program that is running shows no variables.
            return False

    def _print_variable(self, line: str, command: Command) -> CommandResult:
        result: CommandResult = COMMANDS["print"].run(self, Arguments(line.strip()))
        note = f"{command.name} is your variable; for the command, type :{command.name}"
        result.lines += wrap(note, self.width, DIM)
        result.data["notes"] = [*result.data.get("notes", []), note]
        return result

    def complete(self, line: str) -> list[str]:
        """Whole lines that this one could become."""
        completes = split_command(line)[0].syntax.completes
        first = " " not in line.lstrip()
        modules = not first and completes == "modules" and " if " not in line
        word = re.search(r"\S*$" if modules else r"[\w.]*$", line)
        assert word is not None
        names = sorted(command.name for command in ALL_COMMANDS if first and command.name.startswith(line))
        if (word[0] or modules) and (first or completes):
            with suppress(Refusal):  # The program is running, or the name before the dot does not exist.
                names += self.ask(requests.Complete(word[0], modules, self.at))
        return [line[: word.start()] + name for name in dict.fromkeys(names)]
