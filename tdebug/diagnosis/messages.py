"""The phrases that findings are made of."""

import math
import os
import re
from collections.abc import Sequence

from tdebug.diagnosis.analysis.axes import size_history
from tdebug.diagnosis.analysis.lineage import input_name
from tdebug.diagnosis.analysis.magnitudes import Suspect
from tdebug.diagnosis.analysis.ops import facts, operands
from tdebug.diagnosis.analysis.roles import AxisRoles
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call, Pass, Recording
from tdebug.recording.values import Value

MESSAGE_LIMIT = 400
MORE_VALUES = (
    "Give it more values: use a larger batch or input, or a norm over other axes, such as LayerNorm or GroupNorm."
)


def finding_at(
    recording: Recording,
    call: Call | None,
    kind: str,
    severity: Severity,
    message: str,
    hint: str,
    details: Sequence[str] = (),
) -> Finding:
    finding = Finding(
        kind=kind,
        severity=severity,
        module=None,
        file=None,
        line=None,
        message=message,
        hint=hint,
        details=list(details),
    )
    if call is not None:
        finding.module, finding.root = call.path, call.module.root if call.module else None
        finding.call, finding.op, finding.step = call.id, None if call.kind == "module" else call.name, call.step
        finding.classes = call.module.classes if call.module else ()
        move(recording, finding, call.file, call.line)
    return finding


def move(recording: Recording, finding: Finding, file: str | None, line: int | None) -> Finding:
    finding.file, finding.line, finding.source = file, line, recording.source(file, line)
    return finding


def depends_on_input(recording: Recording, finding: Finding) -> Finding:
    """What follows from an input that tdebug made up is not the user's bug. Call it once for a finding."""
    if recording.guessed_inputs:
        finding.severity = "note"
        finding.message = f"On a guessed input, so this may be no fault of the model: {finding.message}"
        finding.hint = "Give real inputs with -i, such as -i 2x3x224x224 or -i batch.pt."
    return finding


def about_gradients(recording: Recording, backward: Pass, finding: Finding) -> Finding:
    """Say what was guessed, in a finding that rests on the values of gradients."""
    if backward.guessed:
        finding.details.append("No loss was given, so backward started from a random gradient.")
    return depends_on_input(recording, finding)


def norm_finding(recording: Recording, kind: str, severity: Severity, symptom: str, suspects: list[Suspect]) -> Finding:
    """Blame the first of the norms that changed the gradient."""
    first, *others = suspects
    message = f"{symptom} {op_name(first.op)} {first.reason}. It multiplies the gradient by {figure(first.gain)}."
    factors = [f"{place(other.op)} by {figure(other.gain)}" for other in others]
    details = [f"Later norms multiply it too: {listing(factors)}."] if others else []
    return finding_at(recording, first.op, kind, severity, message, first.hint, details)


def few_values(norm: Call, number: int) -> str:
    return f"takes each mean and variance of {shape(norm.inputs()[0])} over only {count(number, 'value')}"


def byte_size(nbytes: int) -> str:
    power = min(4, max(0, int(nbytes).bit_length() - 1) // 10)
    return f"{figure(nbytes / 1024**power)} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def figure(number: complex | None) -> str:
    if number is None:
        return "-"
    if isinstance(number, int | complex):
        return str(number)
    if math.isnan(number):
        return "NaN"
    if math.isinf(number):
        return "inf" if number > 0 else "-inf"
    if 1e3 <= abs(number) < 1e6:
        return f"{number:.0f}"
    text = f"{number + 0.0:.4g}"
    if abs(float(text)) == 1 != abs(number):  # Just outside the domain of acos must not read as its edge.
        text = f"{number:.9g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text)


def shape(value: Value) -> str:
    return str(list(value.layout.shape))


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listing(items: Sequence[str], limit: int = 4) -> str:
    if len(items) > limit:
        return f"{', '.join(items[: limit - 1])} and {len(items) - limit + 1} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def place(call: Call) -> str:
    """Such as `softmax in attn (net.py:19)`."""
    inside = f" in {call.path}" if call.path and call.kind != "module" else ""
    return f"{op_name(call)}{inside}{at_line(call.file, call.line)}"


def at_line(file: str | None, line: int | None) -> str:
    """Such as ` (net.py:19)`, or nothing."""
    return f" ({os.path.basename(file)}:{line})" if file else ""


def earlier_cause(cause: Finding) -> str:
    return f"The cause is earlier{at_line(cause.file, cause.line)}: {cause.message}"


def op_name(call: Call) -> str:
    """As the user wrote it. An operator has a plain name, such as `sub` for `__rsub__`."""
    if call.kind == "module" or not call.name.startswith("__"):
        return call.title
    return facts(call).title or facts(call).name


def origin(recording: Recording, value: Value, reader: Call | None) -> str:
    """What a tensor is to the user: a parameter, an input, a variable, or the result of a line."""
    if value.name:
        return value.name
    if name := input_name(recording, value, reader):
        return f"the input {name}"
    producer = recording.get(value.producer)
    if producer and (named := recording.lines.name_of(value)):
        name, visit = named
        file = recording.lines.activation_of(visit).file
        return f"`{name}`" + (f" (line {visit.line})" if reader and reader.file == file else at_line(file, visit.line))
    return f"the result of {place(producer)}" if producer else "a tensor made outside the recorded ops"


def axis_name(roles: AxisRoles, value: Value, number: int) -> str:
    """Such as `axis 1 (position)`."""
    role = roles.names(value)[number]
    return f"axis {number} ({role})" if role else f"axis {number}"


def axis_names(roles: AxisRoles, value: Value) -> str:
    return f"({', '.join(name or '?' for name in roles.names(value))})"


def size_origin(recording: Recording, reader: Call, value: Value, number: int) -> str:
    """A sentence on where one axis got its size."""
    axis, producer = size_history(recording, reader, value, number)[-1]
    start = f"The size {axis.size} comes from"
    if producer is None:
        return f"{start} axis {axis.number} of {origin(recording, axis.value, reader)}, {shape(axis.value)}."
    before = next((f" from {shape(source)}" for source in operands(producer)), "")
    return f"{start} {place(producer)}, which made {shape(axis.value)}{before}."


def profile(value: Value) -> str:
    """Such as `float32 [2, 3], -1.2 to 4, 1 NaN`."""
    parts, stats = [f"{value.layout.dtype} {shape(value)}"], value.summary()
    if stats is not None:
        if stats.min is not None:
            span = figure(stats.min) if stats.min == stats.max else f"{figure(stats.min)} to {figure(stats.max)}"
            parts.append(span)
        parts += [f"{number:,} {what}" for number, what in ((stats.nan, "NaN"), (stats.inf, "Inf")) if number]
    return ", ".join(parts)


def operand_lines(recording: Recording, call: Call, limit: int = 4) -> list[str]:
    return [f"{profile(value)}: {origin(recording, value, call)}" for value in call.inputs()[:limit]]


def error_text(kind: str, message: str) -> str:
    """An exception on one line of bounded length."""
    text = " ".join(message.split())
    if len(text) > MESSAGE_LIMIT:
        text = text[:MESSAGE_LIMIT] + "..."
    return f"{kind}: {text}" if text else kind
