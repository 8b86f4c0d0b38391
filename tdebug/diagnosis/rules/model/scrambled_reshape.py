"""scrambled-reshape: a view or reshape that moves an axis, which only a permute can do."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.analysis.roles import BATCH, CHANNEL, HEAD, POSITION, AxisRoles, Factor, joined
from tdebug.diagnosis.messages import axis_names, depends_on_input, finding_at, op_name, origin, shape
from tdebug.diagnosis.rule import Context, Rule, if_downstream
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call

KIND = "scrambled-reshape"


def check(context: Context) -> Iterator[Finding]:
    index, recording = context.index, context.recording
    for op in index.ops:
        if not is_op(op, Op.RESHAPE) or not op.outputs() or in_library(op.file):
            continue
        roles, source, result = index.roles, op.inputs()[0], op.outputs()[0]
        if (move := _moved(roles, roles.factors(source), result.layout.shape)) and not _is_undone(index, op):
            factor, axis = move
            role = roles.role_of(factor) or "unknown"
            message = (
                f"{op_name(op)} makes {shape(result)} from {shape(source)}, which is {axis_names(roles, source)}. "
                f"Axis {axis} of the result has the size of the {role} axis, {factor.size}, but not its elements: "
                "a reshape keeps their order, so each row gets pieces of other rows."
            )
            hint = "Move the axes with transpose or permute, and reshape only to split or merge neighbours."
            details = [f"{shape(source)} is {origin(recording, source, op)}."]
            yield depends_on_input(recording, finding_at(recording, op, KIND, "warning", message, hint, details))


RULE = Rule(KIND, check, causes=("future-leak", "padding-leak", "wrong-axis"), follows=if_downstream)


def _boundaries(sizes: Sequence[int]) -> set[int]:
    return {1, *itertools.accumulate(sizes, operator.mul)}


def _tangles(before: Sequence[int], after: Sequence[int]) -> list[range]:
    """The stretches of axes that are both split and merged, by how many elements come before their ends."""
    old, new = _boundaries(before), _boundaries(after)
    stretches = (range(low + 1, high) for low, high in itertools.pairwise(sorted(old & new)))
    return [each for each in stretches if any(end in each for end in old) and any(end in each for end in new)]


def _moved(roles: AxisRoles, factors: list[Factor], target: tuple[int, ...]) -> tuple[Factor, int] | None:
    """An axis of the source, and the axis of the result that it was meant to become."""
    factors = joined([factor for factor in factors if factor.size > 1])
    sizes = [factor.size for factor in factors]
    if math.prod(sizes) != math.prod(target) or 0 in target:
        return None
    tangles = _tangles(sizes, target)
    starts = [math.prod(sizes[:number]) for number in range(len(sizes))]
    tangled = [n for n, start in enumerate(starts) if any(each.start - 1 <= start < each.stop for each in tangles)]
    if not any(roles.role_of(factors[number]) in (BATCH, POSITION) for number in tangled):
        return _in_place_of_heads(roles, factors, target)
    for number in sorted(tangled, key=lambda each: roles.role_of(factors[each]) != POSITION):
        rest = sizes[:number] + sizes[number + 1 :]
        for axis, size in enumerate(target):
            is_inside = any(each.start - 1 <= math.prod(target[:axis]) < each.stop for each in tangles)
            if size == sizes[number] and is_inside and not _tangles(rest, target[:axis] + target[axis + 1 :]):
                return factors[number], axis
    return None


def _in_place_of_heads(roles: AxisRoles, factors: list[Factor], target: tuple[int, ...]) -> tuple[Factor, int] | None:
    """With as many heads as positions, the sizes alone show nothing."""
    if [roles.role_of(factor) for factor in factors[-3:]] != [HEAD, POSITION, CHANNEL]:
        return None
    head, position, channel = factors[-3:]
    is_swapped = head.size == position.size and target[-2:] == (position.size, head.size * channel.size)
    return (position, len(target) - 2) if is_swapped else None


def _is_undone(index: DataflowIndex, op: Call) -> bool:
    """As for the statistics of groups of channels: nothing but reductions sees it before it is reshaped back."""
    passes, had = ELEMENTWISE | Op.NORM | Op.SOFTMAX, op.inputs()[0].layout.shape
    users = [user for user, _ in index.reached_from(op.outputs(), passes) if not is_op(user, passes)]
    restores = [is_op(user, Op.RESHAPE) and any(v.layout.shape == had for v in user.outputs()) for user in users]
    return (
        bool(users)
        and all(back or is_op(user, Op.REDUCTION) for back, user in zip(restores, users))
        and (any(restores) or all(not value.layout.shape for user in users for value in user.outputs()))
    )
