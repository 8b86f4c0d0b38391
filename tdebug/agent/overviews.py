"""The Graph and Gradients panes' data."""

import math
from typing import TYPE_CHECKING

from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadGradients, ReadGraph
from tdebug.protocol.views import GradientFlow, GradientRow, GraphRow, GraphRows
from tdebug.recording import graph
from tdebug.recording.gradients import grad_out, gradient_of, node_gradient, node_of, parameters_read
from tdebug.recording.log import Call, Node, Recording
from tdebug.recording.values import Value

if TYPE_CHECKING:
    from tdebug.agent.session import Session

ROW_LIMIT = 10_000
PLOTTED = 240


def graph_nodes(session: "Session", handle: int | None, at: int | None) -> list[Node]:
    recording = session.recording
    if handle is not None:
        value, info = session.handles[handle]
        if value.edge is None:
            raise Refusal(f"{info.name} is not in the autograd graph: it does not require grad, or is not of the run")
        return graph.behind(recording, [value.edge[0]])
    call = session.call(at)
    step = call.step if call else session.engine.step
    made = (node for node in recording.nodes.values() if (maker := recording.get(node.call)) and maker.step == step)
    seeds = [edge[0] for this in recording.passes if this.done and not this.adhoc for edge, _ in this.seeds]
    ends = [node.id for node in made]
    # Once it is known where backward started, side branches such as an `if`'s condition are left out.
    return graph.behind(recording, sorted(set(seeds) & set(ends)) or ends)


def graph_rows(session: "Session", request: ReadGraph) -> GraphRows:
    recording, call = session.recording, session.call(request.at)
    key = "graph", request.handle, call and call.step, request.depth, tuple(request.toggled)
    if key not in session.cache:
        nodes = graph_nodes(session, request.handle, request.at)
        rows = graph.lay_out(recording, nodes, request.depth, set(request.toggled))
        owners = (recording.module_call(recording.get(node.call)) for node in nodes)
        deepest = max((owner.depth for owner in owners if owner), default=1)
        session.cache[key] = rows, {row.node.id: number for number, row in enumerate(rows)}, deepest
    rows, row_of, deepest = session.cache[key]
    event = session.here.event
    ends = [value.edge[0] for value in [*call.outputs(), *call.inputs()] if value.edge] if call else []
    if event and event.node and call and call.id == event.call:
        ends.insert(0, event.node)
    found = next((row_of[node] for node in ends if node in row_of), None)
    if found is None and call:
        around = {outer.id for outer in recording.stack(call)}
        found = next((number for number, row in enumerate(rows) if row.module and row.module.id in around), None)
    count = max(0, min(request.count, ROW_LIMIT))
    start = request.start if request.start is not None else (found or 0) - count // 2
    start = max(0, min(start, len(rows) - count))
    shown = [_graph_row(recording, row, rows) for row in rows[start : start + count]]
    if found is not None and start <= found < start + count:
        shown[found - start].current = True
    return GraphRows(start, len(rows), shown, found, deepest)


def _node_label(recording: Recording, row: graph.Row) -> str:
    node = row.node
    if row.module:
        return row.module.module.classes[0] if row.module.module else ""
    if node.leaf:
        calls = map(recording.get, recording.top_level)
        names = (name for call in calls if call for name, part in call.named_arguments() if part is node.leaf)
        return node.leaf.name or next(names, "leaf")
    return node.name + (" (not recorded further)" if node.opaque else "")


def _graph_row(recording: Recording, row: graph.Row, rows: list[graph.Row]) -> GraphRow:
    call = row.module or recording.get(row.node.call)
    shown = GraphRow(
        lanes=row.lanes, label=_node_label(recording, row), module=call.path if call else "", shape=row.node.shape,
        call=call.id if call else None, folded=row.size if row.module else 0,
    )  # fmt: skip
    owner = recording.module_call(recording.get(row.module.parent) if row.module else call)
    shown.owner = owner.id if owner else None
    prefix = shown.module + "."
    shown.leaves = [] if row.module else [name.removeprefix(prefix) for name in row.leaves]
    for far in row.far:
        maker = rows[far].module or recording.get(rows[far].node.call)
        shown.leaves.append(f"↑{maker.path if maker and maker.path else _node_label(recording, rows[far])}")
    shown.grad = _norm(node_gradient(recording, row.node))
    return shown


def _norm(value: Value | None) -> float | None:
    stats = value.summary() if value else None
    if stats is None:
        return None
    return (stats.norm or 0.0) if stats.finite else math.nan if stats.nan else math.inf


def _gradient_row(name: str, call: int | None, value: Value, gradient: Value | None) -> GradientRow:
    row = GradientRow(name=name, call=call, state="none" if value.edge else "frozen", norm=_norm(gradient))
    if gradient and row.norm is None:
        row.state = "unknown"
    elif row.norm is not None:
        row.state = "nonfinite" if not math.isfinite(row.norm) else "ok" if row.norm else "zero"
        size = _norm(value)
        row.ratio = row.norm / size if size and row.state == "ok" else None
    return row


def _gradient_tables(recording: Recording, step: int) -> tuple[list[GradientRow], list[GradientRow]]:
    activations, first_use = [], dict[tuple[int | None, str], tuple[int | None, Value]]()
    owners = {id(module): id(model) for model in recording.models for module in model.modules}
    for call in recording.calls.values():
        if call.step != step or call.kind == "aten":
            continue
        if call.kind == "module":
            for value in parameters_read(recording, call).values():
                first_use.setdefault((owners.get(id(call.module)), value.name), (call.id, value))
        if call.leaf and (call.kind == "module" or _only_ops(recording, call)):
            for value in [value for value in call.outputs() if value.edge][:1]:
                activations.append(_gradient_row(call.title, call.id, value, grad_out(recording, call, value)))
    parameters = []
    for model in recording.models:
        prefix = model.name + "/" if len(recording.models) > 1 else ""
        for name, value in model.parameters.items():
            user, read = first_use.get((id(model), name), (None, value))
            if (leaf := node_of(recording, value)) and leaf.step > step:  # A later step has listed the model afresh.
                if user is None:
                    continue
                value = read
            parameters.append(_gradient_row(prefix + name, user, value, gradient_of(recording, value)))
    parameters.sort(key=lambda row: math.inf if row.call is None else row.call)
    if not recording.models or not parameters:
        leaves = [node.leaf for node in recording.nodes.values() if node.leaf and node.uses]
        parameters = [_gradient_row(f"leaf {n}", None, v, gradient_of(recording, v)) for n, v in enumerate(leaves)]
    return activations, parameters


def _only_ops(recording: Recording, op: Call) -> bool:
    """Whether the op stands in for a layer, as there are none."""
    root = recording.get(op.parent)
    return root.parent is None and root.leaf if root else not recording.models


def gradient_flow(session: "Session", request: ReadGradients) -> GradientFlow:
    recording = session.recording
    this = recording.adhoc_pass or next((this for this in reversed(recording.passes) if not this.adhoc), None)
    if this is None:
        raise Refusal("there are no gradients yet: run backward")
    if "gradients" not in session.cache:
        makers = (recording.get(recording.nodes[edge[0]].call) for edge, _ in this.seeds if edge[0] in recording.nodes)
        step = next((maker.step for maker in makers if maker), session.engine.step)
        session.cache["gradients"] = _gradient_tables(recording, step)
    activations, parameters = session.cache["gradients"]
    rows: list[GradientRow] = activations if request.activations else parameters
    if request.sort == "name":
        rows = sorted(rows, key=lambda row: row.name)
    elif request.sort != "depth":
        figures = [(getattr(row, request.sort), row) for row in rows]
        rows = [
            row for _, row in sorted(figures, key=lambda p: -math.inf if p[1].state == "nonfinite" else -(p[0] or 0))
        ]
    start = max(0, request.start)
    scalar = "a random gradient (a guess; see --loss)" if this.guessed else this.label
    return GradientFlow(
        scalar + ("" if this.done else ", so far"), _thin(activations), _thin(parameters), start, len(rows),
        rows[start : start + min(request.count, ROW_LIMIT)], this.guessed,
    )  # fmt: skip


def _thin(rows: list[GradientRow]) -> list[float]:
    """The norms, or the least and greatest of each run of them. A row with no gradient counts as zero."""
    norms = [row.norm or 0.0 for row in rows]
    if len(norms) <= PLOTTED:
        return norms
    size = math.ceil(2 * len(norms) / PLOTTED)
    runs = [norms[start : start + size] for start in range(0, len(norms), size)]
    return [pick(run) if all(map(math.isfinite, run)) else math.nan for run in runs for pick in (min, max)]
