"""Evaluates an expression, leaving no mark on the run."""

import ast
import builtins
import textwrap
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, Literal

import torch

from tdebug.agent.evaluate.interruption import Interruption
from tdebug.agent.evaluate.names import LATER_NAMES, NAMES, Absent, Names
from tdebug.agent.evaluate.place import Place, Recorded, usable
from tdebug.agent.evaluate.results import describe_result
from tdebug.agent.evaluate.tensors import TensorProvider
from tdebug.agent.run import Run
from tdebug.agent.views.tensors import tensor_info
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Evaluation
from tdebug.recording.gradients import gradient_of, node_of
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value
from tdebug.recording.variables import Reference
from tdebug.tensors import devices

_NOTHING = object()


@lru_cache(256)
def _compile(source: str) -> tuple[CodeType, CodeType | None, frozenset[str]]:
    """Its statements, the expression that it ends with, and every name in them."""
    block = ast.parse(source, "<console>")
    last = block.body[-1] if block.body else None
    result = None
    if isinstance(last, ast.Expr):
        result = compile(ast.Expression(last.value), "<console>", "eval")
        block.body.pop()
    statements = compile(block, "<console>", "exec")
    parts, names = [statements, *filter(None, [result])], set[str]()
    for part in parts:
        names.update(part.co_names)
        parts += [constant for constant in part.co_consts if isinstance(constant, CodeType)]
    return statements, result, frozenset(names)


def _is_timeless(variable: Any) -> bool:
    """Or is rewound with the step, as a model is."""
    return callable(variable) or isinstance(variable, ModuleType)


class Interrupted(Refusal):
    pass


class Scope:
    def __init__(self, run: Run, variables: dict[str, Any], displayed: list[str]) -> None:
        self._run = run
        self.variables = variables  # Those that the user has assigned at the prompt.
        self.displayed = displayed  # The expressions to show at each stop.
        self.notes: list[str] = []  # About the latest evaluation.
        self.interruption = Interruption()
        self.tensors = TensorProvider(run)
        self._awaited: list[tuple[str, Value]] = []  # Gradients to show when they arrive.

    def holds(self, condition: str, stop: StopPoint, call: Call | None) -> bool:
        return bool(self.evaluate(condition, Place.of_condition(self._run, stop, call), bool))

    def evaluate(
        self,
        source: str,
        place: Place,
        then: Callable[[Any], Any] = lambda result: result,
        graph: Literal["live", "stand-ins"] | None = None,
        given: dict[str, Any] | None = None,
    ) -> Any:
        """`then` runs under the same protection, as a `repr` or `bool` is the user's code too.

        With `graph` the result is differentiable: in the run's own graph, or in leaves that stand for its tensors.
        """
        self.notes = []
        absent: dict[str, str] = {}
        try:
            with self._run.engine.isolated(guard=ModuleStateGuard()), self.interruption.allowed():
                statements, expression, names = _compile(textwrap.dedent(source).strip())
                namespace = self._bind(names - set(given or ()), place, absent) | (given or {})
                for name in names & set(namespace) if graph == "stand-ins" else ():
                    namespace[name] = rebuild(namespace[name], self.tensors.stand_in)
                before = dict(namespace)
                with torch.set_grad_enabled(graph is not None), devices.autocast(place.autocast):
                    exec(statements, namespace)
                    result = _NOTHING if expression is None else eval(expression, namespace)
                self._keep_assignments(names, before, namespace)
                return _NOTHING if expression is None else then(result)
        except Refusal:
            raise
        except KeyboardInterrupt:
            raise Interrupted("KeyboardInterrupt: the evaluation was interrupted") from None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's expression may raise anything.
            untraced = self._run.recording.lines.why_cut_short
            why = absent.get(getattr(error, "name", None) or "", untraced) if isinstance(error, NameError) else None
            raise Refusal(f"{type(error).__name__}: {error}" + (f": {why}" if why else "")) from None

    def _bind(self, names: frozenset[str], place: Place, absent: dict[str, str]) -> dict[str, Any]:
        run, own = self._run, place.own_variables(self._run)
        users, ours = place.variables(run) | self.variables, Names(run, self.tensors, place, self.notes)
        namespace = {"__builtins__": builtins} | {
            name: usable(users[name], self.tensors) for name in names & set(users)
        }
        later = names.intersection(LATER_NAMES).difference(users)
        for name in sorted(later | names.intersection(NAMES).difference(own if place.at_line else ())):
            try:
                namespace[name] = ours.value(name)
            except Absent as why:
                absent[name] = str(why)
                continue
            theirs = place.frame.f_locals.get(name, namespace[name]) if place.frame else namespace[name]
            if theirs is not namespace[name] and name not in ("frame", "torch", "args", "kwargs"):
                self.notes.append(f"{name} is the debugger's; your own variable is frame.{name}")
        for name in sorted(names.intersection(own).difference(self.variables, () if place.at_line else NAMES)):
            if type(own[name]) is not Recorded:
                continue
            if type(users[name]) is not Recorded:
                self.notes.append(f"{name} is the caller's; for the one that locals shows, use back --line")
            elif isinstance(own[name].frozen, Reference) and not _is_timeless(namespace[name]):
                self.notes.append(f"{name} was not copied, so this is the object as it is now")
        if self._run.past:
            stale = (name for name in sorted(names) if name in users and namespace[name] is users[name])
            for name in (name for name in stale if name not in self.variables and not _is_timeless(users[name])):
                self.notes.append(f"{name} is your variable as it is now, in step {self._run.past.now:,}")
        return namespace

    def _keep_assignments(self, names: frozenset[str], before: dict[str, Any], after: dict[str, Any]) -> None:
        for name in names:
            if name in after and after[name] is not before.get(name, before):
                self.variables[name] = after[name]
                if name in NAMES:
                    self.notes.append(f"{name} is one of the debugger's names; to change the run, use set")
            elif name in before and name not in after:
                self.variables.pop(name, None)

    def describe(self, source: str, result: Any) -> Evaluation:
        return describe_result(self._run, self.tensors, source, result)

    def shown(self, source: str, place: Place, convert: Callable[[Any], Any] = lambda result: result) -> Evaluation:
        shown = self.evaluate(source, place, lambda result: self.describe(source, convert(result)))
        result: Evaluation = Evaluation(expression=source) if shown is _NOTHING else shown
        result.notes = self.notes
        return result

    def tensor_value(self, source: str, place: Place) -> Value:
        result = self.evaluate(source, place)
        tensors = tensors_in(result)
        if not tensors:
            lacking = "there is no such gradient yet" if result is None and "grad" in source else "it is not a tensor"
            raise Refusal(f"{source} is {'None' if result is None else type(result).__name__}: {lacking}")
        if tensors[0] is not result:
            self.notes.append(f"{source} is a {type(result).__name__}; this is its first tensor")
        return self.tensors.value_of(tensors[0])

    def displays(self, place: Place | None = None) -> list[Evaluation]:
        shown, recording = [], self._run.recording
        for source in self.displayed:
            try:
                shown.append(self.shown(source, place or self._at_stop()))
            except Refusal as refusal:
                shown.append(Evaluation(expression=source, error=str(refusal)))
        for source, value in list(self._awaited):
            node = node_of(recording, value)
            whole = node is not None and (node.flows or any(latest.done for latest in recording.passes[-1:]))
            if whole and (gradient := gradient_of(recording, value)):
                self._awaited.remove((source, value))
                shown.append(self.describe(f"grad {source}", self.tensors.tensor_of(gradient)))
        return shown

    def _at_stop(self) -> Place:
        run = self._run
        return Place.of(run, run.current_call(), run.recording.lines.visits.get(run.here.visit or 0))

    def gradient(self, source: str, place: Place) -> Evaluation:
        run, value, label = self._run, self.tensor_value(source, place), f"grad {source}"
        if value.edge is None:
            if value.layout.requires_grad or value.storage == 0:
                raise Refusal(f"{source} is not a tensor of the run; for part of one, try print grad(out)[0]")
            raise Refusal(f"{source} does not require grad")
        if gradient := gradient_of(run.recording, value):
            if gradient.missing():
                return Evaluation(expression=label, tensor=tensor_info(run, gradient, source, "grad"))
            return self.describe(label, self.tensors.tensor_of(gradient))
        if run.recording.adhoc_pass or (run.live.event and run.live.event.phase == "done"):
            return Evaluation(expression=label, text="None (no gradient reached it)", plain=True)
        self._awaited.append((source, value))
        return Evaluation(expression=label, text="not there yet; it will be shown when it arrives")
