"""Commands that list the calls, choose one, and show its source."""

from functools import partial

from rich.text import Text

from tdebug.client.command import ROW_LIMIT, CommandContext, CommandGroup, CommandResult, rows_left_out
from tdebug.client.data import stop_data, variable_data
from tdebug.client.syntax import PATTERN, Arguments, Syntax, flag, number, unquoted
from tdebug.protocol import requests
from tdebug.render import reports, rows, source
from tdebug.render.text import DIM, SUSPECT, fit

group = CommandGroup()
FORWARD = flag("--forward")
NUMBER_COLUMN = 8
SOURCE_LINES = 11


@group.command(
    "calls", "The calls so far, and those to come; only matching ones with TEXT.", Syntax("TEXT", completes="modules")
)
def calls(context: CommandContext, arguments: Arguments) -> CommandResult:
    stop = context.debuggee.status.stop
    stopped_at = stop.call if stop else None
    listed = context.ask(requests.ListCalls(0, ROW_LIMIT, stopped_at, arguments.text))
    width = min(context.width, 100) - NUMBER_COLUMN
    columns = rows.call_columns(width, listed.rows)
    names = "".join(column.rjust(rows.NUMBER) for column in columns)
    lines = [Text(fit("   call", NUMBER_COLUMN + width - len(names)) + names, DIM)]
    if listed.dropped:
        lines.append(Text(f"{listed.dropped} earlier calls were dropped", SUSPECT))
    for row in listed.rows:
        label = "" if row.call is None else f"#{row.call}"
        line = rows.call_row(row, width, columns, current=row.call is not None and row.call == stopped_at)
        lines.append(Text.assemble((label.rjust(NUMBER_COLUMN - 1), DIM), " ", line))
    lines += rows_left_out(listed.total - len(listed.rows))
    return CommandResult(lines, {"calls": listed.rows, "dropped": listed.dropped})


@group.command("unfold", "Show the current module's ops among the calls, or the current op's ATen calls.")
def unfold(context: CommandContext, arguments: Arguments) -> CommandResult:
    context.ask(requests.Fold(context.at, True))
    return calls(context, arguments)


@group.command("where bt", "The stack of module calls, and of the frames around them; at a line, of the frames.")
def where(context: CommandContext, _: Arguments) -> CommandResult:
    stack, stop = context.ask(requests.Stack(context.at)), context.debuggee.status.stop
    links = stack.frames if stack.at_line else [*stack.calls, *stack.frames]
    lines = reports.stack_lines(links, context.width) or [Text("outside any module", DIM)]
    return CommandResult(lines, {"stack": stack.calls, "frames": stack.frames, "stop": stop and stop_data(stop)})


def _select(context: CommandContext, request: requests.Select) -> CommandResult:
    link = context.ask(request)
    return CommandResult(reports.link_lines(link, context.width), {"call": link}, call=link.visit or link.call)


def _climb(direction: int, context: CommandContext, arguments: Arguments) -> CommandResult:
    return _select(context, requests.Select(up=direction * number(arguments.text or "1"), at=context.at))


group.command("up", "Look at the call or frame around this one.", Syntax("N"))(partial(_climb, 1))
group.command("down", "Look at the call or frame inside this one again.", Syntax("N"))(partial(_climb, -1))


@group.command("select", "Look at the latest call of a module, or at call #N.", PATTERN)
def select(context: CommandContext, arguments: Arguments) -> CommandResult:
    return _select(context, requests.Select(pattern=unquoted(arguments.text)))


@group.command(
    "list l",
    "The source around the current line, or the module's own forward, with what each line assigned or returned.",
    Syntax(options=(FORWARD,)),
)
def list_(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.ask(requests.ReadSource(context.at, FORWARD in arguments, SOURCE_LINES))
    first = found.line if found.end else max(1, min(found.line - SOURCE_LINES // 2, found.total - SOURCE_LINES + 1))
    shown = range(first, min(max(first + SOURCE_LINES - 1, found.end), found.total) + 1)
    lines = source.listing(found, context.width, shown)
    listed = [
        {"line": line.number, "text": line.text, "values": [*map(variable_data, line.values)]}
        for line in found.lines
        if line.number in shown
    ]
    text = "\n".join(line.plain for line in lines)
    return CommandResult(lines, {"file": found.file, "line": found.line, "text": text, "lines": listed})


@group.command(
    "locals",
    "The frame's variables, or everything in one of them.",
    Syntax("NAME", completes="python"),
    yields_to_variable=True,
)
def locals_(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.ask(requests.ReadVariables(context.at, arguments.text))
    data = {"function": found.function, "file": found.file, "line": found.line}
    return CommandResult(
        source.variable_lines(found, context.width), data | {"locals": [*map(variable_data, found.variables)]}
    )
