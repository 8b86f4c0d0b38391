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

from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.engine.skimming import is_finite
from tdebug.engine.state import RECORD, SKIM, WATCH, ActiveCall, ThreadState
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import When
from tdebug.recording.log import Call, Event
from tdebug.recording.structure import freeze, tensors_in
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import user_frame

WATCHED_ONLY = "only watched: use --record, or a breakpoint, to record inside it"
_RAISED: Any = object()


class ModuleHooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        if is_compiling():
            return None
        engine = self._engine
        state = engine.threads.state
        state.unrecorded_depth += 1  # Until it is on the stack, so that the other hook stays paired whatever happens.
        try:
            if state.capture is WATCH or state.capture is SKIM:
                return self._watch_before(state, module, args, internals.current_frame(1))
            if state.capture is not RECORD or state.unrecorded_depth > 1:
                return state.visitor(module, args) if state.visitor else None
            if (extra_run := engine.extra_run) and extra_run.thread != threading.get_ident() and not state.stack:
                return extra_run.visitor(module, args) if extra_run.visitor else None
            if internals.is_tracing() or (internals.in_backward() and not self._is_wanted_in_backward()):
                return None
            if not state.stack and (self._skims(state, module, internals.current_frame(1)) or devices.is_capturing()):
                return None
            with engine.lock:
                return self._arrive(self._enter(state, module, args, internals.current_frame(1)))
        except Refusal:  # Of a call that an expression made.
            raise
        except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
            engine.report(error)
            return None

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any = _RAISED) -> Any:
        """After an exception, torch calls this with one argument fewer."""
        if is_compiling():
            return None
        engine = self._engine
        state = engine.threads.state
        try:
            if state.unrecorded_depth and not self._watch_after(state, module, output, internals.current_frame(1)):
                return None
            stack = state.stack
            if not (stack and (stack[-1].module is module or any(active.module is module for active in stack))):
                return None  # It began before the hooks were installed.
            with engine.lock:
                while stack[-1].module is not module:  # A KeyboardInterrupt skipped their hooks.
                    state.pop()
                if output is _RAISED:
                    return self._fail(state)
                if stack[-1].remove_hook is None:
                    return self._leave(state, args, kwargs, output)
                stack[-1].awaits_user_hooks = True
                with internals.unobserved():
                    stack[-1].call.result = freeze(output, engine.recorder.passing)
        except Exception as error:  # noqa: BLE001 - as above.
            engine.report(error)
        return None

    def _after_user_hooks(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any = _RAISED) -> Any:
        """Runs after the user's own forward hooks, and so sees what the caller will receive."""
        state = self._engine.threads.state
        active = state.stack[-1] if state.stack and not state.unrecorded_depth else None
        if active is None or active.module is not module or not active.awaits_user_hooks:
            return None
        with self._engine.guarded():
            if output is _RAISED:
                return self._fail(state)
            with internals.unobserved():
                now = [self._engine.recorder.tracker.current(tensor) for tensor in tensors_in(output)]
            if now != active.call.outputs():
                active.call.note("your forward hook replaced the output")
            return self._leave(state, args, kwargs, output)

    def _is_wanted_in_backward(self) -> bool:
        """Checkpointing calls modules again in backward. Only the reentrant kind builds a graph worth following."""
        tracer = self._engine.loop.backward
        if tracer is None:  # Or tdebug is calling the model, from a stop in the program's backward.
            return self._engine.replaying
        reentrant = type(internals.running_node()).__name__ == "CheckpointFunctionBackward"
        return bool(reentrant and tracer.node and not tracer.node.opaque)

    # Recorded calls

    def _enter(self, state: ThreadState, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> ActiveCall:
        engine, kwargs = self._engine, internals.call_keywords(caller)
        # A thread that the model has started works for the call that the main thread is in.
        callers = state.stack or (() if engine.replaying else engine.main_stack)
        outer = callers[-1] if callers else None
        frame = user_frame(caller, outer.hook_frame if state.stack and outer else state.boundary)
        if frame is None and state.stack:
            frame = state.stack[-1].frame
        state.note_line(frame)
        parent = outer.call if outer else self._checkpointed_call()
        tree = outer.tree if outer and outer.tree else engine.modules.tree_of(module, caller)
        if parent is None:
            active = self._enter_root(state, tree, module, args, kwargs, frame, caller)
        else:
            active = self._push(state, tree, outer, parent, module, args, kwargs, frame)
            if outer is None:
                active.call.note("computed again in backward, by checkpointing")
        active.hook_frame = caller
        if engine.lines.on:
            engine.lines.call_began(active.call, frame)
        engine.host.module_entered(active.call)
        if len(state.stack) < 2 or state.stack[-2].traces_ops != active.traces_ops:
            engine.update_mode()
        return active

    def _checkpointed_call(self) -> Call | None:
        tracer, recording = self._engine.loop.backward, self._engine.recording
        if not (tracer and tracer.node and internals.in_backward()):
            return None
        recording.structure_version += 1
        return recording.module_call(recording.get(tracer.node.call))

    def _enter_root(
        self,
        state: ThreadState,
        tree: ModuleTree,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None,
        caller: FrameType,
    ) -> ActiveCall:
        engine = self._engine
        engine.begin_top_level(frame)
        repeatable = engine.settings.watch and not tree.collective and (engine.in_past or not engine.replaying)
        if repeatable and (doomed := engine.snapshots.make_room(module, (args, kwargs))):
            engine.notify(frame, Observer.history_expires)
            engine.snapshots.drop(doomed)
        breakpoint_modules = engine.begin_root(tree)
        watched = breakpoint_modules is not None
        active = self._push(state, tree, None, None, module, args, kwargs, frame, watched)
        call, snapshot = active.call, None
        if call.file is None:
            call.file, call.line = state.origin
        call.autocast = bool(autocast := devices.autocast_state())
        if repeatable:
            with internals.Quiet():
                snapshot = Snapshot(call, tree, module, (args, kwargs), autocast, watched)
            engine.snapshots.add(snapshot)
        if breakpoint_modules is not None:
            state.watch(snapshot, breakpoint_modules)
            active.may_be_skimmed = bool(tree.parameters) and not breakpoint_modules
        active.hook_frame = caller
        engine.lines.update()
        engine.tell(Observer.root_began, call, tree)
        return active

    def _push(
        self,
        state: ThreadState,
        tree: ModuleTree,
        outer: ActiveCall | None,
        parent: Call | None,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None,
        watched: bool = False,
    ) -> ActiveCall:
        recorder = self._engine.recorder
        info = tree.info(module)
        if info is None:
            info = tree.describe_unlisted(module, outer.module if outer else None, parent.module if parent else None)
        call = recorder.begin("module", info.path, info, parent, frame, tree.handle_on(module))
        call.grad_enabled = torch.is_grad_enabled()
        active, sealed = ActiveCall(call, module, args, kwargs, frame, tree), False
        with internals.unobserved():
            if watched:
                call.opaque, call.incomplete, call.notes = True, True, (WATCHED_ONLY,)
                recorder.graph.unrecorded.add(call.id)
            else:
                recorder.list_model(tree)
            active.first_node = recorder.enter(call, module, args, kwargs)
            if not watched:
                recorder.read_state(call, module)
                if reason := self._why_untraced(module, call):
                    call.opaque, sealed = True, internals.is_compiled(module)
                    call.note(reason)
        if hooks := internals.user_hooks(module):
            self._follow_user_hooks(active, hooks)
        if state.stack and state.stack[-1].call.opaque and not state.stack[-1].traces_ops:
            call.opaque = True  # Inside a module that may run fused.
        active.traces_ops = not call.opaque
        state.push(active, sealed)
        state.unrecorded_depth = 0
        return active

    def _follow_user_hooks(self, active: ActiveCall, hooks: list[tuple[str, Any]]) -> None:
        def last_hook(*arguments: Any) -> Any:  # A function, as `deepcopy` would copy a bound method's engine.
            return None if is_compiling() else self._after_user_hooks(*arguments)

        for kind, hook in hooks:
            active.call.note(f"{kind}: {getattr(hook, '__qualname__', type(hook).__name__)}")
        if internals.forward_hooks(active.module):
            internals.never_compile(last_hook)
            active.remove_hook = internals.append_forward_hook(active.module, last_hook)

    def _why_untraced(self, module: nn.Module, call: Call) -> str:
        if not call.training and isinstance(module, internals.FUSABLE_MODULES):
            if not (call.grad_enabled and all(parameter.requires_grad for parameter in module.parameters())):
                return "may run fused, which tracing its ops would prevent"
        elif issubclass(type(module), torch.jit.ScriptModule):
            return "TorchScript: unfold it to see its ATen calls"
        elif internals.is_compiled(module) and not (self._engine.settings.eager or self._engine.replaying):
            return "compiled: use --eager to step inside"
        return ""

    def _arrive(self, active: ActiveCall) -> Any:
        args = active.args
        self._engine.emit(Event(active.call.id, "forward", "before"), active.call, active)
        return None if active.args is args else active.args

    def _fail(self, state: ThreadState) -> None:
        call, engine = state.pop().call, self._engine
        call.error = type(sys.exc_info()[1]).__name__
        engine.recorder.graph.mark(engine.recording.get(call.parent))
        engine.update_mode()
        engine.raised(sys.exc_info()[1], call.id)

    def _leave(self, state: ThreadState, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        engine, active = self._engine, state.pop()
        call, active.output = active.call, output
        with internals.unobserved():
            if call.notes and internals.user_hooks(active.module):
                self._note_received(active, args, kwargs)
            engine.recorder.leave(call, output, active.first_node)
        root = state.stack[0].call if state.stack else call
        if engine.settings.script and type(output) is Tensor and (snapshot := engine.snapshots.of(root)):
            snapshot.digests.add(active.module, output, call.result)
        if call.parent is None:
            engine.end_root(active)
        else:
            if not state.stack or state.stack[-1].traces_ops != active.traces_ops:
                engine.update_mode()
            engine.emit(Event(call.id, "forward", "after"), call, active)
        return None if active.output is output else active.output

    def _note_received(self, active: ActiveCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The user's pre-hooks ran after ours. They may have replaced an input, or made a lazy parameter."""
        recorder, call = self._engine.recorder, active.call
        received, given = (
            [recorder.tracker.last(tensor) for tensor in tensors_in(arguments)]
            for arguments in ((args, kwargs), (active.args, active.kwargs))
        )
        if received != given and not internals.has_backward_hooks(active.module):
            call.note("your pre-hook replaced the input")
            call.received = freeze(args, lambda tensor: recorder.tracker.last(tensor) or recorder.passing(tensor))
        if any(value.layout.kind == "uninitialised" for value in (call.state or {}).values()):
            recorder.read_state(call, active.module)

    # Roots that are skimmed

    def _skims(self, state: ThreadState, module: nn.Module, caller: FrameType) -> bool:
        engine = self._engine
        if not (engine.skimming.examples and engine.may_skim()):
            return False
        example = engine.skimming.example(module, user_frame(caller, state.boundary), engine.controller.breakpoints)
        if example is not None:
            engine.host.module_entered(example)
            state.skim(caller, engine.clock())
        return example is not None

    def _end_skim(self, state: ThreadState, output: Any) -> bool:
        """Returns whether the call is being logged after all."""
        engine = self._engine
        assert state.skimmed is not None
        caller, began = state.skimmed
        state.record()
        with engine.lock:
            if output is _RAISED or (engine.settings.watch and not is_finite(output)):
                self._log_skimmed(state, caller)
                return True
            engine.tell(Observer.root_skimmed, began)
        return False

    def _log_skimmed(self, state: ThreadState, caller: FrameType) -> None:
        self._engine.skimming.stop()
        module, args, _ = internals.call_arguments(caller)
        call = self._enter(state, module, args, caller).call
        call.incomplete = True
        self._engine.recording.events.append(Event(call.id, "forward", "before"))

    # Calls inside a root that is only watched

    def _watch_before(self, state: ThreadState, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> Any:
        if state.snapshot is not None:
            state.snapshot.visit(module)
            if isinstance(module, nn.Embedding) and args and type(args[0]) is Tensor and not args[0].is_cpu:
                with self._engine.lock, internals.unobserved():
                    indices = self._engine.recorder.passing(args[0])
                state.snapshot.note_lookup(module, indices, user_frame(caller))
        if self._engine.controller.interrupted or (
            state.breakpoint_modules and self._must_stop(state, caller, "before")
        ):
            with self._engine.lock:
                self.start_recording(caller)
                return self._arrive(state.stack[-1])
        return None

    def _watch_after(self, state: ThreadState, module: nn.Module, output: Any, caller: FrameType) -> bool:
        """Returns whether the call is being recorded after all."""
        if state.skimmed and state.unrecorded_depth == 1:
            return self._end_skim(state, output)
        state.unrecorded_depth -= 1
        if state.capture is not WATCH or output is _RAISED:
            return False
        if state.snapshot is not None and type(output) is Tensor:
            state.snapshot.digests.add(module, output)
        if not (state.breakpoint_modules and self._must_stop(state, caller, "after", output)):
            return False
        with self._engine.lock:
            state.unrecorded_depth += 1
            self.start_recording(caller)
        return True

    def _must_stop(self, state: ThreadState, caller: FrameType, when: When, output: Any = None) -> bool:
        """Whether a breakpoint's condition holds at a call that has no record."""
        module, args, kwargs = internals.call_arguments(caller)
        tree = state.stack[-1].tree
        info = tree.info(module) if tree else None
        if info is None or id(info) not in state.breakpoint_modules:
            return False
        step = self._engine.loop.step
        call = Call(-1, "module", info.path, info, None, 0, step, None, None)
        active = ActiveCall(call, module, args, kwargs, user_frame(caller), output=output)
        with self._engine.lock:
            return self._engine.controller.would_stop(Event(-1, "forward", when), call, active)

    def start_recording(self, frame: FrameType | None) -> None:
        """Start recording part of the way through a root that was only being watched or skimmed."""
        engine = self._engine
        state = engine.threads.state
        if state.skimmed:
            root_frame, depth = state.skimmed[0], state.unrecorded_depth
            state.record()
            self._log_skimmed(state, root_frame)
            state.unrecorded_depth = depth - 1
        frames: list[FrameType] = []
        while frame is not None and len(frames) < state.unrecorded_depth:
            if internals.is_module_call(frame):
                frames.append(frame)
            frame = frame.f_back
        root = state.stack[-1]
        assert root.tree is not None
        state.record()
        engine.record_in_full()
        engine.recorder.graph.unrecorded.discard(root.call.id)
        root.traces_ops, root.call.notes = True, ("recording began part of the way through this call",)
        with internals.unobserved():
            engine.recorder.list_model(root.tree)
        for frame in reversed(frames):
            outer, place = state.stack[-1], user_frame(frame, state.boundary)
            active = self._push(state, root.tree, outer, outer.call, *internals.call_arguments(frame), place)
            active.call.notes, active.first_node, active.hook_frame = root.call.notes + active.call.notes, -1, frame
            if active.remove_hook is not None and frame is frames[0]:  # Torch may have listed its hooks already.
                active.remove_hook()
                active.remove_hook = None
        engine.update_mode()


internals.never_compile(ModuleHooks.before, ModuleHooks.after)
