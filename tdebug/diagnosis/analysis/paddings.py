"""Finds what the program says is padding in a root's inputs: by a mask, by lengths, or by a token."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.lineage import input_name
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import argument, facts, is_op, tensor_argument
from tdebug.diagnosis.analysis.reading import read
from tdebug.recording.log import Call
from tdebug.recording.values import Value

ELEMENT_LIMIT = 1 << 24


@dataclass
class Padding:
    source: Value  # The mask, the lengths or the tokens.
    real: Tensor  # [batch, position]: False where it is padding.
    evidence: str
    data: Value  # The input that is padded.

    @property
    def is_on_left(self) -> bool:
        return not bool(self.real[:, 0].all())


def paddings(index: DataflowIndex, root: Call) -> list[Padding]:
    """Only for inputs with the batch first, and with samples of different lengths."""
    inputs = [value for value in dict.fromkeys(root.inputs()) if value.layout.numel <= ELEMENT_LIMIT]
    tensors = {value: tensor.cpu() for value in inputs if value.layout.shape and (tensor := read(value)) is not None}
    masks = {value for value, tensor in tensors.items() if tensor.dim() == 2 and _is_binary(tensor)}
    sequences = {value: tensor for value, tensor in tensors.items() if tensor.dim() > 1 and value not in masks}
    found: list[Padding] = []
    for value, tensor in tensors.items():
        name = input_name(index.recording, value, root)
        if value in masks:
            found += _by_mask(index, value, tensor != 0, name, sequences)
        elif not value.layout.floating and tensor.dim() == 1:
            found += _by_lengths(index, value, tensor, name, sequences)
        elif not value.layout.floating and tensor.dim() == 2:
            found += _by_token(index, value, tensor, name)
    return found


def _is_binary(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all())


def _is_ragged(real: Tensor) -> bool:
    """Whether each row is one run of real positions at the same end, and the rows differ."""
    lengths, steps = real.sum(1), real.int().diff(dim=1)
    return bool(lengths.min() > 0 and lengths.min() < lengths.max() and ((steps <= 0).all() or (steps >= 0).all()))


def is_filled(tensor: Tensor, where: Tensor) -> bool:
    """Whether all these positions hold the same, as padding does."""
    rows = tensor[where]
    return rows.numel() > 1 and bool((rows == rows.flatten()[0]).all())


def _by_mask(
    index: DataflowIndex, value: Value, mask: Tensor, name: str, sequences: dict[Value, Tensor]
) -> Iterator[Padding]:
    fitting = {each: tensor for each, tensor in sequences.items() if tensor.shape[:2] == mask.shape}
    # A row with no padding shows the polarity. With none, the padding is taken to be on the right.
    readings = [real for real in (mask, ~mask) if _is_ragged(real)]
    readings.sort(key=lambda real: not real[:, 0].all())
    for real in readings:
        for data, tensor in fitting.items():
            if is_filled(tensor, ~real) and not _is_target(index, data):
                yield Padding(value, real, f"what the input {name} masks", data)
                return
    if readings and fitting and _serves_as_mask(index, value):
        yield Padding(value, readings[0], f"what the input {name} masks", next(iter(fitting)))


def _is_target(index: DataflowIndex, value: Value) -> bool:
    users = index.reached_from([value], Op.COPY | MOVES | Op.UNKNOWN)
    return any(is_op(user, Op.LOSS) and tensor_argument(user, "target") is given for user, given in users)


def _serves_as_mask(index: DataflowIndex, mask: Value) -> bool:
    for user, given in index.reached_from([mask], ELEMENTWISE | MOVES):
        hides = is_op(user, Op.CHOICE) and argument(user, facts(user).mask) is given
        scales = is_op(user, Op.MULTIPLY) and any(each.edge and len(each.layout.shape) > 2 for each in user.inputs())
        if hides or scales or (is_op(user, Op.ATTENTION) and not given.edge):
            return True
    return False


def _by_lengths(
    index: DataflowIndex, value: Value, lengths: Tensor, name: str, sequences: dict[Value, Tensor]
) -> Iterator[Padding]:
    users = [user for user, _ in index.reached_from([value], Op.COPY | MOVES)]
    is_compared = any(is_op(user, Op.COMPARISON) and len(user.inputs()) == 2 for user in users)
    for data, tensor in sequences.items():
        if len(tensor) == len(lengths) and tensor.shape[1] >= lengths.max() and lengths.dtype != torch.bool:
            real = torch.arange(tensor.shape[1], device="cpu") < lengths[:, None]
            if _is_ragged(real) and (is_filled(tensor, ~real) or (is_compared and real[:, -1].any())):
                yield Padding(value, real, f"what lies past the input {name}", data)
                return


def _by_token(index: DataflowIndex, value: Value, tokens: Tensor, name: str) -> Iterator[Padding]:
    for user, _ in index.reached_from([value], Op.COPY | Op.RESHAPE | Op.PERMUTE):
        token = argument(user, "padding_idx") if is_op(user, Op.EMBEDDING) else None
        evidence = f"token {token} of the input {name}, which is the padding_idx of {user.path or user.name}"
        if is_op(user, Op.COMPARISON) and facts(user).name in ("eq", "ne", "gt"):
            token = argument(user, "other")
            evidence = f"token {token} of the input {name}, which line {user.line} masks"
            token = token if any(_serves_as_mask(index, result) for result in user.outputs()) else None
        if type(token) is int and _is_ragged(tokens != token):
            yield Padding(value, tokens != token, evidence, value)
            return
