"""Recording in, findings out. Callers hold `Quiet`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from tdebug.diagnosis.backward import trace_gradient
from tdebug.diagnosis.failures import explain_failure
from tdebug.diagnosis.ignoring import ignored
from tdebug.diagnosis.nonfinite import trace_nonfinite
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording

__all__ = ["Rerun", "diagnose", "explain_failure", "ignored", "trace_gradient", "trace_nonfinite"]


class Rerun(Protocol):
    call: Call

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def module(self) -> AbstractContextManager[nn.Module]: ...


def diagnose(recording: Recording, reruns: Sequence[Rerun], export: bool, ignore: Sequence[str]) -> list[Finding]:
    return []
