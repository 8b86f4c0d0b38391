"""A kept step, played again into a recording of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.engine.capture.backward import BackwardTracer
from tdebug.engine.capture.training_state import TrainingState
from tdebug.engine.engine import Engine
from tdebug.engine.replay.player import EarlierWeights, Player, errors_of_playing, norm_of, saving
from tdebug.engine.replay.rerun import DiscardingTracer, apart
from tdebug.engine.replay.tape import Tape
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Event, Pass
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals


class PastStep:
    """The model is that of the past only inside `entered`, so the program never finds it so while it waits."""

    def __init__(self, engine: Engine, tape: Tape, state: TrainingState) -> None:
        """The hooks must be installed. Raises Refusal."""
        self._engine, self._tape, self.step = engine, tape, tape.step
        self.weights = EarlierWeights(state)
        self.problem = ""  # Why there is no backward pass.
        self.gradient_norm: float | None = None
        self.values: dict[int, Value] = {}  # By the id of the value that each one stands for.
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self._scene = engine.new_scene(tape.step)
        try:
            self._play(keeps_gradients=True)
            return
        except Refusal as refusal:
            if not (refusal.__context__ and devices.is_out_of_memory(refusal.__context__)):
                raise
        self._scene = engine.new_scene(tape.step)
        self._play(keeps_gradients=False)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self._engine.showing(self._scene))
            undo.enter_context(self.weights.in_place())
            for module, attributes in self._attributes:
                undo.callback(object.__setattr__, module, "__dict__", module.__dict__)
                object.__setattr__(module, "__dict__", attributes)
            yield

    def release(self) -> None:
        self._scene.recorder.graph.release()

    def _play(self, keeps_gradients: bool) -> None:
        engine = self._engine
        try:
            with self.entered(), errors_of_playing(), apart(engine, recorded=True) as guard:
                self.weights.set_buffers(guard)
                player = Player(engine, self._tape, guard, None)
                with engine.tracing_loss(), saving(self._tape):
                    player.forward()
                with internals.Quiet():
                    operand, recording = engine.recorder.operand, engine.recording
                    self.values = {key: operand(tensor) for key, tensor in player.tensors.items()}
                if not recording.events:
                    raise Refusal("none of its calls could be recorded")
                self._backward(player, keeps_gradients)
                recording.events.append(Event(recording.events[-1].call, "done", "after"))
                parts = {id(part): part for module in player.modules.values() for part in module.modules()}.values()
                self._attributes = [(part, part.__dict__.copy()) for part in parts]
        except Refusal:
            self.release()
            raise

    def _backward(self, player: Player, keeps_gradients: bool) -> None:
        engine, tape, recorder = self._engine, self._tape, self._engine.recorder
        backward_pass = Pass(id=0, label="loss", file=tape.file, line=tape.line, step=tape.step)
        backward_pass.loss = None if tape.loss is None else self.values[tape.loss]
        recorder.recording.passes.append(backward_pass)
        with internals.Quiet():
            (ends, seeds), leaves = player.ends(), player.leaves()
            for end, seed in zip(ends, seeds):
                if edge := recorder.operand(end).edge:
                    backward_pass.seeds.append((edge, recorder.tracker.capture(seed, None)))
        if not (ends and leaves):
            self.problem = "the gradient that reached the model was too large to keep"
            return
        kind = BackwardTracer if keeps_gradients else DiscardingTracer
        tracer = kind(recorder, backward_pass, recorder.recording.events)
        try:
            with engine.following(tracer):
                self._differentiate(ends, seeds, leaves)
        except RuntimeError as error:
            if devices.is_out_of_memory(error):
                raise
            self.problem = "it raised RuntimeError: " + str(error).partition("\n")[0]
            return
        tracer.finish()
        if keeps_gradients:
            with internals.Quiet():
                gradients = [leaf.grad for leaf in leaves if self.weights.covers(leaf) and leaf.grad is not None]
            self.gradient_norm = norm_of(gradients) / (player.figure(tape.scale, 1.0) or 1.0)

    def _differentiate(self, ends: list[Tensor], seeds: list[Tensor], leaves: list[Tensor]) -> None:
        """The graph stays, for `backward EXPR`."""
        if self._needs_accumulating(leaves):
            torch.autograd.backward(ends, seeds, retain_graph=True)
            return
        found = torch.autograd.grad(ends, leaves, seeds, retain_graph=True, allow_unused=True)
        with internals.Quiet():
            for leaf, gradient in zip(leaves, found):
                if self.weights.covers(leaf):
                    leaf.grad = gradient

    def _needs_accumulating(self, leaves: list[Tensor]) -> bool:
        """Reentrant checkpointing refuses `autograd.grad`. But DDP's hooks, and the user's, must not see `backward`."""
        reentrant = any(node.name == "CheckpointFunctionBackward" for node in self._engine.recording.nodes.values())
        if not reentrant or devices.rank_count() > 1:
            return False
        parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        return all(self.weights.covers(each) and not internals.accumulation_hooks(each) for each in parameters)
