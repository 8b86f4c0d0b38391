"""A few numbers that change when any bit of some tensors does, worked out on their own device without waiting for it.

The arithmetic is on integers, so it gives the same on every device, whatever the order of its sums. It guards against
accidents, and not against an opponent.
"""

import struct
import zlib
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from tdebug.tensors import internals
from tdebug.tensors.layout import elements, is_ordinary

FOLD = 65521  # A prime, so that a large tensor's rows do not fall on one another when it is folded to this length.
_WORDS = {1: torch.uint8, 2: torch.int16}
_MIXERS = (-7046029254386353131, -4658895280553007687, -7723592293110705685)


def fingerprint(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Scalars, of which `digest` makes one number once they are on the host. Call it under `Quiet`.

    A sharded tensor counts by this rank's part. Raises Refusal for one whose elements cannot be read.
    """
    scalars, small, size = [], list[Tensor](), 0
    for tensor in map(_dense, tensors):
        count = tensor.numel()
        if count > FOLD:
            scalars.append(_keyed_sum([tensor]))
            continue
        if small and (size + count > FOLD or tensor.dtype != small[0].dtype or tensor.device != small[0].device):
            scalars.append(_keyed_sum(small))
            small, size = [], 0
        if count:
            small.append(tensor)
            size += count
    return [*scalars, _keyed_sum(small)] if small else scalars


def digest(numbers: Sequence[float]) -> int:
    """32 bits, and never 0."""
    return zlib.crc32(struct.pack(f"<{len(numbers)}d", *numbers)) or 1


def _dense(tensor: Tensor) -> Tensor:
    if is_ordinary(tensor) and tensor.untyped_storage().nbytes():
        return tensor
    return tensor.coalesce().values() if tensor.is_sparse else elements(tensor)[0]


def _keyed_sum(tensors: list[Tensor]) -> Tensor:
    """A plain sum would miss two elements that swap, or that round in opposite directions."""
    flat = internals.end_to_end(tensors).resolve_conj().resolve_neg()
    words = flat.as_strided([len(flat)], [1]).view(_WORDS.get(flat.itemsize, torch.int32))
    if (rows := len(words) // FOLD) and len(words) > FOLD:  # One pass, with no copy of its size.
        rest = words[rows * FOLD :]
        words = words[: rows * FOLD].view(rows, FOLD).sum(0, dtype=words.dtype)
        words[: len(rest)] += rest
    return (words * _keys(words.device)[: len(words)]).sum()


@cache
def _keys(device: torch.device) -> Tensor:
    """Odd, and unrelated to their neighbours. A random generator would be moved, and an upload would wait."""
    keys = torch.arange(1, FOLD + 1, device=device)
    for mixer in _MIXERS:
        keys = keys * mixer
        keys = keys ^ (keys >> 29)
    return keys | 1
