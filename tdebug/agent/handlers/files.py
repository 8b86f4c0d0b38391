"""Requests that write a file. A failure leaves the old file whole."""

import os
from pathlib import Path

import numpy
import safetensors.torch
import torch
from torch import Tensor

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.saving import save_run
from tdebug.agent.views.graph import graph_nodes
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.recording.export import export
from tdebug.recording.files import replacing


def _path(name: str) -> Path:
    """A front end on another machine leaves it as it was typed."""
    return Path(os.path.abspath(os.path.expanduser(name)))


@handles
def save(request: requests.Save, context: Context) -> str:
    return save_run(context.run, context.status, _path(request.path))


@handles
def export_graph(request: requests.ExportGraph, context: Context) -> str:
    return export(graph_nodes(context.run, request.handle, context.call(None)), _path(request.path))


@handles
def dump(request: requests.Dump, context: Context) -> str:
    tensor = context.scope.tensor_value(request.expression, context.place(request.at)).read()
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    path, note = _path(request.path), ""
    kind = path.suffix.lower()
    if kind not in (".npy", ".pt", ".pth", ".safetensors"):
        raise Refusal(f"cannot tell a format from {path.name!r}: end it with .npy, .pt or .safetensors")
    if kind == ".npy" and tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.float16:
        tensor, note = tensor.float(), " as float32, since NumPy has no such dtype"
    with replacing(path) as file:
        if kind == ".npy":
            numpy.save(file, tensor.numpy())
        elif kind == ".safetensors":
            file.write(_as_safetensors(request.expression, tensor))
        else:
            try:
                torch.save(tensor, file)
            except RuntimeError as error:  # Torch's writer wraps the OSError.
                raise Refusal(f"cannot write {path}: {error.__context__ or error}") from None
    return f"wrote {path}{note}"


def _as_safetensors(name: str, tensor: Tensor) -> bytes:
    try:
        return safetensors.torch.save({name: tensor})
    except (KeyError, safetensors.SafetensorError):
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise Refusal(f"safetensors cannot hold {dtype}: dump it to a .pt file") from None
