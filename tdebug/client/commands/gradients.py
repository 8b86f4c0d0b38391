"""Commands about autograd: gradients and the graph."""

from typing import Literal

from rich.text import Text

from tdebug.client.command import ROW_LIMIT, CommandContext, CommandGroup, CommandResult, rows_left_out
from tdebug.client.commands.expressions import evaluate
from tdebug.client.syntax import EXPRESSION, Arguments, Option, Syntax, choice, flag, number, optional_expression
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render import rows
from tdebug.render.text import DIM

group = CommandGroup()
GradientOrder = Literal["depth", "norm", "ratio", "name"]
GRADIENT_ORDERS: tuple[GradientOrder, ...] = ("depth", "norm", "ratio", "name")
SORT = choice("--sort", GRADIENT_ORDERS)
ACTIVATIONS = flag("--activations")
DEPTH = Option("--depth", number, "N")
PLOT_LINES = 8


@group.command(
    "grad", "The gradient of any tensor of the run. Before backward, it is shown when it arrives.", EXPRESSION
)
def grad(context: CommandContext, arguments: Arguments) -> CommandResult:
    return evaluate(context, requests.GradientOf(arguments.text, context.at))


@group.command("grads", "Gradient norms across the model.", Syntax(options=(SORT, ACTIVATIONS)))
def grads(context: CommandContext, arguments: Arguments) -> CommandResult:
    order, activations = arguments.get(SORT) or GRADIENT_ORDERS[0], ACTIVATIONS in arguments
    flow = context.ask(requests.ReadGradients(0, ROW_LIMIT, order, activations))
    width = min(context.width, 100)
    lines = rows.gradient_plots(flow, width, PLOT_LINES, context.terminal)
    lines.append(rows.gradient_heading(width, activations, order))
    lines += [rows.gradient_row(row, width) for row in flow.rows] + rows_left_out(flow.total - len(flow.rows))
    data = {"gradients": flow.rows, "scalar": flow.scalar}
    return CommandResult(lines, data, pane="" if arguments.options else "gradients")


@group.command(
    "graph", "The autograd graph. `graph export FILE` writes DOT, SVG, PNG or PDF.", optional_expression(DEPTH)
)
def graph(context: CommandContext, arguments: Arguments) -> CommandResult:
    if arguments.text.split()[:1] == ["export"]:
        if not (file := arguments.text.removeprefix("export").strip()):
            raise Refusal("usage: graph export FILE")
        return context.write_file(requests.ExportGraph(context.path(file)))
    found = context.resolve(arguments.text) if arguments.text else None
    handle = found.handle if found else None
    listed = context.ask(requests.ReadGraph(handle, context.at, 0, 2 * ROW_LIMIT, arguments.get(DEPTH)))
    lanes = max((len(row.lanes) for row in listed.rows), default=0)
    lines = [rows.graph_row(row, context.width, lanes) for row in listed.rows] or [Text("no graph has been built", DIM)]
    lines += rows_left_out(listed.total - len(listed.rows))
    return CommandResult(lines, {"graph": listed.rows}, pane="graph", tensor=found)
