"""Runs one forward and one backward pass of a model."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tdebug.agent.run import OpenedModel, Run
from tdebug.agent.session import Session
from tdebug.agent.targets.file import FileTarget
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Settings
from tdebug.engine.observer import Observer
from tdebug.engine.state import ActiveCall
from tdebug.loading import Loaded, forget_user_modules, load
from tdebug.loading.errors import user_code
from tdebug.loading.memory import TooLarge, on_meta
from tdebug.protocol.options import LoadOptions
from tdebug.recording.log import Event
from tdebug.recording.structure import tensors_in
from tdebug.tensors import devices, internals
from tdebug.training.postmortem import post_mortem

GUESSED_LOSS = "no loss was given, so backward starts from a fixed random gradient (see --loss)"


class ModelTarget(FileTarget):
    def open(self, options: LoadOptions) -> StopPoint:
        loader = _load_to_profile if self.program.launch.profile else load
        return debug_model(self.session, loader(options, self.program.report))


def _load_to_profile(options: LoadOptions, report: Callable[[str], None]) -> Loaded:
    """On `meta` if it is too large, and with its lazy parameters made."""
    if options.device != "meta":
        try:
            loaded = load(options, report)
        except TooLarge:
            forget_user_modules()
        else:
            if any(map(nn.parameter.is_lazy, as_module(loaded.model).state_dict(keep_vars=True).values())):
                with user_code("Making the lazy parameters"), torch.no_grad():
                    loaded.model(*loaded.args, **loaded.kwargs)
            return loaded
    return load(replace(options, device="meta", weights=None), report, on_meta())


def debug_model(session: Session, loaded: Loaded) -> StopPoint:
    """As `run_model`, and an exception is printed as Python would print it."""
    stop = run_model(session, loaded)
    if session.recording.failure:
        print(session.recording.failure.traceback, end="", file=sys.stderr)
    return stop


def run_model(session: Session, loaded: Loaded, backward: bool = True) -> StopPoint:
    """Returns the last stop: the end of backward, or an exception."""
    run = session.start(Settings(session.budget, lines=True))
    engine, model = run.engine, as_module(loaded.model)
    opened = run.opened = OpenedModel(model, loaded.namespace, loss_of=loaded.loss_fn or _own_loss)
    run.labels.tokenizer = loaded.tokenizer
    run.controller.start("step", last_root=0)
    engine.threads.state.start_at(internals.current_frame(), loaded.file or None, loaded.line or None)
    engine.recording.guessed_inputs = loaded.guessed_inputs
    session.server.publish(notes=[*session.notes, *loaded.notes], guesses=["inputs"] if loaded.guessed_inputs else [])
    first = next(iter([*model.parameters(), *tensors_in((loaded.args, loaded.kwargs))]), torch.empty(0))
    session.program.report("starting the model")
    run.hooks.install()
    try:
        with torch.autocast(first.device.type, loaded.autocast) if loaded.autocast else nullcontext():
            output = model(*loaded.args, **loaded.kwargs)
            opened.root = ActiveCall(engine.recording.calls[0], model, loaded.args, loaded.kwargs, None, output=output)
            with engine.tracing_loss():
                loss = loaded.loss_fn(output) if loaded.loss_fn and backward else _own_loss(output)
        if loaded.loss_fn and backward:
            _require_scalar(loss)
        why_not = _backward(session, opened, loss) if backward else ""
        devices.wait_for_errors()
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the model's own, which opens a post-mortem.
        return post_mortem(engine, error, loss_of=opened.loss_of)
    event, finished = Event(opened.root.call.id, "done", "after"), engine.recording.latest_pass()
    engine.recording.events.append(event)
    findings = engine.findings_of(Observer.backward_ended, finished) if finished else []
    finding = findings[0] if findings else None
    return StopPoint("fault" if finding else "end", event, opened.root, finding=finding, message=why_not)


def _own_loss(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if not output.is_nested and output.numel() == 1 and output.is_floating_point() else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _require_scalar(loss: Any) -> None:
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"the loss must be a tensor with one element, but it is {found}")


def _backward(session: Session, opened: OpenedModel, loss: Any) -> str:
    """Says why there was no backward pass, if there was none."""
    run = session.run
    assert opened.root is not None
    candidates = tensors_in(opened.root.output) if loss is None else [loss]
    ends = [tensor for tensor in candidates if tensor.requires_grad and not tensor.is_nested]
    opened.loss = lambda: _guessed_loss(ends) if loss is None else loss
    why_not = _why_no_backward(run, ends, loss)
    if why_not:
        if loss is not None:
            with internals.Quiet():
                run.recording.loss = run.engine.recorder.operand(loss)
        return f"there is no backward pass: {why_not}"
    if loss is None:
        status = session.server.status
        run.hooks.backward.seeds_are_guessed = True
        session.server.publish(guesses=[*status.guesses, "loss"], notes=[*status.notes, GUESSED_LOSS])
    # The graph is kept for `backward EXPR`. A compiled one reuses its saved tensors' memory, and refuses that.
    compiled = any(node.name == "CompiledFunctionBackward" for node in run.recording.nodes.values())
    retain = session.launch.interactive and not compiled
    torch.autograd.backward(ends, _random_gradients(ends) if loss is None else None, retain_graph=retain)
    return ""


def _why_no_backward(run: Run, ends: list[Tensor], loss: Tensor | None) -> str:
    if not ends:
        return "no output requires grad" if loss is None else "the loss does not require grad"
    for node in run.recording.nodes.values():
        module = (
            run.recording.module_call(run.recording.get(node.call)) if devices.needs_training_mode(node.name) else None
        )
        if module and not module.training:
            return f"on this device, {module.title} can run backward only in training mode (see --train)"
    return ""


def _random_gradients(ends: list[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    with internals.Quiet():
        return [torch.randn(end.shape, generator=generator, device="cpu").to(end.device, end.dtype) for end in ends]


def _guessed_loss(ends: list[Tensor]) -> Any:
    """The scalar whose gradients are the random ones. They are drawn again, as they are as large as the outputs."""
    return sum((end.detach() * seed).sum() for end, seed in zip(ends, _random_gradients(ends)))


def as_module(function: Callable[..., Any]) -> nn.Module:
    """A plain function as a root call, with the modules that it names as its parts."""
    if isinstance(function, nn.Module):
        return function
    name = getattr(function, "__name__", "function")
    module: nn.Module = type(name, (nn.Module,), {"forward": staticmethod(function)})()
    for name in getattr(getattr(function, "__code__", None), "co_names", ()):
        if isinstance(part := function.__globals__.get(name), nn.Module) and not hasattr(module, name):
            module.add_module(name, part)
    return module
