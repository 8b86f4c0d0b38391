"""Target and options in; model, inputs and loss out."""

from tdebug.loading.errors import some, user_code
from tdebug.loading.inputs.specs import float_dtype
from tdebug.loading.loader import Loaded, load, run_setup
from tdebug.loading.user_modules import forget_user_modules

__all__ = ["Loaded", "float_dtype", "forget_user_modules", "load", "run_setup", "some", "user_code"]
