"""The global forward pre-hook and forward hook.

Per-module hooks would ride along in `deepcopy` and `torch.save`, break scripting, and switch off fused paths.
"""

import sys
import threading
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tdebug.engine.control import Live
from tdebug.engine.core import Core
from tdebug.engine.names import Family
from tdebug.engine.recorder import autocasting
from tdebug.engine.replay import Snapshot
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call, Event, ModuleInfo
from tdebug.recording.structure import freeze, tensors_in
from tdebug.tensors import internals
from tdebug.tensors.frames import user_frame
from tdebug.tensors.internals import Quiet

WATCHED_ONLY = "only watched: use --record, or a breakpoint, to record inside it"
_FUSABLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_RAISED: Any = object()


class ModuleHooks:
    def __init__(self, core: Core) -> None:
        self._core, self._state, self._controller = core, core.state, core.controller

        def last_hook(*arguments: Any) -> Any:  # A function, as `deepcopy` would copy a bound method's engine.
            return None if is_compiling() else self._last_word(*arguments)

        self._last_hook = last_hook
        internals.never_compile(last_hook)

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        if is_compiling():
            return None
        state = self._state
        try:
            if state.blind or state.hidden:
                state.hidden += 1
                visited = state.visit(module, args) if state.visit else None
                if state.watched is None or not (self._controller.interrupted or id(module) in state.watched):
                    return visited
                return self._look(internals.current_frame(1), "before", None)
            state.hidden += 1  # Until it is on the stack, so that the other hook stays paired whatever happens.
            if (borrower := self._core.borrower) and borrower[0] != threading.get_ident() and not state.stack:
                return borrower[1](module, args) if borrower[1] else None
            if internals.is_tracing() or self._recomputing():
                return None
            with self._core.lock:
                live = self._enter(module, args, internals.current_frame(1))
                return self._arrive(live)
        except Refusal:  # Of a call that an expression made.
            raise
        except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
            self._core.trouble(error)
            return None

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any = _RAISED) -> Any:
        """After an exception, torch calls this with one argument fewer."""
        if is_compiling():
            return None
        state = self._state
        try:
            if state.hidden:
                if state.snapshot is not None and type(output) is Tensor:
                    state.snapshot.passed(module, output)
                looks = state.watched and id(module) in state.watched and output is not _RAISED
                if not (looks and self._look(internals.current_frame(1), "after", output)):
                    state.hidden -= 1
                    return None
            if not any(live.module is module for live in reversed(state.stack)):
                return None  # It began before the hooks were installed.
            with self._core.lock:
                while state.stack[-1].module is not module:  # A KeyboardInterrupt skipped their hooks.
                    self._pop()
                live = state.stack[-1]
                if output is _RAISED:
                    return self._fail()
                if live.unhook is None:
                    return self._leave(args, kwargs, output)
                live.returning = True  # The user's hooks come next, then `_last_word`.
                with Quiet():
                    live.call.result = freeze(output, self._core.recorder.passing)
        except Exception as error:  # noqa: BLE001 - as above.
            self._core.trouble(error)
        return None

    def _last_word(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any = _RAISED) -> Any:
        """Runs after the user's own forward hooks, and so sees what the caller will receive."""
        stack = self._state.stack
        if self._state.hidden or not stack or stack[-1].module is not module or not stack[-1].returning:
            return None
        try:
            with self._core.lock:
                if output is _RAISED:
                    return self._fail()
                call = stack[-1].call
                with Quiet():
                    now = [self._core.recorder.tracker.current(tensor) for tensor in tensors_in(output)]
                if now != call.outputs():
                    call.note("your forward hook replaced the output")
                return self._leave(args, kwargs, output)
        except Exception as error:  # noqa: BLE001 - as above.
            self._core.trouble(error)
            return None

    def _recomputing(self) -> bool:
        """Checkpointing calls modules again in backward. Only the reentrant kind builds a graph worth following."""
        if not internals.in_backward():
            return False
        walk = self._core.walk
        reentrant = type(internals.running_node()).__name__ == "CheckpointFunctionBackward"
        return not (reentrant and walk and walk.node and not walk.node.opaque)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> Live:
        core, state = self._core, self._state
        autocast = not state.stack and autocasting()
        with Quiet() as outside:
            frame = user_frame(caller, core.outermost)
            core.note_line(frame)
            outer = state.stack[-1] if state.stack else core.home_stack[-1] if core.home_stack else None
            family = outer.family if outer and outer.family else core.names.family(module, caller)
            parent = outer.call if outer else self._checkpoint()
            if parent is None:
                core.at_top()
                watched = self._plan(family, module)
            info = self._info(module, family, outer)
            call = core.recorder.begin("module", info.path, info, parent, frame, outside)
            if call.file is None and core.origin:
                call.file, call.line = core.origin
            call.autocast = autocast
            if outer is None and parent is not None:
                call.note("computed again in backward, by checkpointing")
            live = Live(call, module, args, internals.call_keywords(caller), frame)
            live.family = family
            if parent is None and watched is not None:
                call.opaque, call.notes = True, (WATCHED_ONLY,)
                core.recorder.graph.unrecorded.add(call.id)
            else:
                watched = None
                core.recorder.list_model(family)
            self._push(live, outside)
            state.hidden -= 1
            if parent is None:
                self._start_root(live, family, watched)
        core.on_call(call)
        core.trace()
        return live

    def _checkpoint(self) -> Call | None:
        walk = self._core.walk
        if not (walk and walk.node and internals.in_backward()):
            return None
        self._core.recording.structure_version += 1
        return self._core.recording.module_call(self._core.recording.get(walk.node.call))

    def _plan(self, family: Family, module: nn.Module) -> set[int] | None:
        """Choose how much of a root call to record. None means all of it."""
        core = self._core
        core.seen_module = True
        core.recorder.families[id(family)] = family
        watched = None if core.settings.record or core.muted else self._controller.plan(family, core.step)
        if family.parameters:
            core.model = family.root
            core.recorder.tracker.watching = watched is not None
            if core.settings.script and not core.muted:
                core.recorder.graph.live.clear()
        # What cannot be called again must be traced as it goes. A loss module is cheap to trace.
        return None if core.settings.watch and (family.collective or not family.parameters) else watched

    def _start_root(self, live: Live, family: Family, watched: set[int] | None) -> None:
        core, state = self._core, self._state
        snapshot = None
        if core.settings.watch and not (core.muted or family.collective):
            snapshot = Snapshot(live.call, live.module, live.args, live.kwargs)
            core.recorder.remember(snapshot)
        if watched is not None:
            state.blind, state.watched, state.snapshot = True, watched, snapshot
            if snapshot:
                snapshot.watched = True
                snapshot.visit(live.module, live.args)
                state.visit = snapshot.visit

    def _info(self, module: nn.Module, family: Family, outer: Live | None) -> ModuleInfo:
        info = family.info(module)
        if info is None:
            assert outer is not None and outer.call.module is not None
            info = self._core.names.stranger(module, outer.module, outer.call.module)
        return info

    def _push(self, live: Live, grad_enabled: bool) -> None:
        core, state, call, module = self._core, self._state, live.call, live.module
        live.first_node = core.recorder.enter(call, module, live.args, live.kwargs)
        if not call.opaque:
            core.recorder.read_state(call, module)
            if label := self._sealed(module, grad_enabled):
                call.opaque = True
                call.note(label)
                state.blind = internals.is_compiled(module)
        for kind, hook in internals.user_hooks(module):
            call.note(f"{kind}: {getattr(hook, '__qualname__', type(hook).__name__)}")
        if internals.forward_hooks(module):
            live.unhook = internals.append_forward_hook(module, self._last_hook)
        fused = bool(state.stack) and not state.stack[-1].traced and state.stack[-1].call.opaque
        call.opaque = call.opaque or fused
        live.traced = not call.opaque
        state.stack.append(live)

    def _sealed(self, module: nn.Module, grad_enabled: bool) -> str:
        """Why a module's ops are not traced, if they are not."""
        if isinstance(module, _FUSABLE) and not module.training:
            if not (grad_enabled and all(parameter.requires_grad for parameter in module.parameters())):
                return "may run fused, which tracing its ops would prevent"
        elif isinstance(module, torch.jit.ScriptModule):
            return "TorchScript: unfold it to see its ATen calls"
        elif internals.is_compiled(module) and not (self._core.settings.eager or self._core.muted):
            return "compiled: use --eager to step inside"
        return ""

    def _arrive(self, live: Live) -> Any:
        args = live.args
        self._core.emit(Event(live.call.id, "forward", "before"), live.call, live)
        return None if live.args is args else live.args

    def _pop(self) -> Live:
        state = self._state
        live = state.stack.pop()
        if live.unhook is not None:
            live.unhook()
        live.call.done = True
        state.blind, state.visit, state.watched, state.snapshot = False, None, None, None
        return live

    def _fail(self) -> None:
        live = self._pop()
        error = sys.exc_info()[1]
        live.call.error = type(error).__name__
        self._core.recorder.graph.mark(self._core.recording.get(live.call.parent))
        self._core.trace()

    def _leave(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        core = self._core
        live = self._pop()
        call, live.output = live.call, output
        with Quiet():
            if call.notes and internals.user_hooks(live.module):
                self._note_received(live, args, kwargs)
            core.recorder.leave(call, output, live.first_node)
        finding = None
        if call.parent is None and not core.muted:
            wanted = core.settings.watch and any(value.edge for value in call.outputs())
            if threading.get_ident() == core.home:
                core.in_loss = wanted or not core.recorder.tracker.watching
            finding = core.watcher.returned(call) if core.watcher else None
        core.trace()
        core.emit(Event(call.id, "forward", "after"), call, live, finding)
        return None if live.output is output else live.output

    def _note_received(self, live: Live, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The user's pre-hooks ran after ours. They may have replaced an input, or made a lazy parameter."""
        recorder, call = self._core.recorder, live.call
        received = tensors_in((args, kwargs))
        if not internals.has_backward_hooks(live.module) and [recorder.tracker.last(t) for t in received] != [
            recorder.tracker.last(tensor) for tensor in tensors_in((live.args, live.kwargs))
        ]:
            call.note("your pre-hook replaced the input")
            call.received = freeze(args, lambda tensor: recorder.tracker.last(tensor) or recorder.passing(tensor))
        if any(value.layout.kind == "uninitialised" for value in (call.state or {}).values()):
            recorder.read_state(call, live.module)

    def _look(self, caller: FrameType, when: Any, output: Any) -> Any:
        """Inside an unrecorded root: if the program must stop here, start recording the calls that are open."""
        core, state = self._core, self._state
        root = state.stack[-1]
        assert root.family is not None
        with core.lock:
            if not self._controller.interrupted or when == "after":
                names = caller.f_locals
                info = self._info(names["self"], root.family, root)
                call = Call(id=-1, kind="module", name=info.path, module=info, parent=None, depth=0, step=core.step,
                            file=None, line=None)  # fmt: skip
                live = Live(call, names["self"], names["args"], names["kwargs"], user_frame(caller))
                live.output = output
                if not self._controller.would_stop(Event(-1, "forward", when), call, live):
                    return None
            self.open_up(caller)
            return True if when == "after" else self._arrive(state.stack[-1])

    def open_up(self, frame: FrameType | None) -> None:
        """Start recording part of the way through a root that was only being watched."""
        core, state = self._core, self._state
        frames: list[FrameType] = []
        while frame is not None and len(frames) < state.hidden:
            if internals.is_module_call(frame):
                frames.append(frame)
            frame = frame.f_back
        root = state.stack[-1]
        assert root.family is not None
        state.blind, state.hidden, state.visit, state.watched, state.snapshot = False, 0, None, None, None
        core.recorder.tracker.watching = False
        core.recorder.graph.unrecorded.discard(root.call.id)
        root.traced = True
        root.call.notes = ("recording began part of the way through this call",)
        with Quiet() as outside:
            core.recorder.list_model(root.family)
            for frame in reversed(frames):
                names, outer = frame.f_locals, state.stack[-1]
                info = self._info(names["self"], root.family, outer)
                place = user_frame(frame, core.outermost)
                call = core.recorder.begin("module", info.path, info, outer.call, place, outside)
                call.notes = root.call.notes
                live = Live(call, names["self"], names["args"], names["kwargs"], place)
                live.family = root.family
                self._push(live, outside)
                live.first_node = -1
                if live.unhook is not None and frame is frames[0]:  # Torch may have listed its hooks already.
                    live.unhook()
                    live.unhook = None
        core.trace()


internals.never_compile(ModuleHooks.before, ModuleHooks.after)
