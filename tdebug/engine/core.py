"""What the module, op and backward hooks share: the recorder, each thread's stack, and the way to stop."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from tdebug.engine.backward import Gradients, Walk
from tdebug.engine.control import Controller, Hit, Live
from tdebug.engine.names import Names
from tdebug.engine.recorder import Recorder
from tdebug.engine.replay import Dice, Shield, Snapshot
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Event, Node, Pass, Recording
from tdebug.tensors import internals

WATCHED_CALL_LIMIT = 4096
WATCHED_STEP_LIMIT = 4
Visitor = Callable[[Any, tuple[Any, ...]], Any]


class Watcher(Protocol):
    """The fault check. A finding stops the program."""

    def returned(self, call: Call) -> Finding | None: ...
    def backward_begins(self, this: Pass) -> Finding | None: ...
    def backward_ended(self, this: Pass) -> Finding | None: ...
    def optimizer_steps(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Finding | None: ...


@dataclass
class Settings:
    budget: int
    record: bool = True  # Record inside every root call, not just those in which the program may stop.
    watch: bool = True
    script: bool = False  # A whole program, with steps and optimizers, as against one call of a model.
    eager: bool = False


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.stack: list[Live] = []
        self.blind = False  # Calls that begin now are not recorded.
        self.hidden = 0  # How many unrecorded calls are open.
        self.visit: Visitor | None = None  # Sees each unrecorded call.
        self.watched: set[int] | None = None  # Set inside an unrecorded root that may yet have to stop.
        self.snapshot: Snapshot | None = None
        self.tracing = False  # Whether our function mode is on this thread's stack.
        self.in_op = False  # Torch lifts the mode during an op, and puts it back.
        self.visits: dict[CodeType, tuple[int, int]] = {}
        self.fresh_line: int | None = None  # A frame's id: the frame itself would keep its tensors alive.


class Core:
    def __init__(self, settings: Settings, controller: Controller, trouble: Callable[[Exception], None]) -> None:
        self.settings, self.controller, self.trouble = settings, controller, trouble
        self.watcher: Watcher | None = None
        self.mode: TorchFunctionMode | None = None
        self.names = Names()
        self.state = ThreadState()
        self.lock = threading.RLock()  # Held in every hook, so one thread's pause holds the others.
        self.home = threading.get_ident()
        self.home_stack = self.state.stack
        self.walk: Walk | None = None
        self.step = 0
        self.step_over = False  # A backward pass has ended this step.
        self.in_loss = False  # Ops outside modules may be part of a loss.
        self.graph_waits = False  # An optimizer has stepped, yet ops may still add to an earlier root's graph.
        self.seen_module = False
        self.borrower: tuple[int, Visitor | None] | None = None
        self.muted = False  # Record, but never stop.
        self.model: Any = None
        self.origin: tuple[str, int] | None = None  # Stands for the user's line where no frame of theirs is running.
        self.outermost: FrameType | None = None  # Frames from here out are not the model's.
        self.on_call: Callable[[Call], None] = lambda call: None
        self.since = internals.next_sequence_number()
        self.recorder = Recorder(Recording(settings.budget), self._hook_node, 0, self.since)
        self.recorder.tracker.watching = not settings.record

    @property
    def recording(self) -> Recording:
        return self.recorder.recording

    def at_top(self) -> None:
        """A call or op is about to begin outside any module: perhaps a step too, or a fresh recording."""
        new_step, self.step_over = self.step_over, False
        self.step += new_step
        old = self.recorder
        keep = self.settings.record or self.controller.stepping or self.muted
        crowded = old.tracker.watching and len(old.recording.calls) > WATCHED_CALL_LIMIT
        finished = new_step and not (old.awaits_backward() and self.step - old.first_step < WATCHED_STEP_LIMIT)
        if not keep and (finished or crowded):
            old.graph.release()
            recording = Recording(self.settings.budget, old.recording.next_call)
            self.recorder = Recorder(recording, self._hook_node, self.step, self.since)
            self.recorder.tracker.watching = True
        elif new_step:
            old.next_step(self.step)

    def emit(self, event: Event, call: Call, live: Live | None = None, finding: Finding | None = None) -> None:
        if self.muted:
            return
        self.recorder.recording.events.append(event)
        hit = self.controller.judge(event, call, live)
        if finding is not None:
            hit = Hit("fault", event, live, finding=finding)
        if hit is not None:
            self.pause(hit)

    def pause(self, hit: Hit) -> None:
        with self.lock, self.unseen():
            self.controller.interrupted = self.controller.awaits_parameters = False
            self.controller.pause(hit)
        if self.controller.stepping:
            self.recorder.tracker.watching = False

    def last_event(self) -> Event | None:
        return self.recording.events[-1] if self.recording.events else None

    @contextmanager
    def unseen(self, visit: Visitor | None = None) -> Iterator[None]:
        """Nothing that this thread does meanwhile is recorded."""
        state = self.state
        saved = state.blind, state.hidden, state.visit, state.watched, state.snapshot, self.walk
        state.blind, state.visit, state.watched, state.snapshot = True, visit, None, None
        try:
            yield
        finally:
            state.blind, state.hidden, state.visit, state.watched, state.snapshot, self.walk = saved

    @contextmanager
    def borrowing(self, visit: Visitor | None = None) -> Iterator[None]:
        """tdebug itself is calling the model. Threads that the model starts must not wait for the paused one."""
        outer, self.borrower = self.borrower, (threading.get_ident(), visit)
        try:
            yield
        finally:
            self.borrower = outer

    @contextmanager
    def harmless(self) -> Iterator[None]:
        """For the user's expressions: modules that they call, and the random generators, are put back after."""
        # TorchScript optimises, and so changes bits, after a count of calls.
        with internals.Quiet(), internals.optimized_execution(False):
            shield, dice = Shield(), Dice()
            try:
                with self.unseen(shield.visit), self.borrowing(shield.visit):
                    self.walk = None
                    yield
            finally:
                shield.restore()
                dice.restore()

    def trace(self) -> None:
        """Have the function mode on exactly when this thread's ops are wanted."""
        state = self.state
        if state.stack:
            wanted = state.stack[-1].traced
        else:
            wanted = threading.get_ident() == self.home and (self.in_loss or self.graph_waits or self._may_be_bare())
        if wanted != state.tracing and not state.in_op and self.mode is not None:
            internals.place_mode(self.mode, wanted)
            state.tracing = wanted

    def _may_be_bare(self) -> bool:
        return self.settings.script and not self.seen_module and (self.settings.watch or self.controller.stepping)

    def note_line(self, frame: FrameType | None) -> None:
        """Notice when a frame comes to a line afresh, for breakpoints on lines."""
        state = self.state
        if frame is not None and not (state.stack and state.stack[-1].frame is frame):
            line, instruction = frame.f_lineno, frame.f_lasti
            before = state.visits.get(frame.f_code)
            if before is None or before[0] != line or before[1] >= instruction:
                state.fresh_line = id(frame)
            state.visits[frame.f_code] = line, instruction

    def _hook_node(self, function: Any, node: Node) -> list[Any]:
        before, after = partial(self._before_node, node), partial(self._after_node, node)
        return [function.register_prehook(before), function.register_hook(after)]

    def _before_node(self, node: Node, gradients: Gradients) -> Gradients | None:
        walk = self.walk
        if walk is None or walk.recording.nodes.get(node.id) is not node:
            return None
        try:
            with self.lock:
                return walk.before(node, gradients)
        except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
            self.trouble(error)
            return None

    def _after_node(self, node: Node, sent: Gradients, _: Gradients) -> None:
        walk = self.walk
        if walk is not None and walk.this.id in node.flows and walk.recording.nodes.get(node.id) is node:
            try:
                with self.lock:
                    walk.after(node, sent)
            except Exception as error:  # noqa: BLE001 - as above.
                self.trouble(error)


internals.never_compile(Core._before_node, Core._after_node)
