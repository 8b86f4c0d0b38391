"""Debugging a whole program, as against one call of a model."""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NoReturn

from msgspec.structs import replace

from tdebug.agent.process.program import Program
from tdebug.agent.process.waiting import say
from tdebug.agent.session import Session
from tdebug.agent.target import RestartMethod, Target
from tdebug.agent.targets.hang import HangStop
from tdebug.agent.targets.run_file import RunFile
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Settings
from tdebug.engine.observer import Observer
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Event
from tdebug.tensors import internals
from tdebug.training.postmortem import post_mortem

CAUSE_SECONDS = 30  # A launcher ends every rank with the first, so the one that made a fault must end first.
CANNOT_RESTART = "this program was not started by tdebug alone, so tdebug cannot start it again"


class ScriptTarget(Target):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        assert program.launch.script is not None
        self._options, self.session = program.launch.script, Session(self)
        save = self._options.save
        self._file = RunFile(self.session, lambda: self._own_path(save)) if save else None
        HangStop(self.session)
        self._ending: Literal["uncaught", "caught"] | None = None  # How an exception is ending the program.
        if self._options.argv:
            self._exit: Callable[[int], NoReturn] = os._exit
            os._exit = self._before_exit
        os.register_at_fork(after_in_child=lambda: self.session.run.hooks.remove())

    def begin(self, main_thread: int | None = None) -> None:
        """`main_thread` is the one that trains, if not Python's own."""
        session, options = self.session, self._options
        settings = Settings(
            session.budget, record=options.record, watch=options.watch, script=True, step_limit=options.steps
        )
        settings.lines = options.lines
        run = session.start(settings, main_thread or threading.main_thread().ident)
        run.controller.start("continue", awaits_first_stop=options.pause)
        self._ending = None
        run.hooks.install()
        if self._file:
            self._file.begin()

    def returned(self, exit: SystemExit | None = None) -> None:
        """The script has run to its end, or to `exit`. A check that was still waiting for a device may yet stop it."""
        if exit is not None and exit.code not in (None, 0) and self._gave_up(exit.__context__):
            return
        engine = self.session.run.engine
        with engine.guarded():
            engine.notify(None, Observer.history_expires)
            engine.notify(None, Observer.script_ended)

    def failed(self, error: Exception, caught: bool = False) -> None:
        engine = self.session.run.engine
        stop = post_mortem(engine, error, list(self.session.run.loop.optimizers))
        assert engine.recording.failure is not None
        if not caught:
            print(engine.recording.failure.traceback, end="", file=sys.stderr)
        self._ending = "caught" if caught else "uncaught"
        engine.pause(stop)

    def _gave_up(self, handled: BaseException | None) -> bool:
        """The script is failing. If that is for an exception of the model's, which it caught, hold the post-mortem."""
        run, stop = self.session.run, None
        with run.engine.guarded():
            stop = run.exceptions.post_mortem(handled)
        if stop is not None:
            self._ending = "caught"
            run.engine.pause(stop)
        return stop is not None

    def _before_exit(self, status: int) -> NoReturn:
        """Stands for `os._exit`. A watchdog's thread, a forked worker and tdebug itself must get through."""
        run = self.session.run
        trains = os.getpid() == self.program.pid and threading.get_ident() == run.engine.main_thread
        if status and trains and Program.current is self.program and not (run.is_stopped or self._ending):
            self._gave_up(sys.exc_info()[1])
        self._exit(status)

    def exited(self, status: int) -> None:
        """Only Python's own shutdown is left. It waits while a client is attached, so that the recording stays open."""
        session, recording = self.session, self.session.recording
        session.run.hooks.remove()
        session.server.publish(step=session.run.engine.loop.step)
        if not (session.server.has_clients or self._file):
            return
        calls = [recording.calls[call] for call in recording.top_level]
        last = next((call for call in reversed(calls) if call.kind == "module"), calls[-1] if calls else None)
        event = Event(last.id, "done", "after") if last else None
        recording.events += [event] if event else []
        if session.run.fingerprints:
            with internals.Quiet():
                session.run.fingerprints.finish()
        session.run.engine.pause(StopPoint("exit", event, status=status))

    def will_pause(self, stop: StopPoint) -> bool:
        if self._file and (stop.reason == "exit" or self._ending):
            self._file.complete()
        if stop.reason == "fault" and self._options.save_on_fault:
            self._save(stop, self._own_path(self._options.save_on_fault))
            if self._ending != "caught":  # Or else it has a status of its own.
                self._end(stop)
            return False
        failure = self.session.recording.failure
        if self._ending and stop.reason == "fault" and failure and self.session.run.exceptions.has_stopped_at(failure):
            return False
        awaited = self.program.launch.group and not self._options.check  # By the script that started this rank.
        return stop.reason != "exit" or (self.session.server.has_clients and not awaited)

    def conclude(self) -> None:
        if self._file:
            self._file.cut_off()

    def nobody_came(self, stop: StopPoint) -> None:
        shown = self.session.server.status.stop
        if stop.finding:
            say(replace(stop.finding, rank=self.session.server.status.rank).one_line())
        if not (stop.is_fault or stop.reason == "end"):
            where = f" from {shown.file}:{shown.line}" if shown and shown.file else ""
            say(f"tdebug: nobody attached, so the run goes on{where}")
        elif not self._ending:  # After a post-mortem, the program ends in its own way.
            say("tdebug: nobody attached, so the run ends")
            if self._file:
                self._file.complete()
            self._end(stop)

    def _end(self, stop: StopPoint) -> NoReturn:
        if stop.finding and stop.finding.is_received:
            time.sleep(CAUSE_SECONDS)
        self.program.end(int(stop.is_fault))

    def _own_path(self, name: str) -> Path:
        rank = self.session.server.status.rank
        return Path(name) if rank is None else Path(name).with_suffix(f".rank{rank}.tdb")

    def _save(self, stop: StopPoint, path: Path) -> None:
        finding = stop.finding
        try:
            outcome = self.session.answer(requests.Save(os.fspath(path)))
        except Refusal as refusal:
            outcome = f"could not save the recording: {refusal}"
        where = f"step {finding.step}, {finding.file}:{finding.line}: {finding.message}" if finding else "a fault"
        print(f"tdebug: {where}\ntdebug: {outcome}", file=sys.stderr)

    def restart_method(self) -> RestartMethod:
        if self.program.launch.group:
            raise Refusal("only the script can start its ranks again: quit, and run it again")
        if self.session.server.status.rank is not None or not self._options.argv:
            raise Refusal(CANNOT_RESTART)
        return RestartMethod.NEW_PROCESS if self.session.run.present.reason == "exit" else super().restart_method()
