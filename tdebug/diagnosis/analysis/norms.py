"""The groups of values that a norm takes its statistics over."""

import math
from dataclasses import dataclass

import torch

from tdebug.diagnosis.analysis.axes import reduced_axes
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import argument, arguments, is_op
from tdebug.diagnosis.analysis.reading import blocks, read, widened
from tdebug.recording.log import Call


@dataclass
class Groups:
    """With the input reshaped to `shape`, each statistic is taken over `axes`."""

    shape: tuple[int, ...]
    axes: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)


def groups_of(norm: Call) -> Groups | None:
    """None if it uses running statistics."""
    shape, named = norm.inputs()[0].layout.shape, arguments(norm)
    if not named.get("training", True):
        return None
    if number := named.get("num_groups"):
        shape = (shape[0], number, shape[1] // number, *shape[2:])
    axes = list(range(len(shape)))
    if is_op(norm, Op.CHANNELS_FIRST):
        return Groups(shape, [0, *axes[2:]] if is_op(norm, Op.ACROSS_BATCH) else axes[2:])
    last = named.get("normalized_shape")
    return Groups(shape, axes[-len(last) :] if isinstance(last, tuple | list) else reduced_axes(norm))


def eps_of(norm: Call) -> float:
    default = 1e-5 if is_op(norm, Op.CENTRES) else torch.finfo(getattr(torch, norm.inputs()[0].layout.dtype)).eps
    return float(argument(norm, "eps", default))


def count_constant(norm: Call, groups: Groups) -> int | None:
    """How many groups vary by less than eps, so that eps alone decides the scale. None if they cannot be read."""
    tensor = read(norm.inputs()[0])
    if tensor is None:
        return None
    last, eps = tuple(range(-len(groups.axes), 0)), eps_of(norm)
    counts = []
    for block in map(widened, blocks(tensor.view(groups.shape).movedim(tuple(groups.axes), last), len(last))):
        if is_op(norm, Op.LENGTH):
            spread = torch.linalg.vector_norm(block, dim=last)
        else:
            spread = block.var(last, correction=0) if is_op(norm, Op.CENTRES) else block.square().mean(last)
        counts.append((spread <= eps).count_nonzero())
    return int(sum(counts))
