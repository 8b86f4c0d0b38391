"""Commands that move the program, and breakpoints."""

import re
from functools import partial

from rich.text import Text

from tdebug.client.console import Console, Result, command
from tdebug.client.data import stop_data
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Move, Request
from tdebug.protocol.views import Breakpoint
from tdebug.render import reports
from tdebug.render.text import DIM, SUSPECT, flow, wrap


def stopped(console: Console) -> Result:
    status = console.debuggee.status
    if status.state == "refused":
        raise Refusal(status.activity)
    if status.stop is None or status.state not in ("paused", "exited"):
        return Result(moved=True)
    lines = reports.stop_lines(status.stop, console.width, status.kind == "run")
    return Result(lines, {"stop": stop_data(status.stop)}, moved=True)


def _resume(console: Console, request: Request[None]) -> Result:
    console.debuggee.resume(request, console.move_timeout)
    return stopped(console)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _move(move: Move, console: Console, argument: str) -> Result:
    return _resume(console, requests.Resume(move, _unquoted(argument)))


_MOVES: list[tuple[Move, str, str]] = [
    ("step", "s", "To the next hook: before or after any module, in forward or backward."),
    ("next", "n", "Over one whole module."),
    ("layer", "", "To the end of the next module that has no module inside it."),
    ("stepi", "si", "One tensor op in forward, one autograd node in backward."),
    ("finish", "", "To the end of the innermost module that is still running."),
    ("continue", "c", "To the next breakpoint or fault, or the end of forward or of backward."),
    ("back", "", "One hook backwards through the recording."),
]
for _name, _alias, _summary in _MOVES:
    command(f"{_name} {_alias}", "", _summary)(partial(_move, _name))
command("until", "PATTERN", "To the end of the next matching module.", "modules")(partial(_move, "until"))


@command(
    "backward", "[EXPR]", "Run on to the first module of backward. With EXPR, show that scalar's gradients.", "python"
)
def backward(console: Console, expression: str) -> Result:
    if not expression:
        return _move("backward", console, "")
    serial = console.debuggee.status.serial
    console.debuggee.ask(requests.BackwardFrom(expression, console.at))
    console.debuggee.wait([serial if rank is console.debuggee.current else -1 for rank in console.debuggee.ranks])
    return stopped(console)


@command("restart", "", "Load the file again and start over, with the same inputs, seed and breakpoints.")
def restart(console: Console, _: str) -> Result:
    debuggee = console.debuggee
    if debuggee.status.state == "running":
        debuggee.interrupt()
        debuggee.wait(timeout=5)
    return _resume(console, requests.Restart())


def _add_breakpoint(temporary: bool, console: Console, argument: str) -> Result:
    place, *condition = re.split(r"\s+if\b\s*", argument, maxsplit=1)
    flags = re.findall(r"(?<!\S)--\S*", place)
    pattern = re.sub(r"(?<!\S)--\S*", "", place).strip()
    if unknown := set(flags) - {"--before", "--after", "--backward", "--forward"}:
        raise Refusal(f"unknown option {unknown.pop()}; there are --before and --backward")
    if not pattern or condition == [""]:
        raise Refusal("name a module path, a glob, a class or FILE:LINE, and after `if` a condition")
    point = Breakpoint(
        pattern=_unquoted(pattern), when="before" if "--before" in flags else "after", temporary=temporary,
        phase="backward" if "--backward" in flags else "forward", condition="".join(condition),
    )  # fmt: skip
    point = console.debuggee.ask_all(requests.AddBreakpoint(point))
    warning = wrap(point.note, console.width, SUSPECT) if point.note else []
    return Result([reports.breakpoint_line(point), *warning], {"breakpoint": point})


_BREAK = "[--before] [--backward] PATTERN [if EXPR]"
command("break b", _BREAK, "Stop at a module path, glob, class or FILE:LINE.", "modules")(
    partial(_add_breakpoint, False)
)
command("tbreak", _BREAK, "The same, once.", "modules")(partial(_add_breakpoint, True))


@command("breaks", "", "List the breakpoints.")
def breaks(console: Console, _: str) -> Result:
    points = console.debuggee.status.breakpoints
    return Result([*map(reports.breakpoint_line, points)] or [Text("no breakpoints", DIM)], {"breakpoints": points})


def _numbers(argument: str) -> list[int]:
    words = argument.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 16 for word in words):
        raise Refusal(f"expected numbers, as `breaks` lists them, but got {argument!r}")
    return [int(word) for word in words]


def _change(action: str, console: Console, argument: str) -> Result:
    console.debuggee.ask_all(requests.ChangeBreakpoints(action, _numbers(argument)))  # type: ignore[arg-type]
    return breaks(console, "")


for _action in ("delete", "enable", "disable"):
    command(_action, "[N...]", f"{_action.capitalize()} these breakpoints, or all.")(partial(_change, _action))


@command("ignore", "N COUNT", "Pass breakpoint N this many times.")
def ignore(console: Console, argument: str) -> Result:
    if len(numbers := _numbers(argument)) != 2:
        raise Refusal("usage: ignore N COUNT")
    console.debuggee.ask_all(requests.ChangeBreakpoints("ignore", numbers[:1], numbers[1]))
    return breaks(console, "")


@command("catch", "[nonfinite on|off]", "Whether to stop once a NaN or Inf is certain to do harm.")
def catch(console: Console, argument: str) -> Result:
    choices = {"": None, "nonfinite": True, "nonfinite on": True, "nonfinite off": False}
    if (choice := " ".join(argument.split())) not in choices:
        raise Refusal("usage: catch nonfinite on|off")
    on = console.debuggee.ask_all(requests.Catch(choices[choice]))
    return Result([Text(f"catch nonfinite is {'on' if on else 'off'}")], {"value": on})


@command("where bt", "", "The stack of module calls.")
def where(console: Console, _: str) -> Result:
    links = console.debuggee.ask(requests.Stack(console.at))
    stop = console.debuggee.status.stop
    lines = reports.stack_lines(links, console.width) or [Text("outside any module", DIM)]
    return Result(lines, {"stack": links, "stop": stop and stop_data(stop)})


def _selected(console: Console, request: requests.Select) -> Result:
    link = console.debuggee.ask(request)
    return Result(reports.link_lines(link, console.width), {"call": link}, call=link.call)


def _climb(direction: int, console: Console, argument: str) -> Result:
    if console.at is not None:
        console.debuggee.ask(requests.Select(pattern=f"#{console.at}"))
    return _selected(console, requests.Select(up=direction * (_numbers(argument) or [1])[0]))


command("up", "[N]", "Look at the call around this one.")(partial(_climb, 1))
command("down", "[N]", "Look at the call inside this one again.")(partial(_climb, -1))


@command("select", "PATTERN", "Look at the latest call of a module, or at call #N.", "modules")
def select(console: Console, pattern: str) -> Result:
    return _selected(console, requests.Select(pattern=_unquoted(pattern)))


@command("rank", "[N]", "List the ranks, or look at one.")
def rank(console: Console, argument: str) -> Result:
    debuggee = console.debuggee
    if argument:
        chosen = [rank for rank in debuggee.ranks if [rank.status.rank or 0] == _numbers(argument)]
        if not chosen:
            raise Refusal(f"rank {argument} is not on this machine")
        debuggee.current = chosen[0]
        debuggee.on_change()
    lines, ranks = [], []
    for each in debuggee.ranks:
        status = each.status
        stop = status.stop if status.state in ("paused", "exited") else None
        label = Text(f"{'▶' if each is debuggee.current else ' '} rank {status.rank or 0}", "bold")
        lines += flow([label, reports.position(stop) if stop else status.state], console.width)
        ranks.append({"rank": status.rank, "state": status.state, "stop": stop and stop_data(stop)})
    return Result(lines, {"rank": debuggee.status.rank, "ranks": ranks})


@command("detach", "", "Leave the program as it is, paused or running.")
def detach(console: Console, _: str) -> Result:
    return Result(data={"id": console.debuggee.current.folder.id}, leave="detach")


@command("quit q exit", "", "End the program and leave.")
def quit_(console: Console, _: str) -> Result:
    return Result(leave="quit")
