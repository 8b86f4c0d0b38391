"""Commands about the program as a whole: its ranks, and leaving it."""

from rich.text import Text

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.data import stop_data
from tdebug.client.syntax import Arguments, Syntax, number
from tdebug.protocol.options import Refusal
from tdebug.render import reports
from tdebug.render.text import flow

group = CommandGroup()


@group.command("rank", "List the ranks, or look at one.", Syntax("N"))
def rank(context: CommandContext, arguments: Arguments) -> CommandResult:
    debuggee = context.debuggee
    if arguments.text:
        wanted = number(arguments.text)
        chosen = next((each for each in debuggee.ranks if (each.status.rank or 0) == wanted), None)
        if chosen is None:
            raise Refusal(f"rank {wanted} is not on this machine")
        debuggee.select(chosen)
    lines, ranks = [], []
    for each in debuggee.ranks:
        status = each.status
        stop = status.stop if status.state in ("paused", "exited") else None
        label = Text(f"{'▶' if each is debuggee.current else ' '} rank {status.rank or 0}", "bold")
        lines += flow([label, reports.position(stop) if stop else status.state], context.width)
        ranks.append({"rank": status.rank, "state": status.state, "stop": stop and stop_data(stop)})
    return CommandResult(lines, {"rank": debuggee.status.rank, "ranks": ranks})


@group.command("detach", "Leave the program as it is, paused or running.")
def detach(context: CommandContext, _: Arguments) -> CommandResult:
    return CommandResult(data={"id": context.debuggee.current.folder.id}, leave="detach")


@group.command("quit q exit", "End the program and leave.")
def quit_(context: CommandContext, _: Arguments) -> CommandResult:
    return CommandResult(leave="quit")
