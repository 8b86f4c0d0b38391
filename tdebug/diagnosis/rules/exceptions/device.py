"""Explains a device-side assert. The device cannot be read after it, so only the copies on the host can tell."""

from tdebug.diagnosis.analysis.ops import facts, tensor_argument
from tdebug.diagnosis.messages import at_line, earlier_cause, listing, op_name, place
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.diagnosis.rules.exceptions.indices import explain_bounds, explain_index, lookups
from tdebug.diagnosis.rules.model.nonfinite_forward import trace_values
from tdebug.recording.log import Call, Failure, Recording
from tdebug.recording.values import Value

_UNUSABLE = "This process cannot use the device again, and its tensors there cannot be read."


def explain_failed_device(recording: Recording, failure: Failure, raiser: Call | None) -> Explanation:
    """A kernel runs after its launch has returned, so the op to blame may be earlier than the one that raised."""
    unread = []
    for op in recording.calls.values():
        checked = _checked_on_device(op)
        if not checked:
            continue
        if found := explain_index(recording, op) or _explain_values(recording, op):
            found.message = f"{op_name(op)} failed the device. {found.message}"
            if (op.file, op.line) != (failure.file, failure.line) and failure.file:
                where = at_line(failure.file, failure.line)
                found.details.append(f"The error was raised later{where}, as a device reports its errors late.")
            found.details.append(_UNUSABLE)
            found.blame = op
            return found
        if any(value.missing() for value in checked):
            unread.append(place(op))
    details = [f"These ops check their values, which cannot be read: {listing(unread)}."] if unread else []
    if failure.exact and raiser:
        message = f"The device failed in {'the backward of ' if failure.node else ''}{op_name(raiser)}."
        hint = "Look for an index, label or probability out of range. On the CPU, the same op says which."
    else:
        message = "The device has failed. This line is uncertain: any earlier op may have launched the failing kernel."
        hint = "Run again with CUDA_LAUNCH_BLOCKING=1 to get the exact line, or run on the CPU. Add --record to keep "
        hint += "every index: one that is out of range is the usual cause."
    if failure.exact and not raiser:
        message, hint = "The device failed on this line.", "Look for an index, label or probability out of range."
    return Explanation(message, hint, [*details, _UNUSABLE])


def _checked_on_device(op: Call) -> list[Value]:
    """The operands whose values a kernel asserts on. On the CPU, the op itself would have raised."""
    known = facts(op)
    if op.kind != "op" or not (known.indices or known.bounded):
        return []
    if all(value.layout.device == "cpu" for value in op.inputs()):
        return []
    bounded = filter(None, (tensor_argument(op, name) for name in known.bounded))
    return [*(lookup.indices for lookup in lookups(op)), *bounded]


def _explain_values(recording: Recording, op: Call) -> Explanation | None:
    found = explain_bounds(recording, op)
    if found and (cause := trace_values(recording, op.inputs())):
        found.details.append(earlier_cause(cause))
        found.hint = cause.hint
    return found
