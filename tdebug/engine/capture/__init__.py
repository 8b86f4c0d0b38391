"""Turns the program's tensors, calls and autograd nodes into records."""
