"""Requests for the timeline. These are urgent: they run on the client's thread, perhaps while the program does."""

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views import timeline
from tdebug.protocol import requests
from tdebug.protocol.timeline import Curves, LayerMap


@handles
def read_curves(request: requests.ReadCurves, context: Context) -> Curves:
    return timeline.curves(context.run.timeline)


@handles
def read_layers(request: requests.ReadLayers, context: Context) -> LayerMap:
    return timeline.layer_map(context.run.timeline, request)
