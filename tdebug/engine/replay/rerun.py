"""The one way to call a root again: unrecorded, for a check, or recorded, to see inside one that was watched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tdebug.engine.capture.backward import BackwardTracer, Gradients, Judge
from tdebug.engine.capture.graph import TracedNode
from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.engine.engine import Engine
from tdebug.protocol.options import Refusal
from tdebug.recording.gradients import gradient_of
from tdebug.recording.log import Call, Pass
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.layout import is_ordinary

REPEATED = "called again, with the same inputs and random state, to record inside it"


@contextmanager
def apart(engine: Engine, recorded: bool) -> Iterator[ModuleStateGuard]:
    """For calling the model with none of the program's modes or transforms. The guard puts its modules back."""
    guard = ModuleStateGuard()
    with internals.no_transforms(), engine.isolated(recorded, guard), internals.no_modes():
        yield guard


def unwrapped(module: nn.Module) -> nn.Module:
    """DistributedDataParallel would wait for the other ranks, and DataParallel's threads would go unrecorded."""
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) else module


@contextmanager
def _as_first_called(engine: Engine, snapshot: Snapshot, recorded: bool) -> Iterator[nn.Module]:
    """The module to call, with all around it as the first call found it. Afterwards all is as it was before this."""
    if (module := snapshot.module) is None:
        raise Refusal("the program has deleted the model")
    with ExitStack() as stack:
        guard = stack.enter_context(apart(engine, recorded))
        guard.cover(module)
        snapshot.restore_modules(guard)
        snapshot.rng.restore()
        stack.enter_context(snapshot.default_device or nullcontext())
        stack.enter_context(devices.autocast(snapshot.autocast))
        stack.enter_context(torch.set_grad_enabled(snapshot.call.grad_enabled))
        yield unwrapped(module)


class Rerun:
    """A root call that a check may make again, unrecorded and leaving no mark."""

    def __init__(self, engine: Engine, snapshot: Snapshot) -> None:
        self._engine, self._snapshot = engine, snapshot
        self.call = engine.recording.get(snapshot.call.repeat) or snapshot.call

    def inputs(self, device: torch.device | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._snapshot.inputs(device)

    def state(self) -> list[tuple[str, Tensor]]:
        module = self._snapshot.module
        return [*module.named_parameters(), *module.named_buffers()] if module is not None else []

    @contextmanager
    def module(self, saved: Literal["dropped", "host", "device"] = "dropped") -> Iterator[nn.Module]:
        """`saved` is what becomes of the tensors that autograd saves on an accelerator."""
        moves = self._snapshot.tree.on_accelerator and saved != "device"
        saving = saving_on_host(None if saved == "host" else 0) if moves else nullcontext()
        with _as_first_called(self._engine, self._snapshot, recorded=False) as module, saving:
            yield module


@dataclass
class Repeat:
    call: Call
    error: str = ""  # What it raised, forward or backward.
    failed_node: int | None = None


def repeat(engine: Engine, snapshot: Snapshot, backward_pass: Pass | None) -> Repeat:
    """Record inside a root that was only watched; with `backward_pass`, inside its part of that pass too.

    Raises Refusal if it cannot be called again.
    """
    recording, original = engine.recording, snapshot.call
    first, watching = len(recording.top_level), engine.recorder.tracker.watching
    engine.record_in_full()
    try:
        with devices.errors_as_refusals("there is not enough free memory to call it again"):
            result = _attempt(engine, snapshot, backward_pass)
    finally:
        engine.recorder.tracker.watching = watching
        made = recording.top_level[first:]
        del recording.top_level[first:]
        recording.structure_version += 1
    if original.id in recording.top_level:
        place = recording.top_level.index(original.id) + 1
        recording.top_level[place:place] = made[made.index(result.call.id) :]
    result.call.note(REPEATED)
    original.repeat = result.call.id
    for old, new in zip(original.outputs(), result.call.outputs()):
        if old.finite() == new.finite():
            old.producer = new.producer
    return result


def _attempt(engine: Engine, snapshot: Snapshot, backward_pass: Pass | None) -> Repeat:
    """On an accelerator, what autograd saves goes to the host: the program may have left no room for a second set."""
    if snapshot.tree.on_accelerator:
        first = engine.recording.next_call
        result = _call(
            engine, snapshot, backward_pass, saving_on_host(None if backward_pass else engine.settings.budget)
        )
        if not result.error or snapshot.call.error:
            return result
        engine.recording.forget_calls_from(first)  # `torch.func` refuses such hooks, so try without them.
    return _call(engine, snapshot, backward_pass, nullcontext())


def _call(engine: Engine, snapshot: Snapshot, backward_pass: Pass | None, saving: Any) -> Repeat:
    recorder, original, first = engine.recorder, snapshot.call, engine.recording.next_call
    inputs, leaves, origins = snapshot.inputs(), [], iter(original.inputs())

    def prepare(tensor: Tensor) -> Tensor:
        value = next(origins)
        if value.layout.requires_grad:
            leaves.append(tensor.requires_grad_())
            tensor = tensor.clone()  # The model may write to it.
        with internals.Quiet():
            recorder.tracker.capture(tensor, value.producer)
        return tensor

    with _as_first_called(engine, snapshot, recorded=True) as module, saving:
        args, kwargs = rebuild(inputs, prepare)
        engine.threads.state.start_at(internals.current_frame(), original.file, original.line)
        error = ""
        try:
            output = module(*args, **kwargs)
            if backward_pass is not None:
                _repeat_backward(engine, original, output, [*leaves, *module.parameters()], backward_pass)
        except Exception as raised:
            if devices.is_out_of_memory(raised) or devices.any_failed():
                engine.recording.forget_calls_from(first)
                raise
            error = f"{type(raised).__name__}: {raised}"
        failed_node = engine.loop.failed_node
    calls = (engine.recording.get(number) for number in range(first, engine.recording.next_call))
    call = next((call for call in calls if call and call.kind == "module" and call.parent is None), None)
    if call is None:
        raise Refusal(error or "its hooks did not run")
    return Repeat(call, error, failed_node)


def saving_on_host(budget: int | None) -> Any:
    """Autograd's saved tensors go to the host. Past `budget` bytes they are dropped, and backward then raises."""
    room = [budget]

    def pack(tensor: Tensor) -> Any:
        with internals.Quiet():
            base = internals.view_base(tensor)
            if tensor.is_cpu or not is_ordinary(tensor) or isinstance(tensor if base is None else base, nn.Parameter):
                return tensor.detach()
            if room[0] is not None:
                room[0] -= tensor.nbytes
                if room[0] < 0:
                    return None
            return tensor.cpu(), tensor.device

    def unpack(packed: Any) -> Tensor:
        if packed is None:
            raise RuntimeError("its saved tensors were dropped to stay within --memory")
        with internals.Quiet():
            return packed if isinstance(packed, Tensor) else packed[0].to(packed[1])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class DiscardingTracer(BackwardTracer):
    """Records each parameter's gradient and then drops it, so that the device never holds a second set."""

    def after(self, node: TracedNode, sent: Gradients, arrived: Gradients, judge: Judge | None) -> Gradients | None:
        super().after(node, sent, arrived, judge)
        targets = [self.recording.nodes.get(edge[0]) if edge else None for edge in node.inputs]
        if len(targets) != len(sent):
            return None
        return tuple(None if to and to.leaf and not to.leaf.hooked else each for to, each in zip(targets, sent))


def _repeat_backward(engine: Engine, original: Call, output: Any, leaves: list[Tensor], backward_pass: Pass) -> None:
    ends, seeds = [], []
    with internals.Quiet():
        for value, tensor in zip(original.outputs(), tensors_in(output)):
            gradient = gradient_of(engine.recording, value)
            if gradient and tensor.requires_grad:
                ends.append(tensor)
                seeds.append(_seed(gradient, tensor))
                if edge := engine.recorder.operand(tensor).edge:
                    backward_pass.seeds.append((edge, gradient))
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if ends and wanted:
            with engine.following(DiscardingTracer(engine.recorder, backward_pass, [])):
                torch.autograd.grad(ends, wanted, seeds, allow_unused=True)


def _seed(gradient: Value, like: Tensor) -> Tensor:
    """The gradient; or, if it was too large to keep, one that is as finite as it was."""
    if not gradient.missing():
        return gradient.read().to(like.device)
    return like.new_full((), max(map(abs, gradient.range()), default=1.0)).expand_as(like)
