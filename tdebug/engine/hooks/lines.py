"""Follows the lines of the user's code, while there is a reason to."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch.compiler import is_compiling

from tdebug.engine.capture.variables import FrameRecorder
from tdebug.engine.control.controller import StopPoint, line_stop
from tdebug.engine.control.op_lines import op_lines
from tdebug.engine.engine import Engine, LineHooks
from tdebug.engine.hooks.tracing import AfterTraceFunction, SharedTrace, TraceFunction, drop_snapshot
from tdebug.engine.state import RECORD
from tdebug.recording.lines import Lines, Visit
from tdebug.recording.log import Call
from tdebug.recording.patterns import is_file
from tdebug.recording.structure import Opaque
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import is_model_file, is_tdebug_file, is_torch_file, is_user_file, span_of, user_frame

VISIT_LIMIT = 20_000
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")  # These count as part of the line that holds them.
_COMPILER, _CHECKPOINT = os.sep + "_dynamo" + os.sep, os.sep + "checkpoint.py"


class FrameTracer:
    """One frame's trace function."""

    def __init__(self, tracer: "LineTracer", displaced: TraceFunction | None) -> None:
        self.tracer, self.displaced = tracer, displaced
        self.recorder: FrameRecorder | None = None
        self.era = 0
        self.last_visit = 0  # It outlasts `recorder`, for a post-mortem.
        self.is_running = False
        self.judged: set[int] = set()  # Lines of this visit whose breakpoints have had their turn.
        self.awaited: set[int] = set()  # Those whose breakpoints wait for a tensor op.

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "FrameTracer":
        if self.displaced is not None:
            self.displaced = self.tracer.trace.forward(self.displaced, frame, event, argument) or self.displaced
        if self.tracer.on and self.tracer.trace.is_installed:
            self.is_running = True
            try:
                self.tracer.on_event(self, frame, event, argument)
            finally:
                self.is_running = False
            frame.f_trace = AfterTraceFunction(partial(self.let_go, frame))  # type: ignore[assignment]
        return self

    def let_go(self, frame: FrameType) -> None:
        if not self.is_running:
            if self.displaced is None:  # Another debugger may be paused in it.
                drop_snapshot(frame)
            if not self.tracer.on:
                frame.f_trace = self.displaced


class LineTracer(LineHooks):
    """It follows the thread that trains, and the one on which tdebug calls the model again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._era = 0  # Goes up when lines may have run unseen.
        self._is_paused = False
        self._break_files: frozenset[str] = frozenset()
        ignored = self._ignored = set[str]()

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            """Python calls this for every function, tdebug's included."""
            theirs = None if trace.displaced is None else trace.forward(trace.displaced, frame, event, argument)
            return theirs if frame.f_code.co_filename in ignored else self._on_call(frame, theirs)

        trace = self.trace = SharedTrace(on_call)
        internals.never_compile(on_call)

    # Switching on and off

    def update(self) -> None:
        engine = self._engine
        if engine.extra_run or self._is_paused or threading.get_ident() != engine.main_thread:
            return
        if not self._is_wanted():
            return self.stop()
        if engine.controller.break_files != self._break_files:
            self._break_files = engine.controller.break_files
            self._ignored.clear()
        if self.on and not self.trace.is_installed:  # Another debugger has taken its place.
            self._era += 1
        self.on = True
        self.trace.install()
        if engine.settings.script:
            with engine.guarded():
                self._join_stack(internals.current_frame())

    def _is_wanted(self) -> bool:
        engine, controller = self._engine, self._engine.controller
        if engine.mode is None or controller.needs_lines:
            return engine.mode is not None
        if engine.recording.lines.cut_short:
            return False
        if engine.settings.lines or controller.stepping:
            return True
        roots = engine.threads.state.stack[:1]
        if engine.settings.record and any(
            type(part) is Opaque for root in roots for part in (root.call.kwargs or {}).values()
        ):
            return True  # Only the variables keep a key-value cache as it was.
        tree = next((root.tree for root in engine.threads.state.stack), None)
        return bool(controller.breakpoints) and (controller.plan(tree, engine.loop.step) is None if tree else self.on)

    def stop(self) -> None:
        self._era += 1
        if self.on:
            self.on = False
            self.trace.remove()
            self._let_go(internals.current_frame())

    def _let_go(self, start: FrameType | None) -> None:
        for frame in _outwards(start):
            if isinstance(frame.f_trace, FrameTracer):
                frame.f_trace.let_go(frame)

    @contextmanager
    def paused(self, stop: StopPoint) -> Iterator[None]:
        engine = self._engine
        start = stop.frame or (stop.active.frame if stop.active else None)
        if start is None and engine.settings.script:
            start = internals.current_frame()
        if engine.mode is not None and not stop.frames:
            with engine.guarded():
                stop.frames = self._join_stack(start)
        was_installed, was_paused, self._is_paused = self.trace.is_installed, self._is_paused, True
        if was_installed:
            self.trace.remove()
        try:
            yield
        finally:
            self._is_paused = was_paused
            if was_installed and self.on:
                self.trace.install()
        self.update()
        self._let_go(start if isinstance(start, FrameType) else None)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        was_on, was_installed, self.on = self.on, self.trace.is_installed, True
        self.trace.install()
        try:
            yield
        finally:
            self.on = was_on
            if not was_installed:
                self.trace.remove()

    # Which frames are followed

    def _follows(self, frame: FrameType, call: Call | None) -> bool:
        file = frame.f_code.co_filename
        if frame.f_code.co_name in _INLINE:
            return False
        in_own_file = call is not None and call.module is not None and call.module.file == file and is_model_file(file)
        return in_own_file or is_user_file(file) or self._has_breakpoint(file)

    def _has_breakpoint(self, file: str) -> bool:
        return not is_tdebug_file(file) and any(is_file(named, file) for named in self._break_files)

    @internals.outside_compiler
    def _on_call(self, frame: FrameType, theirs: TraceFunction | None) -> Any:
        file, engine = frame.f_code.co_filename, self._engine
        if not (is_model_file(file) or self._has_breakpoint(file)):
            self._ignored.add(file)
            return theirs
        stack = engine.threads.state.stack
        if not (self.on and self._is_program() and self._follows(frame, stack[-1].call if stack else None)):
            return theirs
        caller, indirect, is_eager = None, False, False
        for outer in self._callers(frame.f_back):
            if caller := self._visit_in(outer):
                break
            name = outer.f_code.co_filename
            if name == devices.__file__:  # It is asking a backend that is written in Python.
                return theirs
            # The compiler rewrites lines, and checkpointing only repeats them.
            is_eager = is_eager or internals.disables_compiler(outer)
            is_compiled = _COMPILER in name and not is_eager
            if is_torch_file(name) and (is_compiled or (name.endswith(_CHECKPOINT) and internals.in_backward())):
                return theirs
            indirect |= is_model_file(name) and outer.f_code.co_name not in _INLINE and len(stack) < 2
        tracer = FrameTracer(self, theirs)
        with engine.guarded():
            self._record(tracer, frame, stack[-1].call if stack else None, caller, False).activation.indirect = indirect
        return tracer

    def _is_program(self) -> bool:
        """False in tdebug's own work, which may call the user's code too, and where torch makes a graph of it."""
        engine = self._engine
        if engine.threads.state.capture is not RECORD or is_compiling() or internals.is_tracing():
            return False
        is_ours = engine.extra_run is None and engine.lock._is_owned()  # type: ignore[attr-defined]
        return not (is_ours or devices.is_capturing())

    def _callers(self, start: FrameType | None) -> Iterator[FrameType]:
        """As far as the frame from which tdebug called the model."""
        boundary, is_extra = self._engine.threads.state.boundary, self._engine.extra_run is not None
        for frame in _outwards(start):
            if frame is boundary or (is_extra and is_tdebug_file(frame.f_code.co_filename)):
                return
            yield frame

    def _visit_in(self, frame: FrameType) -> Visit | None:
        tracer = frame.f_trace
        if isinstance(tracer, FrameTracer) and tracer.era == self._era:
            return self._engine.recording.lines.visits.get(tracer.last_visit)
        return None

    def _record(
        self, tracer: FrameTracer, frame: FrameType, call: Call | None, caller: Visit | None, joined: bool
    ) -> FrameRecorder:
        self._engine.recorder.namespaces[frame.f_code.co_filename] = frame.f_globals
        with internals.Quiet():
            recorder = tracer.recorder = FrameRecorder(self._engine.recorder, frame, call, caller, joined)
            tracer.era, tracer.last_visit = self._era, recorder.begin(frame, can_stop=False).id if joined else 0
        return recorder

    def _join_stack(self, start: FrameType | None) -> dict[int, FrameType]:
        """Follow frames that are already running. Returns them by their visits, innermost first."""
        state, found = self._engine.threads.state, list[tuple[Visit, FrameType]]()
        calls = {active.hook_frame: active.call for active in state.stack}
        # A library's frames are left out, but for the innermost and the one that called the model.
        always = [user_frame(start), *(active.frame for active in state.stack[:1])]
        call, indirect = None, False
        for frame in reversed(list(self._callers(start))):
            call, code = calls.get(frame, call), frame.f_code
            if not (
                self._visit_in(frame) or self._follows(frame, call) or (frame in always and code.co_name not in _INLINE)
            ):
                indirect |= is_model_file(code.co_filename) and (call is None or call.parent is None)
                continue
            if self._visit_in(frame) is None:
                tracer = frame.f_trace if isinstance(frame.f_trace, FrameTracer) else FrameTracer(self, frame.f_trace)
                frame.f_trace, tracer.tracer = tracer, self
                self._record(tracer, frame, call, found[-1][0] if found else None, True).activation.indirect = indirect
                if self.on:
                    tracer.let_go(frame)
            if visit := self._visit_in(frame):
                found, indirect = [*found, (visit, frame)], False
        return {visit.id: frame for visit, frame in reversed(found)}

    # Lines

    @internals.outside_compiler
    def on_event(self, tracer: FrameTracer, frame: FrameType, event: str, argument: Any) -> None:
        engine = self._engine
        if event == "opcode" or not self._is_program():
            return
        with engine.guarded():
            if event == "line" and len(engine.recording.lines.visits) >= VISIT_LIMIT and not self._make_room():
                return
            recorder = tracer.recorder
            is_stale = recorder is None or tracer.era != self._era or recorder.lines is not engine.recording.lines
            if is_stale and event == "line":  # Such as a training loop, whose recording lasts for one step.
                self._join_stack(frame)
                recorder = tracer.recorder
            elif is_stale:
                tracer.recorder = None
            if recorder is None or tracer.recorder is None:
                return
            if event == "exception":
                recorder.raised = True
            elif event == "return":
                self._end_visit(tracer, recorder, frame, argument)
                recorder.activation.done, tracer.recorder = True, None
            elif is_stale or recorder.is_new_visit(frame):
                if is_stale and recorder.visit:  # It was joined as this line began, so that visit has run nothing.
                    recorder.raised = True
                self._end_visit(tracer, recorder, frame)
                self._begin_visit(tracer, recorder, frame)

    def _make_room(self) -> bool:
        engine = self._engine
        if engine.extra_run is None and (engine.controller.needs_lines or engine.settings.script):
            engine.recording.lines = Lines()
            return True
        engine.recording.lines.cut_short = True
        if engine.extra_run is None:
            self.stop()
        return False

    def _begin_visit(self, tracer: FrameTracer, recorder: FrameRecorder, frame: FrameType) -> None:
        engine, controller = self._engine, self._engine.controller
        visit = recorder.begin(frame, can_stop=engine.extra_run is None or engine.in_past)
        tracer.last_visit, tracer.judged, tracer.awaited = visit.id, set(), set()
        if engine.extra_run is not None or not controller.needs_lines:
            return
        lines = controller.break_lines(recorder.lines, visit)
        if lines and not controller.ends_move(recorder.lines, visit):
            with internals.Quiet():
                ops_are_traced = bool(engine.threads.state.stack) or engine.traces_top_level()
                tracer.awaited = lines & op_lines(recorder.statement, frame, ops_are_traced)
        tracer.judged = lines - tracer.awaited
        self._judge(recorder, frame, tracer.judged, ended=False)

    def _end_visit(self, tracer: FrameTracer, recorder: FrameRecorder, frame: FrameType, returned: Any = None) -> None:
        with internals.Quiet():
            recorder.end(frame, returned)
        if recorder.visit and not recorder.raised and (missed := tracer.awaited - set(recorder.visit.op_lines)):
            self._judge(recorder, frame, missed, ended=True)

    def _judge(self, recorder: FrameRecorder, frame: FrameType, lines: set[int], ended: bool) -> None:
        engine, stack = self._engine, self._engine.threads.state.stack
        assert recorder.visit is not None
        place = line_stop(recorder.lines, recorder.visit, ended)
        place.frame, place.active = frame, stack[-1] if stack else None
        if stop := engine.controller.judge_line(engine.recording, place, lines):
            self._pause(stop)

    def _pause(self, stop: StopPoint) -> None:
        """From the trace function. What runs meanwhile may need tracing of its own, which Python allows on request."""
        self._is_paused = True
        try:
            with self.trace.lifted():
                sys.call_tracing(self._engine.pause, (stop,))
        finally:
            self._is_paused = False
        if self.on:
            self.trace.install()
        self.update()

    # Calls

    def _tracer_of(self, frame: FrameType | None) -> FrameTracer | None:
        while frame is not None and frame.f_code.co_name in _INLINE:
            frame = frame.f_back
        tracer = frame.f_trace if frame is not None and self._visit_in(frame) else None
        return tracer if isinstance(tracer, FrameTracer) else None

    def call_began(self, call: Call, frame: FrameType | None) -> None:
        lines = self._engine.recording.lines
        for outer in self._callers(frame):
            if visit := self._visit_in(outer):
                same_file = frame is not None and frame.f_code.co_filename == outer.f_code.co_filename
                lines.add_call(visit, call.id, span_of(frame.f_code, frame.f_lasti) if frame and same_file else None)
                return

    def starts_line(self, frame: FrameType | None, by_count: bool, has_run: bool) -> bool:
        tracer = self._tracer_of(frame)
        if frame is None or tracer is None or tracer.recorder is None or (visit := tracer.recorder.visit) is None:
            return by_count
        line = frame.f_lineno
        is_first = line not in visit.op_lines
        starts = line not in tracer.judged and (by_count or (is_first and line in tracer.awaited))
        if starts and is_first and has_run:
            visit.op_lines += (line,)
        return starts


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


internals.never_compile(FrameTracer.__call__)
