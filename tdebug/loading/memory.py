"""Refuses what will not fit, before it is allocated."""

import contextlib
import io
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from tdebug.protocol.options import Refusal
from tdebug.tensors import devices, internals
from tdebug.tensors.generators import RngState

SMALL_MODEL = 2**28  # bytes
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class TooLarge(Refusal):
    pass


def require_room(what: str, size: int, advice: str) -> None:
    if size > (free := devices.free_host_memory()):
        raise TooLarge(f"{what} would take {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free. {advice}")


def bytes_of(model: nn.Module) -> int:
    return sum(t.numel() * t.element_size() for t in (*model.parameters(), *model.buffers()) if not is_lazy(t))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run the user's code an extra time, leaving no trace in the random generators or the output."""
    generators = RngState()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        generators.restore()


class MemoryGuard(TorchFunctionMode):
    """Watches a model being built. Before it grows past `allowance`, `rebuild` builds it on `meta` to size it.

    So a small model is built only once. `rebuild` returns the objects that it made.
    """

    def __init__(self, rebuild: Callable[[], Iterable[object]], allowance: int = SMALL_MODEL) -> None:
        super().__init__()
        self._allowance: float = allowance
        self._rebuild = rebuild

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if size := requested_bytes(func, args, kwargs):
            self._allowance -= size
            if self._allowance < 0:
                self._allowance = math.inf
                require_fit(self._rebuild)
            if size > 2**28:
                require_room("A tensor that the file makes", size, "Make it smaller with -a or --define.")
        return func(*args, **kwargs)


def require_fit(rebuild: Callable[[], Iterable[object]]) -> None:
    """Build on `meta`, and refuse if any module that `rebuild` returns would not fit."""
    registered: list[nn.Parameter] = []
    hook = nn.modules.module.register_module_parameter_registration_hook(lambda m, n, p: registered.append(p))
    try:
        with isolated(), on_meta():
            models = [value for value in rebuild() if isinstance(value, nn.Module)]
    except Exception:  # noqa: BLE001 - it needs real values; the real build goes on, and reports a true fault
        models = [nn.ParameterList(set(registered))]
    finally:
        hook.remove()
    for model in models:
        count = sum(parameter.numel() for parameter in model.parameters() if not is_lazy(parameter))
        name = "The model has at least" if type(model) is nn.ParameterList else f"{type(model).__name__} has"
        advice = "Build a smaller one with -a NAME=VALUE or --define NAME=VALUE, or size it with tdebug profile."
        require_room(f"{name} {count:,} parameters. It", bytes_of(model), advice)


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    with torch.device("meta"), _SkipInitialisation():
        yield


class _SkipInitialisation(TorchFunctionMode):
    """Filling a meta tensor does nothing, but imports the compiler to do it, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, first = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        if name.endswith("_") and not name.endswith("__") and isinstance(first, torch.Tensor):
            return first
        if func in _FACTORIES:  # on `meta` even if the constructor names a device
            options: dict[str, Any] = {**kwargs, "device": "meta"}
            options.pop("generator", None)
            return torch.empty(*args, **options)
        return func(*args, **kwargs)


def requested_bytes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The main memory that a call such as `torch.empty(...)` asks for."""
    if func not in _FACTORIES:
        return 0
    shape = args[0] if args and isinstance(args[0], tuple | list) else kwargs.get("size", args)
    device = (internals.default_device() or "cpu") if kwargs.get("device") is None else kwargs["device"]
    if not str(device).startswith("cpu") or not all(isinstance(n, int) for n in shape):
        return 0
    return int(math.prod(shape) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize)
