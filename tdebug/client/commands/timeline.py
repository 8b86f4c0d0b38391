"""The `timeline` command."""

from fnmatch import fnmatchcase
from typing import Any

from rich.text import Text

from tdebug.client.command import ROW_LIMIT, CommandContext, CommandGroup, CommandResult, rows_left_out
from tdebug.client.syntax import Arguments, Syntax
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.timeline import LAYER_METRICS, RUN_METRICS, Curves, LayerMap, LayerMetric, RunMetric
from tdebug.protocol.views import Status
from tdebug.render import timeline
from tdebug.render.steps import StepAxis
from tdebug.render.text import DIM, wrap

group = CommandGroup()
CURVE_LINES = 12
CURVE_HEIGHT = 5
MAP_ROWS = 16
EMPTY = "The timeline fills as a script under tdebug run takes its steps."


def has_timeline(status: Status) -> bool:
    """Whether the screen has a Training pane."""
    return status.kind == "run" or (status.kind == "saved" and status.step > 0)


@group.command(
    "timeline",
    f"A figure by step ({', '.join(RUN_METRICS)}), or by step and layer ({', '.join(LAYER_METRICS)}). "
    "It works while the program runs.",
    Syntax("METRIC [PATTERN]", completes="modules"),
    yields_to_variable=True,
)
def timeline_(context: CommandContext, arguments: Arguments) -> CommandResult:
    metric, pattern = [*arguments.text.split(maxsplit=1), "", ""][:2]
    curves = context.ask(requests.ReadCurves())
    if not metric:
        return _overview(context, curves)
    for run_metric in RUN_METRICS:
        if metric == run_metric:
            return _of_run(context, curves, run_metric, pattern)
    for layer_metric in LAYER_METRICS:
        if metric == layer_metric:
            return _of_layers(context, curves, layer_metric, pattern)
    raise Refusal(f"there is no metric {metric}; there are: {', '.join(RUN_METRICS + LAYER_METRICS)}")


def _overview(context: CommandContext, curves: Curves) -> CommandResult:
    layers = context.ask(requests.ReadLayers("update", count=ROW_LIMIT, fit=MAP_ROWS, relative=True))
    axis, lines = timeline.axis_for(curves, layers, context.width, context.terminal), wrap(EMPTY, context.width, DIM)
    if curves.series:
        lines = timeline.summary(curves, axis, context.width) + timeline.main_curves(curves, axis, CURVE_LINES, True)
        lines += [
            *timeline.kept_steps(curves, axis),
            axis.ruler(),
            *_map_lines(layers, axis, context.width, relative=True),
        ]
    pane = "training" if has_timeline(context.debuggee.status) else ""
    return CommandResult(lines + _notes(curves.notes, context), _run_data(curves, "loss", ""), pane=pane)


def _of_run(context: CommandContext, curves: Curves, metric: RunMetric, pattern: str) -> CommandResult:
    data, lines = _run_data(curves, metric, pattern), []
    axis, names = timeline.axis_for(curves, None, context.width, context.terminal), data["timeline"]["series"]
    for name in names:
        readings = curves.series[metric][name]
        lines += timeline.curve(metric, name, readings, axis, CURVE_HEIGHT if len(names) == 1 else 1, True)
        lines += [*timeline.kept_steps(curves, axis), axis.ruler()] if len(names) == 1 else []
        lines += timeline.extremes(metric, readings, context.width)
    lines += [axis.ruler()] if len(names) > 1 else []
    lines = lines or wrap(f"This run has no figure for {metric} so far.", context.width, DIM)
    return CommandResult(lines + _notes(data["timeline"]["notes"], context), data)


def _run_data(curves: Curves, metric: RunMetric, pattern: str) -> dict[str, Any]:
    known = curves.series.get(metric, {})
    series = {name: dict(readings) for name, readings in known.items() if fnmatchcase(name, pattern or "*")}
    if known and not series:
        raise Refusal(f"no series of {metric} matches {pattern}; there are: {', '.join(known)}")
    steps, notes = sorted({step for figures in series.values() for step in figures}), list(curves.notes)
    thinned = bool(steps) and steps[0] <= curves.thinned_until
    if thinned:
        notes.append(f"Up to step {curves.thinned_until:,}, only the extremes and the spikes are kept.")
    if metric == "time" and curves.asynchronous:
        notes.append("These are the host's times. The device works behind it, so the split is rough.")
    listed = {name: [*map(figures.get, steps)] for name, figures in series.items()}
    data = _data(metric, steps, listed, thinned, [], notes)
    data["timeline"] |= {"kept": curves.kept, "marks": curves.marks}
    return data


def _of_layers(context: CommandContext, curves: Curves, metric: LayerMetric, pattern: str) -> CommandResult:
    layers = context.ask(requests.ReadLayers(metric, pattern, count=ROW_LIMIT))
    axis = timeline.axis_for(curves, layers, context.width, context.terminal)
    lines = _map_lines(layers, axis, context.width, relative=False)
    lines += [axis.ruler(), *rows_left_out(layers.total - len(layers.rows))] if layers.rows else []
    places = [place for place in range(len(layers.steps)) if any(row.figures[place] is not None for row in layers.rows)]
    series = {row.path: [row.figures[place] for place in places] for row in layers.rows}
    estimated = [layer.name for layer in layers.layers.values() if layer.estimated]
    notes = layers.notes + (
        [f"{layers.total - len(series):,} more layers match."] if layers.total > len(series) else []
    )
    data = _data(metric, [layers.steps[place] for place in places], series, layers.sampled, estimated, notes)
    return CommandResult(lines + _notes(layers.notes, context), data)


def _map_lines(layers: LayerMap, axis: StepAxis, width: int, relative: bool) -> list[Text]:
    painter = timeline.MapPainter(layers, axis, relative, log=True)
    return [*painter.heading(width), *map(painter.row, layers.rows)]


def _notes(notes: list[str], context: CommandContext) -> list[Text]:
    return [line for note in notes for line in wrap(note, context.width, DIM)]


def _data(
    metric: str,
    steps: list[int],
    series: dict[str, list[float | None]],
    sampled: bool,
    estimated: list[str],
    notes: list[str],
) -> dict[str, Any]:
    about = {"sampled": sampled, "estimated": estimated, "notes": notes}
    return {"timeline": {"metric": metric, "steps": steps, "series": series, **about}}
