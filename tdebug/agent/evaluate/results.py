"""Any result of an expression as bounded text, and as JSON data where it is that."""

from typing import Any

import numpy
from torch import Tensor

from tdebug.agent.evaluate.tensors import TensorProvider
from tdebug.agent.run import Run
from tdebug.agent.views.tensors import tensor_info
from tdebug.protocol.views import Evaluation
from tdebug.tensors.window import preview

TEXT_LIMIT = 20_000
ITEM_LIMIT = 2_000_000


class _NotPlain(Exception):
    pass


def describe_result(run: Run, tensors: TensorProvider, source: str, result: Any) -> Evaluation:
    if isinstance(result, Tensor):
        value = tensors.value_of(result)
        info = tensor_info(run, value, source, "expr")
        return Evaluation(expression=source, tensor=info, text="" if info.missing else preview(value.read()))
    text = repr(result)
    shown = Evaluation(
        expression=source, text=text[:TEXT_LIMIT] + ("... (cut short)" if len(text) > TEXT_LIMIT else "")
    )
    try:
        shown.value, shown.plain = _plain(result, [ITEM_LIMIT]), True
    except (_NotPlain, RecursionError):
        shown.plain = False
    return shown


def _plain(item: Any, allowance: list[int]) -> Any:
    allowance[0] -= 1 + (len(item) // 16 if isinstance(item, str) else 0)
    if isinstance(item, numpy.generic):
        item = item.item()
    if allowance[0] < 0 or (isinstance(item, int) and not -(1 << 63) <= item < 1 << 64):
        raise _NotPlain
    if item is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(item, kind):
            return kind(item)
    if isinstance(item, list | tuple):
        return [_plain(part, allowance) for part in item]
    if isinstance(item, dict) and all(isinstance(key, str) for key in item):
        return {key: _plain(part, allowance) for key, part in item.items()}
    raise _NotPlain
