"""The names that an expression can use, and its evaluation."""

import builtins
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from tdebug.agent.describe import named_gradients, tensor_info
from tdebug.agent.interruption import Interruption
from tdebug.agent.lending import Lender
from tdebug.agent.showing import show
from tdebug.engine.control import Live
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Evaluation
from tdebug.recording.gradients import gradient_of
from tdebug.recording.log import Call, Event
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value

if TYPE_CHECKING:
    from tdebug.agent.session import Session

NAMES = ("model", "module", "name", "args", "kwargs", "x", "out", "grad_out", "grad_in", "loss", "step", "torch",
         "frame", "grad")  # fmt: skip
_NOTHING = object()


class Absent(Exception):
    """One of our names has no value here. The message says why."""


class Place:
    """Where an expression is evaluated."""

    def __init__(self, call: Call | None, live: Live | None, frame: FrameType | None, returned: bool) -> None:
        self.call, self.live, self.frame, self.returned = call, live, frame, returned


class FrameNames:
    def __init__(self, names: dict[str, Any]) -> None:
        vars(self).update(names)

    def __repr__(self) -> str:
        return f"<the user's variables: {', '.join(name for name in vars(self) if not name.startswith('__'))}>"


@lru_cache(256)
def _compile(source: str) -> tuple[CodeType, frozenset[str], bool]:
    try:
        code, is_expression = compile(source, "<console>", "eval"), True
    except SyntaxError:
        code, is_expression = compile(source, "<console>", "exec"), False
    parts, names = [code], set[str]()
    for part in parts:
        names.update(part.co_names)
        parts += [constant for constant in part.co_consts if isinstance(constant, CodeType)]
    return code, frozenset(names), is_expression


class Scope:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.variables: dict[str, Any] = {}
        self.watched: list[str] = []  # For `display`.
        self.notes: list[str] = []  # About the latest evaluation.
        self.interruption = Interruption()
        self.reset()

    def reset(self) -> None:
        self.globals: dict[str, Any] | None = None
        self.model: Any = None
        self.root: Live | None = None
        self.loss: Callable[[], Any] | None = None
        self.awaited: list[tuple[str, Value]] = []  # Gradients to show when they arrive.
        self.tensors = Lender(self._session)

    def current_model(self) -> Any:
        latest = self._session.engine.model
        return self.model if self.model is not None else latest() if latest else None

    def has_returned(self, call: Call) -> bool:
        event = self._session.here.event
        return call.done and not (
            event and event.call == call.id and (event.phase, event.when) == ("forward", "before")
        )

    def place(self, at: int | None) -> Place:
        session = self._session
        call, here = session.call(at), session.live
        lives = [here.live, *session.engine.state.stack, self.root]
        live = next((live for live in lives if live and live.call is call), None)
        frame = here.frame or (here.live.frame if here.live else None)
        if session.controller.index is not None:
            frame = live.frame if live else None
        elif call and not (here.event and here.event.call == call.id):  # An outer call's frame is further up.
            outer = frame
            while outer and (outer.f_code.co_filename, outer.f_lineno) != (call.file, call.line):
                outer = outer.f_back
            frame = outer or (live.frame if live else here.frame)
        return Place(call, live, frame, call is not None and self.has_returned(call) and not call.error)

    def holds(self, condition: str, event: Event, call: Call, live: Live | None) -> bool:
        returned = (event.phase, event.when) != ("forward", "before")
        return bool(self.evaluate(condition, Place(call, live, live.frame if live else None, returned), bool))

    def evaluate(
        self, source: str, place: Place, then: Callable[[Any], Any] = lambda result: result,
        graph: Literal["live", "stand-ins"] | None = None,
    ) -> Any:  # fmt: skip
        """`then` runs under the same protection, as a `repr` or `bool` is the user's code too.

        With `graph` the result is differentiable: in the run's own graph, or in leaves that stand for its tensors.
        """
        self.notes = []
        absent: dict[str, str] = {}
        try:
            with self._session.engine.harmless(), self.interruption.allowed():
                code, names, is_expression = _compile(source.strip())
                namespace = self._bind(names, place, absent)
                if graph == "stand-ins":
                    namespace |= {
                        name: rebuild(namespace[name], self.tensors.stand_in) for name in names & set(namespace)
                    }
                before = dict(namespace)
                with torch.set_grad_enabled(graph is not None):
                    result = eval(code, namespace)
                for name in names:
                    if name in namespace and namespace[name] is not before.get(name, before):
                        self.variables[name] = namespace[name]
                        if name in NAMES:
                            self.notes.append(f"{name} is one of the debugger's names; to change the run, use set")
                    elif name in before and name not in namespace:
                        self.variables.pop(name, None)
                return then(result) if is_expression else _NOTHING
        except Refusal:
            raise
        except KeyboardInterrupt:
            raise Refusal("KeyboardInterrupt: the evaluation was interrupted") from None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's expression may raise anything.
            why = absent.get(getattr(error, "name", None) or "") if isinstance(error, NameError) else None
            raise Refusal(f"{type(error).__name__}: {error}" + (f": {why}" if why else "")) from None

    def shown(self, source: str, at: int | None) -> Evaluation:
        def describe(result: Any) -> Evaluation:
            return show(self._session, source, result)

        shown = self.evaluate(source, self.place(at), describe)
        result: Evaluation = Evaluation(expression=source) if shown is _NOTHING else shown
        result.notes = self.notes
        return result

    def tensor_value(self, source: str, at: int | None) -> Value:
        result = self.evaluate(source, self.place(at))
        tensors = tensors_in(result)
        if not tensors:
            lacking = "there is no such gradient yet" if result is None and "grad" in source else "it is not a tensor"
            raise Refusal(f"{source} is {'None' if result is None else type(result).__name__}: {lacking}")
        if tensors[0] is not result:
            self.notes.append(f"{source} is a {type(result).__name__}; this is its first tensor")
        return self.tensors.value_of(tensors[0])

    def displays(self) -> list[Evaluation]:
        shown = []
        for source in self.watched:
            try:
                shown.append(self.shown(source, None))
            except Refusal as refusal:
                shown.append(Evaluation(expression=source, error=str(refusal)))
        recording = self._session.recording
        for source, value in list(self.awaited):
            node = recording.nodes.get(value.edge[0]) if value.edge else None
            whole = node is not None and (node.flows or any(this.done for this in recording.passes[-1:]))
            if whole and (gradient := gradient_of(recording, value)):
                self.awaited.remove((source, value))
                shown.append(show(self._session, f"grad {source}", self.tensors.tensor_of(gradient)))
        return shown

    def user_names(self, place: Place) -> dict[str, Any]:
        if place.frame is not None:
            return {**place.frame.f_globals, **place.frame.f_locals}
        return self.globals if self.globals is not None else vars(sys.modules["__main__"])

    def _bind(self, names: frozenset[str], place: Place, absent: dict[str, str]) -> dict[str, Any]:
        namespace: dict[str, Any] = {"__builtins__": builtins}
        users = self.user_names(place)
        for name in names:
            if name in NAMES:
                try:
                    namespace[name] = self._ours(name, place, users)
                except Absent as why:
                    absent[name] = str(why)
                else:
                    mine = place.frame.f_locals.get(name, namespace[name]) if place.frame else namespace[name]
                    if mine is not namespace[name] and name not in ("frame", "torch", "args", "kwargs"):
                        self.notes.append(f"{name} is the debugger's; your own variable is frame.{name}")
                    continue
            if name in self.variables:
                namespace[name] = self.variables[name]
            elif name in users:
                namespace[name] = users[name]
        return namespace

    def _ours(self, name: str, place: Place, users: dict[str, Any]) -> Any:
        session, call, live = self._session, place.call, place.live
        recording = session.recording
        if name == "frame" and session.launch.kind in ("saved", "diff"):
            return self._present(None)
        if name in ("torch", "frame", "grad"):
            return torch if name == "torch" else FrameNames(users) if name == "frame" else self._gradient
        if name == "step":
            return call.step if call and session.controller.index is not None else session.engine.step
        if name == "loss":
            return self._loss()
        if name == "model":
            return self._present(self.current_model())
        if call is None:
            raise Absent("no module or op has been called yet")
        if name == "name":
            return call.path
        if name == "module":
            owner = recording.module_call(call)
            return self._present(live.module if live and live.module is not None else
                                 session.engine.recorder.callables.get(owner.id if owner else -1))  # fmt: skip
        if name in ("grad_out", "grad_in"):
            found = named_gradients(recording, call, name)
            return self.tensors.tensor_of(found[0][1]) if found else None
        if name == "out":
            if not place.returned:
                raise Absent(f"{call.title} has not returned")
            return (
                self._as_recorded(live.output, call.outputs()) if live else rebuild(call.result, self.tensors.tensor_of)
            )
        if live:
            args, kwargs = self._as_recorded((live.args, live.kwargs), call.inputs())
        else:
            args, kwargs = rebuild((call.args, call.kwargs or {}), self.tensors.tensor_of)
        if name != "x":
            return args if name == "args" else kwargs
        if not (tensors := tensors_in((args, kwargs))):
            raise Absent(f"{call.title} has no tensor input")
        return tensors[0]

    def _as_recorded(self, objects: Any, recorded: list[Value]) -> Any:
        """The program's own objects, but with a recorded copy of any tensor that has been overwritten."""
        tensors = tensors_in(objects)
        then = {id(tensor): value for tensor, value in zip(tensors, recorded)} if len(tensors) == len(recorded) else {}
        current = self._session.engine.recorder.tracker.current

        def choose(tensor: Tensor) -> Tensor:
            value = then.get(id(tensor))
            return tensor if value is None or current(tensor) is value else self.tensors.tensor_of(value)

        return rebuild(objects, choose)

    def _present(self, thing: Any) -> Any:
        if thing is None:
            saved = self._session.launch.kind in ("saved", "diff")
            raise Absent("it needs a live program, and this is a recording" if saved else "there is none here")
        return thing

    def _loss(self) -> Any:
        if self.loss is not None:
            return self.loss()
        passes = [this for this in self._session.recording.passes if this.loss and not this.adhoc]
        if not passes:
            raise Absent("it is computed when backward begins")
        return self.tensors.tensor_of(passes[-1].loss)

    def _gradient(self, tensor: Tensor) -> Tensor | None:
        gradient = gradient_of(self._session.recording, self.tensors.value_of(tensor))
        return self.tensors.tensor_of(gradient) if gradient else None

    def gradient(self, source: str, at: int | None) -> Evaluation:
        value = self.tensor_value(source, at)
        if value.edge is None:
            if value.layout.requires_grad or value.storage == 0:
                raise Refusal(f"{source} is not a tensor of the run; for part of one, try print grad(out)[0]")
            raise Refusal(f"{source} does not require grad")
        recording = self._session.recording
        if gradient := gradient_of(recording, value):
            if gradient.missing():
                return Evaluation(
                    expression=f"grad {source}", tensor=tensor_info(self._session, gradient, source, "grad")
                )
            return show(self._session, f"grad {source}", self.tensors.tensor_of(gradient))
        if recording.adhoc_pass or (self._session.live.event and self._session.live.event.phase == "done"):
            return Evaluation(expression=f"grad {source}", text="None (no gradient reached it)", plain=True)
        self.awaited.append((source, value))
        return Evaluation(expression=f"grad {source}", text="not there yet; it will be shown when it arrives")
