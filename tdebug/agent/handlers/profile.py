"""`profile`: what the current root call costs."""

from torch import nn

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.run import Run
from tdebug.diagnosis.experiments.rerun import holds_object
from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.replay.rerun import Rerun, unwrapped
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.profile import Profile
from tdebug.recording.log import Call
from tdebug.tensors import internals


def _snapshot_for(run: Run, call: Call | None) -> Snapshot:
    """That of the root around the call, or else of the latest that has parameters."""
    if snapshot := run.engine.snapshots.of_model([None, *run.recording.stack(call)][-1]):
        return snapshot
    if not run.engine.settings.watch:
        raise Refusal("with --watch off the batch is not kept, so the model cannot be called again")
    if any(tree.collective for tree in run.engine.modules.trees()):
        raise Refusal("calling this model again would wait for the other ranks")
    raise Refusal("there is no call of a model here to profile")


@handles
def read_profile(request: requests.ReadProfile, context: Context) -> Profile:
    run = context.run
    run.require_program("profile")
    if request.afresh:
        try:
            with context.scope.interruption.allowed():
                _measure(run, _snapshot_for(run, context.call(request.at)))
        except KeyboardInterrupt:
            raise Refusal("interrupted") from None
        finally:
            run.engine.host.report_progress("")
    if run.profile is None:
        raise Refusal("this run has not been profiled; the command is: profile")
    return run.profile


def _measure(run: Run, snapshot: Snapshot) -> None:
    from tdebug.profiling.measure import measure  # Not at the top, where it would delay every start.
    from tdebug.profiling.step import Step

    root, opened, is_own = snapshot.call, run.opened, run.launch.profile
    assert snapshot.module is not None
    module = unwrapped(snapshot.module)
    weights = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, weights)):
        raise Refusal("the model has lazy parameters; profile it once they are made, after its first call")
    if holds_object((root.args, root.kwargs)) and not is_own:
        raise Refusal(f"{root.title} takes an object that it may change, so it was not called again")
    hollow = any(each.is_meta for each in weights)
    step = Step(Rerun(run.engine, snapshot), opened.loss_of if opened else lambda output: None, hollow)
    alone = not run.engine.settings.script
    profile = measure(step, module, list(run.loop.optimizers), is_own, alone, run.engine.host.report_progress)
    if not opened and profile.peak and root.grad_enabled:
        profile.notes.append("The script's loss is left out: backward starts at the model's outputs.")
    if any(map(internals.is_compiled, module.modules())):
        profile.notes.append("Compiled modules ran uncompiled, so the times and the memory are those of eager mode.")
    infos = ((path, snapshot.tree.info(part)) for path, part in module.named_modules())
    costs = {row.module: row for row in profile.modules}
    run.profile, run.costs = profile, {id(info): (info, costs[path]) for path, info in infos if info}
    run.changed()
