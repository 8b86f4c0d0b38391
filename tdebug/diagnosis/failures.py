"""Explains an exception by the operands of the op that raised it."""

import itertools
import os
import re

from tdebug.diagnosis.dataflow import (
    ELEMENTWISE,
    PERMUTES,
    RESHAPES,
    SELECTS,
    argument,
    input_name,
    operands,
    source_of,
    traced_ops,
    verb,
)
from tdebug.diagnosis.indices import explain_index
from tdebug.diagnosis.nonfinite import trace_nonfinite
from tdebug.diagnosis.shapes import Explanation, explain_shapes
from tdebug.diagnosis.wording import (
    depends_on_input,
    finding_at,
    move,
    op_name,
    operand_lines,
    origin,
    place,
    profile,
    shape,
)
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Failure, Recording
from tdebug.recording.values import Value

MESSAGE_LIMIT = 400
RECENT_CALLS = 32
_ABOUT_VALUES = re.compile(r"\bnans?\b|\binf(inity)?\b|finite|between 0 and 1|^$", re.I)
_ABOUT_DTYPE = re.compile(r"dtype|scalar type|type \(|result type|not implemented for '|must be long|Long", re.I)
_ABOUT_INDEX = re.compile(r"out of (range|bounds)|smaller than num_classes|non-negative|device-side assert")


def explain_failure(recording: Recording) -> Finding:
    failure = recording.failure
    assert failure is not None
    call = recording.get(failure.call)
    text = " ".join(failure.message.split())
    raised = f"{failure.type}: {text[:MESSAGE_LIMIT]}{'...' * (len(text) > MESSAGE_LIMIT)}".rstrip(": ")
    found = _in_backward(recording, failure, call) if failure.node else _in_forward(recording, failure, call)
    details = operand_lines(recording, call) if call else []
    if found is None:
        found = Explanation(raised, "Look at the line and its variables: tdebug stops there after the exception.")
    else:
        details = [*found.details, *details, raised]
    if cause := nonfinite_behind_failure(recording):
        where = f" ({os.path.basename(cause.file)}:{cause.line})" if cause.file else ""
        details.insert(0, f"The cause is earlier{where}: {cause.message}")
        found.hint = cause.hint
    finding = finding_at(recording, found.blame or call, "exception", "error", found.message, found.hint, details)
    if not (found.blame or (failure.node and finding.file)) and failure.file:
        move(recording, finding, failure.file, failure.line)
    if call is None and recording.top_level:
        finding.module, finding.step = "", recording.calls[recording.top_level[-1]].step
    return depends_on_input(recording, finding)


def nonfinite_behind_failure(recording: Recording) -> Finding | None:
    """The NaN or Inf that a check of values, such as multinomial's or a distribution's, raised on."""
    failure = recording.failure
    if failure is None or not _ABOUT_VALUES.search(failure.message):
        return None
    call = recording.get(failure.call)
    # A check written in Python raises after its ops have returned.
    latest = list(itertools.islice(reversed(recording.calls.values()), RECENT_CALLS))
    suspects = [call] if call and call.kind == "op" else [op for op in latest if op.line == failure.line]
    traced = (trace_nonfinite(recording, value) for op in suspects for value in op.inputs())
    return next(filter(None, traced), None)


def _in_forward(recording: Recording, failure: Failure, call: Call | None) -> Explanation | None:
    text = failure.message
    if "does not require grad and does not have a grad_fn" in text:
        return _no_graph(recording)
    if call is None or not call.inputs():
        return None
    first = call.inputs()[0]
    if call.args and isinstance(call.args[0], tuple) and "must be Tensor, not tuple" in text:
        message = f"{op_name(call)} got a tuple, whose first part is {origin(recording, first, call)}."
        return Explanation(message, "Recurrent and attention layers return a tuple: unpack it, as in out, _ = rnn(x).")
    if axis := re.search(r"Dimension out of range .* but got (-?\d+)", text):
        message = f"{op_name(call)} was given axis {axis[1]}, but {origin(recording, first, call)} is {shape(first)}."
        return Explanation(message, "Look for a lost axis: squeeze() with no argument drops a batch of one too.")
    if "input should be between 0 and 1" in text and first.finite():
        message = f"{call.name} takes probabilities, but got {profile(first)}."
        return Explanation(message, "Use binary_cross_entropy_with_logits on raw scores.")
    if "a leaf Variable that requires grad" in text:
        subject = origin(recording, source_of(recording, call.inputs()[0], SELECTS | RESHAPES | PERMUTES)[0], call)
        message = f"{op_name(call)} writes in place to {subject}, a leaf that requires grad."
        return Explanation(message, "Make a new tensor, or do the write under torch.no_grad().")
    if "numpy() on Tensor that requires grad" in text:
        message = f"NumPy cannot take {origin(recording, call.inputs()[0], call)}, which requires grad."
        return Explanation(message, "Use torch ops if a gradient must pass here; otherwise call .detach() first.")
    if "device" in text and (found := _mismatch(recording, call, "device")):
        return found
    if _ABOUT_INDEX.search(text) and (found := explain_index(recording, call)):
        return found
    if _ABOUT_DTYPE.search(text):
        return _mismatch(recording, call, "dtype")
    return explain_shapes(recording, call)


def _no_graph(recording: Recording) -> Explanation | None:
    for op in reversed(recording.calls.values()):
        if any(value.edge for value in op.outputs()):
            return None
        if op.kind == "op" and not op.error and any(value.edge for value in operands(op)):
            message = f"The loss has no gradient. The graph probably ends at {place(op)}, the last op to read from it."
            return Explanation(message, "Compute the loss with differentiable torch ops, outside no_grad.", blame=op)
    return None


def _mismatch(recording: Recording, call: Call, what: str) -> Explanation | None:
    values = [*call.inputs(), *(call.state or {}).values()]
    kinds: dict[str, Value] = {}
    for value in values:
        kinds.setdefault(getattr(value.layout, what), value)
    if len(kinds) < 2 and what == "device":
        return None
    details = [_property_origin(recording, call, value, what) for value in kinds.values()]
    indices = argument(call, 0, "input") if verb(call) == "embedding" else None
    indices = argument(call, 1, "target") if verb(call) in ("cross_entropy", "nll_loss") else indices
    if what == "dtype" and isinstance(indices, Value) and indices.layout.dtype != "int64":
        message = f"{call.name} needs int64 indices, but got {indices.layout.dtype} {shape(indices)}."
        return Explanation(message, "Convert them with .long().", [_property_origin(recording, call, indices, what)])
    message = f"{op_name(call)} cannot work on {' together with '.join(kinds)}."
    if what == "device":
        hint = (
            "Make new tensors with device=x.device, and keep constants with register_buffer so that .to() moves them."
        )
    else:
        wanted = next((value.layout.dtype for value in values if value.name), None)
        hint = f"Convert the input with .to(torch.{wanted})." if wanted else "Convert an operand with .to(dtype)."
    return Explanation(message, hint, details)


def _property_origin(recording: Recording, reader: Call, value: Value, what: str) -> str:
    """A sentence on the first tensor in its history that had this dtype or device."""
    held, op = getattr(value.layout, what), reader
    while (maker := recording.get(value.producer)) and maker.id < op.id:
        source = next((operand for operand in operands(maker) if getattr(operand.layout, what) == held), None)
        if source is None:
            break
        value, op = source, maker
    plain = not (value.name or value.producer is not None or input_name(recording, value, reader))
    numpy = " NumPy's default is float64." if plain and held == "float64" else ""
    return f"{held} comes from {origin(recording, value, reader)}, {shape(value)}.{numpy}"


def _in_backward(recording: Recording, failure: Failure, saver: Call | None) -> Explanation | None:
    if saver is None:
        return None
    if "a second time" in failure.message:
        message = f"Backward reached {place(saver)}, whose saved tensors an earlier backward has freed."
        return Explanation(message, "Detach what is carried between steps, such as a hidden state, or sum the losses.")
    stated = re.search(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]", failure.message)
    if stated is None:
        return None
    sizes = sorted(int(size) for size in re.findall(r"\d+", stated[1]))
    held = [value for value in [*saver.outputs(), *saver.inputs()] if value.storage]
    saved = [value for value in held if sorted(value.layout.shape) == sizes] or held
    # An elementwise op keeps either its input or its result, and the message names the node that made that one.
    node = recording.nodes.get(failure.node or 0)
    if verb(saver) in ELEMENTWISE and node and f" of {node.name.partition('Backward')[0]}" in failure.message:
        saved = [value for value in saved if value in saver.outputs()] or saved
    storages = {value.storage: value for value in saved}
    for op in traced_ops(recording):
        if op.id > saver.id and op.in_place and (lost := storages.get(op.outputs()[0].storage if op.outputs() else 0)):
            message = f"{op_name(op)} overwrote a tensor {shape(lost)} that {place(saver)} had saved for backward."
            lines = [("Saved", saver), ("Overwritten", op)]
            details = [f"{what} at {place(by)}: {recording.source(by.file, by.line)}" for what, by in lines]
            return Explanation(message, "Make a new tensor: x = x + y, inplace=False, or .clone() first.", details, op)
    subject = next((value.name for value in saved if value.name), "a tensor")
    message = f"{place(saver)} saved {subject} for backward, and code outside the recorded ops overwrote it."
    return Explanation(
        message, "If an optimizer.step() comes between this forward and its backward, move it after both."
    )
