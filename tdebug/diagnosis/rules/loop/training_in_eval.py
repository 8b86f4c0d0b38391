"""training-in-eval: a model whose layers depend on the mode is being trained in eval mode."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule, ModeLayers
from tdebug.diagnosis.messages import listing
from tdebug.protocol.views import Finding
from tdebug.recording.log import ModuleInfo

RULE = LoopRule("training-in-eval", updates=3)
UPDATES = 3  # In a row.


@dataclass
class TrainingInEval:
    module: ModuleInfo
    line: Line
    layers: ModeLayers
    switched: Line | None  # The latest call of `eval()`.
    evaluation: Line | None  # The first call after that, if it was not for training.
    whole_model: bool
    trained_in_train: bool  # Earlier in this run.
    from_scratch: bool


def judge(seen: TrainingInEval) -> Finding:
    layers, name = seen.layers, seen.module.path or seen.module.root
    effects = [
        f"dropout is off in {listing(layers.dropouts)}" if layers.dropouts else "",
        f"the statistics of {listing(layers.norms)} are not updated" if layers.norms else "",
        f"the code for evaluation runs in {listing(layers.others)}" if layers.others else "",
    ]
    message = f"{name} is being trained in eval mode: {'; '.join(filter(None, effects))}."
    details = [f"It was in eval mode for {UPDATES} updates in a row."]
    if seen.switched:
        details.append(f"eval() was called at {seen.switched}.")
    if seen.evaluation:
        details.append(f"It was evaluated at {seen.evaluation}, and not put back in training mode.")
    # It is often on purpose for BatchNorm from the start, for one part of a model, and for a pretrained model.
    forgotten = seen.evaluation and seen.whole_model and (seen.trained_in_train or layers.dropouts or not layers.norms)
    never_on = seen.whole_model and seen.from_scratch and layers.dropouts and not seen.trained_in_train
    if forgotten or never_on:
        return RULE.finding("warning", seen.line, seen.module, message, "Call model.train() before training.", details)
    return RULE.finding(
        "note", seen.line, seen.module, message, "Unless that is intended, call model.train().", details
    )
