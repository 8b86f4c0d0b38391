"""Watches a call line by line, to see which way each `if` and loop goes and what it depends on."""

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts_named
from tdebug.diagnosis.analysis.syntax import spans, syntax
from tdebug.recording.log import Recording

_PLAIN = (bool, int, float, str, type(None))
_SHAPE_WORDS = ("shape", "size", "dim", "ndim", "numel")
_UNKNOWN: Any = object()


class OnTensor(Enum):
    """What a branch takes from a tensor."""

    VALUE = "a tensor's value"
    SHAPE = "a tensor's shape"


Reason = OnTensor | str


@dataclass
class Branch:
    """An `if`, a conditional expression, a loop or a comprehension."""

    file: str
    word: str
    test: ast.expr  # For a `for`, what it goes over.
    body: list[ast.stmt]  # Empty if lines cannot tell whether it was entered.
    function: ast.AST
    reasons: dict[Reason, None] = field(default_factory=dict)
    entered: int = 0
    skipped: int = 0
    module: nn.Module | None = None
    examined: bool = False


def branches_in(recording: Recording, file: str) -> list[Branch]:
    found: dict[int, Branch] = {}
    for function in ast.walk(syntax(recording, file)):  # Outer functions come first, so the innermost wins.
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.If | ast.While | ast.For):
                test = node.iter if isinstance(node, ast.For) else node.test
                body = [] if spans(test, node.body[0].lineno) else node.body
                if not isinstance(node.body[-1], ast.Raise):  # A check of the arguments takes nothing from a trace.
                    found[id(node)] = Branch(file, type(node).__name__.lower(), test, body, function)
            elif isinstance(node, ast.IfExp):
                found[id(node)] = Branch(file, "if", node.test, [], function)
            elif isinstance(node, ast.comprehension):
                found[id(node)] = Branch(file, "for", node.iter, [], function)
    return list(found.values())


class BranchTracer(TorchFunctionMode):
    def __init__(self, branches: list[Branch]) -> None:
        super().__init__()
        self._at: dict[str, dict[int, list[Branch]]] = defaultdict(lambda: defaultdict(list))
        for branch in branches:
            self._at[branch.file][branch.test.lineno].append(branch)
        self._escapes: set[tuple[str, int]] = set()  # Lines that took a number out of a tensor.
        self._open: dict[FrameType, list[Branch]] = {}  # Those whose test a frame is in.
        self._truth: dict[FrameType, bool] = {}  # Of the tensor that it tested last.
        self.seen: list[Branch] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(lambda frame, event, _: self._trace if frame.f_code.co_filename in self._at else None)
        try:
            with self:
                yield
        finally:
            sys.settrace(earlier)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        frame = inspect.currentframe() if facts_named(getattr(func, "__name__", "")).kinds & Op.ESCAPE else None
        while frame is not None:
            self._escapes.add((frame.f_code.co_filename, frame.f_lineno))
            for branch in self._open.get(frame, ()):
                if spans(branch.test, frame.f_lineno):
                    branch.reasons[OnTensor.VALUE] = None
                    self._truth[frame] = bool(result) if isinstance(result, bool) else self._truth.get(frame, False)
            frame = None if frame.f_code.co_name == "forward" else frame.f_back
        return result

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        line, pending = frame.f_lineno, self._open.get(frame, [])
        if event == "exception" or (event == "line" and any(spans(branch.test, line) for branch in pending)):
            return self._trace
        for branch in self._open.pop(frame, []):
            if branch.body:
                inside = event == "line" and any(spans(statement, line) for statement in branch.body)
                _count(branch, inside)
            elif branch.word != "for" and frame in self._truth and _is_bare_test(branch.test):
                _count(branch, self._truth[frame])
        self._truth.pop(frame, None)
        if event == "line" and (here := self._at[frame.f_code.co_filename].get(line)):
            self._open[frame] = here
            for branch in here:
                self._arrive(branch, frame)
        return self._trace

    def _arrive(self, branch: Branch, frame: FrameType) -> None:
        if not branch.examined:
            branch.examined = True
            self.seen.append(branch)
            owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
            branch.module = owner if isinstance(owner, nn.Module) else None
            branch.reasons.update(dict.fromkeys(self._reasons(branch, branch.test, frame, set())))
        if not branch.body and branch.word == "if" and not any(isinstance(n, ast.Call) for n in ast.walk(branch.test)):
            outcome = _evaluate(branch.test, frame)
            if isinstance(outcome, _PLAIN) and OnTensor.VALUE not in branch.reasons:
                _count(branch, bool(outcome))

    def _reasons(self, branch: Branch, node: ast.AST, frame: FrameType, followed: set[str]) -> Iterator[Reason]:
        """What an expression depends on that a trace does not follow."""
        text = ast.unparse(node)
        if _asks_shape(node, frame):
            yield OnTensor.SHAPE
        elif isinstance(node, ast.Compare) and text.endswith(" None") and _is_path(node.left):
            subject = ast.unparse(node.left)
            if "." in subject or _is_argument(subject, frame):
                yield f"whether the {'attribute' if '.' in subject else 'argument'} {subject} is None"
        elif isinstance(node, ast.Attribute) and _is_path(node):
            held = _evaluate(node, frame)
            if isinstance(held, _PLAIN):
                yield f"the attribute {text} = {held!r}"
            elif isinstance(owner := _evaluate(node.value, frame), ModuleType) and "random" in owner.__name__:
                yield "a random number"
            elif not isinstance(held, Tensor):
                yield from self._reasons(branch, node.value, frame, followed)
        elif isinstance(node, ast.Name):
            yield from self._name_reasons(branch, node.id, frame, followed)
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._reasons(branch, child, frame, followed)

    def _name_reasons(self, branch: Branch, name: str, frame: FrameType, followed: set[str]) -> Iterator[Reason]:
        held = frame.f_locals.get(name, frame.f_globals.get(name, _UNKNOWN))
        if isinstance(held, Tensor) and branch.word == "for" and ast.unparse(branch.test) == name:
            yield OnTensor.SHAPE
        items = held.values() if isinstance(held, dict) else held if isinstance(held, tuple | list) else [held]
        if name in followed or not all(isinstance(item, _PLAIN) for item in items):
            return
        followed.add(name)
        if _is_argument(name, frame):
            yield f"the non-tensor argument {name} = {held!r:.40}"
        elif name not in frame.f_locals:
            yield f"the global {name} = {held!r:.40}"
        for node in ast.walk(branch.function):
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(isinstance(n, ast.Name) and n.id == name for target in targets for n in ast.walk(target)):
                    if any(spans(node, line) for file, line in self._escapes if file == branch.file):
                        yield OnTensor.VALUE
                    elif node.lineno < branch.test.lineno:
                        yield from self._reasons(branch, node.value, frame, followed)


def _count(branch: Branch, entered: bool) -> None:
    branch.entered += entered
    branch.skipped += not entered


def _is_bare_test(test: ast.expr) -> bool:
    """Whether the truth of a tensor in it is the truth of the whole."""
    nodes = list(ast.walk(test))
    takes_a_number = any(isinstance(node, ast.Attribute) and node.attr == "item" for node in nodes)
    return not takes_a_number and not any(isinstance(node, ast.BoolOp | ast.Not) for node in nodes)


def _is_argument(name: str, frame: FrameType) -> bool:
    code = frame.f_code
    return name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _is_path(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


def _asks_shape(node: ast.AST, frame: FrameType) -> bool:
    held = None
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "len" and node.args:
        held = _evaluate(node.args[0], frame)
    elif isinstance(node, ast.Attribute) and node.attr in _SHAPE_WORDS:
        held = _evaluate(node.value, frame)
    return isinstance(held, Tensor) and not isinstance(held, nn.Parameter)  # A parameter's is the same for any input.


def _evaluate(node: ast.expr, frame: FrameType) -> Any:
    """The value of an expression that calls nothing."""
    if any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node)):
        return _UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<branch>", "eval"), frame.f_globals, dict(frame.f_locals))
    except Exception:  # noqa: BLE001 - the program itself may never evaluate this part, so it may raise anything.
        return _UNKNOWN
