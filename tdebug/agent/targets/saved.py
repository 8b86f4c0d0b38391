"""Standing in a saved recording, as if its program were paused."""

from dataclasses import replace
from types import SimpleNamespace

from tdebug.agent.session import Session
from tdebug.agent.target import RestartMethod
from tdebug.agent.targets.file import FileTarget
from tdebug.diagnosis import ignored
from tdebug.engine.control.controller import StopPoint, line_stop
from tdebug.engine.engine import Settings
from tdebug.protocol.options import LoadOptions
from tdebug.protocol.views import ModelSummary
from tdebug.recording import tdb
from tdebug.recording.labels import Labels


class SavedTarget(FileTarget):
    def open(self, options: LoadOptions) -> StopPoint:
        self.program.report(f"reading {options.target}")
        saved = tdb.load(options.target, self.session.budget)
        scene = saved.scene
        origin = scene.target + ("" if scene.rank is None else f", rank {scene.rank}")
        # When the first release saved a recording again, it named the file as the target and kept this note.
        notes = [] if scene.target.lower().endswith(".tdb") else [f"This is a recording of {origin}."]
        return stand_in(self.session, saved, notes)

    def restart_method(self) -> RestartMethod:
        return RestartMethod.FIRST_EVENT if self.session.recording.events else RestartMethod.UNWIND


def stand_in(session: Session, saved: tdb.Saved, notes: list[str]) -> StopPoint:
    """Start a run that is this recording. Returns the place where it was saved."""
    scene, run = saved.scene, session.start(Settings(session.budget))
    if diagnosis := saved.diagnosis:
        diagnosis.findings = [finding for finding in diagnosis.findings if not ignored(finding, session.launch.ignore)]
    run.saved, run.labels = saved, Labels(session.launch.labels or scene.classes, scene.vocabulary)
    run.engine.show_recording(saved.recording, scene.step)
    run.controller.start("step", last_root=scene.last_root)
    run.timeline.restore(scene)
    name, mode, device, dtype, *_ = scene.model.split(tdb.MODEL_SEPARATOR) + [""] * 3
    model = ModelSummary(name, mode, device, dtype, scene.parameters)
    session.server.publish(model=model, notes=[*notes, *scene.notes], guesses=scene.guesses)
    frame = _frame_at(*scene.line) if scene.line else None
    stop, lines = StopPoint(scene.reason, saved.event, frame=frame), saved.recording.lines
    if visit := lines.visits.get(scene.visit or 0):
        stop = line_stop(lines, visit, scene.line_ended)
    return replace(stop, finding=saved.fault, message=scene.message, frames=dict.fromkeys(scene.frames))


def _frame_at(file: str, line: int) -> SimpleNamespace:
    """Stands for the user's frame: its place, and none of its variables."""
    code = SimpleNamespace(co_filename=file)
    return SimpleNamespace(f_code=code, f_lineno=line, f_back=None, f_globals={}, f_locals={})
