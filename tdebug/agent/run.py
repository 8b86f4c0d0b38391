"""One run of the user's code: its engine and observers, and where the user stands. A restart makes another."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch import nn

from tdebug.diagnosis import diagnose, with_loop_findings
from tdebug.diff import Difference
from tdebug.engine.control.controller import Controller, StopPoint
from tdebug.engine.engine import Engine, Host, Settings
from tdebug.engine.hooks.install import Hooks
from tdebug.engine.replay.past import PastStep
from tdebug.engine.replay.rerun import Rerun
from tdebug.engine.state import ActiveCall
from tdebug.protocol.launch import Launch
from tdebug.protocol.options import Refusal
from tdebug.protocol.profile import ModuleCost, Profile
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import LIVE_KINDS, MODEL_KINDS, Diagnosis, Finding, Past, SkippedCheck
from tdebug.recording import tdb
from tdebug.recording.labels import Labels
from tdebug.recording.log import Call, ModuleInfo, Recording
from tdebug.recording.values import Value
from tdebug.tensors.internals import Quiet
from tdebug.training.batches import Batches
from tdebug.training.divergence import DivergenceWatch
from tdebug.training.exceptions import Exceptions
from tdebug.training.figures import RunFigures
from tdebug.training.findings import LiveFindings
from tdebug.training.fingerprints import Fingerprints
from tdebug.training.first_batch import FirstBatch
from tdebug.training.keeping import StepKeeper
from tdebug.training.loop.context import LoopContext
from tdebug.training.loop.observers import loop_observers
from tdebug.training.monitor import NonfiniteMonitor
from tdebug.training.ranks.replicas import ReplicaWatch
from tdebug.training.readings import Readings
from tdebug.training.recovery import Recovery
from tdebug.training.reducer import ReducerWatch
from tdebug.training.sampling import LayerSampler
from tdebug.training.spikes import SpikeWatch
from tdebug.training.stopwatch import Stopwatch
from tdebug.training.timeline import Timeline

_RUNNING = StopPoint("step", None)
_UNWATCHED_KINDS = [kind for kind in MODEL_KINDS if not kind.startswith(("nonfinite", "exception"))]


@dataclass
class OpenedModel:
    """What is known when tdebug itself calls the model."""

    model: nn.Module
    namespace: dict[str, Any]
    root: ActiveCall | None = None  # Once it has returned.
    loss: Callable[[], Any] | None = None
    loss_of: Callable[[Any], Any] = lambda output: None  # Of another output.


class Handles:
    """The values that the front end has been told of at this stop."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Value, TensorInfo]] = {}

    def add(self, value: Value, info: TensorInfo) -> None:
        self._known[value.id] = value, info

    def __getitem__(self, handle: int) -> tuple[Value, TensorInfo]:
        if handle not in self._known:
            raise Refusal("that tensor belongs to an earlier stop")
        return self._known[handle]


class Run:
    def __init__(
        self, launch: Launch, settings: Settings, controller: Controller, host: Host, main_thread: int | None = None
    ) -> None:
        self.launch, self.controller = launch, controller
        engine = self.engine = Engine(settings, controller, host, main_thread)
        self.hooks = Hooks(engine)
        self.batches = Batches(engine)
        self.hooks.loaders.on_delivery = self.batches.add
        self.readings = Readings(engine)
        self.findings = LiveFindings(engine, launch)
        self.timeline = Timeline()
        timed = engine, self.readings, self.timeline
        self._stopwatch, self._sampler = Stopwatch(*timed), LayerSampler(*timed)
        self.monitor = NonfiniteMonitor(engine, self.readings, self.findings, launch)
        self.loop = LoopContext(engine, self.readings, self.findings)
        self._divergence = DivergenceWatch(self.loop, self.readings, self.timeline, self._sampler)
        self.keeper = StepKeeper(self.loop, self.timeline, launch.script.keep_every if launch.script else None)
        self.recovery = Recovery(self.loop, self.keeper, self.timeline)
        self.monitor.is_moot = lambda: self.recovery.dropping
        self.spikes = SpikeWatch(
            self.loop, launch, self.timeline, self._sampler, self.batches, self.keeper, self.recovery
        )
        self._past: PastStep | None = None
        self.past: Past | None = None
        self.first_batch = (
            FirstBatch(engine, launch) if settings.script and launch.script and launch.script.check else None
        )
        saves = settings.watch and settings.script and launch.script and launch.script.save
        self.fingerprints = Fingerprints(engine, self.readings) if saves else None
        self.exceptions = Exceptions(engine)
        engine.on_exception, settings.stop_at_exceptions = self.exceptions.raised, launch.stops_at("exception")
        # They are told of each event in this order. `watch` puts more in front.
        observers = self.fingerprints, self.first_batch, RunFigures(*timed), self.monitor, self.readings, self.findings
        engine.observers += [self.exceptions, ReducerWatch(engine)]
        engine.observers += [each for each in observers if each is not None]
        if settings.watch:
            self.watch()
        self.labels = Labels(launch.labels)
        self.opened: OpenedModel | None = None
        self.saved: tdb.Saved | None = None  # Set if no program is running, and this stands in for one.
        self.altered: Any = None  # The root's output under the last `whatif`, on the host.
        self.profile: Profile | None = None
        self.costs: dict[int, tuple[ModuleInfo, ModuleCost]] = {}  # Its rows, by the id of their module's info.
        self.difference: Difference | None = None
        self.of_ranks: list[Finding] = []  # What the ranks that the script started had found when they ended.
        self.revision = 0  # Goes up when a request changes what the panes show.
        self.stop_at(_RUNNING)

    @property
    def recording(self) -> Recording:
        return self.engine.recording

    @property
    def model(self) -> nn.Module | None:
        return self.opened.model if self.opened else self.engine.model()

    @property
    def is_stopped(self) -> bool:
        return self.live is not _RUNNING

    def watch(self) -> None:
        """Look for NaNs and for faults of the loop from now on."""
        engine = self.engine
        engine.settings.watch = True
        if engine.settings.script and self.loop not in engine.observers:
            engine.observers[:0] = [
                self.recovery,
                self.keeper,
                *loop_observers(self.loop, self.monitor),
                ReplicaWatch(self.loop, self.recovery),
                self._stopwatch,
                self._sampler,
                self._divergence,
                self.spikes,
            ]

    def catch_up(self, fault: Finding | None = None) -> None:
        """Bring the timeline up to this moment, at which the program has stopped. It waits for the device."""
        with Quiet():
            self.readings.read()
            if fault:
                self.batches.mark(fault)
            if self._sampler in self.engine.observers:
                self._stopwatch.catch_up()
                self._sampler.catch_up(at_fault=fault is not None)
                self.readings.read()
                if fault and fault.kind.startswith("nonfinite"):
                    self._divergence.overflowed()

    def stop_at(self, stop: StopPoint) -> None:
        self.present = stop  # Where the program is.
        self.live = stop  # The same, or else the end of the step that the user has rewound to.
        self.diagnosed: Diagnosis | None = None
        self.stand_at(stop)

    def stand_at(self, stop: StopPoint) -> None:
        self.here = stop  # Where the user is, which may be in the past.
        self.handles = Handles()
        self.cache: dict[Any, Any] = {}  # For views that are slow to work out.

    def enter_past(self, step: PastStep, differs: bool, end: StopPoint) -> None:
        self._past, self.past = step, Past(self.engine.loop.step, differs)
        self.live, self.diagnosed = end, None

    def leave_past(self) -> None:
        """Also the history of the present step."""
        if self._past is not None:
            self._past.release()
        self._past = self.past = None
        self.controller.leave_history()
        self.stop_at(self.present)

    def surroundings(self) -> AbstractContextManager[None]:
        """For the paused thread: the recording and the model of the step that the user is in."""
        return nullcontext() if self._past is None else self._past.entered()

    def resume(self) -> None:
        if self._past is not None:
            self.leave_past()
        self.stop_at(_RUNNING)  # The stop's frames would keep the program's tensors alive.

    def changed(self, tensors: bool = False) -> None:
        """`tensors` says that one has been edited."""
        self.revision += 1
        if tensors:
            self.cache, self.diagnosed = {}, None

    def release(self) -> None:
        """Remove the hooks, and let go of every object of the program's."""
        self.hooks.remove()
        self.engine.release()
        self.opened = self.saved = self.difference = self.altered = None
        self.resume()

    def require_program(self, what: str) -> None:
        if self.saved is not None:
            raise Refusal(f"{what} needs a live program, and this is a recording")

    def current_call(self) -> Call | None:
        return self.recording.get(self.here.event.call if self.here.event else None)

    def has_returned(self, call: Call) -> bool:
        event = None if self.past and self.here.visit is None else self.here.event
        if event is None or event.phase != "forward":
            return call.done
        if event.when == "line":
            return call.done and not self.recording.within(event.call, call)
        return call.done and (event.call, event.when) != (call.id, "before")

    def diagnosis(self) -> Diagnosis:
        if self.diagnosed is None:
            found = (self.saved.diagnosis if self.saved else None) or self._diagnose()
            self.diagnosed = Diagnosis(_including(self.live.finding, found.findings), found.checked, found.skipped)
        return self.diagnosed

    def found_so_far(self, fault: Finding | None) -> Diagnosis:
        """As `diagnosis`, but no check is made now, so the model is not called again."""
        first = self.first_batch.diagnosis if self.first_batch else None
        found = first or Diagnosis(
            [], [], [SkippedCheck(kind, "only run --check looks for it") for kind in _UNWATCHED_KINDS]
        )
        found = replace(
            found, findings=_including(None if fault and fault.kind in LIVE_KINDS else fault, found.findings)
        )
        return with_loop_findings(found, self.findings.all(), self.loop.updates if self.engine.settings.watch else None)

    def _diagnose(self) -> Diagnosis:
        settings, fault, launch = self.engine.settings, self.live.finding, self.launch
        if fault and fault.kind == "hang":  # The program may be in the middle of a call, so it is not called again.
            return self.found_so_far(fault)
        if fault and fault.kind in LIVE_KINDS:
            fault = None
        first = self.first_batch.diagnosis if self.first_batch and not self.past else None
        if first and not fault:
            found = first
        else:
            reruns = [Rerun(self.engine, snapshot) for snapshot in self.engine.snapshots]
            self.recording.labels = self.labels
            report = self.engine.host.report_progress
            found = diagnose(self.recording, reruns, launch.export, launch.ignore, settings.script, report)
            for finding in found.findings:
                self.batches.mark(finding)
            found.findings = _including(fault, found.findings)
            if first:
                known = {(finding.kind, finding.file, finding.line) for finding in found.findings}
                earlier = [each for each in first.findings if (each.kind, each.file, each.line) not in known]
                found = Diagnosis(found.findings + earlier, first.checked, first.skipped)
        if not settings.script:
            return found
        return with_loop_findings(found, self.findings.all(), self.loop.updates if settings.watch else None)


def _including(fault: Finding | None, findings: list[Finding]) -> list[Finding]:
    known = {(other.kind, other.call) for finding in findings for other in [finding, *finding.consequences]}
    return [fault, *findings] if fault and (fault.kind, fault.call) not in known else findings
