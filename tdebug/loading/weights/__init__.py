"""Loads checkpoints, and tells loaded weights from initialised ones."""
