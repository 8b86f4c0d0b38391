"""Observers of a training run. They outlive the recording of each step."""
