"""The engine's two states: how much each thread is recording, and where the training loop is.

Only these classes change their own fields. Hooks report what has happened by calling their methods.
"""

import threading
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any

from msgspec import Struct

from tdebug.engine.capture.backward import BackwardTracer
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.capture.snapshot import Snapshot
from tdebug.recording.log import Call

Visitor = Callable[[Any, tuple[Any, ...]], Any]  # Sees a module call, and may return other arguments for it.


class Capture(Enum):
    """What becomes of a module call or op that begins now."""

    RECORD = auto()
    WATCH = auto()  # Inside a root that is only watched: modules leave a digest, and ops are not seen.
    SKIM = auto()  # Inside a root that is not logged. See `skimming.py`.
    OFF = auto()  # Inside an op or a compiled module.
    SUSPENDED = auto()  # tdebug itself is running, as it is while the program is paused.


RECORD, WATCH, SKIM, OFF, SUSPENDED = Capture  # An enum's attributes are too slow for the hooks.


class ActiveCall(Struct, eq=False):
    """A call in progress, with the program's own objects."""

    call: Call
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType | None  # The user's frame that made the call.
    tree: ModuleTree | None = None
    hook_frame: FrameType | None = None  # Torch's frame that runs the module's hooks.
    output: Any = None
    first_node: int = 0
    traces_ops: bool = False
    may_be_skimmed: bool = False  # A model's root call, only watched, that no breakpoint could stop.
    awaits_user_hooks: bool = False  # `forward` has returned, and the user's forward hooks are running.
    remove_hook: Callable[[], None] | None = None


class ThreadState:
    def __init__(self, capture: Capture = RECORD, visitor: Visitor | None = None) -> None:
        self.capture = capture
        self.visitor = visitor  # Sees each call that is not recorded.
        self.stack: list[ActiveCall] = []
        self.unrecorded_depth = 0  # How many module calls are open above the stack.
        self.in_op = False  # Torch takes our function mode off during an op, and puts it back.
        self.snapshot: Snapshot | None = None  # With WATCH: that of the root.
        self.breakpoint_modules: set[int] = set()  # With WATCH: ids of modules whose breakpoints have a condition.
        self.skimmed: tuple[FrameType, float] | None = None  # With SKIM: the root's hook frame, and when it began.
        self.boundary: FrameType | None = None  # Frames from here out are not the model's.
        self.origin: tuple[str | None, int | None] = None, None  # Stands for the user's line if none is running.
        self._line_visits: dict[int, tuple[int, int]] = {}
        self._fresh_line: int | None = None  # A frame's id: the frame itself would keep its tensors alive.

    def start_at(self, boundary: FrameType | None, file: str | None, line: int | None) -> None:
        """tdebug, and not a line of the user's, is about to call the model from this frame."""
        self.boundary, self.origin = boundary, (file, line)

    def push(self, active: ActiveCall, sealed: bool = False) -> None:
        self.stack.append(active)
        if sealed:
            self.capture = OFF

    def watch(self, snapshot: Snapshot | None, breakpoint_modules: set[int]) -> None:
        self.capture, self.snapshot, self.breakpoint_modules = WATCH, snapshot, breakpoint_modules

    def skim(self, hook_frame: FrameType, began: float) -> None:
        self.capture, self.skimmed, self.breakpoint_modules = SKIM, (hook_frame, began), set()

    def record(self) -> None:
        """Record from here on, with no unrecorded call open."""
        self.capture, self.snapshot, self.skimmed, self.unrecorded_depth = RECORD, None, None, 0

    def pop(self) -> ActiveCall:
        self.record()
        active = self.stack.pop()
        if active.remove_hook is not None:
            active.remove_hook()
        active.call.done = True
        return active

    def enter_op(self, runs_modules: bool) -> None:
        """`runs_modules` is for `backward`, in which checkpointing calls modules that are to be recorded."""
        self.in_op, self.capture = True, RECORD if runs_modules else OFF

    def leave_op(self) -> None:
        self.in_op, self.capture = False, RECORD

    def note_line(self, frame: FrameType | None) -> None:
        """Notice when a frame comes to a line afresh, for breakpoints on lines."""
        if frame is not None and not (self.stack and self.stack[-1].frame is frame):
            line, instruction = frame.f_lineno, frame.f_lasti
            before = self._line_visits.get(id(frame.f_code))
            if before is None or before[0] != line or before[1] >= instruction:
                self._fresh_line = id(frame)
            self._line_visits[id(frame.f_code)] = line, instruction

    def starts_line(self, frame: FrameType | None) -> bool:
        return self._fresh_line == id(frame)

    def line_started(self) -> None:
        self._fresh_line = None


class Threads(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


class LoopPhase(Enum):
    IDLE = auto()  # Ops outside modules are no part of the model, as in loading data.
    LOSS = auto()  # A root has returned, so ops outside modules may be part of a loss.
    BACKWARD = auto()
    OPTIMIZER = auto()
    GRAPH_PENDING = auto()  # An optimizer has stepped, yet ops may still add to an earlier root's graph, as in a GAN.


class TrainingLoop:
    """The phase and the count of steps. A step ends with its backward pass, and the next begins at the next call."""

    def __init__(self, step: int = 0, counts_steps: bool = False) -> None:
        self.phase = LoopPhase.IDLE
        self.step = step
        self.backward: BackwardTracer | None = None  # With BACKWARD.
        self.failed_node: int | None = None  # The node in which the latest backward pass raised.
        self.has_modules = False  # Until then, a script may be one of bare tensors.
        self.has_optimizer = False
        self.in_optimizer = False  # With a closure, the other phases happen inside the optimizer's step.
        self._counts_steps = counts_steps
        self._step_finished = self._ran_backward = False
        self.has_trained_root = False  # Whether a root has been called with gradients in this step.

    def call_began(self) -> bool:
        """A call or op begins outside any module. Returns whether a new step begins with it."""
        began, self._step_finished = self._step_finished, False
        self.step += began
        self.has_trained_root &= not began
        return began

    @property
    def step_finished(self) -> bool:
        return self._step_finished

    def root_began(self, has_gradients: bool) -> None:
        self.has_modules = True
        self.has_trained_root |= has_gradients

    def root_returned(self, may_feed_loss: bool) -> None:
        if may_feed_loss or self.phase is LoopPhase.LOSS:
            self.phase = LoopPhase.LOSS if may_feed_loss else LoopPhase.IDLE

    def rest(self) -> None:
        """The loss has been computed, or an exception has ended the step."""
        self.phase = LoopPhase.IDLE

    def backward_began(self, tracer: BackwardTracer) -> None:
        self.phase, self.backward = LoopPhase.BACKWARD, tracer

    def backward_ended(self) -> None:
        node = self.backward.node if self.backward else None
        self.phase, self.backward, self.failed_node = LoopPhase.IDLE, None, node.id if node else None
        self._step_finished, self._ran_backward = self._counts_steps, True

    def optimizer_began(self) -> None:
        self.phase, self.in_optimizer, self.has_optimizer = LoopPhase.OPTIMIZER, True, True

    def optimizer_ended(self, graph_pending: bool) -> None:
        self.in_optimizer = False
        counted = self._counts_steps and self.has_modules
        self._step_finished |= counted and not self._ran_backward  # Its gradients come from `autograd.grad` alone.
        self.phase = LoopPhase.GRAPH_PENDING if counted and self._ran_backward and graph_pending else LoopPhase.IDLE
