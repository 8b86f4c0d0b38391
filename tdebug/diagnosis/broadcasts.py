"""`(N, 1)` against `(N,)`: an op that pairs every sample with every other, by accident."""

import torch

from tdebug.diagnosis.dataflow import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTWISE,
    PERMUTES,
    REDUCTIONS,
    RESHAPES,
    lineage,
    names,
    operands,
    source_of,
    verb,
)
from tdebug.diagnosis.survey import Survey
from tdebug.diagnosis.wording import depends_on_input, finding_at, op_name, origin, shape
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call
from tdebug.recording.values import Value

LOOKAHEAD = 64  # Ops to follow from a broadcast, to see what it is used for.
_LOSSES = names("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div")
_PAIRWISE = ARITHMETIC | COMPARISONS | _LOSSES
_ANY_SHAPE = (ELEMENTWISE | _PAIRWISE | REDUCTIONS | RESHAPES) - {"triu", "tril"}
_RELAYOUTS = RESHAPES | PERMUTES | {"getitem"}


def silent_broadcasts(survey: Survey) -> list[Finding]:
    found: dict[tuple[str | None, int | None, str], Finding | None] = {}
    accidental: set[int] = set()
    for op in survey.ops:
        read = survey.reads[op.id]
        key = op.file, op.line, op.name
        if len(read) == 2 and not op.error and verb(op) in _PAIRWISE and op.outputs() and key not in found:
            flat, column = sorted(read, key=lambda value: len(value.layout.shape))
            if (axis := _extra_axis(column, flat)) is not None:
                wrong = _is_loss(survey, op) or not _meant(survey, op, column, flat, accidental)
                found[key] = _describe(survey, op, column, flat, axis) if wrong else None
    return [finding for finding in found.values() if finding]


def _extra_axis(column: Value, flat: Value) -> int | None:
    """The axis of size 1 that is all that tells two shapes apart, if it makes their broadcast larger than either."""
    long, short = column.layout.shape, flat.layout.shape
    if len(long) != len(short) + 1:
        return None
    for axis in range(1, len(long)):
        if long[axis] == 1 and long[:axis] + long[axis + 1 :] == short and any(size > 1 for size in long[:axis]):
            return axis
    return None


def _is_loss(survey: Survey, op: Call) -> bool:
    """One of torch's, or the mean of a squared or absolute difference from a target."""
    if verb(op) != "sub" or sum(value.edge is not None for value in op.inputs()) != 1:
        return verb(op) in _LOSSES
    for wanted in (("pow", "square", "abs"), ("mean", "sum")):
        users = survey.users.get(op.outputs()[0].id, [])
        if len(users) != 1 or verb(users[0]) not in wanted or not users[0].outputs():
            return False
        op = users[0]
    return op.outputs()[0].layout.numel == 1


def _meant(survey: Survey, op: Call, column: Value, flat: Value, accidental: set[int]) -> bool:
    recording = survey.recording
    shaper = source_of(recording, column, ELEMENTWISE)[1]
    if shaper and _adds_axis(shaper):
        return True  # The user added that axis, which is how an outer product is written.
    for value in (column, flat):
        source, maker = source_of(recording, value, ELEMENTWISE | _RELAYOUTS)
        if source.name or (maker and verb(maker) in ("arange", "linspace", "logspace")):
            return True  # A table of frequencies or weights, which is as long as the batch by chance.
    through = ELEMENTWISE | _RELAYOUTS | REDUCTIONS
    histories = [{id(v) for v, _ in lineage(recording, value, through)} for value in (column, flat)]
    return bool(histories[0] & histories[1]) or _used_as_table(survey, op, accidental)


def _adds_axis(op: Call) -> bool:
    if verb(op) == "getitem":
        return op.args[1] is None or (isinstance(op.args[1], tuple) and None in op.args[1])
    return verb(op) in RESHAPES and len(op.inputs()[0].layout.shape) < len(op.outputs()[0].layout.shape)


def _used_as_table(survey: Survey, op: Call, accidental: set[int]) -> bool:
    """Whether the result meets a real table of pairs, or an op that only makes sense on one."""
    waiting = op.outputs()[:1]
    size, derived = waiting[0].layout.numel, {waiting[0].id}
    for value in waiting:
        for user in survey.users.get(value.id, ())[:LOOKAHEAD]:
            if user.outputs() and verb(user) not in _ANY_SHAPE:
                return True
            others = [other for other in operands(user) if other.id not in derived and other.id not in accidental]
            if any(other.layout.numel == size and _is_table(survey, other) for other in others):
                return True
            for result in user.outputs()[:1]:
                if result.id not in derived and result.layout.numel == size and len(waiting) < LOOKAHEAD:
                    derived.add(result.id)
                    waiting.append(result)
    accidental |= derived
    return False


def _is_table(survey: Survey, value: Value) -> bool:
    """False if it owes its size to a broadcast of the same doubtful sort."""
    for _, maker in lineage(survey.recording, value, ELEMENTWISE):
        read = sorted(maker.inputs() if maker else [], key=lambda operand: len(operand.layout.shape))
        if len(read) == 2 and _extra_axis(read[1], read[0]) is not None:
            shaper = survey.recording.get(read[1].producer)
            return shaper is not None and _adds_axis(shaper)
    return True


def _describe(survey: Survey, op: Call, column: Value, flat: Value, axis: int) -> Finding:
    recording = survey.recording
    result = list(torch.broadcast_shapes(column.layout.shape, flat.layout.shape))
    first, second = op.inputs()
    message = (
        f"{op_name(op)} broadcasts {shape(first)} against {shape(second)} to {result}, "
        "so every sample is paired with every other."
    )
    details = [f"{shape(value)} is {origin(recording, value, op)}." for value in (first, second)]
    hint = f"Give them one shape: .squeeze({axis}) on the {shape(column)} tensor."
    # Until its root returns, the op that shows it to be meant may be yet to come.
    sure = verb(op) in _LOSSES or survey.root_of[op.id].done or recording.failure is not None
    finding = finding_at(recording, op, "silent-broadcast", "warning" if sure else "note", message, hint, details)
    return depends_on_input(recording, finding)
