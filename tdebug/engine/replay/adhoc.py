"""`backward EXPR`: a backward pass from another scalar, which is no part of the run."""

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tdebug.engine.capture.backward import BackwardTracer
from tdebug.engine.engine import Engine
from tdebug.protocol.options import Refusal
from tdebug.recording.graph import behind
from tdebug.recording.log import Event, Pass
from tdebug.recording.values import Value


def adhoc_backward(engine: Engine, label: str, ends: list[tuple[Value, Tensor]]) -> list[Event]:
    """Send these gradients back from these values, touching no `.grad`. Call it under `engine.isolated`."""
    recorder, recording = engine.recorder, engine.recording
    events: list[Event] = []
    backward_pass = Pass(id=len(recording.passes), label=label, adhoc=True, step=engine.loop.step)
    edges, seeds = [], []
    for value, seed in ends:
        assert value.edge is not None
        backward_pass.seeds.append((value.edge, recorder.tracker.capture(seed, None)))
        if not recording.nodes[value.edge[0]].leaf:
            if value.edge[0] not in recorder.graph.functions:
                raise Refusal("its graph has been freed; stop before the program's own backward() to do this")
            edges.append(GradientEdge(recorder.graph.functions[value.edge[0]], value.edge[1]))
            seeds.append(seed)
    upstream = behind(recording, [edge[0] for edge, _ in backward_pass.seeds])
    leaves = [recorder.graph.leaves[node.id] for node in upstream if node.id in recorder.graph.leaves]
    adhoc = {other.id for other in recording.passes if other.adhoc}
    if engine.settings.script and not engine.in_past and any(node.flows.keys() - adhoc for node in upstream):
        raise Refusal("the program's backward() has freed this graph")
    previous, recording.adhoc_pass = recording.adhoc_pass, backward_pass
    recording.passes.append(backward_pass)
    tracer = BackwardTracer(recorder, backward_pass, events)
    try:
        with engine.following(tracer):
            if edges and leaves:
                torch.autograd.grad(edges, leaves, seeds, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        recording.adhoc_pass = previous
        raise Refusal(f"cannot back-propagate it: {error}") from None
    tracer.finish()
    return events
