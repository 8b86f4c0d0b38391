"""Reads tensors from files without running any code that is in them."""

import argparse
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy
import safetensors.torch
import torch

from tdebug.loading.errors import existing_file, headline
from tdebug.protocol.options import Refusal

TENSOR_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_LIGHTNING_DICT_MODULES = (
    "lightning.fabric.utilities.data",
    "lightning_fabric.utilities.data",
    "lightning.pytorch.utilities.parsing",
    "pytorch_lightning.utilities.parsing",
)


def read_tensors(name: str) -> Any:
    """A tensor, or whatever dicts and lists of them were saved, on the CPU."""
    path = Path(existing_file(name))
    try:
        if path.suffix.lower() in (".npy", ".npz"):
            return _read_numpy(path)
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if archive_kind(path) == "script":
            return _read_script_archive(path)
        with torch.serialization.safe_globals(_plain_data_types()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each reader has its own errors for a damaged file
        pickled = _pickled_object(error)
        if pickled is None:
            raise Refusal(f"Cannot read {name}: it is damaged, or holds no tensors ({_cause(error)}).") from error
        raise Refusal(
            f"{name} holds pickled Python objects ({pickled}), and reading them could run code.\n"
            "If you trust it, load it in Python and save only the tensors, as in\n"
            "  torch.save(torch.load(FILE, weights_only=False).state_dict(), 'weights.pt')"
        ) from error


def archive_kind(path: Path) -> str | None:
    """'script' for TorchScript and the C++ frontend, 'export' for torch.export."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] or name for name in archive.namelist()}
    if "constants.pkl" in names:
        return "script"
    return "export" if names & {"archive_format", "serialized_exported_program.json"} else None


def _pickled_object(error: Exception) -> str | None:
    """What a reader refused to unpickle. Torch and NumPy say it only in their messages."""
    if isinstance(error, _ForbiddenGlobal):
        return error.name
    found = re.search(r"GLOBAL (\S+)|(Object arrays)", str(error))
    return found[1] or found[2] if found else None


def _cause(error: Exception) -> str:
    # torch's own text for any bad pickle begins by advising weights_only=False.
    return "not a file from torch.save" if "weights_only" in str(error) else headline(error)[:200]


def _plain_data_types() -> list[Any]:
    """What training scripts store beside the weights: their options, paths, and NumPy scores."""
    scalar: Any = numpy.float64(0).__reduce__()[0]
    dtypes = [type(numpy.dtype(code)) for code in "?bBhilqefd"]
    # NumPy 2 renamed its `core` package, and the file may come from either version.
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    paths = [(PurePosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")]
    hyperparameters = [(OrderedDict, f"{module}.AttributeDict") for module in _LIGHTNING_DICT_MODULES]
    return [argparse.Namespace, numpy.dtype, *dtypes, *scalars, *paths, *hyperparameters]


def _read_numpy(path: Path) -> torch.Tensor | dict[str, torch.Tensor]:
    def convert(array: Any) -> torch.Tensor:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))

    loaded = numpy.load(path, allow_pickle=False)
    if isinstance(loaded, numpy.ndarray):
        return convert(loaded)
    with loaded:
        return {name: convert(loaded[name]) for name in loaded.files}


class _ForbiddenGlobal(pickle.UnpicklingError):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class _ScriptObject:
    """Takes the place of every class that a script archive defines."""


class _ScriptUnpickler(pickle.Unpickler):
    """`torch.jit.load` could run the archive's code, and its tensors need none."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._folder = archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ScriptObject
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if module == "torch.jit._pickle":  # these only tag a list or a dict with its type
            return lambda value, *tags: value
        allowed = {"torch._utils._rebuild_tensor_v2": _rebuild_tensor, "collections.OrderedDict": OrderedDict}
        if f"{module}.{name}" not in allowed:
            raise _ForbiddenGlobal(f"{module}.{name}")
        return allowed[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> torch.Tensor:
        _, dtype, key, _, _ = saved
        data = bytearray(self._archive.read(f"{self._folder}/data/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _rebuild_tensor(storage: torch.Tensor, offset: int, shape: Any, stride: Any, *ignored: Any) -> torch.Tensor:
    return storage.as_strided(shape, stride, offset)


def _read_script_archive(path: Path) -> dict[str, torch.Tensor]:
    def flatten(holder: object, prefix: str) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for name, value in vars(holder).items():
            if isinstance(value, _ScriptObject):
                found |= flatten(value, f"{prefix}{name}.")
            elif isinstance(value, torch.Tensor):
                found[prefix + name] = value
        return found

    with zipfile.ZipFile(path) as archive:
        return flatten(_ScriptUnpickler(archive).load(), "")
