"""Work that the run itself never did: repeating a call in detail, and back-propagating another scalar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tdebug.engine.backward import Walk
from tdebug.engine.core import ThreadState
from tdebug.engine.engine import Engine
from tdebug.engine.replay import Snapshot
from tdebug.protocol.options import Refusal
from tdebug.recording.gradients import gradient_of
from tdebug.recording.graph import behind
from tdebug.recording.log import Call, Event, Pass
from tdebug.recording.structure import freeze, rebuild, tensors_in
from tdebug.recording.values import Value
from tdebug.tensors import internals
from tdebug.tensors.internals import Quiet

REPEATED = "called again, with the same inputs and random state, to record inside it"


@contextmanager
def _fresh_thread_state(engine: Engine) -> Iterator[None]:
    """Record as if no call were open, though we may be inside a hook."""
    state = engine.state
    saved, kept = dict(vars(state)), (engine.muted, engine.in_loss, engine.step_over, engine.walk, engine.home_stack)
    ThreadState.__init__(state)
    engine.muted, engine.in_loss, engine.step_over, engine.walk, engine.home_stack = True, False, False, None, []
    try:
        with internals.no_modes(), engine.borrowing():
            yield
    finally:
        vars(state).update(saved)
        engine.muted, engine.in_loss, engine.step_over, engine.walk, engine.home_stack = kept


class Rerun:
    """A root call that a check may make again, unrecorded and leaving no mark."""

    def __init__(self, engine: Engine, snapshot: Snapshot) -> None:
        self._engine, self._snapshot = engine, snapshot
        self.call = engine.recording.get(snapshot.call.repeat) or snapshot.call

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._snapshot.inputs()[:2]

    @contextmanager
    def module(self) -> Iterator[torch.nn.Module]:
        engine = self._engine
        with engine.unseen(), engine.borrowing(), internals.no_modes(), self._snapshot.restored() as module:
            engine.walk = None
            yield module


def repeat(engine: Engine, snapshot: Snapshot, this: Pass | None) -> Call | None:
    """Record inside a root that was only watched, and with `this`, inside its backward too. Returns the new call."""
    recorder, original = engine.recorder, snapshot.call
    recording = recorder.recording
    args, kwargs, origins = snapshot.inputs()
    watching, recorder.tracker.watching = recorder.tracker.watching, False
    first = len(recording.top_level)
    with _fresh_thread_state(engine), snapshot.restored() as module:
        leaves = []
        for tensor, value in origins:
            if value.layout.requires_grad:
                leaves.append(tensor.requires_grad_())
        args, kwargs = rebuild((args, kwargs), lambda tensor: tensor.clone() if tensor.requires_grad else tensor)
        with Quiet():
            for tensor, (_, value) in zip(tensors_in((args, kwargs)), origins):
                recorder.tracker.capture(tensor, value.producer)
        try:
            output = module(*args, **kwargs)
        except Exception:  # noqa: BLE001 - repeating an exception is one of the purposes; the call records it.
            output = None
        internals.swap_modes([])
        repeated = next(
            (recording.calls[c] for c in recording.top_level[first:] if recording.calls[c].kind == "module"), None
        )
        if repeated and this and output is not None:
            _repeat_backward(engine, original, output, [*leaves, *module.parameters()], this)
    recorder.tracker.watching = watching
    if repeated is None:
        return None
    repeated.note(REPEATED)
    others = recording.top_level[first:]
    del recording.top_level[first:]
    if original.id in recording.top_level:
        place = recording.top_level.index(original.id) + 1
        recording.top_level[place:place] = others
    recording.structure_version += 1
    original.repeat = repeated.id
    for old, new in zip(original.outputs(), repeated.outputs()):
        if old.finite() == new.finite():
            old.producer = new.producer
    return repeated


def _repeat_backward(engine: Engine, original: Call, output: Any, leaves: list[Tensor], this: Pass) -> None:
    ends, seeds = [], []
    with Quiet():
        for value, tensor in zip(original.outputs(), tensors_in(output)):
            gradient = gradient_of(engine.recording, value)
            if gradient and tensor.requires_grad:
                ends.append(tensor)
                seeds.append(_stand_in(gradient, tensor))
                if edge := engine.recorder.operand(tensor).edge:
                    this.seeds.append((edge, gradient))
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if ends and wanted:
        engine.walk = Walk(engine.recorder, this, lambda event, call: None)
        try:
            torch.autograd.grad(ends, wanted, seeds, allow_unused=True)
        except RuntimeError:  # The failure that we are after, or reentrant checkpointing, which refuses this.
            engine.failed_node = engine.walk.node.id if engine.walk.node else None


def _stand_in(gradient: Value, like: Tensor) -> Tensor:
    """The gradient; or, if it was too large to keep, one that is as finite as it was."""
    if not gradient.missing():
        return gradient.read().to(like.device)
    return torch.full_like(like, max((abs(float(end)) for end in gradient.extremes or ()), default=1.0))


def backward_aside(engine: Engine, label: str, ends: list[tuple[Value, Tensor]]) -> list[Event]:
    """Send these gradients back from these values, touching no `.grad`. Returns the events of the pass."""
    recorder, events = engine.recorder, []
    recording = recorder.recording
    this = Pass(id=len(recording.passes), label=label, adhoc=True)
    edges, seeds = [], []
    for value, seed in ends:
        assert value.edge is not None
        this.seeds.append((value.edge, recorder.tracker.capture(seed, None)))
        if not recording.nodes[value.edge[0]].leaf:
            if value.edge[0] not in recorder.graph.live:
                raise Refusal("its graph has been freed; stop before the program's own backward() to do this")
            edges.append(GradientEdge(recorder.graph.live[value.edge[0]], value.edge[1]))
            seeds.append(seed)
    upstream = {node.id for node in behind(recording, [edge[0] for edge, _ in this.seeds])}
    leaves = [tensor for tensor, node in recorder.graph.leaves.values() if node.id in upstream]
    if engine.settings.script and any(recording.nodes[node].flows.keys() - _asides(engine) for node in upstream):
        raise Refusal("the program's backward() has freed this graph")
    previous, recording.adhoc_pass = recording.adhoc_pass, this
    recording.passes.append(this)
    walk = engine.walk = Walk(recorder, this, lambda event, call: events.append(event))
    try:
        if edges and leaves:
            torch.autograd.grad(edges, leaves, seeds, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        recording.adhoc_pass = previous
        raise Refusal(f"cannot back-propagate it: {error}") from None
    walk.finish()
    this.done = True
    return events


def _asides(engine: Engine) -> set[int]:
    return {this.id for this in engine.recording.passes if this.adhoc}


def unfold_aten(engine: Engine, call: Call) -> None:
    """Run an op or TorchScript module again on copies, and record the ATen calls that it makes."""
    recorder = engine.recorder
    function = recorder.callables.get(call.id)
    if function is None:
        raise Refusal("its ATen calls cannot be shown: only a traced op or a module can be run again")
    tracker = recorder.tracker

    def operand(value: Value) -> Tensor:
        tensor = value.read().to(value.layout.device)
        if value.layout.stride and 0 not in value.layout.stride:
            tensor = torch.empty_strided(tensor.shape, value.layout.stride, dtype=tensor.dtype, device=tensor.device)
            return tensor.copy_(value.read())
        return tensor.clone()

    class Watch(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            def keep(producer: int | None) -> Callable[[Tensor], Value]:
                return lambda tensor: (
                    (producer is None and tracker.current(tensor)) or tracker.capture(tensor, producer)
                )

            inner = recorder.begin("aten", str(func).removesuffix(".default"), call.module, call, None, False)
            inner.step, inner.done, inner.notes = call.step, True, ("seen by running the op again on copies",)
            inner.args, inner.kwargs = freeze((args, kwargs or {}), keep(None))
            result = func(*args, **(kwargs or {}))
            inner.result = freeze(result, keep(inner.id))
            return result

    with engine.harmless():
        args, kwargs = rebuild((call.args, call.kwargs or {}), operand)
        recorder.recording.structure_version += 1
        try:
            with Watch():  # type: ignore[no-untyped-call]
                function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - any op may refuse its recorded arguments; the user is told.
            raise Refusal(f"running it again raised {type(error).__name__}: {error}") from None
