"""discarded-result: an op's result is thrown away, or an in-place op changes only a temporary."""

import ast
from collections.abc import Iterator
from typing import Any

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.lineage import lineage
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.analysis.syntax import spans, syntax
from tdebug.diagnosis.messages import finding_at, move, op_name, origin, shape
from tdebug.diagnosis.rule import Context, Rule, always
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording

KIND = "discarded-result"
_TRANSFORMS = Op.POINTWISE | Op.SOFTMAX | Op.NORM
_HAS_NO_EFFECT = _TRANSFORMS | ELEMENTWISE | MOVES | Op.JOIN | Op.WRITE | Op.REDUCTION | Op.SCAN | Op.PRODUCT | Op.POOL


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    last_read = {value.storage: op.id for op in index.ops for value in index.reads[op.id]}
    kept = {value.storage for call in index.modules for value in call.outputs()}
    returned = {value.id for root in index.roots for value in root.outputs()}
    judged: dict[tuple[str | None, int | None, str], Finding | None] = {}
    for op in index.ops:
        key, results = (op.file, op.line, op.name), op.outputs()
        if op.kind != "op" or not results or not op.file or in_library(op.file) or key in judged:
            continue
        if op.in_place:
            is_lost = last_read[results[0].storage] == op.id and results[0].storage not in kept
            judged |= {key: _written_to_temporary(index, op)} if results[0].storage and is_lost else {}
        elif not any(index.users.get(value.id) or value.id in returned for value in results):
            judged[key] = _dropped(index, op)
    return filter(None, judged.values())


RULE = Rule(KIND, check, causes=("padding-leak", "future-leak"), follows=always)


def _statement(recording: Recording, file: str | None, line: int | None) -> Any:
    nodes = recording.syntax(file).statement_at(line or 0).nodes
    return nodes[-1] if nodes else None


def _called_name(node: Any) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return (
        function.attr if isinstance(function, ast.Attribute) else function.id if isinstance(function, ast.Name) else ""
    )


def _is_outermost(op: Call, expression: Any) -> bool:
    """Whether the expression's value is this op's result, and not that of a call such as `print` around it."""
    if isinstance(expression, ast.BinOp | ast.UnaryOp | ast.Compare):
        return True
    in_layer = op.module is not None and op.module.builtin
    return bool(name := _called_name(expression)) and name == (op.path.rpartition(".")[2] if in_layer else op.name)


def _dropped(index: DataflowIndex, op: Call) -> Finding | None:
    recording = index.recording
    # A layer with weights whose result is dropped is no-gradient's to report.
    if not is_op(op, _HAS_NO_EFFECT) or is_op(op, Op.ACROSS_BATCH) or any(map(index.is_leaf, op.inputs()[1:])):
        return None
    statement, source = _statement(recording, op.file, op.line), next(iter(op.inputs()), None)
    if source is None or not _is_outermost(op, getattr(statement, "value", None)):
        return None
    stays = f"{origin(recording, source, op)} stays as it was"
    if isinstance(statement, ast.Expr):
        message = f"{op_name(op)} returns a new tensor, {shape(op.outputs()[0])}, which is thrown away; {stays}."
        return finding_at(recording, op, KIND, "warning", message, f"Assign it, as in x = x.{op_name(op)}(...).")
    visit = recording.lines.visit_of(op.id)
    if isinstance(statement, ast.Return) and visit and (caller := [*recording.lines.stack(visit)][1:2]):
        function = recording.lines.activation_of(visit).function.rpartition(".")[2]
        file = recording.lines.activation_of(caller[0]).file
        calling = _statement(recording, file, caller[0].line)
        has_effects = any(each.in_place for each in map(recording.get, _calls_of(recording, visit.activation)) if each)
        if isinstance(calling, ast.Expr) and _called_name(calling.value) == function and not has_effects:
            message = f"{function} returns a new tensor, {shape(op.outputs()[0])}, which is thrown away."
            finding = finding_at(recording, op, KIND, "note", message, "Assign its result.")
            finding.severity = "warning" if is_op(op, _TRANSFORMS) and not _stores(recording, op) else "note"
            return move(recording, finding, file, caller[0].line)
    is_bypassed = any(user.id > op.id for user in index.users[source.id]) and source.edge is not None
    if is_bypassed and is_op(op, _TRANSFORMS) and (name := _never_read(recording, op, statement)):
        message = f"The result of {op_name(op)} goes into `{name}`, which nothing reads; what follows uses its operand."
        return finding_at(recording, op, KIND, "warning", message, f"Use `{name}`, or remove this line.")
    return None


def _calls_of(recording: Recording, activation: int) -> Iterator[int]:
    visits = recording.lines.activations[activation].visits
    return (call for number in visits for call in recording.lines.visits[number].calls)


def _function_of(recording: Recording, op: Call) -> ast.FunctionDef | None:
    nodes = ast.walk(syntax(recording, op.file))
    around = [node for node in nodes if isinstance(node, ast.FunctionDef) and spans(node, op.line or 0)]
    return around[-1] if around else None


def _stores(recording: Recording, op: Call) -> bool:
    """Whether the op's function may have been called for something other than its result."""
    nodes = list(ast.walk(_function_of(recording, op) or ast.Pass()))
    assigns = any(isinstance(n, ast.Attribute | ast.Subscript) and isinstance(n.ctx, ast.Store) for n in nodes)
    return assigns or any(isinstance(n, ast.Expr) and isinstance(n.value, ast.Call) for n in nodes)


def _never_read(recording: Recording, op: Call, statement: Any) -> str:
    """The local variable that the statement assigns, if no branch of its function could read it afterwards."""
    target = statement.targets[0] if isinstance(statement, ast.Assign) and len(statement.targets) == 1 else None
    function = _function_of(recording, op)
    if not isinstance(target, ast.Name) or target.id.startswith("_") or function is None:
        return ""
    nodes, loops = list(ast.walk(function)), recording.syntax(op.file).loops_around(statement.lineno)
    if any(isinstance(node, ast.Global | ast.Nonlocal) or _called_name(node) == "locals" for node in nodes):
        return ""
    start = loops[0].first if loops else statement.end_lineno + 1
    reads = [n.lineno for n in nodes if isinstance(n, ast.Name) and n.id == target.id and isinstance(n.ctx, ast.Load)]
    reads += [n.lineno for n in nodes if isinstance(n, ast.AugAssign) and ast.unparse(n.target) == target.id]
    again = (n for n in function.body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == target.id)
    end = next((node.end_lineno or 0 for node in again if node.lineno > statement.lineno), function.end_lineno or 0)
    is_nested = any(isinstance(node, ast.Lambda | ast.FunctionDef) for node in nodes[1:]) and reads
    return "" if is_nested or any(start <= line <= end for line in reads) else target.id


def _written_to_temporary(index: DataflowIndex, op: Call) -> Finding | None:
    recording, statement = index.recording, _statement(index.recording, op.file, op.line)
    assigns = is_op(op, Op.SUBSCRIPT) and isinstance(statement, ast.Assign | ast.AugAssign)
    if not (assigns or (isinstance(statement, ast.Expr) and _is_outermost(op, statement.value))):
        return None
    storage = op.outputs()[0].storage

    def shares(step: Call) -> bool:
        return any(value.storage == storage for value in step.inputs()[:1])

    makers = (maker for _, maker in lineage(recording, op.inputs()[0], shares) if maker and not shares(maker))
    copy = next(makers, None)
    if not (copy and copy.file == op.file and spans(statement, copy.line or 0) and is_op(copy, Op.COPY | MOVES)):
        return None
    if not copy.inputs() or (isinstance(statement, ast.Assign) and op.id - copy.id > len(list(ast.walk(statement)))):
        return None
    message = (
        f"{op_name(op)} changes only a temporary, as {op_name(copy)} made a copy and not a view; "
        f"{origin(recording, copy.inputs()[0], op)} stays as it was."
    )
    hint = "Write through one subscript, as in x[mask] = value or x[rows, 0] += value, or assign the result."
    return finding_at(recording, op, KIND, "warning", message, hint)
