"""Which frames are the user's."""

import os
import sysconfig
from functools import cache
from importlib.util import find_spec
from types import CodeType, FrameType

_HERE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TORCH = os.path.dirname(getattr(find_spec("torch"), "origin", "") or "") + os.sep
_PLUMBING = tuple(os.path.join(_TORCH, *parts) for parts in (("distributed", "fsdp"), ("nn", "parallel")))
_verdicts: dict[CodeType, bool] = {}


@cache
def is_users_file(file: str) -> bool:
    if file.startswith(_HERE):
        return file.startswith(_HERE + "sample_models")
    if file.startswith((_TORCH, "<frozen", "<eval_with_key", "<console>")) or "torchinductor" in file:
        return False
    return not file.startswith(_STANDARD) or "-packages" in file


def is_torchs_file(file: str) -> bool:
    return file.startswith(_TORCH)


def is_plumbing(file: str) -> bool:
    """Whether ops made here only move a model's tensors between ranks."""
    return file.startswith(_PLUMBING)


def is_our_file(file: str) -> bool:
    return file.startswith(_HERE) and not is_users_file(file)


def is_users_code(code: CodeType) -> bool:
    # A library's `__call__` wraps the module call; the line of interest is the one that called it.
    wrapper = code.co_name == "__call__" and "-packages" in code.co_filename
    return is_users_file(code.co_filename) and not wrapper


def user_frame(frame: FrameType | None, outermost: FrameType | None = None) -> FrameType | None:
    """The innermost frame of the user's own code, looking no further out than `outermost`."""
    while frame is not None and frame is not outermost:
        code = frame.f_code
        verdict = _verdicts.get(code)
        if verdict is None:
            verdict = _verdicts[code] = is_users_code(code)
        if verdict:
            return frame
        frame = frame.f_back
    return None
