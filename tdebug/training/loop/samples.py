"""Small samples of parameters, to see whether they change."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tdebug.tensors.layout import dense_parts, in_memory_order

Item = TypeVar("Item")
ELEMENTS = 256
PARAMETERS = 48


def evenly(items: Sequence[Item], limit: int = PARAMETERS) -> list[Item]:
    if len(items) <= limit:
        return list(items)
    return [items[place * (len(items) - 1) // (limit - 1)] for place in range(limit)]


def sample(tensor: Tensor, elements: int = ELEMENTS) -> Tensor | None:
    """A view of the same elements each time. None if it has none that can be had without a copy."""
    parts = [] if tensor.is_sparse else dense_parts([tensor.detach()])
    part = in_memory_order(parts[0]) if parts else None
    if part is None or not (part.numel() and part.is_contiguous() and part.is_floating_point() and part.itemsize > 1):
        return None
    return part.view(-1)[:: part.numel() // elements | 1]  # An odd stride does not stay in one column.


def take_samples(parameters: Sequence[Tensor]) -> dict[int, Tensor]:
    """Copies for some of them, by their ids."""
    return {id(each): part.clone() for each in evenly(parameters) if (part := sample(each)) is not None}


def unchanged(parameter: Tensor, earlier: Tensor) -> Tensor:
    """For each element of an earlier sample. Nothing is unchanged in a parameter that has been moved or resized."""
    now = sample(parameter)
    if now is None or (now.shape, now.device) != (earlier.shape, earlier.device):
        return torch.zeros_like(earlier, dtype=torch.bool)
    return now == earlier


def changes(parameters: Sequence[Tensor], samples: Mapping[int, Tensor]) -> list[Tensor]:
    """For each that has a sample, the share of that which has changed."""
    return [(~unchanged(each, samples[id(each)])).float().mean() for each in parameters if id(each) in samples]
