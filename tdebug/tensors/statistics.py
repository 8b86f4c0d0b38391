"""Figures over a whole tensor, worked out a chunk at a time on the tensor's own device."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Stats
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import as_real, chunks, dense_parts, in_memory_order, is_ordinary, views

DEVICE_CHUNK = 1 << 20
QUICK_CHUNK = 1 << 20  # Stays in the processor's cache between passes. Shorter ones spend their time on calls.
DOT_CHUNK = 1 << 17  # Short enough for a float32 dot product to keep six digits.
_KIND_OF = attrgetter("device", "dtype", "layout", "is_nested")
_REDUCIBLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_threads = threading.local()


class _Part(NamedTuple):
    """One chunk's figures. `spread` is the root of the summed squared deviations, which cannot overflow."""

    finite: float
    low: float
    high: float
    mean: float
    spread: float
    zeros: float
    nan: float = 0
    inf: float = 0


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The cheapest test for NaN and Inf, which both propagate. It does not wait for a device."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.dtype in _REDUCIBLE:  # `aminmax` reads the tensor only once, but would make it contiguous first.
        tensor = in_memory_order(tensor)
        return tensor.aminmax() if tensor.is_cpu and tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    ends = torch.stack([end for part in views(tensor, DEVICE_CHUNK) for end in _widened(part).aminmax()])
    return ends.amin(), ends.amax()


def all_finite(tensors: list[Tensor]) -> bool:
    ends = [end for part in dense_parts(tensors) for end in extremes(part) or ()]
    return all(map(math.isfinite, devices.read_numbers(ends)))


class Norms:
    """The norm of each of some tensors, by key, on their own devices. Making it does not wait, and it may overflow."""

    def __init__(self, tensors: Iterable[tuple[int, Tensor]]) -> None:
        alike: defaultdict[object, list[tuple[int, Tensor]]] = defaultdict(list)
        for pair in tensors:
            alike[type(pair[1]), _KIND_OF(pair[1])].append(pair)
        self._keys: list[int] = []
        self._vectors: list[Tensor] = []
        for pairs in alike.values():
            if is_ordinary(pairs[0][1]):  # Then all of them are. Asking each would cost as much as its norm.
                self._add(pairs)
            else:
                self._add_parts([(key, part) for key, tensor in pairs for part in dense_parts([tensor])])

    def _add_parts(self, pairs: list[tuple[int, Tensor]]) -> None:
        for kind in dict.fromkeys(_KIND_OF(part) for _, part in pairs):
            self._add([pair for pair in pairs if _KIND_OF(pair[1]) == kind])

    def _add(self, pairs: list[tuple[int, Tensor]]) -> None:
        keys, parts = zip(*pairs)
        self._keys += keys
        if parts[0].itemsize == 1:
            alike = [part.float() for part in parts]
        elif parts[0].is_cpu and parts[0].dtype is torch.float32:
            alike = [part if part.numel() <= DOT_CHUNK else _with_same_norm(part) for part in parts]
        else:
            alike = list(parts)
        self._vectors.append(torch.stack(internals.norms(alike)))

    def totals(self) -> list[Tensor]:
        """The joint norm for each device and dtype."""
        return [torch.linalg.vector_norm(vector) for vector in self._vectors]

    def scalars(self) -> list[Tensor]:
        return [scalar for vector in self._vectors for scalar in vector.unbind()]

    def by_key(self, numbers: Iterable[float]) -> dict[int, float]:
        """`numbers` are the `scalars`, once read."""
        found: dict[int, float] = {}
        for key, number in zip(self._keys, numbers):
            found[key] = math.hypot(found[key], number) if key in found else number
        return found


def _with_same_norm(tensor: Tensor) -> Tensor:
    """A short one, if that is easy. On a CPU, dot products take half the time of torch's norm, and keep more digits."""
    if not (tensor := in_memory_order(tensor)).is_contiguous():
        return tensor
    return torch.stack([torch.dot(run, run) for run in tensor.view(-1).split(QUICK_CHUNK)]).sqrt()


def norms_by_device(tensors: list[Tensor]) -> list[Tensor]:
    """For each device and dtype, the norm of all those tensors' elements. It does not wait, and it may overflow."""
    return Norms(enumerate(tensors)).totals()


@internals.no_transforms()
def summarize(tensor: Tensor, note: str = "") -> Stats:
    """Exact to float64, or to float32 on a device that has no float64."""
    try:
        return start_summary(tensor, note)()
    except RuntimeError as error:
        if tensor.is_cpu or not devices.is_out_of_memory(error):
            raise
    return _summary(tensor, note, lambda: chunks(tensor))()  # The device has no room for scratch space.


def start_summary(tensor: Tensor, note: str = "") -> Callable[[], Stats]:
    """Queue the work on the tensor's device. For floats, only calling the result waits, and the tensor is not held."""
    tensor = in_memory_order(tensor)
    return _summary(tensor, note, lambda: chunks(tensor) if tensor.is_cpu else views(tensor, DEVICE_CHUNK))


@internals.no_transforms()
def quick_summary(tensor: Tensor, note: str = "") -> Stats:
    """The same figures, for a tensor that nobody has asked about. Mean, std and norm are good to about six digits."""
    tensor = in_memory_order(tensor)
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()) or tensor.is_neg():
        return summarize(tensor, note)
    return _merged((part for piece in views(tensor.view(-1), QUICK_CHUNK) for part in _quick_parts(piece)), note)


def summarize_runs(memory: memoryview, runs: list[tuple[int, int]]) -> list[Stats | None]:
    """Many runs of float32 at once, each by its start and length. None for a run that needs more care."""
    if not runs:
        return []
    narrow, bounds = _with_bounds(memory, runs)
    with numpy.errstate(all="ignore"):
        wide = narrow.astype(numpy.float64)
        totals, squares = (numpy.add.reduceat(values, bounds)[::2].tolist() for values in (wide, wide * wide))
        zeros = numpy.diff(numpy.flatnonzero(narrow == 0).searchsorted(bounds))[::2].tolist()
    rows = zip(runs, _extremes_between(narrow, bounds), totals, squares, zeros)
    return [_of_sums(size, *ends, total, square, zero) for (_, size), ends, total, square, zero in rows]


def extremes_of_runs(memory: memoryview, runs: list[tuple[int, int]]) -> list[tuple[float, float]]:
    return _extremes_between(*_with_bounds(memory, runs)) if runs else []


def _extremes_between(narrow: Any, bounds: Any) -> list[tuple[float, float]]:
    with numpy.errstate(all="ignore"):
        return list(zip(*(end.reduceat(narrow, bounds)[::2].tolist() for end in (numpy.minimum, numpy.maximum))))


def _with_bounds(memory: memoryview, runs: list[tuple[int, int]]) -> tuple[Any, Any]:
    """As `reduceat` takes them. Every other result is then a run's."""
    starts, sizes = numpy.array(runs).T
    bounds = numpy.stack([starts, starts + sizes], axis=1).reshape(-1)
    return numpy.frombuffer(memory, numpy.float32, bounds.max() + 1), bounds


def _of_sums(size: int, low: float, high: float, total: float, squares: float, zeros: int) -> Stats | None:
    deviations = squares - total * total / size
    if not deviations > 1e-6 * squares:  # It is not finite, or that subtraction has cancelled.
        return None
    return Stats(low, high, total / size, math.sqrt(deviations / (size - 1)), math.sqrt(squares), zeros)


def _summary(tensor: Tensor, note: str, pieces: Callable[[], Iterable[Tensor]]) -> Callable[[], Stats]:
    if tensor.is_floating_point() or tensor.is_complex():
        parts, note = _parts(pieces()), note or ("magnitudes" if tensor.is_complex() else "")
        return lambda: _merged(parts(), note)
    stats = _integer_summary(pieces, 2**63 if tensor.dtype == torch.uint64 else 0, note)
    return lambda: stats


def _parts(pieces: Iterable[Tensor]) -> Callable[[], list[_Part]]:
    found = [_host_part(piece) if piece.is_cpu else _device_part(piece) for piece in pieces]
    rows = [row for row in found if isinstance(row, Tensor)]
    if not rows:
        return lambda: [part for part in found if isinstance(part, _Part)]
    table = torch.stack(rows)
    return lambda: [_Part(*row)._replace(mean=row[3] * unit, spread=row[4] * unit) for *row, unit in table.tolist()]


def _merged(parts: Iterable[_Part], note: str) -> Stats:
    stats, count, mean, spread = Stats(note=note), 0, 0.0, 0.0
    for part in parts:
        stats.zeros, stats.nan, stats.inf = (
            stats.zeros + int(part.zeros),
            stats.nan + int(part.nan),
            stats.inf + int(part.inf),
        )
        if not (size := int(part.finite)):
            continue
        stats.min = part.low if stats.min is None else min(stats.min, part.low)
        stats.max = part.high if stats.max is None else max(stats.max, part.high)
        part_mean, part_spread = (part.low, 0.0) if part.low == part.high else (part.mean, part.spread)
        total = count + size
        spread = math.hypot(spread, part_spread, (part_mean - mean) * math.sqrt(count * size / total))
        mean = part_mean if part_mean == mean else mean * (count / total) + part_mean * (size / total)
        count = total
    if count:
        stats.mean, stats.norm = mean, math.hypot(spread, mean * math.sqrt(count))
        stats.std = spread / math.sqrt(count - 1) if count > 1 else None
    return stats


def _integer_summary(pieces: Callable[[], Iterable[Tensor]], bias: int, note: str) -> Stats:
    """Torch cannot compare uint64, so its elements are lowered by `bias`, into int64."""

    def signed() -> Iterable[Tensor]:
        return (piece.view(torch.int64) ^ -bias if bias else piece.long() for piece in pieces())

    rows = [torch.stack([*piece.aminmax(), (piece == -bias).sum()]) for piece in signed()]
    if not rows:
        return Stats(note=note)
    lows, highs, zeros = torch.stack(rows).T.tolist()
    low, high = min(lows), max(highs)
    # Floats would round away the differences between large integers, so those are measured from their middle.
    origin = (low + high + 1) // 2 if max(-low - bias, high + bias) > 2**24 else -bias
    parts = _parts(piece - origin for piece in signed())()
    stats, count = _merged(parts, note), sum(part.finite for part in parts)
    assert stats.mean is not None
    stats.min, stats.max, stats.zeros, stats.mean = low + bias, high + bias, sum(zeros), stats.mean + (origin + bias)
    stats.norm = math.hypot((stats.std or 0.0) * math.sqrt(count - 1), stats.mean * math.sqrt(count))
    return stats


def _widened(piece: Tensor) -> Tensor:
    dtype = devices.widest_float(piece.device)
    return (piece.to(dtype.to_complex()).abs() if piece.is_complex() else piece).to(dtype)


def _device_part(piece: Tensor) -> Tensor:
    """A `_Part` as one row, with no step that depends on a value. Its mean and spread are in units of a last column."""
    values = _widened(piece)
    finite = values.isfinite()
    count, nan, zeros = finite.sum(), values.isnan().sum(), (values == 0).sum()
    low, high = values.where(finite, math.inf).amin(), values.where(finite, -math.inf).amax()
    unit = torch.maximum(-low, high).clamp(min=torch.finfo(values.dtype).tiny)
    values = values.where(finite, 0.0).div_(unit)
    mean = values.sum() / count
    spread = values.sub_(mean).masked_fill_(~finite, 0.0).square_().sum().sqrt()
    return torch.stack([count, low, high, mean, spread, zeros, nan, piece.numel() - count - nan, unit])


def _host_part(piece: Tensor) -> _Part:
    values, nan, inf = _scratch(piece), 0, 0
    low, high = map(float, torch.aminmax(values))
    if not (math.isfinite(low) and math.isfinite(high)):
        nan, inf = int(values.isnan().sum()), int(values.isinf().sum())
        values = values[values.isfinite()]
        if not values.numel():
            return _Part(0, 0, 0, 0, 0, 0, nan, inf)
        low, high = map(float, torch.aminmax(values))
    zeros = _zeros(values) if low <= 0 <= high else 0
    unit = largest if not 1e-100 < (largest := max(-low, high)) < 1e100 and largest else 1.0
    if unit != 1.0:
        values /= unit
    total, squares = float(values.sum()), float(torch.dot(values, values))
    mean = total / values.numel()
    if total * mean < squares / 2:
        squares -= total * mean
    else:  # That subtraction would cancel, so centre the values first.
        squares = float(torch.dot(values.sub_(mean), values))
    return _Part(values.numel(), low, high, mean * unit, math.sqrt(squares) * unit, zeros, nan, inf)


def _quick_parts(piece: Tensor) -> Iterable[_Part]:
    low, high = map(float, torch.aminmax(piece))
    if low == high and math.isfinite(low):
        return [_Part(piece.numel(), low, high, low, 0.0, 0 if low else piece.numel())]
    if 1e-15 < max(-low, high) < 1e15:  # Otherwise the squares would not fit float32.
        total, squares = float(piece.sum()), sum(float(torch.dot(run, run)) for run in views(piece, DOT_CHUNK))
        mean = total / piece.numel()
        if total * mean < squares / 2:
            zeros = _zeros(piece) if low <= 0 <= high else 0
            return [_Part(piece.numel(), low, high, mean, math.sqrt(squares - total * mean), zeros)]
    return map(_host_part, chunks(piece))


def _zeros(values: Tensor) -> int:
    # NumPy counts several times faster than torch. `.numpy()` would make the user's tensor non-resizable.
    return int(numpy.count_nonzero(numpy.from_dlpack(values) == 0))


def _scratch(piece: Tensor) -> Tensor:
    """The piece in float64, in memory that is used again: fresh memory would cost more than all the arithmetic."""
    if piece.is_complex():
        return as_real(piece).reshape(-1)
    room = getattr(_threads, "room", None)
    if room is None or room.numel() < piece.numel():
        with torch.inference_mode(False):
            room = _threads.room = torch.empty(piece.numel(), dtype=torch.float64, device="cpu")
    return room[: piece.numel()].view(piece.shape).copy_(piece).view(-1)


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
