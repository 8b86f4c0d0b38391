"""Commands about the program as a whole: its ranks, and leaving it."""

from typing import Any

from msgspec.structs import asdict
from rich.text import Text

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.connection import Connection
from tdebug.client.data import stop_data
from tdebug.client.ranks import by_place, named
from tdebug.client.syntax import Arguments, Syntax, number
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render.stacks import stack_lines
from tdebug.render.text import DIM, SUSPECT, flow, wrap

group = CommandGroup()


@group.command("rank", "List the ranks by where they are, or look at one.", Syntax("N"))
def rank(context: CommandContext, arguments: Arguments) -> CommandResult:
    debuggee = context.debuggee
    if arguments.text:
        wanted = number(arguments.text)
        chosen = next((each for each in debuggee.ranks if (each.status.rank or 0) == wanted), None)
        if chosen is None:
            raise Refusal(f"rank {wanted} is not attached; if it is on another machine, attach with --host")
        debuggee.select(chosen)
    lines = []
    for place, ranks in by_place(debuggee.ranks).items():
        label = Text(f"{'▶' if debuggee.current in ranks else ' '} {named(ranks)}", "bold")
        details = [Text(part, DIM) for part in (*place.details, _hosts(ranks))]
        first, *rest = flow([label, place.position, Text(place.trouble, SUSPECT), *details], context.width - 4)
        lines += [first, *(Text("    ") + line for line in rest)]
    for reason in debuggee.unreached:
        lines += wrap(reason, context.width, SUSPECT, "  ")
    return CommandResult(lines, {"rank": debuggee.status.rank, "ranks": [*map(_rank_data, debuggee.ranks)]})


def _hosts(ranks: list[Connection]) -> str:
    hosts = list(dict.fromkeys(each.host for each in ranks if each.host))
    return f"on {len(hosts)} hosts" if hosts[3:] else f"on {', '.join(hosts)}" if hosts else ""


def _rank_data(rank: Connection) -> dict[str, Any]:
    status = rank.status
    state = "lost" if rank.lost else "slow" if rank.slow else status.state
    stop = status.stop if state in ("paused", "exited") else None
    data = {"rank": status.rank, "state": state, "stop": stop and stop_data(stop)}
    return data | {key: value for key, value in (("host", rank.host), ("trouble", rank.trouble)) if value}


@group.command(
    "stacks",
    "Every rank's and thread's Python stack, and the collective it waits in; all has the libraries' frames too. "
    "It works while the program runs.",
    Syntax("all"),
    yields_to_variable=True,
)
def stacks(context: CommandContext, arguments: Arguments) -> CommandResult:
    if arguments.text not in ("", "all"):
        raise Refusal("write stacks, or stacks all")
    replies = context.debuggee.ask_each(requests.ReadStacks())
    found = {rank.status.rank: str(reply) if isinstance(reply, Refusal) else reply for rank, reply in replies.items()}
    data = [
        {"rank": rank, **({"error": each} if isinstance(each, str) else asdict(each))} for rank, each in found.items()
    ]
    return CommandResult(stack_lines(found, context.width, bool(arguments.text)), {"stacks": data})


@group.command("detach", "Leave the program as it is, paused or running.")
def detach(context: CommandContext, _: Arguments) -> CommandResult:
    return CommandResult(data={"id": context.debuggee.current.folder.id}, leave="detach")


@group.command("quit q exit", "End the program and leave.")
def quit_(context: CommandContext, _: Arguments) -> CommandResult:
    return CommandResult(leave="quit")
