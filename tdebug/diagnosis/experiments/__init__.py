"""Calling the model again, for the questions that one run cannot settle."""
