"""Commands that move the program."""

from functools import partial

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.data import stop_data
from tdebug.client.syntax import NOTHING, PATTERN, Arguments, Syntax, flag, optional_expression, unquoted
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render import reports

group = CommandGroup()
OP, LINE = flag("--op"), flag("--line")


def current_stop(context: CommandContext) -> CommandResult:
    status = context.debuggee.status
    if status.state == "refused":
        raise Refusal(status.activity)
    if status.stop is None or status.state not in ("paused", "exited"):
        return CommandResult(moved=True)
    lines = reports.stop_lines(status.stop, context.width, status.kind == "run")
    return CommandResult(lines, {"stop": stop_data(status.stop)}, moved=True)


def _resume(context: CommandContext, request: requests.Request[None]) -> CommandResult:
    context.debuggee.resume(request, context.move_timeout)
    return current_stop(context)


def _move(move: requests.Move, context: CommandContext, arguments: Arguments) -> CommandResult:
    return _resume(context, requests.Resume(move, unquoted(arguments.text)))


def _add_move(move: requests.Move, short_form: str, summary: str, syntax: Syntax = NOTHING) -> None:
    group.command(f"{move} {short_form}", summary, syntax)(partial(_move, move))


_add_move("step", "s", "To the next hook: before or after any module, in forward or backward.")
_add_move("next", "n", "Over one whole module.")
_add_move("layer", "", "To the end of the next module that has no module inside it.")
_add_move("stepi", "si", "One tensor op in forward, one autograd node in backward.")
_add_move("finish", "", "To the end of the innermost module that is still running.")
_add_move("continue", "c", "To the next breakpoint or fault, or the end of forward or of backward.")
_add_move("until", "", "To the end of the next matching module.", PATTERN)
group.command("nextline", "To the next Python line in this frame.", yields_to_variable=True)(partial(_move, "nextline"))
group.command("stepline", "To the next Python line, also in a function or forward that this one calls.", NOTHING, True)(
    partial(_move, "stepline")
)


@group.command("back", "One hook backwards through the recording. Or one op, or one line.", Syntax(options=(OP, LINE)))
def back(context: CommandContext, arguments: Arguments) -> CommandResult:
    if OP in arguments and LINE in arguments:
        raise Refusal("usage: back [--op|--line]")
    return _move("back_op" if OP in arguments else "back_line" if LINE in arguments else "back", context, arguments)


@group.command(
    "backward",
    "Run on to the first module of backward. With EXPR, show that scalar's gradients.",
    optional_expression(),
)
def backward(context: CommandContext, arguments: Arguments) -> CommandResult:
    if not arguments.text:
        return _move("backward", context, arguments)
    debuggee = context.debuggee
    serials = {debuggee.current: debuggee.status.serial}
    debuggee.ask(requests.BackwardFrom(arguments.text, context.at))
    debuggee.wait(serials)
    return current_stop(context)


@group.command("restart", "Load the file again and start over, with the same inputs, seed and breakpoints.")
def restart(context: CommandContext, _: Arguments) -> CommandResult:
    debuggee = context.debuggee
    if debuggee.status.state == "running":
        debuggee.interrupt()
        debuggee.wait(timeout=5)
    return _resume(context, requests.Restart())
