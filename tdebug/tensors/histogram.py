"""How a tensor's elements are distributed."""

import math
from collections import Counter

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Histogram, Stats
from tdebug.tensors.layout import as_real, chunks

COUNTED_VALUES = 12
DISTINCT_LIMIT = 100_000


def histogram(tensor: Tensor, stats: Stats, bins: int) -> Histogram:
    if stats.min is None or stats.max is None:
        raise Refusal("it has no finite elements")
    low, high = float(stats.min), float(stats.max)
    if not (tensor.is_floating_point() or tensor.is_complex()) and (counted := _value_counts(tensor)):
        common = sorted(counted.most_common(COUNTED_VALUES))
        counts = [count for _, count in common]
        return Histogram(low, high, counts, [value for value, _ in common], tensor.numel() - sum(counts))
    result = Histogram(low, high, [])
    if tensor.is_floating_point() and tensor.dtype.itemsize <= 2:
        result.limits = torch.finfo(tensor.dtype).tiny, torch.finfo(tensor.dtype).max
    bins = max(1, min(bins, 1000)) if high > low else 1
    totals = torch.zeros(bins, dtype=torch.int64)
    scale = max(-low, high) or 1.0
    for chunk in chunks(tensor):
        values = as_real(chunk).reshape(-1)
        if not stats.finite:
            values = values[values.isfinite()]
        places = (values / scale - low / scale) * (bins / ((high / scale - low / scale) or 1.0))
        totals += torch.bincount(places.long().clamp_(0, bins - 1), minlength=bins)
        if result.limits and (sizes := values[values != 0].abs()).numel():
            result.subnormal += int((sizes < result.limits[0]).sum())
            result.smallest = min(float(sizes.min()), result.smallest or math.inf)
    result.counts = totals.tolist()
    return result


def _value_counts(tensor: Tensor) -> Counter[int] | None:
    counted: Counter[int] = Counter()
    for chunk in chunks(tensor):
        values, counts = torch.unique(chunk if chunk.dtype == torch.uint64 else chunk.long(), return_counts=True)
        counted.update(dict(zip(values.tolist(), counts.tolist())))
        if len(counted) > DISTINCT_LIMIT:
            return None
    return counted
