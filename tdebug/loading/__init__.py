"""Target and options in; model, inputs and loss out."""

from tdebug.loading.loader import Loaded, load
from tdebug.loading.user_modules import forget_user_modules
from tdebug.protocol.options import command_line

__all__ = ["Loaded", "command_line", "forget_user_modules", "load"]
