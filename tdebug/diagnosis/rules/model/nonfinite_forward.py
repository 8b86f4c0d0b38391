"""nonfinite-forward: a NaN or Inf in a result, and the op, input or weight that is to blame."""

import ast
import itertools
from collections.abc import Iterator, Sequence

from tdebug.diagnosis import arithmetic
from tdebug.diagnosis.analysis.lineage import input_name, lineage
from tdebug.diagnosis.analysis.nonfinite import Link, find_cause
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts, is_op, operands
from tdebug.diagnosis.analysis.reading import finiteness_known
from tdebug.diagnosis.analysis.rows import bad_sample
from tdebug.diagnosis.analysis.syntax import spans, syntax
from tdebug.diagnosis.messages import depends_on_input, finding_at, op_name, operand_lines, origin, place, profile
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Failure, Recording
from tdebug.recording.values import Value

KIND = "nonfinite-forward"
RECENT_CALLS = 32
_CHECKS_VALUES = Op.MATRIX | Op.RANDOM | Op.ESCAPE


def check(context: Context) -> Iterator[Finding]:
    index, recording = context.index, context.recording
    behind = nonfinite_behind_failure(recording)
    if behind:
        yield behind
    results = [*(root.outputs() for root in index.roots if not root.name), *([loss] for loss in index.losses)]
    # Only the first counts: once one result is bad, so is all that follows.
    first = next(filter(None, (trace_values(recording, values) for values in results)), None)
    if first and not (behind and behind.call == first.call):
        yield first
    if unknown := next((value for values in results for value in values if not finiteness_known(value)), None):
        raise Refusal(f"a result cannot be read: {unknown.missing()}")


RULE = Rule(
    KIND,
    check,
    needs=Needs.RESULTS,
    causes=("exception", "nonfinite-backward", "exploding-gradient", "vanishing-gradient"),
)


def trace_nonfinite(recording: Recording, value: Value) -> Finding | None:
    """Name what made a root's output or the loss non-finite. None if it is deliberate, as a mask's -inf is."""
    return trace_values(recording, [value])


def nonfinite_behind_failure(recording: Recording) -> Finding | None:
    """The NaN or Inf that a check of values, such as multinomial's or a distribution's, raised on."""
    failure = recording.failure
    if failure is None or failure.cause or failure.node:
        return None
    call = recording.get(failure.call)
    if call and call.kind == "op":
        return trace_values(recording, call.inputs()) if facts(call).bounded or is_op(call, _CHECKS_VALUES) else None
    tested = (value for test in _last_tests(recording, failure) for value in test.inputs())
    return trace_values(
        recording, [found for value in tested for found, _ in lineage(recording, value, _is_part_of_test)]
    )


def _last_tests(recording: Recording, failure: Failure) -> list[Call]:
    """The ops that handed Python the numbers on which it raised: on the failing line, or in an `if` around it."""
    lines = {failure.line}
    for node in ast.walk(syntax(recording, failure.file)):
        if isinstance(node, ast.If) and isinstance(last := node.body[-1], ast.Raise) and spans(last, failure.line or 0):
            lines.update(range(node.lineno, last.lineno))
        elif isinstance(node, ast.Assert) and spans(node, failure.line or 0):
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    latest = itertools.islice(reversed(recording.calls.values()), RECENT_CALLS)
    return [op for op in latest if op.file == failure.file and op.line in lines and is_op(op, Op.ESCAPE)]


def _is_part_of_test(op: Call) -> bool:
    return not any(value.layout.floating for value in op.outputs())


def trace_values(recording: Recording, values: Sequence[Value]) -> Finding | None:
    fault, mask = find_cause(recording, values)
    if fault is None:
        return None
    finding = describe(recording, fault, mask)
    is_stored = fault.producer is None and fault.value.name  # A bad weight is bad for any input.
    finding.sample = None if is_stored else sample_of(recording, fault)
    return finding if is_stored else depends_on_input(recording, finding)


def sample_of(recording: Recording, link: Link) -> int | None:
    return bad_sample(recording, ((each.value, each.value) for each in link.forwards()))


def describe(recording: Recording, link: Link, mask: Link | None) -> Finding:
    what = "NaN" if link.nan else "Inf"
    at = f" at {list(link.index)}" if link.index else ""
    op = link.producer
    if op is None:
        return _already_there(recording, link, what, at)
    where = f"{what}{at}{_sample(recording, link, op)}"
    if unknown := next((value for value in operands(op) if not finiteness_known(value)), None):
        message = f"The result of {op_name(op)} holds {where}. It may have begun earlier, as an operand cannot be read."
        hint = f"Look at {origin(recording, unknown, op)}, which cannot be read: {unknown.missing()}."
    else:
        reason, hint = _reason(recording, op, link)
        message = f"{op_name(op)} made {where}: {reason}." if reason else f"{op_name(op)} made {where}."
    details = [*operand_lines(recording, op), f"{profile(link.value)}: its result"]
    if mask is not None:
        source = place(mask.producer) if mask.producer else origin(recording, mask.value, op)
        details.append(f"The Inf is a mask, from {source}.")
        if not link.nan:
            hint = "A masked position reaches the loss: leave it out, or check that no label points at it."
    details += _turned_nan(link)
    return finding_at(recording, op, KIND, "error", message, hint, details)


def _reason(recording: Recording, op: Call, link: Link) -> arithmetic.Advice:
    if op.kind != "module" and not op.opaque:
        return arithmetic.explain(recording, op, link.value, link.index)
    if op.module and op.module.builtin and "MultiheadAttention" in op.module.classes and len(op.inputs()) > 3:
        return "probably its mask hides every key from some query", arithmetic.MASKED_ROW
    return "its ops were not recorded", "Record inside it: --record under run, --eager if it is compiled."


def _already_there(recording: Recording, link: Link, what: str, at: str) -> Finding:
    value = link.value
    reader = link.later.producer if link.later else None
    reader = reader or next((call for call in recording.calls.values() if value in call.outputs()), None)
    if value.name:
        hint = "Look at the checkpoint, the initialisation or the last update that wrote it."
    elif input_name(recording, value, reader):
        hint = "Fix or drop that sample where the data is loaded; torch.nan_to_num fills such gaps."
    else:
        hint = "Look at the code that made this tensor, such as the data loader or NumPy."
    subject = origin(recording, value, reader)
    sample = _sample(recording, link, reader) if reader and not value.name else ""
    when = f" when {op_name(reader)} read it" if reader and link.later else ""
    message = f"{subject if value.name else subject[0].upper() + subject[1:]} already held {what}{at}{sample}{when}."
    details = [f"{profile(value)}: {subject}", *_turned_nan(link)]
    return finding_at(recording, reader, KIND, "error", message, hint, details)


def _turned_nan(link: Link) -> list[str]:
    producer = next((after.producer for after in link.forwards() if after.nan), None)
    return [f"It became NaN in {place(producer)}."] if producer and not link.nan else []


def _sample(recording: Recording, link: Link, call: Call) -> str:
    """Which sample it is, if the first axis is as long as the batch."""
    root = list(recording.stack(call))[-1]
    if root.kind != "module":  # In a loss.
        earlier = (recording.calls[top] for top in reversed(recording.top_level) if top < root.id)
        root = next((top for top in earlier if top.kind == "module"), root)
    batch = next((value.layout.shape[0] for value in root.inputs() if len(value.layout.shape) > 1), 1)
    if link.index and batch > 1 and link.value.layout.shape[0] == batch and root.kind == "module":
        return f" (sample {link.index[0]}, if axis 0 is the batch)"
    return ""
