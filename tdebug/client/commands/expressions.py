"""Commands that evaluate the user's Python."""

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.data import display_data, evaluation_data
from tdebug.client.syntax import EXPRESSION, Arguments, Syntax, optional_expression
from tdebug.protocol import requests
from tdebug.protocol.views import Evaluation
from tdebug.render.tensors import evaluation_lines

group = CommandGroup()


def evaluate(context: CommandContext, request: requests.Request[Evaluation]) -> CommandResult:
    evaluation = context.ask(request)
    return CommandResult(evaluation_lines(evaluation, context.width), evaluation_data(evaluation))


@group.command("print p", "A tensor's summary and first values, or anything else's repr.", EXPRESSION)
def print_(context: CommandContext, arguments: Arguments) -> CommandResult:
    return evaluate(context, requests.Evaluate(arguments.text, context.at))


@group.command(
    "set",
    "Replace (part of) x, out, grad_out or a parameter; the run goes on with it.",
    Syntax("NAME[INDEX] = EXPR", required=True, completes="python"),
)
def set_(context: CommandContext, arguments: Arguments) -> CommandResult:
    return evaluate(context, requests.Assign(arguments.text, context.at))


def _change_displays(context: CommandContext, request: requests.Display) -> CommandResult:
    displays = context.ask(request)
    lines = [line for each in displays for line in evaluation_lines(each, context.width, named=True)]
    return CommandResult(lines, {"displays": [*map(display_data, displays)]})


@group.command("display", "Show an expression at every stop.", optional_expression())
def display(context: CommandContext, arguments: Arguments) -> CommandResult:
    return _change_displays(context, requests.Display(add=arguments.text))


@group.command("undisplay", "Stop showing that display, or all.", Syntax("N"))
def undisplay(context: CommandContext, arguments: Arguments) -> CommandResult:
    return _change_displays(context, requests.Display(remove=arguments.text))
