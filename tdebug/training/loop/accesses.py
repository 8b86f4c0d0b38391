"""Sees which lines read or clear `.grad`. It is on only between two events, and only once a fault is suspected."""

from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType

from torch import Tensor

from tdebug.diagnosis.loop_rule import Line
from tdebug.tensors import internals
from tdebug.tensors.frames import is_tdebug_file, is_torch_file
from tdebug.training.loop.lines import script_line


class Use(Enum):
    CLEAR = auto()
    CLIP = auto()  # By torch's own functions.
    UNSCALE = auto()
    OTHER = auto()


@dataclass
class Access:
    use: Use
    line: Line
    wrote: bool = False  # It changed a gradient in place, or assigned one.


class GradientAccesses:
    def __init__(self) -> None:
        self._log: dict[tuple[Use, Line], Access] | None = None
        self._remove = internals.nothing
        self._latest: tuple[Access, Tensor, int] | None = None

    def start(self) -> None:
        if self._log is None:
            self._log, self._remove = {}, internals.follow_grad_attribute(self._accessed)

    def stop(self) -> list[Access] | None:
        """The accesses since `start`, in order of their first occurrence. None if it was not started."""
        self._remove()
        self._note_write()
        log, self._log, self._remove = self._log, None, internals.nothing
        return None if log is None else list(log.values())

    def _accessed(self, frame: FrameType, gradient: Tensor | None, assigned: bool) -> None:
        if self._log is None or is_tdebug_file(frame.f_code.co_filename) or frame.f_code.co_filename == "<console>":
            return
        with internals.unobserved():
            self._note_write()
            key = Use.CLEAR if assigned and gradient is None else _use(frame), script_line(frame)
            access = self._log.setdefault(key, Access(*key))
            access.wrote |= assigned
            self._latest = None if gradient is None else (access, gradient, internals.version(gradient))

    def _note_write(self) -> None:
        if self._latest is not None:
            (access, gradient, version), self._latest = self._latest, None
            access.wrote |= internals.version(gradient) != version


def _use(frame: FrameType) -> Use:
    code = frame.f_code
    if not is_torch_file(code.co_filename):
        return Use.OTHER
    if code.co_name == "zero_grad":
        return Use.CLEAR
    if code.co_filename.endswith("grad_scaler.py"):
        return Use.UNSCALE
    return Use.CLIP if code.co_filename.endswith("clip_grad.py") else Use.OTHER
