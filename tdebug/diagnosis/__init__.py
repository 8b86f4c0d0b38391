"""Recording in, findings out. Callers hold `Quiet`."""

from tdebug.diagnosis.backward import trace_gradient
from tdebug.diagnosis.failures import explain_failure
from tdebug.diagnosis.ignoring import ignored
from tdebug.diagnosis.nonfinite import trace_nonfinite
from tdebug.diagnosis.reruns import Rerun
from tdebug.diagnosis.verdict import diagnose

__all__ = ["Rerun", "diagnose", "explain_failure", "ignored", "trace_gradient", "trace_nonfinite"]
