"""Measures a model in runs of its own: parameters, FLOPs, time, and memory through one step."""
