"""Commands that show, change or write tensors, and the panes as text."""

import os
import re
import shlex

from rich.text import Text

from tdebug.client import moving
from tdebug.client.console import COMMANDS, Console, Result, command
from tdebug.client.data import shown_data, tensor_data
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Axes, TensorInfo
from tdebug.protocol.views import Evaluation
from tdebug.render import pictures, plots, reports, rows, tensors
from tdebug.render.text import DIM, SUSPECT, fit, wrap

LISTED = 5000


def _shown(console: Console, shown: Evaluation) -> Result:
    return Result(tensors.shown(shown, console.width), shown_data(shown))


def _resolve(console: Console, expression: str) -> TensorInfo:
    return console.debuggee.ask(requests.Resolve(expression, console.at))


def _options(argument: str, *known: str) -> tuple[str, dict[str, str]]:
    """Takes `--flag` and `--name VALUE` out of an argument. A known name that takes a value ends in `=`."""
    found = {}
    for name in known:
        pattern = rf"(?<!\S)--{name[:-1]}[= ]\s*(\S+)" if name.endswith("=") else rf"(?<!\S)--{name}()(?!\S)"
        if match := re.search(pattern, argument):
            found[name.rstrip("=")], argument = match[1], argument[: match.start()] + argument[match.end() :]
    if unknown := re.search(r"(?<!\S)--[a-z]\S*", argument):
        raise Refusal(f"unknown or incomplete option {unknown[0]}; there are: --{', --'.join(known).replace('=', '')}")
    return argument.strip(), found


def _integers(text: str) -> list[int | None]:
    parts = text.split(",") if text else []
    if not all(re.fullmatch(r"\d{1,12}|-", part) for part in parts):
        raise Refusal(f"expected numbers with commas between them, but got {text!r}")
    return [None if part == "-" else int(part) for part in parts]


def _path(text: str) -> str:
    """The program may be in another directory."""
    if text[:1] in "'\"" and text[:1] == text[-1:]:
        text = text[1:-1]
    return os.path.abspath(os.path.expanduser(text))


@command("print p", "EXPR", "A tensor's summary and first values, or anything else's repr.", "python")
def print_(console: Console, source: str) -> Result:
    return _shown(console, console.debuggee.ask(requests.Evaluate(source, console.at)))


@command("info", "[EXPR]", "Layout and statistics of a tensor, or of the current call's tensors.", "python")
def info(console: Console, expression: str) -> Result:
    if expression in ("breakpoints", "break", "b"):
        return moving.breaks(console, "")
    if expression:
        found = _resolve(console, expression)
        return Result(tensors.facts(found, console.width), {"tensor": tensor_data(found)}, pane="tensor", tensor=found)
    detail = console.debuggee.ask(requests.Describe(console.at))
    lines = [Text.assemble((detail.title, "bold"), "  ", (detail.settings, DIM)), *tensors.about(detail, console.width)]
    lines += [line for each in detail.tensors for line in tensors.facts(each, console.width)]
    data = {"tensors": [tensor_data(each) for each in detail.tensors], "others": detail.others, "notes": detail.notes}
    return Result(lines, data, pane="tensor")


@command("layout", "[EXPR]", "How a tensor's indices map to its storage.", "python")
def layout(console: Console, expression: str) -> Result:
    found = _resolve(console, expression)
    data = {"tensor": tensor_data(found), "shares": found.shares}
    return Result([*tensors.facts(found, console.width), *tensors.strides(found, console.width)], data)


@command(
    "values", "[EXPR] [--axes ROW,COLUMN] [--at I,J,...|min|max|nan]", "A window of a tensor's elements.", "python"
)
def values(console: Console, argument: str) -> Result:
    expression, options = _options(argument, "axes=", "at=")
    found = _resolve(console, expression)
    rank, at = len(found.readable_shape), options.get("at", "")
    axes = _integers(options.get("axes", "")) or [*range(rank)][-2:]
    row, column = [None, None, *axes][-2:]
    if at in ("min", "max", "nan"):
        corner = console.debuggee.ask(requests.Locate(found.handle, at))  # type: ignore[arg-type]
    else:
        corner = [place or 0 for place in _integers(at)]
    window = console.debuggee.ask(
        requests.ReadWindow(found.handle, corner, row, column, 12, console.width // tensors.CELL)
    )
    return Result(tensors.grid(window, console.width), {"window": window})


@command("hist", "[EXPR] [--log]", "A histogram, or the value counts of an integer tensor.", "python")
def hist(console: Console, argument: str) -> Result:
    expression, options = _options(argument, "log")
    found = _resolve(console, expression)
    counted = console.debuggee.ask(requests.ReadHistogram(found.handle, min(console.width, 100) - plots.MARGIN))
    lines = [*tensors.facts(found, console.width), *tensors.histogram(counted, console.width, 10, "log" in options)]
    return Result(lines, {"tensor": tensor_data(found), "histogram": counted}, pane="tensor", tensor=found)


@command(
    "map", "[EXPR] [--channel N] [--page N] [--energy] [--axes TILE,ROW,COLUMN] [--at I,J,...]",
    "A tensor as a picture. An axis of - is left out.", "python",
)  # fmt: skip
def map_(console: Console, argument: str) -> Result:
    expression, options = _options(argument, "channel=", "page=", "energy", "axes=", "at=")
    found = _resolve(console, expression)
    channel, page, axes, index = (_integers(options.get(name, "")) for name in ("channel", "page", "axes", "at"))
    request = requests.ReadPicture(
        found.handle, console.width, console.height, Axes(*[None, None, *axes][-3:]) if axes else None,
        [place or 0 for place in index], ((page or [1])[0] or 1) - 1, "energy" in options, (channel or [None])[0],
    )  # fmt: skip
    picture = console.debuggee.ask(request)
    lines = [*pictures.heading(found.name, picture, console.width), *pictures.draw(picture, console.terminal)]
    lines += pictures.legend(picture, console.terminal, console.width)
    return Result(lines, {"tensor": tensor_data(found), "map": picture}, pane="" if options else "map", tensor=found)


@command(
    "graph", "[EXPR] [--depth N]", "The autograd graph. `graph export FILE` writes DOT, SVG, PNG or PDF.", "python"
)
def graph(console: Console, argument: str) -> Result:
    if argument.split()[:1] == ["export"]:
        if not (file := argument.removeprefix("export").strip()):
            raise Refusal("usage: graph export FILE")
        said = console.debuggee.ask(requests.ExportGraph(_path(file)))
        return Result(wrap(said, console.width), {"text": said})
    expression, options = _options(argument, "depth=")
    found = _resolve(console, expression) if expression else None
    depth = (_integers(options.get("depth", "")) or [None])[0]
    listed = console.debuggee.ask(requests.ReadGraph(found.handle if found else None, console.at, 0, 2 * LISTED, depth))
    lanes = max((len(row.lanes) for row in listed.rows), default=0)
    lines = [rows.graph_row(row, console.width, lanes) for row in listed.rows] or [Text("no graph has been built", DIM)]
    return Result(lines + _more(listed.total - len(listed.rows)), {"graph": listed.rows}, pane="graph", tensor=found)


def _more(count: int) -> list[Text]:
    return [Text(f"and {count} more", DIM)] if count > 0 else []


@command("grads", "[--sort depth|norm|ratio|name] [--activations]", "Gradient norms across the model.")
def grads(console: Console, argument: str) -> Result:
    rest, options = _options(argument, "sort=", "activations")
    sort, activations = options.get("sort", "depth"), "activations" in options
    if rest or sort not in ("depth", "norm", "ratio", "name"):
        raise Refusal(f"usage: grads {COMMANDS['grads'].usage}")
    flow = console.debuggee.ask(requests.ReadGradients(0, LISTED, sort, activations))  # type: ignore[arg-type]
    width = min(console.width, 100)
    lines = [*rows.gradient_plots(flow, width, 8, console.terminal), rows.gradient_heading(width, activations, sort)]
    lines += [rows.gradient_row(row, width) for row in flow.rows] + _more(flow.total - len(flow.rows))
    return Result(lines, {"gradients": flow.rows, "scalar": flow.scalar}, pane="" if options else "gradients")


@command("calls", "[TEXT]", "The calls so far, and those to come; only matching ones with TEXT.", "modules")
def calls(console: Console, text: str) -> Result:
    debuggee = console.debuggee
    stop = debuggee.status.stop
    listed = debuggee.ask(requests.ListCalls(0, LISTED, stop.call if stop else None, text))
    width = min(console.width, 100) - 8
    columns = rows.call_columns(width, listed.rows)
    lines = [
        Text(
            fit("   call", width + 8 - rows.NUMBER * len(columns)) + "".join(f"{c:>{rows.NUMBER}}" for c in columns),
            DIM,
        )
    ]
    lines += [Text(f"{listed.dropped} earlier calls were dropped", SUSPECT)] * bool(listed.dropped)
    for row in listed.rows:
        number = Text("" if row.call is None else f"#{row.call}", DIM)
        number.align("right", 7)
        current = stop is not None and row.call is not None and row.call == stop.call
        lines.append(Text.assemble(number, " ", rows.call_row(row, width, columns, current)))
    return Result(lines + _more(listed.total - len(listed.rows)), {"calls": listed.rows, "dropped": listed.dropped})


@command("unfold", "", "Show the current module's ops among the calls, or the current op's ATen calls.")
def unfold(console: Console, _: str) -> Result:
    console.debuggee.ask(requests.Fold(console.at, True))
    return calls(console, "")


@command("findings", "", "What is wrong, where, why, and a likely fix.")
def findings(console: Console, _: str) -> Result:
    found = console.debuggee.ask(requests.ReadFindings())
    data = {"findings": found.findings, "checked": found.checked, "skipped": found.skipped}
    return Result(reports.diagnosis_lines(found, console.width), data, pane="findings")


@command("compare", "", "Under tdebug diff: where the two runs part.")
def compare(console: Console, _: str) -> Result:
    found = console.debuggee.ask(requests.ReadComparison())
    width = min(console.width, 100)
    lines = [rows.pair_heading(width), *(rows.pair_row(pair, width) for pair in found.calls), Text()]
    lines += [*rows.error_plot(found, width, 9, console.terminal), Text(), *rows.divergence(found, console.width)]
    return Result(lines, {"first_divergence": found.first_divergence, "calls": found.calls, "notes": found.notes})


@command(
    "grad", "EXPR", "The gradient of any tensor of the run. Before backward, it is shown when it arrives.", "python"
)
def grad(console: Console, expression: str) -> Result:
    return _shown(console, console.debuggee.ask(requests.GradientOf(expression, console.at)))


@command("origin", "[EXPR]", "Which op and line produced a tensor, from what, and what used it.", "python")
def origin(console: Console, expression: str) -> Result:
    found = console.debuggee.ask(requests.ReadOrigin(_resolve(console, expression).handle))
    operands = [{"tensor": tensor_data(each), "from": maker} for each, maker in found.operands]
    data = {"origin": found.producer, "operands": operands, "consumers": found.consumers}
    return Result(reports.origin_lines(found, console.width), data, call=found.producer.call)


@command("list l", "[--forward]", "The source around the current line, or the module's own forward.")
def list_(console: Console, argument: str) -> Result:
    source = console.debuggee.ask(requests.ReadSource(console.at, "forward" in _options(argument, "forward")[1]))
    lines = reports.source_lines(source, 11)
    return Result(lines, {"file": source.file, "line": source.line, "text": "\n".join(line.plain for line in lines)})


def _displays(console: Console, request: requests.Display) -> Result:
    shown = console.debuggee.ask(request)
    lines = [line for each in shown for line in tensors.shown(each, console.width, named=True)]
    return Result(lines, {"displays": [{"expression": each.expression, **shown_data(each)} for each in shown]})


@command("display", "[EXPR]", "Show an expression at every stop.", "python")
def display(console: Console, expression: str) -> Result:
    return _displays(console, requests.Display(add=expression))


@command("undisplay", "[N]", "Stop showing that display, or all.")
def undisplay(console: Console, which: str) -> Result:
    return _displays(console, requests.Display(remove=which))


@command(
    "set", "NAME[INDEX] = EXPR", "Replace (part of) x, out, grad_out or a parameter; the run goes on with it.", "python"
)
def set_(console: Console, statement: str) -> Result:
    return _shown(console, console.debuggee.ask(requests.Assign(statement, console.at)))


@command("dump", "EXPR FILE", "Write one tensor to .npy, .pt or .safetensors.", "python")
def dump(console: Console, argument: str) -> Result:
    parts = re.fullmatch(r"""(.+?)\s+("[^"]+"|'[^']+'|\S+)""", argument)
    if parts is None:
        raise Refusal("usage: dump EXPR FILE")
    said = console.debuggee.ask(requests.Dump(parts[1], _path(parts[2]), console.at))
    return Result(wrap(said, console.width), {"text": said})


@command("save", "FILE.tdb", "Write the whole recording, to open anywhere with tdebug FILE.tdb.")
def save(console: Console, file: str) -> Result:
    said = console.debuggee.ask(requests.Save(_path(file)))
    return Result(wrap(said, console.width), {"text": said})


@command("help h", "[COMMAND]", "These commands, or one of them.")
def help_(console: Console, name: str) -> Result:
    if name and name not in COMMANDS:
        raise Refusal(f"there is no command {shlex.quote(name)}")
    lines = []
    for each in [COMMANDS[name]] if name else dict.fromkeys(COMMANDS.values()):
        title = Text.assemble((", ".join(each.names), "bold"), " ", (each.usage, DIM))
        summary = wrap(each.summary, console.width, indent=" " * 22)
        if title.cell_len < 22:
            title.pad_right(22 - title.cell_len)
            title.append_text(summary.pop(0)[22:])
        lines += [title, *summary]
    lines += wrap("Any other line is Python; a leading ! forces that.", console.width, DIM) * (not name)
    return Result(lines, {"text": "\n".join(line.plain for line in lines)})
