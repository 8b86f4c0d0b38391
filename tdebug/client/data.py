"""Records as the JSON that people script against."""

import json
import math
from typing import Any

import msgspec

from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import Evaluation, Stop, Variable


def tensor_data(info: TensorInfo) -> dict[str, Any]:
    layout, stats = info.layout, info.stats
    data = {
        "name": info.name,
        "shape": layout.shape,
        "dtype": layout.dtype,
        "device": layout.device,
        "stride": layout.stride,
        "offset": layout.offset,
        "contiguous": layout.contiguous,
        "requires_grad": layout.requires_grad,
    }
    data |= {name: getattr(stats, name, None) for name in ("min", "max", "mean", "std", "zeros", "nan", "inf")}
    extras: dict[str, Any] = {
        "kind": layout.kind,
        "grad_fn": info.grad_fn,
        "relation": info.relation,
        "missing": info.missing,
    }
    extras |= {"note": stats and stats.note, "axes": [name or None for name in info.axes]}
    return data | {key: value for key, value in extras.items() if value}


def evaluation_data(evaluation: Evaluation) -> dict[str, Any]:
    if evaluation.error:
        return {"error": evaluation.error}
    data: dict[str, Any] = {"text": evaluation.text}
    if evaluation.tensor:
        data["tensor"] = tensor_data(evaluation.tensor)
    if evaluation.plain:
        data["value"] = evaluation.value
    return data | ({"notes": evaluation.notes} if evaluation.notes else {})


def display_data(evaluation: Evaluation) -> dict[str, Any]:
    return {"expression": evaluation.expression, **evaluation_data(evaluation)}


def variable_data(variable: Variable) -> dict[str, Any]:
    if variable.tensor is None:
        parts = {"parts": [*map(variable_data, variable.parts)]} if variable.parts else {}
        return {"name": variable.name, "value": variable.value, **parts}
    data = tensor_data(variable.tensor) | ({"relation": variable.relation} if variable.relation else {})
    return data | ({} if variable.gradient_norm is None else {"grad_norm": variable.gradient_norm})


def stop_data(stop: Stop) -> dict[str, Any]:
    always = ("reason", "phase", "when", "module", "root", "call", "step", "file", "line")
    data = {name: getattr(stop, name) for name in always}
    for name in ("op", "function", "rank", "breakpoint", "finding", "status", "message", "history", "past", "remedies"):
        if (value := getattr(stop, name)) is not None and value != "" and value is not False:
            data[name] = value
    if stop.displays:
        data["displays"] = [*map(display_data, stop.displays)]
    return data


def to_json(data: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, float) and not math.isfinite(item):
            return str(item)
        if isinstance(item, dict):
            return {key: plain(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [plain(value) for value in item]
        return plain(msgspec.structs.asdict(item)) if isinstance(item, msgspec.Struct) else item

    return json.dumps(plain(data))
