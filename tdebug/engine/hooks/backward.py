"""Wraps every `backward()` of the program."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from tdebug.engine.capture.backward import BackwardTracer
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.engine.state import RECORD
from tdebug.recording.log import Pass
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import user_frame


class BackwardHook:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.seeds_are_guessed = False

    def run(self, original: Callable[..., Any], outputs: Any, seeds: Any, *rest: Any, **options: Any) -> Any:
        engine = self._engine
        state = engine.threads.state
        # `autograd.grad`, and a backward inside a forward, are ops of the model. A nested one is part of its outer one.
        part_of_another = state.capture is not RECORD or state.stack or state.unrecorded_depth or engine.loop.backward
        if part_of_another or engine.extra_run or not options.get("accumulate_grad") or devices.is_capturing():
            return original(outputs, seeds, *rest, **options)
        frame, tracer = user_frame(internals.current_frame(1), state.boundary), None
        with engine.guarded():
            engine.begin_unseen_step(outputs, frame)
            tracer = self._begin(outputs, seeds, frame)
        if tracer is None:
            return original(outputs, seeds, *rest, **options)
        try:
            with engine.following(tracer):  # The lock is not held: a device's thread will need it.
                result = original(outputs, seeds, *rest, **options)
                with engine.guarded():
                    tracer.finish(engine.judge)
        except Exception as error:
            node = engine.recording.nodes.get(engine.loop.failed_node or 0)
            engine.raised(error, node.call if node else None, node.id if node else None)
            raise
        if engine.settings.script:
            with engine.guarded():
                engine.notify(frame, Observer.backward_ended, tracer.backward_pass)
                if engine.controller.interrupted and not engine.loop.has_modules:
                    engine.pause(StopPoint("interrupt", engine.last_event(), frame=frame))
                if engine.controller.stepping:  # The move may have been given on a device's thread.
                    engine.lines.update()
        return result

    def _begin(self, outputs: Any, seeds: Any, frame: FrameType | None) -> BackwardTracer:
        engine, recorder, controller = self._engine, self._engine.recorder, self._engine.controller
        backward_pass = Pass(id=len(recorder.recording.passes), label="loss", guessed=self.seeds_are_guessed)
        if frame is not None:
            backward_pass.file, backward_pass.line = frame.f_code.co_filename, frame.f_lineno
        backward_pass.step = engine.loop.step
        wants_loss = engine.settings.watch or controller.may_stop_in_backward
        recorder.graph.ignores_loss = recorder.tracker.watching and not wants_loss
        with internals.Quiet():
            for output, seed in zip(outputs, seeds):
                if isinstance(output, Tensor) and seed is not None and (value := recorder.operand(output)).edge:
                    backward_pass.seeds.append((value.edge, recorder.tracker.capture(seed, None)))
                    if backward_pass.loss is None and output.numel() == 1:
                        backward_pass.loss = value
        recorder.recording.passes.append(backward_pass)
        engine.loop.rest()
        engine.update_mode()
        engine.notify(frame, Observer.backward_began, backward_pass)
        if stop := controller.loss_known(recorder.recording, frame):
            engine.pause(stop)
        if controller.awaits_first_stop:
            engine.pause(StopPoint("step", engine.last_event(), frame=frame, message="about to call backward()"))
        inspected = not engine.settings.script or controller.stepping
        return BackwardTracer(
            engine.recorder, backward_pass, engine.recording.events, accumulates=True, inspected=inspected
        )
