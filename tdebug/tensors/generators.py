"""The global random generators: taking their state, putting it back, and comparing it."""

import ctypes
import random
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy
import torch
from torch import Tensor

from tdebug.tensors import devices

_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY: Any = numpy.random.get_state.__self__  # type: ignore[attr-defined]


def _memory_of(generator: object) -> bytes:
    """It changes with the generator's state, and takes a fiftieth of the time to read."""
    header = object.__basicsize__
    return ctypes.string_at(id(generator) + header, type(generator).__basicsize__ - header)


@lru_cache(1)
def _python_state(*mark: object) -> tuple[Any, ...]:
    return random.getstate()


@lru_cache(1)
def _numpy_state(mark: object) -> Any:
    return numpy.random.get_state(legacy=False)


class RngState:
    """The state of every global random generator: Python's, NumPy's, and torch's on each device."""

    def __init__(self) -> None:
        self._python = _python_state(_memory_of(_PYTHON), _PYTHON.gauss_next)
        bits = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
        # Only the usual kind is known to hold its state in itself.
        mark = _memory_of(_NUMPY) + _memory_of(bits) if type(bits) is numpy.random.MT19937 else object()
        self._numpy = _numpy_state(mark)
        self._torch = devices.rng_states()

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        for device, now in devices.rng_states().items():
            state = self._torch.get(device, now)
            # Setting a CUDA generator reseeds cuDNN's dropout, even if the state is the same.
            if not state.equal(now):
                devices.set_rng_state(device, state)

    def digests(self) -> dict[str, int]:
        """By "python", "numpy" or the name of a device. They can be compared only within one process."""
        digests = {device: torch_digest(state) for device, state in self._torch.items()}
        return digests | {"python": python_digest(self._python), "numpy": numpy_digest(self._numpy)}

    def checksums(self) -> dict[str, int]:
        """Of "torch" on the CPU, of every "device" together, of "numpy" and of "python"."""
        states = [state.numpy().tobytes() for state in self._torch.values()]
        inner = self._numpy["state"].values()
        parts = (each.tobytes() if isinstance(each, numpy.ndarray) else str(each).encode() for each in inner)
        return {
            "torch": zlib.crc32(states[0]),
            "device": zlib.crc32(b"".join(states[1:])),
            "numpy": zlib.crc32(b"".join(parts)),
            "python": hash(self._python[1]) & 0xFFFFFFFF,
        }

    def as_tensors(self) -> dict[str, Tensor]:
        """In a form that a file can carry to another process."""
        tensors = {f"random/{device}": state for device, state in self._torch.items()}
        tensors["random/python"] = torch.tensor(self._python[1], device="cpu")
        if self._numpy["bit_generator"] == "MT19937":
            state = self._numpy["state"]
            tensors["random/numpy"] = torch.tensor([*state["key"].tolist(), state["pos"]], device="cpu")
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "RngState | None":
        """None if this build of torch cannot take them. A generator that they lack keeps its present state."""
        result = cls()
        for device, now in result._torch.items():
            state = tensors.get(f"random/{device}", tensors.get(f"random/{torch.device(device).type}"))
            if state is not None and state.shape == now.shape:
                result._torch[device] = state
            elif device == "cpu":
                return None
        result._python = random.Random.VERSION, tuple(tensors["random/python"].tolist()), None
        if "random/numpy" in tensors and result._numpy["bit_generator"] == "MT19937":
            *key, position = tensors["random/numpy"].tolist()
            result._numpy = "MT19937", numpy.array(key, dtype=numpy.uint32), position, 0, 0.0
        return result


def torch_digest(state: Tensor) -> int:
    return hash(state.numpy().tobytes())


def python_digest(state: tuple[Any, ...]) -> int:
    return hash(state[1])


def numpy_digest(state: Mapping[str, Any]) -> int:
    return hash(tuple(part.tobytes() if isinstance(part, numpy.ndarray) else part for part in state["state"].values()))
