"""DistributedDataParallel's error about parameters that had no gradient."""

from tdebug.diagnosis.messages import listing
from tdebug.diagnosis.rules.exceptions.explanation import Explanation

NAMED = 8


def explain_unreduced(names: list[str]) -> Explanation:
    return Explanation(
        f"DistributedDataParallel is still waiting for the gradient of {listing(names, NAMED)}, "
        "which the last backward pass did not reach.",
        "Use them in the loss at every step, freeze or remove them before you wrap the model, "
        "or pass find_unused_parameters=True.",
        [f"All of them: {', '.join(names)}."] if len(names) > NAMED else [],
    )
