"""Figures over a whole tensor, worked out in float64 a chunk at a time, on the tensor's own device."""

import math
import threading
from collections import Counter

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Histogram, Number, Stats
from tdebug.tensors import internals
from tdebug.tensors.layout import as_real, chunks, elements, is_ordinary

_REDUCIBLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
COUNTED_VALUES = 12
DISTINCT_LIMIT = 100_000
_threads = threading.local()


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The cheapest test for NaN and Inf, which both propagate. It does not wait for a GPU."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    low, high = torch.aminmax(tensor if tensor.dtype in _REDUCIBLE else as_real(tensor))
    return low, high


def _local(tensors: list[Tensor]) -> list[Tensor]:
    """Dense parts that this process holds. A sparse gradient counts by its stored values."""
    parts = (tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors if not tensor.is_meta)
    return [part if is_ordinary(part) else elements(part)[0] for part in parts]


def all_finite(tensors: list[Tensor]) -> bool:
    return all(math.isfinite(end) for tensor in _local(tensors) for end in extremes(tensor) or ())


def joint_norm(tensors: list[Tensor]) -> float:
    """The norm of all their elements together, with one wait for each device. It may overflow."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in _local(tensors):
        by_device.setdefault(tensor.device, []).append(tensor)
    return math.hypot(*(float(torch.stack(internals.norms(group)).float().norm()) for group in by_device.values()))


def summarize(tensor: Tensor, note: str = "") -> Stats:
    stats = Stats(note=note or ("magnitudes" if tensor.is_complex() else ""))
    if not tensor.is_contiguous():  # Order is nothing to these figures, and memory is quickest read in its own.
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    count, mean, spread = 0, 0.0, 0.0  # `spread` is the root of the summed squared deviations, which cannot overflow.
    for chunk in chunks(tensor):
        values, spare = _scratch(chunk)
        exact = chunk.view(-1) if chunk.dtype == torch.float32 and chunk.is_contiguous() else values  # Half the bytes.
        low: Number
        high: Number
        low, high = map(float, torch.aminmax(exact))
        if not (math.isfinite(low) and math.isfinite(high)):
            stats.nan += int(values.isnan().sum())
            stats.inf += int(values.isinf().sum())
            values = exact = values[values.isfinite()]
            if not values.numel():
                continue
            low, high = map(float, torch.aminmax(values))
        if chunk.dtype == torch.int64:  # Float64 rounds these above 2**53.
            low, high = map(int, torch.aminmax(chunk))
        elif chunk.dtype == torch.uint64:  # Torch cannot compare these, so they are shifted into int64.
            low, high = (int(end) + 2**63 for end in torch.aminmax(chunk.view(torch.int64) ^ -(2**63)))
        elif not (chunk.is_floating_point() or chunk.is_complex()):
            low, high = int(low), int(high)
        size = values.numel()
        if low <= 0 <= high:  # A chunk is small enough for float32 to count exactly.
            stats.zeros += size - int(torch.dot(signs := torch.sign(exact, out=spare.view(exact.dtype)[:size]), signs))
        stats.min = low if stats.min is None else min(stats.min, low)
        stats.max = high if stats.max is None else max(stats.max, high)
        part_mean, part_spread = (float(low), 0.0) if low == high else _moments(values, max(-low, high))
        total = count + size
        spread = math.hypot(spread, part_spread, (part_mean - mean) * math.sqrt(count * size / total))
        mean = part_mean if part_mean == mean else mean * (count / total) + part_mean * (size / total)
        count = total
    if count:
        stats.mean, stats.norm = mean, math.hypot(spread, mean * math.sqrt(count))
        stats.std = spread / math.sqrt(count - 1) if count > 1 else None
    return stats


def _scratch(chunk: Tensor) -> tuple[Tensor, Tensor]:
    """The chunk in float64, and as much room again. Fresh memory would cost more than all the arithmetic."""
    size = chunk.numel()
    if not chunk.is_cpu or chunk.is_complex():
        values = as_real(chunk).reshape(-1).clone()
        return values, torch.empty_like(values)
    room = getattr(_threads, "room", None)
    if room is None or room.shape[1] < size:
        with torch.inference_mode(False):
            room = _threads.room = torch.empty(2, size, dtype=torch.float64, device="cpu")
    return room[0, :size].view(chunk.shape).copy_(chunk).view(-1), room[1, :size]


def _moments(values: Tensor, largest: float) -> tuple[float, float]:
    """The mean, and the root of the summed squared deviations. It overwrites `values`."""
    scale = 1.0 if 1e-100 < largest < 1e100 else largest
    if scale != 1.0:
        values /= scale
    total, squares = float(values.sum()), float(torch.dot(values, values))
    mean = total / values.numel()
    if total * mean < squares / 2:
        squares -= total * mean
    else:  # That subtraction would cancel, so centre the values first.
        squares = float(torch.dot(values.sub_(mean), values))
    return mean * scale, math.sqrt(squares) * scale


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
        totals += torch.bincount(places.long().clamp_(0, bins - 1), minlength=bins).cpu()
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


def locate(tensor: Tensor, stats: Stats, what: str) -> list[int]:
    """The index of the first minimum, maximum or NaN; with no NaN, "nan" finds the first Inf."""
    wanted = stats.min if what == "min" else stats.max
    wide, passed = tensor.dtype in (torch.int64, torch.uint64), 0
    for chunk in chunks(tensor):
        values = (chunk.view(torch.int64) if wide else as_real(chunk)).reshape(-1)
        if what == "nan":
            hits = values.isnan() if stats.nan else values.isinf()
        elif wanted is not None:
            hits = values == ((wanted + 2**63) % 2**64 - 2**63 if wide else wanted)
        else:
            break
        if hits.any():
            return unravel(passed + int(hits.byte().argmax()), tuple(tensor.shape))
        passed += values.numel()
    raise Refusal("it has no NaN or Inf" if what == "nan" else "it has no finite elements")


def unravel(position: int, shape: tuple[int, ...]) -> list[int]:
    index = []
    for size in reversed(shape):
        position, place = divmod(position, size)
        index.append(place)
    return index[::-1]
