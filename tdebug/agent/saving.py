"""Saving a run to a `.tdb` file. Call these under `Quiet`."""

from contextlib import suppress
from pathlib import Path

import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from tdebug.agent.run import Run
from tdebug.agent.views.naming import labels_of
from tdebug.agent.views.stop import describe_model
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Status
from tdebug.recording import tdb
from tdebug.recording.log import Recording
from tdebug.recording.structure import tensors_in
from tdebug.recording.values import Value, loose_value
from tdebug.tensors import devices

TIMELINE_ONLY = "The run was saved while it ran, so the file holds its timeline and no calls."


def save_run(run: Run, status: Status, path: Path) -> str:
    """Says what was written."""
    if path.suffix.lower() != ".tdb":
        raise Refusal(
            f"a recording's name must end in .tdb, as {path.stem or 'run'}.tdb does; for one tensor, use dump"
        )
    diagnosis = run.diagnosis()
    saved = as_saved(run, status)
    saved.diagnosis = diagnosis
    return _write(run, saved, path)


def save_ended_run(run: Run, status: Status, path: Path) -> str:
    """With the fingerprints of its steps. It calls no model, as that might print or log once more."""
    saved = as_saved(run, status, run.present)
    saved.diagnosis = run.found_so_far(run.present.finding)
    saved.scene.fingerprints = run.fingerprints.as_saved() if run.fingerprints else None
    return _write(run, saved, path)


def save_timeline(run: Run, status: Status, path: Path) -> str:
    """With the fingerprints, but no call or tensor. So any thread may do it, while the program runs."""
    scene = tdb.Scene(target=status.target, rank=status.rank, step=run.engine.loop.step, notes=[TIMELINE_ONLY])
    scene.timeline = run.timeline.as_saved()
    scene.fingerprints = replace(run.fingerprints.as_saved(), cut_short=True) if run.fingerprints else None
    with tdb.replacing(path) as file:
        tdb.write(file, tdb.Saved(Recording(0), scene, diagnosis=run.found_so_far(None)), 0)
    return f"wrote {path}: the timeline up to step {scene.step:,}, and no calls"


def _write(run: Run, saved: tdb.Saved, path: Path) -> str:
    with tdb.replacing(path) as file:
        written = tdb.write(file, saved, run.engine.settings.budget, _rescue_inputs(run))
    size = f"{written.size / 1e6:,.1f} MB" if written.size >= 1e5 else f"{written.size / 1e3:.1f} kB"
    said = f"wrote {path} ({size}): {len(run.recording.calls):,} calls and {written.kept:,} tensors"
    if written.lost:
        said += f"; {written.lost:,} more whose elements had not been kept"
    if written.left_out:
        said += f"; only the statistics of {written.left_out:,} parameters, to stay within --memory"
    return said


def as_saved(run: Run, status: Status, stop: StopPoint | None = None) -> tdb.Saved:
    """The recording and a stop, by default the live one, with no findings yet."""
    stop, origin = stop or run.live, run.saved.scene if run.saved else status
    *words, parameters = astuple(describe_model(run) or status.model)
    scene = tdb.Scene(
        target=origin.target,
        model=tdb.MODEL_SEPARATOR.join(words).strip(),
        parameters=parameters,
        rank=origin.rank,
        step=run.engine.loop.step,
        notes=origin.notes,
        guesses=status.guesses,
        message=stop.message,
        reason="fault" if stop.reason == "fault" else "end" if stop.reason in ("end", "exit") else "step",
        line=(stop.frame.f_code.co_filename, stop.frame.f_lineno) if stop.frame else None,
        last_root=run.controller.last_root,
        losses=list(map(astuple, run.timeline.curve("loss").points())),
        gradient_norms=list(map(astuple, run.timeline.curve("gradnorm").points())),
        timeline=run.timeline.as_saved(),
        classes=labels_of(run).classes,
        vocabulary=run.labels.vocabulary(),
        visit=stop.visit,
        line_ended=stop.line_ended,
        frames=list(stop.frames),
    )
    return tdb.Saved(
        run.recording, scene, stop.event if stop.visit is None else None, stop.finding, extras=_extras(run)
    )


def _extras(run: Run) -> dict[str, Value]:
    """The generators' states at the first root call, so that `diff` can repeat its dropout; and a loss of no pass."""
    if run.saved:
        return {name: value for name, value in run.saved.extras.items() if name.partition("/")[0] in ("random", "loss")}
    first = next(iter(run.engine.snapshots), None)
    tensors = first.rng.as_tensors() if first else {}
    if run.opened and run.opened.loss and all(each.guessed or each.adhoc for each in run.recording.passes):
        with suppress(Refusal), devices.errors_as_refusals():
            if isinstance(loss := run.opened.loss(), Tensor):
                tensors["loss"] = loss
    return loose_values(tensors)


def loose_values(tensors: dict[str, Tensor]) -> dict[str, Value]:
    return {name: loose_value(tensor) for name, tensor in tensors.items()}


def _rescue_inputs(run: Run) -> dict[int, Tensor]:
    """The batch may have been evicted, or too large to copy, but it is held for repeating the call."""
    rescued: dict[int, Tensor] = {}
    for snapshot in run.engine.snapshots:
        values = snapshot.call.inputs()
        if any(value.missing() for value in values):
            with suppress(Refusal):  # The model overwrote it, or its device has failed. Its value says that it is gone.
                tensors = tensors_in(snapshot.inputs(torch.device("cpu")))
                rescued |= {value.id: tensor for tensor, value in zip(tensors, values) if value.missing()}
    return rescued
