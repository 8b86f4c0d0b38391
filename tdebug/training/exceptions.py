"""Follows the exceptions that leave a module, an op or a backward pass, whether or not the program catches them."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Engine
from tdebug.engine.failure import Steps, describe_failure
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Failure, Pass
from tdebug.training.postmortem import examine
from tdebug.training.reducer import unreduced_parameters

_TEST_RUNNERS = ("_pytest.", "unittest.")


@dataclass
class _Raised:
    """Only text and numbers. The exception would keep its frames' tensors, which a retry may need the room of."""

    failure: Failure
    identity: int
    depth: int  # Of its traceback, which grows as it travels.
    in_test: bool  # A test may well expect it.
    stopped: bool = False

    def is_of(self, error: BaseException) -> bool:
        return (id(error), type(error).__name__, str(error)) == (self.identity, self.failure.type, self.failure.message)


class Exceptions(Observer):
    """Remembers the latest until the model works again, which shows that the program has dealt with it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: _Raised | None = None

    def raised(self, error: Exception, call: int | None, node: int | None) -> None:
        """It is told again at each call that the exception leaves."""
        engine, latest, steps = self._engine, self._latest, _steps(error)
        if latest and latest.is_of(error) and len(steps) > latest.depth:
            latest.depth = len(steps)
            return
        callers = list(traceback.walk_stack(steps[0][0]))[:0:-1]
        failure = describe_failure(error, callers + steps)
        failure.call, failure.node, failure.unreduced = call, node, unreduced_parameters(error)
        in_test = any(str(frame.f_globals.get("__name__")).startswith(_TEST_RUNNERS) for frame, _ in callers)
        self._latest = _Raised(failure, id(error), len(steps), in_test, engine.settings.stop_at_exceptions)
        if self._latest.stopped:
            try:
                engine.pause(examine(engine, failure, callers + steps))
            finally:
                engine.recording.failure = None

    def has_stopped_at(self, failure: Failure) -> bool:
        """Whether `catch exception` has shown it already."""
        seen = self._latest.failure if self._latest and self._latest.stopped else None
        return bool(seen and (seen.type, seen.message, seen.line) == (failure.type, failure.message, failure.line))

    def post_mortem(self, handled: BaseException | None) -> StopPoint | None:
        """The program is ending with a failure, perhaps while it handles an exception. None if ours is not why."""
        if (latest := self._latest) is None:
            return None
        reported = getattr(sys, "last_value", None)  # pytest leaves a failed test's there.
        error = next(filter(latest.is_of, _chain(handled or reported)), None)
        if error is None and (handled or latest.in_test):
            return None
        self._engine.threads.state.record()
        self._engine.loop.rest()
        return examine(self._engine, latest.failure, _steps(error) if error else [])

    def _dealt_with(self) -> Iterable[Finding]:
        self._latest = None
        return ()

    def root_returned(self, call: Call) -> Iterable[Finding]:
        return self._dealt_with()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        return self._dealt_with()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        return self._dealt_with()


def _steps(error: BaseException) -> Steps:
    return list(traceback.walk_tb(error.__traceback__))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
