"""The Graph pane's data."""

from tdebug.agent.run import Run
from tdebug.agent.views.gradients import norm_of
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadGraph
from tdebug.protocol.views import GraphRow, GraphRows
from tdebug.recording import graph
from tdebug.recording.gradients import node_gradient
from tdebug.recording.log import Call, Node, Recording

ROW_LIMIT = 10_000


def graph_nodes(run: Run, handle: int | None, call: Call | None) -> list[Node]:
    recording = run.recording
    if handle is not None:
        value, info = run.handles[handle]
        if value.edge is None:
            raise Refusal(f"{info.name} is not in the autograd graph: it does not require grad, or is not of the run")
        return graph.behind(recording, [value.edge[0]])
    step = call.step if call else run.engine.loop.step
    made = (node for node in recording.nodes.values() if (maker := recording.get(node.call)) and maker.step == step)
    seeds = [
        edge[0]
        for backward_pass in recording.passes
        if backward_pass.done and not backward_pass.adhoc
        for edge, _ in backward_pass.seeds
    ]
    ends = [node.id for node in made]
    # Once it is known where backward started, side branches such as an `if`'s condition are left out.
    return graph.behind(recording, sorted(set(seeds) & set(ends)) or ends)


def graph_rows(run: Run, call: Call | None, request: ReadGraph) -> GraphRows:
    recording = run.recording
    key = "graph", request.handle, call and call.step, request.depth, tuple(request.toggled)
    if key not in run.cache:
        nodes = graph_nodes(run, request.handle, call)
        rows = graph.lay_out(recording, nodes, request.depth, set(request.toggled))
        owners = (recording.module_call(recording.get(node.call)) for node in nodes)
        deepest = max((owner.depth for owner in owners if owner), default=1)
        run.cache[key] = rows, {row.node.id: number for number, row in enumerate(rows)}, deepest
    rows, row_of, deepest = run.cache[key]
    event = run.here.event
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
        lanes=row.lanes,
        label=_node_label(recording, row),
        module=call.path if call else "",
        shape=row.node.shape,
        call=call.id if call else None,
        folded=row.size if row.module else 0,
    )
    owner = recording.module_call(recording.get(row.module.parent) if row.module else call)
    shown.owner = owner.id if owner else None
    prefix = shown.module + "."
    shown.leaves = [] if row.module else [name.removeprefix(prefix) for name in row.leaves]
    for far in row.far:
        maker = rows[far].module or recording.get(rows[far].node.call)
        shown.leaves.append(f"↑{maker.path if maker and maker.path else _node_label(recording, rows[far])}")
    shown.grad = norm_of(node_gradient(recording, row.node))
    return shown
