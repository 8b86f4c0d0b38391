"""Every use of torch's private names, but for those in `c10d.py`. A new torch release has these two files to check."""

import logging
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import dataloader
from torch.utils.data._utils import worker as _worker

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C
_WORKER_LOOP: Any = _worker._worker_loop
_frames = _C._dynamo.eval_frame
_SKIPS_CALLEES = hasattr(_frames, "set_code_exec_strategy")  # Whether `never_compile` covers what a hook calls.

AccumulateGrad: Any = _C._functions.AccumulateGrad
current_frame = sys._getframe
set_eval_frame: Callable[[Any], Any] = _frames.set_eval_frame
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Any] = _C._current_autograd_node
is_tracing: Callable[[], bool] = _C._is_tracing
is_wrapped: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
has_storage: Callable[[Tensor], bool] = _C._has_storage
custom_backend_name: Callable[[], str] = _C._get_privateuse1_backend_name
active_transform: Callable[[], object] = _C._functorch.peek_interpreter_stack

# Read through these, never by attribute: `spectral_norm`'s `.weight` changes its buffers when it is read.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
backward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_backward_pre_hooks")
children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
schema_arguments: Callable[[Any], list[Any]] = attrgetter("_schema.arguments")
version_counter: Callable[[Tensor], int] = attrgetter("_version")  # See `version`.
tensor_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")

_BUILTIN_NODES = {kind for kind in vars(_C._functions).values() if isinstance(kind, type)} - {AccumulateGrad}
_HOOK_KINDS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}
_DDP_PRE_FORWARD = nn.parallel.DistributedDataParallel._pre_forward.__code__
MODULE_CALL = nn.Module._call_impl.__code__
# In eval mode these have a fused path, which they leave under any function mode.
FUSABLE_MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

# What the public functions call. A wrapper around those would move their warnings, and hide `manual_seed` from the JIT.
SCHEDULER_STEP = torch.optim.lr_scheduler._enable_get_lr_call, "__enter__"  # Its `o` is the scheduler.
PLATEAU_STEP = torch.optim.lr_scheduler.ReduceLROnPlateau, "_reduce_lr"
TORCH_SEEDING = torch.random, "_seed_custom_device"  # The last thing before the CPU's generator is seeded.


class Quiet:
    """Hides tensor work from autograd, autocast, the compiler and every mode, the user's and ours."""

    __slots__ = ("_callback", "_grad_enabled", "_guards")

    def __enter__(self) -> None:
        self._callback = set_eval_frame(None)
        self._grad_enabled = _C.is_grad_enabled()
        self._guards = [_C.DisableTorchFunction(), _C._DisableAutocast()]
        if _C._len_torch_dispatch_stack():
            self._guards.append(_disable_current_modes())
        for guard in self._guards:
            guard.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        _C._set_grad_enabled(self._grad_enabled)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        set_eval_frame(self._callback)


def unobserved() -> Any:
    """A tenth of the cost of `Quiet`, for hooks. Under it, read tensors and copy detached ones, and no more."""
    if _C._len_torch_dispatch_stack() or not _SKIPS_CALLEES:
        return Quiet()
    return _C.DisableTorchFunction()


@contextmanager
def no_transforms() -> Iterator[None]:
    """Step outside `torch.func`, which wraps each tensor that is made inside it."""
    layers = []
    while active_transform() is not None:
        layers.append(_C._functorch.pop_dynamic_layer_stack())
    try:
        yield
    finally:
        for layer in reversed(layers):
            _C._functorch.push_dynamic_layer_stack(layer)


@contextmanager
def default_autograd() -> Iterator[None]:
    """Autograd as a new thread has it, but for backward, which stays on this thread.

    A device's own thread would wait for the lock that a paused thread holds, or be the paused thread itself.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(own_saved_tensors())
        stack.callback(vars(parametrize).update, _cache=parametrize._cache, _cache_enabled=parametrize._cache_enabled)
        parametrize._cache, parametrize._cache_enabled = {}, 0
        yield


def own_saved_tensors() -> AbstractContextManager[Any]:
    """Keep what autograd saves out of the program's hooks. Checkpointing counts what is saved through its own."""
    if _has_saved_tensor_hooks():
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    return nullcontext()


def _has_saved_tensor_hooks() -> bool:
    if not _C._autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("asking"):  # Before torch 2.8 there is no other way.
            return False
    except RuntimeError:
        return True


@contextmanager
def uncompiled() -> Iterator[None]:
    """Leave the compilers' caches and counts alone. TorchScript optimises, and so changes bits, after a few calls."""
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        yield


def default_device() -> torch.device | None:
    """That of `set_default_device` or `with torch.device`, which are function modes."""
    for place in reversed(range(_C._len_torch_function_stack())):
        if isinstance(mode := _C._get_function_stack_at(place), DeviceContext):
            return mode.device
    return None


def never_compile(*functions: Any) -> None:
    """Keep the compiler from treating our hooks as frames to compile after a graph break."""
    for function in functions:
        if _SKIPS_CALLEES:
            actions = _frames._FrameAction
            strategy = _frames._FrameExecStrategy(actions.SKIP, actions.SKIP)
            _frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            _frames.skip_code(function.__code__)


def outside_compiler(function: Function) -> Function:
    """For what a trace function calls. In an older torch, `never_compile` does not cover that."""
    if _SKIPS_CALLEES:
        return function

    def call(*args: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(callback)

    never_compile(call)
    return cast(Function, call)


def disables_compiler(frame: FrameType) -> bool:
    """Whether it is the wrapper that `torch.compiler.disable`, and so `checkpoint`, puts around a function."""
    context = getattr(sys.modules.get("torch._dynamo.eval_frame"), "DisableContext", None)
    return context is not None and any(frame.f_code is code for code in context.__call__.__code__.co_consts)


def is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or module.__dict__.get("_compiled_call_impl") is not None


def compiled_from(module: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile` returned."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 - TorchScript's has no `get`.


def script_has_forward(module: Any) -> bool:
    return bool(module._c._has_method("forward"))


def is_replica(module: nn.Module) -> bool:
    """Whether it is one of the copies that DataParallel makes in each call."""
    return bool(module.__dict__.get("_is_replica"))


def replica_key(module: nn.Module) -> int:
    """The same for a module and its replicas, which are shallow copies."""
    return id(module.__dict__.get("_forward_hooks"))


def named_parameters(root: nn.Module) -> list[tuple[str, nn.Parameter]]:
    found: dict[int, tuple[str, nn.Parameter]] = {}
    waiting: list[tuple[str, Any]] = [("", root)]
    visited = set()
    while waiting:
        prefix, module = waiting.pop()
        if module is not None and id(module) not in visited:
            visited.add(id(module))
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in found:
                    found[id(parameter)] = prefix + name, parameter
            if module._modules:
                waiting += reversed([(f"{prefix}{name}.", child) for name, child in module._modules.items()])
    return list(found.values())


def stored_tensors(root: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters and the buffers that `state_dict` would hold, but for lazy ones. None of its hooks run."""
    parameters: list[Tensor] = [parameter for _, parameter in named_parameters(root)]
    buffers = [
        buffer
        for module in root.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    lazy = nn.parameter.is_lazy
    return [each for each in parameters if not lazy(each)], [each for each in buffers if not lazy(each)]


def end_to_end(tensors: list[Tensor]) -> Tensor:
    """The elements of tensors of one dtype and device, in index order. One that is contiguous is not copied."""
    flat: Tensor = _C._nn.flatten_dense_tensors(tensors)
    return flat


def dense_bytes(tensor: Tensor) -> int:
    """0 for a sparse tensor, of which `nbytes` raises."""
    return tensor.nbytes if tensor.layout is torch.strided else 0


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor has none.
        return -1


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def start_notifier(hook: Callable[[Tensor | None], None]) -> Callable[[Any], None]:
    """Returns a function that makes a node call `hook` with its first gradient, as a tensor hook is called.

    All such nodes share one table, so this costs a small part of what `register_prehook` does.
    """
    holder = torch.empty(0, device="cpu")
    holder._backward_hooks = OrderedDict({0: hook})
    return methodcaller("_register_hook_dict", holder)


def is_builtin_node(node: Any) -> bool:
    """Whether torch wrote this node. Those leave the gradients that they are given unchanged."""
    return type(node) in _BUILTIN_NODES


def output_count(node: Any) -> int:
    return len(node._input_metadata)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def local_shard(tensor: Tensor) -> Tensor | None:
    """A DTensor's own part. Any other read of one may start a collective."""
    return getattr(tensor, "_local_tensor", None)


def wrapped_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors inside a wrapper subclass that lists them, as DTensor and quantised weights do."""
    if tensor.is_nested or not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, Tensor)]


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def user_hooks(module: nn.Module) -> list[tuple[str, Any]]:
    state = module.__dict__
    if not (state["_forward_pre_hooks"] or state["_forward_hooks"] or has_backward_hooks(module)):
        return []
    return [(kind, hook) for name, kind in _HOOK_KINDS.items() for hook in state[name].values()]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def append_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> Callable[[], None]:
    """Add a hook after the user's own, and return its remover. Unlike the public way, ScriptModules allow it."""
    return nn.Module.register_forward_hook(module, hook, with_kwargs=True, always_call=True).remove


def add_global_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> Callable[[], None]:
    registry = nn.modules.module
    first = registry.register_module_forward_pre_hook(before)
    second = registry.register_module_forward_hook(after, with_kwargs=True, always_call=True)

    def remove() -> None:
        first.remove()
        second.remove()
        registry._global_forward_hooks_with_kwargs.pop(second.id, None)  # The handle forgets this one.

    return remove


@contextmanager
def without_global_hooks(is_left_out: Callable[[str], bool]) -> Iterator[None]:
    """Those whose file it names."""
    registry = vars(nn.modules.module)
    saved = {name: registry[name] for name in ("_global_forward_pre_hooks", "_global_forward_hooks")}
    try:
        for name, hooks in saved.items():
            files = {key: getattr(getattr(hook, "__code__", None), "co_filename", "") for key, hook in hooks.items()}
            registry[name] = OrderedDict((key, hook) for key, hook in hooks.items() if not is_left_out(files[key]))
        yield
    finally:
        registry.update(saved)


def call_keywords(hook_caller: FrameType) -> dict[str, Any]:
    """The global pre-hook is not given the keyword arguments, but its caller has them."""
    keywords: dict[str, Any] = hook_caller.f_locals["kwargs"]
    return keywords


def call_arguments(frame: FrameType) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """The module and its arguments, from the frame of a module call or of a hook's caller."""
    names = frame.f_locals
    return names["self"], names["args"], names["kwargs"]


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is MODULE_CALL


def ddp_preparing_in(frame: FrameType) -> nn.parallel.DistributedDataParallel | None:
    """The wrapper, if this frame is its work before a forward."""
    return frame.f_locals["self"] if frame.f_code is _DDP_PRE_FORWARD else None


def gradient_arrival_times(ddp: Any) -> list[int]:
    """For each parameter that it reduces, how long into a backward pass its latest gradient came."""
    return list(ddp.reducer.get_backward_stats()) if hasattr(ddp, "reducer") else []


def wrap_backward(wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Send every `backward()` and `autograd.grad` through `wrapper(original, ...)`; return the undoing."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    never_compile(run_backward)
    autograd._engine_run_backward = run_backward
    return lambda: setattr(autograd, "_engine_run_backward", original)


def swap_modes(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    """Replace this thread's stack of function modes, and return the old one, bottom first."""
    old = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]
    for mode in modes:
        _C._push_on_torch_function_stack(mode)
    return old


@contextmanager
def no_modes() -> Iterator[None]:
    """Inside `Quiet`, let tensor subclasses and new function modes work again, but not the modes already there."""
    modes = swap_modes([])
    try:
        with _C._EnableTorchFunction():
            yield
    finally:
        swap_modes(modes)


def has_mode(mode: TorchFunctionMode) -> bool:
    return mode in map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))


def place_mode(mode: TorchFunctionMode, present: bool) -> None:
    """Put a mode under the user's own, or take it out from there, so that their `with` blocks pop the right one."""
    stack = [other for other in swap_modes([]) if other is not mode]
    if present:  # `set_default_device`, unlike `with torch.device`, insists on being at the very bottom.
        stack.insert(
            1 if stack and isinstance(stack[0], DeviceContext) and hasattr(stack[0], "old_device") else 0, mode
        )
    swap_modes(stack)


def nothing() -> None:
    """The undoing of no change."""


def follow_grad_attribute(accessed: Callable[[FrameType, Tensor | None, bool], None]) -> Callable[[], None]:
    """Report each read or assignment of any `.grad`: the frame, the gradient, and whether it was assigned."""
    attribute = _C.TensorBase.grad
    torch.overrides.get_default_nowrap_functions()  # It caches the attribute that it finds.

    def read(tensor: Tensor) -> Tensor | None:
        gradient: Tensor | None = attribute.__get__(tensor)
        if not torch.compiler.is_compiling():
            accessed(current_frame(1), gradient, False)
        return gradient

    def assign(tensor: Tensor, gradient: Tensor | None) -> None:
        attribute.__set__(tensor, gradient)
        if not torch.compiler.is_compiling():
            accessed(current_frame(1), gradient, True)

    never_compile(read, assign)
    setattr(Tensor, "grad", property(read, assign, attribute.__delete__))  # noqa: B010 - mypy refuses the assignment.
    return lambda: delattr(Tensor, "grad")


def batches_yielded(iterator: Any) -> int | None:
    """In this epoch of a DataLoader. None for any other object."""
    return getattr(iterator, "_num_yielded", None)


def replace_loader_worker(target: Callable[..., None]) -> Callable[[], None]:
    """Have DataLoader start its workers with this function; return the undoing."""
    setattr(_worker, "_worker_loop", target)  # noqa: B010 - as above.
    return lambda: setattr(_worker, "_worker_loop", _WORKER_LOOP)


def run_loader_worker(first_fetch: Callable[[Callable[[], Any], Any, Any], Any], *args: Any, **kwargs: Any) -> None:
    """In a worker. Its first batch goes through `first_fetch(fetch, dataset, collate_fn)`."""
    kind: Any = torch.utils.data._DatasetKind
    create = kind.create_fetcher

    def create_fetcher(*arguments: Any) -> Any:
        kind.create_fetcher, fetcher = create, create(*arguments)

        def fetch(index: Any) -> Any:
            del fetcher.fetch
            return first_fetch(lambda: fetcher.fetch(index), fetcher.dataset, fetcher.collate_fn)

        fetcher.fetch = fetch
        return fetcher

    kind.create_fetcher = create_fetcher
    _WORKER_LOOP(*args, **kwargs)


def an_optimizer_exists() -> bool:
    """Building an optimizer marks its class's `step`."""
    classes: list[type] = [torch.optim.Optimizer]
    for found in classes:
        classes.extend(found.__subclasses__())
    return any(getattr(found.step, "hooked", False) for found in classes)  # type: ignore[attr-defined]


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """For tensors of one dtype. A 16-bit norm would overflow, or keep only two digits."""
    return list(torch._foreach_norm(tensors, 2, torch.float32 if tensors[0].itemsize == 2 else None))


def differences(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_sub(first, second))


LoaderIterator = dataloader._BaseDataLoaderIter
LOADER_ITERATORS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
LOADER_DRAW = "_next_index"  # The iterator's method that asks the sampler for a batch's indices.


def next_loader_task(iterator: Any) -> int:
    """The number of the batch whose indices are being drawn. With no workers there is one at a time."""
    return int(vars(iterator).get("_send_idx", 0))


def waiting_loader_tasks(iterator: Any) -> Any:
    """The numbers of the batches that workers have been asked for, and that have not been handed over."""
    return vars(iterator).get("_task_info", ())


def loader_parts(iterator: Any) -> tuple[Any, Any]:
    """The dataset, and the function that makes a batch of its items, if it gives single items."""
    return iterator._dataset, iterator._collate_fn if iterator._auto_collation else None


def spawn_index(process: Any) -> int | None:
    """Its number among the processes of `torch.multiprocessing.spawn`, if it is one."""
    target = getattr(process, "_target", None)
    is_spawned = target is sys.modules["torch.multiprocessing.spawn"]._wrap
    return process._args[1] if is_spawned else None


def output_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of the first forward output of an autograd node."""
    outputs = node._input_metadata
    if not outputs or outputs[0].is_nested_tensor:
        return None
    return tuple([size if type(size) is int else -1 for size in outputs[0].shape])


def hollow(subclass: type[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    """A tensor with no storage, whose every op goes to the subclass."""
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether it is known that no other tensor is a view of its storage."""
    storage = tensor.untyped_storage()
    count = getattr(_C, "_storage_Use_Count", None)  # Before torch 2.8, only a CUDA build has it.
    return count is not None and bool(count(storage._cdata) == 2)  # The tensor, and `storage` itself.


def fake_tensors() -> AbstractContextManager[Any]:
    """Under it, tensors are on `meta` but behave as on their own device. It imports the compiler."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # It logs each error that it raises.
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def relist_weights(rnn: nn.RNNBase) -> None:
    """After its parameters are replaced by others in the same memory. Its own way would copy them, for cuDNN."""
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
    rnn._flat_weight_refs = [None if each is None else weakref.ref(each) for each in rnn._flat_weights]


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those whose elements an ATen op changes."""
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    given = dict(zip((each.name for each in op._schema.arguments), args)) | kwargs
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def allocator_changes(profiler: Any, device: torch.device) -> list[int]:
    """The bytes that were taken or freed, in order. The public list of events takes far longer to build."""
    events = sorted(profiler.kineto_results.events(), key=methodcaller("start_ns"))
    return [e.nbytes() for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device.type]
