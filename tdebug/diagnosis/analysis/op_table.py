"""The table of op facts. It is the only place in diagnosis that knows ops by name.

It holds what torch does not say itself. `ops.py` adds the argument names, and the ops that ATen tags as pointwise.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import Any


class Op(Flag):
    """What an op is. A known op has one category, and any number of traits."""

    # Categories.
    UNKNOWN = auto()  # Nothing may be concluded from it.
    COPY = auto()  # The same elements in the same places, perhaps in another dtype or on another device.
    POINTWISE = auto()
    RESHAPE = auto()
    PERMUTE = auto()
    SELECT = auto()  # Some elements of one tensor, perhaps repeated.
    JOIN = auto()
    WRITE = auto()  # A tensor with some of its elements replaced or added to.
    REDUCTION = auto()
    SCAN = auto()  # It sorts or accumulates along an axis.
    SOFTMAX = auto()
    NORM = auto()
    LINEAR = auto()
    CONVOLUTION = auto()
    PRODUCT = auto()
    POOL = auto()
    EMBEDDING = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    LOSS = auto()
    MATRIX = auto()  # Any other op on the rows and columns of a matrix.
    FACTORY = auto()  # It reads no tensor's elements.
    ESCAPE = auto()  # It takes numbers out of torch.

    # Traits of pointwise ops.
    ARITHMETIC = auto()  # Of two operands, which broadcast.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # By its last operand.
    POWER = auto()
    ROOT = auto()
    EXPONENTIAL = auto()
    LOGARITHM = auto()  # Also log_softmax.
    MAGNITUDE = auto()  # It drops the sign.
    ANGLE = auto()
    CLAMP = auto()
    COMPARISON = auto()
    FINITE_TEST = auto()
    LOGICAL = auto()  # It takes only bool and integer tensors.
    CHOICE = auto()  # Each element comes from one of two operands, as its mask says.
    RECTIFIER = auto()
    SIGMOID = auto()
    DROPOUT = auto()
    # Traits that concern gradients.
    STOP = auto()  # Its purpose is to cut the graph.
    FLAT = auto()  # Its derivative is 0 everywhere.
    RANDOM = auto()
    FROM_DATA = auto()  # It builds a tensor from Python or NumPy numbers.
    DECOMPOSITION = auto()
    DIFFERENTIATION = auto()  # It runs a backward pass.
    # Other traits.
    CAST = auto()
    SQUEEZE = auto()
    UNSQUEEZE = auto()
    VIEW_ONLY = auto()  # It refuses to copy.
    SUBSCRIPT = auto()  # Its `index` is what Python takes between square brackets.
    STACK = auto()  # It joins along a new axis.
    SUM = auto()
    EXTREMUM = auto()
    VARIANCE = auto()  # By default it divides by n - 1.
    LENGTH = auto()  # The root of a sum of squares.
    CENTRES = auto()  # A norm that subtracts the mean.
    ACROSS_BATCH = auto()  # A norm whose statistics span the batch.
    CHANNELS_FIRST = auto()
    TRANSPOSED = auto()
    SEQUENCE_FIRST = auto()
    RANGE = auto()
    COUNTING = auto()  # Over ones, it gives a range.
    NOISE = auto()  # A factory of random numbers.
    UNINITIALISED = auto()
    TO_ARRAY = auto()
    PAIRED = auto()  # A loss of each element against a target's, with which it broadcasts.
    SAME_SHAPE = auto()  # A loss that refuses to broadcast.
    CLASS_LOSS = auto()
    EXPECTS_LOGITS = auto()  # It applies a softmax.
    EXPECTS_BINARY_LOGITS = auto()  # It applies a sigmoid.
    EXPECTS_LOG_PROBABILITIES = auto()


ELEMENTWISE = Op.COPY | Op.POINTWISE
MOVES = Op.RESHAPE | Op.PERMUTE | Op.SELECT
LAYERS = Op.LINEAR | Op.CONVOLUTION | Op.PRODUCT | Op.NORM


class Axes(Enum):
    """How the axes of an op's result map to those of its operands. `axes.py` follows them."""

    UNKNOWN = auto()
    ALIGNED = auto()  # From the right, as in broadcasting.
    REGROUPED = auto()
    PERMUTED = auto()
    REDUCED = auto()  # Those in `dim` are dropped, or kept with size 1.
    SUBSCRIPTED = auto()
    STACKED = auto()
    NEW_FEATURES = auto()  # The weight decides the last axis.
    NEW_CHANNELS = auto()  # The weight decides the axis before the spatial ones.
    MULTIPLIED = auto()  # The rows of the first operand, and the columns of the second.
    LETTERED = auto()  # As its equation says.
    LOOKED_UP = auto()  # Those of its indices, and then a new one.
    ATTENDED = auto()  # Those of its queries, but for the last, which is that of its values.
    SEQUENCED = auto()  # Its first result is as with NEW_FEATURES.


class Bound(Enum):
    """What an op's indices must stay below."""

    ROWS = auto()  # Of its `weight`.
    CLASSES = auto()  # Axis 1 of its scores.
    NUM_CLASSES = auto()
    AXIS = auto()  # The size of its `dim`; with none, the number of elements.
    SUBSCRIPT = auto()


@dataclass(frozen=True)
class Indices:
    argument: str
    bound: Bound
    wraps: bool = False  # Whether negative ones count from the end.


@dataclass(frozen=True)
class OpFacts:
    name: str
    kinds: Op = Op.UNKNOWN
    axes: Axes = Axes.UNKNOWN
    arguments: tuple[str, ...] = ()  # Only where torch has no schema or signature under this name.
    renames: tuple[tuple[str, str], ...] = ()  # From ATen's names for arguments to those of torch.nn.functional.
    unread: tuple[str, ...] = ()  # Arguments whose elements cannot reach the result.
    indices: Indices | None = None
    mask: str = ""  # The argument that must be bool.
    bounded: tuple[str, ...] = ()  # Arguments that it refuses outside `limits`.
    limits: tuple[float, float] = (0, 1)
    domain: str = ""  # Outside it, the result is NaN or Inf.
    symbol: str = ""
    saturation: float = 0  # Further than this from 0, its slope is under a thousandth of its greatest.
    binary: str = ""  # The op that it is when it is given two tensors.
    title: str = ""  # What messages call it, if not by its name.


TABLE: dict[str, OpFacts] = {}
_AXES_OF_CATEGORY = {
    ELEMENTWISE | Op.SOFTMAX | Op.NORM | Op.SCAN | Op.JOIN | Op.POOL: Axes.ALIGNED,
    Op.RESHAPE: Axes.REGROUPED,
    Op.PERMUTE: Axes.PERMUTED,
    Op.REDUCTION: Axes.REDUCED,
    Op.LINEAR: Axes.NEW_FEATURES,
    Op.CONVOLUTION: Axes.NEW_CHANNELS,
}


def _row(names: str, kinds: Op, **facts: Any) -> None:
    """Names joined by `=` are spellings of one op."""
    facts.setdefault("axes", next((axes for kind, axes in _AXES_OF_CATEGORY.items() if kind & kinds), Axes.UNKNOWN))
    shared = OpFacts("", kinds, **facts)
    for spellings in (word.split("=") for word in names.split()):
        TABLE.update(dict.fromkeys(spellings, replace(shared, name=spellings[0])))


_BINARY = Op.POINTWISE | Op.ARITHMETIC
_TWO = ("input", "other")

_row("clone contiguous requires_grad pin_memory resolve_conj resolve_neg", Op.COPY)
_row("type float double half bfloat16 long int short char byte bool cpu cuda xpu", Op.COPY | Op.CAST)
_row("to type_as", Op.COPY | Op.CAST, arguments=_TWO, unread=("other",))
_row("copy fill", Op.COPY, unread=("input",))
_row("grad", Op.UNKNOWN | Op.DIFFERENTIATION)
_row("detach", Op.COPY | Op.STOP, title=".detach()")
_row("data", Op.COPY | Op.STOP, title=".data")

_row("add=radd=iadd", _BINARY | Op.ADD, symbol="+")
_row("sub=subtract=rsub=isub", _BINARY | Op.SUBTRACT, symbol="-")
_row("mul=multiply=rmul=imul", _BINARY | Op.MULTIPLY, symbol="*")
_row("div=divide=true_divide=truediv=rdiv=rtruediv=idiv=itruediv", _BINARY | Op.DIVIDE, symbol="/")
_row("pow=float_power=rpow=ipow", _BINARY | Op.POWER, symbol="**")
_row("remainder=mod=rmod=imod fmod floor_divide=floordiv=rfloordiv=ifloordiv", _BINARY | Op.DIVIDE)
_row("maximum=fmax minimum=fmin", _BINARY | Op.CLAMP)
_row("logaddexp logaddexp2", _BINARY)
_row("xlogy", _BINARY | Op.LOGARITHM)
_row("hypot", _BINARY | Op.LENGTH)
_row("atan2=arctan2", _BINARY | Op.ANGLE)
_row("angle", Op.POINTWISE | Op.ANGLE)
_row("addcmul lerp", Op.POINTWISE | Op.ADD)
_row("addcdiv", Op.POINTWISE | Op.ADD | Op.DIVIDE)
_row("reciprocal", Op.POINTWISE | Op.DIVIDE)
_row("sqrt rsqrt", Op.POINTWISE | Op.ROOT)
_row("exp exp2 expm1", Op.POINTWISE | Op.EXPONENTIAL)
_row("log log2 log10 log1p", Op.POINTWISE | Op.LOGARITHM)
_row("abs=absolute square", Op.POINTWISE | Op.MAGNITUDE)
_row("acos=arccos asin=arcsin", Op.POINTWISE, domain="[-1, 1]")
_row("atanh=arctanh erfinv", Op.POINTWISE, domain="(-1, 1)")
_row("acosh=arccosh", Op.POINTWISE, domain="[1, inf)")
_row("logit", Op.POINTWISE, domain="(0, 1)")
_row("clamp=clip clamp_min clamp_max nan_to_num", Op.POINTWISE | Op.CLAMP)
_row("eq ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal isclose", Op.POINTWISE | Op.COMPARISON)
_row("isnan isinf isfinite isposinf isneginf", Op.POINTWISE | Op.FINITE_TEST)
_row("bitwise_and=and=iand bitwise_or=or=ior=ror bitwise_xor=xor=ixor bitwise_not=invert", Op.POINTWISE | Op.LOGICAL)
_row("where", Op.POINTWISE | Op.CHOICE, mask="condition")
_row("masked_fill", Op.POINTWISE | Op.CHOICE, mask="mask")
_row("relu relu6 hardtanh threshold", Op.POINTWISE | Op.RECTIFIER)
_row("sigmoid=expit", Op.POINTWISE | Op.SIGMOID, saturation=8.4)
_row("tanh", Op.POINTWISE, saturation=4.2)
_row("round floor ceil trunc=fix sign sgn", Op.POINTWISE | Op.FLAT)
_row("normal poisson", Op.POINTWISE | Op.FLAT | Op.RANDOM)
_row("bernoulli", Op.POINTWISE | Op.FLAT | Op.RANDOM, bounded=("input",))
_row("dropout dropout1d dropout2d dropout3d feature_dropout", Op.POINTWISE | Op.DROPOUT)
_row("alpha_dropout feature_alpha_dropout", Op.POINTWISE | Op.DROPOUT)
# ATen does not tag these as pointwise, or not in every release.
_row("elu celu selu gelu silu mish prelu rrelu leaky_relu softplus softsign log_sigmoid=logsigmoid", Op.POINTWISE)
_row("hardswish hardsigmoid hardshrink softshrink tanhshrink negative arctan arcsinh ndtr real imag", Op.POINTWISE)

_row("reshape flatten unflatten ravel atleast_1d atleast_2d atleast_3d", Op.RESHAPE)
_row("unsqueeze", Op.RESHAPE | Op.UNSQUEEZE)
_row("view", Op.RESHAPE | Op.VIEW_ONLY)
_row("view_as reshape_as", Op.RESHAPE, unread=("other",))
_row("squeeze", Op.RESHAPE | Op.SQUEEZE)
_row("transpose=swapaxes=swapdims permute movedim=moveaxis t T mT H mH adjoint", Op.PERMUTE)

_SUBSCRIPT = Indices("index", Bound.SUBSCRIPT, wraps=True)
_ALONG_AXIS = Indices("index", Bound.AXIS)
_WRAPPING = Indices("index", Bound.AXIS, wraps=True)
_row(
    "getitem",
    Op.SELECT | Op.SUBSCRIPT,
    axes=Axes.SUBSCRIPTED,
    arguments=("input", "index"),
    indices=_SUBSCRIPT,
    title="indexing",
)
_row("narrow split chunk tensor_split expand=broadcast_to repeat=tile flip roll", Op.SELECT, axes=Axes.ALIGNED)
_row("expand_as", Op.SELECT, axes=Axes.ALIGNED, unread=("other",))
_row("select unbind", Op.SELECT, axes=Axes.REDUCED)
_row("diagonal diag", Op.SELECT)
_row("repeat_interleave", Op.SELECT, axes=Axes.ALIGNED)
_row("gather index_select", Op.SELECT, axes=Axes.ALIGNED, indices=_ALONG_AXIS)
_row("take_along_dim", Op.SELECT, axes=Axes.ALIGNED, indices=_WRAPPING, renames=(("indices", "index"),))
_row("take", Op.SELECT, indices=_WRAPPING)
_row("masked_select", Op.SELECT, mask="mask")
_row("cat=concat=concatenate", Op.JOIN)
_row("hstack vstack=row_stack dstack column_stack", Op.JOIN, axes=Axes.UNKNOWN)
_row("stack", Op.JOIN | Op.STACK, axes=Axes.STACKED)
_row(
    "setitem",
    Op.WRITE | Op.SUBSCRIPT,
    arguments=("input", "index", "value"),
    indices=_SUBSCRIPT,
    title="item assignment",
)
_row("index_put", Op.WRITE | Op.SUBSCRIPT, indices=_SUBSCRIPT, renames=(("indices", "index"),))
_row("scatter scatter_add scatter_reduce index_add index_copy index_reduce", Op.WRITE, indices=_ALONG_AXIS)
_row("index_fill put", Op.WRITE, indices=_WRAPPING)
_row("masked_scatter", Op.WRITE, mask="mask")

_row("sum nansum mean nanmean", Op.REDUCTION | Op.SUM)
_row("max", Op.REDUCTION | Op.EXTREMUM, binary="maximum")
_row("min", Op.REDUCTION | Op.EXTREMUM, binary="minimum")
_row("amax amin aminmax argmax argmin", Op.REDUCTION | Op.EXTREMUM)
_row("var var_mean", Op.REDUCTION | Op.VARIANCE)
_row("std std_mean", Op.REDUCTION | Op.VARIANCE | Op.LENGTH)
_row("norm linalg_norm linalg_vector_norm", Op.REDUCTION | Op.LENGTH)
_row("logsumexp", Op.REDUCTION | Op.EXPECTS_LOGITS)
_row(
    "prod median nanmedian mode kthvalue quantile nanquantile all any count_nonzero is_all_true is_any_true",
    Op.REDUCTION,
)
_row("cumsum", Op.SCAN | Op.COUNTING)
_row("topk sort argsort cumprod cummax cummin logcumsumexp", Op.SCAN)
_row("multinomial", Op.SCAN | Op.RANDOM, bounded=("input",), limits=(0, math.inf))

_row("softmax", Op.SOFTMAX | Op.EXPECTS_LOGITS)
_row("log_softmax", Op.SOFTMAX | Op.EXPECTS_LOGITS | Op.LOGARITHM)
_CHANNEL_NORM = Op.NORM | Op.CENTRES | Op.CHANNELS_FIRST
_row("batch_norm", _CHANNEL_NORM | Op.ACROSS_BATCH)
_row("instance_norm", _CHANNEL_NORM, renames=(("use_input_stats", "training"),))
_row("group_norm", _CHANNEL_NORM)
_row("layer_norm", Op.NORM | Op.CENTRES)
_row("rms_norm", Op.NORM)
_row("normalize", Op.NORM | Op.LENGTH)
_row("linear", Op.LINEAR)
_row("conv1d conv2d conv3d", Op.CONVOLUTION | Op.CHANNELS_FIRST)
_row("conv_transpose1d conv_transpose2d conv_transpose3d", Op.CONVOLUTION | Op.CHANNELS_FIRST | Op.TRANSPOSED)
_row("matmul=linalg_matmul=rmatmul mm bmm mv dot", Op.PRODUCT, axes=Axes.MULTIPLIED)
_row("addmm baddbmm", Op.PRODUCT | Op.ADD, axes=Axes.MULTIPLIED)
_row("einsum", Op.PRODUCT, axes=Axes.LETTERED)
_row("tensordot inner outer cdist", Op.PRODUCT)
for _rank in "123":
    _row(f"max_pool{_rank}d avg_pool{_rank}d adaptive_max_pool{_rank}d adaptive_avg_pool{_rank}d", Op.POOL)
_ROWS = Indices("input", Bound.ROWS)
_row("embedding embedding_bag", Op.EMBEDDING, axes=Axes.LOOKED_UP, indices=_ROWS, renames=(("indices", "input"),))
_row("pad interpolate pixel_shuffle pixel_unshuffle glu", Op.UNKNOWN, axes=Axes.ALIGNED)
_row("one_hot", Op.EMBEDDING, axes=Axes.LOOKED_UP, indices=Indices("input", Bound.NUM_CLASSES))
_row("lstm gru rnn_tanh rnn_relu", Op.RECURRENT | Op.SEQUENCE_FIRST, axes=Axes.SEQUENCED)
_row("scaled_dot_product_attention", Op.ATTENTION, axes=Axes.ATTENDED)
_row("multi_head_attention_forward", Op.ATTENTION | Op.SEQUENCE_FIRST, axes=Axes.SEQUENCED)
_row("triu tril fill_diagonal", Op.MATRIX, axes=Axes.ALIGNED)
_row("trace inverse linalg_inv linalg_solve linalg_cholesky det linalg_det logdet linalg_slogdet", Op.MATRIX)
_row("svd linalg_svd linalg_eig linalg_eigh", Op.MATRIX | Op.DECOMPOSITION)

_LABELS = Indices("target", Bound.CLASSES)
_row("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div", Op.LOSS | Op.PAIRED)
_row("binary_cross_entropy", Op.LOSS | Op.SAME_SHAPE, bounded=("input", "target"))
_row("binary_cross_entropy_with_logits", Op.LOSS | Op.SAME_SHAPE | Op.EXPECTS_BINARY_LOGITS)
_row("cross_entropy", Op.LOSS | Op.CLASS_LOSS | Op.EXPECTS_LOGITS, indices=_LABELS)
_row("nll_loss", Op.LOSS | Op.CLASS_LOSS | Op.EXPECTS_LOG_PROBABILITIES, indices=_LABELS)
_row("multi_margin_loss", Op.LOSS, indices=_LABELS)

_row("zeros ones full eye zero new_zeros new_ones new_full zeros_like ones_like full_like", Op.FACTORY)
_row("rand randn randint rand_like randn_like randint_like", Op.FACTORY | Op.NOISE)
_row("empty empty_like empty_strided new_empty new_empty_strided", Op.FACTORY | Op.UNINITIALISED)
_row("arange linspace logspace", Op.FACTORY | Op.RANGE)
_row("tensor as_tensor asarray", Op.COPY | Op.FROM_DATA, arguments=("data",))
_row("new_tensor", Op.COPY | Op.FROM_DATA, arguments=("input", "data"), unread=("input",))
_row("item tolist equal allclose __bool__ __float__ __int__ __index__", Op.ESCAPE)
_row("numpy __array__", Op.ESCAPE | Op.TO_ARRAY)
