"""Requests about the whole run: its graph, gradients and findings, and how it differs from another."""

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views.gradients import gradient_flow
from tdebug.agent.views.graph import graph_rows
from tdebug.agent.views.tensors import tensor_info
from tdebug.diff import Difference
from tdebug.protocol import requests
from tdebug.protocol.comparison import Comparison
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import FINDING_KINDS, Diagnosis, GradientFlow, GraphRows, SkippedCheck

_OF_RANKS = "this process only started the ranks; run --check reports on them in full"


@handles
def read_graph(request: requests.ReadGraph, context: Context) -> GraphRows:
    return graph_rows(context.run, context.call(request.at), request)


@handles
def read_gradients(request: requests.ReadGradients, context: Context) -> GradientFlow:
    return gradient_flow(context.run, request)


@handles
def read_findings(request: requests.ReadFindings, context: Context) -> Diagnosis:
    own = context.run.diagnosis()
    if not context.status.children or context.status.rank is not None:
        return own
    theirs = {(each.kind, each.file, each.line): each for each in reversed(context.run.of_ranks)}
    skipped = [SkippedCheck(kind, _OF_RANKS) for kind in FINDING_KINDS if all(kind != key[0] for key in theirs)]
    return Diagnosis([*own.findings, *reversed(theirs.values())], [], skipped)


def _difference(context: Context) -> Difference:
    if context.run.difference is None:
        raise Refusal("there is only one run here; start tdebug diff to compare two")
    return context.run.difference


@handles
def read_comparison(request: requests.ReadComparison, context: Context) -> Comparison:
    return _difference(context).comparison


@handles
def read_pair(request: requests.ReadPair, context: Context) -> list[TensorInfo]:
    tensors = _difference(context).tensors(request.index)
    return [tensor_info(context.run, value, name, "expr") for name, value in tensors]
