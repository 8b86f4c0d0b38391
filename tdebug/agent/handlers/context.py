"""What a handler is given, and what it may return in place of a reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from tdebug.agent.evaluate.place import Place
from tdebug.agent.evaluate.scope import Scope
from tdebug.agent.run import Run
from tdebug.agent.target import RestartMethod, Target
from tdebug.agent.views.call_tree import CallTree
from tdebug.agent.views.frames import Moment, moment_of, running, visit_named
from tdebug.agent.views.variables import require
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Status
from tdebug.recording.lines import Visit
from tdebug.recording.log import Call


@dataclass
class ClientView:
    """What one client is looking at. Another client does not see it change."""

    selected: int | None = None  # The call or line that `up`, `down` or `select` chose.
    tree: CallTree | None = None


@dataclass(frozen=True)
class Context:
    run: Run
    scope: Scope
    view: ClientView
    target: Target
    status: Status

    def call(self, at: int | None) -> Call | None:
        """The call that a request is about. For a line, it is the module around it, or the root that it has called."""
        recording, chosen = self.run.recording, self.view.selected if at is None else at
        if chosen is None:
            return self.run.current_call()
        if chosen < 0:
            around = recording.get(recording.lines.activation_of(visit_named(self.run, chosen)).call)
            is_running = any(chosen == each.id for each in running(self.run))
            return around or [None, *recording.stack(self.run.current_call() if is_running else None)][-1]
        if chosen not in self.run.recording.calls:
            raise Refusal(f"call {chosen} is not in the recording")
        return self.run.recording.calls[chosen]

    def visit(self, at: int | None) -> Visit | None:
        """The line that a request is about, if it is about one."""
        chosen = next((each for each in (at, self.view.selected, self.run.here.visit) if each is not None), 0)
        return visit_named(self.run, chosen) if chosen < 0 else None

    def moment(self, at: int | None) -> Moment:
        call = self.call(at)
        return require(self.run, moment_of(self.run, call, self.visit(at)), call)

    def place(self, at: int | None) -> Place:
        return Place.of(self.run, self.call(at), self.visit(at))

    def tree(self) -> CallTree:
        if self.view.tree is None or self.view.tree.recording is not self.run.recording:
            self.view.tree = CallTree(self.run.recording)
        return self.view.tree


class Outcome:
    """What the session does once the reply has gone."""


class ResumeRun(Outcome):
    pass


@dataclass
class ShowStop(Outcome):
    stop: StopPoint


@dataclass
class RestartRun(Outcome):
    method: RestartMethod


_HANDLERS: dict[type, Callable[[Any, Context], Any]] = {}
Handler = TypeVar("Handler", bound=Callable[..., Any])


def handles(handler: Handler) -> Handler:
    """Makes it the handler of the type that its `request` is annotated with."""
    _HANDLERS[get_type_hints(handler)["request"]] = handler
    return handler


def answer(request: Request[Any], context: Context) -> Any:
    try:
        return _HANDLERS[type(request)](request, context)
    except OSError as error:
        raise Refusal(f"{error.strerror or error}: {getattr(request, 'path', error.filename)}") from None
