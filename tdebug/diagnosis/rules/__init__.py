"""Every rule, in order of precedence: of two findings that are equally severe, the earlier kind comes first."""

from tdebug.diagnosis.rules.exceptions import exception
from tdebug.diagnosis.rules.loop import (
    clipped_while_scaled,
    divergence,
    erased_gradient,
    evaluating_in_train,
    graph_kept,
    loss_spike,
    lr_collapsed,
    nonfinite_update,
    not_optimized,
    repeated_randomness,
    stale_gradient,
    training_in_eval,
    update_lost,
)
from tdebug.diagnosis.rules.model import (
    batch_mixing,
    dead_units,
    degenerate_softmax,
    double_softmax,
    dropout_in_eval,
    exploding_gradient,
    export_argument,
    export_branch,
    no_gradient,
    nonfinite_backward,
    nonfinite_forward,
    silent_broadcast,
    unregistered_module,
    unused_module,
    vanishing_gradient,
)

EXPORT_RULES = (export_branch.RULE, export_argument.RULE)
RULES = (
    nonfinite_forward.RULE,
    exception.RULE,
    nonfinite_backward.RULE,
    unregistered_module.RULE,
    silent_broadcast.RULE,
    degenerate_softmax.RULE,
    double_softmax.RULE,
    no_gradient.RULE,
    batch_mixing.RULE,
    dropout_in_eval.RULE,
    dead_units.RULE,
    exploding_gradient.RULE,
    vanishing_gradient.RULE,
    unused_module.RULE,
    *EXPORT_RULES,
)
# A cause comes before all that it can explain.
LOOP_RULES = (
    stale_gradient.RULE,
    erased_gradient.RULE,
    not_optimized.RULE,
    clipped_while_scaled.RULE,
    lr_collapsed.RULE,
    update_lost.RULE,
    training_in_eval.RULE,
    evaluating_in_train.RULE,
    repeated_randomness.RULE,
    graph_kept.RULE,
    divergence.RULE,
    nonfinite_update.RULE,
    loss_spike.RULE,
)
