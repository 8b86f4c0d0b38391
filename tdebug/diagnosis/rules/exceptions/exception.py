"""exception: explains an error by the operands of the op that raised it."""

from collections.abc import Iterator

from tdebug.diagnosis.ignoring import ignored
from tdebug.diagnosis.messages import depends_on_input, earlier_cause, error_text, finding_at, move, operand_lines
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.diagnosis.rules.exceptions import autograd, device, dtypes, indices, memory, shapes, unreduced
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.diagnosis.rules.model.nonfinite_forward import nonfinite_behind_failure
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Failure, Recording

KIND = "exception"
# Each looks for one fault in the operands. The more certain ones come first.
_EXPLAINERS = (
    dtypes.explain_tuple,
    dtypes.explain_numpy,
    autograd.explain_write_to_leaf,
    shapes.explain_axis,
    dtypes.explain_devices,
    dtypes.explain_mask_or_index,
    shapes.explain_shapes,
    indices.explain_index,
    indices.explain_bounds,
    dtypes.explain_dtypes,
)


def check(context: Context) -> Iterator[Finding]:
    if context.recording.failure is not None:
        yield explain_failure(context.recording)


def _is_raised_on(context: Context, cause: Finding, finding: Finding) -> bool:
    """Ignoring a NaN does not silence the exception that it led to."""
    behind = nonfinite_behind_failure(context.recording)
    return behind is not None and behind.call == cause.call and not ignored(cause, context.ignore)


RULE = Rule(KIND, check, needs=Needs.FAILURE, follows=_is_raised_on)


def explain_failure(recording: Recording) -> Finding:
    failure = recording.failure
    assert failure is not None
    call, raised = recording.get(failure.call), error_text(failure.type, failure.message)
    if failure.unreduced:  # Torch lists them at the end of a long text.
        raised = f"{failure.type}: {' '.join(failure.message.split())}"
    found = _explain(recording, failure, call)
    subject = found.blame if found and failure.cause == "device" and (found.blame or not failure.exact) else call
    details = operand_lines(recording, subject) if subject else []
    if found is None:
        found = Explanation(raised, "Look at the line and its variables: tdebug stops there after the exception.")
    else:
        details = [*found.details, *details, raised]
    if cause := nonfinite_behind_failure(recording):
        details.insert(0, earlier_cause(cause))
        found.hint = cause.hint
    finding = finding_at(recording, found.blame or call, KIND, "error", found.message, found.hint, details)
    if not (found.blame or (failure.node and finding.file)) and failure.file:
        move(recording, finding, failure.file, failure.line)
    if finding.module is None and recording.top_level:
        finding.module, finding.step = "", recording.calls[recording.top_level[-1]].step
    return depends_on_input(recording, finding) if found.from_inputs else finding


def _explain(recording: Recording, failure: Failure, call: Call | None) -> Explanation | None:
    if failure.cause == "device":
        return device.explain_failed_device(recording, failure, call)
    if failure.cause == "out_of_memory":
        return memory.explain_out_of_memory(recording, failure, call)
    if failure.unreduced:
        return unreduced.explain_unreduced(failure.unreduced)
    if found := autograd.explain_carried_state(recording, failure):
        return found
    if failure.node:
        return autograd.explain_backward(recording, failure, call) if call else None
    if found := autograd.explain_no_graph(recording, failure):
        return found
    if call is None or not call.inputs():
        return None
    for explain in _EXPLAINERS:
        if found := explain(recording, call):
            if explain in (shapes.explain_axis, shapes.explain_shapes):
                found.details = [*found.details, *shapes.describe_axes(recording, call)]
            return found
    return None
