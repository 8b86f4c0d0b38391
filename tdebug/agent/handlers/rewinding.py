"""Going back in a training run: to look at a kept step, or to carry on from one."""

from contextlib import ExitStack
from dataclasses import replace

from tdebug.agent.handlers.context import Context, Outcome, ShowStop, handles
from tdebug.agent.run import Run
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.replay.past import PastStep
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.timeline import Recoverable
from tdebug.training import fidelity


def _require_training(run: Run, what: str) -> None:
    run.require_program(what)
    if not run.engine.settings.script:
        raise Refusal(f"{what} is for a script under tdebug run")
    if not run.engine.settings.watch:
        raise Refusal(f"{what} needs the run to be watched, and --watch is off")


@handles
def rewind(request: requests.Rewind, context: Context) -> Outcome:
    run = context.run
    _require_training(run, "rewind")
    if request.step is None:
        run.leave_past()
        return ShowStop(run.present)
    kept = run.keeper.nearest(request.step, (each for each in run.keeper.kept() if each.tape))
    if kept.tape is None:
        raise Refusal(f"step {kept.step:,} cannot be called again: {kept.problem}")
    with ExitStack() as stack:
        if run.engine.mode is None:  # The script has ended.
            stack.callback(run.hooks.remove)
            run.hooks.install()
        try:
            past = PastStep(run.engine, kept.tape, kept.state)
        except Refusal as refusal:
            raise Refusal(f"cannot rewind to step {kept.step:,}: {refusal}") from None
    run.leave_past()
    run.spikes.look_into(kept, past.weights)
    with past.entered():
        verdict, recording = fidelity.compare(kept, past), run.recording
    end = f"This is the end of step {kept.step:,}. To return to step {run.engine.loop.step:,}, type: rewind now"
    run.enter_past(past, verdict.differs, StopPoint("end", recording.events[-1], message=end))
    return ShowStop(replace(run.controller.enter_history(recording, run.live), message=verdict.said))


@handles
def read_recoverable(request: requests.ReadRecoverable, context: Context) -> Recoverable:
    """This is urgent."""
    run = context.run
    _require_training(run, "dropping an update")
    if run.present.reason == "exit" or run.recording.failure:
        raise Refusal("the script has ended, so there is no update to drop and no run to carry on")
    return run.recovery.describe()


@handles
def drop_update(request: requests.DropUpdate, context: Context) -> Outcome:
    run = context.run
    said = run.recovery.order_now(request.update, request.rollback)
    run.leave_past()
    return ShowStop(replace(run.present, message=said))


@handles
def drop_update_later(request: requests.DropUpdateLater, context: Context) -> None:
    """This is urgent."""
    context.run.recovery.order(request.update, request.rollback)
