"""The owner of a run's state. Hooks tell it what the program does; it records, tells the observers, and stops."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType, MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tdebug.engine.capture.backward import BackwardTracer, Gradients
from tdebug.engine.capture.graph import TracedNode
from tdebug.engine.capture.module_tree import ModuleRegistry, ModuleTree
from tdebug.engine.capture.recorder import Recorder
from tdebug.engine.capture.snapshot import Snapshots
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.engine.control.controller import Controller, StopPoint
from tdebug.engine.observer import Observer
from tdebug.engine.skimming import Skimming
from tdebug.engine.state import RECORD, SUSPENDED, ActiveCall, LoopPhase, Threads, ThreadState, TrainingLoop, Visitor
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Event, Recording
from tdebug.tensors import devices, internals
from tdebug.tensors.generators import RngState

WATCHED_CALL_LIMIT = 4096
WATCHED_STEP_LIMIT = 4
_OF_ROOTS = (Observer.root_began, Observer.root_returned, Observer.root_skimmed)


@dataclass
class Settings:
    budget: int
    record: bool = True  # Record inside every root call, not just those in which the program may stop.
    watch: bool = True
    script: bool = False  # A whole program, with steps and optimizers, as against one call of a model.
    lines: bool = False  # Follow the lines all the time, not just while the program may stop.
    eager: bool = False
    step_limit: int | None = None
    stop_at_exceptions: bool = False  # Where they are raised, so every root is recorded.


@dataclass(frozen=True)
class ExtraRun:
    """tdebug itself is calling the model, on this thread. Threads that the model starts must not wait for the lock."""

    thread: int
    visitor: Visitor | None
    recorded: bool  # Whether it goes into the recording. It never stops.


@dataclass
class Scene:
    """What stands in for the engine's own state while the user looks at an earlier step."""

    recorder: Recorder
    snapshots: Snapshots
    loop: TrainingLoop
    model: Callable[[], torch.nn.Module | None]


class Host:
    """What the engine needs of the debugger around it. This one never stops."""

    def pause(self, stop: StopPoint) -> None:
        """Returns when the program is to go on."""

    def module_entered(self, call: Call) -> None:
        pass

    def report_progress(self, activity: str) -> None:
        """Of slow work during a pause. Nothing means that it is over."""

    def report_internal_error(self, error: Exception) -> None:
        raise error


class LineHooks:
    """What the engine and the other hooks need of line tracing. This one traces nothing."""

    on = False

    def update(self) -> None:
        """Start or stop, as the settings, the move and the breakpoints now call for."""

    def paused(self, stop: StopPoint) -> AbstractContextManager[None]:
        """Fills in the stop's frames."""
        return nullcontext()

    def replaying(self) -> AbstractContextManager[None]:
        return nullcontext()

    def call_began(self, call: Call, frame: FrameType | None) -> None:
        pass

    def starts_line(self, frame: FrameType | None, by_count: bool, has_run: bool) -> bool:
        """Whether this op is where a breakpoint on its line stops. `by_count` is the answer from the ops alone."""
        return by_count


class Engine:
    def __init__(self, settings: Settings, controller: Controller, host: Host, main_thread: int | None = None) -> None:
        self.settings, self.controller, self.host = settings, controller, host
        self.observers: list[Observer] = []
        self._methods: dict[object, list[Any]] = {}
        self.on_exception: Callable[[Exception, int | None, int | None], None] = lambda error, call, node: None
        self.lock = threading.RLock()  # Held in every hook, so one thread's pause holds the others.
        self.threads = Threads()
        self.main_thread = main_thread or threading.get_ident()  # The one that trains.
        self.main_stack = self.threads.state.stack
        self.loop = TrainingLoop(counts_steps=settings.script)
        self.extra_run: ExtraRun | None = None
        self.mode: TorchFunctionMode | None = None  # Set while the hooks are installed.
        self.lines, self.skimming = LineHooks(), Skimming()
        self.modules = ModuleRegistry(self._forget_tree)
        self.model: Callable[[], torch.nn.Module | None] = lambda: None  # The latest root that has parameters.
        self.returning: ActiveCall | None = None  # During `root_returned`: that call, with the program's objects.
        self.last_update = 0  # The calls before this one ran before the optimizer's latest step.
        self.in_past = False  # Whether a Scene is showing.
        self._set_aside = 0  # The part of the budget that is not for the recording.
        self._paused_seconds = 0.0
        self._since = internals.next_sequence_number()
        self._notify_start: Callable[[Any], None] | None = None
        self._start_recording(0, watching=not settings.record)

    @property
    def recording(self) -> Recording:
        return self.recorder.recording

    @property
    def replaying(self) -> bool:
        return self.extra_run is not None and self.extra_run.recorded

    def clock(self) -> float:
        """In seconds, leaving out the pauses that are over."""
        return time.perf_counter() - self._paused_seconds

    def last_event(self) -> Event | None:
        return self.recording.events[-1] if self.recording.events else None

    # Recordings

    def _start_recording(self, first_call: int, watching: bool) -> None:
        recording = Recording(self.settings.budget - self._set_aside, first_call)
        self.recorder = Recorder(recording, self._hook_node, self.loop.step, self._since, watching)
        self.snapshots = Snapshots()

    def show_recording(self, recording: Recording, step: int) -> None:
        """Stand in a saved recording."""
        self.loop = TrainingLoop(step)
        self.recorder = Recorder(recording, self._hook_node, step, self._since, watching=False)

    def return_to(self, recorder: Recorder, snapshots: Snapshots) -> None:
        """Go back to the recording of an earlier step, in which a fault turns out to have begun."""
        self.recorder, self.snapshots = recorder, snapshots

    def set_aside(self, nbytes: int) -> None:
        self._set_aside = min(nbytes, self.settings.budget)
        self.recording.store.resize(self.settings.budget - self._set_aside)

    def new_scene(self, step: int) -> Scene:
        recording = Recording(self.settings.budget - self._set_aside, self.recording.next_call)
        recorder = Recorder(recording, self._hook_node, step, internals.next_sequence_number(), watching=False)
        return Scene(recorder, Snapshots(), TrainingLoop(step), self.model)

    @contextmanager
    def showing(self, scene: Scene) -> Iterator[None]:
        """Only on the paused thread, which need not be the one that trains."""
        past = vars(scene) | {"last_update": 0, "in_past": True, "main_thread": threading.get_ident()}
        present = {name: getattr(self, name) for name in past}
        vars(self).update(past)
        try:
            yield
        finally:
            scene.model = self.model
            vars(self).update(present)

    def begin_top_level(self, frame: FrameType | None) -> None:
        """A call or op is about to begin outside any module: perhaps a step too, or a fresh recording."""
        keep = self.settings.record or self.controller.stepping or self.replaying
        crowded = self.recorder.tracker.watching and len(self.recording.calls) > WATCHED_CALL_LIMIT
        if self.loop.step_finished or crowded:
            self.notify(frame, Observer.history_expires)
            if self.loop.step_finished and self.loop.step + 1 == self.settings.step_limit:
                self.pause(StopPoint("end", self.last_event(), frame=frame, message="--steps ends the run here"))
            if self.loop.step_finished:
                self.tell(Observer.step_ended)
            keep = keep or self.controller.stepping
        old, new_step = self.recorder, self.loop.call_began()
        young = self.loop.step - old.first_step < WATCHED_STEP_LIMIT
        if not keep and (crowded or (new_step and not (young and self.snapshots.awaits_backward(old.recording)))):
            old.graph.release()
            self._start_recording(old.recording.next_call, watching=True)
        elif new_step:
            old.next_step(self.loop.step)
        if new_step and not self.loop.has_optimizer:  # The script may update its weights by hand.
            self.last_update = self.recording.next_call
        if new_step:
            self.tell(Observer.step_began)

    def begin_unseen_step(self, losses: Iterable[Any], frame: FrameType | None) -> None:
        """Before backward. A compiled function may have hidden all of a step's calls, but its graph is new."""
        if self.loop.step_finished and not self.loop.has_trained_root:
            with internals.unobserved():
                nodes = [loss.grad_fn for loss in losses if isinstance(loss, torch.Tensor) and loss.grad_fn]
            if nodes and all(internals.sequence_number(node) >= self._since for node in nodes):
                self.begin_top_level(frame)

    def begin_root(self, tree: ModuleTree) -> set[int] | None:
        """Choose how much of a root call to record: None for all of it, or else the modules that may yet stop it."""
        self.loop.root_began(torch.is_grad_enabled())
        recorder, settings = self.recorder, self.settings
        recorder.trees[id(tree)] = tree
        in_full = settings.record or settings.stop_at_exceptions or self.replaying
        watched = None if in_full else self.controller.plan(tree, self.loop.step)
        if tree.parameters:
            self.model = tree.root
            recorder.tracker.watching = watched is not None
            if settings.script and not self.replaying:
                recorder.graph.functions.clear()
        # What cannot be called again must be traced as it goes. A loss module is cheap to trace.
        return None if settings.watch and (tree.collective or not tree.parameters) else watched

    def end_root(self, active: ActiveCall) -> None:
        call = active.call
        if threading.get_ident() == self.main_thread and not self.replaying:
            wanted = self.settings.watch and any(value.edge for value in call.outputs())
            self.loop.root_returned(wanted or not self.recorder.tracker.watching)
        self.update_mode()
        event = Event(call.id, "forward", "after")
        self.returning = active
        try:
            findings = self.findings_of(Observer.root_returned, call)
        finally:
            self.returning = None
        if not findings:
            if active.may_be_skimmed and self.may_skim():
                self.skimming.consider(active, self.snapshots.of(call), self.controller.breakpoints)
            self.emit(event, call, active)
            return
        self.recording.events.append(event)
        for finding in findings:
            self.pause(StopPoint("fault", event, active, finding=finding))

    def may_skim(self) -> bool:
        settings = self.settings
        if self.controller.interrupted or settings.record or settings.stop_at_exceptions or self.lines.on:
            return False
        idle = self.loop.phase is LoopPhase.IDLE and self.extra_run is None and not torch.is_grad_enabled()
        return idle and threading.get_ident() == self.main_thread

    def weights_changed(self) -> None:
        self.recorder.tracker.forget_parameters()
        self.last_update = self.recording.next_call

    def record_in_full(self) -> None:
        """The user is looking, so copies are no longer limited to the cheap ones."""
        self.recorder.tracker.watching = False

    def _forget_tree(self, tree: ModuleTree) -> None:
        self.skimming.stop()  # Another module may take its id.
        self.recorder.forget_tree(tree)
        self.snapshots.forget(tree)

    def release(self) -> None:
        """Let go of the recording and of every object of the program's."""
        # The graph's hooks hold this engine, and Python cannot collect a cycle that runs through C++.
        self.recorder.graph.release()
        self.main_stack.clear()
        for observer in self.observers:
            observer.released()
        self.observers.clear()
        self._methods.clear()
        self._notify_start, self.lines = None, LineHooks()
        self.threads, self.loop = Threads(), TrainingLoop(self.loop.step)
        self.modules = ModuleRegistry(self._forget_tree)
        self._start_recording(0, watching=True)

    # Ops

    def update_mode(self) -> None:
        """Have the function mode on exactly when this thread's ops are wanted."""
        state = self.threads.state
        if self.mode is None or state.in_op or state.capture is SUSPENDED:
            return
        if state.stack:
            wanted = state.stack[-1].traces_ops
        else:
            wanted = threading.get_ident() == self.main_thread and self.traces_top_level()
        if wanted != internals.has_mode(self.mode):
            internals.place_mode(self.mode, wanted)

    @contextmanager
    def tracing_loss(self) -> Iterator[None]:
        """Record the ops in this block, whatever the root returned."""
        self.loop.root_returned(may_feed_loss=True)
        self.update_mode()
        try:
            yield
        finally:
            self.loop.rest()
            self.update_mode()

    def trace_until_next_root(self) -> None:
        """Record what the script does with the result of a root that has just returned, though it has no graph."""
        if threading.get_ident() == self.main_thread:
            self.loop.root_returned(may_feed_loss=True)
            self.update_mode()

    def traces_top_level(self) -> bool:
        if self.loop.phase in (LoopPhase.LOSS, LoopPhase.GRAPH_PENDING):
            return True
        may_be_bare = self.settings.script and not self.loop.has_modules and not self.replaying
        return may_be_bare and (self.settings.watch or self.controller.stepping)

    # Backward

    @contextmanager
    def following(self, tracer: BackwardTracer) -> Iterator[None]:
        """Send the node hooks of the backward pass that runs in this block to `tracer`."""
        self.loop.backward_began(tracer)
        self.update_mode()
        try:
            yield
        except BaseException:
            with self.guarded():
                tracer.fail()
            raise
        finally:
            tracer.started = None
            self.loop.backward_ended()
            if self.extra_run is None:
                self._since = internals.next_sequence_number()

    def _hook_node(self, function: Any, node: TracedNode) -> tuple[Any, ...]:
        """A pre-hook is costly, so torch's own nodes get one only when the program may stop at them."""
        after = function.register_hook(MethodType(self._after_node, node))
        if not internals.is_builtin_node(function):
            return after, self._announce(function, node)
        self._notify_start = self._notify_start or internals.start_notifier(self._node_starts)
        self._notify_start(function)
        return (after,)

    def _announce(self, function: Any, node: TracedNode) -> Any:
        node.announced = True
        return function.register_prehook(MethodType(self._before_node, node))

    def announce(self, function: Any) -> None:
        """Give one of torch's nodes its pre-hook. That runs after every tensor hook, even one that is running now."""
        if (node := self.recorder.graph.known(function)) and not node.announced:
            self._announce(function, node)

    def _node_starts(self, gradient: torch.Tensor | None) -> None:
        tracer = self.loop.backward
        if tracer is not None:
            tracer.started = internals.running_node(), gradient
            if self.controller.may_stop_in_backward:
                with self.guarded():
                    self.announce(internals.running_node())

    def _before_node(self, node: TracedNode, gradients: Gradients) -> Gradients | None:
        tracer = self.loop.backward
        if tracer is None or tracer.recording.nodes.get(node.id) is not node:
            return None
        try:
            with self.lock:
                return tracer.before(node, gradients, self.judge)
        except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
            self.report(error)
            return None

    def _after_node(self, node: TracedNode, sent: Gradients, arrived: Gradients) -> Gradients | None:
        tracer = self.loop.backward
        if tracer is None:
            return None
        tracer.started = None
        if tracer.recording.nodes.get(node.id) is not node:
            return None
        try:
            with self.lock:
                return tracer.after(node, sent, arrived, self.judge if self.controller.may_stop_in_backward else None)
        except Exception as error:  # noqa: BLE001 - as above.
            self.report(error)
            return None

    # Stopping

    def emit(self, event: Event, call: Call, active: ActiveCall | None = None) -> None:
        if self.extra_run is None:
            self.recorder.recording.events.append(event)
            if self.controller.may_stop:
                self.judge(event, call, active)
        elif self.in_past:
            self.recorder.recording.events.append(event)

    def judge(self, event: Event, call: Call, active: ActiveCall | None = None) -> None:
        """Stop at the latest event, if there is a reason to."""
        if self.extra_run is None and self.controller.may_stop and (stop := self.controller.judge(event, call, active)):
            self.pause(stop)

    def _listeners(self, event: Callable[..., object]) -> list[Any]:
        """The methods that override this one of `Observer`. Most observers care for few events."""
        key = event, len(self.observers)  # Observers are only ever added.
        if key not in self._methods:
            methods = (getattr(observer, event.__name__) for observer in self.observers)
            self._methods[key] = [method for method in methods if method.__func__ is not event]
        return self._methods[key]

    def findings_of(self, event: Callable[..., Iterable[Finding] | None], *details: Any) -> list[Finding]:
        """Tell each observer of an event, which is a method of `Observer`."""
        if event not in _OF_ROOTS:
            self.skimming.stop()
        if self.extra_run is not None or not (listeners := self._listeners(event)):
            return []
        with internals.Quiet():
            return [finding for listener in listeners for finding in listener(*details) or ()]

    def tell(self, event: Callable[..., None], *details: Any) -> None:
        """For an event at which the program cannot stop."""
        self.findings_of(event, *details)

    def notify(self, frame: FrameType | None, event: Callable[..., Iterable[Finding]], *details: Any) -> None:
        """Tell each observer, and stop for each finding."""
        for finding in self.findings_of(event, *details):
            self.pause(StopPoint("fault", self.last_event(), finding=finding, frame=frame))

    def raised(self, error: BaseException | None, call: int | None, node: int | None = None) -> None:
        """An exception is leaving a call or a backward pass. The program may yet catch it."""
        self.skimming.stop()
        if self.extra_run is None and isinstance(error, Exception):
            with self.guarded():
                self.on_exception(error, call, node)

    def pause(self, stop: StopPoint) -> None:
        stop.stack, stop.autocast = list(self.threads.state.stack), devices.autocast_state()
        self.skimming.stop()
        with self.lock, self.lines.paused(stop), self._swapped(ThreadState(SUSPENDED), self.loop, None):
            self.controller.stopped()
            start = self.clock()
            self.host.pause(stop)
            self._paused_seconds += self.clock() - start
        if self.controller.stepping:
            self.record_in_full()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """For a hook's own work."""
        try:
            with self.lock:
                yield
        except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
            self.report(error)

    def report(self, error: Exception) -> None:
        """A hook has raised. If a device has failed, that is no fault of ours, and the program's next op says so."""
        if not (isinstance(error, RuntimeError) and devices.any_failed()):
            self.host.report_internal_error(error)

    # Extra runs

    @contextmanager
    def _swapped(self, state: ThreadState, loop: TrainingLoop, extra_run: ExtraRun | None) -> Iterator[None]:
        threads, before = self.threads, (self.threads.state, self.loop, self.extra_run)
        threads.state, self.loop, self.extra_run = state, loop, extra_run
        try:
            yield
        finally:
            threads.state, self.loop, self.extra_run = before

    @contextmanager
    def isolated(self, recorded: bool = False, guard: ModuleStateGuard | None = None) -> Iterator[None]:
        """For every extra run. It starts from none of the program's thread-locals, and moves no random generator.

        Gradients are off. `guard` is shown each module that is called, and puts them back afterwards.
        """
        visitor = guard.visit if guard else None
        state = ThreadState(RECORD if recorded else SUSPENDED, visitor)
        extra_run = ExtraRun(threading.get_ident(), visitor, recorded)
        with internals.Quiet(), internals.default_autograd(), internals.uncompiled():
            rng = RngState()
            try:
                lines = self.lines.replaying() if recorded else nullcontext()
                with self._swapped(state, TrainingLoop(self.loop.step), extra_run), lines:
                    yield
            finally:
                if guard is not None:
                    guard.restore()
                rng.restore()


internals.never_compile(Engine._node_starts, Engine._before_node, Engine._after_node)
