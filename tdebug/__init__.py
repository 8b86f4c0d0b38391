"""A terminal debugger for PyTorch models. Importing it imports neither torch nor Textual."""

from typing import TYPE_CHECKING, Any

from tdebug.version import __version__ as __version__

if TYPE_CHECKING:
    from tdebug.api import Finding, Report, breakpoint, check, debug

__all__ = ["Finding", "Report", "breakpoint", "check", "debug"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tdebug' has no attribute {name!r}")
    from tdebug import api

    return getattr(api, name)
