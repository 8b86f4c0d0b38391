"""What a model costs: its parameters, FLOPs, time and memory."""

from msgspec import Struct

from tdebug.protocol.options import Refusal

# What `--sort` takes, and the field of `Cost` that it stands for.
COLUMNS = {
    "parameters": "parameters",
    "flops": "flops",
    "forward": "forward_s",
    "backward": "backward_s",
    "output": "output_bytes",
    "saved": "saved_bytes",
}


class Cost(Struct, kw_only=True):
    """None is a figure that is not known."""

    parameters: int = 0
    flops: int | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    output_bytes: int | None = None
    saved_bytes: int | None = None


class ModuleCost(Cost, kw_only=True):
    """Of all its calls, with its children."""

    module: str
    type: str
    calls: int
    own: Cost  # Without its children. A tied parameter is its first holder's.
    frozen: int = 0
    tied: int = 0  # How many of its parameters a module outside it holds too.
    forward_spread_s: float | None = None  # Half the range between the quartiles.
    backward_spread_s: float | None = None
    unknown_ops: list[str] = []  # Their FLOPs are not in `flops`.


class Holder(Struct):
    """Activations that one line of one module made."""

    module: str
    op: str
    file: str | None
    line: int | None
    bytes: int


class MemoryUse(Struct, kw_only=True):
    """The bytes that tensors take at one moment."""

    backward: bool
    module: str  # The one that is running.
    weights: int  # With the buffers.
    gradients: int
    optimizer: int
    inputs: int
    activations: int  # With their gradients.
    by_module: list[Holder]  # The largest few.
    by_line: list[Holder]

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.inputs + self.activations


class Profile(Struct, kw_only=True):
    peak_bytes: int | None = None
    modules: list[ModuleCost]  # Each comes after the one around it.
    device: str
    timed_runs: int = 0
    peak: MemoryUse | None = None
    allocator_peak_bytes: int | None = None  # With the kernels' scratch memory.
    memory: list[int] = []  # The most that is in use in each stretch of the step.
    forward_points: int = 0  # How many of those are of forward.
    notes: list[str] = []


class Shortage(Struct, kw_only=True):
    """What a step that ran out of memory needs, from a run of it with no data."""

    use: MemoryUse | None = None  # When it failed. None if that moment is not certain.
    peak: MemoryUse
    batch: int | None = None
    fitting_batch: int | None = None  # 0 if no batch is small enough.
    checkpoint: str = ""  # The blocks to checkpoint,
    checkpoint_bytes: int = 0  # and what that would free.


def column_named(text: str) -> str:
    name = text.lower().removesuffix("_s").removesuffix("_bytes")
    name = {"params": "parameters", "time": "forward", "memory": "saved"}.get(name, name)
    if name not in COLUMNS:
        raise Refusal(f"{text!r} is no column; there are: {', '.join(COLUMNS)}")
    return COLUMNS[name]
