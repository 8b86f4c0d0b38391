"""Attention weights, as [batch, heads, queries, keys]. Where a kernel never made them, they are worked out again."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tdebug.agent.run import Run
from tdebug.agent.views.naming import roles_near
from tdebug.diagnosis.analysis.axes import class_axis
from tdebug.diagnosis.analysis.lineage import sources
from tdebug.diagnosis.analysis.op_table import ELEMENTWISE, MOVES, Op
from tdebug.diagnosis.analysis.ops import arguments, is_op
from tdebug.diagnosis.analysis.roles import BATCH, HEAD, Factor, Label
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import rebuild
from tdebug.recording.values import Value, loose_value
from tdebug.tensors import devices

ELEMENT_LIMIT = 1 << 27
LISTED_LIMIT = 1 << 22  # Up to this many, they are worked out for a call's list of tensors.
HIDDEN_SCORE = -1e4  # A score at or below this is a mask's.
WORKED_OUT = "worked out from the recorded operands, without dropout"


def _is_attention(recording: Recording, call: Call) -> bool:
    if call.error or not call.done:
        return False
    if call.kind == "module":
        return call.opaque and call.module is not None and "MultiheadAttention" in call.module.classes
    if not is_op(call, Op.SOFTMAX) or is_op(call, Op.LOGARITHM):
        return is_op(call, Op.ATTENTION)
    scores = call.inputs()[0]
    makers = [op for _, op in sources(recording, scores, ELEMENTWISE | MOVES) if op and is_op(op, Op.PRODUCT)]
    is_table = 2 <= len(scores.layout.shape) <= 5 and (class_axis(call) or 0) >= len(scores.layout.shape) - 2
    return is_table and any(not any(value.name for value in op.inputs()) for op in makers)


def attention_calls(recording: Recording, call: Call, own_only: bool = False) -> Iterator[Call]:
    """`own_only` goes into torch's own layers, but not into the user's."""
    if _is_attention(recording, call):
        yield call
        return
    for child in recording.children(call):
        if not own_only or child.kind == "op" or (child.leaf and child.module and child.module.builtin):
            yield from attention_calls(recording, child, own_only)


def attention_of(run: Run, call: Call, limit: int = ELEMENT_LIMIT) -> Value:
    found = list(attention_calls(run.recording, call))
    if not found:
        raise Refusal(f"{call.title} {'has no attention' if call.done else 'has not reached an attention yet'}")
    if len(found) > 1:
        names = ", ".join(dict.fromkeys(each.path or f"#{each.id}" for each in found[:4]))
        raise Refusal(f"{call.title} has {len(found)} attentions; select one, such as {names}")
    (op,), key = found, ("attention", found[0].id)
    if key not in run.cache:
        with devices.errors_as_refusals():
            weights, hidden, labels = (_from_softmax if is_op(op, Op.SOFTMAX) else _from_kernel)(run, op, limit)
        value = run.cache[key] = loose_value(weights)
        run.cache["hidden", value.id], run.cache["note", value.id] = hidden, "" if is_op(op, Op.SOFTMAX) else WORKED_OUT
        roles = roles_near(run, op)
        batch = labels[0] if [roles.role_of(each) for each in labels[0]] == [BATCH] else (Factor(0, len(weights)),)
        roles.adopt(value, [batch, roles.new(HEAD, weights.shape[1]), *labels[1:]])
    cached: Value = run.cache[key]
    return cached


def _from_softmax(run: Run, op: Call, limit: int) -> tuple[Tensor, Tensor, list[Label]]:
    scores, result, roles = op.inputs()[0], op.outputs()[0], roles_near(run, op)
    _require_room(result.layout.numel, limit)
    weights, labels = result.read().cpu(), roles.labels(result)
    hidden = weights == 0 if scores.missing() else (scores.read().cpu() <= HIDDEN_SCORE) & (weights == 0)
    first = labels[0] if len(labels) > 2 else (Factor(0, 1),)
    batch = first[:1] if roles.role_of(first[0]) == BATCH else first  # Heads may be merged into it.
    shape = (batch[0].size if len(batch) == 1 else len(weights), -1, *weights.shape[-2:])
    return weights.reshape(shape), hidden.reshape(shape), [batch, *labels[-2:]]


def _require_room(elements: int, limit: int) -> None:
    if elements > limit:
        raise Refusal(f"its attention has {elements:,} elements, and the limit is {limit:,}")


def _from_kernel(run: Run, op: Call, limit: int) -> tuple[Tensor, Tensor, list[Label]]:
    """With queries and keys of zero, every key that is not hidden gets some weight."""
    module = run.engine.recorder.callable_of(op) if op.kind == "module" else None
    named = dict(zip(("query", "key", "value"), op.args)) | (op.kwargs or {}) if op.kind == "module" else arguments(op)
    query, key = named["query"], named["key"]
    weigh: Callable[[dict[str, Any]], Tensor]
    if op.kind == "module":
        if not isinstance(module, nn.MultiheadAttention) or op.id < run.engine.last_update:
            raise Refusal(f"{op.title} ran fused, so its attention needs the live model as it was then")
        named |= dict(zip(("key_padding_mask", "need_weights", "attn_mask"), op.args[3:]))
        weigh, along, heads = lambda given: _by_module(module, given), int(module.batch_first), module.num_heads
    elif is_op(op, Op.SEQUENCE_FIRST):
        weigh, along, heads = _by_function, 0, named["num_heads"]
    else:
        weigh, along, heads = _by_identity, len(query.layout.shape) - 2, 1
    if query.layout.kind or key.layout.kind:
        raise Refusal("the attention of nested tensors is not worked out")
    along = along if len(query.layout.shape) > 2 else 0
    _require_room(heads * query.layout.numel // query.layout.shape[-1] * key.layout.shape[along], limit)
    given = rebuild(named, _operand)
    weights = weigh(given)
    hidden = weigh(given | {"query": given["query"] * 0, "key": given["key"] * 0}).nan_to_num() == 0
    rank, roles = len(query.layout.shape), roles_near(run, op)
    batch = roles.labels(query)[0 if along else 1] if rank > 2 else (Factor(0, 1),)
    shape = (len(weights) if rank > 2 else 1, -1, *weights.shape[-2:])
    return weights.reshape(shape), hidden.reshape(shape), [batch, roles.labels(query)[along], roles.labels(key)[along]]


def _operand(value: Value) -> Tensor:
    tensor = value.read().detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _by_identity(given: dict[str, Any]) -> Tensor:
    """Values that are an identity matrix give the weights, with the kernel's own handling of masks and groups."""
    key = given["key"]
    identity = torch.eye(key.shape[-2], dtype=key.dtype, device="cpu").expand(*key.shape[:-1], -1)
    changes: dict[str, Any] = {"value": identity, "dropout_p": 0.0}
    return functional.scaled_dot_product_attention(**given | changes)


def _by_function(given: dict[str, Any]) -> Tensor:
    changes: dict[str, Any] = {"need_weights": True, "average_attn_weights": False, "dropout_p": 0.0, "training": False}
    weights = functional.multi_head_attention_forward(**given | changes)[1]
    assert weights is not None
    return weights


def _by_module(module: nn.MultiheadAttention, given: dict[str, Any]) -> Tensor:
    like = module.out_proj.weight
    moved = rebuild(given, lambda each: each.to(like.device, like.dtype if each.is_floating_point() else None))
    changes = {"need_weights": True, "average_attn_weights": False}
    weights = nn.MultiheadAttention.forward(module, **moved | changes)[1]
    assert weights is not None
    return weights.float().cpu()
