"""Commands that say where to stop."""

from functools import partial
from typing import Literal

from rich.text import Text

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments, Syntax, flag, numbers, unquoted
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import CATCHABLE, Breakpoint
from tdebug.render import reports
from tdebug.render.text import DIM, SUSPECT, wrap

group = CommandGroup()
BEFORE, BACKWARD = flag("--before"), flag("--backward")
_DEFAULTS = flag("--after", listed=False), flag("--forward", listed=False)
_BREAK = Syntax("PATTERN", required=True, completes="modules", options=(BEFORE, BACKWARD, *_DEFAULTS), conditional=True)


def _add(temporary: bool, context: CommandContext, arguments: Arguments) -> CommandResult:
    wanted = Breakpoint(
        pattern=unquoted(arguments.text),
        when="before" if BEFORE in arguments else "after",
        phase="backward" if BACKWARD in arguments else "forward",
        condition=arguments.condition,
        temporary=temporary,
    )
    point = context.debuggee.ask_all(requests.AddBreakpoint(wanted))
    warning = wrap(point.note, context.width, SUSPECT) if point.note else []
    return CommandResult([reports.breakpoint_line(point), *warning], {"breakpoint": point})


group.command("break b", "Stop at a module path, glob, class or FILE:LINE.", _BREAK)(partial(_add, False))
group.command("tbreak", "The same, once.", _BREAK)(partial(_add, True))


def command_that_sets(point: Breakpoint) -> str:
    words = ["tbreak" if point.temporary else "break"]
    if point.when == "before":
        words.append(BEFORE.name)
    if point.phase == "backward":
        words.append(BACKWARD.name)
    words.append(point.pattern)
    if point.condition:
        words += ["if", point.condition]
    return " ".join(words)


@group.command("breaks", "List the breakpoints.")
def breaks(context: CommandContext, _: Arguments) -> CommandResult:
    points = context.debuggee.status.breakpoints
    lines = [*map(reports.breakpoint_line, points)] or [Text("no breakpoints", DIM)]
    return CommandResult(lines, {"breakpoints": points})


def _change(how: Literal["delete", "enable", "disable"], context: CommandContext, given: Arguments) -> CommandResult:
    context.debuggee.ask_all(requests.ChangeBreakpoints(how, numbers(given.text)))
    return breaks(context, given)


group.command("delete", "Delete these breakpoints, or all.", Syntax("N..."))(partial(_change, "delete"))
group.command("enable", "Enable these breakpoints, or all.", Syntax("N..."))(partial(_change, "enable"))
group.command("disable", "Disable these breakpoints, or all.", Syntax("N..."))(partial(_change, "disable"))


@group.command("ignore", "Pass breakpoint N this many times.", Syntax("N COUNT", required=True))
def ignore(context: CommandContext, arguments: Arguments) -> CommandResult:
    if len(given := numbers(arguments.text)) != 2:
        raise Refusal("usage: ignore N COUNT")
    context.debuggee.ask_all(requests.ChangeBreakpoints("ignore", given[:1], given[1]))
    return breaks(context, arguments)


@group.command(
    "catch", "Whether to stop at a NaN or Inf, a raised exception, or a loop's finding.", Syntax("KIND on|off")
)
def catch(context: CommandContext, arguments: Arguments) -> CommandResult:
    kind, *switch = arguments.text.split() or ["nonfinite"]
    if kind not in CATCHABLE or switch not in ([], ["on"], ["off"]):
        raise Refusal(f"usage: catch KIND on|off, where KIND is one of {', '.join(CATCHABLE)}")
    on = context.debuggee.ask_all(requests.Catch(switch != ["off"] if arguments.text else None, kind))
    return CommandResult([Text(f"catch {kind} is {'on' if on else 'off'}")], {"value": on})
