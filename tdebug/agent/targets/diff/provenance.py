"""Follows data while a model is built, to tell weights that were loaded from those that were merely initialised.

It only watches: every torch function runs with the arguments that it was given. Data is followed by storage, so views,
`.data` and `state_dict()` need no care. A storage that it did not see being filled counts as loaded. That covers files,
NumPy and other threads.
"""

import ctypes
import inspect
import pickle
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode

from tdebug.diff.relations import is_constant
from tdebug.tensors import internals
from tdebug.tensors.layout import is_ordinary

# Torch's functions, by name.
_RANDOM = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial|poisson|exponential_|cauchy_|geometric_")
_OVERWRITES = re.compile(r"(copy|fill|zero|constant|random|exponential|cauchy|\w*normal|\w*uniform)_|__setitem__")
_READS_NO_TENSOR = re.compile(r"\w+_like|new(_empty|_empty_strided|_zeros|_ones|_full)?")
_READS_FIRST_TENSOR = re.compile(r"to|\w+_as")
_IN_PLACE = re.compile(r"\w*[^_]_|__(setitem|iadd|isub|imul|idiv|itruediv|ipow)__")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor", "frombuffer", "from_file")
_TO_NUMBERS = ("item", "tolist", "numpy", "__array__", "__float__")
_MOVES = ("to", "cuda", "cpu", "xpu")
_FILLED_UNSEEN = ("set_", "grad", "__get__")  # Their results come from `torch.load`, or from autograd as `.grad` does.
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

_SAMPLES, _SAMPLE_BYTES = 16, 32


@dataclass(eq=False)
class _Weight:
    """A parameter or buffer of any module. It stays the same when it is moved, or its `.data` is replaced."""

    owner: "weakref.ref[nn.Module] | None" = None  # The first module that registered it. `deepcopy` registers none.
    was_cloned: bool = False
    is_template: bool = False  # Layers were cloned from it, as TransformerEncoder's are. That is initialisation.


@dataclass(frozen=True)
class _Origin:
    """Where data came from. With none of these, the program computed it from constants."""

    loaded: bool = False
    random: bool = False
    weights: frozenset[_Weight] = field(default_factory=frozenset)

    def __or__(self, other: "_Origin") -> "_Origin":
        return _Origin(self.loaded or other.loaded, self.random or other.random, self.weights | other.weights)


@dataclass
class _Storage:
    origin: _Origin
    sample: bytes  # A few of its bytes, which reveal a write that was not seen.
    weight: _Weight | None = None


class Provenance(TorchFunctionMode):
    """Build a model inside this context manager, and then ask `loaded_weights`."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, _Storage] = weakref.WeakKeyDictionary()
        self._undo = ExitStack()
        self._numpy_state = _numpy_random_state()
        self._weights_left_torch = False  # Whether a weight has been turned into Python or NumPy numbers.

    def __enter__(self) -> "Provenance":
        for handle in (
            module_hooks.register_module_parameter_registration_hook(self._registered),
            module_hooks.register_module_buffer_registration_hook(self._registered),
        ):
            self._undo.callback(handle.remove)
        for layer in internals.FUSABLE_MODULES:  # Global forward hooks would break a strict `torch.export`.
            layer.__call__ = lambda *args, **kwargs: self._call_unwatched(*args, **kwargs)  # type: ignore[method-assign]
            self._undo.callback(delattr, layer, "__call__")
        internals.place_mode(self, True)
        return self

    def __exit__(self, *_: object) -> None:
        internals.place_mode(self, False)
        self._undo.close()

    def loaded_weights(self, model: nn.Module, weights: dict[str, Tensor]) -> set[str]:
        """Of the model's weights, those that were loaded, trained, or made from the weights of another model."""
        modules = set(model.modules())
        storages = {name: self._storages.get(tensor.untyped_storage()) for name, tensor in weights.items()}
        own = {storage.weight for storage in storages.values() if storage}

        def is_foreign(weight: _Weight) -> bool:
            return not weight.is_template and (weight.owner() not in modules if weight.owner else weight not in own)

        origins = {name: self._storage(tensor).origin for name, tensor in weights.items()}
        return {name for name, origin in origins.items() if origin.loaded or any(map(is_foreign, origin.weights))}

    def is_computed_buffer(self, tensor: Tensor) -> bool:
        """Such as a mask or a table of positions, which is part of the code. Zeros or ones only wait to be filled."""
        if isinstance(tensor, nn.Parameter) or self._storage(tensor).origin.random or not tensor.numel():
            return False
        return not (is_constant(tensor) and abs(tensor.flatten()[0].item()) in (0, 1, float("inf")))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, operands = getattr(func, "__name__", ""), [*args, *(v for k, v in kwargs.items() if k != "out")]
        if func == _SET_DATA:
            return self._set_data(*args)
        with internals.unobserved():
            tensors = list(_tensors_in(operands))
            if name in ("clone", "__deepcopy__") and tensors:
                self._note_clone(tensors[0], name)
            written = self._written(name, operands, kwargs)
            origin = self._origin_of_result(name, operands, tensors)
        result = func(*args, **kwargs)
        with internals.unobserved():
            if name not in _FILLED_UNSEEN:
                self._note_results(origin, result, tensors, written, name == "__setitem__" and not _is_all(args[1]))
            if name in _MOVES and tensors and isinstance(result, Tensor) and is_ordinary(result):
                self._storage(result).weight = self._storage(tensors[0]).weight
        return result

    def _written(self, name: str, operands: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if _IN_PLACE.fullmatch(name):
            return list(_tensors_in([kwargs["tensor"]] if "tensor" in kwargs else operands[:1]))
        return list(_tensors_in([kwargs.get("out")]))

    def _origin_of_result(self, name: str, operands: list[Any], tensors: list[Tensor]) -> _Origin:
        if _READS_NO_TENSOR.fullmatch(name):
            tensors = []
        elif _READS_FIRST_TENSOR.fullmatch(name):
            tensors = tensors[:1]
        elif name == "new_tensor" or _OVERWRITES.fullmatch(name):
            tensors = tensors[1:]
        origin = _Origin(random=bool(_RANDOM.search(name)))
        for tensor in tensors:
            storage = self._storage(tensor)
            origin |= storage.origin | _Origin(weights=frozenset(filter(None, [storage.weight])))
        if name in _TO_NUMBERS and origin.weights:
            self._weights_left_torch = True
        if name in _FROM_DATA and not tensors:
            data = operands[name == "new_tensor"] if operands else None
            is_literal = _is_one_number(data) and not self._weights_left_torch
            return origin if is_literal else self._origin_outside_torch()
        if any(isinstance(operand, numpy.ndarray) for operand in operands):
            origin |= self._origin_outside_torch()
        return origin

    def _origin_outside_torch(self) -> _Origin:
        just_drawn = _numpy_random_state() != self._numpy_state
        return _Origin(random=True) if just_drawn else _Origin(loaded=True)

    def _note_results(
        self, origin: _Origin, result: Any, given: list[Tensor], written: list[Tensor], indexed: bool
    ) -> None:
        aliased = {id(tensor.untyped_storage()) for tensor in given}
        made = [tensor for tensor in _tensors_in([result]) if id(tensor.untyped_storage()) not in aliased]
        for tensor in (*made, *written):
            untyped = tensor.untyped_storage()
            storage = self._storages.setdefault(untyped, _Storage(_Origin(loaded=bool(written)), b""))
            replaces_all = not indexed and tensor.nbytes >= untyped.nbytes()
            storage.origin = origin if replaces_all else storage.origin | origin
            storage.sample = _sample(untyped)
        if made or written:
            self._numpy_state = _numpy_random_state()

    def _storage(self, tensor: Tensor) -> _Storage:
        untyped = tensor.untyped_storage()
        storage, sample = self._storages.get(untyped), _sample(untyped)
        if storage is None:
            storage = self._storages[untyped] = _Storage(self._origin_outside_torch(), sample)
        elif storage.sample != sample:
            storage.origin, storage.sample = _Origin(loaded=True), sample
        if storage.weight is None and isinstance(tensor, nn.Parameter):
            storage.weight = _Weight()
        return storage

    def _set_data(self, tensor: Tensor, data: Any) -> None:
        with internals.unobserved():
            weight = self._storage(tensor).weight if is_ordinary(tensor) else None
            if isinstance(data, Tensor) and is_ordinary(data):
                storage = self._storage(data)
                if storage.weight not in (None, weight):
                    storage.origin |= _Origin(weights=frozenset(filter(None, [storage.weight])))
                storage.weight = storage.weight or weight
        tensor.data = data

    def _registered(self, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        with internals.unobserved():
            if tensor is not None and is_ordinary(tensor):
                storage = self._storage(tensor)
                weight = storage.weight = storage.weight or _Weight()
                weight.owner = weight.owner or weakref.ref(module)
                if weight.owner() is not module:
                    storage.origin |= _Origin(weights=frozenset([weight]))

    def _note_clone(self, tensor: Tensor, name: str) -> None:
        """One `deepcopy` of a model is a copy. Several, or one in a module's constructor, make layers."""
        weight = self._storage(tensor).weight
        if weight is None:
            return
        frames = list(_callers())
        if name == "__deepcopy__" or any(frame.f_code is nn.Parameter.__deepcopy__.__code__ for frame in frames):
            constructors = (frame for frame in frames if frame.f_code.co_name == "__init__")
            in_constructor = any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in constructors)
            weight.is_template |= weight.was_cloned or in_constructor
            weight.was_cloned = True

    def _call_unwatched(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `__call__` of the layers that have a fused path, whose results have other bits."""
        if torch.compiler.is_compiling() or module.training or not internals.has_mode(self):
            return nn.Module.__call__(module, *args, **kwargs)
        internals.place_mode(self, False)
        try:
            return nn.Module.__call__(module, *args, **kwargs)
        finally:
            internals.place_mode(self, True)


def _tensors_in(items: list[Any] | tuple[Any, ...]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _tensors_in(item)
        elif isinstance(item, Tensor) and is_ordinary(item):
            yield item


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_all(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts)


def _is_one_number(data: Any) -> bool:
    """Also a list that repeats one, such as [0.1] * 8."""
    if isinstance(data, list | tuple):
        return all(isinstance(item, int | float) and item == data[0] for item in data)
    return isinstance(data, int | float)


def _numpy_random_state() -> bytes:
    return pickle.dumps(numpy.random.get_state(legacy=False))


def _sample(storage: torch.UntypedStorage) -> bytes:
    """Empty for a device, since reading one waits for it."""
    size = storage.nbytes()
    if storage.device.type != "cpu" or not size or not storage.data_ptr():
        return b""
    starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
    return b"".join(ctypes.string_at(storage.data_ptr() + at, min(_SAMPLE_BYTES, size - at)) for at in starts)
