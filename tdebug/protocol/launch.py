"""What a new program process is told to do."""

from msgspec import Struct

from tdebug.protocol.options import LoadOptions
from tdebug.protocol.views import Breakpoint, Kind


class ScriptOptions(Struct, kw_only=True):
    argv: list[str]
    module: bool = False
    pause: bool = True
    watch: bool = True
    record: bool = False
    save_on_fault: str | None = None


class DiffOptions(Struct, kw_only=True):
    other: LoadOptions
    renames: list[tuple[str, str]] = []
    rtol: float | None = None
    atol: float | None = None
    own_inputs: bool = False  # Whether the second run was given inputs, or weights, of its own.
    own_weights: bool = False


class Launch(Struct, kw_only=True):
    kind: Kind
    target: str
    options: LoadOptions | None = None
    script: ScriptOptions | None = None
    diff: DiffOptions | None = None
    memory: int | None = None
    eager: bool = False
    ignore: list[str] = []
    export: bool = False
    catch: bool = True
    interactive: bool = True  # False if nobody can ask for `backward EXPR`, so that the graph need not be kept.
    breakpoints: list[Breakpoint] = []  # These two carry over to a new process.
    displays: list[str] = []
