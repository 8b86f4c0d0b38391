"""Recording in, findings out. Callers hold `Quiet`."""

from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.ignoring import ignored
from tdebug.diagnosis.merging import fold, with_loop_findings
from tdebug.diagnosis.rules.exceptions.autograd import met_freed_graph
from tdebug.diagnosis.rules.exceptions.exception import explain_failure
from tdebug.diagnosis.rules.model.nonfinite_backward import trace_gradient
from tdebug.diagnosis.rules.model.nonfinite_forward import trace_nonfinite
from tdebug.diagnosis.runner import diagnose

__all__ = [
    "Rerun",
    "diagnose",
    "explain_failure",
    "fold",
    "ignored",
    "met_freed_graph",
    "trace_gradient",
    "trace_nonfinite",
    "with_loop_findings",
]
