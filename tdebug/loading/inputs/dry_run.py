"""Runs a copy of the model, to learn about its inputs with no side effects."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tdebug.loading.memory import bytes_of, free_memory, isolated


@dataclass
class DryRun:
    error: BaseException | None = None
    output: Any = None
    progress: int = 0  # tensor operations that succeeded
    # For each input that was looked up in an embedding, by position or name: the rows of the smallest such table.
    rows: dict[int | str, int] = field(default_factory=dict)


class DryRunner:
    """Real tensors, where they fit: most operations on `meta` ones import the compiler, which takes seconds."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self._copy: Callable[..., Any] | None = None
        self._on_meta = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DryRun:
        run = DryRun()
        with isolated(), warnings.catch_warnings(), _without_grad(self._model):
            warnings.simplefilter("ignore")
            try:
                model = self._copy = self._copy if self._copy is not None else self._copied()
                args, kwargs = map_tensors((args, kwargs), lambda t: t.to("meta") if self._on_meta else t.clone())
                with _OpObserver(run, [*enumerate(args), *kwargs.items()]):
                    run.output = model(*args, **kwargs)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the failure is the trial's result
                run.error = error
        # A lazy layer has now fixed its size to this input, which may be the wrong one.
        if isinstance(self._model, nn.Module) and any(map(nn.parameter.is_lazy, self._model.parameters())):
            self._copy = None
        return run

    def _copied(self) -> Callable[..., Any]:
        model = self._model
        if not isinstance(model, nn.Module):
            return model
        self._on_meta = bytes_of(model) > free_memory() // 2
        # deepcopy refuses tensors that are not leaves, such as the weight that weight_norm computes.
        held = [value for module in model.modules() for value in vars(module).values()]
        memo: dict[int, Any] = {id(t): t.detach().clone() for t in held if isinstance(t, torch.Tensor)}
        if self._on_meta:
            memo |= {id(t): t.to("meta") for t in (*held, *model.buffers()) if isinstance(t, torch.Tensor)}
            memo |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
        for value in held:
            if not isinstance(value, dict | list | set | tuple | nn.Module | torch.Tensor) and not callable(value):
                try:
                    copy.deepcopy(value, memo)
                except (TypeError, RuntimeError):  # a lock, a file or a process group: share it
                    memo[id(value)] = value
        return copy.deepcopy(model, memo)


def _without_grad(model: object) -> contextlib.AbstractContextManager[Any]:
    """Only for big models, since a forward may take gradients itself."""
    return torch.no_grad() if isinstance(model, nn.Module) and bytes_of(model) > 2**25 else contextlib.nullcontext()


class _OpObserver(TorchFunctionMode):
    """Counts operations, and follows integer inputs through views and casts to an embedding."""

    def __init__(self, run: DryRun, inputs: list[tuple[int | str, Any]]) -> None:
        super().__init__()
        self._run = run
        # Each tensor is held beside its key so that its id is not reused.
        self._origins = {id(value): (key, value) for key, value in inputs if _is_integer(value)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origin = self._origins.get(id(args[0])) if args else None
        if origin and func in (nn.functional.embedding, nn.functional.embedding_bag):
            rows = len(args[1])
            self._run.rows[origin[0]] = min(rows, self._run.rows.get(origin[0], rows))
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | tuple):
            self._run.progress += 1
        if origin and _is_integer(result):
            self._origins[id(result)] = origin[0], result
        return result


def _is_integer(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)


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
