"""Every command by name, and `help`."""

import shlex

from rich.text import Text

from tdebug.client.command import Command, CommandContext, CommandGroup, CommandResult
from tdebug.client.commands import (
    breakpoints,
    calls,
    compare,
    expressions,
    files,
    findings,
    gradients,
    meaning,
    moving,
    profile,
    program,
    rewinding,
    tensors,
    timeline,
)
from tdebug.client.syntax import Arguments, Syntax
from tdebug.protocol.options import Refusal
from tdebug.render.text import DIM, definition, wrap

group = CommandGroup()
SUMMARY_COLUMN = 22


@group.command("help h", "These commands, or one of them.", Syntax("COMMAND"))
def help_(context: CommandContext, arguments: Arguments) -> CommandResult:
    name = arguments.text
    if name and name not in COMMANDS:
        raise Refusal(f"there is no command {shlex.quote(name)}")
    lines = _describe(COMMANDS[name], context.width) if name else help_lines(context.width)
    return CommandResult(lines, {"text": "\n".join(line.plain for line in lines)})


def help_lines(width: int) -> list[Text]:
    lines = [line for command in ALL_COMMANDS for line in _describe(command, width)]
    return lines + wrap("Any other line is Python; a leading ! forces that.", width, DIM)


def _describe(command: Command, width: int) -> list[Text]:
    term = Text.assemble((", ".join(command.names), "bold"), " ", (command.syntax.usage, DIM))
    return definition(term, command.summary, SUMMARY_COLUMN, width)


_SUBJECTS = (
    moving,
    breakpoints,
    calls,
    expressions,
    tensors,
    gradients,
    meaning,
    profile,
    timeline,
    rewinding,
    findings,
    compare,
    files,
    program,
)
ALL_COMMANDS = [*(command for subject in _SUBJECTS for command in subject.group), *group]
COMMANDS = {name: command for command in ALL_COMMANDS for name in command.names}
