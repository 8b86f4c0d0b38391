"""Hooks that fill a recording, and the rules for when to stop."""
