"""The expressions that a user types."""
