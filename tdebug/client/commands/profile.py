"""`profile`."""

from msgspec.structs import asdict

from tdebug.client.command import ROW_LIMIT, CommandContext, CommandGroup, CommandResult, rows_left_out
from tdebug.client.syntax import Arguments, Option, Syntax, flag, number
from tdebug.protocol import requests
from tdebug.protocol.profile import column_named
from tdebug.render import profile as render
from tdebug.render.text import DIM, wrap

group = CommandGroup()
DEPTH, SORT, OWN = Option("--depth", number, "N"), Option("--sort", column_named, "COLUMN"), flag("--own")
USUAL_ROWS = 40
PLOT_LINES = 6


@group.command(
    "profile",
    "Parameters, FLOPs, time and memory by module. With --own, modules are ranked without their children.",
    Syntax(options=(DEPTH, SORT, OWN)),
    yields_to_variable=True,
)
def profile(context: CommandContext, arguments: Arguments) -> CommandResult:
    found, width = context.ask(requests.ReadProfile(True, context.at)), min(context.width, 150)
    depth, sort = arguments.get(DEPTH), arguments.get(SORT) or ("forward_s" if OWN in arguments else "")
    if OWN in arguments:
        listed = [row for row in render.ranking(found, sort) if depth is None or render.depth_of(row.label) <= depth]
        rows = listed[:USUAL_ROWS]
    else:
        listed = [row for row in render.tree(found, ROW_LIMIT if depth is None else depth, sort) if not row.is_own]
        rows = render.tree(found, render.depth_that_fits(found, USUAL_ROWS) if depth is None else depth, sort)
    lines = render.figures(found.modules[0], width) + render.table(found, rows[:ROW_LIMIT], width, sort)
    lines += rows_left_out(len(listed) - len(rows) if OWN in arguments else len(rows) - ROW_LIMIT)
    if depth is None and any(row.fold == "closed" for row in rows):
        lines += wrap("--depth N unfolds more; --own ranks the modules.", width, DIM)
    lines += render.memory_lines(found, width, PLOT_LINES) + render.notes(found, width)
    data = {"version": 1, **asdict(found), "modules": [row.module for row in listed]}
    return CommandResult(lines, data, pane="" if arguments.options else "profile")
