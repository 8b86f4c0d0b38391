"""Guesses which lines of a statement will make a tensor op, from its syntax and the frame's values.

None of the user's code runs. In doubt it expects an op: a breakpoint that waits in vain stops as the line ends.
"""

import ast
import inspect
from collections import ChainMap
from enum import Enum, auto
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from tdebug.recording.statements import Statement, header
from tdebug.recording.variables import attribute
from tdebug.tensors.frames import is_torch_file


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These take numbers out of a tensor, so they are recorded though they return none.
TO_PYTHON = _names("item tolist numpy __array__ __bool__ __float__ __int__ __index__ equal allclose")
TENSOR_ATTRIBUTES = _names("T mT H mH data real imag")
QUERIES = _names(
    """size dim numel stride storage_offset element_size is_contiguous is_floating_point is_complex ndimension data_ptr
    untyped_storage __len__ __hash__ __set__ __delete__ __repr__ __format__ __reduce_ex__ __deepcopy__ __setstate__
    retain_grad _set_grad_enabled _make_subclass _parse_to device _is_view _record_function_enter_new
    _record_function_exit _record_function_exit._RecordFunction"""
)
_ARITHMETIC = (abs, sum, max, min, pow, round, float, int, bool)


class _Kind(Enum):
    """For an expression whose value is not known."""

    TENSOR = auto()
    OTHER = auto()
    EITHER = auto()


TENSOR, OTHER, EITHER = _Kind


def op_lines(statement: Statement, frame: FrameType, ops_are_traced: bool) -> set[int]:
    """Outside the model, ops are traced only inside a module and after it."""
    reader = _Reader(frame)
    for node in statement.nodes:
        reader.statement(node)
    return reader.lines if ops_are_traced or reader.calls_module else set()


def _may_be_tensor(*items: Any) -> bool:
    return any(item is TENSOR or item is EITHER for item in items)


def _is_torch_code(function: Any) -> bool:
    code = getattr(function, "__code__", None) if inspect.isroutine(function) else None
    return code is not None and is_torch_file(code.co_filename)


class _Reader:
    def __init__(self, frame: FrameType) -> None:
        self._names = ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins)
        self.lines: set[int] = set()
        self.calls_module = False

    def statement(self, node: Any) -> None:
        parts = [self._read(child) for child in header(node)]
        unpacks = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple) and parts[-1] is TENSOR
        tests = isinstance(node, ast.If | ast.While | ast.Assert) and parts[0] is TENSOR
        if unpacks or tests or (isinstance(node, ast.AugAssign) and _may_be_tensor(*parts)):
            self.lines.add(node.lineno)

    def _op(self, line: int | None) -> _Kind:
        self.lines.add(line or 0)
        return TENSOR

    def _read(self, node: ast.AST) -> Any:
        """The object that an expression names, or else its kind."""
        found = self._object(node)
        return TENSOR if issubclass(type(found), Tensor) else found

    def _object(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return self._names.get(node.id, EITHER)
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Attribute):
            return self._attribute(self._read(node.value), node)
        if isinstance(node, ast.Call):
            return self._call(node)
        parts = [] if isinstance(node, ast.Lambda) else [self._read(child) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.Subscript):
            return self._op(node.lineno) if _may_be_tensor(parts[0]) else self._item(*parts[:2])
        by_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare) and not by_identity and _may_be_tensor(*parts):
            return self._op(node.lineno)
        is_display = isinstance(node, ast.Tuple | ast.Dict | ast.JoinedStr)
        return EITHER if _may_be_tensor(*parts) and not (by_identity or is_display) else OTHER

    def _attribute(self, owner: Any, node: ast.Attribute) -> Any:
        if owner is TENSOR:
            return (
                self._op(node.end_lineno)
                if node.attr in TENSOR_ATTRIBUTES
                else EITHER
                if node.attr == "grad"
                else OTHER
            )
        if isinstance(owner, _Kind):
            return OTHER if node.attr in ("shape", "ndim", "dtype", "device") else owner
        found = attribute(owner, node.attr, inspect.getattr_static(owner, node.attr, EITHER))
        return EITHER if isinstance(found, property) else found

    def _item(self, container: Any, key: Any) -> Any:
        if issubclass(type(container), nn.Module) and type(key) in (int, str):
            return attribute(container, str(key), EITHER)
        if type(container) is dict and type(key) in (int, str):
            return container.get(key, EITHER)
        if type(container) in (list, tuple) and type(key) is int and -len(container) <= key < len(container):
            return container[key]
        return OTHER if container is OTHER else EITHER

    def _call(self, node: ast.Call) -> Any:
        arguments = [self._read(argument) for argument in [*node.args, *node.keywords]]
        owner: Any = OTHER
        line = node.lineno
        if isinstance(node.func, ast.Attribute):
            owner, line = self._read(node.func.value), node.func.end_lineno or line
            if _may_be_tensor(owner):
                if node.func.attr in QUERIES or node.func.attr in ("backward", "register_hook"):
                    return OTHER
                return OTHER if self._op(line) and node.func.attr in TO_PYTHON else TENSOR
        function = self._attribute(owner, node.func) if isinstance(node.func, ast.Attribute) else self._read(node.func)
        if issubclass(type(function), nn.Module):
            self.calls_module = True
            return self._op(line) if _is_torch_code(inspect.getattr_static(function, "forward")) else EITHER
        if function is EITHER or issubclass(type(owner), Distribution):
            self.calls_module |= function is EITHER and owner is OTHER
            return self._op(line)
        if any(function is each for each in _ARITHMETIC):
            return self._op(line) if _may_be_tensor(*arguments) else OTHER
        if type(owner) is ModuleType and owner.__name__.partition(".")[0] == "torch" or _is_torch_code(function):
            is_kernel = type(function) is BuiltinFunctionType and not function.__name__.startswith("is_")
            return self._op(line) if is_kernel or _may_be_tensor(*arguments) else OTHER
        return OTHER if type(function) in (BuiltinFunctionType, type) else EITHER
