"""Calling a root again, for the checks that one run cannot settle."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any, Protocol

import torch
from torch import nn

from tdebug.diagnosis.dataflow import verb
from tdebug.diagnosis.survey import Survey
from tdebug.recording.log import Call
from tdebug.recording.structure import Opaque

ROOT_LIMIT = 4


class Rerun(Protocol):
    call: Call

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def module(self) -> AbstractContextManager[nn.Module]: ...


def repeatable(survey: Survey, reruns: Sequence[Rerun]) -> list[Rerun]:
    """The latest whole call of each root, unless making it again would change something that is not put back."""
    latest = {id(rerun.call.module): rerun for rerun in reruns if rerun.call.done and not rerun.call.error}
    unsafe = _roots_that_write(survey) if latest else set()
    chosen = [
        rerun
        for rerun in latest.values()
        if rerun.call.module
        and rerun.call.id not in unsafe
        and not rerun.call.opaque
        and not any(name.endswith("Loss") for name in rerun.call.module.classes)
        and not _holds_object((rerun.call.args, rerun.call.kwargs))
    ]
    return chosen[-ROOT_LIMIT:]


def _holds_object(item: Any) -> bool:
    """Such as a key-value cache, which a second call would add to."""
    if isinstance(item, dict | tuple | list):
        return any(map(_holds_object, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Opaque)


def _roots_that_write(survey: Survey) -> set[int]:
    """Those that wrote to a parameter, or to an older tensor that is neither an input nor a buffer."""
    parameters = {value.storage for model in survey.recording.models for value in model.parameters.values()}
    lent = {value.storage for call in survey.modules for value in (call.state or {}).values()} - parameters
    lent |= {value.storage for root in survey.roots for value in root.inputs()}
    made_in: dict[int, int | None] = {}
    unsafe = set()
    for op in survey.ops:
        root = survey.root_of[op.id].id
        for value in survey.reads[op.id]:
            made_in.setdefault(value.storage, None)
        for value in op.outputs():
            made_in.setdefault(value.storage, root)
            if op.in_place and value.storage not in lent and made_in[value.storage] != root:
                unsafe.add(root)
        if verb(op).startswith("embedding") and (op.kwargs or {}).get("max_norm") is not None:
            unsafe.add(root)
    return unsafe


@contextmanager
def quietly(rerun: Rerun) -> Iterator[nn.Module]:
    """The module to call. What it prints or warns of, the user has already seen."""
    with rerun.module() as module, redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # No op shows a forward that rebinds `.data` or calls backward.
        held = [(p, p.data, p.grad) for p in module.parameters() if not nn.parameter.is_lazy(p)]
        try:
            for parameter, _, _ in held:
                parameter.grad = None
            yield module
        finally:
            for parameter, data, gradient in held:
                if parameter.layout is torch.strided and parameter.data_ptr() != data.data_ptr():
                    parameter.data = data
                parameter.grad = gradient
