"""repeated-randomness: training draws the same random numbers in each worker, epoch or step."""

from dataclasses import dataclass, field
from itertools import combinations

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import count
from tdebug.protocol.views import Finding

RULE = LoopRule("repeated-randomness", updates=2)
_WORKER_HINT = (
    "Draw from the global generators of torch, NumPy or random, which DataLoader seeds for each worker and epoch. "
    "Or seed your own in worker_init_fn, from torch.utils.data.get_worker_info().seed."
)


@dataclass
class Draw:
    """Digests of a generator that was used for a worker's first batch."""

    before: str
    after: str
    reseeded: bool  # Perhaps for each sample, which makes a dataset repeatable on purpose.


@dataclass
class FirstFetch:
    worker: int
    draws: dict[str, Draw]  # By the generator's name.
    batch: str = ""  # A digest, for an iterable dataset. Its workers may share a generator to split one shuffle.
    iterable: bool = False


@dataclass
class Epoch:
    order: tuple[str, str] | None  # What shuffles it, if not the global generator, and a digest of that.
    fetches: list[FirstFetch] = field(default_factory=list)


def judge_workers(line: Line, epoch: Epoch) -> Finding | None:
    for a, b in combinations(sorted(epoch.fetches, key=lambda fetch: fetch.worker), 2):
        workers = f"Workers {a.worker} and {b.worker} of this DataLoader"
        if a.batch and a.batch == b.batch:
            message = f"{workers} return the same first batch, so the model sees each batch more than once."
            hint = "In __iter__, seed or split the data by torch.utils.data.get_worker_info()."
            return RULE.finding("warning", line, None, message, hint)
        for name, draw in () if a.iterable else a.draws.items():
            if (other := b.draws.get(name)) and (draw.after == other.after or _same_stream(draw, other)):
                message = f"{workers} draw the same random numbers, because {name} has the same state in both."
                return RULE.finding("warning", line, None, message, _WORKER_HINT)
    return None


def judge_epochs(line: Line, earlier: Epoch, epoch: Epoch) -> Finding | None:
    if epoch.order and epoch.order == earlier.order:
        message = f"This DataLoader shuffles two epochs into the same order: {epoch.order[0]} began both in one state."
        hint = "Call sampler.set_epoch(epoch) for a DistributedSampler. Seed a generator once, outside the loop."
        return RULE.finding("warning", line, None, message, hint)
    before = {fetch.worker: fetch.draws for fetch in earlier.fetches}
    for fetch in epoch.fetches:
        for name, draw in fetch.draws.items():
            if (other := before.get(fetch.worker, {}).get(name)) and _same_stream(draw, other):
                message = (
                    f"Worker {fetch.worker} of this DataLoader draws the same random numbers in two epochs, "
                    f"because {name} begins both in the same state."
                )
                return RULE.finding("note" if fetch.iterable else "warning", line, None, message, _WORKER_HINT)
    return None


def _same_stream(a: Draw, b: Draw) -> bool:
    return a.before == b.before and not (a.reseeded or b.reseeded)


def judge_seeding(line: Line, generator: str, seed: object, updates: int) -> Finding:
    message = (
        f"This line seeds {generator} with {seed} again after {count(updates, 'update')}, so training then draws "
        "the same random numbers as before: the same order, noise or dropout."
    )
    hint = "Seed once, before the loop. For a repeatable evaluation, give it a generator of its own."
    return RULE.finding("warning", line, None, message, hint)
