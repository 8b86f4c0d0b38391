"""Looks up what a recorded op is, and finds its arguments by name."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tdebug.diagnosis.analysis.op_table import TABLE, Axes, Op, OpFacts
from tdebug.recording.log import Call
from tdebug.recording.structure import values_in
from tdebug.recording.values import Value
from tdebug.tensors import internals

_MODULE = OpFacts("")  # A module call whose ops were not recorded.
_SYNONYMS = {"self": "input", "axis": "dim", "keepdims": "keepdim", "train": "training"}
_REFLECTED = frozenset(["rsub", "rdiv", "rtruediv", "rpow", "rmod", "rfloordiv", "rmatmul"])


@dataclass(frozen=True)
class Signature:
    """One way to call an op."""

    positional: tuple[str, ...]
    keywords: frozenset[str]
    tensors: frozenset[str] | None = None  # The arguments that take tensors, if that is known.
    flags: frozenset[str] = frozenset()  # Those that take a bool. `var(x, 0)` is not `var(x, unbiased=False)`.
    sizes_last: bool = False  # It ends in a list of integers, which may be spread out, as in `view(2, 3)`.


@cache
def facts_named(name: str) -> OpFacts:
    """`add`, `add_`, `add.Tensor` and `__radd__` are all `add`."""
    plain = name.partition(".")[0].strip("_")
    if found := TABLE.get(name) or TABLE.get(plain.removeprefix("special_")):
        return found
    names = (plain, plain.removeprefix("special_"))
    if any(torch.Tag.pointwise in overload.tags for each in names for overload in _overloads(each)):
        return OpFacts(plain, Op.POINTWISE, Axes.ALIGNED)
    return OpFacts(plain)


def facts(op: Call) -> OpFacts:
    if op.kind == "module":
        return _MODULE
    found = facts_named(op.name)
    return TABLE[found.binary] if found.binary and len(op.inputs()) == 2 else found


def is_op(op: Call | None, kinds: Op) -> bool:
    """Whether it has any of these categories or traits."""
    return op is not None and bool(facts(op).kinds & kinds)


def is_reflected(op: Call) -> bool:
    """Whether it takes its operands in the opposite order, as `__rsub__` does for `1 - x`."""
    return op.name.strip("_") in _REFLECTED


def writes_in_place(op: Call) -> bool:
    """Unlike `Call.in_place`, it holds for an op that raised too."""
    augmented = op.name.startswith("__i") and is_op(op, Op.ARITHMETIC)
    assigns = op.name.endswith("__") and is_op(op, Op.WRITE)
    marked = op.name.endswith("_") and not op.name.endswith("__")
    return augmented or assigns or marked or bool(argument(op, "inplace"))


def arguments(op: Call) -> dict[str, Any]:
    """The arguments that were given, by name. The tensor that a method is called on is `input`."""
    known, keywords = facts(op), op.kwargs or {}
    fitting = (_bind(known, signature, op.args, keywords) for signature in _signatures(known.name, bool(keywords)))
    named = min(fitting, key=lambda pair: pair[0])[1]
    condition, given = named.get("condition"), named.get("input")
    if _is_bool(given) and isinstance(condition, Value) and not _is_bool(condition):  # `x.where(condition, y)`
        named["condition"], named["input"] = given, condition
    return named


def argument(op: Call, name: str, default: Any = None) -> Any:
    found = arguments(op).get(name)
    return default if found is None else found


def tensor_argument(op: Call, name: str) -> Value | None:
    found = argument(op, name)
    return found if isinstance(found, Value) else None


def operands(op: Call) -> list[Value]:
    """The tensors whose elements can reach an op's result."""
    known = facts(op)
    if known.kinds & Op.FACTORY:
        return []
    unread = known.unread
    if known.kinds & Op.NORM and uses_batch_statistics(op):
        unread = ("running_mean", "running_var")
    return _without(op, op.inputs(), unread)


def data_operands(op: Call) -> list[Value]:
    """The operands that are no indices or masks, which only say where to look."""
    known = facts(op)
    return _without(op, operands(op), (known.indices.argument if known.indices else "", known.mask))


def uses_batch_statistics(op: Call) -> bool:
    return bool(argument(op, "training"))


def _without(op: Call, values: list[Value], names: tuple[str, ...]) -> list[Value]:
    if len(values) < 2 or not any(names):
        return values
    named, kept = arguments(op), list(values)
    for value in values_in([named.get(name) for name in names]):
        if value in kept:
            kept.remove(value)
    return kept


def _is_bool(part: Any) -> bool:
    return isinstance(part, Value) and part.layout.dtype == "bool"


def _bind(
    known: OpFacts, signature: Signature, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    """The arguments by name, after the number of them that do not fit this signature."""
    last = len(signature.positional) - 1
    if signature.sizes_last and len(args) > last and all(type(part) is int for part in args[last:]):
        args = (*args[:last], tuple(args[last:]))
    bound = dict(zip(signature.positional, args))
    misfits = len(args) - len(bound) + len(keywords.keys() - signature.keywords) + len(keywords.keys() & bound.keys())
    misfits += sum(type(part) is not bool for name, part in bound.items() if name in signature.flags)
    if (tensors := signature.tensors) is not None:
        misfits += sum(bool(values_in(part)) != (name in tensors) for name, part in bound.items() if part is not None)
    renames = _SYNONYMS | dict(known.renames)
    named = {renames.get(name, name): part for name, part in (bound | keywords).items()}
    if known.indices:
        misfits += any(value.layout.floating for value in values_in(named.get(known.indices.argument)))
    return misfits, named


@cache
def _signatures(name: str, has_keywords: bool) -> list[Signature]:
    """The likeliest first.

    `F.embedding` and `torch.embedding` are recorded under one name, and order their arguments differently. A function
    of torch.nn.functional that is written in Python always passes its optional arguments on as keywords.
    """
    if own := facts_named(name).arguments:
        return [Signature(own, frozenset(own))]
    aten, python = [_from_schema(overload) for overload in _overloads(name)], list(_from_python(name))
    return [*(python + aten if has_keywords else aten + python), Signature(("input",), frozenset())]


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    names = packet.overloads() if packet is not None and hasattr(packet, "overloads") else []
    return [getattr(packet, overload) for overload in names]


def _from_schema(overload: Any) -> Signature:
    every = internals.schema_arguments(overload)
    positional = [part for part in every if not part.kwarg_only]
    return Signature(
        positional=tuple(part.name for part in positional),
        keywords=frozenset(part.name for part in every),
        tensors=frozenset(part.name for part in every if "Tensor" in str(part.type)),
        flags=frozenset(part.name for part in every if str(part.type) == "bool"),
        sizes_last=bool(positional) and str(positional[-1].type) == "List[int]",
    )


def _from_python(name: str) -> Iterator[Signature]:
    function = getattr(torch.nn.functional, name, None)
    if inspect.isfunction(function):
        names = tuple(inspect.signature(function).parameters)
        yield Signature(names, frozenset(names))
