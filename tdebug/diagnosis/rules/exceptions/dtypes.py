"""Explains an op that refused an operand's type, dtype or device, and says where that came from."""

from tdebug.diagnosis.analysis.lineage import input_name, producer_of
from tdebug.diagnosis.analysis.op_table import LAYERS, Op
from tdebug.diagnosis.analysis.ops import (
    argument,
    data_operands,
    facts,
    is_op,
    operands,
    tensor_argument,
    writes_in_place,
)
from tdebug.diagnosis.messages import op_name, origin, shape
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import values_in
from tdebug.recording.values import Value

# Other ops promote their operands to one dtype.
_NEEDS_ONE_DTYPE = LAYERS | Op.ATTENTION | Op.RECURRENT | Op.WRITE | Op.LOSS | Op.MATRIX
_NEEDS_FLOATS = Op.SOFTMAX | Op.NORM | Op.SUM | Op.VARIANCE | Op.LENGTH | Op.LOSS


def explain_tuple(recording: Recording, op: Call) -> Explanation | None:
    takes_tensor = _is_torch_layer(op) if op.kind == "module" else not is_op(op, Op.JOIN | Op.UNKNOWN)
    if not (takes_tensor and op.error in ("TypeError", "AttributeError") and op.args and isinstance(op.args[0], tuple)):
        return None
    message = f"{op_name(op)} got a tuple, whose first part is {origin(recording, op.inputs()[0], op)}."
    return Explanation(message, "Recurrent and attention layers return a tuple: unpack it, as in out, _ = rnn(x).")


def explain_numpy(recording: Recording, op: Call) -> Explanation | None:
    if not is_op(op, Op.TO_ARRAY):
        return None
    value = op.inputs()[0]
    start = f"NumPy cannot take {origin(recording, value, op)}"
    if value.layout.requires_grad and op.grad_enabled:
        hint = "Use torch ops if a gradient must pass here; otherwise call .detach().cpu() first."
        return Explanation(f"{start}, which requires grad.", hint)
    if value.layout.device != "cpu":
        return Explanation(f"{start}, which is on {value.layout.device}.", "Call .cpu() first.")
    return None


def explain_devices(recording: Recording, op: Call) -> Explanation | None:
    """Any op takes a scalar on the CPU, and a subscript takes indices that are there."""
    if is_op(op, Op.COPY | Op.FACTORY) or (op.kind == "module" and not _is_torch_layer(op)):
        return None
    indices = values_in(argument(op, "index")) if is_op(op, Op.SUBSCRIPT) else []
    values = [
        value
        for value in [*op.inputs(), *(op.state or {}).values()]
        if value.layout.device != "cpu" or (value.layout.shape and value not in indices)
    ]
    if len({value.layout.device for value in values}) < 2:
        return None
    hint = "Make new tensors with device=x.device, and keep constants with register_buffer so that .to() moves them."
    return _mismatch(recording, op, values, "device", hint)


def explain_mask_or_index(recording: Recording, op: Call) -> Explanation | None:
    """An argument that has a dtype of its own, whatever the other operands have."""
    known = facts(op)
    masks = op.inputs() if is_op(op, Op.LOGICAL) else values_in(argument(op, known.mask))
    for mask in masks:
        if mask.layout.floating or (mask.layout.dtype != "bool" and known.mask):
            message = f"{op_name(op)} needs a bool mask, but got {mask.layout.dtype} {shape(mask)}."
            hint = "Convert the mask with .bool(), or make it with a comparison or dtype=torch.bool."
            return Explanation(message, hint, [_origin_of(recording, op, mask, "dtype")])
    for indices in values_in(argument(op, known.indices.argument)) if known.indices else ():
        scores = tensor_argument(op, "input")
        if is_op(op, Op.EXPECTS_LOGITS) and scores and len(indices.layout.shape) == len(scores.layout.shape):
            continue  # Class probabilities.
        if indices.layout.dtype not in _index_dtypes(op):
            message = f"{op_name(op)} needs int64 indices, but got {indices.layout.dtype} {shape(indices)}."
            hint = "Convert them with .long(), or a mask with .bool()." if is_op(op, Op.SUBSCRIPT) else ""
            return Explanation(
                message, hint or "Convert them with .long().", [_origin_of(recording, op, indices, "dtype")]
            )
    return None


def _index_dtypes(op: Call) -> tuple[str, ...]:
    if is_op(op, Op.SUBSCRIPT):
        return "int64", "int32", "bool", "uint8"
    if is_op(op, Op.LOSS):
        return "int64", "uint8"
    return ("int64",) if argument(op, "num_classes") is not None else ("int64", "int32")


def explain_dtypes(recording: Recording, op: Call) -> Explanation | None:
    if is_op(op, Op.SUBSCRIPT) and not values_in(argument(op, "index")):
        return None  # Assigning to a slice converts the dtype.
    if op.kind == "module":
        given = [*op.inputs(), *(op.state or {}).values()] if _is_torch_layer(op) else []
        values = [value for value in given if value.layout.floating]
    else:
        values = [
            value for value in data_operands(op) if not (is_op(op, Op.ATTENTION) and value.layout.dtype == "bool")
        ]
    if is_op(op, _NEEDS_FLOATS) and values and not values[0].layout.floating:
        message = f"{op_name(op)} needs floats, but got {values[0].layout.dtype} {shape(values[0])}."
        return Explanation(message, "Convert it with .float().", [_origin_of(recording, op, values[0], "dtype")])
    dtypes = {value.layout.dtype for value in values}
    cast_by_autocast = op.autocast and dtypes <= {"float32", "float16", "bfloat16"} and not is_op(op, Op.WRITE)
    narrows = writes_in_place(op) and bool(values) and not values[0].layout.floating
    if len(dtypes) < 2 or cast_by_autocast or not (narrows or op.kind == "module" or is_op(op, _NEEDS_ONE_DTYPE)):
        return None
    wanted = next((value.layout.dtype for value in values if value.name), None)
    hint = f"Convert the input with .to(torch.{wanted})." if wanted else "Convert an operand with .to(dtype)."
    return _mismatch(recording, op, values, "dtype", hint)


def _is_torch_layer(call: Call) -> bool:
    """What a module of the user's own raises need not be about its tensors."""
    return call.module is not None and call.module.builtin


def _mismatch(recording: Recording, op: Call, values: list[Value], attribute: str, hint: str) -> Explanation:
    first: dict[str, Value] = {}
    for value in values:
        first.setdefault(getattr(value.layout, attribute), value)
    details = [_origin_of(recording, op, value, attribute) for value in first.values()]
    return Explanation(f"{op_name(op)} cannot work on {' together with '.join(first)}.", hint, details)


def _origin_of(recording: Recording, reader: Call, value: Value, attribute: str) -> str:
    """A sentence on the first tensor in its history that had this dtype or device."""
    held, op = getattr(value.layout, attribute), reader
    while producer := producer_of(recording, value, op):
        source = next((operand for operand in operands(producer) if getattr(operand.layout, attribute) == held), None)
        if source is None:
            break
        value, op = source, producer
    unrecorded = not (value.name or value.producer is not None or input_name(recording, value, reader))
    numpy = " NumPy's default is float64." if unrecorded and held == "float64" else ""
    return f"{held} comes from {origin(recording, value, reader)}, {shape(value)}.{numpy}"
