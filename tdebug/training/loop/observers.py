"""Every observer of the loop, in the order in which they are told of an event."""

from tdebug.engine.observer import Observer
from tdebug.training.loop.context import LoopContext
from tdebug.training.loop.coverage import CoverageObserver, NoGradientObserver
from tdebug.training.loop.erased import ErasedObserver
from tdebug.training.loop.graphs import GraphObserver
from tdebug.training.loop.modes import EvaluationModeObserver, Models, TrainingModeObserver
from tdebug.training.loop.randomness import LoaderObserver, SeedObserver
from tdebug.training.loop.rates import RateObserver, RoundingObserver
from tdebug.training.loop.scaling import ScalingObserver
from tdebug.training.loop.stale import HandWrittenObserver, StaleObserver
from tdebug.training.loop.updates import UpdateObserver
from tdebug.training.monitor import NonfiniteMonitor


def loop_observers(context: LoopContext, monitor: NonfiniteMonitor) -> list[Observer]:
    models, rates = Models(context), RateObserver(context)
    return [
        context,
        StaleObserver(context),
        HandWrittenObserver(context),
        ErasedObserver(context),
        CoverageObserver(context),
        NoGradientObserver(context),
        TrainingModeObserver(context, models),
        EvaluationModeObserver(context, models),
        rates,
        RoundingObserver(context, rates),
        ScalingObserver(context),
        GraphObserver(context),
        LoaderObserver(context),
        SeedObserver(context),
        UpdateObserver(context, monitor.gradients_were_finite),
    ]
