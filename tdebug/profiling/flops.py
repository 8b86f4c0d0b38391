"""The FLOPs of one ATen op, by torch's formulas and those that it lacks. A multiply-add is two."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from tdebug.recording.structure import tensors_in

# Ops that do a few operations an element at most. The tags and schemas of ops cover the rest.
_NO_PRODUCTS = re.compile(
    r"norm$|_legit|_no_update|softmax|pool|upsample|dropout|loss|entropy|embedding|_cell$|pad|sampler|_fused_sdp_choice"
    r"|check_errors|promote_types"
    r"|copy|clone|(^|_)(cat|stack|view|to|like|new|assert|unique|nested|pack)($|_|\d)|split|index|gather|scatter|masked"
    r"|^(empty|zero|ones|full|fill|eye|arange|linspace|scalar_tensor|rand|bernoulli|normal|uniform|multinomial|lift)"
    r"|^(sum|nansum|mean|var|std|prod|a?m(in|ax)|arg|all|any|cum|logsumexp|logcumsumexp|median|sort|topk|nonzero|equal)"
    r"|^(tri[lu]|flip|roll|repeat|diag|im2col|col2im|pixel_|channel_|bucketize|searchsorted|bincount|histc|isin|take|put)"
    r"|^(glu|hard|log_sigmoid|_?prelu|rrelu|threshold|floor_divide|polar|complex|where|resize|set|_local_scalar|is_)"
    r"|^(device|_record_function|_efficientzero|_weight_norm|exponential|elu|celu|mish|softplus|leaky|gelu|silu|_trans"
    r"form_bias)"
)


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _positionwise(x: Tensor, *weights: Any) -> int:
    """Each matrix is applied once at every position."""
    return 2 * math.prod(x.shape[:-1]) * sum(each.numel() for each in tensors_in(weights) if each.dim() == 2)


def _multi_head(query: Tensor, key: Tensor, _: Tensor, width: int, *rest: Any) -> int:
    (batch, queries), keys = query.shape[:2], key.shape[1]
    return 4 * batch * width * (width * (queries + keys) + queries * keys)


def _encoder_layer(x: Tensor, width: int, *rest: Any) -> int:
    return _multi_head(x, x, x, width) + _positionwise(x, rest[12], rest[14])


def _bilinear(first: Tensor, weight: Tensor, second: Tensor, *_: Any) -> int:
    return 2 * first.shape[0] * (weight.numel() + weight.shape[0] * second.shape[-1])


_FORMULAS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_fused_attention_overrideable": _attention,
    "_scaled_dot_product_attention_math_for_mps": _attention,
    "_native_multi_head_attention": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "mkldnn_rnn_layer": lambda x, to_input, to_hidden, *_: _positionwise(x, to_input, to_hidden),
    "_cudnn_rnn": lambda x, weights, *_: _positionwise(x, weights),
    "miopen_rnn": lambda x, weights, *_: _positionwise(x, weights),
    "_lstm_mps": lambda x, state, weights, *_: _positionwise(x, weights),
    "_trilinear": _bilinear,
    "mv": lambda matrix, _: 2 * matrix.numel(),
    "addmv": lambda _, matrix, *rest: 2 * matrix.numel(),
    "dot": lambda first, _: 2 * first.numel(),
    "vdot": lambda first, _: 2 * first.numel(),
    "addbmm": lambda _, first, second, *rest: 2 * first.numel() * second.shape[-1],
    "_grouped_mm": lambda x, y, *_: 2 * math.prod(x.shape[-y.dim() :]) * y.shape[-1],
    "_addmm_activation": lambda _, first, second, *rest: 2 * first.numel() * second.shape[-1],
}


@cache
def _has_no_products(op: Any) -> bool:
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.is_view or {torch.Tag.pointwise, torch.Tag.inplace_view} & set(op.tags):
        return True
    if op.namespace not in ("aten", "prim", "profiler") or name in ("linalg_matrix_norm", "nuclear_norm"):
        return False
    functional = getattr(torch.ops.aten, name, None)  # An in-place op often lacks its twin's tag.
    twins = [getattr(functional, overload) for overload in functional.overloads()] if functional else []
    return bool(_NO_PRODUCTS.search(name)) or any(torch.Tag.pointwise in twin.tags for twin in twins)


def flops_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int | None:
    """None if they are not known."""
    packet = op.overloadpacket
    if packet not in flop_registry and packet.__name__ not in _FORMULAS:
        return 0 if _has_no_products(op) else None
    if any(each.is_nested or each.layout is not torch.strided for each in tensors_in(args)):
        return None
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    return _FORMULAS[packet.__name__](*args)
