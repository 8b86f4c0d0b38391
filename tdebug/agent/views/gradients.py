"""The Gradients pane's data."""

import math

from tdebug.agent.run import Run
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadGradients
from tdebug.protocol.views import GradientFlow, GradientRow
from tdebug.recording.gradients import grad_out, gradient_of, node_of, parameters_read
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

ROW_LIMIT = 10_000
PLOTTED = 240


def norm_of(value: Value | None) -> float | None:
    stats = value.summary() if value else None
    if stats is None:
        return None
    return (stats.norm or 0.0) if stats.finite else math.nan if stats.nan else math.inf


def _gradient_row(name: str, call: int | None, value: Value, gradient: Value | None) -> GradientRow:
    row = GradientRow(name=name, call=call, state="none" if value.edge else "frozen", norm=norm_of(gradient))
    if gradient and row.norm is None:
        row.state = "unknown"
    elif row.norm is not None:
        row.state = "nonfinite" if not math.isfinite(row.norm) else "ok" if row.norm else "zero"
        size = norm_of(value)
        row.ratio = row.norm / size if size and row.state == "ok" else None
    return row


def _activation_rows(recording: Recording, calls: list[Call]) -> list[GradientRow]:
    rows = []
    for call in calls:
        if call.leaf and (call.kind == "module" or _only_ops(recording, call)):
            for value in [value for value in call.outputs() if value.edge][:1]:
                rows.append(_gradient_row(call.title, call.id, value, grad_out(recording, call, value)))
    return rows


def _parameter_rows(recording: Recording, calls: list[Call], step: int) -> list[GradientRow]:
    """In the order of their first use."""
    first_use: dict[tuple[int | None, str], tuple[int | None, Value]] = {}
    owners = {id(module): id(model) for model in recording.models for module in model.modules}
    for call in calls:
        for value in parameters_read(recording, call).values() if call.kind == "module" else ():
            first_use.setdefault((owners.get(id(call.module)), value.name), (call.id, value))
    rows = []
    for model in recording.models:
        prefix = model.name + "/" if len(recording.models) > 1 else ""
        for name, value in model.parameters.items():
            user, read = first_use.get((id(model), name), (None, value))
            if (leaf := node_of(recording, value)) and leaf.step > step:  # A later step has listed the model afresh.
                if user is None:
                    continue
                value = read
            rows.append(_gradient_row(prefix + name, user, value, gradient_of(recording, value)))
    if rows:
        return sorted(rows, key=lambda row: math.inf if row.call is None else row.call)
    leaves = [node.leaf for node in recording.nodes.values() if node.leaf and node.uses]
    return [_gradient_row(f"leaf {n}", None, leaf, gradient_of(recording, leaf)) for n, leaf in enumerate(leaves)]


def _only_ops(recording: Recording, op: Call) -> bool:
    """Whether the op stands in for a layer, as there are none."""
    root = recording.get(op.parent)
    return root.parent is None and root.leaf if root else not recording.models


def gradient_flow(run: Run, request: ReadGradients) -> GradientFlow:
    recording = run.recording
    backward_pass = recording.adhoc_pass or recording.latest_pass()
    if backward_pass is None:
        raise Refusal("there are no gradients yet: run backward")
    if "gradients" not in run.cache:
        makers = (
            recording.get(recording.nodes[edge[0]].call)
            for edge, _ in backward_pass.seeds
            if edge[0] in recording.nodes
        )
        step = next((maker.step for maker in makers if maker), run.engine.loop.step)
        calls = [call for call in recording.calls.values() if call.step == step and call.kind != "aten"]
        run.cache["gradients"] = _activation_rows(recording, calls), _parameter_rows(recording, calls, step)
    activations, parameters = run.cache["gradients"]
    rows: list[GradientRow] = activations if request.activations else parameters
    if request.sort == "name":
        rows = sorted(rows, key=lambda row: row.name)
    elif request.sort != "depth":
        figures = [(getattr(row, request.sort), row) for row in rows]
        rows = [
            row for _, row in sorted(figures, key=lambda p: -math.inf if p[1].state == "nonfinite" else -(p[0] or 0))
        ]
    start = max(0, request.start)
    scalar = "a random gradient (a guess; see --loss)" if backward_pass.guessed else backward_pass.label
    return GradientFlow(
        scalar + ("" if backward_pass.done else ", so far"),
        _thin(activations),
        _thin(parameters),
        start,
        len(rows),
        rows[start : start + min(request.count, ROW_LIMIT)],
        backward_pass.guessed,
    )


def _thin(rows: list[GradientRow]) -> list[float]:
    """The norms, or the least and greatest of each run of them. A row with no gradient counts as zero."""
    norms = [row.norm or 0.0 for row in rows]
    if len(norms) <= PLOTTED:
        return norms
    size = math.ceil(2 * len(norms) / PLOTTED)
    runs = [norms[start : start + size] for start in range(0, len(norms), size)]
    return [pick(run) if all(map(math.isfinite, run)) else math.nan for run in runs for pick in (min, max)]
