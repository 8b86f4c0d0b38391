"""Loads a checkpoint into a model, and says what did not fit."""

import argparse
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tdebug.loading.errors import shape_text, some, user_code
from tdebug.loading.tensor_files import read_tensors
from tdebug.protocol.options import Refusal

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPERS = re.compile(r"^(module\.|model\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


@dataclass
class Hyperparameters:
    """The constructor's arguments, as Lightning's `save_hyperparameters` stored them."""

    values: dict[str, Any] = field(default_factory=dict)
    argument: str = ""  # the parameter that takes them all as one config, if there is one


class Checkpoint:
    """The file of --weights. It is read when first needed, since the model's file may allow more types in it."""

    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def contents(self) -> Any:
        return read_tensors(self.name)

    def hyperparameters(self) -> Hyperparameters:
        saved = self.contents.get("hyper_parameters") if isinstance(self.contents, Mapping) else None
        if isinstance(saved, argparse.Namespace):
            saved = vars(saved)
        if not isinstance(saved, Mapping):
            return Hyperparameters()
        # LightningCLI adds entries of its own, such as `_instantiator`.
        values = {name: value for name, value in saved.items() if isinstance(name, str) and not name.startswith("_")}
        return Hyperparameters(values, str(self.contents.get("hparams_name") or ""))


def load_weights(model: object, checkpoint: Checkpoint, notes: list[str]) -> None:
    if not isinstance(model, nn.Module):
        raise Refusal("--weights needs an nn.Module, and the target is a plain function.")
    name, own = checkpoint.name, model.state_dict()
    states = state_dicts(checkpoint.contents)
    if not states:
        raise Refusal(f"{name} holds no state dict.")
    readings = [(place, state, match_keys(state, own)) for place, state in states.items()]
    place, state, sources = max(readings, key=lambda reading: len(reading[2]))
    if not sources:
        raise Refusal(f"No key of {name} fits the model.\n  The file has: {some(state)}\n  The model has: {some(own)}")
    misshaped = {
        key: f"{key} ({shape_text(state[source].shape)} in the file, {shape_text(own[key].shape)} in the model)"
        for key, source in sources.items()
        if _shapes_differ(own[key], state[source])
    }
    fitting = {key: state[source] for key, source in sources.items() if key not in misshaped}
    if not fitting:
        raise Refusal(f"No tensor of {name} has the model's shape: {some(misshaped.values())}")
    with user_code(f"Loading {name}"):
        model.load_state_dict(fitting, strict=False)
    notes.append(f"Loaded {len(fitting)} of the model's {len(own)} tensors from {name}{place}.")
    if rivals := [other or "its top level" for other, _, keys in readings if other != place and keys == sources]:
        notes.append(f"{name} has other weights that fit as well, which were not loaded: {some(rivals)}")
    # safetensors keeps one name for tied weights, and the others are then loaded too.
    tied = {_address(own[key]) for key in fitting} - {None}
    problems = {
        "Missing from the file, so left as built": [
            k for k in own if k not in sources and _address(own[k]) not in tied
        ],
        "Unexpected in the file, so not loaded": sorted(state.keys() - sources.values()),
        "Mis-shaped, so left as built": list(misshaped.values()),
    }
    notes += [f"{title}: {some(keys, 40)}" for title, keys in problems.items() if keys]


def state_dicts(saved: Any, place: str = "") -> dict[str, Mapping[str, Any]]:
    """Every dict of tensors in a checkpoint by its place, the usual places first."""
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if not isinstance(saved, Mapping):
        return {}
    found: dict[str, Mapping[str, Any]] = {}
    if any(isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in saved.items()):
        found[place] = {str(key): value for key, value in saved.items()}
    for key in sorted(saved, key=lambda key: key not in _USUAL_KEYS):
        found |= state_dicts(saved[key], f"{place}[{key!r}]")
    return found


def match_keys(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """For each of the model's keys, the file's: the same, or the same but for the prefixes that wrappers add."""
    bare = {_WRAPPERS.sub("", key): key for key in state}
    exact = {key: key for key in own if key in state}
    loose = {key: bare[stripped] for key in own if (stripped := _WRAPPERS.sub("", key)) in bare}
    return {key: source for key, source in loose.items() if source not in exact} | exact


def _shapes_differ(own: object, saved: object) -> bool:
    if not isinstance(own, torch.Tensor) or nn.parameter.is_lazy(own):
        return False
    return isinstance(saved, torch.Tensor) and own.shape != saved.shape


def _address(value: object) -> int | None:
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    return (value.data_ptr() or None) if is_plain and isinstance(value, torch.Tensor) else None
