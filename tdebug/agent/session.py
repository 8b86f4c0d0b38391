"""One debug session: the engine, the place where the user stands, and the loop that serves a paused program."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from tdebug.agent import answers
from tdebug.agent.calltree import CallTree
from tdebug.agent.describe import Handles
from tdebug.agent.program import Program, Unwind, flush_output
from tdebug.agent.scope import Scope
from tdebug.agent.server import describe_fault
from tdebug.agent.stops import describe_model, stop_of
from tdebug.agent.watch import Watch
from tdebug.compare import Difference
from tdebug.diagnosis import diagnose
from tdebug.engine.again import Rerun
from tdebug.engine.control import Controller, Hit
from tdebug.engine.core import Settings
from tdebug.engine.engine import Engine
from tdebug.engine.stepping import Goal
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.tensors.internals import Quiet

EAGER = "--eager runs compiled regions uncompiled, so results may differ from a plain run"


def default_budget() -> int:
    try:
        with open("/proc/meminfo") as lines:
            free = next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
    except (OSError, StopIteration):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return min(2 << 30, free // 4)


class Session:
    def __init__(self, program: Program) -> None:
        self.program, self.server, self.launch = program, program.server, program.launch
        self.budget = default_budget() if self.launch.memory is None else self.launch.memory
        self.scope = Scope(self)
        self.controller = Controller(self.pause, self.scope.holds)
        self.watcher = Watch(self)
        self.engine = Engine(Settings(self.budget), self.controller, self.trouble)
        self.handles = Handles()
        self.tree = CallTree(self.recording)
        self.live = self.here = Hit("step", None)  # Where the program is, and where the user is in the recording.
        self.focus: int | None = None  # The call that `up`, `down` or `select` chose.
        self.cache: dict[Any, Any] = {}  # Emptied whenever the recording may have changed.
        self.afterwards: Callable[[], bool] | None = None  # Runs once the reply has gone; True resumes the program.
        self.before_pause: Callable[[], None] = self._call_for_help
        self.after_pause: Callable[[], None] = lambda: None
        self.quit: Callable[[], None] = lambda: program.end(1)
        self.diff: Difference | None = None
        self._latest: Call | None = None
        self.leaving = False
        self._troubles: set[str] = set()
        program.session = self
        self.server.urgent = self._urgent
        self.server.on_tick.append(self._tick)
        if self.launch.eager:
            torch.compiler.set_stance("force_eager")
            self.server.publish(notes=[EAGER])

    def start(self, settings: Settings) -> None:
        """Begin a run with a new engine. Breakpoints and displays carry over."""
        self.engine.release()
        settings.eager = self.launch.eager
        self.engine = Engine(settings, self.controller, self.trouble)
        self.engine.watcher, self.engine.on_call = self.watcher, self._on_call
        self.controller.goal, self.controller.index = Goal("continue" if settings.script else "step"), None
        self.live = self.here = Hit("step", None)
        self.tree = CallTree(self.recording)
        self.scope.reset()
        self.watcher.reset()
        self._forget_views()

    @property
    def recording(self) -> Recording:
        return self.engine.recording

    def call(self, at: int | None) -> Call | None:
        """The call that a request is about."""
        chosen = at if at is not None else self.focus
        if chosen is not None and chosen not in self.recording.calls:
            raise Refusal(f"call {chosen} is not in the recording")
        return self.recording.get(chosen if chosen is not None else self.here.event.call if self.here.event else None)

    def findings(self) -> list[Finding]:
        if "findings" not in self.cache:
            found = self.recording.findings
            if found is None:
                reruns = [Rerun(self.engine, snapshot) for snapshot in self.engine.recorder.snapshots]
                found = diagnose(self.recording, reruns, self.launch.export, self.launch.ignore).findings
            fault = self.live.finding
            if fault and not any(
                (fault.kind, fault.call) == (other.kind, other.call)
                for each in found
                for other in [each, *each.consequences]
            ):
                found = [fault, *found]
            self.cache["findings"] = found
        findings: list[Finding] = self.cache["findings"]
        return findings

    def pause(self, hit: Hit) -> None:
        """Serve requests on the program's own thread until one of them resumes it."""
        script = self.launch.script
        if hit.reason == "fault" and script and script.save_on_fault:
            self.live = self.here = hit
            answers.save_and_exit(self, script.save_on_fault)
        self.live = hit
        self.show(hit)
        self.before_pause()
        self._serve()
        self.live = self.here = Hit("step", None)  # Its frames would keep the program's tensors alive.
        self._forget_views()
        self.after_pause()

    def refuse(self, refusal: Refusal) -> None:
        """Wait for a restart, perhaps with answers to the question."""
        serial = self.server.status.serial + 1
        flush_output()
        self.server.publish(
            state="refused",
            serial=serial,
            activity=str(refusal),
            question=refusal.question,
            options=self.launch.options,
        )
        self._serve()

    def show(self, hit: Hit) -> None:
        self.here, self.focus = hit, None
        self._forget_views()
        with Quiet():
            stop, model = stop_of(self, hit), describe_model(self)
        flush_output()
        status = self.server.status
        self.server.publish(
            state="paused", serial=status.serial + 1, revision=status.revision + 1, stop=stop, step=self.engine.step,
            model=model, breakpoints=self.controller.breakpoints, activity="",
            options=self.launch.options, **self.watcher.curves(),
        )  # fmt: skip

    def changed(self) -> None:
        """Tell every screen that what it shows is out of date."""
        self.cache = {key: kept for key, kept in self.cache.items() if key == "findings"}
        self.server.publish(revision=self.server.status.revision + 1, breakpoints=self.controller.breakpoints)

    def _forget_views(self) -> None:
        self.cache = {}
        self.handles.clear()

    def _serve(self) -> None:
        while True:
            if self.leaving:
                raise Unwind
            if job := self.server.next_job():
                job.run(self.serve)
            afterwards, self.afterwards = self.afterwards, None
            if afterwards is not None and afterwards():
                return

    def serve(self, request: Request[Any]) -> Any:
        if self.server.status.state == "refused" and not isinstance(request, requests.Restart):
            raise Refusal("no model is open")
        if self.tree.recording is not self.recording:
            self.tree = CallTree(self.recording)
        try:
            with Quiet():
                return answers.answer(request, self)
        finally:
            flush_output()

    def _urgent(self, request: Request[Any]) -> Any:
        if isinstance(request, requests.Quit):
            return self.quit()
        if isinstance(request, requests.Interrupt):
            running = self.server.status.state == "running"
            # While running, only a breakpoint's condition is evaluated. It is ended if a second Ctrl-C finds it stuck.
            if not running or self.controller.interrupted:
                self.scope.interruption.request()
            self.controller.interrupted |= running
            return None
        return answers.answer(request, self)

    def leave(self) -> None:
        """From any thread: abandon the run at its next hook, without ending the process."""
        self.leaving = self.controller.interrupted = True
        self.server.wake()

    def forget(self) -> None:
        """Let go of every tensor of the program's."""
        self.start(Settings(0))
        self.scope.variables.clear()
        self._latest = None

    def unwind(self) -> bool:
        raise Unwind

    def _call_for_help(self) -> None:
        stop = self.server.status.stop
        if not self.program.supervised and self.server.alone_since is not None and stop is not None:
            why = stop.finding.message if stop.finding else f"paused in step {stop.step} at {stop.file}:{stop.line}"
            print(
                f"tdebug: {why}\ntdebug: waiting for: tdebug attach {self.program.place.id}",
                file=sys.stderr,
                flush=True,
            )

    def _on_call(self, call: Call) -> None:
        self._latest = call
        self.program.note_position(f"in or after the call of {call.title}, at {call.file}:{call.line}")

    def _tick(self) -> None:
        status, call = self.server.status, self._latest
        if status.state == "running" and call is not None and self.server.alone_since is None:
            activity = "running backward" if self.engine.walk else f"running {call.title}"
            activity = "pausing at the next module" if self.controller.interrupted else activity
            if (activity, self.engine.step) != (status.activity, status.step):
                self.server.publish(activity=activity, step=self.engine.step, **self.watcher.curves())

    def trouble(self, error: Exception) -> None:
        message = f"tdebug failed in one of its own hooks, and the program goes on: {describe_fault(error)}"
        if message not in self._troubles and len(self._troubles) < 20:
            self._troubles.add(message)
            print(message + "\n", end="", file=sys.stderr, flush=True)
