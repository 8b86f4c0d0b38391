"""Saving a session to a `.tdb` file, and standing in one as if its program were paused."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import astuple
from torch import Tensor

from tdebug.agent.generators import generator_states
from tdebug.agent.stops import describe_model
from tdebug.diagnosis import ignored
from tdebug.engine.control import Hit
from tdebug.engine.core import Settings
from tdebug.engine.replay import Dice
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import ModelSummary, Point
from tdebug.recording import tdb
from tdebug.recording.values import Value, loose_value
from tdebug.tensors.layout import layout_of

if TYPE_CHECKING:
    from tdebug.agent.session import Session


def save_session(session: "Session", path: Path) -> str:
    """Says what was written. Call it under `Quiet`."""
    if path.suffix.lower() != ".tdb":
        raise Refusal(
            f"a recording's name must end in .tdb, as {path.stem or 'run'}.tdb does; for one tensor, use dump"
        )
    findings = session.findings()
    saved = as_saved(session)
    saved.findings = findings
    with tdb.replacing(path) as file:
        written = tdb.write(file, saved, session.budget, _rescue_inputs(session))
    size = f"{written.size / 1e6:,.1f} MB" if written.size >= 1e5 else f"{written.size / 1e3:.1f} kB"
    said = f"wrote {path} ({size}): {len(session.recording.calls):,} calls and {written.kept:,} tensors"
    if written.lost:
        said += f"; {written.lost:,} more whose elements had not been kept"
    if written.left_out:
        said += f"; only the statistics of {written.left_out:,} parameters, to stay within --memory"
    return said


def as_saved(session: "Session") -> tdb.Saved:
    """The recording and the live stop, with no findings yet."""
    status, hit, curves = session.server.status, session.live, session.watcher.curves()
    scene = tdb.Scene(
        target=status.target, model="  ".join(astuple(describe_model(session))).strip(), rank=status.rank,
        step=session.engine.step, notes=status.notes, guesses=status.guesses, message=hit.message,
        reason="fault" if hit.reason == "fault" else "end" if hit.reason == "end" else "step",
        line=(hit.frame.f_code.co_filename, hit.frame.f_lineno) if hit.frame else None,
        last_root=session.controller.last_root, losses=list(map(astuple, curves["losses"])),
        gradient_norms=list(map(astuple, curves["gradient_norms"])),
    )  # fmt: skip
    extras = loose_values(_first_generators(session))
    in_no_pass = all(this.guessed or this.adhoc for this in session.recording.passes)
    if in_no_pass and session.scope.loss and isinstance(loss := session.scope.loss(), Tensor):
        extras |= loose_values({"loss": loss})
    return tdb.Saved(session.recording, scene, hit.event, hit.finding, extras=extras)


def loose_values(tensors: dict[str, Tensor]) -> dict[str, Value]:
    return {name: loose_value(tensor, layout_of(tensor)) for name, tensor in tensors.items()}


def _first_generators(session: "Session") -> dict[str, Tensor]:
    """Their states at the first root call, with which `diff` can repeat its dropout."""
    snapshots, now = session.engine.recorder.snapshots, Dice()
    if not snapshots:
        return {}
    try:
        snapshots[0].dice.restore()
        return generator_states()
    finally:
        now.restore()


def _rescue_inputs(session: "Session") -> dict[int, Tensor]:
    """The batch may have been evicted, or too large to copy, but it is held for repeating the call."""
    rescued: dict[int, Tensor] = {}
    for snapshot in session.engine.recorder.snapshots:
        if any(value.missing() for value in snapshot.call.inputs()):
            try:
                rescued |= {value.id: tensor for tensor, value in snapshot.inputs()[2] if value.missing()}
            except Refusal:  # The model overwrote it. Its value says that it is gone.
                continue
    return rescued


def open_saved(session: "Session", target: str) -> NoReturn:
    session.program.report(f"reading {target}")
    saved = tdb.load(target, session.budget)
    origin = saved.scene.target + ("" if saved.scene.rank is None else f", rank {saved.scene.rank}")
    if not any(note.startswith("This is a recording") for note in saved.scene.notes):
        saved.scene.notes.insert(0, f"This is a recording of {origin}.")
    stand_in(session, saved)


def stand_in(session: "Session", saved: tdb.Saved) -> NoReturn:
    """Pause where the recording was saved. Only Unwind ends it."""
    recording, scene = saved.recording, saved.scene
    if recording.findings:
        recording.findings = [finding for finding in recording.findings if not ignored(finding, session.launch.ignore)]
    session.start(Settings(session.budget))
    session.engine.recorder.recording, session.engine.step = recording, scene.step
    session.controller.last_root = scene.last_root
    session.scope.globals = {}
    if loss := saved.extras.get("loss"):
        session.scope.loss = lambda: session.scope.tensors.tensor_of(loss)
    session.watcher.show_curves([Point(*p) for p in scene.losses], [Point(*p) for p in scene.gradient_norms])
    session.server.publish(model=ModelSummary(*scene.model.split("  ")[:4]), notes=scene.notes, guesses=scene.guesses)
    frame = _frame_at(*scene.line) if scene.line else None
    hit = Hit(scene.reason, saved.event, finding=saved.fault, message=scene.message, frame=frame)
    while True:
        session.engine.pause(hit)


def _frame_at(file: str, line: int) -> SimpleNamespace:
    """Stands for the user's frame: its place, and none of its variables."""
    code = SimpleNamespace(co_filename=file)
    return SimpleNamespace(f_code=code, f_lineno=line, f_back=None, f_globals={}, f_locals={})
