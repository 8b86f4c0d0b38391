"""Finds the model in a file, and builds it."""
