"""One debug session: it starts runs, publishes their stops, and serves requests while the program is paused."""

import sys
import threading
import weakref
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from msgspec.structs import replace

from tdebug.agent import handlers
from tdebug.agent.evaluate.scope import Scope
from tdebug.agent.handlers.context import ClientView, Context, Outcome, RestartRun, ResumeRun, ShowStop
from tdebug.agent.process.program import Unwind, flush_output
from tdebug.agent.process.server import Client, Job, describe_fault
from tdebug.agent.process.stacks import read_stacks
from tdebug.agent.process.waiting import Wait
from tdebug.agent.run import Run
from tdebug.agent.target import RestartMethod, Target
from tdebug.agent.views.stop import describe_model, describe_stop, labels_mismatch
from tdebug.engine.control.controller import Controller, StopPoint
from tdebug.engine.engine import Engine, Host, Settings
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.stacks import Stacks
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.tensors import devices
from tdebug.tensors.internals import Quiet
from tdebug.training.ranks import waits

EAGER = "--eager runs compiled regions uncompiled, so results may differ from a plain run"
INTERNAL_ERROR_LIMIT = 20
_OF_THE_PRESENT = requests.Rewind, requests.DropUpdate, requests.Restart  # Even if the user has rewound.


def _place_of(stop: StopPoint) -> Hashable:
    line = (stop.frame.f_code.co_filename, stop.frame.f_lineno) if stop.frame else None
    return stop.reason, stop.breakpoint or line


class Session(Host):
    current: "Session | None" = None

    def __init__(self, target: Target) -> None:
        self.target, self.program = target, target.program
        self.server, self.launch = self.program.server, self.program.launch
        memory = self.launch.memory
        self.budget = min(2 << 30, devices.free_host_memory() // 4) if memory is None else memory
        self.notes = [EAGER] if self.launch.eager else []
        self.controller = Controller(lambda *place: self.scope.holds(*place))
        for breakpoint in self.launch.breakpoints:
            self.controller.add(breakpoint)
        self.run = Run(self.launch, Settings(self.budget), self.controller, self)
        self.scope = Scope(self.run, {}, list(self.launch.displays))
        self.leaving = False
        self._views: weakref.WeakKeyDictionary[Client, ClientView] = weakref.WeakKeyDictionary()
        self._latest = ""  # The title of the latest module call.
        self._internal_errors: set[str] = set()
        self._serving = threading.RLock()  # Held for each request, which may put a past step in the present's place.
        self.server.answer_urgent_with(self._answer_urgent)
        self.server.on_tick.append(self._publish_progress)
        self.server.publish(notes=self.notes, breakpoints=self.controller.breakpoints)
        Session.current = self
        if self.launch.eager:
            torch.compiler.set_stance("force_eager")

    @property
    def recording(self) -> Recording:
        return self.run.recording

    def start(self, settings: Settings, main_thread: int | None = None) -> Run:
        """Begin another run, with no hooks installed yet. Breakpoints, variables and displays carry over."""
        self.run.release()
        self.controller.start("continue")
        settings.eager = self.launch.eager
        self.run = Run(self.launch, settings, self.controller, self, main_thread)
        self.scope = Scope(self.run, self.scope.variables, self.scope.displayed)
        self._views.clear()
        self.run.findings.on_change = self._publish_findings
        if self.server.status.findings:
            self._publish_findings(None)
        return self.run

    def stay_at(self, stop: StopPoint) -> NoReturn:
        """The run is over, and only Unwind ends the questions about it."""
        while True:
            self.run.engine.pause(stop)

    def leave(self) -> None:
        """From any thread: abandon the run at its next hook, without ending the process."""
        self.leaving = True
        self.controller.interrupt()
        self.server.wake()

    def close(self) -> None:
        """Let go of every tensor of the program's."""
        self.start(Settings(0))
        self.scope.variables.clear()
        Session.current = None

    # The engine's host

    def pause(self, stop: StopPoint) -> None:
        """Serve requests on the program's own thread until one of them resumes it."""
        run = self.run
        run.stop_at(stop)
        run.catch_up(stop.finding)
        wait = Wait(self.program, _place_of(stop))
        if self.target.will_pause(stop) and not (run.engine.settings.script and wait.is_futile and not stop.is_fault):
            self._show(stop)
            self.target.paused()
            self._serve(wait)
        run.resume()
        self.target.resumed()

    def module_entered(self, call: Call) -> None:
        self._latest = call.title
        self.program.note_position(f"in or after the call of {self._latest}, at {call.file}:{call.line}")

    def report_progress(self, activity: str) -> None:
        self.server.publish(activity=activity)

    def report_internal_error(self, error: Exception) -> None:
        message = f"tdebug failed in one of its own hooks, and the program goes on: {describe_fault(error)}"
        if message not in self._internal_errors and len(self._internal_errors) < INTERNAL_ERROR_LIMIT:
            self._internal_errors.add(message)
            print(message + "\n", end="", file=sys.stderr, flush=True)

    # Publishing

    def refuse(self, refusal: Refusal) -> None:
        """Wait for a restart, perhaps with answers to the question."""
        flush_output()
        serial, options = self.server.status.serial + 1, self.launch.options
        self.server.publish(
            state="refused", serial=serial, activity=str(refusal), question=refusal.question, options=options
        )
        self._serve(Wait(self.program, None))

    def _show(self, place: StopPoint) -> None:
        run, status = self.run, self.server.status
        run.stand_at(place)
        for view in self._views.values():
            view.selected = None
        with Quiet(), run.surroundings():
            stop, model = describe_stop(run, place, status.rank), describe_model(run) or status.model
            stop.displays = self.scope.displays()
            stop.message = stop.message or labels_mismatch(run, place)
        flush_output()
        self.server.publish(
            state="paused",
            serial=status.serial + 1,
            revision=status.revision + 1,
            stop=stop,
            model=model,
            breakpoints=self.controller.breakpoints,
            activity="",
            options=self.launch.options,
            **self._progress(),
        )

    def _publish_findings(self, new: Finding | None) -> None:
        self.server.publish(findings=self.run.findings.all())
        if new and not (self.program.supervised and self.server.has_clients):
            print(replace(new, rank=self.server.status.rank).one_line(), file=sys.stderr, flush=True)

    def _progress(self) -> dict[str, Any]:
        curve = self.run.timeline.curve
        return {
            "step": self.run.engine.loop.step,
            "losses": curve("loss").points(),
            "gradient_norms": curve("gradnorm").points(),
        }

    def _publish_progress(self) -> None:
        status, loop = self.server.status, self.run.engine.loop
        if status.state == "running" and self._latest and self.server.has_clients:
            activity = "running backward" if loop.backward else f"running {self._latest}"
            activity = "pausing at the next module" if self.controller.interrupted else activity
            if (activity, loop.step) != (status.activity, status.step):
                self.server.publish(activity=activity, **self._progress())

    # Serving

    def _serve(self, wait: Wait) -> None:
        """Returns when the program is to run. After a script's exit, that is once nobody is attached."""
        while not (self.run.present.reason == "exit" and (self.leaving or not self.server.has_clients)):
            if self.leaving:
                raise Unwind
            if (seconds := wait.seconds_left()) == 0:
                return self._give_up()
            job = self.server.next_job(seconds)
            with self._serving:
                outcome = self._do(job) if job else None
                if isinstance(outcome, ShowStop):
                    self._show(outcome.stop)
            if isinstance(outcome, ResumeRun):
                return
            if isinstance(outcome, RestartRun):
                self._restart(outcome.method)

    def _give_up(self) -> None:
        run = self.run
        run.leave_past()
        self.target.nobody_came(run.present)
        self.controller.move("continue", "", run.recording, run.present)
        self.server.publish(state="running", activity="running")

    def _do(self, job: Job) -> Outcome | None:
        """The new state is published before the reply goes, and acted on after."""
        outcomes: list[Outcome] = []

        def handle(request: Request[Any]) -> Any:
            result = self.answer(request, self._views.setdefault(job.client, ClientView()))
            if not isinstance(result, Outcome):
                return result
            outcomes.append(result)
            if isinstance(result, ResumeRun):
                self.server.publish(state="running", activity="running")
            elif isinstance(result, RestartRun):
                reconnect = result.method is RestartMethod.NEW_PROCESS
                self.server.publish(state="loading", activity="starting again", reconnect=reconnect)
            return None

        job.run(handle)
        return outcomes[0] if outcomes else None

    def _restart(self, method: RestartMethod) -> None:
        if method is RestartMethod.NEW_PROCESS:
            breakpoints, displays = self.controller.breakpoints, self.scope.displayed
            self.program.start_again(replace(self.launch, breakpoints=breakpoints, displays=displays))
        raise Unwind

    def answer(self, request: Request[Any], view: ClientView | None = None) -> Any:
        """On the paused thread."""
        if self.server.status.state == "refused" and not isinstance(request, requests.Restart):
            raise Refusal("no model is open")
        surroundings = nullcontext() if isinstance(request, _OF_THE_PRESENT) else self.run.surroundings()
        try:
            with Quiet(), devices.errors_as_refusals(), surroundings:
                return self._dispatch(request, view or ClientView())
        finally:
            flush_output()

    def _dispatch(self, request: Request[Any], view: ClientView) -> Any:
        run, revision = self.run, self.run.revision
        result = handlers.answer(request, Context(run, self.scope, view, self.target, self.server.status))
        if run.revision != revision:
            self.server.publish(revision=self.server.status.revision + 1, breakpoints=self.controller.breakpoints)
        return result

    def _answer_urgent(self, request: Request[Any]) -> Any:
        """On the client's thread, perhaps while the program runs."""
        if isinstance(request, requests.Conclude):
            self.scope.interruption.request()
            with self._serving:
                return self.target.conclude()
        if isinstance(request, requests.Quit):
            return self.leave() if self.run.present.reason == "exit" else self.target.quit()
        if isinstance(request, requests.ReadStacks):
            return Stacks(read_stacks(cut_at=Engine.pause.__code__), waits.current())
        if not isinstance(request, requests.Interrupt):
            return self._dispatch(request, ClientView())
        running = self.server.status.state == "running"
        # While running, only a breakpoint's condition is evaluated. It is ended if a second Ctrl-C finds it stuck.
        if not running or self.controller.interrupted:
            self.scope.interruption.request()
        if running:
            self.controller.interrupt()
        return None
