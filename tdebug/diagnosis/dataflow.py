"""What an op read and what kind of op it is."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

LINEAGE_LIMIT = 64  # A residual stream is one long line of adds, and following it from each would take quadratic time.


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = names("to type type_as float double half bfloat16 long int cpu cuda")
COPIES = CASTS | names("clone contiguous detach data requires_grad")
RESHAPES = names("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
PERMUTES = names("transpose permute t T mT movedim moveaxis swapaxes swapdims")
SELECTS = names("getitem narrow select expand expand_as repeat flip roll index_select gather masked_select diagonal")
ARITHMETIC = names("add sub mul div pow maximum minimum remainder fmod floor_divide atan2 hypot xlogy logaddexp")
COMPARISONS = names("eq ne lt le gt ge")
ELEMENTWISE = (ARITHMETIC | COPIES) | names(
    "neg abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square reciprocal sin cos tan acos asin atanh acosh sinh "
    "cosh tanh sigmoid logit erfinv lgamma relu relu6 leaky_relu elu gelu silu softplus clamp clamp_min clamp_max "
    "dropout where masked_fill addcmul addcdiv lerp nan_to_num triu tril copy"
)
SOFTMAXES = names("softmax log_softmax")
CONVOLUTIONS = names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
PRODUCTS = names("matmul mm bmm mv addmm baddbmm einsum")
REDUCTIONS = names("sum mean std var std_mean var_mean norm linalg_norm linalg_vector_norm max min amax amin logsumexp")
# These take numbers out of a tensor. They are op names, not verbs.
ESCAPES = names("item tolist numpy __array__ __bool__ __float__ __int__ __index__ equal allclose")
# These read a tensor's shape or dtype and none of its elements.
FACTORIES = names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full"
)
_LIKE_SECOND = names("type_as view_as reshape_as expand_as to")
_ALIASES = {
    "rsub": "sub", "radd": "add", "rmul": "mul", "rdiv": "div", "rtruediv": "div", "truediv": "div", "rpow": "pow",
    "iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div", "ipow": "pow", "rmatmul": "matmul",
    "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub", "clip": "clamp", "arccos": "acos",
    "arcsin": "asin", "arctanh": "atanh", "arccosh": "acosh", "concat": "cat", "concatenate": "cat",
}  # fmt: skip


def verb(op: Call) -> str:
    """One name for an op's spellings: `add`, `add_` and `__radd__` are all `add`. A module call has none."""
    if op.kind == "module":
        return ""
    name = op.name.strip("_").removeprefix("special_")
    return _ALIASES.get(name, name)


def argument(op: Call, position: int, name: str, default: Any = None) -> Any:
    return op.args[position] if position < len(op.args) else (op.kwargs or {}).get(name, default)


def operands(op: Call) -> list[Value]:
    """The tensors whose elements can reach an op's result."""
    name, found = verb(op), op.inputs()
    if name in FACTORIES or name == "zero":
        return []
    if name in _LIKE_SECOND:
        return found[:1]
    if name in ("copy", "fill", "new_tensor"):
        return found[1:]
    if name in ("batch_norm", "instance_norm") and uses_batch_statistics(op):
        running = argument(op, 1, "running_mean"), argument(op, 2, "running_var")
        return [value for value in found if value not in running]
    return found


def uses_batch_statistics(op: Call) -> bool:
    return bool(argument(op, 5, "training" if verb(op) == "batch_norm" else "use_input_stats"))


def read(value: Value) -> Tensor | None:
    """The elements, if they were kept and lie as the layout says."""
    try:
        tensor = value.read()
    except Refusal:
        return None
    return tensor if tuple(tensor.shape) == value.layout.shape else None


def traced_ops(recording: Recording) -> Iterator[Call]:
    return (call for call in recording.calls.values() if call.kind == "op")


def lineage(recording: Recording, value: Value, through: frozenset[str]) -> Iterator[tuple[Value, Call | None]]:
    """A value and the op that made it, then that op's first operand, for as long as the ops are among `through`."""
    later: Call | None = None
    for _ in range(LINEAGE_LIMIT):
        op = recording.get(value.producer)
        if op and later and op.id >= later.id:  # A write through a view can make a tensor seem its own ancestor.
            op = None
        yield value, op
        if op is None or verb(op) not in through or not operands(op):
            return
        value, later = operands(op)[0], op


def source_of(recording: Recording, value: Value, through: frozenset[str]) -> tuple[Value, Call | None]:
    return list(lineage(recording, value, through))[-1]


def input_name(recording: Recording, value: Value, reader: Call | None) -> str:
    """The name under which the root around `reader` received this value, if it did."""
    roots = list(recording.stack(reader))[-1:]
    arguments = roots[0].named_arguments() if roots and roots[0].kind == "module" else []
    return next((name for name, part in arguments if part is value), "")
