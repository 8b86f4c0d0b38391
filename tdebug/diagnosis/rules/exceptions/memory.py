"""Explains running out of memory: which op asked for it, and what had taken it. It reads only shapes."""

import itertools
import math
from collections import Counter

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op, operands
from tdebug.diagnosis.analysis.reading import nbytes
from tdebug.diagnosis.messages import at_line, count, listing, mebibytes, op_name, shape
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.recording.log import Call, Failure, Recording

LARGE_BROADCAST = 16  # Times the size of the largest operand.
_TRAINING = "Use a smaller batch with gradient accumulation, autocast, or torch.utils.checkpoint on the largest blocks."


def explain_out_of_memory(recording: Recording, failure: Failure, call: Call | None) -> Explanation:
    if call is None:
        message = "Memory ran out on this line, outside the model's calls."
        hint = "Look at what this line makes, and at tensors that are kept from earlier steps."
        return Explanation(message, hint, _parameter_sizes(recording))
    devices = [value.layout.device for value in call.inputs()]
    device = next((name for name in devices if name != "cpu"), "cpu" if devices else "")
    subject = f"The backward of {op_name(call)}" if failure.node else op_name(call)
    message = f"{subject} ran out of memory{f' on {device}' if device else ''}."
    details = [*_largest_results(recording, call.step, device), *_parameter_sizes(recording)]
    if device == "cpu" and recording.store.used > 1 << 24:
        details.append("tdebug's own copies of tensors took part of the memory. To rule that out, use --memory 0.")
    if not failure.node and (broadcast := _large_broadcast(call)):
        hint = "If every element is meant to meet every other, work in chunks. Otherwise give the operands one shape."
        return Explanation(f"{message} {broadcast}", hint, details)
    root = list(recording.stack(call))[-1]
    if not (root.grad_enabled or failure.node):
        return Explanation(message, "Use a smaller batch, or autocast. Move results that you keep to the CPU.", details)
    if root.kind == "module" and not root.training and not failure.node:
        hint = "The model is in eval mode but keeps its graph. If no backward follows, call it under torch.no_grad()."
        return Explanation(message, hint, details)
    if call.step:
        details.append(
            f"The {count(call.step, 'step')} before fitted: look for a larger batch, or for tensors that pile up."
        )
    return Explanation(message, _TRAINING, details)


def _large_broadcast(op: Call) -> str:
    given = operands(op) if is_op(op, Op.POINTWISE | Op.PAIRED) else []
    aligned = itertools.zip_longest(*(reversed(value.layout.shape) for value in given), fillvalue=1)
    result = [max(sizes) for sizes in aligned][::-1]
    if not given or math.prod(result) < LARGE_BROADCAST * max(value.layout.numel for value in given):
        return ""
    needed = mebibytes(math.prod(result) * max(value.layout.itemsize for value in given))
    return f"It broadcasts {listing([shape(value) for value in given])} to {result}, which takes {needed}."


def _largest_results(recording: Recording, step: int, device: str) -> list[str]:
    """Views and in-place results take no new memory."""
    by_line: Counter[str] = Counter()
    for op in recording.calls.values():
        if op.kind == "op" and op.step == step:
            given = {value.storage for value in op.inputs()}
            made = [value for value in op.outputs() if value.storage not in given and value.layout.device == device]
            by_line[f"{op_name(op)}{at_line(op.file, op.line)}"] += sum(map(nbytes, made))
    if not by_line.total():
        return []
    largest = [f"{mebibytes(size)} from {line}" for line, size in by_line.most_common(3) if size]
    total = mebibytes(by_line.total())
    return [
        f"This step's recorded ops made {total} of results, some freed since. By line, the most is {listing(largest)}."
    ]


def _parameter_sizes(recording: Recording) -> list[str]:
    sizes = ((model.name, sum(map(nbytes, model.parameters.values()))) for model in recording.models)
    return [f"The parameters of {name} take {mebibytes(size)}." for name, size in sizes if size]
