"""Tensor in, record out. Callers hold `internals.Quiet`, so that looking changes nothing."""
