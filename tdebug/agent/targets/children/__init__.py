"""The processes that a script starts, which are debugged too if they are ranks."""
