"""Reads a Python file, and runs only the statements that its model needs."""
