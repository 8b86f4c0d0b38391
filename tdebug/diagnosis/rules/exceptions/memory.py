"""Explains running out of memory: which op asked for it, and what had taken it. It reads only shapes."""

import itertools
import math
from collections import Counter

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op, operands
from tdebug.diagnosis.analysis.reading import nbytes
from tdebug.diagnosis.messages import at_line, byte_size, count, listing, op_name, shape
from tdebug.diagnosis.rules.exceptions.explanation import Explanation
from tdebug.protocol.profile import Shortage
from tdebug.recording.log import Call, Failure, Recording

LARGE_BROADCAST = 16  # Times the size of the largest operand.
_TRAINING = "Use a smaller batch with gradient accumulation, autocast, or torch.utils.checkpoint on the largest blocks."
_EVALUATING = "Use a smaller batch, or autocast. Move results that you keep to the CPU."


def explain_out_of_memory(recording: Recording, failure: Failure, call: Call | None) -> Explanation:
    shortage, devices = failure.shortage, [value.layout.device for value in call.inputs()] if call else []
    devices += [value.layout.device for model in recording.models for value in model.parameters.values()]
    device = next((name for name in devices if name != "cpu"), "cpu" if devices else "")
    subject = "This line" if call is None else f"The backward of {op_name(call)}" if failure.node else op_name(call)
    asked = f", asking for {byte_size(failure.asked)}" if failure.asked else ""
    message = f"{subject} ran out of memory{f' on {device}' if device and call else ''}{asked}."
    details = (
        _holders(shortage) if shortage else [*_largest_results(recording, call, device), *_parameter_sizes(recording)]
    )
    details.append(_own_share(recording, failure, device))
    if call is None:
        hint = "It is outside the model's calls. Look at what it makes, and at tensors kept from earlier steps."
        found = Explanation(message, hint, details)
    elif not failure.node and (broadcast := _large_broadcast(call)):
        hint = "If every element is meant to meet every other, work in chunks. Otherwise give the operands one shape."
        found = Explanation(f"{message} {broadcast}", hint, details)
    else:
        found = Explanation(message, _remedy(recording, failure, call), details)
        if call.step:
            earlier = f"The {count(call.step, 'step')} before fitted"
            details.append(f"{earlier}: look for a larger batch, or for tensors that pile up.")
    found.from_inputs = bool(shortage and shortage.fitting_batch)
    return found


def _remedy(recording: Recording, failure: Failure, call: Call) -> str:
    root, shortage = list(recording.stack(call))[-1], failure.shortage
    trains = root.grad_enabled or bool(failure.node)
    if trains and root.kind == "module" and not root.training and not failure.node:
        advice = [
            "The model is in eval mode but keeps its graph. If no backward follows, call it under torch.no_grad()."
        ]
    else:
        advice = []
    if shortage and shortage.fitting_batch:
        advice.append(
            f"A batch of about {shortage.fitting_batch:,} should fit, in place of {shortage.batch:,} "
            "(the first axis of the input)."
        )
    elif shortage and shortage.fitting_batch == 0:
        advice.append("No batch is small enough. Use a smaller model or dtype, freeze layers, or shorten each sample.")
    if shortage and shortage.checkpoint:
        freed = byte_size(shortage.checkpoint_bytes)
        advice.append(f"With torch.utils.checkpoint on {shortage.checkpoint}, about {freed} less would be kept.")
    elif trains and shortage and 2 * shortage.peak.activations > shortage.peak.total:
        advice.append("torch.utils.checkpoint around the lines that hold the most would keep less.")
    return " ".join(advice) or (_TRAINING if trains else _EVALUATING)


def _holders(shortage: Shortage) -> list[str]:
    use = shortage.use or shortage.peak
    parts = {"weights": use.weights, "gradients": use.gradients, "optimizer state": use.optimizer}
    parts |= {"inputs": use.inputs, "activations": use.activations}
    sizes = listing([f"{byte_size(size)} of {name}" for name, size in parts.items() if size])
    whole = f"Sized with no data, the whole step needs {byte_size(shortage.peak.total)}."
    details = [f"{whole} {'At this point' if shortage.use else 'At that peak'} it holds {sizes}."]
    if use.by_line:
        modules = [f"{byte_size(each.bytes)} in {each.module or 'the root'}" for each in use.by_module[:3]]
        lines = [f"{byte_size(each.bytes)} from {each.op}{at_line(each.file, each.line)}" for each in use.by_line[:3]]
        details += [f"By module, the most is {listing(modules)}.", f"By line, the most is {listing(lines)}."]
    return details


def _own_share(recording: Recording, failure: Failure, device: str) -> str:
    if device != "cpu":
        return f"tdebug itself holds {byte_size(failure.own_bytes)} on the device, beside the batch."
    advice = " To rule that out, use --memory 0." if recording.store.used > 1 << 24 else ""
    return f"tdebug's own copies of tensors take {byte_size(recording.store.used)}.{advice}"


def _large_broadcast(op: Call) -> str:
    given = operands(op) if is_op(op, Op.POINTWISE | Op.PAIRED) else []
    aligned = itertools.zip_longest(*(reversed(value.layout.shape) for value in given), fillvalue=1)
    result = [max(sizes) for sizes in aligned][::-1]
    if not given or math.prod(result) < LARGE_BROADCAST * max(value.layout.numel for value in given):
        return ""
    needed = byte_size(math.prod(result) * max(value.layout.itemsize for value in given))
    return f"It broadcasts {listing([shape(value) for value in given])} to {result}, which takes {needed}."


def _largest_results(recording: Recording, call: Call | None, device: str) -> list[str]:
    """Views and in-place results take no new memory."""
    by_line: Counter[str] = Counter()
    for op in recording.calls.values():
        if op.kind == "op" and call and op.step == call.step:
            given = {value.storage for value in op.inputs()}
            made = [value for value in op.outputs() if value.storage not in given and value.layout.device == device]
            by_line[f"{op_name(op)}{at_line(op.file, op.line)}"] += sum(map(nbytes, made))
    if not by_line.total():
        return []
    largest = [f"{byte_size(size)} from {line}" for line, size in by_line.most_common(3) if size]
    total = byte_size(by_line.total())
    return [
        f"This step's recorded ops made {total} of results, some freed since. By line, the most is {listing(largest)}."
    ]


def _parameter_sizes(recording: Recording) -> list[str]:
    sizes = ((model.name, sum(map(nbytes, model.parameters.values()))) for model in recording.models)
    return [f"The parameters of {name} take {byte_size(size)}." for name, size in sizes if size]
