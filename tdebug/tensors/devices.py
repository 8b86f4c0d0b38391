"""All that tdebug knows about accelerators: generators, autocast, graph capture, waiting, memory and errors.

A backend is reached through its module, such as `torch.cuda` or `torch.mps`. Nothing here initialises one.
"""

import itertools
import re
import resource
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.tensors import internals

CAPTURING = "the device is capturing a graph, and reading it now would break the capture"
IN_FLIGHT_BYTES = 1 << 28
ALL_TF32 = ("matmul", "convolution", "recurrent")  # The kinds of op for which TF32 can be allowed.
TF32_BACKENDS = ("cuda",)
_BUILT_IN = ("cuda", "xpu", "mps", "mtia", "hpu")
_UNWRITTEN = 0xA5  # Fills the end of a host buffer until the device writes to it.

_failures: dict[torch.device, str] = {}
_blocked: set[torch.device] = set()


@cache
def _backend_names(custom: str) -> tuple[str, ...]:
    """Those that this build of torch can use, and those that a package may add."""
    built = {
        "cuda": torch.backends.cuda.is_built(),
        "xpu": getattr(torch.version, "xpu", True),
        "mps": torch.backends.mps.is_available(),
    }
    return *(name for name in _BUILT_IN if built.get(name, True)), custom


def _active_backends() -> list[tuple[str, Any]]:
    active, modules = [], vars(torch)
    for name in _backend_names(internals.custom_backend_name()):
        if name in modules and (name == "mps" or getattr(modules[name], "is_initialized", bool)()):
            active.append((name, modules[name]))
    return active


def in_use() -> list[torch.device]:
    """The devices on which this process holds memory. Touching another would make a context on it."""
    found = []
    for name, backend in _active_backends():
        reserved = getattr(backend, "memory_reserved", None)
        found += [torch.device(name, n) for n in range(backend.device_count()) if reserved is None or reserved(n)]
    return found


def allocated_bytes() -> int:
    """What this process's tensors take on all its devices, as far as their backends say. It does not wait."""
    total = 0
    for name, backend in _active_backends():
        if name == "mps":
            total += backend.current_allocated_memory()
        elif hasattr(backend, "memory_allocated"):
            total += sum(map(backend.memory_allocated, range(backend.device_count())))
    return total


def rank_count() -> int:
    """How many processes train together."""
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def allowed_tf32() -> list[str]:
    """The members of ALL_TF32 that this process allows now."""
    cuda: Any = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # From torch 2.9. There, the older switches raise once the newer ones have been set.
        allowed = [each.fp32_precision == "tf32" for each in (cuda.matmul, cudnn.conv, cudnn.rnn)]
    else:
        allowed = [cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.allow_tf32]
    return list(itertools.compress(ALL_TF32, allowed))


def uses_tf32(allowed: Collection[str], backend: str, kind: str) -> bool:
    """Whether float32 ops of this kind may round their operands to 10 bits, on a backend such as "cuda"."""
    return backend in TF32_BACKENDS and kind in allowed


def free_memory(device: torch.device | None = None) -> int | None:
    """The bytes that this process can expect to get on a device; None if its backend does not say."""
    if device is None or device.type == "cpu":
        return free_host_memory()
    backend: Any = torch.get_device_module(device)
    if device.type == "mps":
        return int(backend.recommended_max_memory() - backend.current_allocated_memory())
    if not hasattr(backend, "mem_get_info"):
        return None
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return int(backend.mem_get_info(device)[0] + cached)


def largest_block(device: torch.device, most: int) -> int:
    """For a backend that does not say what is free: found by asking for less and less."""
    while most > 1024:
        with suppress(Refusal), errors_as_refusals():
            return torch.empty(most, dtype=torch.uint8, device=device).numel()
        most = most * 7 // 8
    return 0


def bytes_asked_for(message: str) -> int | None:
    """From an allocator's message."""
    found = re.search(r"tried to allocate ([\d.]+) ?([KMGT]?)", message, re.IGNORECASE)
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " ")) if found else None


class Clock:
    """A device's own time. Where it has no events that can be timed, each mark waits for it instead."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, None if device.type == "cpu" else torch.get_device_module(device)
        self.is_on_device = hasattr(self._backend, "Event") and device.type != "mps"

    def wait(self) -> None:
        if self._backend:
            self._backend.synchronize(*([] if self._device.type == "mps" else [self._device]))

    def mark(self) -> Any:
        if self._backend and self.is_on_device:
            event = self._backend.Event(enable_timing=True)
            event.record(self._backend.current_stream(self._device))
            return event
        self.wait()
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        """In seconds, after `wait`."""
        return float(start.elapsed_time(end) / 1000 if self.is_on_device else end - start)


def free_host_memory() -> int:
    """Within the limits of the machine, of a container, and of `ulimit -v`."""
    free, own = int(psutil.virtual_memory().available), psutil.Process().memory_info()
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # There is no container, or its limit is "max".
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()) - own.rss)
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, addresses - own.vms)
    return max(free, 0)


def rng_states() -> dict[str, Tensor]:
    """Of torch's generators, by the name of their device."""
    states = {"cpu": torch.get_rng_state()}
    for name, backend in _active_backends():
        if hasattr(backend, "get_rng_state") and not (_failures or is_capturing()):
            states |= {f"{name}:{n}": backend.get_rng_state(n) for n in range(backend.device_count())}
    return states


def set_rng_state(device: str, state: Tensor) -> None:
    if device == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, torch.device(device))


@cache
def _autocast_kinds(custom: str) -> list[str]:
    return [kind for kind in ("cpu", *_backend_names(custom)) if torch.amp.autocast_mode.is_autocast_available(kind)]


def autocast_state() -> dict[str, torch.dtype]:
    """The dtype of each kind of device that this thread has autocast on for."""
    kinds = _autocast_kinds(internals.custom_backend_name())
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}


@contextmanager
def autocast(state: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Exactly this autocast state. The cache is off: the program would find our casts there, which have no graph."""
    with ExitStack() as undo:
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for kind in _autocast_kinds(internals.custom_backend_name()):
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, kind in state)
            if kind in state:
                undo.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
                torch.set_autocast_dtype(kind, state[kind])
        yield


def is_capturing() -> bool:
    """Whether this thread's stream is capturing a graph, as in `torch.cuda.graph`."""
    for _, backend in _active_backends():
        try:
            if getattr(backend, "is_current_stream_capturing", bool)():
                return True
        except RuntimeError:  # The device has failed. The program's own next op will say so.
            continue
    return False


def is_out_of_memory(error: BaseException) -> bool:
    # MPS and the CPU's allocator raise a plain RuntimeError.
    plain = isinstance(error, RuntimeError) and any(
        text in str(error) for text in ("out of memory", "can't allocate memory")
    )
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)


def needs_training_mode(node_name: str) -> bool:
    """Whether an autograd node of this name refuses to run if its module was in eval mode."""
    return node_name.startswith(("CudnnRnn", "MiopenRnn"))


def launches_block(environment: Mapping[str, str]) -> bool:
    """Whether a kernel's error is raised by the op that launched it."""
    return environment.get("CUDA_LAUNCH_BLOCKING") == "1"


def failure(device: torch.device) -> str:
    """Why a device can no longer be used, as after a device-side assert; empty if it can. It waits for the device."""
    if device in _blocked:
        return _failures[device]
    try:
        with internals.Quiet():
            torch.zeros(1, device=device).item()
    except RuntimeError as error:
        if not (is_out_of_memory(error) or is_capturing()):
            _failures[device] = f"{device} has failed ({str(error).partition(chr(10))[0]})"
            return _failures[device]
    _failures.pop(device, None)
    return ""


@contextmanager
def blocked(why: str) -> Iterator[None]:
    """Treat every device as failed, without touching it: a read would wait for ever."""
    _failures.update({device: f"{device} {why}" for device in in_use()})
    _blocked.update(_failures)
    try:
        yield
    finally:
        while _blocked:
            del _failures[_blocked.pop()]


def any_failed() -> bool:
    """Try each device that is in use. From then on, `require_readable` refuses those that have failed."""
    return not is_capturing() and any([failure(device) for device in {*in_use(), *_failures}])


def wait_for_errors() -> None:
    """Raise now what a kernel that is still queued would raise later."""
    for device in in_use():
        with internals.Quiet(), suppress(torch.OutOfMemoryError):
            torch.zeros(1, device=device).item()


def require_readable(device: torch.device) -> None:
    if device in _failures and failure(device):
        raise Refusal(_failures[device])
    if is_capturing():
        raise Refusal(CAPTURING)


@contextmanager
def errors_as_refusals(no_memory: str = "there is not enough free memory to read it") -> Iterator[None]:
    """A device that is full or has failed is no fault of tdebug's: it is a reason that a tensor cannot be read."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise Refusal(no_memory) from None
        if any_failed():
            raise Refusal(next(iter(_failures.values()))) from None
        raise


def read_numbers(scalars: Sequence[Tensor | float]) -> list[float]:
    """With one wait for each device, however many there are."""
    numbers: list[Any] = list(scalars)
    for device, group in _places_by_device(numbers).items():
        require_readable(device)
        with errors_as_refusals():
            try:
                found = torch.stack([numbers[place] for place in group]).tolist()
            except torch.OutOfMemoryError:  # Not even room to gather them.
                found = [numbers[place].item() for place in group]
        HostCopy.release(device)
        for place, number in zip(group, found):
            numbers[place] = number
    return [float(number) for number in numbers]


def _places_by_device(scalars: Sequence[Tensor | float]) -> dict[torch.device, list[int]]:
    places: dict[torch.device, list[int]] = {}
    for place, scalar in enumerate(scalars):
        if isinstance(scalar, Tensor) and not scalar.is_cpu:
            places.setdefault(scalar.device, []).append(place)
    return places


class PendingNumbers:
    """As `read_numbers`, but nothing waits for them, unless `get` is called before they have arrived."""

    def __init__(self, scalars: Sequence[Tensor | float]) -> None:
        self._numbers: list[Any] = list(scalars)
        self._copies: list[tuple[list[int], HostCopy]] = []
        for device, group in _places_by_device(scalars).items():
            require_readable(device)
            with errors_as_refusals():
                self._copies.append((group, HostCopy(torch.stack([self._numbers[place] for place in group]))))

    def has_arrived(self) -> bool:
        return all(copy.has_arrived() for _, copy in self._copies)

    def get(self) -> list[float]:
        for group, copy in self._copies:
            if copy.has_arrived():
                copy.forget()
            else:
                copy.wait()
            for place, number in zip(group, copy.tensor.tolist()):
                self._numbers[place] = number
        return [float(number) for number in self._numbers]


class HostCopy:
    """A copy from a device to the host that nothing waits for. Call `wait` before reading `tensor`."""

    _tickets = itertools.count(1)
    _completed: dict[torch.device, int] = {}  # For each device, the copies below this ticket have arrived.
    _in_flight: dict[int, "HostCopy"] = {}  # MPS would write into freed memory if nothing held these.
    _in_flight_bytes = 0

    def __init__(self, source: Tensor, room: Tensor | None = None) -> None:
        """`room` is a buffer of an earlier copy of the same layout, to use again."""
        self._device = source.device
        if HostCopy._in_flight_bytes > IN_FLIGHT_BYTES:
            self._synchronize()
        if room is None:  # A copy into memory that is not pinned waits, whatever it is asked.
            room = torch.empty_like(source, device="cpu", pin_memory=self._device.type in ("cuda", "xpu"))
        self.tensor = room
        self._end().fill_(_UNWRITTEN)
        room.copy_(source, non_blocking=True)
        self._ticket = next(self._tickets)
        self._in_flight[self._ticket] = self
        HostCopy._in_flight_bytes += room.nbytes

    def _end(self) -> Tensor:
        return self.tensor.as_strided([self.tensor.numel()], [1]).view(torch.uint8)[-8:]

    def has_arrived(self) -> bool:
        """It does not wait, and works on a failed device, whose events can no longer be queried."""
        if self._ticket < self._completed.get(self._device, 0):
            return True
        return not self.tensor.numel() or bool((self._end() != _UNWRITTEN).any())

    def wait(self) -> None:
        if self._ticket < self._completed.get(self._device, 0):
            return
        try:
            require_readable(self._device)
            with errors_as_refusals():
                self._synchronize()
        except Refusal as refusal:
            if not self.has_arrived():
                raise Refusal(f"its copy had not reached the host, and {refusal}") from None

    def _synchronize(self) -> None:
        ticket = next(self._tickets)
        Clock(self._device).wait()
        self._completed[self._device] = ticket
        self.release(self._device)

    @classmethod
    def release(cls, device: torch.device) -> None:
        """Call this after waiting for a device: its copies need no holding now."""
        for copy in list(cls._in_flight.values()):
            if copy._device == device:
                copy.forget()

    def forget(self) -> None:
        """It has arrived."""
        if self._in_flight.pop(self._ticket, None) is not None:
            HostCopy._in_flight_bytes -= self.tensor.nbytes
