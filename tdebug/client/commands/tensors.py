"""Commands that show one tensor."""

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.commands import breakpoints, calls
from tdebug.client.data import tensor_data
from tdebug.client.syntax import Arguments, Option, flag, number, optional_expression, per_axis
from tdebug.protocol import requests
from tdebug.protocol.tensors import LANDMARKS, Axes, Landmark
from tdebug.render import pictures, plots, reports, tensors
from tdebug.render.text import DIM, wrap

group = CommandGroup()
VALUE_ROWS = 12
HISTOGRAM_LINES = 10


def _index(text: str) -> list[int]:
    return [position or 0 for position in per_axis(text)]


def _index_or_landmark(text: str) -> list[int] | Landmark:
    return text if text in LANDMARKS else _index(text)


GRID_AXES = Option("--axes", per_axis, "ROW,COLUMN")
GRID_CORNER = Option("--at", _index_or_landmark, "I,J,...|min|max|nan")
LOG = flag("--log")
CHANNEL = Option("--channel", number, "N")
PAGE = Option("--page", number, "N")
ENERGY, SHARED = flag("--energy"), flag("--shared")
MAP_AXES = Option("--axes", lambda text: Axes(*[None, None, *per_axis(text)][-3:]), "TILE,ROW,COLUMN")
MAP_INDEX = Option("--at", _index, "I,J,...")


@group.command("info", "Layout and statistics of a tensor, or of the current call's tensors.", optional_expression())
def info(context: CommandContext, arguments: Arguments) -> CommandResult:
    if arguments.text in ("breakpoints", "break", "b"):
        return breakpoints.breaks(context, arguments)
    if arguments.text == "locals" and not context.ask(requests.HasVariable("locals", context.at)):
        return calls.locals_(context, Arguments())
    if arguments.text:
        found = context.resolve(arguments.text)
        lines = tensors.facts(found, context.width)
        return CommandResult(lines, {"tensor": tensor_data(found)}, pane="tensor", tensor=found)
    detail = context.ask(requests.Describe(context.at))
    lines = [tensors.call_title(detail), *tensors.call_notes(detail, context.width)]
    lines += [line for each in detail.tensors for line in tensors.facts(each, context.width)]
    data = {"tensors": [tensor_data(each) for each in detail.tensors], "others": detail.others, "notes": detail.notes}
    return CommandResult(lines, data, pane="tensor")


@group.command("layout", "How a tensor's indices map to its storage.", optional_expression())
def layout(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.resolve(arguments.text)
    lines = [*tensors.facts(found, context.width), *tensors.strides(found, context.width)]
    return CommandResult(lines, {"tensor": tensor_data(found), "shares": found.shares})


@group.command("values", "A window of a tensor's elements.", optional_expression(GRID_AXES, GRID_CORNER))
def values(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.resolve(arguments.text)
    row, column = [None, None, *(arguments.get(GRID_AXES) or range(len(found.readable_shape)))][-2:]
    corner = arguments.get(GRID_CORNER) or []
    if isinstance(corner, str):
        corner = context.ask(requests.Locate(found.handle, corner))
    columns = context.width // tensors.CELL
    window = context.ask(requests.ReadWindow(found.handle, corner, row, column, VALUE_ROWS, columns))
    return CommandResult(tensors.grid(window, context.width), {"window": window})


@group.command("hist", "A histogram, or the value counts of an integer tensor.", optional_expression(LOG))
def hist(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.resolve(arguments.text)
    counted = context.ask(requests.ReadHistogram(found.handle, min(context.width, 100) - plots.MARGIN))
    lines = tensors.facts(found, context.width)
    lines += tensors.histogram(counted, context.width, HISTOGRAM_LINES, LOG in arguments)
    return CommandResult(lines, {"tensor": tensor_data(found), "histogram": counted}, pane="tensor", tensor=found)


@group.command(
    "map",
    "A tensor as a picture. An axis of - is left out.",
    optional_expression(CHANNEL, PAGE, ENERGY, SHARED, MAP_AXES, MAP_INDEX),
)
def map_(context: CommandContext, arguments: Arguments) -> CommandResult:
    found, terminal = context.resolve(arguments.text), context.terminal
    request = requests.ReadPicture(
        found.handle,
        context.width,
        context.height,
        axes=arguments.get(MAP_AXES),
        index=arguments.get(MAP_INDEX) or [],
        page=(arguments.get(PAGE) or 1) - 1,
        by_energy=ENERGY in arguments,
        channel=arguments.get(CHANNEL),
        half_blocks=terminal.pixels,
        shared=SHARED in arguments,
        ticks=True,
    )
    picture = context.ask(request)
    lines = [*pictures.heading(found.name, picture, context.width), *pictures.draw(picture, terminal)]
    lines += pictures.legend(picture, terminal, context.width)
    lines += [line for note in found.notes for line in wrap(note, context.width, DIM)]
    data = {"tensor": tensor_data(found), "map": picture}
    return CommandResult(lines, data, pane="" if arguments.options else "map", tensor=found)


@group.command("origin", "Which op and line produced a tensor, from what, and what used it.", optional_expression())
def origin(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.ask(requests.ReadOrigin(context.resolve(arguments.text).handle))
    operands = [{"tensor": tensor_data(each), "from": maker} for each, maker in found.operands]
    data = {"origin": found.producer, "operands": operands, "consumers": found.consumers}
    return CommandResult(reports.origin_lines(found, context.width), data, call=found.producer.call)
