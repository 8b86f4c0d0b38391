"""The states of the random generators as tensors, which a file can carry to another process."""

import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from tdebug.recording.values import Value


def generator_states() -> dict[str, Tensor]:
    legacy: Any = numpy.random.get_state()
    states = {"random/cpu": torch.get_rng_state(), "random/python": torch.tensor(random.getstate()[1], device="cpu")}
    if isinstance(legacy, tuple):
        states["random/numpy"] = torch.tensor([*legacy[1].tolist(), legacy[2]], device="cpu")
    if torch.cuda.is_initialized():
        states["random/cuda"] = torch.cuda.get_rng_state()
    return states


def restore_generators(states: Mapping[str, Value]) -> bool:
    """False if there is no state that this build of torch can take."""
    if "random/cpu" not in states or states["random/cpu"].layout.shape != torch.get_rng_state().shape:
        return False
    torch.set_rng_state(states["random/cpu"].read())
    random.setstate((random.Random.VERSION, tuple(states["random/python"].read().tolist()), None))
    if "random/numpy" in states:
        *keys, position = states["random/numpy"].read().tolist()
        numpy.random.set_state(("MT19937", numpy.array(keys, dtype=numpy.uint32), position, 0, 0.0))
    if "random/cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["random/cuda"].read())
    return True
