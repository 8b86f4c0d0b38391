"""Compares two whole training runs, by the fingerprints of their steps."""
