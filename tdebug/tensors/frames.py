"""Whose code a file or frame is: the user's, an installed library's, torch's or tdebug's."""

import os
import sys
import sysconfig
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from tdebug.protocol.views import Span


def _spellings(folder: str) -> tuple[str, ...]:
    return tuple({os.path.abspath(folder) + os.sep, os.path.realpath(folder) + os.sep})


_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_TDEBUG = _spellings(_PACKAGE)
_SAMPLES = _spellings(os.path.join(_PACKAGE, "sample_models"))
_STANDARD = _spellings(sysconfig.get_path("stdlib"))
_TORCH = _spellings(os.path.dirname(torch.__file__))
_DISTRIBUTED = tuple(
    os.path.join(root, *parts) for root in _TORCH for parts in (("distributed", "fsdp"), ("nn", "parallel"))
)
_GENERATED = ("<frozen", "<eval_with_key", "<console>")
_verdicts: dict[int, bool] = {}  # By id, as hashing a code object reads all of it.
_judged: list[CodeType] = []  # Held, so that their ids are not used again.


def is_torch_file(file: str) -> bool:
    return file.startswith(_TORCH)


def is_tdebug_file(file: str) -> bool:
    return file.startswith(_TDEBUG) and not file.startswith(_SAMPLES)


def is_installed_file(file: str) -> bool:
    """Whether it belongs to an installed package."""
    return not file.startswith(_SAMPLES) and not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_distributed_file(file: str) -> bool:
    """Whether the ops made in it only move a model's tensors between ranks."""
    return file.startswith(_DISTRIBUTED)


@cache
def is_model_file(file: str) -> bool:
    """Whether its lines are worth showing: the user's own, or those of a library such as Transformers."""
    if is_tdebug_file(file) or is_torch_file(file) or file.startswith(_GENERATED) or "torchinductor" in file:
        return False
    return is_installed_file(file) or file.startswith(_SAMPLES) or not file.startswith(_STANDARD)


@cache
def is_user_file(file: str) -> bool:
    """Whether it is a file that the user can be expected to edit."""
    return is_model_file(file) and not is_installed_file(file) and not file.startswith("<")


def is_model_code(code: CodeType) -> bool:
    # A library's `__call__` wraps the module call. The line of interest is the one that called it.
    wrapper = code.co_name == "__call__" and is_installed_file(code.co_filename)
    return is_model_file(code.co_filename) and not wrapper


@lru_cache(256)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions()) if sys.version_info >= (3, 11) else []


def span_of(code: CodeType, instruction: int) -> Span | None:
    """The expression that an instruction belongs to. Python 3.10 does not know."""
    found = _positions(code)[instruction // 2 : instruction // 2 + 1]
    return found[0] if found and None not in found[0] else None


def user_frame(frame: FrameType | None, boundary: FrameType | None = None) -> FrameType | None:
    """The innermost frame of model code, looking no further out than `boundary`."""
    while frame is not None and frame is not boundary:
        try:
            if _verdicts[id(frame.f_code)]:
                return frame
        except KeyError:
            _judged.append(frame.f_code)
            _verdicts[id(frame.f_code)] = is_model_code(frame.f_code)
            continue
        frame = frame.f_back
    return None
