"""One forward and backward pass of a root, on stand-ins for its parameters, so that the program's own get nothing."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.diagnosis.experiments.rerun import quietly
from tdebug.diagnosis.messages import error_text
from tdebug.engine.replay.rerun import Rerun
from tdebug.protocol.options import Refusal
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.tensors import devices, internals

Stack = tuple[str, ...]  # The paths of the open module calls. It is empty in the loss.


class NoRoom(Refusal):
    pass


class Probe:
    """Follows the module calls of one step. Subclasses measure them."""

    def __init__(self) -> None:
        self.stack: Stack = ()
        self._paths: dict[int, str] = {}
        self._thread = threading.get_ident()
        self._first_nodes: list[int] = [0]  # Autograd's count at each change of the stack,
        self._stacks: list[Stack] = [()]  # and the stack from then on.

    def begin(self, module: nn.Module, inputs: Any) -> AbstractContextManager[Any]:
        """The result is entered for the whole step."""
        return nullcontext()

    def moved(self) -> None:
        """The stack has changed."""

    def returned(self, output: Any) -> None:
        """From the call at the top of the stack."""

    def backward_begins(self) -> None:
        pass

    def ended(self, gradients: list[Tensor]) -> None:
        """The step's tensors are still alive."""

    @contextmanager
    def following(self, root: nn.Module) -> Iterator[None]:
        """With global hooks, since a module's own would switch off fused paths."""
        self._paths = {id(module): path for path, module in root.named_modules()}
        remove = internals.add_global_hooks(self._before, self._after)
        try:
            yield
        finally:
            remove()

    def _before(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._paths and threading.get_ident() == self._thread:
            self._move((*self.stack, self._paths[id(module)]))

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if id(module) in self._paths and threading.get_ident() == self._thread:
            self.returned(output)
            self._move(self.stack[:-1])

    def _move(self, stack: Stack) -> None:
        self.stack = stack
        self._first_nodes.append(internals.next_sequence_number())
        self._stacks.append(stack)
        self.moved()

    def follow_nodes(self, nodes: list[Any]) -> None:
        """In backward, the stack is the one that made the running node."""
        for node in nodes:
            if not isinstance(node, internals.AccumulateGrad):
                stack = self._stacks[bisect_right(self._first_nodes, internals.sequence_number(node)) - 1]
                node.register_prehook(lambda _, stack=stack: self.node_begins(stack))

    def node_begins(self, stack: Stack) -> None:
        self.stack = stack


@dataclass(frozen=True)
class Step:
    rerun: Rerun
    loss_of: Callable[[Any], Any] = lambda output: None
    hollow: bool = False  # Whether its tensors are on `meta`, and only pose as being on their devices.
    backward: bool = True

    def run(self, probe: Probe) -> None:
        """Raises Refusal if the model raises."""
        with ExitStack() as stack:
            try:
                self._run(probe, stack)
            except Refusal:
                raise
            except Exception as error:  # noqa: BLE001 - the user's code may raise anything.
                if devices.is_out_of_memory(error):
                    raise NoRoom("there is not enough free memory to call the model again") from None
                raise Refusal(f"the model raised {error_text(type(error).__name__, str(error))}") from None

    def _run(self, probe: Probe, stack: ExitStack) -> None:
        inputs = self.rerun.inputs(torch.device("meta") if self.hollow else None)
        module = stack.enter_context(quietly(self.rerun, saved="device"))
        if self.hollow:
            stack.enter_context(internals.fake_tensors())
        _use_stand_ins(module, self.hollow)
        leaves: list[Tensor] = [each for each in module.parameters() if each.requires_grad]
        layouts = (value.layout for value in self.rerun.call.inputs())

        def as_given(tensor: Tensor) -> Tensor:
            layout = next(layouts)
            tensor = _hollow(tensor, torch.device(layout.device)) if self.hollow else tensor
            if not layout.requires_grad:
                return tensor
            leaves.append(tensor.requires_grad_())
            return tensor.clone()  # The model may write to it.

        args, kwargs = rebuild(inputs, as_given)
        stack.enter_context(probe.begin(module, (args, kwargs)))
        with probe.following(module):
            output = module(*args, **kwargs)
        loss = self.loss_of(output) if self.backward else None
        ends = [each for each in tensors_in(output if loss is None else loss) if each.requires_grad]
        gradients = []
        if self.backward and leaves and (ends := [each for each in ends if not each.is_nested]):
            with devices.autocast({}):
                gradients = _backward(probe, ends, leaves)
        probe.ended(gradients)


def _hollow(tensor: Tensor, device: torch.device) -> Tensor:
    """Under `fake_tensors`. On `meta` itself, autocast and the choice of an attention kernel would not apply."""
    device = torch.device("cpu") if device.type == "meta" else device
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _use_stand_ins(root: nn.Module, hollow: bool) -> None:
    """They share the parameters' memory, but not their hooks or gradients. The rerun's guard takes them away."""
    made: dict[int, Any] = {}
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        parameters, buffers = internals.own_parameters(module), internals.own_buffers(module)
        for name, old in parameters.items():
            if type(old) is nn.Parameter:
                if id(old) not in made:
                    made[id(old)] = old, nn.Parameter(_hollow(old, old.device) if hollow else old, old.requires_grad)
                    vars(made[id(old)][1]).update(vars(old))
                parameters[name] = made[id(old)][1]
        if hollow:
            buffers.update({name: _hollow(old, old.device) for name, old in buffers.items() if old is not None})
        if isinstance(module, nn.RNNBase):
            internals.relist_weights(module)


def _backward(probe: Probe, ends: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    nodes: dict[Any, None] = {}
    waiting = [end.grad_fn for end in ends]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [following for following, _ in node.next_functions]
    probe.follow_nodes(list(nodes))
    probe.backward_begins()
    seeds = [torch.randn_like(end) if end.numel() > 1 else torch.ones_like(end) for end in ends]
    if not any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes):
        return [each for each in torch.autograd.grad(ends, leaves, seeds, allow_unused=True) if each is not None]
    reached = {id(node.variable) for node in nodes if isinstance(node, internals.AccumulateGrad)}
    if reached - set(map(id, leaves)):  # Reentrant checkpointing allows only the backward that fills every `.grad`.
        raise Refusal("with reentrant checkpointing, backward would add to the gradient of a tensor outside the model")
    torch.autograd.backward(ends, seeds)
    return [leaf.grad for leaf in leaves if leaf.grad is not None]
