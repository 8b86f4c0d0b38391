"""`tdebug diff`."""
