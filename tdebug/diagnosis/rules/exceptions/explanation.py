"""What each family of errors returns."""

from dataclasses import dataclass, field

from tdebug.recording.log import Call


@dataclass
class Explanation:
    message: str
    hint: str
    details: list[str] = field(default_factory=list)
    blame: Call | None = None  # Set when the line to fix is not the one that raised.
    from_inputs: bool = True  # Whether other inputs might have avoided it.
