"""Every observer of the loop, in the order in which they are told of an event."""

from tdebug.engine.observer import Observer
from tdebug.training.loop.context import LoopContext
from tdebug.training.loop.updates import UpdateObserver
from tdebug.training.monitor import NonfiniteMonitor


def loop_observers(context: LoopContext, monitor: NonfiniteMonitor) -> list[Observer]:
    return [context, UpdateObserver(context, monitor.gradients_were_finite)]
