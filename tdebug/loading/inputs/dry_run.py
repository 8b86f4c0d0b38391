"""Runs a copy of the model, to learn about its inputs with no side effects."""

import contextlib
import copy
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tdebug.loading.errors import headline, root_cause
from tdebug.loading.inputs.model_copy import ModelCopy
from tdebug.loading.memory import bytes_of, isolated
from tdebug.protocol.options import Refusal
from tdebug.tensors import devices

InputKey = int | str  # an input's position or name

_ENOUGH_POSITIONS = 16  # in a feature map: 4x4
_EMBEDDINGS = (nn.functional.embedding, nn.functional.embedding_bag)
_NORMS = (nn.functional.batch_norm, nn.functional.instance_norm, nn.functional.group_norm)
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass
class DryRun:
    """It holds no tensors, so that a long search uses no more memory than one run."""

    error: BaseException | None = None
    output_shape: tuple[int, ...] | None = None  # of the first output
    progress: int = 0  # tensor operations that succeeded
    passed_a_layer: bool = False  # an operation with a weight succeeded
    map_shortfall: int = 0  # how many positions the feature maps of norms and padded convolutions lacked, in all
    used: set[InputKey] = field(default_factory=set)  # the inputs that an operation was given
    # For each input that was looked up in an embedding: the rows of the smallest such table.
    rows: dict[InputKey, int] = field(default_factory=dict)

    @property
    def out_of_memory(self) -> bool:
        """Then the run says nothing about whether the inputs are right."""
        return self.error is not None and devices.is_out_of_memory(self.error)


class DryRunner:
    """A context manager. The model is copied at the first run, and the copy is released at the end."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self._copy: ModelCopy | None = None

    def __enter__(self) -> "DryRunner":
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()

    def run(self, make_inputs: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]) -> DryRun:
        """The inputs are made as a part of the run, since they too may not fit on the device."""
        run = DryRun()
        with isolated(), warnings.catch_warnings(), _without_grad(self._model):
            warnings.simplefilter("ignore")
            try:
                self._call(make_inputs(), run)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the failure is the run's result
                run.error = root_cause(error)
                _drop_locals(error)
            if devices.any_failed():
                self._copy = None  # nothing can be restored on that device
                cause = f" ({headline(run.error)})" if run.error else ""
                raise Refusal(f"The device failed while an input was tried{cause}. Give the real inputs with -i.")
        # A lazy layer has now fixed its size to this input, which may be the wrong one.
        if isinstance(self._model, nn.Module) and any(map(nn.parameter.is_lazy, self._model.parameters())):
            self._release()
        return run

    def _call(self, inputs: tuple[tuple[Any, ...], dict[str, Any]], run: DryRun) -> None:
        self._copy = self._copy or ModelCopy(self._model)
        args, kwargs = map_tensors(inputs, (lambda t: t.to("meta")) if self._copy.on_meta else torch.clone)
        with _OpObserver(run, [*enumerate(args), *kwargs.items()]):
            output = self._copy.model(*args, **kwargs)
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, torch.Tensor) and not first.is_nested:
            run.output_shape = tuple(first.shape)

    def _release(self) -> None:
        if self._copy:
            self._copy.restore_original()
        self._copy = None


def _drop_locals(error: BaseException | None) -> None:
    """A traceback's frames would keep the run's activations alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _without_grad(model: object) -> contextlib.AbstractContextManager[Any]:
    """Only for big models, since a forward may take gradients itself."""
    return torch.no_grad() if isinstance(model, nn.Module) and bytes_of(model) > 2**25 else contextlib.nullcontext()


class _OpObserver(TorchFunctionMode):
    """Fills in a DryRun. It follows integer inputs through views and casts to an embedding."""

    def __init__(self, run: DryRun, inputs: list[tuple[InputKey, Any]]) -> None:
        super().__init__()
        self._run = run
        # Each tensor is held beside its key so that its id is not reused.
        self._origins = {id(tensor): (key, tensor) for key, value in inputs for tensor in _tensors_in(value)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._run.used |= {self._origins[id(t)][0] for t in _tensors_in((args, kwargs)) if id(t) in self._origins}
        origin = self._origins.get(id(args[0])) if args and _is_integer(args[0]) else None
        if func in _EMBEDDINGS:
            rows = len(args[1])
            if origin:
                self._run.rows[origin[0]] = min(rows, self._run.rows.get(origin[0], rows))
            _check_indices(args[0], rows)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor | tuple):
            self._run.progress += 1
            self._run.passed_a_layer |= any(isinstance(t, nn.Parameter) for t in _tensors_in(args[1:]))
        if (func in _NORMS or (func in _CONVOLUTIONS and _is_padded(args, kwargs))) and result.dim() > 2:
            self._run.map_shortfall += max(0, _ENOUGH_POSITIONS - math.prod(result.shape[2:]))
        if origin and _is_integer(result):
            self._origins[id(result)] = origin[0], result
        return result


def _check_indices(indices: torch.Tensor, rows: int) -> None:
    """On a GPU, an index out of range makes the device unusable for the rest of the process."""
    if _is_integer(indices) and not (indices.is_cpu or indices.is_meta) and ((indices < 0) | (indices >= rows)).any():
        raise IndexError(f"an index is out of range for an embedding of {rows} rows")


def _is_padded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A convolution with no padding is often meant to end in one position."""
    padding = args[4] if len(args) > 4 else kwargs.get("padding", 0)
    return any(padding) if isinstance(padding, tuple | list) else padding not in (0, "valid")


def _is_integer(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply a change to every tensor in plain tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    return value
