"""What a new program process is told to do."""

import os
import re
from typing import Literal

from msgspec import Struct, field

from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.protocol.views import STOPPING_KINDS, Breakpoint, Kind

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# For `python -c`. The working directory must not shadow our imports, but tdebug itself may not be installed.
IMPORT_TDEBUG = f"""\
import sys
if not sys.path[0]: del sys.path[0]
sys.path.append({PACKAGE_ROOT!r})
import tdebug
sys.path.pop()"""


class ScriptOptions(Struct, kw_only=True):
    argv: list[str]
    module: bool = False
    pause: bool = True
    watch: bool = True
    record: bool = False
    lines: bool = False
    save: str | None = None
    save_on_fault: str | None = None
    keep_every: int | None = None  # None leaves it to tdebug.
    check: bool = False
    steps: int | None = None  # With `check`: end the run after this many.


class DiffOptions(Struct, kw_only=True):
    other: LoadOptions
    renames: list[tuple[str, str]] = []
    rtol: float | None = None
    atol: float | None = None
    own_inputs: bool = False  # Whether the second run was given inputs of its own.
    weights_of: Literal["a", "each"] | None = None  # With None, only weights that were merely initialised are shared.


class Launch(Struct, kw_only=True):
    kind: Kind
    target: str
    options: LoadOptions | None = None
    script: ScriptOptions | None = None
    diff: DiffOptions | None = None
    memory: int | None = None
    eager: bool = False
    ignore: list[str] = []
    labels: list[str] = []
    export: bool = False
    profile: bool = False  # For `tdebug profile`: the model is never run but to be measured.
    catch: bool = True  # Whether to stop at a NaN or Inf.
    caught: list[str] = field(default_factory=lambda: ["nonfinite-update"])  # The kinds of loop finding to stop at.
    interactive: bool = True  # False if nobody can ask for `backward EXPR`, so that the graph need not be kept.
    wait: float | None = None  # Seconds at a stop with nobody attached. None is for ever.
    client_expected: bool = False  # A front end was started with it, and may be slower to load.
    group: str = ""  # For a rank that a script has started: what the processes of that job share.
    shown_output: str = ""  # For the same: the identity of the output that the supervisor keeps.
    breakpoints: list[Breakpoint] = []  # These two carry over to a new process.
    displays: list[str] = []

    def stops_at(self, kind: str) -> bool:
        """`kind` is one of `CATCHABLE`."""
        if kind == "all":
            return self.catch and all(map(self.stops_at, STOPPING_KINDS))
        return self.catch if kind == "nonfinite" else kind in self.caught

    def set_catch(self, kind: str, on: bool) -> None:
        if kind in ("nonfinite", "all"):
            self.catch = on
        kinds = {"all": STOPPING_KINDS, "nonfinite": ["nonfinite-update"]}.get(kind, [kind])
        self.caught = [other for other in self.caught if other not in kinds] + (list(kinds) if on else [])


def seconds_to_wait(flag: str | None = None) -> float | None:
    """What `--wait` says, or else TDEBUG_WAIT."""
    source, text = ("TDEBUG_WAIT", os.environ.get("TDEBUG_WAIT") or None) if flag is None else ("--wait", flag)
    if text is None:
        return None
    found = re.fullmatch(r"0|(\d{1,9}(?:\.\d+)?)([smhd])", text.strip().lower())
    if found is None:
        raise Refusal(f"{source}: {text!r} is not a duration such as 0, 90s, 30m or 2h")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]] if found[1] else 0.0
